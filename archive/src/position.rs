//! Places in the WAL, written as PostgreSQL writes them.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::Error;

/// The only size of WAL segment that a repository takes.
pub const SEGMENT_BYTES: u64 = 16 << 20;
const SEGMENTS_PER_LOG: u64 = (1 << 32) / SEGMENT_BYTES;

/// A byte position in the WAL, such as `16/B374D848`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Lsn(pub u64);

impl Lsn {
    /// The segment that holds this byte.
    pub fn segment(self) -> Segment {
        Segment(self.0 / SEGMENT_BYTES)
    }

    /// How far into its segment it is.
    pub fn offset(self) -> u64 {
        self.0 % SEGMENT_BYTES
    }

    /// The segment that holds the last byte of something that ends here.
    pub fn last_segment(self) -> Segment {
        Lsn(self.0.saturating_sub(1)).segment()
    }
}

impl fmt::Display for Lsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:X}/{:X}", self.0 >> 32, self.0 & 0xFFFF_FFFF)
    }
}

impl FromStr for Lsn {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let halves = text.split_once('/').and_then(|(high, low)| hex(high).zip(hex(low)));
        let (high, low) =
            halves.ok_or_else(|| Error::Invalid(format!("{text:?} is not an LSN such as 16/B374D848")))?;
        Ok(Self(u64::from(high) << 32 | u64::from(low)))
    }
}

impl From<Lsn> for String {
    fn from(lsn: Lsn) -> Self {
        lsn.to_string()
    }
}

impl TryFrom<String> for Lsn {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Timeline(pub u32);

impl Timeline {
    pub const FIRST: Self = Self(1);

    /// Such as `00000002.history`.
    pub fn history_name(self) -> String {
        format!("{:08X}.history", self.0)
    }

    pub fn from_history_name(name: &str) -> Option<Self> {
        name.strip_suffix(".history").and_then(Self::from_hex)
    }

    pub(crate) fn from_hex(text: &str) -> Option<Self> {
        hex(text).filter(|_| text.len() == 8).map(Self)
    }
}

impl fmt::Display for Timeline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The number of a WAL segment, on whatever timeline.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Segment(pub u64);

impl Segment {
    pub fn start(self) -> Lsn {
        Lsn(self.0.saturating_mul(SEGMENT_BYTES))
    }

    pub fn at(self, offset: u64) -> Lsn {
        Lsn(self.start().0.saturating_add(offset))
    }

    /// Where the next one starts.
    pub fn end(self) -> Lsn {
        self.next().start()
    }

    pub fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }
}

/// The name of a WAL file, such as `000000020000000A0000003F`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SegmentName {
    pub timeline: Timeline,
    pub segment: Segment,
}

impl fmt::Display for SegmentName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let number = self.segment.0;
        write!(f, "{:08X}{:08X}{:08X}", self.timeline.0, number / SEGMENTS_PER_LOG, number % SEGMENTS_PER_LOG)
    }
}

impl FromStr for SegmentName {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let field = |index: usize| text.get(index * 8..index * 8 + 8).and_then(hex);
        match (field(0), field(1), field(2)) {
            (Some(timeline), Some(log), Some(low)) if text.len() == 24 && u64::from(low) < SEGMENTS_PER_LOG => {
                let segment = Segment(u64::from(log) * SEGMENTS_PER_LOG + u64::from(low));
                Ok(Self { timeline: Timeline(timeline), segment })
            }
            _ => Err(Error::Invalid(format!("{text:?} is not the name of a WAL segment"))),
        }
    }
}

fn hex(text: &str) -> Option<u32> {
    u32::from_str_radix(text, 16).ok().filter(|_| !text.starts_with('+'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_postgres_names() {
        let lsn: Lsn = "A/3f000028".parse().unwrap();
        let name = SegmentName { timeline: Timeline(18), segment: lsn.segment() };
        assert_eq!(lsn.to_string(), "A/3F000028");
        assert_eq!(name.to_string(), "000000120000000A0000003F");
        assert_eq!(name.to_string().parse(), Ok(name));
        assert_eq!(name.segment.end().last_segment(), name.segment);
        assert_eq!(Timeline::from_history_name(&Timeline(18).history_name()), Some(Timeline(18)));
        for bad in ["", "000000120000000A0000003F.partial", "000000120000000A00000100", "0000001é000000A0000003F"] {
            assert!(bad.parse::<SegmentName>().is_err(), "{bad}");
        }
    }
}
