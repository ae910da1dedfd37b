//! Looks for the record at which a recovery would stop.

use jiff::Timestamp;

use super::page::{self, Page};
use super::record::{Reader, Record};
use crate::{Lsn, Segment};

#[derive(Clone)]
pub enum Quarry {
    /// The end of a transaction. An id of 32 bits matches in any epoch.
    Xid(u64),
    /// The last of this name.
    RestorePoint(String),
    AnyRecord,
    /// Nothing: the search is for [`Search::latest_end`] or [`Search::last_record`].
    Nothing,
}

pub struct Search {
    quarry: Quarry,
    from: Lsn,
    reader: Reader,
    next_xid: Option<u64>,
    /// Where the quarry's record starts, and the segment in which it ends.
    pub found: Option<(Lsn, Segment)>,
    /// The latest time at which a transaction ended.
    pub latest_end: Option<Timestamp>,
    /// Where the last whole record starts.
    pub last_record: Option<Lsn>,
}

impl Search {
    /// Records that start before `from` only teach it the epoch of transaction ids.
    pub fn new(quarry: Quarry, from: Lsn, major: u32) -> Self {
        Self {
            quarry,
            from,
            reader: Reader::new(major),
            next_xid: None,
            found: None,
            latest_end: None,
            last_record: None,
        }
    }

    pub fn is_over(&self) -> bool {
        self.found.is_some() && !matches!(self.quarry, Quarry::RestorePoint(_))
    }

    pub fn read(&mut self, page: &Page) {
        self.reader.read(page, &mut |start, record| {
            if let Record::Checkpoint { next_xid } = record {
                self.next_xid = Some(next_xid);
            }
            if start < self.from {
                return;
            }
            self.last_record = Some(start);
            if let Record::End { time, .. } = record {
                self.latest_end = self.latest_end.max(Some(time));
            }
            let matches = match (&self.quarry, &record) {
                (Quarry::RestorePoint(wanted), Record::RestorePoint(name)) => wanted.as_bytes() == name,
                _ if self.found.is_some() => false,
                (Quarry::Xid(wanted), Record::End { xids, .. }) => {
                    xids.contains(&(*wanted as u32)) && is_of_epoch(*wanted, self.next_xid)
                }
                (Quarry::AnyRecord, _) => true,
                _ => false,
            };
            if matches {
                self.found = Some((start, page::address(page).segment()));
            }
        });
    }
}

/// PostgreSQL keeps all ids in use within 2^31 of the next one.
fn is_of_epoch(xid: u64, next_xid: Option<u64>) -> bool {
    xid >> 32 == 0 || next_xid.is_none_or(|next| next.abs_diff(xid) < 1 << 31)
}
