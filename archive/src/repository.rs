//! The repository as a whole.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::Semaphore;

use crate::keys::Keys;
use crate::line::Shared;
use crate::store::Store;
use crate::uploads::{self, UploadBuffers};
use crate::{Access, BackupId, Error, Incarnation, IncarnationId, Keep, Line, Result, Want, Window};

/// A backup that has run for hours is not given up over a short outage.
const PATIENCE: Duration = Duration::from_secs(120);

/// It is cheap to clone.
#[derive(Clone)]
pub struct Repository {
    pub(crate) shared: Arc<Shared>,
    pub(crate) patience: Duration,
}

/// The backups of an incarnation, and of those whose place it took.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Summary {
    /// Of the current incarnation alone: nothing can be restored between one incarnation and the next.
    pub window: Option<Window>,
    /// If there is no such window: the newest that a gap in the WAL has ended.
    pub severed: Option<Window>,
    pub want: Option<Want>,
    /// When the newest usable backup finished.
    pub newest: Option<Timestamp>,
    /// How many are usable.
    pub count: usize,
    pub stored_bytes: u64,
    /// All that exist, usable or not.
    pub backups: Vec<BackupId>,
    pub holdings: crate::Holdings,
}

impl Repository {
    /// Checks the settings and the Secrets' entries. It makes no request.
    pub fn open(access: Access) -> Result<Self> {
        crate::buffer::return_large_blocks();
        let keys = access.keys.as_ref().map(Keys::parse).transpose()?.unwrap_or_default();
        let shared = Shared {
            store: Store::open(&access)?,
            keys,
            transfers: Semaphore::new(uploads::TRANSFERS),
            upload_buffers: UploadBuffers::default(),
        };
        Ok(Self { shared: Arc::new(shared), patience: PATIENCE })
    }

    /// How long one part of a backup is tried, in either direction. Everything gets three attempts at least.
    pub fn with_patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    pub fn line(&self, id: &IncarnationId) -> Line {
        Line::new(Arc::clone(&self.shared), self.patience, id.clone())
    }

    pub(crate) async fn lines(&self) -> Result<Vec<Line>> {
        let folders = self.shared.store.children("").await?.folders;
        Ok(folders.iter().filter_map(|name| name.parse().ok()).map(|id| self.line(&id)).collect())
    }

    /// Oldest first. Folders that are not Howdah's are passed over.
    pub async fn incarnations(&self) -> Result<Vec<Incarnation>> {
        let mut incarnations = Vec::new();
        for line in self.lines().await? {
            match line.description().await? {
                Some(incarnation) => incarnations.push(incarnation),
                None if line.backup_ids().await?.committed.is_empty() => {}
                None => return Err(Error::missing(&line.layout().incarnation())),
            }
        }
        incarnations.sort_by_key(|incarnation| incarnation.created);
        Ok(incarnations)
    }

    /// Whether any incarnation has a backup, usable or not.
    pub async fn holds_backups(&self) -> Result<bool> {
        for line in self.lines().await? {
            if !line.backup_ids().await?.committed.is_empty() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub(crate) async fn holder_of(&self, backup: &BackupId) -> Result<Option<IncarnationId>> {
        for line in self.lines().await? {
            if self.shared.store.exists(&line.layout().manifest(backup)).await? {
                return Ok(Some(line.id().clone()));
            }
        }
        Ok(None)
    }

    pub async fn window(&self, current: &IncarnationId, keep: &Keep) -> Result<Summary> {
        let mut catalogs = self.catalogs(self.descent(current).await?.lives).await?;
        let mut severed = None;
        if let Some(catalog) = catalogs.first_mut() {
            let line = self.line(current);
            line.audit_all(catalog).await?;
            severed = line.severed_window(catalog).await?;
        }
        let usable = || catalogs.iter().flat_map(|catalog| catalog.usable());
        Ok(Summary {
            window: catalogs.first().and_then(|catalog| catalog.window()),
            severed,
            want: catalogs.first().and_then(|catalog| catalog.want()),
            newest: usable().map(|manifest| manifest.finished).max(),
            count: usable().count(),
            stored_bytes: catalogs.iter().map(|catalog| catalog.stored_bytes()).sum(),
            backups: catalogs.iter().flat_map(|catalog| catalog.ids()).cloned().collect(),
            holdings: crate::Holdings::of(&catalogs, keep),
        })
    }
}
