//! When to knock, and what the answers mean.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use howdah_contract::pod::{AGENT_PORT, POSTGRES_PORT};
use howdah_crds::names;
use howdah_quorum::{Instance, Policy};

use crate::state::contacts::Who;

/// The kernel would send a SYN again after a second, and so hide its loss.
pub const KNOCK_DEADLINE: Duration = Duration::from_millis(500);
/// TCP takes at least twice this to make up for a lost heartbeat.
const LATENESS: Duration = Duration::from_millis(100);
/// A silence counts once so many knocks have gone unanswered. Before that, this process may have been the silent one.
const LEAST_KNOCKS: usize = 3;
const SLOW_PERIOD: Duration = Duration::from_secs(1);
/// kube-proxy applies changes at most this often, and the move of `NAME-rw` goes first.
const PROXY_PERIOD: Duration = Duration::from_secs(1);
const FORGOTTEN: Duration = Duration::from_secs(600);
/// Shares of the knocks. The first comes of losing about an eighth of the packets each way.
const HEAVY_LOSS: f64 = 0.2;
const SLIGHT_LOSS: f64 = 0.05;
/// A loss must show in each of so many parts of its window, so that one interruption does not pass for it.
const PARTS: u32 = 5;

#[derive(Clone, Copy, Debug)]
pub struct Knock {
    pub address: IpAddr,
    pub port: u16,
    sent: Instant,
}

/// What the protocol says.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Standing {
    pub primary: Option<Instance>,
    /// This instance is the primary, and has the standbys that it needs.
    pub serves: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Verdict {
    /// The pods that are to leave their Services.
    pub unready: BTreeMap<IpAddr, String>,
    /// Those whose clients are to be disconnected, if it is for this instance to say.
    pub silent: Option<BTreeSet<IpAddr>>,
    pub answering: BTreeSet<IpAddr>,
    pub known: BTreeSet<IpAddr>,
}

struct Link {
    who: Who,
    /// Its last heartbeat or answer.
    alive_at: Instant,
    heard_at: Instant,
    /// The recent ones at the agent's port, and whether each has been answered.
    knocks: VecDeque<(Instant, bool)>,
}

#[derive(Default)]
pub struct Links {
    links: BTreeMap<IpAddr, Link>,
    standing: Standing,
    /// When the record's primary last changed, or this instance began to serve.
    standing_since: Option<Instant>,
    wary_until: Option<Instant>,
}

impl Link {
    fn unanswered(&self, before: Instant) -> usize {
        self.knocks.iter().filter(|(sent, _)| (self.alive_at..=before).contains(sent)).count()
    }

    fn is_silent_for(&self, span: Duration, policy: &Policy, now: Instant) -> bool {
        let overdue = now.checked_sub(policy.heartbeat() / 2);
        now - self.alive_at >= span && overdue.is_some_and(|sent| self.unanswered(sent) >= LEAST_KNOCKS)
    }

    /// For each part of the window: the knocks that were lost, and all.
    fn losses(&self, policy: &Policy, now: Instant) -> impl Iterator<Item = (usize, usize)> {
        let length = policy.tolerance() / PARTS;
        (0..PARTS).map(move |part| {
            let ages = KNOCK_DEADLINE + length * part..KNOCK_DEADLINE + length * (part + 1);
            let knocks = self.knocks.iter().filter(|(sent, _)| ages.contains(&(now - *sent)));
            knocks.fold((0, 0), |(lost, all), (_, is_answered)| (lost + usize::from(!is_answered), all + 1))
        })
    }

    /// None unless the knocks cover the window.
    fn loss(&self, policy: &Policy, now: Instant) -> Option<f64> {
        let add = |sum: (usize, usize), (lost, all)| (all >= LEAST_KNOCKS).then_some((sum.0 + lost, sum.1 + all));
        self.losses(policy, now).try_fold((0, 0), add).map(|(lost, all)| lost as f64 / all as f64)
    }

