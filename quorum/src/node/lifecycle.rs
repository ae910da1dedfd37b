//! The order in which a member does things to itself, and what every role shares: identity, founding and stopping.

use super::{Node, PROXY_PERIOD};
use crate::{
    Action, Data, MemberId, Observation, Record, Repair, Replica, Server, Shutdown, Term, Timeline, Verb, VoterSet,
    voter_set,
};

/// Whether the action may take long, and can be given up for another.
pub(super) fn can_abort(action: &Action) -> bool {
    matches!(
        action,
        Action::Initdb
            | Action::Clone(_)
            | Action::Rewind(_)
            | Action::Resync(..)
            | Action::Checkpoint
            | Action::Stop(Shutdown::Clean)
    )
}

impl Node {
    pub(super) fn next_action(&mut self, record: &Record, observation: &Observation) -> Option<Action> {
        let server = &observation.server;
        if let Some(Action::Clone(upstream) | Action::Rewind(upstream)) = &self.action {
            return self.action.clone().filter(|_| upstream.epoch == record.epoch && !observation.stopping);
        }
        if matches!(self.action, Some(Action::Resync(..))) {
            return self.action.clone().filter(|_| self.leads() && !observation.stopping);
        }
        if self.action == Some(Action::Initdb) {
            return self.action.clone().filter(|_| record.founder.as_ref() == Some(&self.instance) && !self.estranged);
        }
        if !server.is_stopped() && self.must_stop_at_once(record, observation) {
            return Some(Action::Stop(Shutdown::Immediate));
        }
        if matches!(self.action, Some(Action::Stop(_))) {
            return self.action.clone();
        }
        if self.is_foreign() {
            return observation.stopping.then(|| self.leave(record, server)).flatten();
        }
        self.revise_durable(record, observation);
        let overdue = self.stopping_since.is_some_and(|since| self.since(since) > self.policy.courtesy() * 2);
        if self.durable != self.stored && !overdue {
            return Some(Action::Store(self.durable.clone().into()));
        }
        if observation.stopping && (overdue || server.is_stopped() || !self.is_needed_a_moment(record)) {
            return self.leave(record, server);
        }
        let action = if record.system_id.is_none() {
            (record.founder.as_ref() == Some(&self.instance) && observation.data == Data::Absent)
                .then_some(Action::Initdb)
        } else if self.leads() {
            self.lead_action(record, server)
        } else {
            self.follow_action(record, server)
        };
        // A role may have changed what must be stored before it goes on.
        if self.durable == self.stored { action } else { Some(Action::Store(self.durable.clone().into())) }
    }

    /// Data that is not this cluster's is never started, and never discarded.
    pub(super) fn is_foreign(&self) -> bool {
        let data = self.seen.as_ref().map(|seen| &seen.observation.data);
        let stranger = |record: &Record| match &record.system_id {
            Some(id) => match data {
                Some(Data::Present(data)) => data != id,
                // With an identity, it is this member's own data that is damaged, and the repair ladder replaces it.
                Some(Data::Unreadable) => self.durable.id.is_none(),
                Some(Data::Absent) | None => false,
            },
            None => data.is_some_and(|data| *data != Data::Absent) && record.founder.as_ref() != Some(&self.instance),
        };
        self.estranged || self.record().is_some_and(stranger)
    }

    fn must_stop_at_once(&mut self, record: &Record, observation: &Observation) -> bool {
        let term = self.durable.term.as_ref();
        if observation.server.is_standby_leader() {
            // It acknowledges nothing, and can be disconnected as it runs.
            return term.is_some() && !self.term_is_over(record) && self.must_give_up(record, observation);
        }
        let is_standby_leaders = |term: &Term| record.replica.is_some() && term.epoch == record.epoch;
        if let Server::Primary(primary) = &observation.server
            && term.is_none_or(|term| term.timeline != primary.timeline || is_standby_leaders(term))
        {
            // Its WAL is on a timeline that nobody reserved for it, so its position would mislead an election.
            self.durable.id = None;
            return true;
        }
        term.is_some() && (self.term_is_over(record) || self.must_give_up(record, observation))
    }

    fn term_is_over(&self, record: &Record) -> bool {
        let founding = record.system_id.is_none();
        self.durable.term.as_ref().is_some_and(|term| !founding && (term.epoch != record.epoch || !self.leads()))
    }

