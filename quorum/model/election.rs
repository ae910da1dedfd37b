//! Opening an election, disconnecting, choosing and promoting.
//!
//! A swap from a stale record fails and changes nothing, so only swaps from the current one are steps.

use crate::cluster::{Cluster, Step};
use crate::product;
use crate::rule::Rule;
use crate::state::{Id, Register, State, Term};
use crate::wal::Entry;

impl Cluster {
    pub fn election_steps(&self, state: &State, steps: &mut Vec<Step>) {
        let record = state.record;
        if record.primary.is_none() {
            let silent = state.hosts.iter().filter(|host| host.answer.is_none() && record.voter_set.of.has(host.id));
            steps.extend(silent.map(|host| Step::Answer(host.id)));
            let answers = state.hosts.each_ref().map(|host| host.answer);
            steps.extend(product::elected(record, answers).iter().copied().map(Step::Choose));
        } else if record.epoch < self.bounds.epochs {
            steps.push(Step::OpenElection);
        }
        // A winner that has not heard of a later epoch goes ahead.
        for host in &state.hosts {
            let fit = |term: &Term| term.run.is_none() && host.wal.end().timeline < term.timeline;
            let Some(term) = host.term.filter(fit) else { continue };
            steps.push(Step::Promote { winner: host.id, onto: term.timeline });
            if !self.keeps(Rule::ReservedTimeline) {
                steps.push(Step::Promote { winner: host.id, onto: term.timeline + 1 });
            }
            if !self.keeps(Rule::ResumeOnTimeline) {
                steps.push(Step::Restart(host.id));
            }
        }
    }

    pub fn answer(&self, state: &mut State, voter: Id) -> Option<()> {
        if self.keeps(Rule::Disconnect) {
            state.stop_receiving(voter);
        }
        let epoch = state.record.epoch;
        let host = state.host_mut(voter);
        if self.keeps(Rule::StorePromise) {
            host.promise = epoch;
        }
        match self.without.filter(|_| host.running().is_some()) {
            Some(Rule::StopOldPrimary) => {}
            Some(Rule::EndTerm) => host.restart()?,
            _ => host.term = None,
        }
        let mut end = host.wal.end();
        if !self.keeps(Rule::TimelineFirst) {
            end.timeline = 1;
        }
        host.answer = Some((voter, end));
        Some(())
    }

    /// Stores a record that names a winner, whose term begins unless its volume has been lost since it answered.
    pub fn install(&self, state: &mut State, record: Register) -> Option<()> {
        let Register { epoch, timeline, primary, voter_set } = record;
        let winner = primary?;
        state.store(record)?;
        state.hosts.iter_mut().for_each(|host| host.answer = None);
        let host = state.host_mut(winner);
        if host.id == winner && !host.wal.is_empty() {
            let sync = product::first_sync(self.spec(), winner, voter_set);
            host.promise = epoch;
            host.term = Some(Term { epoch, timeline, sync, run: None });
            state.stop_receiving(winner);
        }
        Some(())
    }
}

impl State {
    pub fn promote(&mut self, winner: Id, onto: u8) -> Option<()> {
        let host = self.host_mut(winner);
        host.wal.push(Entry { epoch: host.term?.epoch, timeline: onto, commit: false });
        host.restart()
    }
}
