//! A folder on a shared volume. An object appears whole or not at all, and is on disk before its put returns.

use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use jiff::Timestamp;
use rustix::io::Errno;
use tokio::sync::Semaphore;

use super::{Children, Entry, Mode, Put, too_large};
use crate::buffer::blocking;
use crate::{Error, Result};

/// A volume that hangs keeps each thread that touches it, long after the call's deadline.
const MOST_THREADS: usize = 16;
const ENTRIES_AT_ONCE: usize = 1000;
// Pods that share an fsGroup share the files, whatever their user and umask.
const FILE_MODE: u32 = 0o660;
const FOLDER_MODE: u32 = 0o2770;

#[derive(Clone)]
pub struct Folder {
    root: PathBuf,
    threads: Arc<Semaphore>,
}

impl Folder {
    pub fn new(root: PathBuf) -> Self {
        Self { root, threads: Arc::new(Semaphore::new(MOST_THREADS)) }
    }

    /// Runs `work` with the root and the path of `name`.
    async fn run<T: Send + 'static>(
        &self,
        verb: &'static str,
        name: &str,
        work: impl FnOnce(&Path, &Path) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let thread = Arc::clone(&self.threads).acquire_owned().await;
        let (root, path) = (self.root.clone(), self.root.join(name));
        blocking(move || {
            let _thread = thread;
            // A volume that is not there must not pass for an empty repository.
            fs::metadata(&root).and_then(|_| work(&root, &path)).map_err(|error| explain(verb, &root, &error))
        })
        .await
    }

    pub async fn put(&self, object: &str, bytes: Bytes, mode: Mode) -> Result<Put> {
        self.run("write to", object, move |root, path| {
            let folder = path.parent().unwrap_or(root);
            make_folder(root, folder)?;
            let temporary = temporary_beside(path);
            let outcome = write(&temporary, &bytes).and_then(|()| publish(&temporary, path, mode));
            let _gone_if_renamed = fs::remove_file(&temporary);
            // Also when the object was there: whoever wrote it may have died before this step.
            outcome.and_then(|put| sync_folder(folder).map(|()| put))
        })
        .await
    }

    pub async fn exists(&self, object: &str) -> Result<bool> {
        self.run("read", object, |_, path| path.try_exists()).await
    }

    pub async fn get(&self, object: &str, buffer: &mut Vec<u8>, largest: u64) -> Result<bool> {
        let mut bytes = std::mem::take(buffer);
        let read = self.run("read", object, move |_, path| match present(File::open(path))? {
            Some(file) => file.take(largest + 1).read_to_end(&mut bytes).map(|_| (true, bytes)),
            None => Ok((false, bytes)),
        });
        let found;
        (found, *buffer) = read.await?;
        if buffer.len() as u64 > largest { Err(too_large(object)) } else { Ok(found) }
    }

    pub async fn children(&self, folder: &str) -> Result<Children> {
        self.run("list", folder, |_, path| sort_out(present(fs::read_dir(path))?.into_iter().flatten())).await
    }

    pub fn list(&self, folder: &str) -> BoxStream<'static, Result<Entry>> {
        enum Listing {
            New,
            Open(fs::ReadDir),
            Done,
        }
        let (this, folder) = (self.clone(), folder.to_owned());
        let batches = stream::try_unfold(Listing::New, move |listing| {
            let (this, folder) = (this.clone(), folder.clone());
            let next = move |_: &Path, path: &Path| {
                let open = match listing {
                    Listing::New => present(fs::read_dir(path))?,
                    Listing::Open(open) => Some(open),
                    Listing::Done => None,
                };
                let Some(mut open) = open else { return Ok(None) };
                let batch: Vec<_> = open.by_ref().take(ENTRIES_AT_ONCE).collect();
                let listing = if batch.len() < ENTRIES_AT_ONCE { Listing::Done } else { Listing::Open(open) };
                Ok(Some((stream::iter(sort_out(batch)?.objects).map(Ok), listing)))
            };
            async move { this.run("list", &folder, next).await }
        });
        batches.try_flatten().boxed()
    }

    pub async fn delete(&self, objects: &[String]) -> Result<()> {
        let paths: Vec<PathBuf> = objects.iter().map(|object| self.root.join(object)).collect();
        self.run("delete from", "", move |_, _| {
            for path in &paths {
                present(fs::remove_file(path))?;
            }
            // Retention relies on the order of its deletions.
            let mut folders: Vec<&Path> = paths.iter().filter_map(|path| path.parent()).collect();
            folders.dedup();
            folders.into_iter().try_for_each(|folder| present(sync_folder(folder)).map(|_| ()))
        })
        .await
    }

    pub async fn remove_if_empty(&self, folder: &str) -> Result<()> {
        self.run("delete from", folder, |_, path| match fs::remove_dir(path) {
            Err(error) if !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::DirectoryNotEmpty) => Err(error),
            _ => Ok(()),
        })
        .await
    }
}

