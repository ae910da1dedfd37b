//! Named objects in a bucket or a folder, with a deadline and bounded retries for every call.

mod address;
mod cloud;
mod connect;
mod credentials;
mod failure;
mod folder;

use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use jiff::Timestamp;
use tokio::time::{Instant, sleep, timeout};

use self::cloud::Cloud;
use self::folder::Folder;
pub use self::folder::{is_temporary, temporary_beside};
use crate::{Access, Error, Location, Result};

/// How long a store may take over a small request, or stay silent in a large one.
const ANSWER: Duration = Duration::from_secs(20);
/// A transfer that is slower than this has failed.
const SLOWEST_BYTES_PER_SECOND: u64 = 64 << 10;
const LEAST_ATTEMPTS: u32 = 3;
const LARGEST_DOCUMENT: u64 = 1 << 20;
const DELETIONS_AT_ONCE: usize = 200;

/// An object in a listing.
pub struct Entry {
    /// Without the folder that was listed.
    pub name: String,
    pub bytes: u64,
    pub modified: Timestamp,
}

#[derive(Default)]
pub struct Children {
    pub folders: Vec<String>,
    pub objects: Vec<Entry>,
}

/// What the store does when it is told to put an object only if there is none.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Conditions {
    /// It may ignore the condition.
    Unproven,
    Honoured,
    Rejected,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    Overwrite,
    Create,
}

enum Put {
    Stored,
    Exists,
    Unsupported,
}

enum Backend {
    Cloud(Cloud),
    Folder(Folder),
}

pub struct Store {
    backend: Backend,
    conditions: AtomicU8,
}

impl Store {
    pub fn open(access: &Access) -> Result<Self> {
        let backend = match &access.location {
            Location::Url(url) => Backend::Cloud(connect::connect(url, access)?),
            Location::Folder(root) => Backend::Folder(Folder::new(root.clone())),
        };
        Ok(Self { backend, conditions: AtomicU8::new(Conditions::Unproven as u8) })
    }

    pub async fn put(&self, object: &str, bytes: Bytes, patience: Duration) -> Result<()> {
        retry(patience, || self.put_once(object, bytes.clone(), Mode::Overwrite)).await.map(|_| ())
    }

    /// Stores an object unless there is one, which a lost answer can make of this very call.
    ///
    /// Where conditions are not honoured, two writers that look at the same moment can both succeed.
    pub async fn create(&self, object: &str, bytes: Bytes) -> Result<bool> {
        retry(Duration::ZERO, || async {
            if !self.conditions_are(Conditions::Honoured) && self.exists_once(object).await? {
                return Ok(false);
            }
            if !self.conditions_are(Conditions::Rejected) {
                match self.put_once(object, bytes.clone(), Mode::Create).await? {
                    Put::Stored => return Ok(true),
                    Put::Exists => return Ok(false),
                    Put::Unsupported => self.conditions.store(Conditions::Rejected as u8, Ordering::Relaxed),
                }
            }
            self.put_once(object, bytes.clone(), Mode::Overwrite).await.map(|_| true)
        })
        .await
    }

    /// Finds out whether conditions are honoured, by trying to create an object that exists.
    pub async fn probe_conditions(&self, existing: &str, bytes: Bytes) -> Result<bool> {
        let found = match retry(Duration::ZERO, || self.put_once(existing, bytes.clone(), Mode::Create)).await? {
            Put::Exists => Conditions::Honoured,
            Put::Stored => Conditions::Unproven,
            Put::Unsupported => Conditions::Rejected,
        };
        self.conditions.store(found as u8, Ordering::Relaxed);
        Ok(found == Conditions::Honoured)
    }

    fn conditions_are(&self, conditions: Conditions) -> bool {
        self.conditions.load(Ordering::Relaxed) == conditions as u8
    }

    async fn put_once(&self, object: &str, bytes: Bytes, mode: Mode) -> Result<Put> {
        let limit = time_for(bytes.len() as u64);
        match &self.backend {
            Backend::Cloud(cloud) => within(limit, cloud.put(object, bytes, mode)).await,
            Backend::Folder(folder) => within(limit, folder.put(object, bytes, mode)).await,
        }
    }

    pub async fn exists(&self, object: &str) -> Result<bool> {
        retry(Duration::ZERO, || self.exists_once(object)).await
    }

    async fn exists_once(&self, object: &str) -> Result<bool> {
        match &self.backend {
            Backend::Cloud(cloud) => within(ANSWER, cloud.exists(object)).await,
            Backend::Folder(folder) => within(ANSWER, folder.exists(object)).await,
        }
    }

    /// Fills `buffer` with an object, if there is one. One of more than `largest` bytes is damaged.
    pub async fn get(&self, object: &str, buffer: &mut Vec<u8>, largest: u64, patience: Duration) -> Result<bool> {
        let mut attempts = Attempts::new(patience);
        loop {
            buffer.clear();
            let outcome = match &self.backend {
                Backend::Cloud(cloud) => within(time_for(largest), cloud.get(object, buffer, largest)).await,
                Backend::Folder(folder) => within(time_for(largest), folder.get(object, buffer, largest)).await,
            };
            match outcome {
                Ok(found) => return Ok(found),
                Err(error) => attempts.pause_after(error).await?,
            }
        }
    }

