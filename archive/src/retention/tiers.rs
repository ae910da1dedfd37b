//! Chooses the backups that outlast the window: one for each recent day, week, month and year, and those on hold.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use jiff::tz::TimeZone;

use crate::{BackupId, Catalog, Flaw};

/// The default keeps nothing beyond the window.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Keep {
    /// For how many periods of each kind. Only those that have a backup count.
    pub periods: BTreeMap<Period, usize>,
    /// Each is an id, or stands for every backup of that name.
    pub held: BTreeSet<String>,
}

/// Of the calendar in UTC. A week begins on Monday.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Period {
    Year,
    Month,
    Week,
    Day,
}

/// Why a backup is kept. The reason that lasts longest comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tier {
    Held,
    FirstOf(Period),
}

/// Names a period, in their order.
type Key = (i16, i16);

impl Period {
    fn around(self, time: Timestamp) -> Key {
        let date = TimeZone::UTC.to_datetime(time).date();
        match self {
            Self::Year => (date.year(), 0),
            Self::Month => (date.year(), date.month().into()),
            Self::Week => (date.iso_week_date().year(), date.iso_week_date().week().into()),
            Self::Day => (date.year(), date.day_of_year()),
        }
    }

    /// The newest periods, each with its first full backup, or else its first.
    fn firsts<'a>(self, count: usize, backups: &[Candidate<'a>]) -> BTreeMap<Key, &'a BackupId> {
        let all: BTreeMap<_, _> = backups.iter().rev().map(|backup| (self.around(backup.started), backup.id)).collect();
        all.into_iter().rev().take(count).collect()
    }
}

/// The better one sorts first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Candidate<'a> {
    is_incremental: bool,
    started: Timestamp,
    id: &'a BackupId,
    is_sound: bool,
}

impl<'a> Candidate<'a> {
    fn of(catalog: &Catalog, id: &'a BackupId) -> Option<Self> {
        let Some(manifest) = catalog.manifest(id) else {
            return Some(Self { is_incremental: false, started: id.begun(), id, is_sound: false });
        };
        let (flaw, is_incremental) = (catalog.flaw(manifest), manifest.parent.is_some());
        (flaw != Some(Flaw::OffLineage)).then_some(Self {
            is_incremental,
            started: manifest.started,
            id,
            is_sound: flaw.is_none(),
        })
    }
}

#[derive(Debug, Default)]
pub struct Choice {
    pub tiers: BTreeMap<BackupId, BTreeSet<Tier>>,
    /// The holds that name no backup.
    pub unmatched: Vec<String>,
    /// For each kind: the periods that have their backup, and whether those are as many as were asked for.
    filled: Vec<(Period, BTreeSet<Key>, bool)>,
}

impl Choice {
    pub fn of<'a>(catalogs: impl Iterator<Item = &'a Catalog> + Clone, keep: &Keep) -> Self {
        let mut choice = Self::default();
        let candidates = |catalog: &'a Catalog| catalog.ids().filter_map(|id| Candidate::of(catalog, id));
        let mut mendable: Vec<_> = catalogs.clone().flat_map(candidates).collect();
        mendable.sort();
        // An object or a key that is missing today may be put back, so such a backup keeps its place beside a sound one.
        let sound: Vec<_> = mendable.iter().copied().filter(|backup| backup.is_sound).collect();
        for (&period, &count) in &keep.periods {
            let firsts = period.firsts(count, &mendable);
            for id in firsts.values().chain(period.firsts(count, &sound).values()) {
                choice.tiers.entry((*id).clone()).or_default().insert(Tier::FirstOf(period));
            }
            choice.filled.push((period, firsts.keys().copied().collect(), firsts.len() == count));
        }
        for hold in &keep.held {
            let named =
                catalogs.clone().flat_map(|catalog| &catalog.manifests).filter(|manifest| manifest.name == *hold);
            let by_id = catalogs.clone().flat_map(Catalog::ids).filter(|id| id.as_str() == hold);
            let held: Vec<_> = named.map(|manifest| &manifest.id).chain(by_id).collect();
            choice.unmatched.extend(held.is_empty().then(|| hold.clone()));
            held.into_iter().for_each(|id| _ = choice.tiers.entry(id.clone()).or_default().insert(Tier::Held));
        }
        choice
    }

    /// Whether a backup of this time would be kept if there were one. Someone may have deleted it.
    pub fn lacks(&self, time: Timestamp) -> bool {
        self.filled.iter().any(|(period, filled, is_full)| {
            let key = period.around(time);
            !filled.contains(&key) && (!is_full || filled.first().is_some_and(|oldest| *oldest < key))
        })
    }
}
