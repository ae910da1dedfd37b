//! Waits for conditions.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::{Result, anyhow};
use tokio::time::{Instant, sleep, timeout_at};

const POLL: Duration = Duration::from_millis(200);
const LONGEST_POLL: Duration = Duration::from_secs(2);
/// For an emulated machine: a whole number by which the lab's deadlines are multiplied.
pub const SLOWNESS_VARIABLE: &str = "HOWDAH_LAB_SLOWNESS";
/// How often new reasons can prolong a wait.
const MOST_REASONS: usize = 100;

pub fn stretched(deadline: Duration) -> Duration {
    deadline.saturating_mul(std::env::var(SLOWNESS_VARIABLE).ok().and_then(|it| it.parse().ok()).unwrap_or(1))
}

/// Repeats `check` until it succeeds. After `seconds` it gives up, with the last reason that `check` gave.
pub async fn until<T, F>(what: &str, seconds: u64, check: impl FnMut() -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    repeat(what, seconds, 0, check).await
}

/// The same, but each reason that is new starts the time again.
pub async fn while_progressing<T, F>(what: &str, seconds: u64, check: impl FnMut() -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    repeat(what, seconds, MOST_REASONS, check).await
}

async fn repeat<T, F>(what: &str, seconds: u64, most_reasons: usize, mut check: impl FnMut() -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    let (start, patience) = (Instant::now(), stretched(Duration::from_secs(seconds)));
    let (mut deadline, mut heard) = (start + patience, HashSet::new());
    let mut reason = anyhow!("the first check never finished");
    while Instant::now() < deadline {
        let began = Instant::now();
        match timeout_at(deadline, check()).await {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(error)) => reason = error,
            Err(_) => break,
        }
        if heard.len() < most_reasons && heard.insert(reason.to_string()) {
            deadline = Instant::now() + patience;
        }
        // A slow check is a costly one, or a sign of a busy machine. Asking at the full rate would slow what is awaited.
        sleep((4 * began.elapsed()).clamp(POLL, LONGEST_POLL)).await;
    }
    Err(reason.context(format!("waited {} s for {what}", start.elapsed().as_secs())))
}
