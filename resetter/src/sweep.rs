//! What to do about the connections to one Service, in the half minute after it has left a pod.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use crate::conntrack::Flow;

/// How long to wait for a sign that kube-proxy has moved too. A policy may drop the probes before they leave a trace.
const PROXY_PATIENCE: Duration = Duration::from_secs(1);
/// Linux answers a connection's stray segments only every 500 ms.
const CHALLENGE_AGAIN: Duration = Duration::from_millis(600);
const HURRY: Duration = Duration::from_secs(3);
const LIFETIME: Duration = Duration::from_secs(30);

/// The pods that a Service's clients are to be parted from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Gone {
    /// The primary.
    AllBut(IpAddr),
    These(BTreeSet<IpAddr>),
}

impl Gone {
    fn includes(&self, pod: IpAddr) -> bool {
        match self {
            Self::AllBut(primary) => pod != *primary,
            Self::These(pods) => pods.contains(&pod),
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Step {
    /// Begin a connection to the Service, whose flow shows where this node sends new ones.
    Probe,
    Forget(Flow),
    /// Have the client send an ACK.
    Challenge(Flow),
}

pub struct Sweep {
    gone: Gone,
    began: Instant,
    /// This node sends new connections to the primary. Until then a client's ACK would go where it went before.
    is_routed: bool,
    is_probing: bool,
    /// A forgotten flow is in no table, and its challenge or the answer may be lost. So each gets a second.
    reminders: Vec<(Instant, Flow)>,
}

impl Sweep {
    /// Among several pods no probe shows that one is left out. A client that is sent there again is found again.
    pub fn new(gone: Gone, now: Instant) -> Self {
        Self { is_routed: matches!(gone, Gone::These(_)), gone, began: now, is_probing: false, reminders: Vec::new() }
    }

    /// `flows` are those of its Service that are open.
    pub fn round(&mut self, flows: &[Flow], now: Instant) -> Vec<Step> {
        let (current, stale): (Vec<Flow>, Vec<Flow>) = flows.iter().partition(|flow| !self.gone.includes(flow.backend));
        self.is_routed |= !current.is_empty() || now - self.began >= PROXY_PATIENCE;
        self.is_probing = !self.is_routed && !stale.is_empty();
        if !self.is_routed {
            return Vec::from_iter(self.is_probing.then_some(Step::Probe));
        }
        let due = self.reminders.extract_if(.., |(time, _)| *time <= now);
        let mut steps: Vec<Step> = due.map(|(_, flow)| Step::Challenge(flow)).collect();
        for flow in stale {
            steps.extend([Step::Forget(flow), Step::Challenge(flow)]);
            self.reminders.push((now + CHALLENGE_AGAIN, flow));
        }
        steps
    }

    /// Until the next round. None once the sweep is over.
    pub fn pause(&self, now: Instant) -> Option<Duration> {
        match now - self.began {
            _ if self.is_probing => Some(Duration::from_millis(20)),
            age if age < HURRY => Some(Duration::from_millis(200)),
            age if age < LIFETIME => Some(Duration::from_secs(1)),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Step::{Challenge, Forget, Probe};
    use super::*;

    const NEW: u8 = 2;

    fn flow(port: u16, backend: u8) -> Flow {
        let (client, service) = (([10, 244, 3, 3], port).into(), [10, 96, 0, 5].into());
        Flow { client, service, backend: [10, 244, backend, 2].into() }
    }

    /// Each round is its time in milliseconds, what it finds, and what it is to do.
    fn check(rounds: &[(u64, &[Flow], &[Step])]) {
        let began = Instant::now();
        let mut sweep = Sweep::new(Gone::AllBut(flow(0, NEW).backend), began);
        for (millis, flows, steps) in rounds {
            assert_eq!(sweep.round(flows, began + Duration::from_millis(*millis)), *steps, "at {millis} ms");
        }
    }

    #[test]
    fn clients_are_challenged_twice_once_the_node_leads_to_the_new_primary() {
        let (old, new) = (flow(1, 1), flow(2, NEW));
        check(&[
            (0, &[old], &[Probe]),
            (20, &[old, new], &[Forget(old), Challenge(old)]),
            (220, &[new], &[]),
            (620, &[new], &[Challenge(old)]),
            (1300, &[new], &[]),
        ]);
    }

    #[test]
    fn with_no_sign_from_kube_proxy_it_goes_ahead_after_a_second() {
        let old = flow(1, 1);
        check(&[(999, &[old], &[Probe]), (1000, &[old], &[Forget(old), Challenge(old)])]);
    }

    #[test]
    fn a_node_with_no_client_of_the_old_primary_sends_nothing() {
        check(&[(0, &[], &[]), (200, &[flow(2, NEW)], &[]), (2000, &[flow(2, NEW)], &[])]);
    }

    #[test]
    fn of_several_pods_only_the_silent_one_loses_its_clients() {
        let (began, silent, other) = (Instant::now(), flow(1, 1), flow(2, 3));
        let mut sweep = Sweep::new(Gone::These([silent.backend].into()), began);
        assert_eq!(sweep.round(&[silent, other], began), [Forget(silent), Challenge(silent)]);
    }

    #[test]
    fn a_sweep_slows_down_and_ends() {
        let began = Instant::now();
        let sweep = Sweep::new(Gone::AllBut(flow(0, NEW).backend), began);
        let pauses = [0, 3, 30].map(|seconds| Some(sweep.pause(began + Duration::from_secs(seconds))?.as_millis()));
        assert_eq!(pauses, [Some(200), Some(1000), None]);
    }
}
