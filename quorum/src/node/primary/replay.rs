//! How much the standbys have yet to replay.
//!
//! A successor must replay all that it has before it is promoted. So must the others, before they can follow it onto
//! its timeline and hold its commits. One standby that keeps up is therefore not enough.

use std::time::Duration;

use super::lead::StopCheckpoint;
use crate::{Durability, Instance, Lsn, Member, Moment, Node, Record, Sender, Server};

/// A standby replays this much WAL in a fraction of a second.
const BRIEF_BYTES: u64 = 2 << 20;
const LEAST_SPAN: Duration = Duration::from_millis(400);

/// What the primary has seen of one standby's replay.
#[derive(Clone, Copy, Debug)]
pub(super) struct Replay {
    replayed: Lsn,
    at: Moment,
    /// How long it would take to finish at its last pace. None while it stands still.
    backlog: Option<Duration>,
}

fn backlog_bytes(sender: &Sender) -> u64 {
    sender.flushed.0.saturating_sub(sender.replayed.0)
}

impl Replay {
    pub(super) fn after(last: Option<Self>, sender: &Sender, now: Moment) -> Self {
        let backlog = match last.map(|last| (last, now.saturating_sub(last.at))) {
            _ if backlog_bytes(sender) <= BRIEF_BYTES => Some(Duration::ZERO),
            Some((last, span)) if span < LEAST_SPAN => return last,
            Some((last, span)) => {
                let pace = sender.replayed.0.saturating_sub(last.replayed.0) as f64 / span.as_secs_f64();
                Duration::try_from_secs_f64(backlog_bytes(sender) as f64 / pace).ok()
            }
            None => None,
        };
        Self { replayed: sender.replayed, at: now, backlog }
    }
}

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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Epoch, MemberId};

    #[test]
    fn a_backlog_is_measured_at_the_standbys_own_pace() {
        let mut last = None;
        // The time in milliseconds, the MiB received and replayed, and the backlog in milliseconds.
        let looks = [(0, 10, 9, Some(0)), (500, 30, 14, Some(1600)), (510, 31, 14, Some(1600)), (1000, 40, 14, None)];
        for (millis, flushed, replayed, expected) in looks {
            let [flushed, replayed] = [flushed, replayed].map(|mebibytes: u64| Lsn(mebibytes << 20));
            let sender = Sender {
                id: MemberId(1),
                epoch: Epoch(1),
                streaming: true,
                flushed,
                replayed,
                counted: true,
                reply: 0,
            };
            let replay = *last.insert(Replay::after(last, &sender, Duration::from_millis(millis)));
            assert_eq!(replay.backlog.map(|backlog| backlog.as_millis()), expected, "at {millis} ms");
        }
    }
}
