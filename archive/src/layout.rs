//! The names of objects, from the root of the repository.

use crate::{BackupId, Damage, IncarnationId, Lsn, Piece, SegmentName, Timeline};

/// What `check` writes is in this folder, whose name no incarnation can have.
pub const CHECKS: &str = ".checks";

#[derive(Clone, Copy)]
pub struct Layout<'a>(pub &'a IncarnationId);

impl Layout<'_> {
    pub fn incarnation(self) -> String {
        format!("{}/incarnation.json", self.0)
    }

    pub fn writer(self) -> String {
        format!("{}/writer.json", self.0)
    }

    pub fn later_writers(self) -> String {
        format!("{}/writer", self.0)
    }

    /// The names count down, so that a listing begins with the newest.
    pub fn later_writer(self, at: jiff::Timestamp) -> String {
        format!("{}/{:019}.json", self.later_writers(), i64::MAX.saturating_sub(at.as_microsecond()))
    }

    pub fn wal(self) -> String {
        format!("{}/wal", self.0)
    }

    pub fn segment(self, name: SegmentName) -> String {
        format!("{}/{name}.zst", self.wal())
    }

    pub fn pieces(self) -> String {
        format!("{}/pieces", self.0)
    }

    pub fn piece(self, piece: Piece) -> String {
        format!("{}/{piece}.zst", self.pieces())
    }

    pub fn history(self, timeline: Timeline) -> String {
        format!("{}/{}", self.wal(), timeline.history_name())
    }

    pub fn progresses(self) -> String {
        format!("{}/progress", self.0)
    }

    pub fn progress(self, timeline: Timeline) -> String {
        format!("{}/{:08X}.json", self.progresses(), timeline.0)
    }

    pub fn later_progress(self, timeline: Timeline, through: Lsn) -> String {
        format!("{}/{:08X}-{:016X}.json", self.progresses(), timeline.0, through.0)
    }

    pub fn damage(self, damage: &Damage) -> String {
        format!("{}/{damage}.damaged", self.backups())
    }

    pub fn backups(self) -> String {
        format!("{}/backups", self.0)
    }

    pub fn manifest(self, id: &BackupId) -> String {
        format!("{}/{id}.json", self.backups())
    }

    pub fn parts(self, id: &BackupId) -> String {
        format!("{}/{id}", self.backups())
    }

    /// Shows retention that a backup is under way before it has a part.
    pub fn begun(self, id: &BackupId) -> String {
        format!("{}/begun.json", self.parts(id))
    }

    pub fn part(self, id: &BackupId, index: u64) -> String {
        format!("{}/{index:010}.zst", self.parts(id))
    }
}

pub fn segment_of(file: &str) -> Option<SegmentName> {
    file.strip_suffix(".zst")?.parse().ok()
}

pub fn piece_of(file: &str) -> Option<Piece> {
    file.strip_suffix(".zst")?.parse().ok()
}

/// With the position in the name of a later one.
pub fn progress_of(file: &str) -> Option<(Timeline, Option<Lsn>)> {
    let stem = file.strip_suffix(".json")?;
    match stem.split_once('-') {
        Some((timeline, at)) => Some((Timeline::from_hex(timeline)?, Some(Lsn(u64::from_str_radix(at, 16).ok()?)))),
        None => Some((Timeline::from_hex(stem)?, None)),
    }
}

pub fn damage_of(file: &str) -> Option<Damage> {
    file.strip_suffix(".damaged")?.parse().ok()
}

pub fn manifest_of(file: &str) -> Option<BackupId> {
    file.strip_suffix(".json")?.parse().ok()
}

pub fn part_of(file: &str) -> Option<u64> {
    file.strip_suffix(".zst").filter(|index| index.len() == 10)?.parse().ok()
}
