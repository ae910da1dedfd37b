//! Where the rest of the agent meets the archiver.

use std::sync::Arc;

use howdah_proto::Archive;
use howdah_quorum::Lsn;
use tokio::sync::{Notify, mpsc, oneshot, watch};

/// The most callers that may wait for a flush.
pub const MOST_FLUSHES: usize = 16;

/// Answered once the repository holds every commit so far, or with why it does not.
pub type Flush = oneshot::Sender<Result<(), String>>;

#[derive(Clone)]
pub struct Desk {
    /// No WAL before this need be kept for the repository. A standby has it from its primary.
    pub archived: watch::Sender<Option<Lsn>>,
    pub status: watch::Sender<Option<Archive>>,
    flushes: mpsc::Sender<Flush>,
    pub(super) surveys: Arc<Notify>,
}

impl Desk {
    pub fn new() -> (Self, mpsc::Receiver<Flush>) {
        let (flushes, asked) = mpsc::channel(MOST_FLUSHES);
        let (archived, status) = (watch::Sender::default(), watch::Sender::default());
        (Self { archived, status, flushes, surveys: Arc::default() }, asked)
    }

    pub async fn flush(&self) -> Result<(), String> {
        let (flush, answer) = oneshot::channel();
        self.flushes.try_send(flush).map_err(|_| "too many are waiting for WAL to be archived".to_owned())?;
        answer.await.unwrap_or_else(|_| Err("the primary or its repository has changed".to_owned()))
    }

    pub fn call_for_survey(&self) {
        self.surveys.notify_one();
    }

    pub(super) fn report(&self, change: impl FnOnce(&mut Archive)) {
        self.status.send_modify(|status| change(status.get_or_insert_default()));
    }
}
