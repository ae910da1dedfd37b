//! Waits for conditions.

use std::time::Duration;

use anyhow::{Result, anyhow};
use tokio::time::{Instant, sleep, timeout_at};

const POLL: Duration = Duration::from_millis(200);

/// Repeats `check` until it succeeds. After `seconds` it gives up, with the last reason that `check` gave.
pub async fn until<T, F>(what: &str, seconds: u64, mut check: impl FnMut() -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    let deadline = Instant::now() + Duration::from_secs(seconds);
    let mut reason = anyhow!("the first check never finished");
    while Instant::now() < deadline {
        match timeout_at(deadline, check()).await {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(error)) => reason = error,
            Err(_) => break,
        }
        sleep(POLL).await;
    }
    Err(reason.context(format!("waited {seconds} s for {what}")))
}
