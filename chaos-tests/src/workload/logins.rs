//! Bounds the logins that a live but slow server is given.
//!
//! Behind a Service, servers cannot be told apart before a login. So connections to a dead one must not count, or
//! they would keep the client from its successor. The kernel of a frozen server still accepts them, which leaves
//! an answer as the only sign of life.

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};
use std::time::Duration;

use tokio::time::Instant;

pub const MAX_LOGINS: usize = 8;
/// A slow answer is forgotten after this, which is a little more than a login may take.
const MEMORY: Duration = Duration::from_secs(6);

#[derive(Default)]
pub(super) struct Logins {
    stages: RefCell<Vec<Weak<Cell<Stage>>>>,
    /// When the latest first answer came, and how long it took.
    latest: Cell<Option<(Instant, Duration)>>,
}

/// An accepted connection, which counts until this is dropped.
pub(super) struct Place(Rc<Cell<Stage>>);

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    SilentSince(Instant),
    Answered,
}

impl Logins {
    pub fn accepted(&self, now: Instant) -> Place {
        let (stage, mut stages) = (Rc::new(Cell::new(Stage::SilentSince(now))), self.stages.borrow_mut());
        stages.retain(|stage| stage.strong_count() > 0);
        stages.push(Rc::downgrade(&stage));
        Place(stage)
    }

    /// Keeps the place if the login may go on. A server that wakes up answers many connections at once.
    pub fn answered(&self, place: Place, now: Instant) -> Option<Place> {
        if let Stage::SilentSince(since) = place.0.replace(Stage::Answered) {
            self.latest.set(Some((now, now - since)));
        }
        (self.count(|stage| stage == Stage::Answered) <= MAX_LOGINS).then_some(place)
    }

    /// A silent connection is taken for live until it has waited twice as long as the latest answer took.
    pub fn has_room(&self, now: Instant) -> bool {
        let delay = self.latest.get().filter(|(at, _)| now - *at < MEMORY).map_or(Duration::ZERO, |(_, delay)| delay);
        let is_live = |stage| match stage {
            Stage::SilentSince(since) => now - since < 2 * delay,
            Stage::Answered => true,
        };
        self.count(is_live) < MAX_LOGINS
    }

    fn count(&self, counts: impl Fn(Stage) -> bool) -> usize {
        self.stages.borrow().iter().filter_map(Weak::upgrade).filter(|stage| counts(stage.get())).count()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Tries every 50 ms for a minute. A server, given the time in ms, says how long a connection made then waits for
    /// its first answer, and how long it lasts. Returns when each was made, and the most that were open at once after
    /// the first 10 s.
    fn minute(server: impl Fn(u64) -> (Option<u64>, u64)) -> (Vec<u64>, usize) {
        let (logins, start) = (Logins::default(), Instant::now());
        let (mut open, mut made, mut most) = (Vec::new(), Vec::new(), 0);
        for millis in (0..60_000).step_by(50) {
            let now = start + Duration::from_millis(millis);
            let advance = |(began, place): (u64, Place)| match server(began) {
                (_, length) if millis >= began + length => None,
                (Some(delay), _) if millis == began + delay => Some((began, logins.answered(place, now)?)),
                _ => Some((began, place)),
            };
            open = open.into_iter().filter_map(advance).collect();
            if logins.has_room(now) {
                open.push((millis, logins.accepted(now)));
                made.push(millis);
            }
            most = if millis < 10_000 { 0 } else { most.max(open.len()) };
        }
        (made, most)
    }

    #[test]
    fn a_slow_server_has_few_connections_at_once_whichever_step_is_slow() {
        for (delay, length) in [(50, 5_000), (50, 1_000), (1_000, 3_000), (4_000, 4_050)] {
            assert_eq!(minute(|_| (Some(delay), length)).1, MAX_LOGINS, "{delay} ms of {length}");
        }
    }

    #[test]
    fn a_server_that_freezes_delays_no_attempt() {
        let frozen = |millis| if (10_000..30_000).contains(&millis) { (None, 5_000) } else { (Some(50), 150) };
        assert_eq!(minute(frozen).0.len(), 60_000 / 50);
    }

    #[test]
    fn a_slow_server_that_freezes_delays_attempts_only_for_a_while() {
        let (made, _) = minute(|millis| (Some(1_000).filter(|_| millis < 10_000), 5_000));
        assert_eq!(made.iter().filter(|millis| **millis >= 20_000).count(), 40_000 / 50);
    }
}
