//! Takes WAL from the repository of a source.

use std::fs::{self, File};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use howdah_archive::{Goal, Line, Lineage, Plan, Repository, Segment, Timeline};
use howdah_contract::repository::RepositoryConfig;
use howdah_quorum::{Lsn, SystemId};
use tokio::time::Instant;

use super::divergence::Timelines;
use crate::archiving::spool;
use crate::clients::repository;
use crate::local::Postgres;
use crate::postgres::history;
use crate::{Layout, files};

/// Within this time a changed Secret is noticed, or that the source has been restored in place.
const LIFETIME: Duration = Duration::from_secs(300);
/// Each is held in memory.
const AT_ONCE: usize = 3;

/// The incarnation that a restore of the latest commit would take.
pub struct Archive {
    pub repository: Repository,
    pub line: Line,
    pub plan: Plan,
    opened: Instant,
}

impl Archive {
    pub async fn open(config: &RepositoryConfig, postgres: &Postgres) -> Result<Self> {
        let repository = repository::open(config, &postgres.layout, &*postgres.control).await?;
        let plan = repository.plan(&Goal::default(), None).await?;
        Ok(Self { line: repository.line(&plan.incarnation.id), repository, plan, opened: Instant::now() })
    }

    pub fn is_fresh(&self) -> bool {
        self.opened.elapsed() < LIFETIME
    }

    pub fn system_id(&self) -> SystemId {
        self.plan.incarnation.system_id.to_string().as_str().into()
    }

    /// How far it reaches now.
    pub async fn timelines(&self) -> Result<(Lineage, Timelines)> {
        let (lineage, end) = match self.line.progress().await?.last() {
            Some(progress) => (self.line.lineage(progress.timeline).await?, progress.through),
            None => (self.plan.lineage.clone(), self.plan.last_segment.end()),
        };
        let history = self.line.get_history(lineage.head()).await?.unwrap_or_default();
        let timelines = Timelines::of(&lineage, &String::from_utf8_lossy(&history), Lsn(end.0));
        Ok((lineage, timelines))
    }

    /// Fetches into a folder, up to the first segment that is missing, and returns that one's number or the range's end.
    pub async fn fetch(&self, lineage: &Lineage, segments: Range<Segment>, folder: &Path) -> Result<Segment> {
        let get = |number| async move {
            let name = lineage.name_of(Segment(number));
            self.line.get_segment(name, &folder.join(name.to_string())).await
        };
        let found: Vec<bool> =
            stream::iter(segments.start.0..segments.end.0).map(get).buffered(AT_ONCE).try_collect().await?;
        Ok(Segment(segments.start.0 + found.iter().take_while(|is_found| **is_found).count() as u64))
    }

    /// As [`Self::fetch`], into `pg_wal`. A file that this replaces holds a prefix of the same WAL.
    pub async fn deliver(&self, postgres: &Postgres, lineage: &Lineage, segments: Range<Segment>) -> Result<Segment> {
        postgres
            .volume
            .with(|layout| files::remove(&spool(layout)).and_then(|()| Ok(fs::create_dir(spool(layout))?)))
            .await?;
        let (first, lineage) = (segments.start, lineage.clone());
        let end = self.fetch(&lineage, segments, &spool(&postgres.layout)).await?;
        let install = move |layout: &Layout| {
            write_histories(&lineage, layout.wal())?;
            for name in (first.0..end.0).map(|number| lineage.name_of(Segment(number)).to_string()) {
                File::open(spool(layout).join(&name))?.sync_all()?;
                files::rename(&spool(layout).join(&name), &layout.wal().join(name))?;
            }
            files::remove(&spool(layout))
        };
        postgres.volume.with(install).await.map(|()| end)
    }
}

/// PostgreSQL looks for newer timelines up to the first id that has no file. So each gets one, the newest first.
pub fn write_histories(lineage: &Lineage, wal: PathBuf) -> Result<()> {
    let histories = history::of(lineage);
    for timeline in (Timeline::FIRST.0 + 1..=lineage.head().0).rev().map(Timeline) {
        let text = histories.iter().find(|(id, _)| *id == timeline).map_or("", |(_, text)| text.as_str());
        let path = wal.join(timeline.history_name());
        if files::read(&path)?.is_none_or(|present| present.is_empty() && !text.is_empty()) {
            files::replace(&path, text)?;
        }
    }
    Ok(())
}
