//! How each event changes what a node knows.

use std::mem::discriminant;
use std::time::Duration;

use super::{HURRY, Moment, Node, Observer, Peer, Retry, Seen, primary};
use crate::{Action, Answer, Call, Data, Event, Observation, Outcome, Record, Report, Server};

const LONGEST_ACTION_BACKOFF: Duration = Duration::from_secs(10);
/// A copy loads the primary, so a failing one is tried more rarely.
const LONGEST_COPY_BACKOFF: Duration = Duration::from_secs(60);

impl Node {
    pub(super) fn advance(&mut self, now: Moment) {
        let gap = now.saturating_sub(self.now);
        self.now = self.now.max(now);
        if gap > self.policy.after / 2 {
            // This process was not running, so the silence says nothing about the others.
            self.primary_alive_at = self.now;
            self.lead.forgive(gap);
        }
    }

    pub(super) fn learn(&mut self, event: Event) {
        match event {
            Event::Tick => {}
            Event::Changed => self.look_again(),
            Event::Configured(policy) => {
                self.peers.retain(|instance, _| policy.instances.contains(instance));
                self.policy = policy;
                self.written = None;
                self.actions = Retry::default();
                self.follow.restarts = Retry::default();
            }
            Event::Watched(record, requests) => {
                self.learn_stored_record(record);
                self.requests = requests;
            }
            Event::Heard(report) => self.learn_report(report),
            Event::Observed(observation) => self.learn_observation(observation),
            Event::Busy => self.busy_at = Some(self.now),
            Event::Lossy(instances) => self.lossy = instances,
            Event::Acted(outcome) => self.learn_outcome(outcome),
            Event::Answered(answer) => self.learn_answer(answer),
            Event::Probed(answered) => {
                self.probing = false;
                if answered {
                    self.primary_alive_at = self.now;
                    self.follow.reached_at = Some(self.now);
                }
            }
            Event::Routed(outcome) => self.lead.note_route(outcome, self.now),
        }
    }

    fn look_again(&mut self) {
        self.observer = match self.observer {
            Observer::Idle | Observer::Due => Observer::Due,
            Observer::Busy | Observer::Overtaken => Observer::Overtaken,
        };
    }

    fn is_kin(&self, record: &Record) -> bool {
        self.record().is_none_or(|ours| ours.incarnation == record.incarnation)
    }

    fn learn_stored_record(&mut self, record: Record) {
        let is_empty =
            self.seen.as_ref().is_some_and(|seen| seen.observation.data == Data::Absent) && self.is_at_rest();
        if !self.is_kin(&record) && self.record().is_some_and(|ours| ours.system_id.is_none() || is_empty) {
            self.durable.record = None;
        }
        self.estranged = !self.is_kin(&record);
        if !self.estranged {
            self.learn_record(record);
        }
    }

    fn learn_record(&mut self, record: Record) {
        if self.record().is_some_and(|ours| ours.serial >= record.serial) {
            return;
        }
        if self.record().is_none_or(|ours| (ours.epoch, &ours.primary) != (record.epoch, &record.primary)) {
            self.reign_since = self.now;
            self.saw_succession = self.record().is_some_and(|ours| ours.system_id.is_some());
            self.primary_alive_at = self.now;
            self.actions = Retry::default();
            self.lead = primary::Lead::new(self.now);
            self.follow.note_new_reign(self.now);
        }
        self.lead.confirmed = false;
        self.hurry_until = self.now + HURRY;
        self.durable.record = Some(record);
    }

    fn learn_report(&mut self, report: Report) {
        if report.instance == self.instance || !self.policy.instances.contains(&report.instance) {
            return;
        }
        // A peer passes on only what the register once held, so its copy is as good as a watch.
        if let Some(record) = report.record.as_ref()
            && self.record().is_some()
        {
            if !self.is_kin(record) {
                return;
            }
            self.learn_record(record.clone());
        }
        let instance = report.instance.clone();
        let news = self.peers.get(&instance).is_none_or(|peer| peer.report.condition != report.condition);
        if news && self.leads() {
            self.hurry_until = self.now + HURRY;
        }
        self.peers.insert(instance.clone(), Peer { report, at: self.now });
        let primary =
            self.record().and_then(|record| record.primary.as_ref()).filter(|primary| primary.instance == instance);
        let Some(report) = primary.and_then(|primary| self.word_of(primary)) else { return };
        let (alive, end) = (report.sees_primary, report.source.as_ref().map(|source| source.flushed));
        self.primary_end = end.or(self.primary_end);
        if alive {
            self.primary_alive_at = self.now;
        }
    }

