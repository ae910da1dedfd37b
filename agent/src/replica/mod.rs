//! On the leader of a replica: keeps PostgreSQL told where the source is, and the protocol told how following goes.

pub mod archive;
pub mod branch;
mod divergence;
mod loss;
pub mod stream;
mod supply;
mod watch;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use howdah_archive::{Lineage, Timeline};
use howdah_contract::replica::ReplicaConfig;
use howdah_proto::Phase;
use howdah_quorum::{Epoch, Feed, Lsn};
use tokio::sync::watch::Sender;
use tokio::time::{Instant, sleep, sleep_until};

use self::divergence::Timelines;
use self::watch::Watch;
use crate::clients::remote::Remote;
use crate::copies::Detacher;
use crate::local::Postgres;
use crate::postgres::datadir;
use crate::postgres::source_address::{conninfo, conninfo_file};
use crate::problem::BadSpec;
use crate::state::source::SourceState;
use crate::state::status::{AgentStatus, StatusWatch};
use crate::{Layout, files};

const SECRET_PERIOD: Duration = Duration::from_secs(15);
const VETTING_PERIOD: Duration = Duration::from_secs(1);

/// The source's server: none if the spec names none, and otherwise as its Secret was last read.
type Server = Option<Result<Arc<Remote>, BadSpec>>;

pub struct Follower {
    pub postgres: Arc<Postgres>,
    pub source: Arc<SourceState>,
    pub detacher: Arc<Detacher>,
}

/// Tells PostgreSQL where to stream from. With an empty string it stops.
fn relocate(follower: &Follower, wanted: &str) -> Result<()> {
    let postgres = &*follower.postgres;
    if wanted != conninfo(&postgres.layout) {
        files::replace(&conninfo_file(&postgres.layout), wanted)?;
        follower.source.relocated.send_replace(());
    }
    Ok(())
}

/// Reads the Secret.
pub async fn locate(postgres: &Postgres, config: &ReplicaConfig) -> Result<Option<Remote>> {
    let (folder, field) = (postgres.layout.run.join("source"), "spec.replicaOf.connectionSecret");
    match &config.connection_secret {
        Some(name) => Ok(Some(Remote::open(folder, field, name, &*postgres.control).await?)),
        None => files::remove(&folder).map(|()| None),
    }
}

/// Has PostgreSQL stream from this server, unless it would take a timeline of that one's for its own, and write that
/// one's WAL over its own. Returns whether it does.
async fn connect(follower: &Follower, remote: Option<&Remote>) -> Result<bool> {
    let postgres = &*follower.postgres;
    let wanted = remote.map(Remote::conninfo).unwrap_or_default();
    if let Some(remote) = remote
        && wanted != conninfo(&postgres.layout)
    {
        relocate(follower, "")?;
        let read = |layout: &Layout| {
            let head = datadir::newest_history(layout)?;
            let history = branch::history(layout, head)?;
            Ok(Timelines::of(&Lineage::parse(Timeline(head.0), history.as_bytes())?, &history, Lsn(0)))
        };
        let ours = postgres.volume.with(read).await?;
        if !ours.history.is_empty() && ours.has_namesake_in(&stream::identify(remote, &postgres.runner).await?.1) {
            return Ok(false);
        }
    }
    relocate(follower, &wanted).map(|()| true)
}

/// The epoch in which this member leads a replica, and whether it serves.
fn leadership(agent: &Option<AgentStatus>) -> Option<(Epoch, bool)> {
    let AgentStatus { report, status, .. } = agent.as_ref().filter(|agent| agent.is_replica())?;
    let record = report.record.as_ref().filter(|record| report.id.is_some_and(|id| record.is_led_by(id)))?;
    report.need.is_none().then_some((record.epoch, status.phase() == Phase::Serving))
}

pub async fn keep(follower: Follower, mut statuses: StatusWatch) -> Result<Infallible> {
    let postgres = &*follower.postgres;
    let mut configuration = postgres.configuration.clone();
    loop {
        let (now, config) = (leadership(&statuses.borrow()), configuration.borrow().latest.replica.clone());
        // After a time as a primary, the same address may lead to a stranger.
        if statuses.borrow().as_ref().is_some_and(|agent| agent.report.record.is_some() && !agent.is_replica()) {
            relocate(&follower, "").unwrap_or_else(|error| tracing::warn!("{error:#}"));
        }
        let was_replica = statuses.borrow().as_ref().map(AgentStatus::is_replica);
        let differs = |agent: &Option<AgentStatus>| {
            leadership(agent) != now || agent.as_ref().map(AgentStatus::is_replica) != was_replica
        };
        let (server, seen) = (Sender::new(None), statuses.clone());
        let work = async {
            let Some((_, serves)) = now else { return std::future::pending().await };
            let config = config.clone().unwrap_or_default();
            tokio::select! {
                never = reread(&follower, &config, &server) => never,
                never = Watch::new(&follower, &config, seen).run(&server), if serves => never,
            }
        };
        tokio::select! {
            never = work => match never {},
            changed = async { statuses.wait_for(differs).await.map(drop) } => changed?,
            changed = async { configuration.wait_for(|now| now.latest.replica != config).await.map(drop) } => changed?,
        }
        follower.source.feed.send_replace(Feed::Open);
        follower.source.trouble.send_replace(String::new());
    }
}

/// The last that was read serves while the API is down.
async fn reread(follower: &Follower, config: &ReplicaConfig, server: &Sender<Server>) -> Infallible {
    let postgres = &*follower.postgres;
    loop {
        match locate(postgres, config).await.map_err(anyhow::Error::downcast::<BadSpec>) {
            Ok(remote) => drop(server.send_replace(remote.map(|remote| Ok(Arc::new(remote))))),
            Err(Ok(bad)) => drop(server.send_replace(Some(Err(bad)))),
            Err(Err(error)) => tracing::warn!("cannot tell where the source is: {error:#}"),
        }
        let (remote, due) = (server.borrow().clone().and_then(Result::ok), Instant::now() + SECRET_PERIOD);
        if remote.is_some() || config.connection_secret.is_none() {
            // What keeps it from connecting is met by the watch too, which reports it.
            while !connect(follower, remote.as_deref()).await.unwrap_or(false) && Instant::now() < due {
                sleep(VETTING_PERIOD).await;
            }
        }
        sleep_until(due).await;
    }
}
