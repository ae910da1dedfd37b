//! WAL segments on their way in and out. On its way out, only the compressed form of one is held in memory.

mod page;
mod pieces;
mod record;
mod search;
mod tail;

use std::fs::{self, File, OpenOptions};
use std::io::{Read, Write};
use std::ops::RangeInclusive;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};

use self::page::Inspector;
use crate::buffer::blocking;
use crate::envelope::{self, Label, Opened, roomy};
use crate::line::not_there_yet;
use crate::store::temporary_beside;
use crate::{Damage, Error, Line, Lineage, Lsn, Result, SEGMENT_BYTES, Segment, SegmentName};

pub(crate) use self::search::{Quarry, Search};
pub use self::tail::Tail;

/// One zstd block.
const CHUNK_BYTES: usize = 128 << 10;
const CHUNKS: u64 = SEGMENT_BYTES / CHUNK_BYTES as u64;
const SCAN_AHEAD: usize = 3;

impl Line {
    /// Stores the file at `path`, if every page of it belongs to this segment of this incarnation.
    ///
    /// It succeeds if the same is stored already, and replaces only a damaged object. Four segments of a
    /// repository are in transfer at once, and other calls wait for their turn.
    pub async fn put_segment(&self, name: SegmentName, path: &Path) -> Result<()> {
        let system_id = self.incarnation().await?.system_id;
        let _permit = self.shared.transfers.acquire().await;
        let object = self.layout().segment(name);
        let packing = self.shared.upload_buffers.open();
        let pack = async || {
            let (shared, label, path) =
                (Arc::clone(&self.shared), Label::new(&object, SEGMENT_BYTES, None), path.to_owned());
            let (mut buffer, mut packer) = (packing.buffers.take().await, packing.packers.take().await);
            blocking(move || {
                read_segment(name, system_id, &path, &mut buffer)?;
                packer.pack(&shared.keys, &label, &mut buffer).map(|_| Bytes::from_owner(buffer))
            })
            .await
        };
        if self.store().create(&object, pack().await?).await? {
            return Ok(());
        }
        match self.compare(name, path).await {
            Err(error @ Error::Damaged { .. }) => {
                tracing::warn!(%error, "replacing a damaged segment");
                match self.store().put(&object, pack().await?, Duration::ZERO).await {
                    // The bucket lets nothing be replaced, so a full backup must take the segment's place.
                    Err(Error::Locked(_)) => self.note_damage(&Damage::Segment(name), &error.to_string()).await,
                    outcome => outcome,
                }
            }
            // To fail would stop archiving for good, over a segment that has been archived.
            Err(error @ Error::WrongKey { .. }) => {
                tracing::warn!(%error, "keeping a segment that was stored with an earlier key");
                Ok(())
            }
            outcome => outcome,
        }
    }

    async fn compare(&self, name: SegmentName, path: &Path) -> Result<()> {
        let object = self.layout().segment(name);
        let stored = self.download(name).await?.ok_or_else(|| not_there_yet(&object))?;
        let path = path.to_owned();
        blocking(move || {
            let failed = |error| Error::local("read", &path, &error);
            let (mut file, mut ours, mut same) = (File::open(&path).map_err(failed)?, vec![0; CHUNK_BYTES], true);
            stored.unpack(|theirs| file.read_exact(&mut ours).map(|()| same &= ours == theirs).map_err(failed))?;
            if same { Ok(()) } else { Err(Error::Conflict { object }) }
        })
        .await
    }

    /// Fetches a segment to `path`, and tells whether there is one. The file gets its name once it is whole and
    /// verified. It is not synced.
    pub async fn get_segment(&self, name: SegmentName, path: &Path) -> Result<bool> {
        let _permit = self.shared.transfers.acquire().await;
        let Some(stored) = self.download(name).await? else { return Ok(false) };
        let target = path.to_owned();
        let whole = blocking(move || {
            let (draft, mut file) = Unnamed::create(&target)?;
            stored.unpack(|chunk| file.write_all(chunk).map_err(|error| Error::local("write", &target, &error)))?;
            Ok(draft)
        });
        // Not in the task, which would run on if the caller gave up, and put the file there at any later time.
        whole.await?.name(path).map(|()| true)
    }

