//! The WAL that follows the last whole segment.

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use super::Unnamed;
use super::page::PAGE_BYTES;
use super::search::Search;
use crate::{Error, Lsn, Piece, Result, SEGMENT_BYTES, Segment, SegmentName};

/// It ends with a record or with a page, as PostgreSQL's flushes do. It is cheap to clone.
#[derive(Clone, PartialEq, Eq)]
pub struct Tail {
    pub name: SegmentName,
    /// The offset of its first byte in the segment.
    start: u64,
    bytes: Arc<Vec<u8>>,
    /// Why it ends before the archive did.
    pub fault: Option<Error>,
}

/// Without the users' data.
impl fmt::Debug for Tail {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tail({} to {}, {:?})", self.name, self.end(), self.fault)
    }
}

impl Tail {
    pub(crate) fn empty(name: SegmentName, start: u64) -> Self {
        Self { name, start, bytes: Arc::default(), fault: None }
    }

    /// Of a segment that has been finished meanwhile.
    pub(super) fn whole(name: SegmentName, bytes: Vec<u8>) -> Self {
        Self { name, start: 0, bytes: Arc::new(bytes), fault: None }
    }

    /// The piece begins no later than this ends.
    pub(super) fn append(&mut self, piece: Piece, mut bytes: Vec<u8>) {
        bytes.drain(..(self.end().offset() - piece.start) as usize);
        match Arc::make_mut(&mut self.bytes) {
            none if none.is_empty() => *none = bytes,
            some => some.append(&mut bytes),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    pub fn end(&self) -> Lsn {
        self.name.segment.at(self.start + self.bytes.len() as u64)
    }

    /// The last segment that replay can reach with it.
    pub(crate) fn reach(&self) -> Segment {
        self.end().last_segment()
    }

    /// It must begin where its segment does.
    pub(crate) fn search(&self, mut search: Search) -> Search {
        let (pages, rest) = self.bytes.as_chunks::<PAGE_BYTES>();
        let mut last = [0; PAGE_BYTES];
        last[..rest.len()].copy_from_slice(rest);
        pages.iter().chain([&last]).for_each(|page| search.read(page));
        search
    }

    /// Makes a segment that has only this. The zeros are written, so that PostgreSQL is sure of room for what follows.
    pub fn write_new(&self, path: &Path) -> Result<()> {
        let (draft, mut file) = Unnamed::create(path)?;
        let written = io::copy(&mut io::repeat(0).take(SEGMENT_BYTES), &mut file).and_then(|_| self.write_into(&file));
        written.map_err(|error| Error::local("write", path, &error))?;
        draft.name(path)
    }

    /// Leaves the rest of the segment as it is.
    pub fn write_into(&self, file: &File) -> io::Result<()> {
        file.write_all_at(&self.bytes, self.start)
    }

    /// Whether it begins where its segment does.
    pub fn is_first(&self) -> bool {
        self.start == 0
    }
}
