//! Keeps a copy of a cluster from acting as its source: from taking its publishers' rows, running its jobs, and writing
//! to its backups.
//!
//! A restore, clone or import is [detached](detach) before it first serves. Copied [`volumes`] start with their workers
//! held by parameters, and are dealt with once they have a primary. Whether the source is gone, so that the copy takes
//! its place, is for the [`Lookout`] to say.

mod advice;
pub mod detach;
mod lookout;
pub mod presence;
pub mod promotion;
mod volumes;

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result};
use howdah_proto::Phase;
use howdah_quorum::{Incarnation, Record};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use self::detach::Ledger;
use crate::config::Configuration;
use crate::postgres::{AFTERMATH, DEADLINE, conf, sql};
use crate::runner::client::Runner;
use crate::secrets::Secrets;
use crate::state::source::SourceState;
use crate::state::status::{AgentStatus, StatusWatch};
use crate::storage::marker::Marker;
use crate::storage::volume::Volume;
use crate::{ControlPlane, Layout, files};

pub use self::lookout::Lookout;

const PERIOD: Duration = Duration::from_secs(3);
const REVIEW_PERIOD: Duration = Duration::from_secs(15);
/// It visits every database, and then waits for the repository.
const SETTLE_DEADLINE: Duration = Duration::from_secs(600);
/// Of these, only pg_cron's can be lifted with no restart.
const HOLDS: [(&str, &str); 3] = [
    ("max_logical_replication_workers", "0"),
    ("cron.launch_active_jobs", "off"),
    ("timescaledb.max_background_workers", "0"),
];

#[derive(Default)]
pub struct Copies {
    /// As on the volume. It is kept here since settings must be rendered while the disk hangs.
    pub marker: watch::Sender<Option<Marker>>,
    /// For the status: what is switched off. None until a primary has looked.
    pub detached: watch::Sender<Option<Vec<String>>>,
    pub lookout: Lookout,
    fork: OnceLock<Incarnation>,
}

/// Exists while a postgres runs that was started with [`HOLDS`].
fn held_file(layout: &Layout) -> PathBuf {
    layout.run.join("held")
}

impl Copies {
    pub fn note_marker(&self, marker: Option<Marker>) {
        self.marker.send_if_modified(|known| std::mem::replace(known, marker.clone()) != marker);
    }

    /// Before postgres starts, with the marker that its data has.
    pub fn note_start(&self, layout: &Layout, marker: Option<Marker>) -> Result<()> {
        if marker.is_some() { files::replace(&held_file(layout), "") } else { files::remove(&held_file(layout)) }?;
        self.note_marker(marker);
        Ok(())
    }

    /// The incarnation that this agent would fork into. A fork that the record had before says nothing of these
    /// volumes, which may be fresh copies under an old copy's record.
    fn fork(&self) -> Incarnation {
        self.fork.get_or_init(|| Incarnation::numbered(rand::random())).clone()
    }

    pub fn is_marked(&self) -> bool {
        self.marker.borrow().is_some()
    }

    /// Lines for the end of `postgresql.conf`.
    pub fn holds(&self) -> String {
        if !self.is_marked() {
            return Default::default();
        }
        HOLDS.iter().map(|(name, value)| conf::line(name, value)).collect()
    }
}

#[derive(Clone, PartialEq)]
enum Place {
    Primary(Box<Record>),
    Standby,
}

fn place(agent: &Option<AgentStatus>) -> Option<Place> {
    let agent = agent.as_ref()?;
    let record = agent.report.record.clone()?.into();
    match agent.status.phase() {
        Phase::Serving if !agent.is_replica() => Some(Place::Primary(record)),
        Phase::Streaming => Some(Place::Standby),
        _ => None,
    }
}

pub struct Detacher {
    pub layout: Arc<Layout>,
    pub volume: Volume,
    pub runner: Runner,
    pub configuration: watch::Receiver<Configuration>,
    pub secrets: watch::Receiver<Arc<Secrets>>,
    pub control: Arc<dyn ControlPlane>,
    pub copies: Arc<Copies>,
    pub source: Arc<SourceState>,
    pub restarting: watch::Sender<Option<u32>>,
}

