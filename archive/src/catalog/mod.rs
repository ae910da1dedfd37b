//! What one incarnation's objects add up to. Nothing here does I/O.

mod read;
mod segments;

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};

pub use self::segments::Segments;
use crate::envelope::{hex, sha256};
use crate::layout::Layout;
use crate::{BackupId, Damage, Error, Incarnation, Lineage, Lsn, Manifest, Point, Progress, Segment, SegmentName};

/// A restore unpacks every backup of a chain, and retention can remove none of them before the last.
const LONGEST_CHAIN: usize = 200;
const OLDEST_CHAIN_DAYS: i64 = 35;
const FIRST_INCREMENTAL_MAJOR: u32 = 17;
const UNRESTORABLE: &str = "it could not be restored";

#[derive(Clone, Debug)]
pub struct Catalog {
    pub incarnation: Incarnation,
    /// The one that the cluster has adopted.
    pub lineage: Lineage,
    /// The newest on that lineage.
    pub progress: Option<Progress>,
    /// The segments that are stored under the names that the lineage gives them.
    pub wal: Segments,
    /// Those that are stored, and left out of `wal` because they are known to be damaged.
    pub(crate) damaged_wal: Segments,
    /// In the order of their ends, usable or not.
    pub manifests: Vec<Manifest>,
    /// Backups whose manifest cannot be read, or whose parts an audit or a drill has found wanting.
    pub broken: BTreeMap<BackupId, Error>,
    /// Parts without a manifest: backups under way, failed, or half removed.
    pub(crate) drafts: Vec<BackupId>,
    /// The public keys of the identities at hand.
    pub(crate) keys: Vec<String>,
    /// Those of them that a new backup is encrypted to.
    pub(crate) recipients: Vec<String>,
    pub(crate) wal_bytes: u64,
}

/// Why a backup cannot be restored.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Flaw {
    /// It holds changes that a failover abandoned.
    OffLineage,
    MissingWal(SegmentName),
    /// It, or a backup that it builds on, is missing or damaged.
    Broken(Error),
    /// No key at hand opens this backup of its chain. It is otherwise sound.
    WrongKey(BackupId),
}

/// Every instant in it can be restored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    pub from: Timestamp,
    /// The primary's last mark. The archive may hold later commits.
    pub until: Option<Timestamp>,
}

/// The need for a full backup.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Want {
    /// Ten hexadecimal digits, which stay the same until a backup is made.
    pub token: String,
    pub reason: String,
}

impl Catalog {
    pub fn manifest(&self, id: &BackupId) -> Option<&Manifest> {
        self.manifests.iter().find(|manifest| manifest.id == *id)
    }

    /// Counts on it no more.
    pub(crate) fn condemn(&mut self, damage: &Damage) {
        match damage {
            Damage::Backup(id) if self.manifest(id).is_some() => {
                let error = Error::damaged(&Layout(&self.incarnation.id).parts(id), UNRESTORABLE);
                self.broken.entry(id.clone()).or_insert(error);
            }
            Damage::Segment(name) if self.lineage.name_of(name.segment) == *name && self.wal.contains(name.segment) => {
                self.wal.remove(name.segment);
                self.damaged_wal.insert(name.segment);
            }
            Damage::Backup(_) | Damage::Segment(_) => {}
        }
    }

    /// Whether it, or a backup that it builds on, is damaged or has lost an object.
    pub(crate) fn is_broken(&self, id: &BackupId) -> bool {
        let flaw = self.manifest(id).and_then(|manifest| self.flaw(manifest));
        self.broken.contains_key(id) || matches!(flaw, Some(Flaw::Broken(_)))
    }

    /// Of every backup, even one whose manifest cannot be read.
    pub fn ids(&self) -> impl Iterator<Item = &BackupId> {
        let unreadable = self.broken.keys().filter(|id| self.manifest(id).is_none());
        self.manifests.iter().map(|manifest| &manifest.id).chain(unreadable)
    }

    /// The backup that began last, usable or not.
    pub fn newest(&self) -> Option<&BackupId> {
        self.ids().max_by_key(|id| self.manifest(id).map_or(id.begun(), |manifest| manifest.started))
    }

