//! Decides when the unfinished segment gets another piece in the repository, and which. It does no I/O.

use std::ops::Range;
use std::time::Duration;

use howdah_archive::Lsn;
use tokio::time::Instant;

/// Of the allowed delay, this is left for the upload.
const UPLOAD: Duration = Duration::from_secs(1);
/// Looks do not keep time better than this.
const JITTER: Duration = Duration::from_millis(125);
/// Every so many pieces make a longer one. A day of them is then read in about a hundred requests, and each byte is
/// sent at most four times.
const MERGED: usize = 32;

pub struct Cutter {
    /// How long WAL may wait for its piece.
    patience: Duration,
    /// Where the last piece ends, or else the segment begins.
    end: Lsn,
    /// The offsets at which the pieces that are in use begin, each with how often it has been merged.
    chain: Vec<(u64, u8)>,
    /// The last look, and the last after which no WAL of this segment waited. None until the first piece, which is
    /// due at once.
    looks: Option<(Instant, Instant)>,
}

impl Cutter {
    pub fn new(delay: Duration) -> Self {
        Self { patience: delay.saturating_sub(UPLOAD), end: Lsn(0), chain: Vec::new(), looks: None }
    }

    /// Takes a look at how far WAL may be archived, and returns the offsets in that segment which are to be stored now.
    /// While `is_behind` with whole segments, a piece would follow a gap.
    pub fn look(&mut self, secured: Lsn, is_behind: bool, now: Instant) -> Option<Range<u64>> {
        let next_look = now + self.looks.map_or(Duration::ZERO, |(last, _)| now - last).max(JITTER * 3);
        let mut waiting_since = self.looks.map(|(_, since)| since);
        if secured.segment() > self.end.segment() {
            // Where segments are finished faster than pieces are due, there are none.
            (self.end, self.chain, waiting_since) =
                (secured.segment().start(), vec![], self.looks.map(|(last, _)| last));
        }
        if secured <= self.end {
            self.looks = self.looks.map(|_| (now, now));
            return None;
        } else if is_behind || waiting_since.is_some_and(|since| next_look < since + self.patience + JITTER) {
            self.looks = waiting_since.map(|since| (now, since));
            return None;
        }
        let (mut start, mut merges) = (self.end.offset(), 0);
        while let Some(first) = self.chain.len().checked_sub(MERGED - 1).filter(|first| self.chain[*first].1 == merges)
        {
            (start, merges) = (self.chain[first].0, merges + 1);
            self.chain.truncate(first);
        }
        self.chain.push((start, merges));
        (self.end, self.looks) = (secured, Some((now, now)));
        Some(start..secured.offset())
    }
}

#[cfg(test)]
mod tests {
    use howdah_archive::{SEGMENT_BYTES, Segment};

    use super::*;

    /// Looks twice a second, and returns the looks that gave a piece.
    fn cuts(delay: u64, looks: impl IntoIterator<Item = (u64, bool)>) -> Vec<(u32, Range<u64>)> {
        let (mut cutter, began) = (Cutter::new(Duration::from_secs(delay)), Instant::now());
        let cut = |(count, (written, is_behind)): (u32, (u64, bool))| {
            let now = began + Duration::from_millis(500) * count;
            Some((count, cutter.look(Segment(5).at(written), is_behind, now)?))
        };
        (0..).zip(looks).filter_map(cut).collect()
    }

    #[test]
    fn a_piece_waits_as_long_as_the_delay_allows_and_an_idle_cluster_has_none() {
        let next = SEGMENT_BYTES;
        for (delay, written, expected) in [
            (2, vec![8, 16, 24, 32, 40], vec![(0, 0..8), (2, 8..24), (4, 24..40)]),
            (2, vec![8, 8, 8, 8, 16, 16, 16, 16], vec![(0, 0..8), (5, 8..16)]),
            (4, vec![0, 0, 8, 16, 16, 16, 16, 16, 16, 16], vec![(2, 0..8), (8, 8..16)]),
            (2, vec![24, 16, 8, 24, 24], vec![(0, 0..24)]),
            (2, vec![8, 16, next + 8, next + 16, next + 16], vec![(0, 0..8), (3, 0..16)]),
            (2, vec![8, next + 8, 2 * next + 8, 3 * next + 8], vec![(0, 0..8)]),
        ] {
            assert_eq!(cuts(delay, written.iter().map(|written| (*written, false))), expected, "{written:?}");
        }
        assert_eq!(cuts(2, [(8, false), (16, true), (24, true), (32, true), (40, false)]), [(0, 0..8), (4, 8..40)]);
    }

    #[test]
    fn a_second_is_left_for_the_upload_however_often_the_agent_looks() {
        for period in (100..=1000).step_by(10).map(Duration::from_millis) {
            let (mut cutter, began) = (Cutter::new(Duration::from_secs(2)), Instant::now());
            let is_cut =
                |count: &u32| cutter.look(Lsn(8 + 8 * u64::from(*count)), false, began + period * *count).is_some();
            let waited = period * (0..).filter(is_cut).nth(1).unwrap();
            assert!(waited <= UPLOAD + JITTER && waited >= UPLOAD / 2, "{waited:?} with {period:?}");
        }
    }

    #[test]
    fn a_day_of_small_commits_stays_a_short_chain() {
        let (mut chain, mut longest, mut sent) = (Vec::<Range<u64>>::new(), 0, 0);
        let looks = 2 * 86_400;
        for (_, piece) in cuts(2, (1..=looks).map(|count| (count * 80, false))) {
            chain.retain(|earlier| earlier.start < piece.start);
            assert_eq!(chain.last().map_or(0, |last| last.end), piece.start);
            sent += piece.end - piece.start;
            chain.push(piece);
            longest = longest.max(chain.len());
        }
        assert!((MERGED..100).contains(&longest) && sent < 4 * looks * 80, "{longest} pieces, {sent} bytes");
    }
}
