//! The first process of the agent's container. The kubelet's backoff would keep a voter away for minutes.

use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::process::Command;
use tokio::time::{Instant, sleep_until};

/// An agent that keeps failing is started no more often than this.
const SPACING: Duration = Duration::from_millis(500);

pub async fn supervise() -> Result<()> {
    let mut stop = pin!(crate::stop_signal()?);
    let program = std::env::current_exe()?;
    loop {
        let started = Instant::now();
        // The agent may be killed at any instant, so that is also how it is stopped.
        let mut agent =
            Command::new(&program).arg("run").kill_on_drop(true).spawn().context("cannot start the agent")?;
        tokio::select! {
            () = &mut stop => return Ok(()),
            status = agent.wait() => tracing::warn!(status = %status?, "the agent exited, and is started again"),
        }
        sleep_until(started + SPACING).await;
    }
}
