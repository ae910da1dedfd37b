//! The headers of WAL pages, as PostgreSQL 14 to 18 write them.

use crate::{Error, Lsn, SEGMENT_BYTES, SegmentName};

pub const PAGE_BYTES: usize = 8192;
const CONTINUES_RECORD: u16 = 1;
const LONG_HEADER: u16 = 2;

pub type Page = [u8; PAGE_BYTES];

/// WAL is in the byte order of the machine, and Kubernetes nodes all have the same.
pub fn u32_at(bytes: &[u8], offset: usize) -> Option<u32> {
    bytes.get(offset..)?.first_chunk().copied().map(u32::from_ne_bytes)
}

pub fn u64_at(bytes: &[u8], offset: usize) -> Option<u64> {
    bytes.get(offset..)?.first_chunk().copied().map(u64::from_ne_bytes)
}

fn has(page: &Page, flag: u16) -> bool {
    u16::from_ne_bytes([page[2], page[3]]) & flag != 0
}

/// Zero in the padding after a segment switch.
pub fn address(page: &Page) -> Lsn {
    Lsn(u64_at(page, 8).unwrap_or_default())
}

/// What follows the header.
pub fn contents(page: &Page) -> &[u8] {
    &page[if has(page, LONG_HEADER) { 40 } else { 24 }..]
}

/// How much is still to come of a record that began on an earlier page.
pub fn continued(page: &Page) -> Option<usize> {
    u32_at(page, 16).filter(|_| has(page, CONTINUES_RECORD)).map(|bytes| bytes as usize)
}

/// Checks a segment's pages in order. A recycled file has the addresses of its earlier life.
pub struct Inspector {
    name: SegmentName,
    system_id: u64,
    next: Lsn,
    in_padding: bool,
}

impl Inspector {
    /// The first page is the one at `offset`.
    pub fn new(name: SegmentName, system_id: u64, offset: u64) -> Self {
        Self { name, system_id, next: name.segment.at(offset), in_padding: false }
    }

    pub fn inspect_all(mut self, pages: &[u8]) -> crate::Result<()> {
        let inspected = pages.as_chunks().0.iter().try_for_each(|page| self.inspect(page));
        inspected.map_err(|why| Error::NotTheSegment { name: self.name.to_string(), why })
    }

    fn inspect(&mut self, page: &Page) -> Result<(), String> {
        let (expected, found) = (self.next, address(page));
        self.next = Lsn(expected.0.saturating_add(PAGE_BYTES as u64));
        if expected == self.name.segment.start() {
            self.inspect_first(page)?;
        } else if found == Lsn(0) {
            self.in_padding = true;
            return Ok(());
        }
        if found != expected {
            Err(format!("its page at {expected} is that of {found}"))
        } else if self.in_padding {
            Err(format!("there are empty pages before {expected}"))
        } else if u32_at(page, 4) > Some(self.name.timeline.0) {
            Err("it is of a later timeline".to_owned())
        } else {
            Ok(())
        }
    }

    fn inspect_first(&self, page: &Page) -> Result<(), &'static str> {
        if !has(page, LONG_HEADER) {
            Err("it has no header")
        } else if u64_at(page, 24) != Some(self.system_id) {
            Err("it is of another database system")
        } else if (u32_at(page, 32), u32_at(page, 36)) != (Some(SEGMENT_BYTES as u32), Some(PAGE_BYTES as u32)) {
            Err("only segments of 16 MiB with pages of 8 KiB are supported")
        } else {
            Ok(())
        }
    }
}
