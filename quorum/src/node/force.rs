//! Elections that go past the voter set, and so can lose acknowledged commits: among volumes that have come back, on
//! request, and in `Async`.

use std::collections::BTreeSet;

use super::Node;
use crate::{Condition, Data, Durability, Holder, Instance, Lsn, Member, Record, Repair, Report, Verb, VoterSet};

/// The data of a member that awaits a rewind is still whole.
fn holder(report: &Report) -> Option<Holder<'_>> {
    let is_whole = report.need != Some(Repair::Clone) && report.condition != Condition::Failed;
    Some(Holder { instance: &report.instance, id: report.id.filter(|_| is_whole)?, returned: report.returned })
}

/// It can answer an election, or is sure to have nothing to say.
fn is_accounted_for(report: &Report) -> bool {
    let runs = matches!(report.condition, Condition::Up | Condition::Streaming);
    report.id.is_some() && !report.stopping && report.condition != Condition::Failed && (runs || report.need.is_some())
}

impl Node {
    /// The record that opens an election among other voters than the voter set needs. All must answer, so the furthest wins.
    pub(super) fn forcing(&self, record: &Record) -> Option<Record> {
        if !self.is_abandoned(record) || self.stored.repair.is_some() || self.stored.id != self.durable.id {
            return None;
        }
        let own = self.report();
        let recent = self.peers.values().filter(|peer| self.since(peer.at) < self.policy.after);
        let reports: Vec<&Report> = recent.map(|peer| &peer.report).chain([&own]).collect();
        let mut holders: Vec<Holder> = reports.iter().copied().filter_map(holder).collect();
        let is_primary_here = reports.iter().any(|report| report.id.is_some_and(|id| record.is_led_by(id)));
        holders.retain(|holder| !record.is_led_by(holder.id));

        let speaks = |instance: &Instance| {
            let is_current =
                |report: &Report| report.record.as_ref().is_some_and(|theirs| theirs.serial == record.serial);
            reports.iter().any(|report| report.instance == *instance && is_current(report) && is_accounted_for(report))
        };
        let all_are_back = !is_primary_here
            && self.policy.instances.contains(&self.instance)
            && self.policy.instances.iter().all(speaks)
            && record.is_covered_by(&holders);
        let named = self.is_asked_to_force(record).then(|| self.instance.clone());
        if named.is_none() && !all_are_back {
            let voters = self.close_followers(record);
            return (!voters.is_empty()).then(|| record.forced_to(VoterSet::new(voters, 1), None));
        }
        let member = |holder: &Holder| Member { instance: holder.instance.clone(), id: holder.id };
        let voters = holders.iter().map(member).chain(named.as_ref().and(self.me())).collect();
        let election = record.forced_to(VoterSet::new(voters, 1), named);
        Some(if holders.iter().any(|holder| holder.returned.is_some()) {
            election.leaping(self.next_id)
        } else {
            election
        })
    }

    pub(super) fn has_data(&self) -> bool {
        self.seen.as_ref().is_some_and(|seen| matches!(seen.observation.data, Data::Present(_)))
    }

    pub(super) fn is_asked_to_force(&self, record: &Record) -> bool {
        self.request(Verb::Force) == Some(&self.instance)
            && self.has_data()
            && !self.is_foreign()
            && self.is_abandoned(record)
    }

    /// No primary has been seen for longer than a cut-off one takes to stop itself, and no safe election can replace it.
    fn is_abandoned(&self, record: &Record) -> bool {
        record.system_id.is_some()
            && !self.leads()
            && self.since(self.primary_alive_at) >= self.policy.absence() + self.policy.after
            && !self.can_elect(record)
            && !self.others_see_primary(record)
    }

    /// In `Async`, the standbys that are within the lag limit of where the primary's WAL was last said to end.
    fn close_followers(&self, record: &Record) -> BTreeSet<Member> {
        let (Durability::Async { max_lag_bytes }, Some(end)) = (self.policy.durability, self.primary_end) else {
            return BTreeSet::new();
        };
        // The primary may have heard of another durability already.
        if record.voter_set.copies > 1 {
            return BTreeSet::new();
        }
        let received = |voter: &Member| -> Option<Lsn> {
            if Some(voter.id) == self.durable.id {
                return self.received();
            }
            self.word_of(voter).filter(|report| report.condition != Condition::Failed)?.received
        };
        let close = |voter: &&Member| received(voter).is_some_and(|lsn| end.0.saturating_sub(lsn.0) <= max_lag_bytes);
        record.voter_set.voters.iter().filter(|voter| !record.is_led_by(voter.id)).filter(close).cloned().collect()
    }
}
