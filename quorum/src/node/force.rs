//! Elections that go past the claim, and so can lose acknowledged commits: on request, and in `Async`.

use std::collections::BTreeSet;

use super::Node;
use crate::{Claim, Condition, Data, Durability, Lsn, Member, Record, Verb};

impl Node {
    /// The record that opens an election among fewer voters than the claim needs.
    pub(super) fn forcing(&self, record: &Record) -> Option<Record> {
        if !self.is_abandoned(record) || self.stored.repair.is_some() || self.stored.id != self.durable.id {
            return None;
        }
        let named = self.is_asked_to_force(record).then(|| self.instance.clone());
        let voters = if named.is_some() { self.survivors(record) } else { self.close_followers(record) };
        (!voters.is_empty()).then(|| record.forced_to(Claim { voters, copies: 1 }, named))
    }

    /// This member, and every other that is here with its data whole. All must answer, so the furthest wins.
    fn survivors(&self, record: &Record) -> BTreeSet<Member> {
        let known = self.peers.values().map(|peer| &peer.report);
        let members = known.filter_map(|report| Some(Member { instance: report.instance.clone(), id: report.id? }));
        let is_whole = |member: &Member| {
            self.report_of(member).is_some_and(|report| report.need.is_none() && report.condition != Condition::Failed)
        };
        members.filter(|member| is_whole(member) && !record.is_led_by(member.id)).chain(self.me()).collect()
    }

    pub(super) fn is_asked_to_force(&self, record: &Record) -> bool {
        let has_data = self.seen.as_ref().is_some_and(|seen| matches!(seen.observation.data, Data::Present(_)));
        self.request(Verb::Promote) == Some(&self.instance)
            && has_data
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
        if record.claim.copies > 1 {
            return BTreeSet::new();
        }
        let received = |voter: &Member| -> Option<Lsn> {
            if Some(voter.id) == self.durable.id {
                return self.received();
            }
            self.word_of(voter).filter(|report| report.condition != Condition::Failed)?.received
        };
        let close = |voter: &&Member| received(voter).is_some_and(|lsn| end.0.saturating_sub(lsn.0) <= max_lag_bytes);
        record.claim.voters.iter().filter(|voter| !record.is_led_by(voter.id)).filter(close).cloned().collect()
    }
}
