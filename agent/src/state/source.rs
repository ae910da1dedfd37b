//! How the leader of a replica follows its source.

use howdah_quorum::{Feed, Record};
use tokio::sync::watch::Sender;

use crate::postgres::conf;

#[derive(Default)]
pub struct SourceState {
    pub feed: Sender<Feed>,
    /// Empty if there is none.
    pub trouble: Sender<String>,
    /// Changes with the source's address.
    pub relocated: Sender<()>,
    /// The newest that this member has seen.
    pub record: Sender<Option<Record>>,
}

impl SourceState {
    /// For `postgresql.conf`, where this cluster's own replicas read it.
    pub fn continuity_line(&self) -> Option<String> {
        let line = |record: &Record| {
            conf::line(PARAMETER, format!("{}/{}", record.archived_as(), record.forced.unwrap_or_default()))
        };
        self.record.borrow().as_ref().map(line)
    }
}

pub const PARAMETER: &str = "howdah.continuity";
