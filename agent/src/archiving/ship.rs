//! The primary's uploads.

use std::time::Duration;

use anyhow::{Context, Result};
use howdah_archive::{Access, Line, Lsn, Repository, Segment};
use howdah_contract::repository::ArchiveConfig;
use howdah_quorum::Record;
use jiff::Timestamp;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until, timeout};

use super::backlog::{Backlog, MARK_PERIOD, Mark, PATIENCE};
use super::handle::{Flush, MOST_FLUSHES};
use super::pieces::Pieces;
use super::refresh::Refresh;
use super::upload::{Uploaded, Uploader};
use super::{Archiver, hold, secured, tenancy};
use crate::Layout;
use crate::clients::repository;
use crate::postgres::{DEADLINE, sql};
use crate::problem::BadSpec;
use crate::state::status::AgentStatus;

/// While WAL is being written, a changed Secret is noticed within this time. A flush looks at once.
const SECRETS_PERIOD: Duration = Duration::from_secs(300);
const TOO_SLOW: &str = "the repository is too slow for the WAL that is being written. Check the store's speed, the \
                        network, and the CPU limit of the container agent";

/// What lasts from one attempt to the next, under one primary and one configuration.
pub struct Shipper<'a> {
    archiver: &'a Archiver,
    config: &'a ArchiveConfig,
    record: &'a Record,
    /// The Secrets as last read, which serve while the API is down.
    access: Option<(Access, Instant)>,
    /// Each with where its mark lies, once it has one.
    waiting: Vec<(Flush, Option<Lsn>)>,
    archived_until: Option<Timestamp>,
    uploader: Uploader<'a>,
    /// WAL was removed before its turn came, and archiving has not caught up since.
    is_outrun: bool,
    /// The status may know nothing of the repository, or of a gap in it.
    is_refresh_due: bool,
    /// Beyond a gap nothing can be restored, as the refresh that follows will say.
    has_gap: bool,
}

fn horizon(agent: &Option<AgentStatus>) -> Segment {
    secured(agent).map_or(Segment(0), Lsn::segment)
}

impl<'a> Shipper<'a> {
    pub fn new(archiver: &'a Archiver, config: &'a ArchiveConfig, record: &'a Record) -> Self {
        let uploader = Uploader::new(archiver, record.archived_as());
        Self {
            archiver,
            config,
            record,
            access: None,
            waiting: vec![],
            archived_until: None,
            uploader,
            is_outrun: false,
            is_refresh_due: true,
            has_gap: false,
        }
    }

    pub fn add(&mut self, flush: Flush) {
        self.waiting.retain(|(flush, _)| !flush.is_closed());
        self.waiting.push((flush, None));
    }

    pub fn fail(&mut self, failure: String) {
        for (flush, _) in self.waiting.drain(..) {
            let _gone = flush.send(Err(failure.clone()));
        }
        self.report(Some(&failure));
    }

    fn report(&self, failure: Option<&str>) {
        report(self.archiver, failure, self.archived_until);
    }

    /// Returns whether the Secrets differ from the last time.
    async fn read_secrets(&mut self) -> Result<bool> {
        let Archiver { layout, secrets, .. } = self.archiver;
        let access = match (repository::access(&self.config.repository, layout, &**secrets).await, &self.access) {
            (Err(error), Some((last, _))) if !error.is::<BadSpec>() => last.clone(),
            (access, _) => access?,
        };
        Ok(self.access.replace((access.clone(), Instant::now())).is_none_or(|(last, _)| last != access))
    }

    /// Returns without an error when the Secrets have changed, or the repository has lost a piece.
    pub async fn ship(&mut self, flushes: &mut mpsc::Receiver<Flush>) -> Result<()> {
        self.read_secrets().await?;
        let repository = Repository::open(self.access.clone().context("the Secrets have not been read")?.0)?;
        let refresh = Refresh::prepare(self.archiver, self.config, self.record, repository).await?;
        let (archiver, line) = (self.archiver, refresh.line());
        let held = Lsn(briefly(hold::held_from(self.archiver)).await?.0);
        let backlog = Backlog::resume(refresh.lineage(), refresh.stored_progress().await?, held);
        self.archived_until = backlog.progress().time;
        tracing::info!(from = %backlog.progress().through, "archiving WAL");
        let (pieces, delay) = (Pieces::new(archiver, &line, refresh.lineage(), backlog.next()), self.config.delay());
        tokio::select! {
            result = self.follow(&line, backlog, &pieces, flushes) => result,
            result = pieces.keep(delay) => result,
            error = refresh.keep() => Err(error),
            never = tenancy::announce(archiver, &line) => match never {},
        }
    }

