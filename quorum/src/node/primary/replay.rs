//! How much the standbys have yet to replay.
//!
//! A successor must replay all that it has before it is promoted. So must the others, before they can follow it onto
//! its timeline and hold its commits. One standby that keeps up is therefore not enough.

use std::time::Duration;

use super::backlog::{BRIEF_BYTES, backlog_bytes};
use super::lead::StopCheckpoint;
use crate::{Durability, Instance, Member, Node, Record, Server};

impl Node {
    /// On a primary whose commits wait for standbys: how long a failover would wait for replay. None if that cannot
    /// be said, as when a standby that it would need stands still.
    pub fn replay_backlog(&self) -> Option<Duration> {
        let (record, run) = (self.record().filter(|record| record.replica.is_none())?, self.lead.run.as_ref()?);
        if matches!(self.policy.durability, Durability::Async { .. }) || !self.is_serving() {
            return None;
        }
        let voter_set = &record.voter_set;
        let mut backlogs: Vec<Duration> =
            voter_set.voters.iter().filter_map(|voter| run.replays.get(&voter.id)?.backlog).collect();
        backlogs.sort();
        let needed = voter_set.read_quorum().max(voter_set.copies).min(voter_set.voters.len().saturating_sub(1));
        backlogs.get(needed.checked_sub(1)?).copied()
    }

    /// Whether to put a switchover off and serve on, rather than have clients wait while standbys replay.
    pub(super) fn awaits_replay(&mut self, record: &Record, candidate: &Instance) -> bool {
        let Some(Server::Primary(primary)) = self.server() else { return false };
        let is_close = |voter: &&Member| self.senders_of(primary, [*voter]).any(|it| backlog_bytes(it) <= BRIEF_BYTES);
        let close: Vec<&Member> = record.voter_set.voters.iter().filter(is_close).collect();
        let streaming = self.senders_of(primary, &record.voter_set.voters).count();
        let is_timely = close.len() >= record.voter_set.copies.min(streaming)
            && close.iter().any(|voter| voter.instance == *candidate);
        let (now, patience) = (self.now, self.policy.strain());
        let Some(run) = &mut self.lead.run else { return false };
        let waits = !is_timely
            && run.stop_checkpoint != StopCheckpoint::Checkpointing
            && now.saturating_sub(*run.handover_wanted_at.get_or_insert(now)) < patience;
        if waits {
            // One that was made will be stale by then.
            run.stop_checkpoint = StopCheckpoint::No;
        }
        waits
    }
}
