//! Leads `NAME-rw` to nobody while the instance that it names keeps clients out.
//!
//! All that PostgreSQL can tell them then is "no pg_hba.conf entry", which drivers take for a lasting mistake and
//! `pg_isready` for a server that is up. A refused connection is what they all try again after.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use howdah_proto::Phase;
use tokio::time::{Instant, sleep, timeout};

use crate::control::within_deadline;
use crate::local::Postgres;
use crate::state::status::{AgentStatus, StatusWatch, admits};

/// A failover or a restart is over sooner, and one more change of the Service would delay its end.
const PATIENCE: Duration = Duration::from_secs(3);
const RETRY: Duration = Duration::from_secs(1);
/// The API server gives a request up after this long. Until then, one that got no answer can still take effect.
const LATEST_EFFECT: Duration = Duration::from_secs(60);

fn keeps_out(agent: &Option<AgentStatus>) -> bool {
    agent.as_ref().is_some_and(|agent| matches!(agent.status.phase(), Phase::Opening | Phase::Detached))
}

pub async fn keep(postgres: Arc<Postgres>, mut statuses: StatusWatch) -> Result<()> {
    let service = || postgres.configuration.borrow().latest.service.clone();
    // The protocol routes once in each epoch. A primary that resumes is routed here, until a time after this.
    let mut owed: Option<Instant> = None;
    loop {
        let is_owed = owed.is_some();
        let epoch = admits(&*statuses.wait_for(|agent| keeps_out(agent) || is_owed && admits(agent).is_some()).await?);
        if let Some(epoch) = epoch {
            let (began, name) = (Instant::now(), service());
            let routed =
                within_deadline("point the read-write Service here", postgres.control.route(name.as_deref(), epoch))
                    .await;
            owed = owed.filter(|until| routed.is_none() || began < *until);
            sleep(RETRY).await;
            continue;
        }
        let mut over = async |patience| timeout(patience, statuses.wait_for(|agent| !keeps_out(agent))).await.is_ok();
        if over(PATIENCE).await {
            continue;
        }
        let name = service();
        match within_deadline("withdraw from the read-write Service", postgres.control.withdraw(name.as_deref())).await
        {
            Some(was_named) => {
                owed = owed.max(was_named.then(Instant::now));
                over(Duration::MAX).await;
            }
            None => owed = Some(Instant::now() + LATEST_EFFECT),
        }
    }
}
