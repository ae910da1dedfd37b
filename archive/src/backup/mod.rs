//! Backups: a tar stream, cut into parts that are packed, sent, fetched and unpacked each by itself.
//!
//! A part holds a buffer from its first byte to its last, and a worker while it needs a core. So a transfer in
//! either direction takes at most `(BUFFERS + MOST_WORKERS) * PART_BYTES` of memory.

mod contents;
mod extract;
mod stream;
mod write;

use std::time::Duration;

use crate::envelope::{Digest, hex};
use crate::{BackupId, Error, Facts, Line, Lsn, Manifest, Point, Result, layout};

const PART_BYTES: usize = 8 << 20;
const BUFFERS: usize = 7;
const MOST_WORKERS: usize = 4;
const BACKUP_MANIFEST: &str = "backup_manifest";

fn workers() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from).clamp(2, MOST_WORKERS)
}

/// What some parts add up to, in whatever order they finished.
#[derive(Clone, Copy, Debug, Default)]
struct Tally {
    parts: u64,
    data_bytes: u64,
    stored_bytes: u64,
    digest: Digest,
}

impl Tally {
    fn add(&mut self, other: Self) {
        self.parts += other.parts;
        self.data_bytes += other.data_bytes;
        self.stored_bytes += other.stored_bytes;
        self.digest.iter_mut().zip(other.digest).for_each(|(ours, theirs)| *ours ^= theirs);
    }
}

/// A backup whose parts are all stored. It is no backup until it is committed.
#[derive(Clone, Debug)]
pub struct Draft {
    pub id: BackupId,
    pub start: Point,
    pub end: Point,
    pub data_bytes: u64,
    pub stored_bytes: u64,
    follows: Option<Lsn>,
    restored_bytes: u64,
    backup_manifest_part: u64,
    tally: Tally,
    recipients: Vec<String>,
}

impl Draft {
    pub fn is_incremental(&self) -> bool {
        self.follows.is_some()
    }
}

impl Line {
    /// Makes the backup exist, if its parts and its parent still do. The caller has seen that its WAL is stored.
    pub async fn commit(&self, draft: Draft, facts: Facts) -> Result<Manifest> {
        let parent: Option<Manifest> = match &facts.parent {
            Some(id) => {
                let gone = || Error::Incomplete(format!("backup {id}, which it builds on, has been removed"));
                Some(self.read(&self.layout().manifest(id)).await?.ok_or_else(gone)?)
            }
            None => None,
        };
        if parent.map(|parent| parent.start.lsn) != draft.follows {
            return Err(Error::Invalid(format!("backup {} was not taken against the parent that is named", draft.id)));
        }
        let manifest = Manifest {
            id: draft.id,
            incarnation: self.id().clone(),
            name: facts.name,
            instance: facts.instance,
            parent: facts.parent,
            started: facts.started,
            finished: facts.finished,
            start: draft.start,
            end: draft.end,
            data_bytes: draft.tally.data_bytes,
            restored_bytes: draft.restored_bytes,
            stored_bytes: draft.tally.stored_bytes,
            parts: draft.tally.parts,
            parts_digest: hex(&draft.tally.digest),
            backup_manifest_part: draft.backup_manifest_part,
            recipients: draft.recipients,
        };
        if self.fault_in_parts(&manifest).await?.is_some() {
            return Err(Error::Incomplete("some of its parts were removed while it ran".to_owned()));
        }
        self.write(&self.layout().manifest(&manifest.id), &manifest, self.patience).await?;
        Ok(manifest)
    }

    /// Deletes what a failed attempt has stored. A backup that was committed after all is left alone.
    pub async fn discard(&self, id: &BackupId) -> Result<()> {
        if self.store().exists(&self.layout().manifest(id)).await? {
            return Ok(());
        }
        self.store().clear(&self.layout().parts(id)).await
    }

    /// What a listing shows to be wrong with a backup's parts.
    pub(crate) async fn fault_in_parts(&self, manifest: &Manifest) -> Result<Option<Error>> {
        let folder = self.layout().parts(&manifest.id);
        let add = |sum: &mut Tally, entry: crate::store::Entry| {
            if layout::part_of(&entry.name).is_some_and(|index| index < manifest.parts) {
                sum.add(Tally { parts: 1, stored_bytes: entry.bytes, ..Tally::default() });
            }
        };
        let listed = self.store().fold(&folder, add).await?;
        Ok(if listed.parts != manifest.parts {
            Some(Error::missing(&format!("a part of {folder}")))
        } else {
            (listed.stored_bytes != manifest.stored_bytes).then(|| Error::damaged(&folder, "a part has the wrong size"))
        })
    }

    async fn begin(&self, id: &BackupId) -> Result<()> {
        #[derive(serde::Serialize)]
        struct Begun<'a> {
            id: &'a BackupId,
        }
        let object = self.layout().manifest(id);
        if self.store().exists(&object).await? {
            return Err(Error::Conflict { object });
        }
        self.write(&self.layout().begun(id), &Begun { id }, Duration::ZERO).await
    }
}