/// Where a file is written before it gets its name.
pub fn temporary_beside(path: &Path) -> PathBuf {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    path.with_file_name(format!(".{name}.{:016x}.tmp", crate::id::random()))
}

pub fn is_temporary(name: &str) -> bool {
    name.starts_with('.') && name.ends_with(".tmp")
}

fn make_folder(root: &Path, folder: &Path) -> io::Result<()> {
    let Some(parent) = folder.parent().filter(|_| folder != root && !folder.is_dir()) else { return Ok(()) };
    make_folder(root, parent)?;
    match fs::create_dir(folder) {
        Ok(()) => share(folder, FOLDER_MODE),
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
        Err(error) => return Err(error),
    }
    sync_folder(parent)
}

fn write(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = OpenOptions::new().write(true).create_new(true).open(path)?;
    share(path, FILE_MODE);
    file.write_all(bytes)?;
    file.sync_all()
}

fn share(path: &Path, mode: u32) {
    let _some_volumes_have_fixed_modes = fs::set_permissions(path, Permissions::from_mode(mode));
}

fn publish(temporary: &Path, path: &Path, mode: Mode) -> io::Result<Put> {
    if mode == Mode::Overwrite {
        return fs::rename(temporary, path).map(|()| Put::Stored);
    }
    // A link is the one atomic way that NFS has. SMB and FUSE volumes may have none.
    match fs::hard_link(temporary, path) {
        Ok(()) => Ok(Put::Stored),
        Err(error) => match Errno::from_io_error(&error) {
            Some(Errno::EXIST) => Ok(Put::Exists),
            Some(Errno::PERM | Errno::OPNOTSUPP | Errno::NOSYS) => Ok(Put::Unsupported),
            _ => Err(error),
        },
    }
}

fn sync_folder(folder: &Path) -> io::Result<()> {
    match File::open(folder)?.sync_all() {
        // Some network file systems keep no folder changes back, and refuse the call.
        Err(error) if matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported) => Ok(()),
        outcome => outcome,
    }
}

fn sort_out(entries: impl IntoIterator<Item = io::Result<fs::DirEntry>>) -> io::Result<Children> {
    let mut children = Children::default();
    for entry in entries {
        let entry = entry?;
        let (Ok(name), Some(found)) = (entry.file_name().into_string(), present(entry.metadata())?) else { continue };
        if found.is_dir() {
            children.folders.push(name);
        } else {
            let modified = Timestamp::try_from(found.modified()?).unwrap_or(Timestamp::UNIX_EPOCH);
            children.objects.push(Entry { name, bytes: found.len(), modified });
        }
    }
    Ok(children)
}

fn present<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}

fn explain(verb: &str, root: &Path, error: &io::Error) -> Error {
    let text = |remedy: &str| format!("cannot {verb} the repository at {}: {error}. {remedy}", root.display());
    match error.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => {
            Error::Refused(text("Enlarge its volume, or shorten the retention"))
        }
        ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => {
            Error::Refused(text("Let the pods' user or fsGroup write to its volume"))
        }
        ErrorKind::NotFound | ErrorKind::NotADirectory if !root.is_dir() => {
            Error::Refused(text("Check that its volume is mounted"))
        }
        _ => Error::Unavailable(text("Check its volume")),
    }
}