    fn is_patchy(&self, policy: &Policy, now: Instant) -> bool {
        self.losses(policy, now).any(|(lost, all)| 0 < lost && lost < all)
    }

    fn is_lossy(&self, policy: &Policy, now: Instant) -> bool {
        self.loss(policy, now).is_some_and(|loss| loss >= HEAVY_LOSS)
            && self.losses(policy, now).all(|(lost, _)| lost > 0)
            && self.losses(policy, now).filter(|(lost, all)| lost < all).count() > PARTS as usize / 2
    }

    fn instance(&self) -> Option<&Instance> {
        if let Who::Instance(instance) = &self.who { Some(instance) } else { None }
    }
}

impl Links {
    pub fn note_heard(&mut self, address: IpAddr, who: Who, at: Instant) {
        let new = || Link { who: who.clone(), alive_at: at, heard_at: at, knocks: VecDeque::new() };
        let link = self.links.entry(address).or_insert_with(new);
        (link.who, link.heard_at, link.alive_at) = (who, at, link.alive_at.max(at));
    }

    pub fn note_answer(&mut self, knock: Knock, is_answered: bool) {
        let Some(link) = self.links.get_mut(&knock.address).filter(|_| is_answered) else { return };
        link.alive_at = link.alive_at.max(knock.sent + Duration::from_nanos(1));
        if knock.port == AGENT_PORT {
            link.knocks.iter_mut().filter(|(sent, _)| *sent == knock.sent).for_each(|(_, answer)| *answer = true);
        }
    }

    /// Returns the knocks that are due, and when to come back.
    pub fn step(&mut self, standing: Standing, policy: &Policy, now: Instant) -> (Vec<Knock>, Instant) {
        if std::mem::replace(&mut self.standing, standing) != self.standing {
            self.standing_since = Some(now);
        }
        self.links.retain(|_, link| now - link.heard_at < FORGOTTEN);
        let (late, settled) = (policy.heartbeat() + LATENESS, policy.tolerance() * 2);
        let is_in_doubt = |link: &Link| (late..settled).contains(&(now - link.heard_at)) || link.is_patchy(policy, now);
        if self.links.values().any(is_in_doubt) {
            self.wary_until = Some(now + SLOW_PERIOD);
        }
        let is_wary = self.wary_until.is_some_and(|until| now < until);
        let mut due = Vec::new();
        for (&address, link) in &mut self.links {
            link.knocks.retain(|(sent, _)| now - *sent < settled);
            let is_rested = link.knocks.back().is_none_or(|(sent, _)| now - *sent >= SLOW_PERIOD);
            let is_absent = now - link.heard_at >= settled;
            let is_due = if is_absent && !link.is_patchy(policy, now) { is_rested } else { is_wary };
            if is_due {
                // Other callers fill the queue of an agent that hangs, and the kernel then answers no more on its port.
                let also_postgres = link.unanswered(now) > 0;
                link.knocks.push_back((now, false));
                due.push(Knock { address, port: AGENT_PORT, sent: now });
                due.extend(also_postgres.then_some(Knock { address, port: POSTGRES_PORT, sent: now }));
            }
        }
        let next_late = self.links.values().map(|link| link.heard_at + late).filter(|at| *at > now).min();
        let pause = if is_wary { policy.heartbeat() / 5 } else { SLOW_PERIOD };
        (due, next_late.filter(|_| !is_wary).unwrap_or(now + pause).min(now + pause))
    }

    /// Only beside a good link to another instance, or the fault may be this pod's own.
    pub fn lossy(&self, policy: &Policy, now: Instant) -> BTreeSet<Instance> {
        let peers = || {
            self.links.values().filter(|link| link.instance().is_some() && now - link.heard_at < policy.tolerance() * 2)
        };
        let has_good_link = peers().any(|link| link.loss(policy, now).is_some_and(|loss| loss <= SLIGHT_LOSS));
        let lossy = peers().filter(|link| has_good_link && link.is_lossy(policy, now));
        lossy.filter_map(Link::instance).cloned().collect()
    }

