//! Feeds a standby from the repository when its primary no longer has the WAL that it needs.
//!
//! The agent puts the files into `pg_wal`, where PostgreSQL looks twice a second. With a `restore_command` PostgreSQL
//! would ask for history files too, on every failover, and could follow a timeline that the cluster has abandoned.

use std::convert::Infallible;
use std::fs::{self, File};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use howdah_archive::{Line, Segment, SegmentName, Timeline};
use howdah_quorum::Position;
use tokio::time::{sleep, timeout};

use super::{Archiver, segment, timeline};
use crate::clients::repository;
use crate::state::status::AgentStatus;
use crate::{Layout, files};

/// A standby that is merely reconnecting streams again within this time.
const GRACE: Duration = Duration::from_secs(3);
/// How many segments are fetched at once, and how far they may run ahead of replay.
const WINDOW: u64 = 4;

/// On the file system of `pg_wal`, which may have a volume of its own.
pub fn spool(layout: &Layout) -> PathBuf {
    layout.wal().join("fetched")
}

fn starving_at(agent: &Option<AgentStatus>) -> Option<Position> {
    agent.as_ref()?.starving_at
}

pub async fn keep(archiver: &Archiver) -> Result<Infallible> {
    let mut statuses = archiver.statuses.clone();
    loop {
        let heading =
            starving_at(&*statuses.wait_for(|status| starving_at(status).is_some()).await?).map(|at| at.timeline);
        let feed = async {
            let mut complaint = String::new();
            loop {
                sleep(GRACE).await;
                let Err(error) = feed(archiver).await else { continue };
                if complaint != format!("{error:#}") {
                    complaint = format!("{error:#}");
                    tracing::warn!("cannot fetch WAL from the repository: {complaint}");
                }
            }
        };
        let ended = |agent: &Option<AgentStatus>| starving_at(agent).map(|at| at.timeline) != heading;
        tokio::select! {
            () = feed => {}
            changed = async { statuses.wait_for(ended).await.map(drop) } => changed?,
        }
    }
}

/// The segments that replay needs next, and that the primary says it has archived.
fn wanted(archiver: &Archiver) -> Option<(Timeline, Segment, Segment)> {
    let at = starving_at(&archiver.statuses.borrow())?;
    let (first, archived) = (segment(at.lsn), segment((*archiver.handle.archived.borrow())?));
    (first < archived).then(|| (timeline(at.timeline), first, archived.min(Segment(first.0 + WINDOW))))
}

/// Returns when replay has had all that the repository offers, or makes no use of it.
async fn feed(archiver: &Archiver) -> Result<()> {
    let (Some(config), Some((head, ..))) = (archiver.config(), wanted(archiver)) else { return Ok(()) };
    let record = archiver.statuses.borrow().as_ref().and_then(|agent| agent.report.record.clone());
    let repository = repository::open(&config.repository, &archiver.layout, &*archiver.secrets).await?;
    let line = repository.line(&record.context("there is no record")?.archived_as().0.parse()?);
    let lineage = line.lineage(head).await?;
    let (mut statuses, mut fetched) = (archiver.statuses.clone(), Segment(0));
    while let Some((_, first, end)) = wanted(archiver).filter(|(_, _, end)| *end > fetched) {
        let names = (first.max(fetched).0..end.0).map(|number| lineage.name_of(Segment(number)));
        deliver(archiver, &line, names.collect()).await?;
        fetched = end;
        let moved = |agent: &Option<AgentStatus>| starving_at(agent).is_some_and(|at| segment(at.lsn) > first);
        let _stuck = timeout(GRACE * 10, statuses.wait_for(moved)).await.map(drop);
    }
    Ok(())
}

/// A file that this replaces holds a prefix of the same WAL, so the member loses nothing that it has acknowledged.
async fn deliver(archiver: &Archiver, line: &Line, names: Vec<SegmentName>) -> Result<()> {
    let Archiver { volume, layout, statuses, .. } = archiver;
    let heading = starving_at(&statuses.borrow()).map(|at| at.timeline);
    volume.with(|layout| files::remove(&spool(layout)).and_then(|()| Ok(fs::create_dir(spool(layout))?))).await?;
    let get = |name: SegmentName| async move {
        ensure!(line.get_segment(name, &spool(layout).join(name.to_string())).await?, "it lacks segment {name}");
        Ok(())
    };
    try_join_all(names.iter().copied().map(get)).await?;
    tracing::info!(last = names.last().map(ToString::to_string), "fetched WAL from the repository");
    let statuses = statuses.clone();
    let install = move |layout: &Layout| {
        for name in names.iter().map(ToString::to_string) {
            let path = spool(layout).join(&name);
            File::open(&path)?.sync_all()?;
            ensure!(starving_at(&statuses.borrow()).map(|at| at.timeline) == heading, "it is no longer wanted");
            files::rename(&path, &layout.wal().join(name))?;
        }
        files::remove(&spool(layout))
    };
    volume.with(install).await
}
