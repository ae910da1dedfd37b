//! One member of a cluster.
//!
//! The node is level-triggered: an event only updates what it knows, and every decision is then derived from that
//! knowledge afresh. So it can die between any two effects, and carry on from its [`Durable`] and an observation.

mod archive;
mod election;
mod force;
mod knowledge;
mod lifecycle;
mod primary;
mod standby;
mod standby_leader;
mod telling;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::{
    Action, Address, Call, Condition, Disk, Durable, Effect, Epoch, Event, Instance, Lsn, Member, MemberId,
    Observation, Policy, Position, Record, Report, Requests, Server, Settings, Verb,
};

/// Time on a monotonic clock, from any origin.
pub type Moment = Duration;

/// After a change, the next one usually follows within this time, so the node looks often.
const HURRY: Duration = Duration::from_secs(1);
const HURRIED_PACE: Duration = Duration::from_millis(10);
/// For a wait that may be long, such as crash recovery, and whose end is urgent.
const ALERT_PACE: Duration = Duration::from_millis(50);
/// kube-proxy applies changes at most this often. A pod changes its Services when it is deleted and when it ends, and
/// a move of `NAME-rw` that closely follows either would wait its turn.
const PROXY_PERIOD: Duration = Duration::from_secs(1);

#[derive(Clone, Debug)]
pub struct Node {
    instance: Instance,
    address: Address,
    policy: Policy,
    next_id: MemberId,
    now: Moment,

    /// What the volume should hold. Nothing that depends on a change to it is done until `stored` has caught up.
    durable: Durable,
    stored: Durable,
    /// The settings last written and signalled, if that is known.
    written: Option<Settings>,
    seen: Option<Seen>,
    busy_at: Option<Moment>,
    peers: BTreeMap<Instance, Peer>,
    lossy: BTreeSet<Instance>,
    /// The API holds a record of another incarnation.
    estranged: bool,
    /// When the record's epoch or primary last changed.
    reign_since: Moment,
    /// That change was an election's, not the founding of the cluster or this node's start.
    saw_succession: bool,
    /// The last sign of life from the primary's PostgreSQL, or the last reason to start counting again.
    primary_alive_at: Moment,
    /// Where a primary last said that its WAL ends.
    primary_end: Option<Lsn>,
    requests: Requests,
    api_reached_at: Option<Moment>,
    disconnected: Option<(Epoch, Position)>,
    stopping_since: Option<Moment>,
    hurry_until: Moment,

    observer: Observer,
    action: Option<Action>,
    aborting: bool,
    actions: Retry,
    call: Option<Call>,
    calls: Retry,
    probing: bool,
    probed_at: Moment,

    lead: primary::Lead,
    follow: standby::Follow,
}

#[derive(Clone, Debug)]
struct Seen {
    observation: Observation,
    at: Moment,
    /// No action has ended since the observation began.
    current: bool,
    /// When the server entered this variant of [`Server`], or was last started or stopped.
    since: Moment,
}

#[derive(Clone, Debug)]
struct Peer {
    report: Report,
    at: Moment,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Observer {
    Idle,
    Due,
    Busy,
    /// The world changed while it was looking, so it must look again.
    Overtaken,
}

/// Exponential backoff.
#[derive(Clone, Copy, Debug, Default)]
struct Retry {
    failures: u32,
    not_before: Moment,
}

impl Retry {
    fn failed(&mut self, now: Moment, longest: Duration) {
        self.not_before = now + (Duration::from_millis(50) * (1 << self.failures.min(16))).min(longest);
        self.failures = self.failures.saturating_add(1);
    }