    pub fn verdict(&self, policy: &Policy, now: Instant) -> Verdict {
        let those = |test: &dyn Fn(&Link) -> bool| -> BTreeSet<IpAddr> {
            self.links.iter().filter(|(_, link)| test(link)).map(|(address, _)| *address).collect()
        };
        let is_quiet = |link: &Link| link.is_silent_for(policy.after / 2, policy, now);
        let is_answering = |link: &Link| now - link.alive_at < policy.after / 2;
        let is_primary = |link: &Link| link.instance().is_some() && link.instance() == self.standing.primary.as_ref();
        let any = |test: &dyn Fn(&Link) -> bool| self.links.values().any(test);
        let hears_peer = any(&|link| link.instance().is_some() && is_answering(link));
        let peers: BTreeSet<&Instance> = self.links.values().filter_map(Link::instance).collect();
        // One that needs no standby serves even while it is the one that is cut off.
        let judges = self.standing.serves && (hears_peer || peers.len() < 2);
        // If the primary is gone too, its successor would come to this just as kube-proxy is busy with `NAME-rw`.
        let stands_in = hears_peer
            && any(&|link| is_primary(link) && is_quiet(link))
            && !any(&|link| is_primary(link) && is_answering(link));
        let is_settled = self.standing_since.is_none_or(|since| now - since >= PROXY_PERIOD);
        let may_mark = is_settled && (judges || stands_in);
        let has_pooler = any(&|link| link.instance().is_none() && is_answering(link));
        let pod = |link: &Link| match &link.who {
            Who::Instance(instance) => (!is_primary(link)).then(|| names::pod(&instance.0)),
            Who::Pooler(pod) => has_pooler.then(|| pod.clone()),
        };
        let has_moved = |old: &Link| any(&|link| link.who == old.who && link.heard_at > old.heard_at);
        let quiet = self.links.iter().filter(|(_, link)| may_mark && is_quiet(link) && !has_moved(link));
        Verdict {
            unready: quiet.filter_map(|(address, link)| Some((*address, pod(link)?))).collect(),
            silent: judges.then(|| those(&|link| link.is_silent_for(policy.after, policy, now))),
            answering: those(&|link| !is_quiet(link)),
            known: those(&|_| true),
        }
    }
}

#[cfg(test)]
mod tests {
    use howdah_quorum::Durability;
    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    /// The instances `a` and `b`, and the poolers `p` and `q`, by the last byte of their addresses.
    const PODS: [u8; 4] = *b"abpq";

    struct Seen {
        /// The first time in milliseconds at which each pod was found unready, silent and lossy.
        firsts: [BTreeMap<char, u128>; 3],
        knocks: usize,
    }

