//! Which ordinals a cluster's instances have.
//!
//! A cluster has an **index** for each of `spec.instances`, not always the first few, since scaling down spares the
//! primary. An instance's last digit is its index: `shop-2` is replaced by `shop-12`, and that by `shop-22`. With a name
//! of its own, a replacement needs no pod on a lost node to be deleted by force, and can never be mistaken for the
//! instance that comes back. A restore in place moves all indexes on at once, past a **boundary**.

use std::collections::BTreeSet;

use howdah_crds::backup_status::{InPlaceStatus, Stage};
use howdah_crds::cluster::MAX_INSTANCES;
use howdah_crds::names;

use super::kind::Kind;
use super::labels::SET_ASIDE_LABEL;
use super::snapshot::Snapshot;
use super::stored::Stored;

const STRIDE: usize = 10;
const _: () = assert!(MAX_INSTANCES < STRIDE);

/// Counts from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Index(pub usize);

impl Index {
    pub fn of(ordinal: usize) -> Self {
        Self(ordinal % STRIDE)
    }

    /// The ordinal of the next replacement. It passes over what is left of earlier instances.
    pub fn next(self, snapshot: &Snapshot) -> usize {
        let used =
            ordinals(snapshot).into_iter().chain(reported(snapshot)).filter(|ordinal| Self::of(*ordinal) == self);
        used.max().unwrap_or(self.0).saturating_add(STRIDE)
    }

    /// The instance to make again, when both its PVC and its StatefulSet have been deleted.
    pub(super) fn last(self, snapshot: &Snapshot) -> usize {
        let here = |ordinal: &usize| Self::of(*ordinal) == self && !is_out(snapshot, *ordinal);
        let last = reported(snapshot).filter(here).max();
        let first = || Some(floor(snapshot) + self.0).filter(here).unwrap_or_else(|| self.next(snapshot));
        last.or_else(|| ordinals(snapshot).into_iter().rfind(here)).unwrap_or_else(first)
    }
}

/// The names of the instances just before and after this one at its index.
pub fn neighbours(cluster: &str, ordinal: usize) -> Vec<String> {
    let near = [
        ordinal.checked_sub(2 * STRIDE),
        ordinal.checked_sub(STRIDE),
        Some(ordinal + STRIDE),
        Some(ordinal + 2 * STRIDE),
    ];
    near.into_iter().flatten().map(|ordinal| names::instance(cluster, ordinal)).collect()
}

fn number(stored: i64) -> usize {
    u32::try_from(stored).map_or(0, |number| number as usize)
}

/// The instances that are to run have higher ordinals than this.
pub fn floor(snapshot: &Snapshot) -> usize {
    let restore = snapshot.status.restore.as_ref();
    let restore = restore.filter(|restore| matches!(restore.stage, Stage::Restoring | Stage::Opening));
    restore.map(|restore| restore.boundary).or(snapshot.status.retired_below).map_or(0, number)
}

/// A restore in place has founded another incarnation in this instance's place.
pub fn is_replaced(snapshot: &Snapshot, ordinal: usize) -> bool {
    let pvc = snapshot.own(&Kind::PersistentVolumeClaim.named(names::instance(&snapshot.name, ordinal)));
    ordinal < snapshot.status.retired_below.map_or(0, number)
        || pvc.is_some_and(|pvc| pvc.label(SET_ASIDE_LABEL).is_some())
}

/// The instance is of another incarnation than the one that is to run.
pub(super) fn is_out(snapshot: &Snapshot, ordinal: usize) -> bool {
    let is_beyond = |restore: &InPlaceStatus| {
        matches!(restore.stage, Stage::Stopping | Stage::Returning) && ordinal > number(restore.boundary)
    };
    ordinal < floor(snapshot)
        || is_replaced(snapshot, ordinal)
        || snapshot.status.restore.as_ref().is_some_and(is_beyond)
}

/// Above every ordinal in use, and those of the replacements which may just have begun.
pub fn boundary(snapshot: &Snapshot, successors: impl Iterator<Item = usize>) -> usize {
    let highest = ordinals(snapshot).into_iter().chain(reported(snapshot)).chain(successors).max();
    (highest.unwrap_or(0).max(floor(snapshot)) / STRIDE + 1) * STRIDE
}

/// Of the instances that have any object.
pub(super) fn ordinals(snapshot: &Snapshot) -> BTreeSet<usize> {
    let own = snapshot.objects.iter().filter(|(_, object)| snapshot.owns(Stored(object)));
    let instances = own.filter_map(|(key, _)| match key.kind {
        Kind::Pod => key.name.strip_suffix("-0"),
        Kind::PersistentVolumeClaim | Kind::StatefulSet => Some(key.name.as_str()),
        _ => None,
    });
    let ordinals = instances.filter_map(|name| names::ordinal(&snapshot.name, name));
    ordinals.filter(|ordinal| Index::of(*ordinal) != Index(0)).collect()
}

fn reported(snapshot: &Snapshot) -> impl Iterator<Item = usize> {
    snapshot.status.instances.iter().filter_map(|instance| names::ordinal(&snapshot.name, &instance.name))
}
