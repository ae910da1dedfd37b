//! Stores one batch of segments, from wherever they are.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use howdah_archive::{Error, Line, Segment, SegmentName};
use howdah_quorum::Incarnation;
use tokio::task::spawn_blocking;
use tokio::time::Instant;

use super::Archiver;
use super::backlog::{Backlog, Batch};
use super::peers::{self, Offers};
use crate::files;

/// Each holds a segment, and the agent's container may have only 128 MiB.
const PARALLEL: usize = 3;
/// No upload of a batch begins later. Only its end lets the slots move on, and keeps the status true.
const BATCH_TIME: Duration = Duration::from_secs(10);
/// How long an instance that may have missing WAL is waited for. Later commits are not archived meanwhile.
const PEER_PATIENCE: Duration = Duration::from_secs(60);
/// In `pg_wal`: another instance's segments on their way to the repository.
const BORROWED: &str = "borrowed";

pub struct Uploader<'a> {
    archiver: &'a Archiver,
    incarnation: &'a Incarnation,
    /// Since when WAL has been missing that another instance may have.
    missing_since: Option<Instant>,
}

/// What became of a segment.
enum Fate {
    Stored,
    /// PostgreSQL removed it after the batch was made.
    Removed,
    /// Another instance offered it, and then did not give it.
    Withheld(anyhow::Error),
}

pub struct Uploaded {
    pub batch: Batch,
    /// WAL was removed while it waited for its turn.
    pub was_outrun: bool,
}

impl<'a> Uploader<'a> {
    pub fn new(archiver: &'a Archiver, incarnation: &'a Incarnation) -> Self {
        Self { archiver, incarnation, missing_since: None }
    }

    fn is_patient(&mut self) -> bool {
        self.missing_since.get_or_insert_with(Instant::now).elapsed() < PEER_PATIENCE
    }

    pub async fn upload(&mut self, line: &Line, backlog: &Backlog, horizon: Segment) -> Result<Uploaded> {
        let layout = self.archiver.layout.clone();
        let list = move || files::remove(&layout.wal().join(BORROWED)).and_then(|()| Ok(peers::file_names(&layout)?));
        let listed = spawn_blocking(list).await?.context("cannot list pg_wal")?;
        let own: BTreeSet<SegmentName> = listed.iter().filter_map(|name| name.parse().ok()).collect();
        let (mut batch, mut offers) = (backlog.batch(horizon, &own), Offers::default());
        if batch.lost == 0 {
            self.missing_since = None;
        } else {
            offers = self.archiver.offers(self.incarnation, backlog.lineage()).await;
            batch = backlog.batch(horizon, &own.iter().copied().chain(offers.names()).collect());
            // The repository may have more than its progress says.
            if let (Some(missing), Some(silent)) = (backlog.last_lost(&batch), offers.silent.first())
                && !line.has_segment(missing).await?
                && self.is_patient()
            {
                bail!("waiting up to a minute for {silent}, which may have WAL that no other instance has");
            }
        }
        let fates = self.put_all(line, &batch.names, &own, &offers).await?;
        let (mut stored, mut end) =
            (BTreeSet::new(), batch.names.get(fates.len()).map_or(batch.end, |name| name.segment));
        let mut was_outrun = false;
        for (name, fate) in fates {
            match fate {
                Fate::Stored => drop(stored.insert(name)),
                // The next batch looks for it elsewhere.
                Fate::Removed => (end, was_outrun) = (end.min(name.segment), true),
                Fate::Withheld(error) if self.is_patient() => return Err(error),
                Fate::Withheld(error) => tracing::warn!("{error:#}"),
            }
        }
        Ok(Uploaded { batch: backlog.batch(end, &stored), was_outrun })
    }

    /// Begins them in order, for as long as a batch may, and tells of those that it began.
    async fn put_all(
        &self,
        line: &Line,
        names: &[SegmentName],
        own: &BTreeSet<SegmentName>,
        offers: &Offers,
    ) -> Result<Vec<(SegmentName, Fate)>> {
        let (deadline, is_cut) = (Instant::now() + BATCH_TIME, &AtomicBool::new(false));
        let put = |name: SegmentName| async move {
            let fate = if own.contains(&name) {
                self.put_own(line, name).await
            } else {
                self.put_offered(line, name, offers).await
            };
            is_cut.fetch_or(matches!(fate, Ok(Fate::Removed)), Ordering::Relaxed);
            fate.map(|fate| (name, fate))
        };
        let (mut rest, mut running, mut fates) = (names.iter().copied(), FuturesUnordered::new(), Vec::new());
        running.extend(rest.by_ref().take(PARALLEL).map(put));
        while let Some(fate) = running.next().await {
            fates.push(fate?);
            if Instant::now() < deadline && !is_cut.load(Ordering::Relaxed) {
                running.extend(rest.next().map(put));
            }
        }
        Ok(fates)
    }

    async fn put_own(&self, line: &Line, name: SegmentName) -> Result<Fate> {
        let layout = self.archiver.layout.clone();
        let path = spawn_blocking(move || peers::path_of(&layout, name)).await?;
        match line.put_segment(name, &path).await {
            Ok(()) => Ok(Fate::Stored),
            Err(Error::Local(_) | Error::NotTheSegment { .. }) if !tokio::fs::try_exists(&path).await? => {
                Ok(Fate::Removed)
            }
            Err(error) => Err(error.into()),
        }
    }

    async fn put_offered(&self, line: &Line, name: SegmentName, offers: &Offers) -> Result<Fate> {
        let path = self.archiver.layout.wal().join(BORROWED).join(name.to_string());
        if let Err(error) = offers.fetch(name, &path).await {
            return Ok(Fate::Withheld(error));
        }
        let put = line.put_segment(name, &path).await;
        tokio::fs::remove_file(&path).await?;
        match put {
            Ok(()) => Ok(Fate::Stored),
            Err(error @ Error::NotTheSegment { .. }) => Ok(Fate::Withheld(error.into())),
            Err(error) => Err(error.into()),
        }
    }
}