    fn is_due(&self, now: Moment) -> bool {
        now >= self.not_before
    }
}

impl Node {
    /// `random` must differ at every start: new member ids are drawn from it.
    pub fn new(
        instance: Instance,
        address: Address,
        policy: Policy,
        stored: Durable,
        random: u64,
        now: Moment,
    ) -> Self {
        Self {
            instance,
            address,
            policy,
            next_id: MemberId(random),
            now,
            durable: stored.clone(),
            stored,
            written: None,
            seen: None,
            busy_at: None,
            peers: BTreeMap::new(),
            lossy: BTreeSet::new(),
            estranged: false,
            reign_since: now,
            saw_succession: false,
            primary_alive_at: now,
            primary_end: None,
            requests: Requests::new(),
            api_reached_at: None,
            disconnected: None,
            stopping_since: None,
            hurry_until: now + HURRY,
            observer: Observer::Due,
            action: None,
            aborting: false,
            actions: Retry::default(),
            call: None,
            calls: Retry::default(),
            probing: false,
            probed_at: now,
            lead: primary::Lead::new(now),
            follow: standby::Follow::new(now),
        }
    }

    pub fn step(&mut self, now: Moment, event: Event) -> Vec<Effect> {
        self.advance(now);
        self.learn(event);
        self.note_disconnection();
        [self.act(), self.call().map(Effect::Call), self.probe(), self.route(), self.dismiss(), self.observe()]
            .into_iter()
            .flatten()
            .collect()
    }

    /// The longest that the driver may wait before the next event.
    pub fn pace(&self) -> Duration {
        let heartbeat = self.policy.heartbeat();
        // At rest, waking costs more than the work, so the node sleeps until its next look.
        let next_look = self.seen.as_ref().filter(|_| self.observer == Observer::Idle).map(|seen| seen.at + heartbeat);
        self.urgency().unwrap_or(next_look.map_or(heartbeat / 2, |at| at.saturating_sub(self.now).max(HURRIED_PACE)))
    }

    fn urgency(&self) -> Option<Duration> {
        let waiting = self.record().is_some_and(Record::election_is_open)
            || self.server().is_some_and(|server| *server == Server::Starting)
            || (self.leads() && !self.is_serving())
            || (!self.leads() && self.since(self.primary_alive_at) > self.policy.after / 2);
        if self.now < self.hurry_until {
            Some(HURRIED_PACE)
        } else {
            (waiting && self.since(self.hurry_until) < self.policy.promotion()).then_some(ALERT_PACE)
        }
    }

    fn act(&mut self) -> Option<Effect> {
        if self.aborting || self.action.as_ref().is_some_and(|action| !lifecycle::can_abort(action)) {
            return None;
        }
        let observation = self.seen.as_ref().filter(|seen| seen.current)?.observation.clone();
        let record = self.record()?.clone();
        let wanted = self.next_action(&record, &observation);
        if self.action.is_some() {
            self.aborting = wanted != self.action;
            return self.aborting.then_some(Effect::Abort);
        }
        let urgent = |action: &Action| matches!(action, Action::Stop(_) | Action::Exit) && self.actions.failures < 3;
        self.action = wanted.filter(|action| urgent(action) || self.actions.is_due(self.now));
        self.action.clone().map(Effect::Act)
    }

    fn call(&mut self) -> Option<Call> {
        if self.call.is_some() || !self.calls.is_due(self.now) {
            return None;
        }
        let swap = self.record().filter(|_| !self.estranged).and_then(|record| {
            let to = [Self::founding, Self::electing, Self::forcing, Self::leading_replica, Self::with_voter_set]
                .into_iter()
                .find_map(|rule| rule(self, record))?;
            Some(Call::Swap { from: record.serial, to: Box::new(to) })
        });
        self.call = swap.or_else(|| self.wants_read().then_some(Call::Read));
        self.follow.note_call(self.call.as_ref(), self.is_at_rest());
        self.call.clone()
    }

    fn wants_read(&self) -> bool {
        let overdue = self.api_reached_at.is_none_or(|at| self.since(at) >= self.policy.after / 2);
        let depends_on_api = self.needs_witness() || self.relief().is_some() || self.is_stalled();
        self.api_reached_at.is_none() || (depends_on_api && overdue) || self.awaits_clearance()
    }

