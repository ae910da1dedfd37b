//! Who is present, and the proofs with which a primary moves the voter set towards them.

use std::collections::BTreeSet;
use std::time::Duration;

use super::lead::{Barrier, Mark};
use crate::voter_set::{self, Attendance, Change};
use crate::{Action, Durability, Latency, Member, Node, Primary, Record, Sender, Server, VoterSet};

/// A member this close to the end of WAL can vote without holding commits up.
const CAUGHT_UP_BYTES: u64 = 16 << 20;

impl Node {
    pub(in crate::node) fn senders_of<'a>(
        &self,
        primary: &'a Primary,
        members: impl IntoIterator<Item = &'a Member>,
    ) -> impl Iterator<Item = &'a Sender> {
        let epoch = self.epoch();
        let sender = move |member: &Member| {
            primary.senders.iter().find(|sender| sender.id == member.id && sender.epoch == epoch)
        };
        members.into_iter().filter_map(sender)
    }

    pub(super) fn raise_barrier(&mut self, record: &Record, primary: &Primary) -> Option<Action> {
        let sync = self.stored.term.as_ref()?.sync.clone();
        let listed: Vec<&Sender> = self.senders_of(primary, &sync.standbys).collect();
        // Even under `Strict` the setting may have been empty, since the durability can change while postgres runs.
        let first =
            if record.voter_set.copies == 1 { Barrier::Checkpointer } else { Barrier::Walsenders(Mark::Unwritten) };
        let (_, barrier) = self.lead.run.as_mut()?.barrier.get_or_insert((sync.clone(), first));
        match *barrier {
            Barrier::Checkpointer => return Some(Action::Checkpoint),
            Barrier::Walsenders(Mark::Unwritten) => return Some(Action::Mark),
            Barrier::Walsenders(mark @ Mark::At(_)) => {
                let reloaded = |sender| listed.contains(&sender) && mark.passed_by(sender);
                if primary.senders.iter().filter(|sender| sender.counted).all(reloaded) {
                    *barrier = Barrier::Voters(Mark::Written);
                }
            }
            Barrier::Walsenders(Mark::Written) | Barrier::Voters(_) => {}
        }
        None
    }

    fn is_proven(&self, voter_set: &VoterSet) -> bool {
        let (Some(Server::Primary(primary)), Some(run)) = (self.server(), &self.lead.run) else { return false };
        let Some((sync, Barrier::Voters(mark @ Mark::At(_)))) = &run.barrier else { return false };
        let passed = self.senders_of(primary, voter_set.counted()).filter(|sender| mark.passed_by(sender)).count();
        self.durable.term.as_ref().is_some_and(|term| term.sync == *sync) && passed + 1 >= voter_set.copies
    }

    /// The record that takes the voter set a step towards the members that are present.
    pub(in crate::node) fn with_voter_set(&self, record: &Record) -> Option<Record> {
        match self.change(record)? {
            Change::Weaken(voter_set) => Some(record.with_voter_set(voter_set)),
            // A swap that was given up on could still land, and make a voter set that the new setting breaks.
            Change::Sync(_) => (!self.lead.confirmed).then(|| record.with_voter_set(record.voter_set.clone())),
            Change::Strengthen(voter_set) => self.is_proven(&voter_set).then(|| record.with_voter_set(voter_set)),
        }
    }

    pub(super) fn change(&self, record: &Record) -> Option<Change> {
        let Server::Primary(primary) = self.server()? else { return None };
        if self.loss(primary).is_some() || self.durable.repair.is_some() {
            return None;
        }
        // While the primary cannot be observed, its standbys only seem silent.
        self.seen.as_ref().filter(|seen| self.since(seen.at) < self.policy.after)?;
        let term =
            self.durable.term.as_ref().filter(|term| term.promoted && self.leads() && self.stopping_since.is_none())?;
        let me = self.me()?;
        let mut present: BTreeSet<Member> =
            record.voter_set.voters.iter().filter(|voter| **voter == me || !self.is_away(voter)).cloned().collect();
        let known = self
            .peers
            .iter()
            .filter_map(|(instance, peer)| Some(Member { instance: instance.clone(), id: peer.report.id? }));
        let members: BTreeSet<Member> = known.filter(|member| self.was_heard(member, self.policy.after)).collect();
        for sender in self.senders_of(primary, &members) {
            if sender.streaming && sender.flushed.0.saturating_add(CAUGHT_UP_BYTES) >= primary.flushed.0 {
                present.extend(members.iter().find(|member| member.id == sender.id && !self.is_away(member)).cloned());
            }
        }
        let asks = |voter| self.report_of(voter).is_some_and(|report| report.need.is_some());
        let is_doubtful = |member: &&Member| {
            self.is_ailing(member) || !(self.is_up(member) || self.was_heard(member, self.policy.absence()))
        };
        let doubtful = present.iter().filter(is_doubtful).cloned().collect();
        let attendance = Attendance { present, doubtful, release_asked: record.voter_set.voters.iter().any(asks) };
        voter_set::next_change(&me, &record.voter_set, &term.sync, &self.policy, &attendance)
    }

    pub(super) fn was_heard(&self, member: &Member, within: Duration) -> bool {
        let reply = self.lead.run.as_ref().and_then(|run| run.heard.get(&member.id));
        // A standby replies once a second when idle, which is too rare to judge by alone under a short timer.
        reply.is_some_and(|(_, at)| self.since(*at) < within.max(Duration::from_secs(2)))
    }

    /// A commit that waited for this member would be slow.
    pub(super) fn is_ailing(&self, member: &Member) -> bool {
        self.lossy.contains(&member.instance) || self.latency_of(member) == Some(Latency::Stalled)
    }

    fn is_away(&self, member: &Member) -> bool {
        let Some(run) = &self.lead.run else { return false };
        let last = self.peers.get(&member.instance).map(|peer| &peer.report);
        let leaving = self.policy.leaving.contains(&member.instance)
            || last.is_some_and(|report| report.id != Some(member.id) || report.need.is_some() || report.stopping);
        let just_elected = self.lead.promoting && !self.is_serving() && self.policy.durability == Durability::Available;
        let expected = self.since(run.since) < self.policy.absence() && (self.is_up(member) || !just_elected);
        leaving || !(expected || self.was_heard(member, self.policy.absence()))
    }
}
