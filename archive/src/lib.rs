//! The backup repository: its format, transfers, catalogue and retention.
//!
//! A [`Repository`] holds one [`Line`] for each incarnation of a cluster. A line holds WAL and backups, and its
//! [`Catalog`] says, without I/O, what can be restored from them. `docs/reference/repository.md` describes what is stored.

mod access;
mod backup;
mod buffer;
mod catalog;
mod check;
mod damage;
mod descent;
mod document;
mod envelope;
mod error;
mod holdings;
mod id;
mod keys;
mod layout;
mod line;
mod lineage;
mod piece;
mod plan;
mod position;
mod progress;
mod prune;
mod repository;
mod retention;
mod rewrite;
mod store;
mod trial;
mod uploads;
mod wal;
mod writer;

pub use access::{Access, Checksum, Entries, Location};
pub use backup::Draft;
pub use catalog::{Catalog, Flaw, Segments, Want, Window};
pub use check::Checked;
pub use damage::Damage;
pub use document::{Facts, Incarnation, Manifest, Origin, Point, Progress, RestoredFrom};
pub use error::{Error, Result};
pub use holdings::Holdings;
pub use id::{BackupId, IncarnationId};
pub use line::Line;
pub use lineage::Lineage;
pub use piece::Piece;
pub use plan::{Goal, Plan, Stop, Target};
pub use position::{Lsn, SEGMENT_BYTES, Segment, SegmentName, Timeline};
pub use prune::Pruned;
pub use repository::{Repository, Summary};
pub use retention::{Keep, Period, Tier};
pub use store::Left;
pub use trial::Outcome;
pub use wal::Tail;
pub use writer::{Writer, WriterState};