    /// Runs for 30 s. From 2 s on, `loss` gives the share of a pod's round trips that fail, and `is_mute` its heartbeats.
    fn run(primary: &str, loss: impl Fn(char, u128) -> f64, is_mute: impl Fn(char) -> bool) -> Seen {
        let policy = Policy::new([].into(), Durability::Strict, Duration::from_secs(3));
        let (mut links, mut rng, began) = (Links::default(), SmallRng::seed_from_u64(1), Instant::now());
        let (mut seen, mut due) = (Seen { firsts: Default::default(), knocks: 0 }, began);
        let name = |address: &IpAddr| if let IpAddr::V4(ip) = address { char::from(ip.octets()[3]) } else { '?' };
        for millis in (0..30_000).step_by(10) {
            let now = began + Duration::from_millis(millis as u64);
            let mut passes = |pod| millis < 2000 || !rng.random_bool(loss(pod, millis - 2000));
            for pod in PODS.into_iter().filter(|_| millis % 500 == 0) {
                let text = char::from(pod).to_string();
                let who = if pod < b'p' { Who::Instance(Instance(text)) } else { Who::Pooler(text) };
                if passes(pod.into()) && (millis < 2000 || !is_mute(pod.into())) {
                    links.note_heard([10, 0, 0, pod].into(), who, now);
                }
            }
            if now < due {
                continue;
            }
            let standing = Standing { primary: Some(primary.into()), serves: primary == "me" };
            let (knocks, next) = links.step(standing, &policy, now);
            (due, seen.knocks) = (next, seen.knocks + knocks.len());
            for knock in knocks {
                let is_queue_full = knock.port == AGENT_PORT && is_mute(name(&knock.address)) && millis > 8000;
                links.note_answer(knock, passes(name(&knock.address)) && !is_queue_full);
            }
            let Verdict { unready, silent, .. } = links.verdict(&policy, now);
            let found: [Vec<char>; 3] = [
                unready.keys().map(name).collect(),
                silent.iter().flatten().map(name).collect(),
                links.lossy(&policy, now).iter().flat_map(|instance| instance.0.chars()).collect(),
            ];
            for (firsts, pods) in seen.firsts.iter_mut().zip(found) {
                pods.into_iter().for_each(|pod| _ = firsts.entry(pod).or_insert(millis.saturating_sub(2000)));
            }
        }
        seen
    }

    /// The pods that were found unready, silent and lossy.
    fn found(primary: &str, loss: impl Fn(char, u128) -> f64) -> [String; 3] {
        run(primary, loss, |_| false).firsts.map(|firsts| firsts.into_keys().collect())
    }

    fn losing(pods: &str, share: f64) -> impl Fn(char, u128) -> f64 {
        move |pod, _| if pods.contains(pod) { share } else { 0.0 }
    }

    #[test]
    fn nothing_is_sent_at_rest_and_a_process_that_hangs_is_no_silent_pod() {
        assert_eq!(run("me", |_, _| 0.0, |_| false).knocks, 0);
        assert!(run("me", |_, _| 0.0, |pod| pod == 'a').firsts.iter().all(BTreeMap::is_empty));
    }

    #[test]
    fn the_primary_takes_a_silent_pod_out_after_half_the_time_and_names_it_after_all_of_it() {
        let [unready, silent, lossy] = run("me", losing("ap", 1.0), |_| false).firsts;
        // The last heartbeat came half a second before the fault.
        assert_eq!(
            (unready, silent, lossy),
            ([('a', 1000), ('p', 1000)].into(), [('a', 2500), ('p', 2500)].into(), [].into())
        );
        assert_eq!(found("me", losing("pq", 1.0)), ["", "pq", ""], "the last poolers stay");
        assert_eq!(found("me", losing("abp", 1.0)), ["", "", ""], "it is the one that is cut off");
    }

    #[test]
    fn a_standby_takes_pods_out_only_while_the_primary_is_silent_and_it_is_not_cut_off() {
        assert_eq!(found("a", losing("ap", 1.0)), ["p", "", ""]);
        assert_eq!(found("a", losing("bp", 1.0)), ["", "", ""]);
        assert_eq!(found("a", losing("abp", 1.0)), ["", "", ""]);
    }

    #[test]
    fn a_link_is_lossy_if_it_loses_much_for_long_and_another_does_not() {
        for share in [0.35, 0.5, 0.75] {
            let [.., lossy] = run("a", losing("a", share), |_| false).firsts;
            assert!(lossy.len() == 1 && (4000..12_000).contains(&lossy[&'a']), "{share}: {lossy:?}");
        }
        assert_eq!(found("a", losing("a", 0.04))[2], "");
        assert_eq!(found("a", losing("ab", 0.4))[2], "");
        for length in [2900, 4500] {
            assert_eq!(found("a", |pod, millis| f64::from(pod == 'a' && millis < length))[2], "", "{length} ms");
        }
    }
}
