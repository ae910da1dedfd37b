//! What a writer was told, and what follows from it.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::LazyLock;
use std::time::{Duration, Instant, SystemTime};

use serde::{Deserialize, Serialize};

/// Microseconds since 1970. The machine and its containers share one clock, so their moments compare.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Moment(u64);

impl Moment {
    /// Within one process, this never goes back.
    pub fn now() -> Self {
        static START: LazyLock<(Duration, Instant)> =
            LazyLock::new(|| (SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(), Instant::now()));
        Self((START.0 + START.1.elapsed()).as_micros() as u64)
    }

    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0))
    }
}

impl fmt::Display for Moment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Event {
    /// The commit returned success, with no warning.
    Acknowledged { value: u64, began: Moment, at: Moment },
    /// The commit failed, warned or never returned. The value may be stored or not.
    Unknown { value: u64, reason: String },
    /// A connection could not be made.
    Unreachable { reason: String },
}

/// Events in the order in which they happened.
#[derive(Clone, Debug, Default)]
pub struct History(Vec<Event>);

impl History {
    pub fn add(&mut self, event: Event) {
        self.0.push(event);
    }

    pub fn acknowledged(&self) -> usize {
        self.commits().count()
    }

    /// How many writes began after a moment and were acknowledged.
    pub fn acknowledged_since(&self, moment: Moment) -> usize {
        self.commits().rev().take_while(|(_, _, at)| *at > moment).filter(|(_, began, _)| *began > moment).count()
    }

    /// The longest gap between two acknowledged commits.
    pub fn outage(&self) -> Duration {
        let times = || self.commits().map(|(_, _, at)| at);
        times().zip(times().skip(1)).map(|(earlier, later)| later.since(earlier)).max().unwrap_or_default()
    }

    /// The reasons for everything that was not acknowledged.
    pub fn errors(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter_map(|event| match event {
            Event::Acknowledged { .. } => None,
            Event::Unknown { reason, .. } | Event::Unreachable { reason } => Some(reason.as_str()),
        })
    }

    pub fn missing_from(&self, stored: &BTreeSet<u64>) -> Vec<u64> {
        self.commits().map(|(value, _, _)| value).filter(|value| !stored.contains(value)).collect()
    }

    fn commits(&self) -> impl DoubleEndedIterator<Item = (u64, Moment, Moment)> {
        self.0.iter().filter_map(|event| match event {
            Event::Acknowledged { value, began, at } => Some((*value, *began, *at)),
            Event::Unknown { .. } | Event::Unreachable { .. } => None,
        })
    }
}

impl fmt::Display for History {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (commits, gap, errors) = (self.acknowledged(), self.outage(), self.errors().count());
        write!(f, "{commits} commits acknowledged, longest gap {gap:.2?}, {errors} errors")?;
        self.errors().last().map_or(Ok(()), |last| write!(f, ", the last of them: {last}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Value 3 began before an outage and was acknowledged after it; value 2 never was.
    fn history() -> History {
        let commit = |value, began, at| Event::Acknowledged { value, began: Moment(began), at: Moment(at) };
        History(vec![
            commit(1, 0, 10),
            Event::Unknown { value: 2, reason: "reset".into() },
            Event::Unreachable { reason: "refused".into() },
            commit(4, 900, 910),
            commit(3, 30, 915),
            commit(5, 920, 930),
        ])
    }

    #[test]
    fn the_outage_is_the_longest_gap_between_acknowledgements() {
        assert_eq!(history().outage(), Duration::from_micros(900));
    }

    #[test]
    fn only_acknowledged_values_can_be_lost() {
        assert_eq!(history().missing_from(&[1, 3, 4, 5].into()), [0; 0]);
        assert_eq!(history().missing_from(&[1, 2, 4, 5].into()), [3]);
    }

    #[test]
    fn a_write_from_before_a_moment_says_nothing_about_after_it() {
        assert_eq!(history().acknowledged_since(Moment(100)), 2);
    }
}
