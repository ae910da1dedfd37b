//! The names and numbers of the protocol.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

macro_rules! counter {
    ($(#[$doc:meta])* $name:ident($inner:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(pub $inner);

        impl $name {
            #[must_use]
            pub fn next(self) -> Self {
                Self(self.0.saturating_add(1))
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

macro_rules! name {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(pub String);

        impl From<&str> for $name {
            fn from(text: &str) -> Self {
                Self(text.to_owned())
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

counter!(
    /// Rises with every write of the record.
    Serial(u64)
);
counter!(
    /// Rises with every election.
    Epoch(u64)
);
counter!(
    /// A PostgreSQL timeline.
    Timeline(u32)
);
name!(
    /// A pod and its volume, such as `shop-2`.
    Instance
);
name!(
    /// The IP address of an instance's pod.
    Address
);
name!(
    /// The nodes that can fail together, by their label `topology.kubernetes.io/zone`.
    Zone
);
name!(
    /// One life of a cluster's data. Positions compare only within one.
    Incarnation
);
name!(
    /// PostgreSQL's system identifier. It is text because JSON tools round 64-bit numbers.
    SystemId
);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not {expected}")]
pub struct ParseError {
    text: String,
    expected: &'static str,
}

/// The random identity of one data directory. It ends when the directory discards WAL.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct MemberId(pub u64);

impl fmt::Display for MemberId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl FromStr for MemberId {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let id = u64::from_str_radix(text, 16).ok().map(Self).filter(|id| id.to_string() == text);
        id.ok_or_else(|| ParseError { text: text.to_owned(), expected: "a member id of 16 hexadecimal digits" })
    }
}

impl TryFrom<String> for MemberId {
    type Error = ParseError;

    fn try_from(text: String) -> Result<Self, ParseError> {
        text.parse()
    }
}

impl From<MemberId> for String {
    fn from(id: MemberId) -> Self {
        id.to_string()
    }
}

/// A data directory and the instance where it lives.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Member {
    pub instance: Instance,
    pub id: MemberId,
}

/// A byte offset in the write-ahead log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Lsn(pub u64);

impl fmt::Display for Lsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:X}/{:X}", self.0 >> 32, self.0 & 0xFFFF_FFFF)
    }
}

impl FromStr for Lsn {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let half = |digits| u32::from_str_radix(digits, 16).ok().map(u64::from);
        let lsn = text.split_once('/').and_then(|(high, low)| Some(Self(half(high)? << 32 | half(low)?)));
        lsn.ok_or_else(|| ParseError { text: text.to_owned(), expected: "an LSN such as 0/3000060" })
    }
}

/// Where a member's WAL ends. The timeline orders first: a longer log on an older timeline was abandoned.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Position {
    pub timeline: Timeline,
    pub lsn: Lsn,
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn ids_and_lsns_survive_printing(value: u64) {
            prop_assert_eq!(MemberId(value).to_string().parse(), Ok(MemberId(value)));
            prop_assert_eq!(Lsn(value).to_string().parse(), Ok(Lsn(value)));
        }
    }

    #[test]
    fn malformed_text_is_refused() {
        for text in ["", "12", "+000000000000001", "000000000000000G", "00000000000000AB"] {
            assert!(text.parse::<MemberId>().is_err(), "{text}");
        }
        for text in ["", "0", "0/", "/0", "100000000/0", "0/x"] {
            assert!(text.parse::<Lsn>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_newer_timeline_beats_a_longer_log() {
        let at = |timeline, lsn| Position { timeline: Timeline(timeline), lsn: Lsn(lsn) };
        assert!(at(2, 10) > at(1, 900));
        assert!(at(2, 11) > at(2, 10));
    }
}
