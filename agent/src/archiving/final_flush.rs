//! Archives every commit of a cluster whose volumes are to be given up.
//!
//! A flush alone would miss the commits that follow it, so clients are first kept out and their sessions ended.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use howdah_contract::config::AgentConfig;
use howdah_contract::report::FinalFlush;
use tokio::time::{sleep, timeout};

use super::{Archiver, ArchiverHandle, LONGEST_PAUSE, reign};
use crate::Layout;
use crate::clients::repository;
use crate::postgres::conf::FINAL_FLUSH;
use crate::postgres::{AFTERMATH, DEADLINE, sql};

pub fn status(config: &AgentConfig, handle: &ArchiverHandle) -> Option<FinalFlush> {
    config.final_flush.clone().map(|id| FinalFlush { done: handle.finally_flushed.borrow().as_ref() == Some(&id), id })
}

pub(super) async fn keep(archiver: &Archiver) -> Result<Infallible> {
    let mut configuration = archiver.configuration.clone();
    loop {
        let asked = configuration.borrow().latest.final_flush.clone();
        let work = async {
            if let Some(id) = &asked {
                persist(archiver, id).await;
            }
            std::future::pending::<Infallible>().await
        };
        tokio::select! {
            never = work => match never {},
            changed = async { configuration.wait_for(|now| now.latest.final_flush != asked).await.map(drop) } => changed?,
        }
        archiver.handle.finally_flushed.send_replace(None);
    }
}

async fn persist(archiver: &Archiver, id: &str) {
    let mut pause = AFTERMATH;
    while let Err(error) = attempt(archiver, id).await {
        tracing::warn!("the last commits are not archived yet: {error:#}");
        sleep(pause).await;
        pause = (pause * 2).min(LONGEST_PAUSE);
    }
    tracing::info!("clients are kept out, and every commit is archived");
    archiver.handle.finally_flushed.send_replace(Some(id.to_owned()));
}

async fn attempt(archiver: &Archiver, id: &str) -> Result<()> {
    let record = reign(&*archiver.statuses.clone().wait_for(|status| reign(status).is_some()).await?).cloned();
    let (record, config) = record.zip(archiver.config()).context("the cluster has no spec.backup.repository")?;
    timeout(DEADLINE, end_sessions(&archiver.layout, id)).await.context("sessions are still open")??;
    archiver.handle.flush().await.map_err(|why| anyhow!(why))?;
    // WAL is of no use behind a gap, or with no backup before it.
    let repository = repository::open(&config.repository, &archiver.layout, &*archiver.secrets).await?;
    let summary = repository.window(&record.archived_as().0.parse()?, &Default::default()).await?;
    ensure!(summary.window.is_some(), "no backup reaches the end of the archive");
    Ok(())
}

async fn end_sessions(layout: &Layout, id: &str) -> Result<()> {
    loop {
        let client = sql::connect(layout).await?;
        let loaded = client.query_one("SELECT current_setting($1, true)", &[&FINAL_FLUSH]).await?;
        if loaded.try_get::<_, Option<&str>>(0)? == Some(id) {
            return sql::end_writers(&client).await;
        }
        sleep(Duration::from_millis(100)).await;
    }
}
