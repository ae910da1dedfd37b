//! Stores the unfinished segment as it grows, beside the uploads of whole ones, and removes the pieces that are spent.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use howdah_archive::{Error, Line, Lineage, Lsn, Piece, Segment};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};

use super::backlog::PATIENCE;
use super::cutter::Cutter;
use super::{Archiver, secured};

/// The least time between two sweeps.
const SWEEP_PAUSE: Duration = Duration::from_secs(10);
/// Within this time the agent notices that someone has deleted a piece.
const SWEEP_PERIOD: Duration = Duration::from_secs(3600);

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
    spent: Notify,
}

impl<'a> Pieces<'a> {
    pub fn new(archiver: &'a Archiver, line: &'a Line, lineage: Lineage, next: Segment) -> Self {
        let (next, shipped, spent) = (watch::Sender::new(next), Default::default(), Notify::new());
        Self { archiver, line, lineage, next, shipped, spent }
    }

    pub fn note_whole(&self, next: Segment) {
        self.next.send_replace(next);
        self.spent.notify_one();
    }

    /// Returns without an error when the repository has lost a piece.
    pub async fn keep(&self, delay: Duration) -> Result<()> {
        tokio::select! {
            ended = self.ship(delay) => ended.map(|never| match never {}),
            () = self.sweep() => Ok(()),
        }
    }

    async fn ship(&self, delay: Duration) -> Result<Infallible> {
        let (mut statuses, mut cutter) = (self.archiver.statuses.clone(), Cutter::new(delay));
        loop {
            statuses.changed().await?;
            let Some(secured) = secured(&statuses.borrow_and_update()) else { continue };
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
        let before = self.shipped.send_replace(Shipped { end: piece.end_lsn(), is_overdue: false });
        if before.end != piece.name.segment.at(piece.start) || piece.name.segment < *self.next.borrow() {
            self.spent.notify_one();
        }
        Ok(())
    }

    /// A sweep that fails holds up no WAL.
    async fn sweep(&self) {
        loop {
            let _due = timeout(SWEEP_PERIOD, self.spent.notified()).await;
            let end = self.shipped.borrow().end;
            match self.line.sweep_pieces(&self.lineage, end).await {
                Ok(true) => {}
                Ok(false) => return tracing::warn!("the repository has lost a piece of WAL, which is stored again"),
                Err(error @ (Error::Refused(_) | Error::Locked(_))) => {
                    tracing::info!("leaving spent pieces of WAL for now: {error}");
                    sleep(SWEEP_PERIOD).await;
                }
                Err(error) => tracing::warn!("cannot remove spent pieces of WAL: {error}"),
            }
            sleep(SWEEP_PAUSE).await;
        }
    }
}
