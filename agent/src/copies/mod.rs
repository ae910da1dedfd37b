//! Keeps a copy of a cluster from acting as its source: from taking its publishers' rows, running its jobs, and writing
//! to its backups.
//!
//! A restore, clone or import is [detached](detach) before it first serves. Copied [`volumes`] start with their workers
//! held by parameters, and are dealt with once they have a primary. Whether the source is gone, so that the copy takes
//! its place, is for the [`Lookout`] to say.

mod advice;
pub mod detach;
mod lookout;
pub mod marker;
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
pub use self::lookout::Lookout;
use self::marker::Marker;
use crate::net::server::{Outlook, Outlooks};
use crate::postgres::{AFTERMATH, DEADLINE, Postgres, conf, sql};
use crate::{Layout, files};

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
        HOLDS.iter().filter(|_| self.is_marked()).map(|(name, value)| conf::line(name, value)).collect()
    }
}

#[derive(Clone, PartialEq)]
enum Post {
    Primary(Box<Record>),
    Standby,
}

fn post(outlook: &Option<Outlook>) -> Option<Post> {
    let outlook = outlook.as_ref()?;
    let record = outlook.report.record.clone()?.into();
    match outlook.status.phase() {
        Phase::Serving if !outlook.is_replica() => Some(Post::Primary(record)),
        Phase::Streaming => Some(Post::Standby),
        _ => None,
    }
}

pub async fn keep(postgres: Arc<Postgres>, mut outlooks: Outlooks) -> Result<Infallible> {
    loop {
        let now = post(&outlooks.borrow());
        if !matches!(now, Some(Post::Primary(_))) {
            postgres.copies.detached.send_replace(None);
        }
        let work = async {
            let Some(post) = &now else { return std::future::pending().await };
            if !postgres.copies.is_marked() {
                sleep(AFTERMATH).await;
            }
            resolve(&postgres, post).await;
            tokio::join!(lift_holds(&postgres), async {
                if matches!(post, Post::Primary(_)) {
                    report(&postgres).await;
                }
            });
            std::future::pending::<Infallible>().await
        };
        tokio::select! {
            never = work => match never {},
            changed = async { outlooks.wait_for(|it| post(it) != now).await.map(drop) } => changed?,
        }
    }
}

/// Returns once the volume has no marker.
async fn resolve(postgres: &Postgres, post: &Post) {
    let began = Instant::now();
    loop {
        let Some(marker) = postgres.copies.marker.borrow().clone() else { return };
        let attempt = async {
            match post {
                Post::Standby if volumes::follows_an_original(postgres).await? => {}
                Post::Standby => return Ok(()),
                // The marker stays until this agent has seen the new record, since the archiver goes by both.
                Post::Primary(record) if *record.archived_as() == postgres.copies.fork() => {}
                Post::Primary(record) => return volumes::settle(postgres, &marker, record, began).await,
            }
            postgres.volume.with(Marker::remove).await?;
            postgres.copies.note_marker(None);
            Ok(())
        };
        if let Err(error) = timeout(SETTLE_DEADLINE, attempt).await.context("it takes too long").flatten() {
            let message = vec![format!(
                "The volumes are copies of another cluster's. Subscriptions, scheduled jobs and archiving wait until \
                 it is known whether that one is gone: {error:#}"
            )];
            if postgres.copies.detached.send_replace(Some(message.clone())) != Some(message) {
                tracing::warn!("cannot tell yet what the copied volumes are: {error:#}");
            }
        }
        if postgres.copies.is_marked() {
            sleep(PERIOD).await;
        }
    }
}

/// Whether a subscription meets this condition, or a library that matches this pattern is loaded.
async fn has_work(postgres: &Postgres, condition: &'static str, libraries: &str) -> Result<bool> {
    let query = &format!(
        "SELECT EXISTS (SELECT FROM pg_subscription WHERE {condition}) OR current_setting('shared_preload_libraries') ~ $1"
    );
    let ask = async { Ok(sql::connect(&postgres.layout).await?.query_one(query, &[&libraries]).await?.try_get(0)?) };
    timeout(DEADLINE, ask).await.context("postgres does not answer")?
}

/// Restarts a postgres that was started with its workers held, once it has work for them.
async fn lift_holds(postgres: &Postgres) {
    while held_file(&postgres.layout).exists() {
        let pid = postgres.runner.postgres_pid();
        if has_work(postgres, "subenabled", "timescaledb").await.unwrap_or(false) {
            tracing::info!("restarting postgres, to give it the workers that were held");
            postgres.restarting.send_replace(pid);
            return;
        }
        sleep(PERIOD).await;
    }
}

/// Returns once nothing is switched off.
async fn report(postgres: &Postgres) {
    loop {
        let review = async { advice::review(Ledger::open(&postgres.layout).await?).await };
        match timeout(DEADLINE * 4, review).await.context("it takes too long").flatten() {
            Ok(sentences) => {
                let is_done = sentences.is_empty();
                postgres.copies.detached.send_replace(Some(sentences));
                if is_done {
                    return;
                }
            }
            Err(error) => tracing::warn!("cannot tell what is switched off in this copy: {error:#}"),
        }
        sleep(REVIEW_PERIOD).await;
    }
}