    pub async fn has_segment(&self, name: SegmentName) -> Result<bool> {
        self.store().exists(&self.layout().segment(name)).await
    }

    /// Checks that a segment is there, whole, and readable with the keys at hand.
    pub async fn verify_segment(&self, name: SegmentName) -> Result<()> {
        let stored = self.download_needed(name).await?;
        blocking(move || stored.unpack(|_| Ok(()))).await
    }

    /// A segment that a listing lacked: its pieces, or all of it if it has been finished since and they are gone.
    pub(crate) async fn tail_or_whole(&self, name: SegmentName, promised: Lsn) -> Result<Tail> {
        let tail = self.get_tail(name, 0, promised).await?;
        let Some(stored) = self.download(name).await? else { return Ok(tail) };
        blocking(move || {
            let mut bytes = Vec::with_capacity(SEGMENT_BYTES as usize);
            stored.unpack(|chunk| {
                bytes.extend_from_slice(chunk);
                Ok(())
            })?;
            Ok(Tail::whole(name, bytes))
        })
        .await
    }

    /// Reads these segments until the search is over. The last may be the tail's.
    pub(crate) async fn scan(
        &self,
        lineage: &Lineage,
        run: RangeInclusive<Segment>,
        tail: &Tail,
        mut search: Search,
    ) -> Result<Search> {
        let downloads = stream::iter(run.start().0..run.end().next().min(tail.name.segment).0);
        let mut downloads =
            downloads.map(|number| self.download_needed(lineage.name_of(Segment(number)))).buffered(SCAN_AHEAD);
        while !search.is_over()
            && let Some(stored) = downloads.try_next().await?
        {
            search = blocking(move || {
                stored.unpack(|chunk| {
                    chunk.as_chunks().0.iter().for_each(|page| search.read(page));
                    Ok(())
                })?;
                Ok(search)
            })
            .await?;
        }
        Ok(if run.contains(&tail.name.segment) && !search.is_over() { tail.search(search) } else { search })
    }

    async fn download(&self, name: SegmentName) -> Result<Option<Stored>> {
        let (object, mut bytes) = (self.layout().segment(name), roomy());
        let found = self.store().get(&object, &mut bytes, envelope::largest(SEGMENT_BYTES), Duration::ZERO).await?;
        Ok(found.then(|| Stored { line: self.clone(), object, bytes }))
    }

    async fn download_needed(&self, name: SegmentName) -> Result<Stored> {
        self.download(name).await?.ok_or_else(|| Error::missing(&self.layout().segment(name)))
    }
}

fn read_segment(name: SegmentName, system_id: u64, path: &Path, buffer: &mut Vec<u8>) -> Result<()> {
    buffer.clear();
    let read = File::open(path).and_then(|file| file.take(SEGMENT_BYTES + 1).read_to_end(buffer));
    if read.map_err(|error| Error::local("read", path, &error))? as u64 != SEGMENT_BYTES {
        return Err(Error::NotTheSegment { name: name.to_string(), why: "its size is not 16 MiB".to_owned() });
    }
    Inspector::new(name, system_id, 0).inspect_all(buffer)
}

/// A segment as the repository has it.
struct Stored {
    line: Line,
    object: String,
    bytes: Vec<u8>,
}

impl Stored {
    fn unpack(self, mut visit: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let mut opened = Opened::new(&self.line.shared.keys, &self.object, &self.bytes)?;
        let mut chunk = vec![0; CHUNK_BYTES];
        for _ in 0..CHUNKS {
            opened.read(&mut chunk)?;
            visit(&chunk)?;
        }
        opened.finish().map(|_| ())
    }
}

/// A local file that is removed unless it gets its name.
pub(crate) struct Unnamed(PathBuf);

impl Unnamed {
    pub fn create(target: &Path) -> Result<(Self, File)> {
        let path = temporary_beside(target);
        let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&path);
        file.map(|file| (Self(path), file)).map_err(|error| Error::local("write", target, &error))
    }

    pub fn name(self, target: &Path) -> Result<()> {
        fs::rename(&self.0, target).map_err(|error| Error::local("write", target, &error))
    }
}

impl Drop for Unnamed {
    fn drop(&mut self) {
        let _gone_if_named = fs::remove_file(&self.0);
    }
}
