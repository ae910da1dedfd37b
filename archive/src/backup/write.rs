//! Stores a base backup as it arrives.

use std::sync::Arc;

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::task::JoinSet;

use super::contents::Contents;
use super::stream::{BLOCK_BYTES, cut_short};
use super::{BUFFERS, Draft, PART_BYTES, Tally, workers};
use crate::buffer::{Lease, Pool, blocking, joined};
use crate::envelope::{Label, Packer, Place, roomy};
use crate::{BackupId, Error, Line, Result};

impl Line {
    /// Stores the output of `pg_basebackup -Ft -D - -X none`, to its end. `progress` is told how much has been read.
    ///
    /// Each attempt needs an id of its own. What a failed one leaves is removed by [`Self::discard`], or in time
    /// by retention.
    pub async fn write_backup(
        &self,
        id: &BackupId,
        mut stream: impl AsyncRead + Unpin + Send,
        progress: impl Fn(u64) + Send + Sync,
    ) -> Result<Draft> {
        let system_id = self.incarnation().await?.system_id;
        self.begin(id).await?;
        let buffers = Pool::new(BUFFERS, roomy);
        let workers = Pool::new(workers(), || Packer::new(None));
        let (mut place, mut contents) = (Place::default(), Contents::default());
        let (mut uploads, mut tally, mut read) = (JoinSet::new(), Tally::default(), 0);
        for index in 0.. {
            let mut next = std::pin::pin!(async { fill(&mut stream, buffers.take().await).await });
            // A failed upload ends the backup at once, even while the stream is silent.
            let part = loop {
                tokio::select! {
                    biased;
                    Some(uploaded) = uploads.join_next() => tally.add(joined(uploaded)?),
                    part = &mut next => break part?,
                }
            };
            if part.is_empty() {
                break;
            }
            let label = Label::new(&self.layout().part(id, index), part.len() as u64, Some(place.clone()));
            place.walk(&part, |item| {
                contents.note(index, &item);
                Ok(())
            })?;
            read += part.len() as u64;
            progress(read);
            uploads.spawn(self.clone().upload(label, part, Arc::clone(&workers)));
        }
        if place != Place::End {
            return Err(cut_short());
        }
        let learnt = contents.learnt()?;
        if learnt.system_id != system_id {
            return Err(Error::Invalid(format!("the backup is of another database system than {}", self.id())));
        }
        while let Some(uploaded) = uploads.join_next().await {
            tally.add(joined(uploaded)?);
        }
        Ok(Draft {
            id: id.clone(),
            start: learnt.start,
            end: learnt.end,
            data_bytes: tally.data_bytes,
            stored_bytes: tally.stored_bytes,
            follows: learnt.follows,
            restored_bytes: learnt.restored_bytes,
            backup_manifest_part: learnt.manifest_part,
            tally,
            recipients: self.shared.keys.recipients(),
        })
    }

    async fn upload(self, label: Label, mut part: Lease<Vec<u8>>, workers: Arc<Pool<Packer>>) -> Result<Tally> {
        let (object, data_bytes) = (label.object.clone(), label.bytes);
        let (shared, mut worker) = (Arc::clone(&self.shared), workers.take().await);
        let (part, digest) =
            blocking(move || worker.pack(&shared.keys, &label, &mut part).map(|packed| (part, packed))).await?;
        let stored_bytes = part.len() as u64;
        // The name is this attempt's alone, so a put that is repeated does no harm.
        self.store().put(&object, Bytes::from_owner(part), self.patience).await?;
        Ok(Tally { parts: 1, data_bytes, stored_bytes, digest })
    }
}

async fn fill(stream: &mut (impl AsyncRead + Unpin), mut part: Lease<Vec<u8>>) -> Result<Lease<Vec<u8>>> {
    let broken = |error| Error::Incomplete(format!("the stream from PostgreSQL broke: {error}"));
    let mut stream = stream.take(PART_BYTES as u64);
    part.clear();
    while stream.read_buf(&mut *part).await.map_err(broken)? > 0 {}
    // PostgreSQL 14 does not pad the last file, and so ends within the tar's last block.
    if part.as_chunks::<BLOCK_BYTES>().1.iter().all(|byte| *byte == 0) {
        let padded = part.len().next_multiple_of(BLOCK_BYTES);
        part.resize(padded, 0);
    }
    Ok(part)
}
