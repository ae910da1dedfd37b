//! Which instances make up a cluster.
//!
//! A cluster has a **seat** for each of `spec.instances`. An instance's last digit is its seat: `shop-2` is replaced by
//! `shop-12`, and that by `shop-22`. With a name of its own, a replacement needs no pod on a lost node to be deleted by
//! force, and can never be mistaken for the instance that comes back. A restore in place moves all
//! seats on at once, past a **boundary**.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use howdah_crds::backup_status::Stage;
use howdah_crds::cluster::MAX_INSTANCES;
use howdah_crds::names;
use howdah_quorum::Record;

use crate::kind::Kind;
use crate::objects::workload::SET_ASIDE_LABEL;
use crate::snapshot::{Instance, Snapshot};

const STRIDE: usize = 10;
const _: () = assert!(MAX_INSTANCES < STRIDE);

/// Counts from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Seat(pub usize);

impl Seat {
    pub fn of(ordinal: usize) -> Self {
        Self(ordinal % STRIDE)
    }

    /// The ordinal of the next replacement. It passes over what is left of earlier instances.
    pub fn next(self, snapshot: &Snapshot) -> usize {
        let used = ordinals(snapshot).into_iter().chain(reported(snapshot)).filter(|it| Self::of(*it) == self);
        used.max().unwrap_or(self.0).saturating_add(STRIDE)
    }

    /// The instance to make again, when both its claim and its StatefulSet have been deleted.
    fn last(self, snapshot: &Snapshot) -> usize {
        let here = |ordinal: &usize| Self::of(*ordinal) == self && !is_out(snapshot, *ordinal);
        let last = reported(snapshot).filter(here).max();
        let first = || Some(floor(snapshot) + self.0).filter(here).unwrap_or_else(|| self.next(snapshot));
        last.or_else(|| ordinals(snapshot).into_iter().rfind(here)).unwrap_or_else(first)
    }
}

fn number(stored: i64) -> usize {
    u32::try_from(stored).map_or(0, |number| number as usize)
}

/// The instances that are to run have higher ordinals than this.
pub fn floor(snapshot: &Snapshot) -> usize {
    let restore = snapshot.status.restore.as_ref().filter(|it| matches!(it.stage, Stage::Restoring | Stage::Opening));
    restore.map(|restore| restore.boundary).or(snapshot.status.retired_below).map_or(0, number)
}

/// A restore in place has founded another incarnation in this instance's place.
pub fn is_replaced(snapshot: &Snapshot, ordinal: usize) -> bool {
    let claim = snapshot.own(&Kind::PersistentVolumeClaim.named(names::instance(&snapshot.name, ordinal)));
    ordinal < snapshot.status.retired_below.map_or(0, number)
        || claim.is_some_and(|claim| !claim["metadata"]["labels"][SET_ASIDE_LABEL].is_null())
}

/// The instance is of another incarnation than the one that is to run.
fn is_out(snapshot: &Snapshot, ordinal: usize) -> bool {
    let restore = snapshot.status.restore.as_ref().filter(|it| matches!(it.stage, Stage::Stopping | Stage::Returning));
    ordinal < floor(snapshot)
        || is_replaced(snapshot, ordinal)
        || restore.is_some_and(|it| ordinal > number(it.boundary))
}

/// Above every ordinal in use, and that of any replacement which may just have begun.
pub fn boundary(snapshot: &Snapshot) -> usize {
    let lost = occupants(snapshot).into_iter().filter(|instance| instance.lost_since.is_some());
    let successors = lost.map(|instance| Seat::of(instance.ordinal).next(snapshot));
    let highest = ordinals(snapshot).into_iter().chain(reported(snapshot)).chain(successors).max();
    (highest.unwrap_or(0).max(floor(snapshot)) / STRIDE + 1) * STRIDE
}

/// Every instance that has any object, of whichever incarnation.
pub fn everyone_ever(snapshot: &Snapshot) -> Vec<Instance<'_>> {
    ordinals(snapshot).into_iter().map(|ordinal| snapshot.instance(ordinal)).collect()
}

/// Of the instances that have any object.
fn ordinals(snapshot: &Snapshot) -> BTreeSet<usize> {
    let own = snapshot.objects.iter().filter(|(_, object)| snapshot.owns(object));
    let instances = own.filter_map(|(key, _)| match key.kind {
        Kind::Pod => key.name.strip_suffix("-0"),
        Kind::PersistentVolumeClaim | Kind::StatefulSet => Some(key.name.as_str()),
        _ => None,
    });
    instances.filter_map(|name| names::ordinal(&snapshot.name, name)).filter(|it| Seat::of(*it) != Seat(0)).collect()
}

fn reported(snapshot: &Snapshot) -> impl Iterator<Item = usize> {
    snapshot.status.instances.iter().filter_map(|instance| names::ordinal(&snapshot.name, &instance.name))
}

/// Every instance but those that have been removed. Their pods and claims linger for as long as a lost Node does.
pub fn occupants(snapshot: &Snapshot) -> Vec<Instance<'_>> {
    let stays = |it: &Instance| it.claim.is_some() && !it.claim_is_deleted() || it.set.is_some();
    let mut occupants = everyone_ever(snapshot);
    occupants.retain(|instance| stays(instance) && !is_out(snapshot, instance.ordinal));
    for seat in (1..=MAX_INSTANCES).map(Seat) {
        if occupants.iter().all(|instance| Seat::of(instance.ordinal) != seat) {
            occupants.push(snapshot.instance(seat.last(snapshot)));
        }
    }
    occupants
}

/// The occupants of the seats that a cluster of this size does not have.
pub fn beyond(snapshot: &Snapshot, seats: usize) -> impl Iterator<Item = Instance<'_>> {
    occupants(snapshot).into_iter().filter(move |instance| Seat::of(instance.ordinal) > Seat(seats))
}

pub fn is_listed(record: &Record, instance: &Instance) -> bool {
    record.claim.voters.iter().any(|voter| voter.instance.0 == instance.name)
}

/// The holder of each seat, and their rivals. A voter holds its seat. Where there is none, a replacement holds it once
/// it has a turn and a node, and the old instance until then.
pub fn assign<'a>(
    snapshot: &'a Snapshot,
    seats: usize,
    record: Option<&Record>,
) -> (Vec<Instance<'a>>, Vec<Instance<'a>>) {
    let primary = record.and_then(|record| record.primary.as_ref());
    let mut occupants = occupants(snapshot);
    occupants.retain(|instance| Seat::of(instance.ordinal) <= Seat(seats));
    occupants.sort_by_key(|instance| {
        let leads = primary.is_some_and(|primary| primary.instance.0 == instance.name);
        let votes = record.is_some_and(|record| is_listed(record, instance)).then_some(instance.ordinal);
        let clones = instance.has_turn() && instance.node().is_some();
        (Seat::of(instance.ordinal), Reverse((leads, votes, clones)), instance.ordinal)
    });
    let mut seated = BTreeSet::new();
    occupants.into_iter().partition(|instance| seated.insert(Seat::of(instance.ordinal)))
}