    fn revise_durable(&mut self, record: &Record, observation: &Observation) {
        let stopped = observation.server.is_stopped();
        if (stopped || observation.server.is_standby_leader()) && self.term_is_over(record) {
            self.durable.term = None;
        }
        self.durable.followed_source_after =
            self.durable.followed_source_after.or(record.replica.map(|replica| replica.own));
        let is_placed = self.votes() || self.durable.follows.is_some() || self.durable.repair.is_some();
        if is_placed || observation.data == Data::Absent {
            self.durable.returned = None;
        }
        if record.founder.as_ref() == Some(&self.instance) {
            if self.durable.id.is_none() {
                self.renew_identity(None);
            }
            if let (Some(me), Data::Present(_), Server::Stopped { end }) =
                (self.me(), &observation.data, &observation.server)
                && let Some(timeline) = observation.is_copy.then_some(Timeline(1)).or(end.map(|end| end.timeline))
            {
                let sync = voter_set::first_sync(&me, &VoterSet::alone(me.clone()), &self.policy);
                let (epoch, promoted) = (record.epoch.next(), !observation.is_copy);
                self.durable.term = Some(Term { epoch, timeline, promoted, sync });
            }
        } else if stopped && record.system_id.is_some() {
            match (observation.data != Data::Absent, self.durable.id, self.durable.repair) {
                (false, None, _) | (false, Some(_), None) => self.renew_identity(Some(Repair::Clone)),
                // It starts as a standby, and finds out where it stands as any other does.
                (true, None, None) if self.durable.returned.is_some() => self.renew_identity(None),
                (true, None, repair) => self.renew_identity(repair.or(Some(Repair::Rewind))),
                (false, Some(_), Some(_)) => self.durable.repair = Some(Repair::Clone),
                (true, Some(_), _) => {}
            }
        }
    }

    /// Ends the member that this volume was, so that it never votes with less WAL than it acknowledged.
    pub(super) fn renew_identity(&mut self, repair: Option<Repair>) {
        self.durable.id = Some(self.next_id);
        self.next_id = MemberId(self.next_id.0.wrapping_add(1));
        self.durable.repair = repair;
        self.durable.term = None;
        self.durable.follows = None;
        self.disconnected = None;
    }

    pub(super) fn founding(&self, record: &Record) -> Option<Record> {
        let Data::Present(system_id) = self.seen.as_ref()?.observation.data.clone() else { return None };
        let term = self.stored.term.as_ref().filter(|_| self.durable == self.stored)?;
        let replica = (!term.promoted).then_some(Replica { own: Timeline(0), ending: false });
        let founded = Record { replica, ..record.founded_on(self.me()?, system_id, term.timeline) };
        (record.founder.as_ref() == Some(&self.instance)).then_some(founded)
    }

    /// A stopping voter keeps to its replication mode until the primary has done without it, or the election is over.
    fn is_needed_a_moment(&self, record: &Record) -> bool {
        let others_stay =
            record.voter_set.voters.iter().filter_map(|voter| self.report_of(voter)).any(|peer| !peer.stopping);
        self.votes() && !self.leads() && others_stay && self.may_linger()
    }

    /// Whether a stopping pod may still be held up.
    fn may_linger(&self) -> bool {
        self.stopping_since.is_some_and(|since| self.since(since) < self.policy.courtesy())
    }

    fn leave(&mut self, record: &Record, server: &Server) -> Option<Action> {
        if self.seen.as_ref().is_some_and(|seen| seen.observation.restarting) {
            return Some(if server.is_stopped() { Action::Exit } else { Action::Stop(Shutdown::Clean) });
        }
        if server.is_stopped() {
            let electing = (record.election_is_open() && self.votes()) || self.is_changing_hands();
            let handing_over = self.lead.abdicated || electing;
            return (!handing_over || self.server_age() >= self.policy.courtesy()).then_some(Action::Exit);
        }
        if self.leads() && matches!(server, Server::Primary(_)) && self.has_candidate(record, None) {
            let early = self.stopping_since.is_some_and(|since| self.since(since) < PROXY_PERIOD);
            return (!early).then(|| self.hand_over(self.request(Verb::Switchover).cloned(), self.may_linger()));
        }
        Some(Action::Stop(Shutdown::Clean))
    }
}