    pub async fn get_small(&self, object: &str) -> Result<Option<Vec<u8>>> {
        let mut bytes = Vec::new();
        Ok(self.get(object, &mut bytes, LARGEST_DOCUMENT, Duration::ZERO).await?.then_some(bytes))
    }

    /// For folders that hold few things. The root is `""`.
    pub async fn children(&self, folder: &str) -> Result<Children> {
        retry(Duration::ZERO, || async {
            match &self.backend {
                Backend::Cloud(cloud) => within(ANSWER, cloud.children(folder)).await,
                Backend::Folder(root) => within(ANSWER, root.children(folder)).await,
            }
        })
        .await
    }

    /// Visits the objects of a folder that holds no folders, in any order, without holding the listing.
    pub async fn fold<T: Default>(&self, folder: &str, visit: impl Fn(&mut T, Entry)) -> Result<T> {
        retry(Duration::ZERO, || async {
            let (mut entries, mut sum) = (self.list(folder), T::default());
            while let Some(entry) = entries.try_next().await? {
                visit(&mut sum, entry);
            }
            Ok(sum)
        })
        .await
    }

    fn list(&self, folder: &str) -> BoxStream<'static, Result<Entry>> {
        let entries = match &self.backend {
            Backend::Cloud(cloud) => cloud.list(folder),
            Backend::Folder(root) => root.list(folder),
        };
        let timely = stream::try_unfold(entries, |mut entries| async {
            Ok(within(ANSWER, entries.try_next()).await?.map(|entry| (entry, entries)))
        });
        timely.boxed()
    }

    /// An object that is not there counts as deleted.
    pub async fn delete(&self, objects: Vec<String>) -> Result<()> {
        retry(Duration::ZERO, || async {
            match &self.backend {
                Backend::Cloud(cloud) => within(ANSWER * 3, cloud.delete(&objects)).await,
                Backend::Folder(folder) => within(ANSWER * 3, folder.delete(&objects)).await,
            }
        })
        .await
    }

    /// Deletes some of the objects of a folder that holds no folders, and counts them.
    pub async fn delete_where(&self, folder: &str, doomed: impl Fn(&Entry) -> bool) -> Result<u64> {
        retry(Duration::ZERO, || async {
            let (mut entries, mut batch, mut count) = (self.list(folder), Vec::new(), 0);
            while let Some(entry) = entries.try_next().await? {
                if doomed(&entry) {
                    batch.push(format!("{folder}/{}", entry.name));
                    count += 1;
                }
                if batch.len() == DELETIONS_AT_ONCE {
                    self.delete(std::mem::take(&mut batch)).await?;
                }
            }
            self.delete(batch).await.map(|()| count)
        })
        .await
    }

    /// Deletes the objects of a folder that holds no folders, and then the folder.
    pub async fn clear(&self, folder: &str) -> Result<()> {
        self.delete_where(folder, |_| true).await?;
        self.remove_if_empty(folder).await
    }

    pub async fn remove_if_empty(&self, folder: &str) -> Result<()> {
        match &self.backend {
            Backend::Cloud(_) => Ok(()),
            Backend::Folder(root) => within(ANSWER, root.remove_if_empty(folder)).await,
        }
    }
}

fn time_for(bytes: u64) -> Duration {
    ANSWER + Duration::from_secs(bytes / SLOWEST_BYTES_PER_SECOND)
}

async fn within<T>(limit: Duration, call: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(limit, call).await.unwrap_or_else(|_| Err(too_slow()))
}

fn too_slow() -> Error {
    Error::Unavailable("the repository did not answer in time. Check the store, and the network to it".to_owned())
}

fn too_large(object: &str) -> Error {
    Error::damaged(object, "it is larger than any that Howdah writes")
}

async fn retry<T, F: Future<Output = Result<T>>>(patience: Duration, attempt: impl Fn() -> F) -> Result<T> {
    let mut attempts = Attempts::new(patience);
    loop {
        match attempt().await {
            Ok(value) => return Ok(value),
            Err(error) => attempts.pause_after(error).await?,
        }
    }
}

/// A few attempts, and more for as long as the patience lasts.
struct Attempts {
    failed: u32,
    patience: Duration,
    began: Instant,
}

impl Attempts {
    fn new(patience: Duration) -> Self {
        Self { failed: 0, patience, began: Instant::now() }
    }

    async fn pause_after(&mut self, error: Error) -> Result<()> {
        self.failed += 1;
        if !error.is_transient() || (self.failed >= LEAST_ATTEMPTS && self.began.elapsed() >= self.patience) {
            return Err(error);
        }
        let millis = 50 << self.failed.min(6);
        sleep(Duration::from_millis(millis + crate::id::random() % millis)).await;
        Ok(())
    }
}
