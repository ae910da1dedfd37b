//! Damage that shows only when an object is read, and the notes by which the repository remembers it.

use std::fmt;
use std::str::FromStr;

use crate::{BackupId, Error, Result, SegmentName};

/// What cannot be relied on. Its text is the backup's id, or the segment's name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Damage {
    Backup(BackupId),
    Segment(SegmentName),
}

impl Damage {
    /// What an error of the repository blames, if anything.
    pub fn of(error: &Error) -> Option<Self> {
        let (Error::Damaged { object, .. } | Error::Missing { object }) = error else { return None };
        object.rsplit(['/', ' ', '.']).find_map(|step| step.parse().ok())
    }
}

impl FromStr for Damage {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        text.parse().map(Self::Backup).or_else(|_| text.parse().map(Self::Segment))
    }
}

impl fmt::Display for Damage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Backup(id) => id.fmt(f),
            Self::Segment(name) => name.fmt(f),
        }
    }
}
