//! Where the rest of the agent meets the archiver.

use std::sync::Arc;
use std::time::Duration;

use howdah_contract::report::Archive;
use howdah_quorum::Lsn;
use tokio::sync::{Notify, mpsc, oneshot, watch};
use tokio::time::Instant;

/// The most callers that may wait for a flush.
pub const MOST_FLUSHES: usize = 16;

/// Answered once the repository holds every commit so far, or with why it does not.
pub type Flush = oneshot::Sender<Result<(), String>>;

#[derive(Clone)]
pub struct ArchiverHandle {
    /// The pod is stopping, and this is its last flush.
    pub is_stopping: watch::Sender<bool>,
    /// No WAL before this need be kept for the repository. A standby has it from its primary.
    pub archived: watch::Sender<Option<Lsn>>,
    /// The repository has the WAL before this, whole or in pieces, as far as this agent has seen.
    pub(super) stored: watch::Sender<howdah_archive::Lsn>,
    pub(super) waiting_since: watch::Sender<Option<Instant>>,
    pub status: watch::Sender<Option<Archive>>,
    /// The id of the final flush that is done.
    pub(super) finally_flushed: watch::Sender<Option<String>>,
    flushes: mpsc::Sender<Flush>,
    pub(super) refreshes: Arc<Notify>,
    /// It stands in the status until a refresh succeeds, however well WAL is uploaded meanwhile.
    pub(super) refresh_failure: watch::Sender<Option<String>>,
}

impl ArchiverHandle {
    pub fn new() -> (Self, mpsc::Receiver<Flush>) {
        let (flushes, asked) = mpsc::channel(MOST_FLUSHES);
        let (is_stopping, archived, status, refreshes, refresh_failure) = Default::default();
        (
            Self {
                is_stopping,
                finally_flushed: Default::default(),
                archived,
                stored: Default::default(),
                waiting_since: Default::default(),
                status,
                flushes,
                refreshes,
                refresh_failure,
            },
            asked,
        )
    }

    pub async fn flush(&self) -> Result<(), String> {
        let (flush, answer) = oneshot::channel();
        self.flushes.try_send(flush).map_err(|_| "too many are waiting for WAL to be archived".to_owned())?;
        answer.await.unwrap_or_else(|_| Err("the primary or its repository has changed".to_owned()))
    }

    /// Some WAL has waited for the repository at least this long.
    pub fn delay(&self) -> Duration {
        self.waiting_since.borrow().map(|since| since.elapsed()).unwrap_or_default()
    }

    pub fn call_for_refresh(&self) {
        self.refreshes.notify_one();
    }

    /// Returns whether the refresh before this one failed.
    pub(super) fn note_refresh(&self, failure: Option<String>) -> bool {
        let before = self.refresh_failure.send_replace(failure.clone());
        self.report(|status| match failure {
            Some(failure) => status.failure = failure,
            None if before.as_ref() == Some(&status.failure) => {
                (status.failure, status.archived_until_micros) = Default::default();
            }
            None => {}
        });
        before.is_some()
    }

    pub(super) fn report(&self, change: impl FnOnce(&mut Archive)) {
        self.status.send_modify(|status| change(status.get_or_insert_default()));
    }
}
