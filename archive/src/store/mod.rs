//! Named objects in a bucket or a folder, with a deadline and bounded retries for every call.

mod address;
mod cloud;
mod connect;
mod credentials;
mod failure;
mod folder;
mod listing;
mod past;
mod retry;
mod s3;
mod tls;
mod versions;

use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use jiff::Timestamp;

use self::cloud::Cloud;
use self::folder::Folder;
pub use self::folder::{is_temporary, temporary_beside};
use self::retry::{ANSWER, Attempts, retry, time_for, within};
pub use self::versions::{Left, Spent};
use crate::{Access, Error, Location, Result};

const LARGEST_DOCUMENT: u64 = 1 << 20;
const DELETIONS_AT_ONCE: usize = 200;

/// An object in a listing.
pub struct Entry {
    /// Without the folder that was listed.
    pub name: String,
    pub bytes: u64,
    pub modified: Timestamp,
}

/// Which of a folder's names a listing is for. The default is all.
#[derive(Clone, Copy, Default)]
pub struct Names<'a> {
    /// They begin with this.
    pub stem: &'a str,
    /// Those that sort before this are of no interest, though a store may give them.
    pub after: Option<&'a str>,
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
            Location::Folder(_) if access.as_of.is_some() => return Err(past::only_s3()),
            Location::Folder(root) => Backend::Folder(Folder::new(root.clone())),
        };
        Ok(Self { backend, conditions: AtomicU8::new(Conditions::Unproven as u8) })
    }

    /// A write-once bucket may refuse this unless it is conditional, or once an attempt has got through unanswered.
    pub async fn put(&self, object: &str, bytes: Bytes, patience: Duration) -> Result<()> {
        let overwrite = retry(patience, || self.put_once(object, bytes.clone(), Mode::Overwrite));
        let outcome = match &self.backend {
            Backend::Cloud(cloud) => cloud.pace.write(object, overwrite).await,
            Backend::Folder(_) => return overwrite.await.map(drop),
        };
        let Err(refusal @ (Error::Refused(_) | Error::Locked(_))) = outcome else { return outcome.map(drop) };
        let is_stored = async {
            let (mut stored, most) = (Vec::new(), bytes.len() as u64);
            Ok::<_, Error>(
                self.create(object, bytes.clone()).await?
                    || (self.get(object, &mut stored, most, patience).await? && stored == bytes),
            )
        };
        match is_stored.await {
            Ok(true) => Ok(()),
            Err(error) if error.is_transient() => Err(error),
            _ => Err(refusal),
        }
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
                let put = match self.put_once(object, bytes.clone(), Mode::Create).await {
                    // Some stores ask whether the object may be overwritten before they look at the condition.
                    Err(Error::Refused(_) | Error::Locked(_)) if self.exists_once(object).await? => Put::Exists,
                    put => put?,
                };
                match put {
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
        let found = match retry(Duration::ZERO, || self.put_once(existing, bytes.clone(), Mode::Create)).await {
            Ok(Put::Exists) => Conditions::Honoured,
            Ok(Put::Stored) | Err(Error::Refused(_) | Error::Locked(_)) => Conditions::Unproven,
            Ok(Put::Unsupported) => Conditions::Rejected,
            Err(error) => return Err(error),
        };
        self.conditions.store(found as u8, Ordering::Relaxed);
        Ok(found == Conditions::Honoured)
    }

    fn conditions_are(&self, conditions: Conditions) -> bool {
        self.conditions.load(Ordering::Relaxed) == conditions as u8
    }

    async fn put_once(&self, object: &str, bytes: Bytes, mode: Mode) -> Result<Put> {
        let limit = time_for(bytes.len() as u64);
        self.ensure_present()?;
        match &self.backend {
            Backend::Cloud(cloud) => within(limit, cloud.put(object, bytes, mode)).await,
            Backend::Folder(folder) => within(limit, folder.put(object, bytes, mode)).await,
        }
    }

    /// The bucket and the time, if it is read as it was.
    fn past(&self) -> Option<(&Cloud, Timestamp)> {
        let Backend::Cloud(cloud) = &self.backend else { return None };
        Some((cloud, cloud.as_of?))
    }

    fn ensure_present(&self) -> Result<()> {
        self.past().map_or(Ok(()), |_| Err(Error::Invalid("a bucket's past cannot be changed".to_owned())))
    }

    pub async fn exists(&self, object: &str) -> Result<bool> {
        if let Some((cloud, at)) = self.past() {
            return Ok(past::version(cloud, object, at).await?.is_some());
        }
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
                Backend::Cloud(cloud) => get(cloud, object, cloud.as_of, buffer, largest).await,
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

    /// None unless this is an S3 bucket that had the object then.
    pub async fn get_small_as_of(&self, object: &str, at: Timestamp) -> Result<Option<Vec<u8>>> {
        let cloud = match &self.backend {
            Backend::Cloud(cloud) if cloud.s3.is_some() => cloud,
            Backend::Cloud(_) | Backend::Folder(_) => return Ok(None),
        };
        let get = || async {
            let mut bytes = Vec::new();
            Ok(get(cloud, object, Some(at), &mut bytes, LARGEST_DOCUMENT).await?.then_some(bytes))
        };
        retry(Duration::ZERO, get).await
    }

    /// For folders that hold few things. The root is `""`.
    pub async fn children(&self, folder: &str) -> Result<Children> {
        let cloud = match &self.backend {
            Backend::Cloud(cloud) => cloud,
            Backend::Folder(root) => return retry(Duration::ZERO, || within(ANSWER, root.children(folder))).await,
        };
        let (mut pages, mut all) = (pages(cloud, folder, Names::default()), Children::default());
        while let Some(page) = pages.try_next().await? {
            all.folders.extend(page.folders);
            all.objects.extend(page.objects);
        }
        all.folders.sort();
        all.folders.dedup();
        Ok(all)
    }

    /// Visits the objects of a folder that holds no folders, in any order, without holding the listing.
    pub async fn fold<T: Default>(&self, folder: &str, visit: impl Fn(&mut T, Entry)) -> Result<T> {
        self.relisting(|| async {
            let (mut entries, mut sum) = (self.list(folder, Names::default()), T::default());
            while let Some(entry) = entries.try_next().await? {
                visit(&mut sum, entry);
            }
            Ok(sum)
        })
        .await
    }

    /// What `pick` makes of these names, for at most `most` of them.
    pub async fn select<T>(
        &self,
        folder: &str,
        names: Names<'_>,
        most: usize,
        pick: fn(&str) -> Option<T>,
    ) -> Result<Vec<T>> {
        let picked = move |entry: Entry| std::future::ready(Ok(pick(&entry.name)));
        self.relisting(|| self.list(folder, names).try_filter_map(picked).take(most).try_collect()).await
    }

    /// In a bucket, the object whose name sorts first.
    pub async fn first(&self, folder: &str) -> Result<Option<Entry>> {
        self.relisting(|| async { self.list(folder, Names::default()).try_next().await }).await
    }

    /// A folder's listing starts over after a failure. A bucket's has tried its page again already.
    async fn relisting<T, F: Future<Output = Result<T>>>(&self, attempt: impl Fn() -> F) -> Result<T> {
        match &self.backend {
            Backend::Cloud(_) => attempt().await,
            Backend::Folder(_) => retry(Duration::ZERO, attempt).await,
        }
    }

    fn list<'a>(&'a self, folder: &'a str, names: Names<'a>) -> BoxStream<'a, Result<Entry>> {
        match &self.backend {
            Backend::Cloud(cloud) => {
                pages(cloud, folder, names).map_ok(|page| stream::iter(page.objects).map(Ok)).try_flatten().boxed()
            }
            Backend::Folder(root) => stream::try_unfold(root.list(folder), |mut entries| async {
                Ok(within(ANSWER, entries.try_next()).await?.map(|entry| (entry, entries)))
            })
            .try_filter(move |entry| std::future::ready(entry.name.starts_with(names.stem)))
            .boxed(),
        }
    }

    /// An object that is not there counts as deleted.
    pub async fn delete(&self, objects: Vec<String>) -> Result<()> {
        self.ensure_present()?;
        let (mut attempts, mut rest) = (Attempts::new(Duration::ZERO), &objects[..]);
        while !rest.is_empty() {
            let mut done = 0;
            let outcome = match &self.backend {
                Backend::Cloud(cloud) => within(ANSWER * 3, cloud.delete(rest, &mut done)).await,
                Backend::Folder(folder) => within(ANSWER * 3, folder.delete(rest)).await,
            };
            let Err(error) = outcome else { break };
            // Under a limit of requests, each attempt gets only so far.
            if done > 0 {
                (attempts, rest) = (Attempts::new(Duration::ZERO), rest.get(done..).unwrap_or_default());
            }
            attempts.pause_after(error).await?;
        }
        Ok(())
    }

    /// Whether the objects that have been read or written so far show that the bucket keeps versions.
    pub fn is_versioned(&self) -> bool {
        matches!(&self.backend, Backend::Cloud(cloud) if cloud.is_versioned.load(Ordering::Relaxed))
    }

    /// Removes for good some of what has been deleted or overwritten at any depth of a folder.
    pub async fn remove_versions(&self, folder: &str, spent: Spent<'_>) -> Result<Left> {
        match &self.backend {
            Backend::Cloud(cloud) if self.is_versioned() => versions::remove(cloud, folder, spent).await,
            _ => Ok(Left::default()),
        }
    }

    /// Deletes some of the objects of a folder that holds no folders, and counts them.
    pub async fn delete_where(&self, folder: &str, doomed: impl Fn(&Entry) -> bool) -> Result<u64> {
        self.relisting(|| async {
            let (mut entries, mut batch, mut count) = (self.list(folder, Names::default()), Vec::new(), 0);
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

async fn get(
    cloud: &Cloud,
    object: &str,
    as_of: Option<Timestamp>,
    buffer: &mut Vec<u8>,
    largest: u64,
) -> Result<bool> {
    let mut version = None;
    if let Some(at) = as_of {
        version = past::version(cloud, object, at).await?;
        if version.is_none() {
            return Ok(false);
        }
    }
    within(time_for(largest), cloud.get(object, version, buffer, largest)).await
}

/// Each page has its own deadline and attempts, since many may hold nothing but delete markers.
fn pages<'a>(cloud: &'a Cloud, folder: &'a str, names: Names<'a>) -> BoxStream<'a, Result<Children>> {
    if let Some(at) = cloud.as_of {
        return past::pages(cloud, folder, names.stem, at);
    }
    let pages = stream::try_unfold(Some(None), move |next: Option<Option<String>>| async move {
        let Some(token) = next else { return Ok(None) };
        let (page, next) = retry(Duration::ZERO, || within(ANSWER, cloud.page(folder, names, token.clone()))).await?;
        if next.is_some() && next == token {
            return Err(Error::Unavailable("the store's listing does not move on. Check the store".to_owned()));
        }
        Ok(Some((page, next.map(Some))))
    });
    pages.boxed()
}

fn too_large(object: &str) -> Error {
    Error::damaged(object, "it is larger than any that Howdah writes")
}
