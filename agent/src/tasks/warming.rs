//! Has a new primary read ahead what the old one had in `shared_buffers`.
//!
//! Replay touches only the pages that were written, so a standby's cache lacks those that clients merely read.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use howdah_proto::Phase;
use howdah_quorum::{Address, ReplicationMode, Settings};
use tokio::time::{Instant, sleep, timeout};

use crate::local::Postgres;
use crate::postgres::hot_pages::{self, Range};
use crate::postgres::{AFTERMATH, conf, probe, sql};
use crate::state::status::{AgentStatus, StatusWatch};

const FIRST_PAUSE: Duration = Duration::from_secs(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
const LISTING: Duration = Duration::from_secs(60);
/// By then clients have read what they need themselves.
const READING: Duration = Duration::from_secs(300);

fn admits_clients(agent: &Option<AgentStatus>) -> bool {
    agent.as_ref().is_some_and(AgentStatus::admits_clients)
}

pub async fn keep(postgres: Arc<Postgres>, mut statuses: StatusWatch) -> Result<Infallible> {
    loop {
        let (mut ranges, watching) = (Vec::new(), statuses.clone());
        tokio::select! {
            promoted = async { statuses.wait_for(admits_clients).await.map(drop) } => promoted?,
            never = learn(&postgres, watching, &mut ranges) => return never,
        }
        if !ranges.is_empty() {
            match timeout(READING, warm(&postgres, ranges)).await.map_err(Into::into).flatten() {
                Ok(bytes) => tracing::info!(mebibytes = bytes >> 20, "warmed the cache"),
                Err(error) => tracing::info!("the cache is left to warm by itself: {error:#}"),
            }
        }
        statuses.wait_for(|agent| !admits_clients(agent)).await?;
    }
}

async fn warm(postgres: &Postgres, ranges: Vec<Range>) -> Result<i64> {
    // Clients log in first.
    sleep(AFTERMATH * 2).await;
    hot_pages::read(&sql::connect(&postgres.layout).await?, &ranges).await
}

async fn learn(postgres: &Postgres, mut statuses: StatusWatch, ranges: &mut Vec<Range>) -> Result<Infallible> {
    let mut pause = FIRST_PAUSE;
    loop {
        sleep(pause).await;
        statuses.wait_for(|agent| agent.as_ref().is_some_and(|agent| agent.status.phase() == Phase::Streaming)).await?;
        let list = async {
            let secrets = postgres.secrets.borrow().clone();
            let session = probe::connect(&secrets, &primary(postgres).await?, "howdah-warming").await?;
            let began = Instant::now();
            Ok::<_, anyhow::Error>((hot_pages::list(&session.client).await?, began.elapsed()))
        };
        let took = match timeout(LISTING, list).await {
            Ok(Ok((hot, took))) => {
                if std::mem::replace(ranges, hot).is_empty() && !ranges.is_empty() {
                    tracing::info!("noted the primary's hot pages");
                }
                took
            }
            Ok(Err(error)) => {
                tracing::debug!("cannot list the primary's hot pages: {error:#}");
                Duration::ZERO
            }
            Err(_) => LISTING,
        };
        // However large its buffers are, this takes no more than a thousandth of the primary's time.
        pause = (pause * 2).min(LONGEST_PAUSE).max(took * 1000).min(LONGEST_PAUSE * 12);
    }
}

async fn primary(postgres: &Postgres) -> Result<Address> {
    let client = postgres.shared_session.or_connect(&postgres.layout).await?;
    let row = client.query_one("SELECT current_setting($1)", &[&conf::MARKER]).await?;
    match serde_json::from_str::<Settings>(row.try_get(0)?)?.replication_mode {
        ReplicationMode::Follow(upstream) => Ok(upstream.address),
        _ => anyhow::bail!("it follows none"),
    }
}
