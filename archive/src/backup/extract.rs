//! Unpacks a backup's parts, several at once and in any order.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io;
use std::num::NonZero;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;

use rustix::fs::{Advice, fadvise};
use tokio::task::JoinSet;

use super::stream::Item;
use super::{BACKUP_MANIFEST, BUFFERS, PART_BYTES, Tally, workers};
use crate::buffer::{Lease, Pool, blocking, joined};
use crate::envelope::{self, Opened, hex, roomy};
use crate::wal::Unnamed;
use crate::{Error, Line, Manifest, Result};

/// A piece of this size is sent on its way to the disk at once.
const LARGE_PIECE: usize = 1 << 20;

type Sink = Arc<dyn Fn(Item<'_>) -> Result<()> + Send + Sync>;

impl Line {
    /// Unpacks one backup, with its `backup_manifest`, into a folder that is empty or not there. `progress` is told
    /// how much of [`Manifest::data_bytes`] is done. Nothing is synced.
    ///
    /// After an error nothing more is written. If the call is dropped, the parts in hand are still finished.
    pub async fn extract(
        &self,
        manifest: &Manifest,
        folder: &Path,
        progress: impl Fn(u64) + Send + Sync,
    ) -> Result<()> {
        let root = folder.to_owned();
        let root =
            blocking(move || match make_folder(&root).and_then(|()| fs::read_dir(&root)).map(|mut all| all.next()) {
                Ok(None) => Ok(root),
                Ok(Some(_)) => Err(Error::Local(format!("cannot restore into {}: it is not empty", root.display()))),
                Err(error) => Err(Error::local("make", &root, &error)),
            })
            .await?;
        let sink: Sink = Arc::new(move |item| match item {
            Item::Folder(path) => make_folder(&root.join(path)).map_err(|error| Error::local("make", path, &error)),
            Item::Piece { path, offset, bytes, .. } => {
                write_piece(&root.join(path), offset, bytes).map_err(|error| Error::local("write", path, &error))
            }
        });
        let tally = self.unpack(manifest, spread(manifest.parts), sink, progress).await?;
        if hex(&tally.digest) != manifest.parts_digest {
            return Err(Error::damaged(&self.layout().parts(&manifest.id), "its parts are not those of its manifest"));
        }
        Ok(())
    }

    /// Fetches PostgreSQL's own manifest, against which the next incremental backup is taken.
    pub async fn get_backup_manifest(&self, manifest: &Manifest, path: &Path) -> Result<()> {
        let (draft, file) = Unnamed::create(path)?;
        let target = path.to_owned();
        let sink: Sink = Arc::new(move |item| match item {
            Item::Piece { path, offset, size, bytes } if path == Path::new(BACKUP_MANIFEST) => {
                let written = file.set_len(size).and_then(|()| file.write_all_at(bytes, offset));
                written.map_err(|error| Error::local("write", &target, &error))
            }
            _ => Ok(()),
        });
        self.unpack(manifest, manifest.backup_manifest_part..manifest.parts, sink, |_| {}).await?;
        draft.name(path)
    }

    async fn unpack(
        &self,
        manifest: &Manifest,
        indexes: impl Iterator<Item = u64>,
        sink: Sink,
        progress: impl Fn(u64),
    ) -> Result<Tally> {
        let count = workers();
        let (buffers, workers) = (Pool::new(BUFFERS, roomy), Pool::new(count, roomy));
        let (mut tasks, mut tally, mut indexes) = (JoinSet::new(), Tally::default(), indexes.peekable());
        let outcome = loop {
            tokio::select! {
                biased;
                Some(done) = tasks.join_next() => match joined(done) {
                    Ok(part) => {
                        tally.add(part);
                        progress(tally.data_bytes);
                    }
                    Err(error) => break Err(error),
                },
                buffer = buffers.take(), if indexes.peek().is_some() => {
                    if let Some(index) = indexes.next() {
                        let object = self.layout().part(&manifest.id, index);
                        tasks.spawn(self.clone().unpack_part(object, buffer, Arc::clone(&workers), Arc::clone(&sink)));
                    }
                }
                else => break Ok(tally),
            }
        };
        // The caller may clear the folder next, so wait until no worker writes to it.
        tasks.shutdown().await;
        futures::future::join_all((0..count).map(|_| workers.take())).await;
        outcome
    }

    async fn unpack_part(
        self,
        object: String,
        mut stored: Lease<Vec<u8>>,
        workers: Arc<Pool<Vec<u8>>>,
        sink: Sink,
    ) -> Result<Tally> {
        if !self.store().get(&object, &mut stored, envelope::largest(PART_BYTES as u64), self.patience).await? {
            return Err(Error::missing(&object));
        }
        let mut data = workers.take().await;
        blocking(move || {
            let mut opened = Opened::new(&self.shared.keys, &object, &stored)?;
            let data_bytes = opened.label.bytes;
            let place = opened.label.begins.take().filter(|_| data_bytes <= PART_BYTES as u64);
            let mut place = place.ok_or_else(|| Error::damaged(&object, "its label is not that of a part"))?;
            data.resize(data_bytes as usize, 0);
            opened.read(&mut data)?;
            let tally = Tally { parts: 1, data_bytes, stored_bytes: stored.len() as u64, digest: opened.finish()? };
            drop(stored);
            place.walk(&data, &*sink).map(|()| tally)
        })
        .await
    }
}

/// Every index once, with neighbours far apart in time: two writers to one file would wait for each other's lock.
fn spread(parts: u64) -> impl Iterator<Item = u64> {
    let lanes = BUFFERS as u64;
    let length = parts.div_ceil(lanes);
    (0..length)
        .flat_map(move |step| (0..lanes).map(move |lane| lane * length + step))
        .filter(move |index| *index < parts)
}

fn make_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

fn write_piece(path: &Path, offset: u64, bytes: &[u8]) -> io::Result<()> {
    let open = || OpenOptions::new().write(true).create(true).truncate(false).mode(0o600).open(path);
    let file: File = match (open(), path.parent()) {
        // Its folder is in a part that has not come yet.
        (Err(error), Some(folder)) if error.kind() == io::ErrorKind::NotFound => {
            make_folder(folder).and_then(|()| open())?
        }
        (file, _) => file?,
    };
    file.write_all_at(bytes, offset)?;
    if bytes.len() >= LARGE_PIECE {
        // This starts the write-back without waiting for it, which leaves the caller's sync little to do.
        let _only_advice = fadvise(&file, offset, NonZero::new(bytes.len() as u64), Advice::DontNeed);
    }
    Ok(())
}
