//! The WAL that one standby has received and not yet replayed.

use std::time::Duration;

use crate::{Lsn, Moment, Sender};

/// A standby replays this much WAL in a fraction of a second.
pub(super) const BRIEF_BYTES: u64 = 2 << 20;
const LEAST_SPAN: Duration = Duration::from_millis(400);

/// What the primary has seen of one standby's replay.
#[derive(Clone, Copy, Debug)]
pub(super) struct Replay {
    replayed: Lsn,
    at: Moment,
    /// How long it would take to finish at its last pace. None while it stands still.
    pub(super) backlog: Option<Duration>,
}

pub(super) fn backlog_bytes(sender: &Sender) -> u64 {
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