    fn observe(&mut self) -> Option<Effect> {
        let period = self.urgency().unwrap_or(self.policy.heartbeat());
        let due = match self.observer {
            Observer::Due => true,
            Observer::Idle => self.seen.as_ref().is_none_or(|seen| self.since(seen.at) >= period.mul_f32(0.9)),
            Observer::Busy | Observer::Overtaken => false,
        };
        due.then(|| {
            self.observer = Observer::Busy;
            Effect::Observe
        })
    }

    fn reaches_api(&self) -> bool {
        self.api_reached_at.is_some_and(|at| self.since(at) < self.policy.after)
    }

    fn since(&self, moment: Moment) -> Duration {
        self.now.saturating_sub(moment)
    }

    fn record(&self) -> Option<&Record> {
        self.durable.record.as_ref()
    }

    fn epoch(&self) -> Epoch {
        self.record().map_or(Epoch(0), |record| record.epoch)
    }

    fn me(&self) -> Option<Member> {
        self.durable.id.map(|id| Member { instance: self.instance.clone(), id })
    }

    fn server(&self) -> Option<&Server> {
        self.seen.as_ref().map(|seen| &seen.observation.server)
    }

    fn disk(&self) -> Option<Disk> {
        self.seen.as_ref().map(|seen| seen.observation.disk)
    }

    fn slot_copies(&self) -> u32 {
        self.seen.as_ref().filter(|_| self.durable.term.is_none()).map_or(0, |seen| seen.observation.slot_copies)
    }

    /// The server, if no action can have changed it since it was seen.
    fn settled_server(&self) -> Option<&Server> {
        self.seen.as_ref().filter(|seen| seen.current && self.action.is_none()).map(|seen| &seen.observation.server)
    }

    fn is_at_rest(&self) -> bool {
        self.settled_server().is_some_and(Server::is_stopped)
    }

    /// How long the server has been in its present state.
    fn server_age(&self) -> Duration {
        self.seen.as_ref().map_or(Duration::ZERO, |seen| self.since(seen.since))
    }

    /// The instance that a request of this epoch names.
    fn request(&self, verb: Verb) -> Option<&Instance> {
        self.requests.get(&verb).filter(|request| request.epoch == self.epoch()).map(|request| &request.instance)
    }

    fn leads(&self) -> bool {
        self.record().zip(self.durable.id).is_some_and(|(record, id)| record.is_led_by(id))
    }

    fn votes(&self) -> bool {
        self.record().zip(self.durable.id).is_some_and(|(record, id)| record.voter_set.lists(id))
    }

    /// The member's report, if it is recent.
    fn report_of(&self, member: &Member) -> Option<&Report> {
        let peer = self.peers.get(&member.instance)?;
        (self.since(peer.at) < self.policy.after && peer.report.id == Some(member.id)).then_some(&peer.report)
    }

    fn is_up(&self, member: &Member) -> bool {
        self.report_of(member).is_some_and(|report| matches!(report.condition, Condition::Up | Condition::Streaming))
    }

    /// Whether an election has just opened or ended, so that `NAME-rw` may be about to move.
    fn is_changing_hands(&self) -> bool {
        self.saw_succession && self.since(self.reign_since) < PROXY_PERIOD
    }

    /// The member's report, if it is recent and speaks of this node's epoch.
    fn word_of(&self, member: &Member) -> Option<&Report> {
        self.report_of(member)
            .filter(|report| report.record.as_ref().is_some_and(|theirs| theirs.epoch == self.epoch()))
    }

    /// Writes the settings unless they are known to be written, and loaded or on their way.
    fn apply(&self, wanted: Settings, server: &Server) -> Option<Action> {
        let answers = matches!(server, Server::Standby(_) | Server::Primary(_));
        let ignored = answers && server.settings() != Some(&wanted) && self.now >= self.hurry_until;
        (self.written.as_ref() != Some(&wanted) || ignored).then_some(Action::Apply(wanted))
    }
}
