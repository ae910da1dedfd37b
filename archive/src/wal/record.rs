//! Cuts WAL pages into records, and reads those at which a recovery can stop. It knows PostgreSQL 14 to 18.
//!
//! The records' own checksums are not verified: the repository's digests cover them.

use jiff::Timestamp;

use super::page::{self, PAGE_BYTES, Page, u32_at, u64_at};
use crate::Lsn;

const HEADER_BYTES: usize = 24;
/// Of a longer record, only the start is read.
const MOST_KEPT: usize = 16 << 20;
const XLOG: u8 = 0;
const XACT: u8 = 1;
/// From 1970 to 2000.
const EPOCH_MICROS: i64 = 946_684_800_000_000;

#[derive(Debug, PartialEq, Eq)]
pub enum Record {
    /// A commit or an abort, of a transaction and its subtransactions.
    End {
        xids: Vec<u32>,
        time: Timestamp,
    },
    RestorePoint(Vec<u8>),
    Checkpoint {
        next_xid: u64,
    },
    Other,
}

/// It may be started at any page.
pub struct Reader {
    major: u32,
    /// Of the record in hand: where it starts, how much is still to come, and what was kept of the rest.
    start: Lsn,
    missing: usize,
    kept: Vec<u8>,
}

impl Reader {
    pub fn new(major: u32) -> Self {
        Self { major, start: Lsn(0), missing: 0, kept: Vec::new() }
    }

    /// Visits the records that end on this page, each with its start.
    pub fn read(&mut self, page: &Page, visit: &mut impl FnMut(Lsn, Record)) {
        let mut rest = page::contents(page);
        match page::continued(page) {
            Some(bytes) if bytes == self.missing && bytes > 0 => rest = self.take(rest, visit),
            // What was in hand, if anything, was cut off by a crash.
            other => {
                self.missing = 0;
                rest = rest.get(other.unwrap_or(0).next_multiple_of(8)..).unwrap_or_default();
            }
        }
        // After a segment switch there are only zeros.
        while let Some(length) = u32_at(rest, 0).map(|length| length as usize).filter(|length| *length >= HEADER_BYTES)
        {
            self.start = Lsn(page::address(page).0.saturating_add((PAGE_BYTES - rest.len()) as u64));
            self.missing = length;
            self.kept.clear();
            rest = self.take(rest, visit);
        }
    }

    fn take<'a>(&mut self, bytes: &'a [u8], visit: &mut impl FnMut(Lsn, Record)) -> &'a [u8] {
        let count = self.missing.min(bytes.len());
        let (header, body) = bytes[..count].split_at(HEADER_BYTES.saturating_sub(self.kept.len()).min(count));
        self.kept.extend_from_slice(header);
        if matches!(self.kept.get(17), Some(&(XLOG | XACT))) && self.kept.len() < MOST_KEPT {
            self.kept.extend_from_slice(body);
        }
        self.missing -= count;
        if self.missing == 0 {
            visit(self.start, decode(&self.kept, self.major).unwrap_or(Record::Other));
        }
        bytes.get(count.next_multiple_of(8)..).unwrap_or_default()
    }
}

fn decode(record: &[u8], major: u32) -> Option<Record> {
    let (info, manager) = (*record.get(16)?, *record.get(17)?);
    let data = main_data(record.get(HEADER_BYTES..)?)?;
    match (manager, info & 0xF0) {
        (XLOG, 0x00 | 0x10) => Some(Record::Checkpoint { next_xid: u64_at(data, 24)? }),
        (XLOG, 0x70) => Some(Record::RestorePoint(data.get(8..)?.split(|byte| *byte == 0).next()?.to_vec())),
        // Commit, abort, and the same of a prepared transaction.
        (XACT, _) if matches!(info & 0x70, 0x00 | 0x20 | 0x30 | 0x40) => {
            let micros = u64_at(data, 0)?.cast_signed().checked_add(EPOCH_MICROS)?;
            let mut xids: Vec<u32> = u32_at(record, 4).into_iter().filter(|xid| *xid != 0).collect();
            if info & 0x80 != 0 {
                more_xids(data.get(8..)?, major, &mut xids);
            }
            Some(Record::End { xids, time: Timestamp::from_microsecond(micros).ok()? })
        }
        _ => None,
    }
}

/// Of a record that refers to no blocks.
fn main_data(mut body: &[u8]) -> Option<&[u8]> {
    loop {
        match body.first()? {
            255 => return body.get(2..),
            254 => return body.get(5..),
            // A replication origin, and a top-level transaction.
            253 => body = body.get(3..)?,
            252 => body = body.get(5..)?,
            _ => return None,
        }
    }
}

/// Adds the subtransactions, and the prepared transaction, from the optional fields of a commit or an abort.
fn more_xids(fields: &[u8], major: u32, xids: &mut Vec<u32>) -> Option<()> {
    const DATABASE: u32 = 1;
    const SUBTRANSACTIONS: u32 = 1 << 1;
    const RELATIONS: u32 = 1 << 2;
    const INVALIDATIONS: u32 = 1 << 3;
    const PREPARED: u32 = 1 << 4;
    const STATISTICS: u32 = 1 << 8;
    let present = u32_at(fields, 0)?;
    let mut rest = fields.get(if present & DATABASE != 0 { 12 } else { 4 }..)?;
    let statistic_bytes = if major >= 18 { 16 } else { 12 };
    for (list, item_bytes) in
        [(SUBTRANSACTIONS, 4), (RELATIONS, 12), (STATISTICS, statistic_bytes), (INVALIDATIONS, 16)]
    {
        if present & list != 0 {
            let items;
            (items, rest) = rest.get(4..)?.split_at_checked((u32_at(rest, 0)? as usize).checked_mul(item_bytes)?)?;
            if list == SUBTRANSACTIONS {
                xids.extend(items.as_chunks().0.iter().copied().map(u32::from_ne_bytes));
            }
        }
    }
    xids.extend(u32_at(rest, 0).filter(|_| present & PREPARED != 0));
    Some(())
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn nonsense_is_read_without_a_panic() {
        let (mut random, mut reader, mut records) = (StdRng::seed_from_u64(1), Reader::new(18), 0);
        for _ in 0..300 {
            // These bytes make short records of the kinds that are decoded.
            let page = std::array::from_fn(|index| match index % 4 {
                0 => [255, 0xB0, 0x70, 0x80, 30, 252][random.random_range(0..6)],
                1 => random.random_range(0..2),
                _ => u8::from(random.random_ratio(1, 50)) * 255,
            });
            reader.read(&page, &mut |_, _| records += 1);
        }
        assert!(records > 300);
    }
}