    fn learn_observation(&mut self, observation: Observation) {
        if std::mem::replace(&mut self.observer, Observer::Idle) == Observer::Overtaken {
            self.observer = Observer::Due;
            return;
        }
        if observation.stopping {
            self.stopping_since.get_or_insert(self.now);
        } else {
            self.stopping_since = None;
        }
        let before = self.seen.take();
        let unchanged = |seen: &&Seen| discriminant(&seen.observation.server) == discriminant(&observation.server);
        let since = before.as_ref().filter(unchanged).map_or(self.now, |seen| seen.since);
        let previous = before.as_ref().map(|seen| &seen.observation.server);
        match &observation.server {
            Server::Primary(primary) => self.note_primary(primary),
            Server::Standby(standby) => self.note_standby(before.as_ref(), standby),
            Server::Stopped { .. } => {
                let asked = matches!(self.action, Some(Action::Stop(_) | Action::Forget(_)));
                if !asked && previous.is_some_and(|server| !server.is_stopped()) {
                    self.follow.restarts.failed(self.now, LONGEST_ACTION_BACKOFF);
                    self.lead.note_crash();
                }
                self.lead.note_stopped();
            }
            Server::Starting | Server::Silent => {}
        }
        if matches!(observation.server, Server::Primary(_) | Server::Standby(_)) {
            self.follow.restarts = Retry::default();
        }
        self.seen = Some(Seen { observation, at: self.now, current: true, since });
    }

    fn learn_outcome(&mut self, outcome: Outcome) {
        let Some(action) = self.action.take() else { return };
        self.aborting = false;
        self.follow.rewinding &= !matches!(action, Action::Rewind(_) | Action::Resync(..));
        let done = outcome == Outcome::Done;
        match outcome {
            Outcome::Done => self.actions = Retry::default(),
            Outcome::Failed if matches!(action, Action::Clone(_) | Action::Resync(..)) => {
                self.actions.failed(self.now, LONGEST_COPY_BACKOFF)
            }
            Outcome::Failed => self.actions.failed(self.now, LONGEST_ACTION_BACKOFF),
            Outcome::Aborted => {}
        }
        match action {
            // It changes nothing that an observation shows.
            Action::Store(durable) if done => return self.stored = *durable,
            Action::Start(_, settings) => {
                self.written = done.then_some(settings);
                self.presume(Server::Starting);
            }
            Action::Apply(settings) => self.written = done.then_some(settings),
            Action::Stop(_) | Action::Forget(_) if done => self.presume(Server::Stopped { end: None }),
            Action::Clone(upstream) | Action::Rewind(upstream) if done => {
                self.durable.repair = None;
                self.durable.follows = Some(upstream.epoch);
                self.durable.followed_source_after = None;
                self.follow.note_progress(self.now);
            }
            Action::Resync(..) if done => self.durable.repair = None,
            // A volume that cannot take the copy must still be repaired.
            Action::KeepWal { .. } => self.follow.kept_wal = done || self.actions.failures >= 3,
            Action::Promote { .. } if done => self.lead.promoting = true,
            Action::Mark if done => self.lead.note_mark(),
            Action::Checkpoint if done => self.lead.note_checkpoint(),
            Action::Store(_)
            | Action::Stop(_)
            | Action::Forget(_)
            | Action::Clone(_)
            | Action::Rewind(_)
            | Action::Resync(..)
            | Action::Promote { .. }
            | Action::Mark
            | Action::Checkpoint
            | Action::Initdb
            | Action::Slots(_)
            | Action::Exit => {}
        }
        if let Some(seen) = &mut self.seen {
            seen.current = false;
        }
        if done {
            self.hurry_until = self.now + HURRY;
        }
        self.look_again();
    }

    /// Sets what the next observation is compared with, to tell a crash from a stop that was asked for.
    fn presume(&mut self, server: Server) {
        if let Some(seen) = &mut self.seen {
            seen.observation.server = server;
            seen.since = self.now;
        }
    }

    fn learn_answer(&mut self, answer: Answer) {
        let Some(call) = self.call.take() else { return };
        let swap = match call {
            Call::Swap { to, .. } => Some(*to),
            Call::Read => None,
        };
        let progress = match (answer, swap) {
            (Answer::Swapped, Some(to)) => {
                self.api_reached_at = Some(self.now);
                self.learn_record(to.clone());
                self.lead.confirmed = self.record() == Some(&to);
                true
            }
            (Answer::Current(record), swap) => {
                self.api_reached_at = Some(self.now);
                let stale = self.record().is_some_and(|ours| ours.serial > record.serial);
                let overtook = swap.is_none_or(|to| record.serial >= to.serial);
                self.learn_stored_record(record.clone());
                self.follow.note_read(!stale && self.durable.id.is_some_and(|id| !record.voter_set.lists(id)));
                overtook && !stale
            }
            (Answer::Unknown | Answer::Swapped, swap) => {
                self.lead.confirmed &= swap.is_none();
                false
            }
        };
        if progress {
            self.calls = Retry::default();
        } else {
            self.calls.failed(self.now, self.policy.heartbeat());
        }
    }
}
