//! The names of incarnations and backups. Each is safe as one step of a path.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::str::FromStr;

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::Offset;
use serde::{Deserialize, Serialize};

use crate::Error;

/// One life of a cluster's data: 1 to 63 letters, digits, `-` and `_`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct IncarnationId(String);

impl FromStr for IncarnationId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        if plain && (1..=63).contains(&text.len()) {
            return Ok(Self(text.to_owned()));
        }
        Err(Error::Invalid(format!("{text:?} is not an incarnation. Copy it from a cluster's status.incarnation")))
    }
}

/// One attempt at a backup, such as `20260301-020000-5f3a9c`: when it began, in UTC, and a random suffix.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct BackupId(String);

const TIME: &str = "%Y%m%d-%H%M%S";

impl BackupId {
    /// A new one at each call.
    pub fn new(now: Timestamp) -> Self {
        Self(format!("{}-{:06x}", now.strftime(TIME), random() & 0xFF_FFFF))
    }

    pub fn begun(&self) -> Timestamp {
        begun(&self.0).unwrap_or(Timestamp::UNIX_EPOCH)
    }
}

fn begun(id: &str) -> Option<Timestamp> {
    let (time, suffix) = id.rsplit_once('-')?;
    let plain = id.len() == 22 && suffix.len() == 6 && id.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-');
    Offset::UTC.to_timestamp(DateTime::strptime(TIME, time).ok().filter(|_| plain)?).ok()
}

impl FromStr for BackupId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match begun(text) {
            Some(_) => Ok(Self(text.to_owned())),
            None => Err(Error::Invalid(format!("{text:?} is not a backup's id. Copy a PostgresBackup's status.id"))),
        }
    }
}

macro_rules! text {
    ($id:ty) => {
        impl $id {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $id {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&self.0)
            }
        }

        impl From<$id> for String {
            fn from(id: $id) -> Self {
                id.0
            }
        }

        impl TryFrom<String> for $id {
            type Error = Error;

            fn try_from(text: String) -> Result<Self, Error> {
                text.parse()
            }
        }
    };
}

text!(IncarnationId);
text!(BackupId);

/// For names that must not collide. It is no secret.
pub(crate) fn random() -> u64 {
    RandomState::new().hash_one(())
}
