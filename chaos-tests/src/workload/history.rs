//! What a writer was told, and what follows from it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::Range;
use std::time::Duration;

use howdah_lab::moment::Moment;
use serde::{Deserialize, Serialize};

/// How many microseconds a client's clock is behind the machine's. One value for all clients keeps their order.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Skew(i64);

impl Skew {
    pub fn between(theirs: Moment, ours: Moment) -> Self {
        Self(ours.0.wrapping_sub(theirs.0) as i64)
    }

    pub fn correct(self, mut event: Event) -> Event {
        if let Event::Acknowledged { began, at, .. } = &mut event {
            (began.0, at.0) = (began.0.saturating_add_signed(self.0), at.0.saturating_add_signed(self.0));
        }
        event
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Event {
    /// The commit returned success, with no warning.
    Acknowledged { value: u64, began: Moment, at: Moment, timeline: u32 },
    /// The server answered with an error, and went on. The value must not be stored.
    Refused { value: u64, reason: String },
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

    /// Whether a server has taken or refused a write.
    pub fn has_answer(&self) -> bool {
        self.0.iter().any(|event| matches!(event, Event::Acknowledged { .. } | Event::Refused { .. }))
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
        self.outage_within(Moment(0), Moment::NEVER)
    }

    /// The longest such gap that overlaps a period.
    pub fn outage_within(&self, from: Moment, to: Moment) -> Duration {
        let times = || self.commits().map(|(_, _, at)| at);
        let gaps = times().zip(times().skip(1)).filter(|(earlier, later)| *earlier < to && *later > from);
        gaps.map(|(earlier, later)| later.since(earlier)).max().unwrap_or_default()
    }

    /// The start and the end of each gap of at least this length.
    pub fn gaps(&self, shortest: Duration) -> Vec<(Moment, Moment)> {
        let times = || self.commits().map(|(_, _, at)| at);
        times().zip(times().skip(1)).filter(|(earlier, later)| later.since(*earlier) >= shortest).collect()
    }

    /// When a commit was first acknowledged on another timeline than the last before `moment`.
    pub fn new_timeline_at(&self, moment: Moment) -> Option<Moment> {
        let commits = || {
            self.0.iter().filter_map(|event| match event {
                Event::Acknowledged { at, timeline, .. } => Some((*at, *timeline)),
                _ => None,
            })
        };
        let (_, old) = commits().rfind(|(at, _)| *at < moment)?;
        commits().find(|(at, timeline)| *at > moment && *timeline != old).map(|(at, _)| at)
    }

    pub fn last_acknowledged_at(&self) -> Option<Moment> {
        self.commits().next_back().map(|(_, _, at)| at)
    }

    pub fn acknowledged_at(&self, value: u64) -> Option<Moment> {
        self.commits().find(|(known, _, _)| *known == value).map(|(_, _, at)| at)
    }

    pub fn commits_per_second(&self, origin: Moment) -> Vec<usize> {
        let mut counts = Vec::new();
        for second in self.commits().map(|(_, _, at)| at.since(origin).as_secs() as usize) {
            counts.resize(counts.len().max(second + 1), 0);
            counts[second] += 1;
        }
        counts
    }

    pub fn refused_among(&self, stored: &BTreeSet<u64>) -> Vec<u64> {
        let refused = |event: &Event| if let Event::Refused { value, .. } = event { Some(*value) } else { None };
        self.0.iter().filter_map(refused).filter(|value| stored.contains(value)).collect()
    }

    /// An older timeline that acknowledged a write which began after a newer one had acknowledged one, and that newer one.
    pub fn rival_timelines<'a>(histories: impl Iterator<Item = &'a Self>) -> Option<(u32, u32)> {
        // For each timeline: its first acknowledgement, and the start of its last acknowledged write.
        let mut spans = BTreeMap::new();
        for event in histories.flat_map(|history| &history.0) {
            if let Event::Acknowledged { began, at, timeline, .. } = *event {
                let (first, last) = spans.entry(timeline).or_insert((at, began));
                (*first, *last) = (at.min(*first), began.max(*last));
            }
        }
        spans.iter().find_map(|(old, (_, last))| {
            spans.iter().find(|(new, (first, _))| *new > old && first < last).map(|(new, _)| (*old, *new))
        })
    }

    /// The reasons for everything that was not acknowledged.
    pub fn errors(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter_map(|event| match event {
            Event::Acknowledged { .. } => None,
            Event::Unknown { reason, .. } | Event::Refused { reason, .. } | Event::Unreachable { reason } => {
                Some(reason.as_str())
            }
        })
    }

    pub fn missing_from(&self, stored: &BTreeSet<u64>) -> Vec<u64> {
        self.commits().map(|(value, _, _)| value).filter(|value| !stored.contains(value)).collect()
    }

    /// For a copy that ends at some moment of `stop`: the values that it lacks although they were acknowledged before,
    /// and those that it has although they were begun after. Values are begun in their order.
    pub fn differences(&self, stored: &BTreeSet<u64>, stop: Range<Moment>) -> (Vec<u64>, Vec<u64>) {
        let due = self.commits().filter(|(_, _, at)| *at < stop.start).map(|(value, _, _)| value);
        let too_late = self.commits().filter(|(_, began, _)| *began > stop.end).map(|(value, _, _)| value).min();
        let surplus = too_late.into_iter().flat_map(|first| stored.range(first..)).copied().collect();
        (due.filter(|value| !stored.contains(value)).collect(), surplus)
    }

    fn commits(&self) -> impl DoubleEndedIterator<Item = (u64, Moment, Moment)> {
        self.0.iter().filter_map(|event| match event {
            Event::Acknowledged { value, began, at, .. } => Some((*value, *began, *at)),
            Event::Unknown { .. } | Event::Refused { .. } | Event::Unreachable { .. } => None,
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
        let commit =
            |value, began, at| Event::Acknowledged { value, began: Moment(began), at: Moment(at), timeline: 1 };
        History(vec![
            commit(1, 0, 10),
            Event::Unknown { value: 2, reason: "reset".into() },
            Event::Unreachable { reason: "refused".into() },
            Event::Refused { value: 6, reason: "read-only".into() },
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
    fn a_clock_that_is_ahead_or_behind_is_corrected() {
        for theirs in [1_000, 9_000] {
            let event = Event::Acknowledged { value: 1, began: Moment(theirs), at: Moment(theirs + 7), timeline: 1 };
            let history = History(vec![Skew::between(Moment(theirs), Moment(5_000)).correct(event)]);
            assert_eq!(history.commits().next(), Some((1, Moment(5_000), Moment(5_007))));
        }
    }

    #[test]
    fn only_acknowledged_values_can_be_lost() {
        assert_eq!(history().missing_from(&[1, 3, 4, 5].into()), [0; 0]);
        assert_eq!(history().missing_from(&[1, 2, 4, 5].into()), [3]);
    }

    #[test]
    fn a_copy_has_all_from_before_its_end_and_nothing_from_after() {
        let differences = |stored: &[u64], from, to| {
            history().differences(&stored.iter().copied().collect(), Moment(from)..Moment(to))
        };
        for in_flight in [&[1, 4][..], &[1, 2, 3, 4]] {
            assert_eq!(differences(in_flight, 912, 912), (vec![], vec![]));
        }
        assert_eq!(differences(&[1, 5, 7], 912, 912), (vec![4], vec![5, 7]));
        assert_eq!(differences(&[5], 20, 925), (vec![1], vec![]));
    }

    #[test]
    fn only_a_refused_value_must_be_absent() {
        assert_eq!(history().refused_among(&[1, 2, 6].into()), [6]);
    }

    #[test]
    fn a_late_answer_from_an_old_primary_is_no_rivalry_and_a_new_write_is() {
        let successor =
            |at| History(vec![Event::Acknowledged { value: 1, began: Moment(0), at: Moment(at), timeline: 2 }]);
        assert_eq!(History::rival_timelines([history(), successor(925)].iter()), None);
        assert_eq!(History::rival_timelines([history(), successor(915)].iter()), Some((1, 2)));
    }

    #[test]
    fn a_write_from_before_a_moment_says_nothing_about_after_it() {
        assert_eq!(history().acknowledged_since(Moment(100)), 2);
    }
}
