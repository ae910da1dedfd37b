//! Which instances make up a cluster.
//!
//! A cluster has a **seat** for each of `spec.instances`, not always the first few, since scaling down spares the
//! primary. An instance's last digit is its seat: `shop-2` is replaced by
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

/// The names of the instances just before and after this one in its seat.
pub fn neighbours(cluster: &str, instance: &str) -> Vec<String> {
    let ordinal = names::ordinal(cluster, instance).unwrap_or(0);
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

/// Above every ordinal in use, and those of the replacements which may just have begun.
pub fn boundary(snapshot: &Snapshot, successors: impl Iterator<Item = usize>) -> usize {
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

fn stays(instance: &Instance) -> bool {
    instance.claim.is_some() && !instance.claim_is_deleted() || instance.set.is_some()
}

/// Every instance but those that have been removed. Their pods and claims linger for as long as a lost Node does.
pub fn occupants(snapshot: &Snapshot) -> Vec<Instance<'_>> {
    let mut occupants = everyone_ever(snapshot);
    occupants.retain(|instance| stays(instance) && !is_out(snapshot, instance.ordinal));
    for seat in (1..=MAX_INSTANCES).map(Seat) {
        if occupants.iter().all(|instance| Seat::of(instance.ordinal) != seat) {
            occupants.push(snapshot.instance(seat.last(snapshot)));
        }
    }
    occupants
}

pub fn is_listed(record: &Record, instance: &Instance) -> bool {
    record.claim.voters.iter().any(|voter| voter.instance.0 == instance.name)
}

/// The holder of each seat, and their rivals. A voter holds its seat. Where there is none, a replacement holds it once
/// it has a turn and a node, and the old instance until then. The occupants of the seats that the cluster can best do
/// without are rivals too.
pub fn assign<'a>(
    snapshot: &'a Snapshot,
    seats: usize,
    record: Option<&Record>,
) -> (Vec<Instance<'a>>, Vec<Instance<'a>>) {
    let leader = record.and_then(|it| it.primary.as_ref().map(|primary| &primary.instance).or(it.founder.as_ref()));
    let leads = |instance: &Instance| leader.is_some_and(|leader| leader.0 == instance.name);
    let votes = |instance: &Instance| record.is_some_and(|record| is_listed(record, instance));
    let mut occupants = occupants(snapshot);
    occupants.sort_by_key(|instance| {
        let clones = instance.has_turn() && instance.node().is_some();
        let votes = votes(instance).then_some(instance.ordinal);
        (Seat::of(instance.ordinal), Reverse((leads(instance), votes, clones)), instance.ordinal)
    });
    let mut seated = BTreeSet::new();
    let (mut holders, mut rivals): (Vec<_>, Vec<_>) =
        occupants.into_iter().partition(|instance| seated.insert(Seat::of(instance.ordinal)));

    holders.sort_by_key(|it| {
        let is_known = snapshot.status.instances.iter().any(|known| known.name == it.name);
        Reverse((leads(it), stays(it) && votes(it), it.has_data(), stays(it), is_known))
    });
    rivals.extend(holders.split_off(seats.min(holders.len())).into_iter().filter(stays));
    holders.sort_by_key(|instance| Seat::of(instance.ordinal));
    (holders, rivals)
}
