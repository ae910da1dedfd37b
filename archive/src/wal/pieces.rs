//! Stores the pieces of an unfinished segment, reads them back, and removes them.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};

use super::page::{Inspector, PAGE_BYTES};
use super::tail::Tail;
use crate::buffer::blocking;
use crate::envelope::{self, Label, Opened};
use crate::line::READS_AT_ONCE;
use crate::piece::{self, Piece};
use crate::store::Names;
use crate::{Error, Line, Lineage, Lsn, Result, Segment, SegmentName, Timeline, layout};

/// A listing can cross the merging of pieces, and show a hole that is none.
const LISTINGS: usize = 3;

impl Line {
    /// Stores a piece of the file at `path`, if its pages belong to this segment of this incarnation. PostgreSQL must
    /// have flushed it. It does not wait for the segments that are in transfer.
    pub async fn put_piece(&self, piece: Piece, path: &Path) -> Result<()> {
        let (system_id, object) = (self.incarnation().await?.system_id, self.layout().piece(piece));
        let (shared, label, path) =
            (Arc::clone(&self.shared), Label::new(&object, piece.bytes(), None), path.to_owned());
        let packing = self.shared.upload_buffers.open();
        let mut packer = packing.packers.take().await;
        let packed = blocking(move || {
            let mut buffer = read_piece(piece, system_id, &path)?;
            packer.pack(&shared.keys, &label, &mut buffer)?;
            buffer.shrink_to_fit();
            Ok(buffer)
        });
        // Only these contents get this name, so the store need not be asked first.
        self.store().put(&object, packed.await?.into(), Duration::ZERO).await
    }

    /// What the pieces hold of a segment, from the offset `from` on. They are known to reach `promised`.
    pub async fn get_tail(&self, name: SegmentName, from: u64, promised: Lsn) -> Result<Tail> {
        let mut tail = Tail::empty(name, from);
        for _ in 0..LISTINGS {
            let listed = self.pieces(name, tail.end().offset()).await?;
            let reads = stream::iter(piece::chain(&listed, tail.end().offset()));
            let mut reads = reads.map(|piece| self.get_piece(piece)).buffered(READS_AT_ONCE);
            tail.fault = None;
            while let Some(read) = reads.next().await.filter(|_| tail.fault.is_none()) {
                match read {
                    Ok((piece, bytes)) => tail.append(piece, bytes),
                    Err(fault @ (Error::Missing { .. } | Error::Damaged { .. } | Error::WrongKey { .. })) => {
                        tail.fault = Some(fault);
                    }
                    Err(error) => return Err(error),
                }
            }
            let promised = Some(promised).filter(|promised| promised.segment() == name.segment);
            if tail.fault.is_none()
                && listed.iter().map(|piece| piece.end_lsn()).chain(promised).any(|end| end > tail.end())
            {
                tail.fault = Some(Error::missing(&format!("a piece of WAL segment {name}")));
            }
            if !matches!(tail.fault, Some(Error::Missing { .. })) {
                break;
            }
        }
        Ok(tail)
    }

    async fn get_piece(&self, piece: Piece) -> Result<(Piece, Vec<u8>)> {
        let (object, shared, mut stored) = (self.layout().piece(piece), Arc::clone(&self.shared), Vec::new());
        if !self.store().get(&object, &mut stored, envelope::largest(piece.bytes()), Duration::ZERO).await? {
            return Err(Error::missing(&object));
        }
        blocking(move || {
            let (mut opened, mut bytes) =
                (Opened::new(&shared.keys, &object, &stored)?, vec![0; piece.bytes() as usize]);
            opened.read(&mut bytes)?;
            opened.finish().map(|_| (piece, bytes))
        })
        .await
    }

    /// Those of a segment, on each timeline of the lineage that it has WAL of.
    pub async fn list_pieces(&self, lineage: &Lineage, segment: Segment) -> Result<Vec<Piece>> {
        let mut pieces = self.pieces(lineage.name_of(segment), 0).await?;
        for timeline in lineage.left_in(segment) {
            pieces.extend(self.pieces(SegmentName { timeline, segment }, 0).await?);
        }
        Ok(pieces)
    }

    /// Those of these stored pieces that longer ones, or whole segments, have made needless.
    pub async fn spent_pieces(&self, lineage: &Lineage, stored: &BTreeSet<Piece>) -> Result<Vec<Piece>> {
        let mut spent = Vec::new();
        for pieces in Vec::from_iter(stored.iter().copied()).chunk_by(|a, b| a.name == b.name) {
            let is_whole = self.has_segment(lineage.name_of(pieces[0].name.segment)).await?;
            spent.extend(piece::spent(pieces, lineage, is_whole));
        }
        Ok(spent)
    }

    pub async fn delete_pieces(&self, pieces: &[Piece]) -> Result<()> {
        self.store().delete(pieces.iter().map(|piece| self.layout().piece(*piece)).collect()).await
    }

    /// Whether a segment is stored up to this offset, in pieces or whole.
    pub async fn reaches(&self, name: SegmentName, offset: u64) -> Result<bool> {
        let end = piece::chain(&self.pieces(name, 0).await?, 0).last().map_or(0, |last| last.end);
        Ok(end >= offset || self.has_segment(name).await?)
    }

    pub(crate) async fn has_pieces_on(&self, timeline: Timeline) -> Result<bool> {
        let names = Names { stem: &format!("{:08X}", timeline.0), after: None };
        Ok(!self.store().select(&self.layout().pieces(), names, 1, layout::piece_of).await?.is_empty())
    }

    /// Those that end at `from` or later, sorted. A bucket that deletes nothing may hold a day's worth of earlier ones.
    async fn pieces(&self, name: SegmentName, from: u64) -> Result<Vec<Piece>> {
        let after = (from > 0).then(|| format!("{name}-{from:08}"));
        let names = Names { stem: &name.to_string(), after: after.as_deref() };
        let mut pieces = self.store().select(&self.layout().pieces(), names, usize::MAX, layout::piece_of).await?;
        pieces.sort();
        Ok(pieces)
    }
}

/// It reads whole pages, for their headers.
fn read_piece(piece: Piece, system_id: u64, path: &Path) -> Result<Vec<u8>> {
    let (start, end) = (piece.start as usize, piece.end as usize);
    let first = start - start % PAGE_BYTES;
    let mut buffer = vec![0; end.next_multiple_of(PAGE_BYTES) - first];
    let read = File::open(path).and_then(|file| file.read_exact_at(&mut buffer, first as u64));
    read.map_err(|error| Error::local("read", path, &error))?;
    Inspector::new(piece.name, system_id, first as u64).inspect_all(&buffer)?;
    buffer.truncate(end - first);
    buffer.drain(..start - first);
    Ok(buffer)
}
