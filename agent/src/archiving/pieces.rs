//! Stores the unfinished segment as it grows, beside the uploads of whole ones, and removes the pieces that are spent.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use howdah_archive::{Line, Lineage, Lsn, Piece, Segment};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};

use super::backlog::PATIENCE;
use super::cutter::Cutter;
use super::{Archiver, secured};

/// Within this time the agent notices that someone has deleted a piece, or that it may delete them again.
const CHECK_PERIOD: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, Default)]
pub struct Shipped {
    /// The repository has this position's segment up to here.
    pub end: Lsn,
    /// The next piece is taking too long.
    pub is_overdue: bool,
}

pub struct Pieces<'a> {
    archiver: &'a Archiver,
    line: &'a Line,
    lineage: Lineage,
    /// The first segment that is not stored whole.
    next: watch::Sender<Segment>,
    pub shipped: watch::Sender<Shipped>,
    /// Those that may have to be deleted. Listing them each time would cross every delete marker of a versioned bucket.
    stored: watch::Sender<BTreeSet<Piece>>,
    spent: Notify,
}

impl<'a> Pieces<'a> {
    pub fn new(archiver: &'a Archiver, line: &'a Line, lineage: Lineage, next: Segment) -> Self {
        let (next, shipped, spent) = (watch::Sender::new(next), Default::default(), Notify::new());
        Self { archiver, line, lineage, next, shipped, stored: Default::default(), spent }
    }

    pub fn note_whole(&self, next: Segment) {
        self.next.send_replace(next);
        self.spent.notify_one();
    }

    /// Returns without an error when the repository has lost a piece.
    pub async fn keep(&self, delay: Duration) -> Result<()> {
        tokio::select! {
            ended = self.ship(delay) => ended.map(|never| match never {}),
            never = self.sweep() => match never {},
            () = self.lost() => Ok(()),
        }
    }

    async fn ship(&self, delay: Duration) -> Result<Infallible> {
        let (mut statuses, mut cutter) = (self.archiver.statuses.clone(), Cutter::new(delay));
        // A piece that ends before the fork would take the place of the last primary's, which reach further.
        let fork = self.lineage.timelines().last().map(|(_, begins)| begins);
        loop {
            statuses.changed().await?;
            let Some(secured) = secured(&statuses.borrow_and_update()).filter(|at| Some(*at) >= fork) else { continue };
            let is_behind = secured.segment() > self.next.borrow().next();
            if let Some(cut) = cutter.look(secured, is_behind, Instant::now()) {
                self.put(Piece { name: self.lineage.name_of(secured.segment()), start: cut.start, end: cut.end })
                    .await?;
            }
        }
    }

    async fn put(&self, piece: Piece) -> Result<()> {
        let path = self.archiver.layout.wal().join(piece.name.to_string());
        let mut put = std::pin::pin!(self.line.put_piece(piece, &path));
        if let Ok(outcome) = timeout(PATIENCE, &mut put).await {
            outcome?;
        } else {
            self.shipped.send_modify(|shipped| shipped.is_overdue = true);
            put.await?;
        }
        self.stored.send_modify(|stored| _ = stored.insert(piece));
        let before = self.shipped.send_replace(Shipped { end: piece.end_lsn(), is_overdue: false });
        if before.end != piece.name.segment.at(piece.start) || piece.name.segment < *self.next.borrow() {
            self.spent.notify_one();
        }
        Ok(())
    }

    /// Each piece gets one attempt, and what stays goes with the retention. A failure holds up no WAL.
    async fn sweep(&self) -> Infallible {
        // What an earlier primary or agent has left.
        let next = self.next.borrow().0;
        for segment in (next.saturating_sub(1)..=next + 1).map(Segment) {
            let found = self.line.list_pieces(&self.lineage, segment).await.unwrap_or_default();
            self.stored.send_modify(|stored| stored.extend(found));
        }
        let mut refused_at = None::<Instant>;
        loop {
            let (stored, next) = (self.stored.borrow().clone(), *self.next.borrow());
            let spent = self.line.spent_pieces(&self.lineage, &stored).await.unwrap_or_default();
            let done = stored.iter().filter(|piece| piece.name.segment < next).chain(&spent);
            self.stored.send_modify(|stored| done.for_each(|piece| _ = stored.remove(piece)));
            if refused_at.is_none_or(|at| at.elapsed() >= CHECK_PERIOD)
                && let Err(error) = self.line.delete_pieces(&spent).await
            {
                tracing::info!("leaving spent pieces of WAL to the retention: {error}");
                refused_at = (!error.is_transient()).then(Instant::now);
            }
            self.spent.notified().await;
        }
    }

    async fn lost(&self) {
        loop {
            sleep(CHECK_PERIOD).await;
            let end = self.shipped.borrow().end;
            // A listing that crosses a sweep can show a hole that is none, which costs one piece.
            if self.line.reaches(self.lineage.name_of(end.segment()), end.offset()).await == Ok(false) {
                return tracing::warn!("the repository has lost a piece of WAL, which is stored again");
            }
        }
    }
}
