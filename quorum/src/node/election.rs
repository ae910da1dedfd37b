//! Suspecting a primary, opening an election, disconnecting, and choosing the winner.

use std::cmp::Reverse;

use super::Node;
use crate::{Condition, Effect, Member, Position, Record, ReplicationMode, Server, Settings, Verb};

impl Node {
    /// The record that takes an election a step further, if this member should write one.
    pub(super) fn electing(&self, record: &Record) -> Option<Record> {
        if record.election_is_open() {
            return self.choose(record);
        }
        let opens = if self.leads() {
            let is_done = self.is_at_rest() && !self.is_demoting(record);
            self.lead.abdicated && (is_done || self.lead.is_unfit())
        } else {
            self.votes() && self.suspects() && self.should_elect(record) && !self.others_see_primary(record)
        };
        // A primary may take so long to stop for a switchover that a standby opens the election.
        opens.then(|| record.opened_for(self.lead.preferred.as_ref().or(self.request(Verb::Switchover)).cloned()))
    }

    pub(super) fn suspects(&self) -> bool {
        let primary = self.record().and_then(|record| record.primary.as_ref());
        self.since(self.primary_alive_at) >= self.policy.after
            || primary.is_some_and(|primary| self.lossy.contains(&primary.instance))
    }

    /// Asks the primary's PostgreSQL itself when its agent has gone quiet: a silent agent is no reason for a failover.
    pub(super) fn probe(&mut self) -> Option<Effect> {
        let quiet = self.durable.repair.is_none() && self.since(self.primary_alive_at) > self.policy.after / 3;
        let due = !self.probing && self.since(self.probed_at) >= self.policy.heartbeat() / 2;
        if !due || self.leads() || !(quiet || self.is_stalling()) {
            return None;
        }
        let address = self.primary_address()?;
        self.probing = true;
        self.probed_at = self.now;
        Some(Effect::Probe(address))
    }

    /// Whether another voter could answer an election now. A primary counts only if stopping it would be a cure.
    pub(super) fn is_reachable(&self, record: &Record, voter: &Member) -> bool {
        match self.report_of(voter).map(|report| report.condition) {
            None | Some(Condition::Failed) => false,
            Some(Condition::Hung) => true,
            Some(Condition::Down | Condition::Up | Condition::Streaming) => !record.is_led_by(voter.id),
        }
    }

    pub(super) fn reachable_voters(&self, record: &Record) -> usize {
        record.voter_set.voters.iter().filter(|voter| self.is_reachable(record, voter)).count()
    }

    pub(super) fn can_elect(&self, record: &Record) -> bool {
        record.voter_set.has_read_quorum(|voter| Some(voter.id) == self.durable.id || self.is_reachable(record, voter))
    }

    /// Voters that are a read quorum only because others do not count may be too few to commit, and be the ones that
    /// are cut off. They leave the primary the time to do without them.
    fn should_elect(&self, record: &Record) -> bool {
        let enough = record.voter_set.copies.min(record.voter_set.read_quorum());
        self.can_elect(record)
            && (self.reachable_voters(record) + 1 >= enough
                || self.since(self.primary_alive_at) >= self.policy.absence() + self.policy.after)
    }

    /// Whether the primary and the standbys that still see it are enough to commit.
    pub(super) fn others_see_primary(&self, record: &Record) -> bool {
        let standbys = record.voter_set.voters.iter().filter(|voter| !record.is_led_by(voter.id));
        let witnesses = standbys.filter_map(|voter| self.word_of(voter)).filter(|report| report.sees_primary).count();
        witnesses > 0 && witnesses + 1 >= record.voter_set.copies
    }

    /// Fixes this member's answer to the open election, once its promise is stored and its WAL cannot grow.
    pub(super) fn note_disconnection(&mut self) {
        let Some(epoch) = self.stored.record.as_ref().map(|record| record.epoch) else { return };
        let promised = epoch == self.epoch() && self.stored.term.is_none() && self.stored.id == self.durable.id;
        if !promised || !self.votes() || self.disconnected_at().is_some() || self.is_foreign() {
            return;
        }
        let is_disconnected = |settings: Option<&Settings>| {
            settings.is_some_and(|settings| settings.replication_mode == ReplicationMode::Disconnected)
        };
        let end = match self.settled_server() {
            Some(Server::Stopped { end }) => *end,
            Some(Server::Standby(standby)) => standby
                .end
                .filter(|_| is_disconnected(self.written.as_ref()) && is_disconnected(standby.settings.as_ref())),
            Some(Server::Starting | Server::Silent | Server::Primary(_)) | None => None,
        };
        self.disconnected = end.map(|end| (epoch, end));
    }

    pub(super) fn disconnected_at(&self) -> Option<Position> {
        self.disconnected.filter(|(epoch, _)| *epoch == self.epoch() && self.votes()).map(|(_, end)| end)
    }

    /// Names the voter that holds the most, once a read quorum has answered.
    fn choose(&self, record: &Record) -> Option<Record> {
        let mut answers = Vec::new();
        let (mut awaited, mut awaits_uncounted) = (None, false);
        for voter in &record.voter_set.voters {
            let (end, stopping, slots, has_room) = match self.report_of(voter) {
                _ if Some(voter.id) == self.durable.id => {
                    (self.disconnected_at(), self.stopping_since.is_some(), self.slot_copies(), self.has_room())
                }
                Some(report) => {
                    let end = self.word_of(voter).and_then(|report| report.disconnected_at);
                    (end, report.stopping, report.slot_copies, report.has_room)
                }
                None => continue,
            };
            // It decides among equals. A logical slot that the winner has no copy of is lost, and a full winner takes no writes.
            let preferred = record.preferred.as_ref() == Some(&voter.instance);
            let merit = (!stopping, preferred, slots, has_room, self.policy.is_settled(&voter.instance));
            match end {
                Some(end) => answers.push((end, merit, Reverse(voter))),
                None => {
                    awaited = awaited.max(Some(merit));
                    awaits_uncounted |= record.voter_set.uncounted.contains(&voter.id)
                        && (Some(voter.id) == self.durable.id || self.is_up(voter));
                }
            }
        }
        let has_answered = |voter: &Member| answers.iter().any(|(.., Reverse(member))| *member == voter);
        let &(end, merit, Reverse(best)) =
            answers.iter().max().filter(|_| record.voter_set.has_read_quorum(has_answered))?;
        // In a switchover the old primary answers first, and a better candidate is about to. A voter in the old
        // primary's zone often has the most WAL, and would have to be rewound before it could hold a commit.
        let is_early = awaits_uncounted && answers.len() < record.voter_set.read_quorum();
        let hold_on = (awaited > Some(merit) || is_early) && self.since(self.reign_since) < self.policy.courtesy();
        if hold_on { None } else { self.outcome(record, best.clone(), end, answers.len()) }
    }
}
