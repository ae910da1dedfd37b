//! The primary's uploads.

use std::time::Duration;

use anyhow::{Context, Result};
use howdah_archive::{Access, Line, Lsn, Repository, Segment};
use howdah_contract::repository::ArchiveConfig;
use howdah_quorum::Record;
use jiff::Timestamp;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until, timeout};

use super::backlog::{Backlog, MARK_PATIENCE, MARK_PERIOD, Mark};
use super::handle::{Flush, MOST_FLUSHES};
use super::refresh::Refresh;
use super::upload::{Uploaded, Uploader};
use super::{Archiver, hold, segment, tenancy};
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
}

fn horizon(agent: &Option<AgentStatus>) -> Segment {
    agent.as_ref().and_then(|agent| agent.secured).map_or(Segment(0), |secured| segment(secured.lsn))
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

    /// Returns without an error when the Secrets have changed.
    pub async fn ship(&mut self, flushes: &mut mpsc::Receiver<Flush>) -> Result<()> {
        self.read_secrets().await?;
        let repository = Repository::open(self.access.clone().context("the Secrets have not been read")?.0)?;
        let refresh = Refresh::prepare(self.archiver, self.config, self.record, repository).await?;
        let (archiver, line) = (self.archiver, refresh.line());
        let held = Lsn(briefly(hold::held_from(self.archiver)).await?.0);
        let backlog = Backlog::resume(refresh.lineage(), refresh.stored_progress().await?, held);
        self.archived_until = backlog.progress().time;
        tracing::info!(from = %backlog.progress().through, "archiving WAL");
        tokio::select! {
            result = self.follow(&line, backlog, flushes) => result,
            error = refresh.keep() => Err(error),
            never = tenancy::announce(archiver, &line) => match never {},
        }
    }

    async fn follow(&mut self, line: &Line, mut backlog: Backlog, flushes: &mut mpsc::Receiver<Flush>) -> Result<()> {
        let (layout, mut statuses) = (&*self.archiver.layout, self.archiver.statuses.clone());
        self.waiting.iter_mut().for_each(|(_, mark)| *mark = None);
        let (mut snapshot, mut mark_due, mut refreshed) = (None, Instant::now(), false);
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
            let now = horizon(&statuses.borrow());
            if asked || backlog.wants_switch(now) {
                let end = briefly(switch(layout)).await?;
                backlog.note_switch(end);
                self.waiting.iter_mut().for_each(|(_, mark)| *mark = mark.or(Some(end)));
            }
            if backlog.is_behind(now) {
                let lost = self.upload(line, &mut backlog, now, refreshed).await?;
                if lost || !std::mem::replace(&mut refreshed, true) {
                    self.archiver.handle.call_for_refresh();
                }
            }
            tokio::select! {
                biased;
                Some(flush) = flushes.recv(), if self.waiting.len() < MOST_FLUSHES => self.add(flush),
                behind = async { statuses.wait_for(|status| backlog.is_behind(horizon(status))).await.map(drop) } => behind?,
                () = std::future::ready(()), if backlog.wants_switch(now) => {}
                () = sleep_until(mark_due) => {}
            }
        }
    }

    /// Stores one batch, and returns whether a segment was lost. If one is after an earlier batch, no outage did that.
    async fn upload(&mut self, line: &Line, backlog: &mut Backlog, horizon: Segment, is_later: bool) -> Result<bool> {
        let (archiver, archived_until, overdue_at) = (self.archiver, self.archived_until, backlog.overdue_at());
        let watch = async {
            sleep_until(overdue_at.unwrap_or_else(|| Instant::now() + MARK_PERIOD + MARK_PATIENCE)).await;
            report(archiver, Some(TOO_SLOW), archived_until);
            std::future::pending::<std::convert::Infallible>().await
        };
        let Uploaded { batch, was_outrun } = tokio::select! {
            uploaded = self.uploader.upload(line, backlog, horizon) => uploaded?,
            never = watch => match never {},
        };
        if batch.lost > 0 {
            tracing::error!(segments = batch.lost, "WAL is gone that was never archived, so a full backup is needed");
        }
        backlog.note_stored(&batch);
        let progress = backlog.progress();
        line.put_progress(progress).await?;

        // Beyond a gap nothing can be restored, as the refresh that follows will say.
        self.archived_until = if batch.lost > 0 { self.archived_until } else { progress.time };
        self.archiver.handle.archived.send_replace(Some(howdah_quorum::Lsn(progress.through.0)));
        self.is_outrun |= was_outrun || (is_later && batch.lost > 0);
        self.is_outrun &= backlog.is_behind(self::horizon(&archiver.statuses.borrow()));
        let is_slow = self.is_outrun || backlog.overdue_at().is_some_and(|at| at <= Instant::now());
        self.report(is_slow.then_some(TOO_SLOW));
        for (flush, _) in self.waiting.extract_if(.., |(_, mark)| mark.is_some_and(|lsn| lsn <= progress.through)) {
            let _gone = flush.send(Ok(()));
        }
        Ok(batch.lost > 0)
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
    Ok(Some((Mark { time, lsn: row.try_get::<_, &str>(1)?.parse()?, made: Instant::now() }, row.try_get(0)?)))
}

async fn switch(layout: &Layout) -> Result<Lsn> {
    let row = sql::connect(layout).await?.query_one("SELECT pg_switch_wal()::text", &[]).await?;
    Ok(row.try_get::<_, &str>(0)?.parse()?)
}
