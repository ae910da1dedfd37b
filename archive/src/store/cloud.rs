//! One attempt at each call to a bucket.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use object_store::list::{PaginatedListOptions, PaginatedListStore};
use object_store::path::Path;
use object_store::{GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode, PutResult};

use super::address::Provider;
use super::failure::Failure;
use super::retry::{ANSWER, Pace, retry, within};
use super::s3::S3;
use super::{Children, Entry, Mode, Names, Put, too_large};
use crate::{Error, Result};

pub trait Bucket: ObjectStore + PaginatedListStore {}

impl<T: ObjectStore + PaginatedListStore> Bucket for T {}

pub struct Cloud {
    pub provider: Provider,
    pub store: Arc<dyn Bucket>,
    pub s3: Option<Box<S3>>,
    pub prefix: Path,
    /// For messages.
    pub url: Arc<str>,
    pub has_secret: bool,
    /// It is read [as it was](super::past) then.
    pub as_of: Option<Timestamp>,
    pub pace: Pace,
    /// An object has come with the id of a version, or a deleted one could still be read.
    pub is_versioned: AtomicBool,
    pub has_tried_generation: AtomicBool,
}

impl Cloud {
    pub fn path(&self, name: &str) -> Path {
        self.prefix.parts().chain(Path::from(name).parts()).collect()
    }

    pub fn explain(&self, verb: &str, error: &object_store::Error) -> Error {
        Failure::of(error).explain(verb, &self.url, self.has_secret)
    }

    /// Tells an object that is not there from a bucket that is not there.
    fn present<T>(&self, verb: &str, outcome: object_store::Result<T>) -> Result<Option<T>> {
        match outcome {
            Ok(value) => Ok(Some(value)),
            Err(error @ object_store::Error::NotFound { .. }) if !Failure::of(&error).lacks_bucket() => Ok(None),
            Err(error) => Err(self.explain(verb, &error)),
        }
    }

    /// Where a policy allows listing only under a prefix, Ceph denies access to an object that is not there.
    async fn found<T>(&self, path: &Path, outcome: object_store::Result<T>) -> Result<Option<T>> {
        if outcome.as_ref().is_err_and(|error| Failure::of(error).is_denial()) {
            let listed = self.store.list_paginated(Some(path.as_ref()), PaginatedListOptions::default()).await;
            if listed.is_ok_and(|page| {
                page.page_token.is_none() && page.result.objects.iter().all(|object| object.location != *path)
            }) {
                return Ok(None);
            }
        }
        self.present("read", outcome)
    }

    fn note_version(&self, version: Option<&str>) {
        // Google numbers every object, whether it keeps versions or not.
        if self.provider != Provider::Google && version.is_some_and(|id| !["", "null"].contains(&id)) {
            self.is_versioned.store(true, Ordering::Relaxed);
        }
    }

    pub async fn put(&self, object: &str, bytes: Bytes, mode: Mode) -> Result<Put> {
        use object_store::Error::{AlreadyExists, Precondition};
        let creating = mode == Mode::Create;
        let mode = if creating { PutMode::Create } else { PutMode::Overwrite };
        match self.send(&self.path(object), bytes, mode).await {
            Ok(stored) => {
                self.note_version(stored.version.as_deref());
                Ok(Put::Stored)
            }
            Err(AlreadyExists { .. } | Precondition { .. }) if creating => Ok(Put::Exists),
            Err(error) if creating && Failure::of(&error).is_unsupported() => Ok(Put::Unsupported),
            Err(error) => Err(self.explain("write to", &error)),
        }
    }

    async fn send(&self, path: &Path, bytes: Bytes, mode: PutMode) -> object_store::Result<PutResult> {
        if let Some(client) = self.s3.as_ref().and_then(|s3| s3.checksumming.get()) {
            return client.put_opts(path, bytes.into(), mode.into()).await;
        }
        match (self.store.put_opts(path, bytes.clone().into(), mode.clone().into()).await, &self.s3) {
            (Err(error), Some(s3)) if Failure::of(&error).demands_checksum() => {
                s3.start_checksums()?.put_opts(path, bytes.into(), mode.into()).await
            }
            (outcome, _) => outcome,
        }
    }

