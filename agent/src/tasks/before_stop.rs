//! What precedes a pod's stop, since its volume may be going too, or be reverted: a primary archives its last commits,
//! and the stop is [counted](stops).

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use howdah_proto::{Phase, RunnerState};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::archiving::ArchiverHandle;
use crate::local::Postgres;
use crate::state::status::StatusWatch;
use crate::storage::stops;

/// The primary serves meanwhile.
const PATIENCE: Duration = Duration::from_secs(5);
/// All pods may be stopping, and the primary archives only what enough standbys have.
const LINGERING: Duration = Duration::from_secs(2);
const COUNTING: Duration = Duration::from_secs(1);

pub async fn keep(
    postgres: Arc<Postgres>,
    handle: ArchiverHandle,
    statuses: StatusWatch,
    may_stop: watch::Sender<bool>,
) -> Result<Infallible> {
    let mut states = postgres.runner.states();
    let is_stopping = |state: &Option<RunnerState>| state.as_ref().is_some_and(|state| state.stopping);
    loop {
        states.wait_for(is_stopping).await?;
        tokio::join!(archive(&postgres, &handle, &statuses), count(&postgres));
        may_stop.send_replace(true);
        states.wait_for(|state| !is_stopping(state)).await?;
        may_stop.send_replace(false);
    }
}

async fn archive(postgres: &Postgres, handle: &ArchiverHandle, statuses: &StatusWatch) {
    let phase = statuses.borrow().as_ref().map(|agent| agent.status.phase());
    let archives = postgres.configuration.borrow().latest.archive.is_some();
    match if archives { phase } else { None } {
        Some(Phase::Serving) => {
            handle.is_stopping.send_replace(true);
            let flushed =
                timeout(PATIENCE, handle.flush()).await.unwrap_or_else(|_| Err("it took too long".to_owned()));
            flushed.unwrap_or_else(|why| tracing::warn!("stopping with commits that are not archived: {why}"));
            handle.is_stopping.send_replace(false);
        }
        Some(Phase::Streaming) => sleep(LINGERING).await,
        _ => {}
    }
}

async fn count(postgres: &Postgres) {
    let noted = timeout(COUNTING, stops::note(&postgres.volume, &*postgres.control)).await;
    if let Err(error) = noted.map_err(Into::into).flatten() {
        tracing::warn!("this stop is not counted on the claim: {error:#}");
    }
}
