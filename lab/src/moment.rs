//! A time that the machine and its containers agree on.

use std::fmt;
use std::sync::LazyLock;
use std::time::{Duration, Instant, SystemTime};

use serde::{Deserialize, Serialize};

/// Microseconds since 1970. The machine and its containers share one clock, so their moments compare.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Moment(pub u64);

impl Moment {
    /// Later than any other.
    pub const NEVER: Self = Self(u64::MAX);

    /// Within one process, this never goes back.
    pub fn now() -> Self {
        static START: LazyLock<(Duration, Instant)> =
            LazyLock::new(|| (SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(), Instant::now()));
        Self((START.0 + START.1.elapsed()).as_micros() as u64)
    }

    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0))
    }

    pub fn after(self, time: Duration) -> Self {
        Self(self.0.saturating_add(time.as_micros() as u64))
    }

    pub fn timestamp(self) -> anyhow::Result<jiff::Timestamp> {
        Ok(jiff::Timestamp::from_microsecond(self.0.try_into()?)?)
    }
}

impl fmt::Display for Moment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