    pub async fn exists(&self, object: &str) -> Result<bool> {
        let path = self.path(object);
        Ok(self.found(&path, self.store.head(&path).await).await?.is_some())
    }

    pub async fn get(&self, object: &str, version: Option<String>, buffer: &mut Vec<u8>, largest: u64) -> Result<bool> {
        let (path, options) = (self.path(object), GetOptions::new().with_version(version));
        let request = async { self.found(&path, self.store.get_opts(&path, options).await).await };
        let Some(response) = within(ANSWER, request).await? else { return Ok(false) };
        self.note_version(response.meta.version.as_deref());
        let mut body = response.into_stream().map_err(|error| self.explain("read", &error));
        while let Some(chunk) = within(ANSWER, body.try_next()).await? {
            if (buffer.len() + chunk.len()) as u64 > largest {
                return Err(too_large(object));
            }
            buffer.extend_from_slice(&chunk);
        }
        Ok(true)
    }

    /// Makes a short request, with a deadline for each attempt. A failure says that `verb` could not be done.
    pub async fn ask<T, F>(&self, verb: &str, request: impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = object_store::Result<T>>,
    {
        let once = || async { request().await.map_err(|error| self.explain(verb, &error)) };
        retry(Duration::ZERO, || within(ANSWER, once())).await
    }

    /// One page of a listing, which may be empty, and the token of the next.
    pub async fn page(
        &self,
        folder: &str,
        names: Names<'_>,
        page_token: Option<String>,
    ) -> Result<(Children, Option<String>)> {
        let path = self.path(folder);
        let prefix = Some(format!("{path}/{}", names.stem)).filter(|prefix| prefix != "/");
        let offset = names.after.filter(|_| page_token.is_none()).map(|after| format!("{path}/{after}"));
        let options = PaginatedListOptions { delimiter: Some("/".into()), page_token, offset, ..Default::default() };
        let listed = self.store.list_paginated(prefix.as_deref(), options).await;
        let listed = listed.map_err(|error| self.explain("list", &error))?;
        let children = Children {
            folders: listed.result.common_prefixes.iter().filter_map(|folder| name_in(&path, folder)).collect(),
            objects: listed.result.objects.iter().filter_map(|object| entry(&path, object)).collect(),
        };
        Ok((children, listed.page_token.filter(|token| !token.is_empty())))
    }

    /// Counts in `done` how many from the start are gone, also when it fails.
    pub async fn delete(&self, objects: &[String], done: &mut usize) -> Result<()> {
        let paths: Vec<_> = objects.iter().map(|object| Ok(self.path(object))).collect();
        let sample = self.first_generation(objects).await;
        let mut outcomes = self.store.delete_stream(stream::iter(paths).boxed());
        while let Some(outcome) = outcomes.next().await {
            self.present("delete from", outcome)?;
            *done += 1;
        }
        if let Some(ObjectMeta { location, version: version @ Some(_), .. }) = sample {
            let deleted = self.store.get_opts(&location, GetOptions { head: true, version, ..GetOptions::new() }).await;
            self.is_versioned.fetch_or(deleted.is_ok(), Ordering::Relaxed);
        }
        Ok(())
    }

    /// Whether Google keeps versions shows only in what becomes of a deleted object. One is enough.
    async fn first_generation(&self, objects: &[String]) -> Option<ObjectMeta> {
        let is_due = self.provider == Provider::Google && !self.has_tried_generation.swap(true, Ordering::Relaxed);
        self.store.head(&self.path(objects.first().filter(|_| is_due)?)).await.ok()
    }
}

/// Nothing deeper belongs to us, nor does the marker that some tools store under a folder's own name.
fn name_in(folder: &Path, path: &Path) -> Option<String> {
    let mut rest = path.prefix_match(folder)?;
    rest.next().filter(|_| rest.next().is_none()).map(|name| name.as_ref().to_owned())
}

fn entry(folder: &Path, object: &ObjectMeta) -> Option<Entry> {
    let modified = Timestamp::from_second(object.last_modified.timestamp()).unwrap_or(Timestamp::UNIX_EPOCH);
    Some(Entry { name: name_in(folder, &object.location)?, bytes: object.size, modified })
}
