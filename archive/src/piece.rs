//! The pieces in which a segment is stored until it is finished. Nothing here does I/O.

use std::fmt;
use std::str::FromStr;

use crate::{Error, Lineage, Lsn, SEGMENT_BYTES, SegmentName};

/// The bytes of a segment from one offset to another. It is never empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Piece {
    pub name: SegmentName,
    pub start: u64,
    pub end: u64,
}

impl Piece {
    pub fn end_lsn(self) -> Lsn {
        self.name.segment.at(self.end)
    }

    pub(crate) fn bytes(self) -> u64 {
        self.end - self.start
    }
}

/// The end comes first, so that a listing can begin with what is new.
impl fmt::Display for Piece {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{:08}-{:08}", self.name, self.end, self.start)
    }
}

impl FromStr for Piece {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parse = || {
            let [name, end, start] = text.split('-').collect::<Vec<_>>()[..] else { return None };
            Some(Self { name: name.parse().ok()?, start: start.parse().ok()?, end: end.parse().ok()? })
        };
        let is_sound = |piece: &Self| piece.start < piece.end && piece.end < SEGMENT_BYTES && piece.to_string() == text;
        parse().filter(is_sound).ok_or_else(|| Error::Invalid(format!("{text:?} is not the name of a piece of WAL")))
    }
}

/// Of the sorted pieces of one segment: the fewest that lead from an offset as far as any do without a hole.
pub fn chain(pieces: &[Piece], mut from: u64) -> Vec<Piece> {
    let (mut chain, mut rest) = (Vec::new(), pieces);
    loop {
        let begun;
        (begun, rest) = rest.split_at(rest.partition_point(|piece| piece.start <= from));
        let Some(longest) = begun.iter().filter(|piece| piece.end > from).max_by_key(|piece| piece.end) else {
            return chain;
        };
        from = longest.end;
        chain.push(*longest);
    }
}

/// Of the sorted pieces of one segment: those that hold nothing which is not stored elsewhere too.
///
/// `is_whole` says that the lineage's file for the segment is stored.
pub fn spent(pieces: &[Piece], lineage: &Lineage, is_whole: bool) -> Vec<Piece> {
    // What a forced election gave up may be nowhere else.
    if is_whole && pieces.iter().all(|piece| lineage.contains(piece.name.timeline, piece.end_lsn())) {
        return pieces.to_vec();
    }
    let chain = chain(pieces, 0);
    let end = chain.last().map_or(0, |last| last.end);
    pieces.iter().filter(|piece| piece.end <= end && chain.binary_search(piece).is_err()).copied().collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Segment, Timeline};

    fn pieces(timeline: u32, ranges: &[(u64, u64)]) -> Vec<Piece> {
        let name = SegmentName { timeline: Timeline(timeline), segment: Segment(5) };
        ranges.iter().map(|&(start, end)| Piece { name, start, end }).collect()
    }

    #[test]
    fn a_name_has_one_spelling() {
        let piece = pieces(2, &[(0, 8192)])[0];
        assert_eq!(piece.to_string(), "000000020000000000000005-00008192-00000000");
        assert_eq!(piece.to_string().parse(), Ok(piece));
        for bad in ["8192-0", "00008192-00008192", "16777216-00000000", "00000008-+0000000", "00000000"] {
            assert!(format!("{}-{bad}", piece.name).parse::<Piece>().is_err(), "{bad}");
        }
    }

    #[test]
    fn a_chain_takes_the_longest_pieces_and_ends_at_a_hole() {
        let all = pieces(1, &[(0, 8), (0, 24), (8, 16), (16, 32), (24, 40), (40, 48), (56, 64)]);
        assert_eq!(chain(&all, 0), pieces(1, &[(0, 24), (24, 40), (40, 48)]));
        assert_eq!(chain(&all, 44), pieces(1, &[(40, 48)]));
        assert_eq!(chain(&all, 48), []);
        assert_eq!(chain(&all[2..], 0), []);
    }

    #[test]
    fn a_piece_is_spent_only_if_all_of_it_is_stored_elsewhere() {
        let lineage = Lineage::parse(Timeline(3), b"1\t0/5000020\n").unwrap();
        let (merged, holed) = (&[(0, 8), (0, 16), (8, 16), (16, 32)][..], &[(0, 8), (16, 24), (16, 32)][..]);
        let forked = &[(0, 8), (8, 40)][..];
        for (timeline, stored, is_whole, expected) in [
            (3, merged, false, &[(0, 8), (8, 16)][..]),
            (3, merged, true, merged),
            (3, holed, false, &[]),
            (1, merged, true, merged),
            (1, forked, true, &[]),
            (2, holed, true, &[]),
        ] {
            let spent = spent(&pieces(timeline, stored), &lineage, is_whole);
            assert_eq!(spent, pieces(timeline, expected), "{stored:?} of timeline {timeline}");
        }
    }
}
