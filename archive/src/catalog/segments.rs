//! A set of segments, as runs.

use std::collections::BTreeMap;

use crate::Segment;

/// The last segment of each run, by its first. No two runs touch.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Segments(BTreeMap<Segment, Segment>);

impl Segments {
    pub fn insert(&mut self, segment: Segment) {
        if !self.contains(segment) {
            let before = segment.0.checked_sub(1).and_then(|number| self.run(Segment(number)));
            let last = self.0.remove(&segment.next()).unwrap_or(segment);
            self.0.insert(before.map_or(segment, |(first, _)| first), last);
        }
    }

    pub fn remove(&mut self, segment: Segment) {
        let Some((first, last)) = self.run(segment) else { return };
        self.0.remove(&first);
        if first < segment {
            self.0.insert(first, Segment(segment.0 - 1));
        }
        if segment < last {
            self.0.insert(segment.next(), last);
        }
    }

    fn run(&self, segment: Segment) -> Option<(Segment, Segment)> {
        let (first, last) = self.0.range(..=segment).next_back()?;
        (segment <= *last).then_some((*first, *last))
    }

    pub fn contains(&self, segment: Segment) -> bool {
        self.run(segment).is_some()
    }

    /// The last segment that follows this one without a gap.
    pub fn run_end(&self, segment: Segment) -> Option<Segment> {
        self.run(segment).map(|(_, last)| last)
    }

    pub fn first(&self) -> Option<Segment> {
        self.0.keys().next().copied()
    }

    pub fn last(&self) -> Option<Segment> {
        self.0.values().next_back().copied()
    }

    pub fn iter(&self) -> impl Iterator<Item = Segment> + '_ {
        self.0.iter().flat_map(|(first, last)| (first.0..=last.0).map(Segment))
    }
}

impl FromIterator<Segment> for Segments {
    fn from_iter<I: IntoIterator<Item = Segment>>(segments: I) -> Self {
        let mut set = Self::default();
        segments.into_iter().for_each(|segment| set.insert(segment));
        set
    }
}
