//! Which instances make up a cluster, and how they stand together.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use howdah_crds::cluster::MAX_INSTANCES;
use howdah_crds::status::Phase;
use howdah_quorum::{Member, Record};

use super::index::{self, Index};
use super::instance::Instance;
use super::snapshot::Snapshot;

#[derive(Default)]
pub struct Instances<'a> {
    /// One for each [index](super::index).
    pub current: Vec<Instance<'a>>,
    /// During a replacement, whichever of the old instance and the new is not current. While the cluster shrinks,
    /// those whose index is gone.
    pub extra: Vec<Instance<'a>>,
}

impl<'a> Instances<'a> {
    /// At each index a voter is current. Where there is none, a replacement is current once it has a permit and a node,
    /// and the old instance until then. Of more indexes than `count`, those that the cluster can best do without are extra.
    pub fn assign(snapshot: &'a Snapshot, count: usize, record: Option<&Record>) -> Self {
        let leader = record
            .and_then(|record| record.primary.as_ref().map(|primary| &primary.instance).or(record.founder.as_ref()));
        let leads = |instance: &Instance| leader.is_some_and(|leader| leader.0 == instance.name);
        let mut candidates = candidates(snapshot);
        candidates.sort_by_key(|instance| {
            let clones = instance.has_permit() && instance.node().is_some();
            let votes = instance.is_listed.then_some(instance.ordinal);
            (Index::of(instance.ordinal), Reverse((leads(instance), votes, clones)), instance.ordinal)
        });
        let mut filled = BTreeSet::new();
        let (mut current, mut extra): (Vec<_>, Vec<_>) =
            candidates.into_iter().partition(|instance| filled.insert(Index::of(instance.ordinal)));

        current.sort_by_key(|instance| {
            let is_known = snapshot.status.instances.iter().any(|known| known.name == instance.name);
            let stays = stays(instance);
            Reverse((leads(instance), stays && instance.is_listed, instance.has_data(), stays, is_known))
        });
        extra.extend(current.split_off(count.min(current.len())).into_iter().filter(stays));
        current.sort_by_key(|instance| Index::of(instance.ordinal));
        Self { current, extra }
    }

    pub fn all(&self) -> impl Iterator<Item = &Instance<'a>> {
        self.current.iter().chain(&self.extra)
    }

    /// The current instance of the same index.
    pub fn current_for(&self, extra: &Instance) -> Option<&Instance<'a>> {
        self.current.iter().find(|current| Index::of(current.ordinal) == Index::of(extra.ordinal))
    }

    pub fn of(&self, member: &Member) -> Option<&Instance<'a>> {
        self.all().find(|instance| instance.name == member.instance.0)
    }

    /// The one that the record names, even if its volume is another by now.
    pub fn primary(&self) -> Option<&Instance<'a>> {
        self.all().find(|instance| instance.is_named_primary)
    }

    pub fn primary_phase(&self) -> Option<Phase> {
        self.primary().filter(|primary| primary.leads())?.phase_in_epoch
    }

    pub fn primary_serves(&self) -> bool {
        self.primary_phase() == Some(Phase::Serving)
    }

    pub fn primary_admits_clients(&self) -> bool {
        matches!(self.primary_phase(), Some(Phase::Serving | Phase::Blocked))
    }

    /// The primary's PostgreSQL runs, whether its agent says so or only its standbys do.
    pub fn primary_is_up(&self) -> bool {
        self.primary_admits_clients()
            || self.primary().is_some_and(|primary| primary.answer.is_none()) && self.streaming_voters().count() > 0
    }

    pub fn streaming_voters(&self) -> impl Iterator<Item = &Instance<'a>> {
        self.current.iter().filter(|instance| instance.streams() && instance.is_voter)
    }

    /// An instance whose PVC was deleted, and whose data lasts only as long as its pod.
    pub fn held_by_pod(&self) -> Option<&Instance<'a>> {
        self.all().find(|instance| {
            let may_have_data = !instance.is_known_empty() && instance.lost_since.is_none();
            instance.pvc_is_deleted() && instance.node().is_some() && !instance.pod_is_deleted() && may_have_data
        })
    }
}

/// Every instance that has any object, of whichever incarnation.
pub fn ever(snapshot: &Snapshot) -> Vec<Instance<'_>> {
    let record = snapshot.record().and_then(Result::ok);
    index::ordinals(snapshot).into_iter().map(|ordinal| Instance::under(snapshot, record.as_ref(), ordinal)).collect()
}

/// The instances that a founded incarnation has replaced, and that still have a PVC.
pub fn replaced(snapshot: &Snapshot) -> Vec<Instance<'_>> {
    let ordinals = index::ordinals(snapshot).into_iter().filter(|ordinal| index::is_replaced(snapshot, *ordinal));
    let replaced = ordinals.map(|ordinal| Instance::of(snapshot, ordinal));
    replaced.filter(|instance| instance.pvc.is_some() && !instance.pvc_is_deleted()).collect()
}

/// At least one for each possible index. Those that have been removed are left out: their pods and PVCs linger for as
/// long as a lost Node does.
pub fn candidates(snapshot: &Snapshot) -> Vec<Instance<'_>> {
    let record = snapshot.record().and_then(Result::ok);
    let mut candidates = ever(snapshot);
    candidates.retain(|instance| stays(instance) && !index::is_out(snapshot, instance.ordinal));
    for index in (1..=MAX_INSTANCES).map(Index) {
        if candidates.iter().all(|instance| Index::of(instance.ordinal) != index) {
            candidates.push(Instance::under(snapshot, record.as_ref(), index.last(snapshot)));
        }
    }
    candidates
}

fn stays(instance: &Instance) -> bool {
    instance.pvc.is_some() && !instance.pvc_is_deleted() || instance.set.is_some()
}
