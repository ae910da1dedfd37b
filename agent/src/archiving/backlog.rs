//! Decides which segments a primary uploads next, and when it says how far it has come. It does no I/O.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use howdah_archive::{Lineage, Lsn, Progress, Segment, SegmentName};
use jiff::Timestamp;
use tokio::time::Instant;

/// How often a cluster that is being written to gets a mark.
pub const MARK_PERIOD: Duration = Duration::from_secs(40);
/// WAL that is this much later than it may be shows that the repository is too slow.
pub const PATIENCE: Duration = Duration::from_secs(20);
/// Some stores take no more writes to one object.
const BETWEEN_NOTES: Duration = Duration::from_secs(1);
const PAGE_BYTES: u64 = 8192;
/// How many segments go between two notes of progress.
const BATCH: usize = 32;
const MOST_MARKS: usize = 64;

/// A commit of the agent's own. Recovery to any time up to `time` finds a commit to stop at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mark {
    pub time: Timestamp,
    /// The commit lies before this.
    pub lsn: Lsn,
    pub made: Instant,
}

impl Mark {
    /// `insertion` is where the next record will begin. After a full page that is past the next one's header, which
    /// nothing may flush for a long time.
    pub fn new(time: Timestamp, insertion: Lsn, made: Instant) -> Self {
        let header = if insertion.offset() < PAGE_BYTES { 40 } else { 24 };
        let lsn = if insertion.0 % PAGE_BYTES == header { Lsn(insertion.0 - header) } else { insertion };
        Self { time, lsn, made }
    }
}

pub struct Backlog {
    lineage: Lineage,
    /// The repository has the whole segments before this, and pieces of the rest.
    through: Lsn,
    time: Option<Timestamp>,
    marks: VecDeque<Mark>,
    /// Anything has been stored since this began.
    has_stored: bool,
    /// The progress that was last written to the repository, and when.
    noted: Option<(Progress, Instant)>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Batch {
    pub names: Vec<SegmentName>,
    /// How many segments before `end` are nowhere to be had.
    pub lost: u64,
    pub end: Segment,
}

impl Backlog {
    /// `stored` is the progress of the newest timeline in the lineage that has any, and `held` is the oldest WAL that
    /// this instance is sure to have.
    pub fn resume(lineage: Lineage, stored: Option<Progress>, held: Lsn) -> Self {
        // After a forced election, the old primary may have archived what this lineage lacks.
        let shared = |stored: &Progress| lineage.left_at(stored.timeline).unwrap_or(stored.through).min(stored.through);
        let through = match &stored {
            Some(stored) if stored.timeline == lineage.head() => stored.through,
            // The pieces of an earlier timeline are another file's.
            stored => stored.as_ref().map_or(held, shared).segment().start(),
        };
        let time = stored.filter(|stored| shared(stored) == stored.through).and_then(|stored| stored.time);
        Self { lineage, through, time, marks: VecDeque::new(), has_stored: false, noted: None }
    }

    /// The first segment that the repository lacks.
    pub fn next(&self) -> Segment {
        self.through.segment()
    }

    pub fn lineage(&self) -> &Lineage {
        &self.lineage
    }

    pub fn progress(&self) -> Progress {
        Progress { timeline: self.lineage.head(), through: self.through, time: self.time }
    }

    /// `horizon` is the first segment that is unfinished, or that a failover could discard a part of.
    pub fn is_behind(&self, horizon: Segment) -> bool {
        self.next() < horizon
    }

    pub fn batch(&self, horizon: Segment, on_volume: &BTreeSet<SegmentName>) -> Batch {
        let wanted = |name: &&SegmentName| {
            (self.next()..horizon).contains(&name.segment) && self.lineage.name_of(name.segment) == **name
        };
        let mut names: Vec<SegmentName> = on_volume.iter().filter(wanted).copied().collect();
        let end = names.get(BATCH).map_or(horizon, |name| name.segment).max(self.next());
        names.truncate(BATCH);
        Batch { lost: end.0 - self.next().0 - names.len() as u64, names, end }
    }

    pub fn last_lost(&self, batch: &Batch) -> Option<SegmentName> {
        let mut names = (self.next().0..batch.end.0).rev().map(|number| self.lineage.name_of(Segment(number)));
        names.find(|name| !batch.names.contains(name))
    }

    pub fn note_stored(&mut self, batch: &Batch) {
        self.reach(batch.end.start());
    }

    /// Pieces count once the segments before theirs are stored.
    pub fn note_pieces(&mut self, end: Lsn) {
        if end.segment() == self.next() && end.offset() > 0 {
            self.reach(end);
        }
    }

