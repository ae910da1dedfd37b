//! What one incarnation keeps in the repository, but for its segments, its progress and the parts of its backups.

use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::{Mutex, OnceCell, Semaphore};

use crate::keys::Keys;
use crate::layout::Layout;
use crate::store::Store;
use crate::uploads::UploadBuffers;
use crate::{Damage, Error, Incarnation, IncarnationId, Result, Timeline, document};

pub(crate) const READS_AT_ONCE: usize = 8;

/// One incarnation's part of a repository. It is cheap to clone.
#[derive(Clone)]
pub struct Line {
    id: IncarnationId,
    pub(crate) shared: Arc<Shared>,
    pub(crate) patience: Duration,
    described: Arc<OnceCell<Incarnation>>,
    pub(crate) progress_written: Arc<Mutex<Written>>,
    pub(crate) writer_written: Arc<Mutex<Written>>,
}

impl Line {
    pub(crate) fn new(shared: Arc<Shared>, patience: Duration, id: IncarnationId) -> Self {
        Self {
            id,
            shared,
            patience,
            described: Arc::default(),
            progress_written: Arc::default(),
            writer_written: Arc::default(),
        }
    }

    pub fn id(&self) -> &IncarnationId {
        &self.id
    }

    pub(crate) fn layout(&self) -> Layout<'_> {
        Layout(&self.id)
    }

    pub(crate) fn store(&self) -> &Store {
        &self.shared.store
    }

    pub(crate) async fn read<T: DeserializeOwned>(&self, object: &str) -> Result<Option<T>> {
        self.store().get_small(object).await?.map(|bytes| document::decode(object, &bytes)).transpose()
    }

    pub(crate) async fn write(&self, object: &str, body: &impl Serialize, patience: Duration) -> Result<()> {
        self.store().put(object, document::encode(object, body)?.into(), patience).await
    }

    /// Stores the description, which must come before any WAL or backup. If there is one already, it stays and is
    /// returned.
    pub async fn describe(&self, incarnation: Incarnation) -> Result<Incarnation> {
        let object = self.layout().incarnation();
        if incarnation.id != self.id {
            return Err(Error::Invalid(format!("{object} cannot describe incarnation {}", incarnation.id)));
        }
        self.store().create(&object, document::encode(&object, &incarnation)?.into()).await?;
        let stored = match self.description().await {
            Ok(stored) => stored.ok_or_else(|| not_there_yet(&object))?,
            Err(Error::Damaged { .. }) => {
                self.write(&object, &incarnation, Duration::ZERO).await.map(|()| incarnation.clone())?
            }
            Err(error) => return Err(error),
        };
        if stored.system_id == incarnation.system_id { Ok(stored) } else { Err(Error::Conflict { object }) }
    }

    pub(crate) async fn description(&self) -> Result<Option<Incarnation>> {
        self.read(&self.layout().incarnation()).await
    }

    pub async fn incarnation(&self) -> Result<Incarnation> {
        let read = || async { self.description().await?.ok_or_else(|| Error::missing(&self.layout().incarnation())) };
        self.described.get_or_try_init(read).await.cloned()
    }

    /// An empty `history` is a placeholder for an id that was skipped. It gives way to a real one, earlier or later.
    pub async fn put_history(&self, timeline: Timeline, history: &[u8]) -> Result<()> {
        let object = self.layout().history(timeline);
        let bytes = bytes::Bytes::from(document::encode_history(&object, history));
        if self.store().create(&object, bytes.clone()).await? || history.is_empty() {
            return Ok(());
        }
        match self.get_history(timeline).await {
            Ok(Some(stored)) if stored == history => Ok(()),
            Ok(Some(stored)) if !stored.is_empty() => Err(Error::Conflict { object }),
            Ok(None) => Err(not_there_yet(&object)),
            Ok(Some(_)) | Err(Error::Damaged { .. }) => self.store().put(&object, bytes, Duration::ZERO).await,
            Err(error) => Err(error),
        }
    }

    pub async fn get_history(&self, timeline: Timeline) -> Result<Option<Vec<u8>>> {
        let object = self.layout().history(timeline);
        self.store().get_small(&object).await?.map(|bytes| document::decode_history(&object, &bytes)).transpose()
    }
}

/// S3 refuses a conditional put while another is under way, and that one may yet fail.
pub(crate) fn not_there_yet(object: &str) -> Error {
    Error::Unavailable(format!("{object} is being written or deleted by someone else"))
}

pub(crate) struct Shared {
    pub store: Store,
    pub keys: Keys,
    pub transfers: Semaphore,
    pub upload_buffers: UploadBuffers,
}

impl Line {
    /// From now on the window, restores, incremental backups and retention count on it no more.
    pub async fn note_damage(&self, damage: &Damage, why: &str) -> Result<()> {
        #[derive(serde::Serialize)]
        struct Note<'a> {
            why: &'a str,
        }
        let object = self.layout().damage(damage);
        self.store().create(&object, document::encode(&object, &Note { why })?.into()).await.map(drop)
    }
}

/// MinIO rewrites the list of an object's versions with each new one.
const MOST_VERSIONS: u32 = 100;

/// Where such an object was written last.
#[derive(Default)]
pub(crate) struct Written {
    /// Its usual name, and the one that was used.
    last: Option<(String, String)>,
    times: u32,
    pub is_write_once: bool,
}

impl Written {
    pub fn choose<'a>(&'a self, usual: &'a str, own: &'a str, is_versioned: bool) -> &'a str {
        match self.last.as_ref().filter(|(last, _)| last == usual) {
            Some(_) if self.is_write_once || (is_versioned && self.times >= MOST_VERSIONS) => own,
            Some((_, last)) => last,
            None => usual,
        }
    }

    pub fn note(&mut self, usual: String, object: String) {
        let last = Some((usual, object));
        self.times = if self.last == last { self.times.saturating_add(1) } else { 1 };
        self.last = last;
    }
}