    /// Whether the WAL between these points is on the lineage, and stored.
    pub fn covers(&self, start: Point, end: Point) -> bool {
        self.flaw_in_wal(start, end).is_none()
    }

    fn flaw_in_wal(&self, start: Point, end: Point) -> Option<Flaw> {
        if ![start, end].iter().all(|point| self.lineage.contains(point.timeline, point.lsn)) {
            return Some(Flaw::OffLineage);
        }
        let first = start.lsn.segment();
        let gap = self.wal.run_end(first).map_or(first, Segment::next);
        (gap <= end.lsn.last_segment().max(first)).then(|| Flaw::MissingWal(self.lineage.name_of(gap)))
    }

    /// A backup and those of its ancestors that are there, newest first. A parent ends before its child.
    pub(crate) fn ancestry<'a>(&'a self, manifest: &'a Manifest) -> impl Iterator<Item = &'a Manifest> {
        let parent = |child: &&'a Manifest| {
            let (id, before) = (child.parent.as_ref()?, self.manifests.partition_point(|m| m.end.lsn <= child.end.lsn));
            self.manifests[..before].iter().rev().find(|manifest| manifest.id == *id)
        };
        std::iter::successors(Some(manifest), parent).take(self.manifests.len() + 1)
    }

    /// What a restore of this backup unpacks, the full one first.
    pub fn chain<'a>(&'a self, manifest: &'a Manifest) -> Option<Vec<&'a Manifest>> {
        let mut chain: Vec<_> = self.ancestry(manifest).collect();
        chain.reverse();
        chain.first()?.parent.is_none().then_some(chain)
    }

    pub fn flaw(&self, manifest: &Manifest) -> Option<Flaw> {
        let ancestry: Vec<_> = self.ancestry(manifest).collect();
        let lost = ancestry.last().and_then(|oldest| oldest.parent.as_ref());
        let broken = ancestry.iter().map(|link| &link.id).chain(lost).find_map(|id| self.broken.get(id).cloned());
        let broken = broken.or(lost.map(|id| Error::missing(&Layout(&self.incarnation.id).manifest(id))));
        (broken.map(Flaw::Broken))
            .or_else(|| self.flaw_in_wal(manifest.start, manifest.end))
            .or_else(|| ancestry.iter().find(|link| !self.opens(link)).map(|link| Flaw::WrongKey(link.id.clone())))
    }

    fn opens(&self, manifest: &Manifest) -> bool {
        manifest.recipients.is_empty() || manifest.recipients.iter().any(|key| self.keys.contains(key))
    }

    fn has_every_key(&self, manifest: &Manifest) -> bool {
        self.recipients.iter().all(|key| manifest.recipients.contains(key))
    }

    /// Why this backup cannot be restored, for users.
    pub fn objection(&self, id: &BackupId) -> Option<Error> {
        let layout = Layout(&self.incarnation.id);
        let Some(manifest) = self.manifest(id) else {
            return Some(self.broken.get(id).cloned().unwrap_or_else(|| Error::missing(&layout.manifest(id))));
        };
        Some(match self.flaw(manifest)? {
            Flaw::OffLineage => Error::Impossible(format!(
                "backup {id} holds changes that a failover abandoned, and cannot be restored. Choose another"
            )),
            Flaw::MissingWal(name) if self.damaged_wal.contains(name.segment) => {
                Error::damaged(&layout.segment(name), UNRESTORABLE)
            }
            Flaw::MissingWal(name) => Error::missing(&layout.segment(name)),
            Flaw::Broken(error) => error,
            Flaw::WrongKey(link) => {
                let keys = self.manifest(&link).map(|link| link.recipients.join(" or ")).unwrap_or_default();
                Error::WrongKey { object: format!("backup {link} (for {keys})") }
            }
        })
    }

    /// Oldest first.
    pub fn usable(&self) -> impl DoubleEndedIterator<Item = &Manifest> {
        self.manifests.iter().filter(|manifest| self.flaw(manifest).is_none())
    }

    /// The last whole segment that replay from this backup can reach.
    pub(crate) fn reach(&self, manifest: &Manifest) -> Segment {
        let first = manifest.start.lsn.segment();
        self.wal.run_end(first).unwrap_or(first)
    }

    /// How far the archive is known to reach, whatever gaps it has.
    pub(crate) fn end(&self) -> Option<Lsn> {
        self.wal.last().map(Segment::end).max(self.progress.map(|progress| progress.through))
    }

    /// Gaps beyond the progress do not count: segments are uploaded side by side. A later backup that no key
    /// opens stands for the WAL around it.
    pub(crate) fn reaches_end(&self, manifest: &Manifest) -> bool {
        let end = self.progress.map(|progress| progress.through.segment().start().last_segment()).or(self.wal.last());
        let end = end.max(self.damaged_wal.last());
        let mut later = self.manifests.iter().rev().take_while(|later| later.end.lsn > manifest.end.lsn);
        Some(self.reach(manifest)) >= end && later.all(|later| self.opens(later))
    }

    /// Unset if no backup reaches the end of the archive.
    pub fn window(&self) -> Option<Window> {
        let from =
            self.usable().filter(|manifest| self.reaches_end(manifest)).map(|manifest| manifest.finished).min()?;
        Some(Window { from, until: self.progress.and_then(|progress| progress.time).map(|time| time.max(from)) })
    }

    pub fn want(&self) -> Option<Want> {
        const GAP: &str = "the archived WAL has a gap that no backup follows";
        let newest = self.newest();
        let reason = match newest.map(|id| self.manifest(id).map(|manifest| self.flaw(manifest))) {
            Some(None | Some(Some(Flaw::Broken(_)))) => "the newest backup is damaged",
            _ if self.window().is_some() => {
                // Were that key lost again, only this backup would show that WAL was written under it.
                self.usable().next_back().filter(|newest| !self.has_every_key(newest))?;
                "a key has been added since the last backup"
            }
            None => "there is no backup yet",
            Some(Some(None | Some(Flaw::MissingWal(_)))) => GAP,
            Some(Some(Some(Flaw::OffLineage))) if self.usable().next().is_some() => GAP,
            Some(Some(Some(Flaw::OffLineage))) => "the newest backup holds changes that a failover abandoned",
            Some(Some(Some(Flaw::WrongKey(_)))) => "no key in encryptionSecret opens the newest backup",
        };
        let Incarnation { id, created, .. } = &self.incarnation;
        let occasion = format!("{id} {created} {}", newest.map_or("", BackupId::as_str));
        Some(Want { token: hex(&sha256(occasion.as_bytes())[..5]), reason: reason.to_owned() })
    }

    /// The backup to take an incremental one against, or why the next must be full.
    pub fn parent(&self, now: Timestamp) -> Result<&Manifest, String> {
        if self.incarnation.major < FIRST_INCREMENTAL_MAJOR {
            return Err(format!("incremental backups need PostgreSQL {FIRST_INCREMENTAL_MAJOR} or later"));
        }
        let Some(parent) = self.usable().rfind(|manifest| self.reaches_end(manifest)) else {
            return Err(self.want().map(|want| want.reason).unwrap_or_default());
        };
        let chain: Vec<_> = self.ancestry(parent).collect();
        let oldest = SignedDuration::from_hours(24 * OLDEST_CHAIN_DAYS);
        if chain.len() >= LONGEST_CHAIN {
            Err(format!("a chain has at most {LONGEST_CHAIN} backups"))
        } else if chain.iter().any(|link| now.duration_since(link.finished) > oldest) {
            Err(format!("the last full backup is over {OLDEST_CHAIN_DAYS} days old"))
        } else if !chain.iter().all(|link| self.has_every_key(link)) {
            Err("a key has been added since the last full backup".to_owned())
        } else {
            Ok(parent)
        }
    }

    /// Of WAL and backups.
    pub fn stored_bytes(&self) -> u64 {
        self.manifests.iter().fold(self.wal_bytes, |sum, manifest| sum.saturating_add(manifest.stored_bytes))
    }
}
