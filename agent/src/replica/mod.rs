//! On the leader of a replica: keeps PostgreSQL told where the source is, and the protocol told how following goes.

pub mod archive;
pub mod branch;
mod kinship;
mod loss;
pub mod stream;
mod watch;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use howdah_archive::{Lineage, Timeline};
use howdah_contract::replica::ReplicaConfig;
use howdah_proto::Phase;
use howdah_quorum::{Epoch, Feed, Lsn, Record};
use tokio::sync::watch::Sender;
use tokio::time::{Instant, sleep, sleep_until};

use self::kinship::Course;
use self::watch::Watch;
use crate::net::server::{Outlook, Outlooks};
use crate::postgres::{Postgres, datadir};
use crate::problem::BadSpec;
use crate::remote::Remote;
use crate::{Layout, files};

const SECRET_PERIOD: Duration = Duration::from_secs(15);
const VETTING_PERIOD: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Standing {
    pub feed: Sender<Feed>,
    /// Empty if there is none.
    pub trouble: Sender<String>,
    /// Changes with [`conninfo`].
    pub relocated: Sender<()>,
    /// The newest that this member has seen.
    pub record: Sender<Option<Record>>,
}

impl Standing {
    /// For `postgresql.conf`, where this cluster's own replicas read it.
    pub fn continuity_line(&self) -> Option<String> {
        self.record.borrow().as_ref().map(loss::continuity_line)
    }
}

/// The source's server: none if the spec names none, and otherwise as its Secret was last read.
type Server = Option<Result<Arc<Remote>, BadSpec>>;

fn conninfo_file(layout: &Layout) -> std::path::PathBuf {
    layout.run.join("source.conninfo")
}

/// It is kept in a file, so that streaming outlasts a restart of the agent while the API is down.
pub fn conninfo(layout: &Layout) -> String {
    std::fs::read_to_string(conninfo_file(layout)).unwrap_or_default()
}

/// Tells PostgreSQL where to stream from. With an empty string it stops.
fn relocate(postgres: &Postgres, wanted: &str) -> Result<()> {
    if wanted != conninfo(&postgres.layout) {
        files::replace(&conninfo_file(&postgres.layout), wanted)?;
        postgres.source.relocated.send_replace(());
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
async fn connect(postgres: &Postgres, remote: Option<&Remote>) -> Result<bool> {
    let wanted = remote.map(Remote::conninfo).unwrap_or_default();
    if let Some(remote) = remote.filter(|_| wanted != conninfo(&postgres.layout)) {
        relocate(postgres, "")?;
        let read = |layout: &Layout| {
            let head = datadir::newest_history(layout)?;
            let history = branch::history(layout, head)?;
            Ok(Course::of(&Lineage::parse(Timeline(head.0), history.as_bytes())?, &history, Lsn(0)))
        };
        let ours = postgres.volume.with(read).await?;
        if !ours.history.is_empty() && ours.has_namesake_in(&stream::identify(remote, &postgres.runner).await?.1) {
            return Ok(false);
        }
    }
    relocate(postgres, &wanted).map(|()| true)
}

/// The epoch in which this member leads a replica, and whether it serves.
fn post(outlook: &Option<Outlook>) -> Option<(Epoch, bool)> {
    let Outlook { report, status, .. } = outlook.as_ref().filter(|it| it.is_replica())?;
    let record = report.record.as_ref().filter(|record| report.id.is_some_and(|id| record.is_led_by(id)))?;
    report.need.is_none().then_some((record.epoch, status.phase() == Phase::Serving))
}

pub async fn keep(postgres: Arc<Postgres>, mut outlooks: Outlooks) -> Result<Infallible> {
    let mut configuration = postgres.configuration.clone();
    loop {
        let (now, config) = (post(&outlooks.borrow()), configuration.borrow().latest.replica.clone());
        // After a time as a primary, the same address may lead to a stranger.
        if outlooks.borrow().as_ref().is_some_and(|it| it.report.record.is_some() && !it.is_replica()) {
            relocate(&postgres, "").unwrap_or_else(|error| tracing::warn!("{error:#}"));
        }
        let was_replica = outlooks.borrow().as_ref().map(Outlook::is_replica);
        let differs = |it: &Option<Outlook>| post(it) != now || it.as_ref().map(Outlook::is_replica) != was_replica;
        let (server, seen) = (Sender::new(None), outlooks.clone());
        let work = async {
            let Some((_, serves)) = now else { return std::future::pending().await };
            let config = config.clone().unwrap_or_default();
            tokio::select! {
                never = reread(&postgres, &config, &server) => never,
                never = Watch::new(&postgres, &config, seen).run(&server), if serves => never,
            }
        };
        tokio::select! {
            never = work => match never {},
            changed = async { outlooks.wait_for(differs).await.map(drop) } => changed?,
            changed = async { configuration.wait_for(|it| it.latest.replica != config).await.map(drop) } => changed?,
        }
        postgres.source.feed.send_replace(Feed::Open);
        postgres.source.trouble.send_replace(String::new());
    }
}

/// The last that was read serves while the API is down.
async fn reread(postgres: &Postgres, config: &ReplicaConfig, server: &Sender<Server>) -> Infallible {
    loop {
        match locate(postgres, config).await.map_err(anyhow::Error::downcast::<BadSpec>) {
            Ok(remote) => drop(server.send_replace(remote.map(|remote| Ok(Arc::new(remote))))),
            Err(Ok(bad)) => drop(server.send_replace(Some(Err(bad)))),
            Err(Err(error)) => tracing::warn!("cannot tell where the source is: {error:#}"),
        }
        let (remote, due) = (server.borrow().clone().and_then(Result::ok), Instant::now() + SECRET_PERIOD);
        if remote.is_some() || config.connection_secret.is_none() {
            // What keeps it from connecting is met by the watch too, which reports it.
            while !connect(postgres, remote.as_deref()).await.unwrap_or(false) && Instant::now() < due {
                sleep(VETTING_PERIOD).await;
            }
        }
        sleep_until(due).await;
    }
}
