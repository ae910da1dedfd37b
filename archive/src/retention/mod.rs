//! Decides what neither the window nor the tiers need. Nothing here does I/O.

#[cfg(test)]
mod tests;
mod tiers;

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};

pub use self::tiers::{Choice, Keep, Period, Tier};
use crate::{BackupId, Catalog, Flaw, Manifest, Segment, Segments};

/// A draft that has been written to this recently is a backup under way.
const RUNNING: SignedDuration = SignedDuration::from_hours(1);
/// What has no manifest, and has not been written to for this long, has been abandoned.
pub const ABANDONED: SignedDuration = SignedDuration::from_hours(24);

/// What one incarnation holds.
#[derive(Clone, Debug)]
pub struct Holding {
    pub catalog: Catalog,
    /// Each with the time of its last write.
    pub drafts: Vec<(BackupId, Timestamp)>,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Verdict {
    /// Children come before their parents.
    pub backups: Vec<BackupId>,
    pub drafts: Vec<BackupId>,
    /// The segments before this go, on every timeline.
    pub wal_before: Option<Segment>,
    /// The backups that stay only for a tier.
    pub tiered: BTreeSet<BackupId>,
    /// Their own WAL, which stays too.
    pub tiered_wal: Segments,
    /// The rest of the incarnation goes too.
    pub everything: bool,
    /// The backups on whose soundness the verdict rests.
    pub relies_on: Vec<BackupId>,
}

impl Verdict {
    pub fn removes(&self, segment: Segment) -> bool {
        self.wal_before.is_some_and(|first| segment < first) && !self.tiered_wal.contains(segment)
    }

    /// Takes out what the chosen backups need.
    fn spare(&mut self, catalog: &Catalog, choice: &Choice) {
        let chosen = || catalog.ids().filter(|id| choice.tiers.contains_key(*id));
        let links = || chosen().filter_map(|id| catalog.manifest(id)).flat_map(|manifest| catalog.ancestry(manifest));
        let parents = links().filter_map(|link| link.parent.as_ref());
        let needed: BTreeSet<&BackupId> = chosen().chain(parents).collect();
        self.tiered = self.backups.extract_if(.., |id| needed.contains(id)).collect();
        // A manifest that is lost or damaged may yet be put back.
        let unread = || needed.iter().copied().filter(|id| catalog.manifest(id).is_none());
        self.tiered.extend(unread().cloned());
        self.drafts.retain(|id| !needed.contains(id));
        let own = links().flat_map(|link| link.start.lsn.segment().0..=link.end.lsn.segment().0).map(Segment);
        self.tiered_wal = own.chain(unread().flat_map(|id| wal_around(catalog, id))).collect();
        self.relies_on
            .extend(catalog.usable().map(|manifest| &manifest.id).filter(|id| choice.tiers.contains_key(*id)).cloned());
    }
}

/// What is stored between the backups before and after this one.
fn wal_around<'a>(catalog: &'a Catalog, id: &BackupId) -> impl Iterator<Item = Segment> + use<'a> {
    let starts = |is_later: bool| {
        let those = catalog.manifests.iter().filter(move |manifest| (manifest.id > *id) == is_later);
        those.map(|manifest| manifest.start.lsn.segment())
    };
    let (before, after) = (starts(false).max(), starts(true).min());
    catalog.wal.iter().filter(move |segment| Some(*segment) >= before && after.is_none_or(|after| *segment < after))
}

