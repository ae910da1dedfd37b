//! What people are shown of the backups of an incarnation, and of those whose place it took.

use std::collections::BTreeSet;

use jiff::Timestamp;

use crate::retention::Choice;
use crate::{Catalog, IncarnationId, Keep, Manifest, Tier};

/// These go into the cluster's status.
const MOST_BACKUPS: usize = 30;
const MOST_TIERED: usize = 120;
const MOST_WINDOWS: usize = 10;

/// Each list has the newest first.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Holdings {
    /// The windows of earlier incarnations.
    pub earlier: Vec<(IncarnationId, Timestamp, Timestamp)>,
    /// Of those that are usable, the newest, and then those whose tiers keep them longest.
    pub backups: Vec<(Manifest, BTreeSet<Tier>)>,
    /// The holds that name no backup.
    pub unmatched_holds: Vec<String>,
}

impl Holdings {
    /// `catalogs` begins with the current incarnation's.
    pub(crate) fn of(catalogs: &[Catalog], keep: &Keep) -> Self {
        let window = |catalog: &Catalog| {
            let window = catalog.window()?;
            Some((catalog.incarnation.id.clone(), window.from, window.until.unwrap_or(window.from)))
        };
        let choice = Choice::of(catalogs.iter(), keep);
        let usable = catalogs.iter().flat_map(|catalog| catalog.usable().rev());
        let mut backups: Vec<_> = usable
            .map(|manifest| (manifest.clone(), choice.tiers.get(&manifest.id).cloned().unwrap_or_default()))
            .collect();
        let mut older = backups.split_off(backups.len().min(MOST_BACKUPS));
        older.retain(|(_, tiers)| !tiers.is_empty());
        older.sort_by_key(|(_, tiers)| tiers.first().copied());
        older.truncate(MOST_TIERED);
        older.sort_by_key(|(manifest, _)| std::cmp::Reverse(manifest.finished));
        backups.append(&mut older);
        let earlier = catalogs.iter().skip(1).filter_map(window).take(MOST_WINDOWS).collect();
        Self { earlier, backups, unmatched_holds: choice.unmatched }
    }
}