    fn reach(&mut self, end: Lsn) {
        (self.through, self.has_stored) = (self.through.max(end), true);
        while let Some(mark) = self.marks.pop_front_if(|mark| mark.lsn <= self.through) {
            self.time = Some(mark.time);
        }
    }

    /// When the progress is next to be written. A piece alone is not worth a second request.
    pub fn progress_due(&self, now: Instant) -> Option<Instant> {
        let Some((noted, at)) = self.noted else { return self.has_stored.then_some(now) };
        (noted.through.segment() != self.next() || noted.time != self.time).then_some(at + BETWEEN_NOTES)
    }

    pub fn note_progress(&mut self, progress: Progress, now: Instant) {
        self.noted = Some((progress, now));
    }

    pub fn has_noted(&self) -> bool {
        self.noted.is_some()
    }

    pub fn note_mark(&mut self, mark: Mark) {
        if self.marks.len() >= MOST_MARKS {
            self.marks.pop_back();
        }
        self.marks.push_back(mark);
    }

    /// When the archive will be too far behind, unless the oldest mark gets there.
    pub fn overdue_at(&self, delay: Duration) -> Option<Instant> {
        self.marks.front().map(|mark| mark.made + delay + PATIENCE)
    }
}

#[cfg(test)]
mod tests {
    use howdah_archive::Timeline;

    use super::*;

    fn lineage() -> Lineage {
        Lineage::parse(Timeline(3), b"1\t0/5000100\tpromoted\n").unwrap()
    }

    fn name(timeline: u32, segment: u64) -> SegmentName {
        SegmentName { timeline: Timeline(timeline), segment: Segment(segment) }
    }

    fn time(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    #[test]
    fn a_new_primary_goes_on_where_the_archive_leaves_its_lineage() {
        let resume = |stored: Option<(u32, u64)>| {
            let stored = stored.map(|(timeline, through)| Progress {
                timeline: Timeline(timeline),
                through: Lsn(through),
                time: Some(time(7)),
            });
            let progress = Backlog::resume(lineage(), stored, Lsn(0x400_0028)).progress();
            (progress.through.0, progress.time.is_some())
        };
        assert_eq!(resume(None), (0x400_0000, false));
        assert_eq!(resume(Some((1, 0x200_0000))), (0x200_0000, true));
        assert_eq!(resume(Some((1, 0x500_0080))), (0x500_0000, true));
        assert_eq!(resume(Some((1, 0x800_0000))), (0x500_0000, false));
        assert_eq!(resume(Some((3, 0x800_0080))), (0x800_0080, true));
    }

    #[test]
    fn a_batch_has_only_the_lineages_finished_segments_and_counts_those_that_are_gone() {
        let backlog = Backlog::resume(lineage(), None, Segment(2).start());
        let on_volume = [name(1, 1), name(1, 4), name(1, 5), name(1, 6), name(3, 5), name(3, 6), name(3, 7)].into();
        let expected = Batch { names: vec![name(1, 4), name(3, 5), name(3, 6)], lost: 2, end: Segment(7) };
        assert_eq!(backlog.batch(Segment(7), &on_volume), expected);
        assert_eq!(backlog.last_lost(&expected), Some(name(1, 3)));

        let long = (5..100).map(|segment| name(3, segment)).collect();
        let batch = Backlog::resume(lineage(), None, Segment(5).start()).batch(Segment(90), &long);
        assert_eq!((batch.names.len(), batch.lost, batch.end), (BATCH, 0, Segment(5 + BATCH as u64)));
    }

    #[test]
    fn a_marks_time_counts_once_the_wal_up_to_it_is_stored() {
        let (mut backlog, now) = (Backlog::resume(lineage(), None, Segment(5).start()), Instant::now());
        let stored = |end| Batch { names: vec![], lost: 0, end: Segment(end) };
        for (second, insertion) in [(8, 0x600_2018), (9, 0x700_0028)] {
            backlog.note_mark(Mark::new(time(second), Lsn(insertion), now));
        }
        backlog.note_pieces(Lsn(0x600_2000));
        assert_eq!((backlog.progress().time, backlog.progress_due(now)), (None, None));
        backlog.note_stored(&stored(6));
        backlog.note_pieces(Lsn(0x600_2000));
        assert_eq!((backlog.progress().time, backlog.progress_due(now)), (Some(time(8)), Some(now)));

        backlog.note_progress(backlog.progress(), now);
        backlog.note_pieces(Lsn(0x600_4000));
        assert!(backlog.progress_due(now).is_none() && backlog.overdue_at(Duration::ZERO).is_some());
        backlog.note_stored(&stored(7));
        assert_eq!((backlog.progress().time, backlog.overdue_at(Duration::ZERO)), (Some(time(9)), None));
        assert_eq!(backlog.progress_due(now), Some(now + BETWEEN_NOTES));
    }
}