    async fn follow(
        &mut self,
        line: &Line,
        mut backlog: Backlog,
        pieces: &Pieces<'_>,
        flushes: &mut mpsc::Receiver<Flush>,
    ) -> Result<()> {
        let (layout, mut statuses) = (&*self.archiver.layout, self.archiver.statuses.clone());
        self.waiting.iter_mut().for_each(|(_, mark)| *mark = None);
        self.is_refresh_due = true;
        let (mut snapshot, mut mark_due, mut shipped) = (None, Instant::now(), pieces.shipped.subscribe());
        loop {
            let asked = self.waiting.iter().any(|(_, mark)| mark.is_none());
            if asked || Instant::now() >= mark_due {
                mark_due = Instant::now() + MARK_PERIOD;
                let last_seen = if asked { None } else { snapshot.as_deref() };
                if let Some((mark, seen)) = briefly(mark(layout, last_seen)).await? {
                    let stale = self.access.as_ref().is_some_and(|(_, read)| read.elapsed() >= SECRETS_PERIOD);
                    // They may be going with the namespace.
                    let is_stopping = *self.archiver.handle.is_stopping.borrow();
                    if (asked || stale) && !is_stopping && self.read_secrets().await? {
                        return Ok(());
                    }
                    snapshot = Some(seen);
                    backlog.note_mark(mark);
                }
            }
            if asked {
                let end = briefly(switch(layout)).await?;
                self.waiting.iter_mut().for_each(|(_, mark)| *mark = mark.or(Some(end)));
            }
            let now = horizon(&statuses.borrow());
            if backlog.is_behind(now) {
                self.upload(line, &mut backlog, now).await?;
                pieces.note_whole(backlog.next());
            }
            let piece = *shipped.borrow_and_update();
            backlog.note_pieces(piece.end);
            self.archiver.handle.stored.send_replace(backlog.progress().through);
            if backlog.progress_due(Instant::now()).is_some_and(|due| due <= Instant::now()) {
                self.note_progress(line, &mut backlog).await?;
            }
            let is_behind = backlog.is_behind(horizon(&statuses.borrow()));
            let is_late = backlog.overdue_at(self.config.delay()).is_some_and(|at| at <= Instant::now());
            self.is_outrun &= is_behind;
            if self.is_outrun || piece.is_overdue || (is_behind && is_late) {
                self.report(Some(TOO_SLOW));
            } else if backlog.has_noted() {
                self.report(None);
            }
            let due = backlog.progress_due(Instant::now()).map_or(mark_due, |due| due.min(mark_due));
            tokio::select! {
                biased;
                Some(flush) = flushes.recv(), if self.waiting.len() < MOST_FLUSHES => self.add(flush),
                behind = async { statuses.wait_for(|status| backlog.is_behind(horizon(status))).await.map(drop) } => behind?,
                changed = shipped.changed() => changed?,
                () = sleep_until(due) => {}
            }
        }
    }

    /// Stores one batch. If a segment is lost after some were stored, no outage did that.
    async fn upload(&mut self, line: &Line, backlog: &mut Backlog, horizon: Segment) -> Result<()> {
        let (archiver, archived_until) = (self.archiver, self.archived_until);
        let overdue_at = backlog.overdue_at(self.config.delay());
        let watch = async {
            sleep_until(overdue_at.unwrap_or_else(|| Instant::now() + MARK_PERIOD + PATIENCE)).await;
            report(archiver, Some(TOO_SLOW), archived_until);
            std::future::pending::<std::convert::Infallible>().await
        };
        let Uploaded { batch, was_outrun } = tokio::select! {
            uploaded = self.uploader.upload(line, backlog, horizon) => uploaded?,
            never = watch => match never {},
        };
        if batch.lost > 0 {
            tracing::error!(segments = batch.lost, "WAL is gone that was never archived, so a full backup is needed");
            (self.has_gap, self.is_refresh_due) = (true, true);
        }
        backlog.note_stored(&batch);
        self.is_outrun |= was_outrun || (backlog.has_noted() && batch.lost > 0);
        Ok(())
    }

    /// Only this lets the slots move on, since the next primary begins where it says.
    async fn note_progress(&mut self, line: &Line, backlog: &mut Backlog) -> Result<()> {
        let (progress, whole) = (backlog.progress(), backlog.next().start());
        line.put_progress(progress).await?;
        backlog.note_progress(progress, Instant::now());
        if !std::mem::take(&mut self.has_gap) {
            self.archived_until = progress.time;
        }
        self.archiver.handle.archived.send_replace(Some(howdah_quorum::Lsn(whole.0)));
        for (flush, _) in self.waiting.extract_if(.., |(_, mark)| mark.is_some_and(|lsn| lsn <= whole)) {
            let _gone = flush.send(Ok(()));
        }
        if std::mem::take(&mut self.is_refresh_due) {
            self.archiver.handle.call_for_refresh();
        }
        Ok(())
    }
}

fn report(archiver: &Archiver, failure: Option<&str>, archived_until: Option<Timestamp>) {
    let refresh_failure = archiver.handle.refresh_failure.borrow().clone();
    let failure = failure.or(refresh_failure.as_deref());
    archiver.handle.report(|status| {
        status.archived_until_micros = failure.and(archived_until).map(Timestamp::as_microsecond);
        failure.unwrap_or_default().clone_into(&mut status.failure);
    });
}

async fn briefly<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(DEADLINE * 4, work).await.context("postgres did not answer")?
}

/// Commits, unless no transaction has ended since the snapshot `since`. Returns the mark and a new snapshot.
async fn mark(layout: &Layout, since: Option<&str>) -> Result<Option<(Mark, String)>> {
    let client = sql::connect(layout).await?;
    let look = "SELECT pg_current_snapshot()::text, pg_current_wal_insert_lsn()::text";
    if since.is_some() && since == client.query_one(look, &[]).await?.try_get(0)? {
        return Ok(None);
    }
    let commit = "SELECT (extract(epoch FROM now()) * 1000000)::bigint, pg_current_xact_id()::text";
    let time = Timestamp::from_microsecond(client.query_one(commit, &[]).await?.try_get(0)?)?;
    // Whatever ended before this snapshot lies before this position.
    let row = client.query_one(look, &[]).await?;
    Ok(Some((Mark::new(time, row.try_get::<_, &str>(1)?.parse()?, Instant::now()), row.try_get(0)?)))
}

async fn switch(layout: &Layout) -> Result<Lsn> {
    let row = sql::connect(layout).await?.query_one("SELECT pg_switch_wal()::text", &[]).await?;
    Ok(row.try_get::<_, &str>(0)?.parse()?)
}
