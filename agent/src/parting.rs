//! What precedes a pod's stop, since its volume may be going too, or be reverted: a primary archives its last commits,
//! and the stop is [counted](stops).

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use howdah_proto::{Phase, RunnerState};
use tokio::time::{sleep, timeout};

use crate::archiving::Desk;
use crate::net::server::Outlooks;
use crate::postgres::Postgres;
use crate::stops;

/// The primary serves meanwhile.
const PATIENCE: Duration = Duration::from_secs(5);
/// All pods may be stopping, and the primary archives only what enough standbys have.
const LINGERING: Duration = Duration::from_secs(2);
const COUNTING: Duration = Duration::from_secs(1);

pub async fn keep(postgres: Arc<Postgres>, desk: Desk, outlooks: Outlooks) -> Result<Infallible> {
    let mut states = postgres.runner.states();
    let is_stopping = |state: &Option<RunnerState>| state.as_ref().is_some_and(|state| state.stopping);
    loop {
        states.wait_for(is_stopping).await?;
        tokio::join!(archive(&postgres, &desk, &outlooks), count(&postgres));
        postgres.has_parted.send_replace(true);
        states.wait_for(|state| !is_stopping(state)).await?;
        postgres.has_parted.send_replace(false);
    }
}

async fn archive(postgres: &Postgres, desk: &Desk, outlooks: &Outlooks) {
    let phase = outlooks.borrow().as_ref().map(|outlook| outlook.status.phase());
    match phase.filter(|_| postgres.configuration.borrow().latest.archive.is_some()) {
        Some(Phase::Serving) => {
            desk.is_parting.send_replace(true);
            let flushed = timeout(PATIENCE, desk.flush()).await.unwrap_or_else(|_| Err("it took too long".to_owned()));
            flushed.unwrap_or_else(|why| tracing::warn!("stopping with commits that are not archived: {why}"));
            desk.is_parting.send_replace(false);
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
