//! Waits for conditions.

use std::time::Duration;

use anyhow::{Result, anyhow};
use tokio::time::{Instant, sleep, timeout_at};

const POLL: Duration = Duration::from_millis(200);
const LONGEST_POLL: Duration = Duration::from_secs(2);

/// Repeats `check` until it succeeds. After `seconds` it gives up, with the last reason that `check` gave.
pub async fn until<T, F>(what: &str, seconds: u64, mut check: impl FnMut() -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    let deadline = Instant::now() + Duration::from_secs(seconds);
    let mut reason = anyhow!("the first check never finished");
    while Instant::now() < deadline {
        let began = Instant::now();
        match timeout_at(deadline, check()).await {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(error)) => reason = error,
            Err(_) => break,
        }
        // A slow check is a costly one, or a sign of a busy machine. Asking at the full rate would slow what is awaited.
        sleep((4 * began.elapsed()).clamp(POLL, LONGEST_POLL)).await;
    }
    Err(reason.context(format!("waited {seconds} s for {what}")))
}
