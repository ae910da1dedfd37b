//! The timelines that lead to one timeline.

use crate::{Error, Lsn, Result, Segment, SegmentName, Timeline};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lineage {
    /// Oldest first, each with the position at which it was left.
    ancestors: Vec<(Timeline, Lsn)>,
    head: Timeline,
}

impl Lineage {
    /// A timeline with no ancestors, as the first is.
    pub fn root(timeline: Timeline) -> Self {
        Self { ancestors: Vec::new(), head: timeline }
    }

    /// Reads the history file of `timeline`.
    pub fn parse(timeline: Timeline, history: &[u8]) -> Result<Self> {
        let bad = || Error::Invalid(format!("{} is not a timeline's history", timeline.history_name()));
        let mut ancestors: Vec<(Timeline, Lsn)> = Vec::new();
        let text = String::from_utf8_lossy(history);
        for line in text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#')) {
            let mut fields = line.split_whitespace();
            let parent = Timeline(fields.next().and_then(|field| field.parse().ok()).ok_or_else(bad)?);
            let left: Lsn = fields.next().and_then(|field| field.parse().ok()).ok_or_else(bad)?;
            if parent >= timeline || ancestors.last().is_some_and(|(earlier, _)| *earlier >= parent) {
                return Err(bad());
            }
            // A recovery that stops before it reaches its target timeline forks before that timeline began.
            for (_, earlier) in &mut ancestors {
                *earlier = left.min(*earlier);
            }
            ancestors.push((parent, left));
        }
        Ok(Self { ancestors, head: timeline })
    }

    /// The newest timeline.
    pub fn head(&self) -> Timeline {
        self.head
    }

    /// Every timeline, oldest first, with the position at which it begins.
    pub fn timelines(&self) -> impl Iterator<Item = (Timeline, Lsn)> + '_ {
        let timelines = self.ancestors.iter().map(|(timeline, _)| *timeline).chain([self.head]);
        timelines.zip([Lsn(0)].into_iter().chain(self.ancestors.iter().map(|(_, left)| *left)))
    }

    /// Where an ancestor was left.
    pub fn left_at(&self, timeline: Timeline) -> Option<Lsn> {
        self.ancestors.iter().find(|(ancestor, _)| *ancestor == timeline).map(|(_, left)| *left)
    }

    /// The ancestors that were left within this segment.
    pub fn left_in(&self, segment: Segment) -> impl Iterator<Item = Timeline> + '_ {
        self.ancestors.iter().filter(move |(_, left)| left.segment() == segment).map(|(timeline, _)| *timeline)
    }

    /// The file that holds a segment: that of the newest timeline that begins in or before it.
    pub fn name_of(&self, segment: Segment) -> SegmentName {
        let outlasting = self.ancestors.iter().find(|(_, left)| left.segment() > segment);
        SegmentName { timeline: outlasting.map_or(self.head, |(timeline, _)| *timeline), segment }
    }

    /// Whether all that `timeline` held before `lsn` is part of this lineage.
    pub fn contains(&self, timeline: Timeline, lsn: Lsn) -> bool {
        timeline == self.head || self.left_at(timeline).is_some_and(|left| lsn <= left)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_segment_belongs_to_the_newest_timeline_that_begins_in_or_before_it() {
        let history = b"# note\n1\t0/3000100\tno recovery target\n\n2\t0/3000200\tx\n4\t0/6000000\tx\n";
        let lineage = Lineage::parse(Timeline(7), history).unwrap();
        let timelines: Vec<u32> = (2..8).map(|number| lineage.name_of(Segment(number)).timeline.0).collect();
        assert_eq!(timelines, [1, 4, 4, 4, 7, 7]);
        assert!(lineage.contains(Timeline(1), Lsn(0x300_0100)));
        assert!(!lineage.contains(Timeline(1), Lsn(0x300_0101)));
        assert!(!lineage.contains(Timeline(3), Lsn(0)));
        for bad in ["1", "x 0/1", "7 0/1", "2 0/1\n1 0/2"] {
            assert!(Lineage::parse(Timeline(7), bad.as_bytes()).is_err(), "{bad}");
        }
    }
}
