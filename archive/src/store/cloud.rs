//! One attempt at each call to a bucket.

use std::sync::Arc;

use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use jiff::Timestamp;
use object_store::path::Path;
use object_store::{GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode};

use super::failure::Failure;
use super::{ANSWER, Children, Entry, Mode, Put, too_large, within};
use crate::{Error, Result};

#[derive(Clone)]
pub struct Cloud {
    pub store: Arc<dyn ObjectStore>,
    pub prefix: Path,
    /// For messages.
    pub url: Arc<str>,
    pub has_secret: bool,
}

impl Cloud {
    fn path(&self, name: &str) -> Path {
        self.prefix.parts().chain(Path::from(name).parts()).collect()
    }

    fn explain(&self, verb: &str, error: &object_store::Error) -> Error {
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

    pub async fn put(&self, object: &str, bytes: Bytes, mode: Mode) -> Result<Put> {
        use object_store::Error::{AlreadyExists, Precondition};
        let creating = mode == Mode::Create;
        let mode = if creating { PutMode::Create } else { PutMode::Overwrite };
        match self.store.put_opts(&self.path(object), bytes.into(), mode.into()).await {
            Ok(_) => Ok(Put::Stored),
            Err(AlreadyExists { .. } | Precondition { .. }) if creating => Ok(Put::Exists),
            Err(error) if creating && Failure::of(&error).is_unsupported() => Ok(Put::Unsupported),
            Err(error) => Err(self.explain("write to", &error)),
        }
    }

    pub async fn exists(&self, object: &str) -> Result<bool> {
        Ok(self.present("read", self.store.head(&self.path(object)).await)?.is_some())
    }

    pub async fn get(&self, object: &str, buffer: &mut Vec<u8>, largest: u64) -> Result<bool> {
        let request = async { self.present("read", self.store.get_opts(&self.path(object), GetOptions::new()).await) };
        let Some(response) = within(ANSWER, request).await? else { return Ok(false) };
        let mut body = response.into_stream().map_err(|error| self.explain("read", &error));
        while let Some(chunk) = within(ANSWER, body.try_next()).await? {
            if (buffer.len() + chunk.len()) as u64 > largest {
                return Err(too_large(object));
            }
            buffer.extend_from_slice(&chunk);
        }
        Ok(true)
    }

    pub async fn children(&self, folder: &str) -> Result<Children> {
        let path = self.path(folder);
        let listed = self.store.list_with_delimiter(Some(&path)).await.map_err(|error| self.explain("list", &error))?;
        Ok(Children {
            folders: listed.common_prefixes.iter().filter_map(|folder| name_in(&path, folder)).collect(),
            objects: listed.objects.iter().filter_map(|object| entry(&path, object)).collect(),
        })
    }

    pub fn list(&self, folder: &str) -> BoxStream<'static, Result<Entry>> {
        let (this, path) = (self.clone(), self.path(folder));
        let listed = self.store.list(Some(&path)).map_err(move |error| this.explain("list", &error));
        listed.try_filter_map(move |object| std::future::ready(Ok(entry(&path, &object)))).boxed()
    }

    pub async fn delete(&self, objects: &[String]) -> Result<()> {
        let paths: Vec<_> = objects.iter().map(|object| Ok(self.path(object))).collect();
        let mut outcomes = self.store.delete_stream(stream::iter(paths).boxed());
        while let Some(outcome) = outcomes.next().await {
            self.present("delete from", outcome)?;
        }
        Ok(())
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
