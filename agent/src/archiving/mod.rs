//! Continuous archiving, with no `archive_command`.
//!
//! A slot on every instance [holds](hold) WAL that the repository lacks, and a new one [copies] what is older.
//! The primary [ships](ship) it, at first in [pieces], and a standby that cannot stream [fetches](fetch) it.

mod backlog;
mod copies;
mod cutter;
mod delay;
mod fetch;
pub mod final_flush;
mod handle;
mod hold;
pub mod peers;
mod pieces;
mod refresh;
mod ship;
pub mod tenancy;
mod upload;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use howdah_archive::{Lsn, Segment, Timeline};
use howdah_contract::repository::ArchiveConfig;
use howdah_quorum::Record;
use tokio::sync::{mpsc, watch};
use tokio::time::sleep;

use self::peers::Peers;
use self::ship::Shipper;
use crate::Layout;
use crate::config::Configuration;
use crate::control::SecretSource;
use crate::postgres::AFTERMATH;
use crate::state::status::{AgentStatus, StatusWatch};
use crate::storage::volume::Volume;

pub use self::fetch::spool;
pub use self::handle::{ArchiverHandle, Flush};

const LONGEST_PAUSE: Duration = Duration::from_secs(15);

pub struct Archiver {
    pub copies: Arc<crate::copies::Copies>,
    pub layout: Arc<Layout>,
    pub volume: Volume,
    pub secrets: Arc<dyn SecretSource>,
    pub configuration: watch::Receiver<Configuration>,
    pub statuses: StatusWatch,
    pub handle: ArchiverHandle,
    pub peers: Peers,
}

/// The record under which this instance admits clients. Only then is its timeline sure to be the cluster's.
fn reign(agent: &Option<AgentStatus>) -> Option<&Record> {
    let agent = agent.as_ref().filter(|agent| agent.admits_clients())?;
    agent.report.record.as_ref().filter(|record| record.replica.is_none())
}

/// How far WAL may be archived, since no failover would discard it.
fn secured(agent: &Option<AgentStatus>) -> Option<Lsn> {
    Some(Lsn(agent.as_ref()?.secured?.lsn.0))
}

fn timeline(timeline: howdah_quorum::Timeline) -> Timeline {
    Timeline(timeline.0)
}

fn segment(lsn: howdah_quorum::Lsn) -> Segment {
    Lsn(lsn.0).segment()
}

impl Archiver {
    /// Ends only when the agent does.
    pub async fn run(self, flushes: mpsc::Receiver<Flush>) -> Result<Infallible> {
        tokio::select! {
            ended = hold::keep(&self) => ended,
            ended = copies::keep(&self) => ended,
            ended = delay::keep(&self) => ended,
            ended = fetch::keep(&self) => ended,
            ended = final_flush::keep(&self) => ended,
            ended = self.ship_while_leading(flushes) => ended,
        }
    }

    fn config(&self) -> Option<ArchiveConfig> {
        self.configuration.borrow().latest.archive.clone()
    }

    async fn ship_while_leading(&self, mut flushes: mpsc::Receiver<Flush>) -> Result<Infallible> {
        let (mut statuses, mut configuration) = (self.statuses.clone(), self.configuration.clone());
        loop {
            let (config, record) = (self.config(), reign(&statuses.borrow()).cloned());
            let term = |record: &Record| (record.epoch, record.archived_as().clone());
            let current = record.as_ref().map(term);
            let work = async {
                match (&config, &record) {
                    (Some(config), Some(record)) => self.ship(config, record, &mut flushes).await,
                    (None, _) => refuse(&mut flushes, "the cluster has no spec.backup.repository").await,
                    (_, None) => refuse(&mut flushes, "this instance is not the primary").await,
                }
            };
            let deposed = |agent: &Option<AgentStatus>| reign(agent).map(term) != current;
            tokio::select! {
                never = work => match never {},
                changed = async { statuses.wait_for(deposed).await.map(drop) } => changed?,
                changed = async { configuration.wait_for(|now| now.latest.archive != config).await.map(drop) } => changed?,
            }
            self.handle.status.send_replace(None);
            self.handle.refresh_failure.send_replace(None);
        }
    }

    async fn ship(&self, config: &ArchiveConfig, record: &Record, flushes: &mut mpsc::Receiver<Flush>) -> Infallible {
        let mut shipper = Shipper::new(self, config, record);
        let mut pause = AFTERMATH;
        sleep(pause).await;
        loop {
            let Err(error) = shipper.ship(flushes).await else { continue };
            let failure = format!("{error:#}");
            let again = self.handle.status.borrow().as_ref().is_some_and(|status| status.failure == failure);
            if !again {
                tracing::error!("cannot archive WAL: {failure}");
            }
            pause = if again { (pause * 2).min(LONGEST_PAUSE) } else { AFTERMATH };
            shipper.fail(failure);
            sleep(AFTERMATH).await;
            tokio::select! {
                Some(flush) = flushes.recv() => shipper.add(flush),
                () = sleep(pause - AFTERMATH) => {}
            }
        }
    }
}

async fn refuse(flushes: &mut mpsc::Receiver<Flush>, why: &str) -> Infallible {
    while let Some(flush) = flushes.recv().await {
        let _gone = flush.send(Err(why.to_owned()));
    }
    std::future::pending().await
}
