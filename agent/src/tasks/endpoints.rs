//! Writes the endpoints of `NAME-rw` when Kubernetes' own controller is slow to.
//!
//! That controller may be waiting for its lease, or backing off for many minutes after the API server has restarted.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::time::{Instant, sleep};

use crate::control::{Endpoints, within_deadline};
use crate::local::Postgres;
use crate::state::status::{StatusWatch, admits};

/// A controller that is well takes a tenth of this.
const PATIENCE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// A controller whose cache is stale may undo the write, until its watches have caught up.
const VIGIL: Duration = Duration::from_secs(120);

pub async fn keep(postgres: Arc<Postgres>, mut statuses: StatusWatch) -> Result<Infallible> {
    loop {
        let epoch = admits(&*statuses.wait_for(|agent| admits(agent).is_some()).await?);
        tokio::select! {
            never = mend(&postgres) => match never {},
            ended = async { statuses.wait_for(|agent| admits(agent) != epoch).await.map(drop) } => ended?,
        }
    }
}

async fn mend(postgres: &Postgres) -> Infallible {
    let (began, mut pause, mut has_written) = (Instant::now(), PATIENCE, false);
    while began.elapsed() < VIGIL {
        sleep(pause).await;
        let service = postgres.configuration.borrow().latest.service.clone();
        match within_deadline("check the Service's endpoints", postgres.control.mend_endpoints(service.as_deref()))
            .await
        {
            Some(Endpoints::Right) if !has_written => break,
            Some(Endpoints::Written) => {
                tracing::info!("wrote the endpoints of the read-write Service, which Kubernetes had not");
                (pause, has_written) = (PATIENCE, true);
            }
            Some(Endpoints::Right | Endpoints::Elsewhere) | None => pause = pause.mul_f32(1.2).min(LONGEST_PAUSE),
        }
    }
    std::future::pending().await
}
