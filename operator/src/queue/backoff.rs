//! How long to wait before another attempt.

use std::time::Duration;

/// A wait that doubles with each attempt.
pub struct Backoff {
    first: Duration,
    longest: Duration,
}

/// For what is expected to pass by itself, and must be noticed soon when it has.
pub const BRIEF: Backoff = Backoff { first: Duration::from_millis(500), longest: Duration::from_secs(4) };
/// For what may need a person.
pub const PATIENT: Backoff = Backoff { first: Duration::from_secs(1), longest: Duration::from_secs(30) };

impl Backoff {
    /// After so many failures in a row. `chance` is a random number from 0 to 1.
    pub fn wait(&self, failures: u32, chance: f64) -> Duration {
        let doubled = self.first.saturating_mul(2_u32.saturating_pow(failures.saturating_sub(1)));
        jittered(doubled.min(self.longest), chance)
    }
}

/// From half of `wait` to all of it, so that those who failed together do not return together.
pub fn jittered(wait: Duration, chance: f64) -> Duration {
    wait.mul_f64(0.5 + chance / 2.0)
}
