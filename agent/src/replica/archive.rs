//! Takes WAL from the repository of a source.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use howdah_archive::{Goal, Line, Lineage, Plan, Repository, Segment, SegmentName, Tail, Timeline};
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
/// Within this time a failover of the source is noticed. Looks in between take two requests.
const PROGRESS_PERIOD: Duration = Duration::from_secs(5);
/// How many segments may be stored that the progress does not tell of yet.
const MOST_UNNOTED: usize = 64;
/// Each is held in memory.
const AT_ONCE: usize = 3;

/// The incarnation that a restore of the latest commit would take.
pub struct Archive {
    pub repository: Repository,
    pub line: Line,
    pub plan: Plan,
    opened: Instant,
    known: Option<(Extent, Instant)>,
}

/// How far an archive reaches.
#[derive(Clone)]
pub struct Extent {
    pub lineage: Lineage,
    history: String,
    /// The whole segments end before this position's, and pieces reach at least as far as it.
    through: howdah_archive::Lsn,
}

impl Extent {
    pub fn unfinished(&self) -> SegmentName {
        self.lineage.name_of(self.through.segment())
    }

    pub fn timelines(&self, tail: Option<&Tail>) -> Timelines {
        Timelines::of(
            &self.lineage,
            &self.history,
            Lsn(tail.map_or(self.through, |tail| tail.end().max(self.through)).0),
        )
    }
}

impl Archive {
    pub async fn open(config: &RepositoryConfig, postgres: &Postgres) -> Result<Self> {
        let repository = repository::open(config, &postgres.layout, &*postgres.control).await?;
        let mut plan = repository.plan(&Goal::default(), None).await?;
        // Only its backups are unpacked, and it is kept for minutes.
        plan.tail = None;
        plan.uncombined.iter_mut().for_each(|plan| plan.tail = None);
        Ok(Self { line: repository.line(&plan.incarnation.id), repository, plan, opened: Instant::now(), known: None })
    }

    pub fn is_fresh(&self) -> bool {
        self.opened.elapsed() < LIFETIME
    }

    pub fn system_id(&self) -> SystemId {
        self.plan.incarnation.system_id.to_string().as_str().into()
    }

    /// Unless it must be `exact`, it may be that of the source's timeline of a moment ago.
    pub async fn extent(&mut self, exact: bool) -> Result<Extent> {
        let (mut extent, read) = match self.known.take().filter(|(_, read)| !exact && read.elapsed() < PROGRESS_PERIOD)
        {
            Some(known) => known,
            None => (self.noted_extent().await?, Instant::now()),
        };
        for _ in 0..MOST_UNNOTED {
            if !self.line.has_segment(extent.unfinished()).await? {
                break;
            }
            extent.through = extent.through.segment().end();
        }
        self.known = Some((extent.clone(), read));
        Ok(extent)
    }

    async fn noted_extent(&self) -> Result<Extent> {
        let (lineage, through) = match self.line.progress().await?.last() {
            Some(progress) => (self.line.lineage(progress.timeline).await?, progress.through),
            None => (self.plan.lineage.clone(), self.plan.last_segment.start()),
        };
        let history = self.line.get_history(lineage.head()).await?.unwrap_or_default();
        Ok(Extent { lineage, history: String::from_utf8_lossy(&history).into_owned(), through })
    }

    /// What there is of the unfinished segment, from this offset on.
    pub async fn tail(&self, extent: &Extent, from: u64) -> Result<Tail> {
        Ok(self.line.get_tail(extent.unfinished(), from, extent.through).await?)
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

    /// As [`Self::fetch`], into `pg_wal`. A file that is there holds a prefix of the same WAL, or is recycled.
    pub async fn deliver(&self, postgres: &Postgres, lineage: &Lineage, segments: Range<Segment>) -> Result<Segment> {
        postgres
            .volume
            .with(|layout| files::remove(&spool(layout)).and_then(|()| Ok(fs::create_dir(spool(layout))?)))
            .await?;
        let (first, lineage) = (segments.start, lineage.clone());
        let end = self.fetch(&lineage, segments, &spool(&postgres.layout)).await?;
        let install = move |layout: &Layout| {
            write_histories(&lineage, layout.wal())?;
            for number in first.0..end.0 {
                let name = lineage.name_of(Segment(number)).to_string();
                let (mut fetched, path) = (File::open(spool(layout).join(&name))?, layout.wal().join(&name));
                // Replay is in one of the first two.
                if number <= first.0 + 1 && path.try_exists()? {
                    in_place(&path, |mut file| io::copy(&mut fetched, &mut file).map(drop))?;
                } else {
                    fetched.sync_all()?;
                    files::rename(&spool(layout).join(&name), &path)?;
                }
            }
            files::remove(&spool(layout))
        };
        postgres.volume.with(install).await.map(|()| end)
    }
}

/// Puts it into `pg_wal`, where its segment has what comes before it.
pub async fn deliver_tail(postgres: &Postgres, lineage: &Lineage, tail: Tail) -> Result<()> {
    let lineage = lineage.clone();
    let install = move |layout: &Layout| {
        let path = layout.wal().join(tail.name.to_string());
        if tail.is_first() {
            write_histories(&lineage, layout.wal())?;
        }
        if !tail.is_first() || path.try_exists()? {
            return in_place(&path, |file| tail.write_into(file));
        }
        fs::create_dir_all(spool(layout))?;
        let draft = spool(layout).join(tail.name.to_string());
        tail.write_new(&draft)?;
        File::open(&draft)?.sync_all()?;
        files::rename(&draft, &path)
    };
    postgres.volume.with(install).await
}

/// The walsenders of the other instances have the segment open, and would go on reading a file that was replaced.
fn in_place(path: &Path, write: impl FnOnce(&File) -> io::Result<()>) -> Result<()> {
    let file = File::options().write(true).open(path)?;
    Ok(write(&file).and_then(|()| file.sync_data())?)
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