pub async fn keep(detacher: Arc<Detacher>, mut statuses: StatusWatch) -> Result<Infallible> {
    loop {
        let now = place(&statuses.borrow());
        if !matches!(now, Some(Place::Primary(_))) {
            detacher.copies.detached.send_replace(None);
        }
        let work = async {
            let Some(place) = &now else { return std::future::pending().await };
            if !detacher.copies.is_marked() {
                sleep(AFTERMATH).await;
            }
            resolve(&detacher, place).await;
            tokio::join!(lift_holds(&detacher), async {
                if matches!(place, Place::Primary(_)) {
                    report(&detacher).await;
                }
            });
            std::future::pending::<Infallible>().await
        };
        tokio::select! {
            never = work => match never {},
            changed = async { statuses.wait_for(|status| place(status) != now).await.map(drop) } => changed?,
        }
    }
}

/// Returns once the volume has no marker.
async fn resolve(detacher: &Detacher, place: &Place) {
    let began = Instant::now();
    loop {
        let Some(marker) = detacher.copies.marker.borrow().clone() else { return };
        let attempt = async {
            match place {
                Place::Standby if volumes::follows_an_original(detacher).await? => {}
                Place::Standby => return Ok(()),
                // The marker stays until this agent has seen the new record, since the archiver goes by both.
                Place::Primary(record) if *record.archived_as() == detacher.copies.fork() => {}
                Place::Primary(record) => return volumes::settle(detacher, &marker, record, began).await,
            }
            detacher.volume.with(Marker::remove).await?;
            detacher.copies.note_marker(None);
            Ok(())
        };
        if let Err(error) = timeout(SETTLE_DEADLINE, attempt).await.context("it takes too long").flatten() {
            let message = vec![format!(
                "The volumes are copies of another cluster's. Subscriptions, scheduled jobs and archiving wait until \
                 it is known whether that one is gone: {error:#}"
            )];
            if detacher.copies.detached.send_replace(Some(message.clone())) != Some(message) {
                tracing::warn!("cannot tell yet what the copied volumes are: {error:#}");
            }
        }
        if detacher.copies.is_marked() {
            sleep(PERIOD).await;
        }
    }
}

/// Whether a subscription meets this condition, or a library that matches this pattern is loaded.
async fn has_work(detacher: &Detacher, condition: &'static str, libraries: &str) -> Result<bool> {
    let query = &format!(
        "SELECT EXISTS (SELECT FROM pg_subscription WHERE {condition}) OR current_setting('shared_preload_libraries') ~ $1"
    );
    let ask = async { Ok(sql::connect(&detacher.layout).await?.query_one(query, &[&libraries]).await?.try_get(0)?) };
    timeout(DEADLINE, ask).await.context("postgres does not answer")?
}

/// Restarts a postgres that was started with its workers held, once it has work for them.
async fn lift_holds(detacher: &Detacher) {
    while held_file(&detacher.layout).exists() {
        let pid = detacher.runner.postgres_pid();
        if has_work(detacher, "subenabled", "timescaledb").await.unwrap_or(false) {
            tracing::info!("restarting postgres, to give it the workers that were held");
            detacher.restarting.send_replace(pid);
            return;
        }
        sleep(PERIOD).await;
    }
}

/// Returns once nothing is switched off.
async fn report(detacher: &Detacher) {
    loop {
        let review = async { advice::review(Ledger::open(&detacher.layout).await?).await };
        match timeout(DEADLINE * 4, review).await.context("it takes too long").flatten() {
            Ok(sentences) => {
                let is_done = sentences.is_empty();
                detacher.copies.detached.send_replace(Some(sentences));
                if is_done {
                    return;
                }
            }
            Err(error) => tracing::warn!("cannot tell what is switched off in this copy: {error:#}"),
        }
        sleep(REVIEW_PERIOD).await;
    }
}
