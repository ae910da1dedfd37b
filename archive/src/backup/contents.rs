//! What a backup says of itself as it passes.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use serde::Deserialize;

use super::BACKUP_MANIFEST;
use super::stream::Item;
use crate::{Error, Lsn, Point, Result, Timeline};

/// Of `backup_label` and of the end of `backup_manifest`.
const MOST_KEPT: usize = 64 << 10;
const PAGE_BYTES: u64 = 8192;

#[derive(Default)]
pub struct Contents {
    label: Vec<u8>,
    manifest_tail: Vec<u8>,
    manifest_part: Option<u64>,
    system_id: Option<u64>,
    restored_bytes: u64,
}

pub struct Learnt {
    pub start: Point,
    pub end: Point,
    /// The start of the backup that an incremental one was taken against.
    pub follows: Option<Lsn>,
    pub system_id: u64,
    pub manifest_part: u64,
    pub restored_bytes: u64,
}

#[derive(Deserialize)]
struct WalRange {
    #[serde(rename = "Timeline")]
    timeline: Timeline,
    #[serde(rename = "End-LSN")]
    end: Lsn,
}

impl Contents {
    pub fn note(&mut self, part: u64, item: &Item<'_>) {
        let Item::Piece { path, offset, size, bytes } = *item else { return };
        if offset == 0 {
            self.restored_bytes = self.restored_bytes.saturating_add(restored_size(path, size, bytes));
        }
        if path == Path::new("backup_label") && size <= MOST_KEPT as u64 {
            self.label.extend_from_slice(bytes);
        } else if path == Path::new("global/pg_control") && offset == 0 {
            self.system_id = bytes.first_chunk().copied().map(u64::from_ne_bytes);
        } else if path == Path::new(BACKUP_MANIFEST) {
            self.manifest_part.get_or_insert(part);
            self.manifest_tail.extend_from_slice(&bytes[bytes.len().saturating_sub(MOST_KEPT)..]);
            self.manifest_tail.drain(..self.manifest_tail.len().saturating_sub(MOST_KEPT));
        }
    }

    pub fn learnt(&self) -> Result<Learnt> {
        let lacks = |file: &str| Error::Incomplete(format!("it has no readable {file}"));
        let label = String::from_utf8_lossy(&self.label);
        let field = |name: &str| label.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next());
        let start = field("START WAL LOCATION:").and_then(|lsn| lsn.parse().ok());
        let timeline = field("START TIMELINE:").and_then(|timeline| timeline.parse().ok()).map(Timeline);
        let (lsn, timeline) = start.zip(timeline).ok_or_else(|| lacks("backup_label"))?;
        let end = self.end().filter(|end| end.lsn >= lsn);
        let (end, manifest_part) = end.zip(self.manifest_part).ok_or_else(|| lacks(BACKUP_MANIFEST))?;
        Ok(Learnt {
            start: Point { timeline, lsn },
            end,
            follows: field("INCREMENTAL FROM LSN:").map(str::parse).transpose()?,
            system_id: self.system_id.ok_or_else(|| lacks("global/pg_control"))?,
            manifest_part,
            restored_bytes: self.restored_bytes,
        })
    }

    /// A standby that changes timeline during a backup gives one range for each.
    fn end(&self) -> Option<Point> {
        let tail = String::from_utf8_lossy(&self.manifest_tail);
        let (_, ranges) = tail.rsplit_once("\"WAL-Ranges\":")?;
        let ranges: Vec<WalRange> = serde_json::from_str(ranges.split_inclusive(']').next()?).ok()?;
        ranges.iter().max_by_key(|range| range.timeline).map(|range| Point { timeline: range.timeline, lsn: range.end })
    }
}

/// An incremental file begins with a magic number, its count of pages, and the length in pages of the whole.
fn restored_size(path: &Path, size: u64, start: &[u8]) -> u64 {
    let incremental = path.file_name().is_some_and(|name| name.as_bytes().starts_with(b"INCREMENTAL."));
    let pages = start.get(8..).and_then(<[u8]>::first_chunk).filter(|_| incremental).copied().map(u32::from_ne_bytes);
    pages.map_or(size, |pages| size.max(u64::from(pages) * PAGE_BYTES))
}