/// One verdict for each incarnation of a line of descent, the current one first, such that every instant since
/// `cutoff` stays restorable, and so do the chosen backups.
pub fn decide(descent: &[Holding], choice: &Choice, cutoff: Timestamp, now: Timestamp) -> Vec<Verdict> {
    let newest_good = descent.iter().position(|holding| holding.catalog.usable().next().is_some());
    // An incarnation is found through its successors.
    let last_chosen = descent.iter().rposition(|holding| holding.catalog.ids().any(|id| choice.tiers.contains_key(id)));
    let mut verdicts: Vec<Verdict> = Vec::new();
    let mut expired = false;
    for (index, holding) in descent.iter().enumerate() {
        let ended = index.checked_sub(1).map(|successor| descent[successor].catalog.incarnation.created);
        expired |= ended.is_some_and(|ended| ended <= cutoff) && newest_good.is_some_and(|good| good < index);
        let mut verdict = if expired { remove_all(holding) } else { thin_out(holding, cutoff, now) };
        if expired && Some(index) <= last_chosen {
            (verdict.everything, verdict.wal_before) = (false, Some(Segment(u64::MAX)));
        }
        verdict.spare(&holding.catalog, choice);
        if newest_good == Some(index) {
            verdict.relies_on.extend(holding.catalog.usable().next_back().map(|manifest| manifest.id.clone()));
        }
        verdicts.push(verdict);
    }
    verdicts
}

fn remove_all(holding: &Holding) -> Verdict {
    let backups = children_first(&holding.catalog, |_| true);
    let drafts = holding.drafts.iter().map(|(id, _)| id.clone()).collect();
    Verdict { backups, drafts, everything: true, ..Verdict::default() }
}

fn thin_out(holding: &Holding, cutoff: Timestamp, now: Timestamp) -> Verdict {
    let Holding { catalog, drafts } = holding;
    let idle_for = |limit| drafts.iter().filter(move |(_, written)| now.duration_since(*written) >= limit);
    let abandoned = idle_for(ABANDONED).map(|(id, _)| id.clone()).collect();
    // A backup under way builds on what was newest when it began, and needs the WAL from then on.
    let running = drafts.iter().filter(|(_, written)| now.duration_since(*written) < RUNNING);
    let cutoff = running.map(|(id, _)| id.begun()).fold(cutoff, Timestamp::min);

    // The window opens with the last backup before it. A key that is missing today may be back tomorrow, so the
    // last of those that only lack their key stays as well.
    let before = || catalog.manifests.iter().rev().filter(|manifest| manifest.finished <= cutoff);
    let anchor = before().find(|manifest| catalog.flaw(manifest).is_none());
    let locked = before().find(|manifest| matches!(catalog.flaw(manifest), None | Some(Flaw::WrongKey(_))));
    let Some(locked) = locked.filter(|_| catalog.usable().next().is_some()) else {
        return Verdict { drafts: abandoned, ..Verdict::default() };
    };
    let within = catalog.manifests.iter().filter(|manifest| manifest.finished > cutoff);
    let kept: Vec<&Manifest> =
        within.chain(anchor).chain([locked]).flat_map(|manifest| catalog.ancestry(manifest)).collect();
    let mut ids: BTreeSet<&BackupId> = kept.iter().map(|manifest| &manifest.id).collect();
    // A manifest that cannot be read may yet be put back.
    let oldest = kept.iter().map(|manifest| manifest.started).min();
    let unreadable = catalog.broken.keys().filter(|id| catalog.manifest(id).is_none() && Some(id.begun()) >= oldest);
    ids.extend(unreadable.chain(kept.iter().filter_map(|manifest| manifest.parent.as_ref())));
    Verdict {
        backups: children_first(catalog, |id| !ids.contains(id)),
        drafts: abandoned,
        wal_before: kept.iter().map(|manifest| manifest.start.lsn.segment()).min(),
        relies_on: anchor.into_iter().chain([locked]).map(|manifest| manifest.id.clone()).collect(),
        ..Verdict::default()
    }
}

/// One whose manifest cannot be read comes last, since it may be anyone's parent.
fn children_first(catalog: &Catalog, doomed: impl Fn(&BackupId) -> bool) -> Vec<BackupId> {
    let mut ids: Vec<BackupId> = catalog.ids().filter(|id| doomed(id)).cloned().collect();
    ids.sort_by_cached_key(|id| {
        std::cmp::Reverse(catalog.manifest(id).map(|manifest| catalog.ancestry(manifest).count()))
    });
    ids
}
