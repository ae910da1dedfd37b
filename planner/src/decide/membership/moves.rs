//! Which instances must give way while they still work, and which must leave the cluster.
//!
//! A **successor** is built beside the instance that it replaces, and votes before that one goes. So a move never
//! leaves fewer copies, and needs no downtime even for a single instance.

use howdah_contract::settings::Volume;
use howdah_crds::durability::Durability;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::PersistentVolumeClaim;

use super::spread;
use crate::model::index::Index;
use crate::model::instance::Instance;
use crate::model::pvc::Pvc;
use crate::model::view::View;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Misfit {
    Class,
    TooLarge,
    /// And its class cannot expand a volume.
    TooSmall,
    /// Its volume for WAL is missing, is no longer wanted, or differs in one of those ways.
    Wal,
    /// Its node is cordoned, and commits would wait if it were evicted.
    Drained,
    /// It shares a node or a zone, and [another is free](spread).
    Crowded,
}

pub fn misfit(view: &View, instance: &Instance) -> Option<Misfit> {
    volume_misfit(view, instance)
        .or(is_drained(view, instance).then_some(Misfit::Drained))
        .or_else(|| spread::is_crowded(view, instance).then_some(Misfit::Crowded))
}

fn volume_misfit(view: &View, instance: &Instance) -> Option<Misfit> {
    if !instance.is_provisioned() || instance.pvc_is_deleted() {
        return None;
    }
    let wal_differs = match (&view.settings.wal, &instance.wal_pvc) {
        (Some(wanted), Some(pvc)) => pvc_misfit(view, pvc, wanted).is_some(),
        (wanted, _) => wanted.is_some() != view.storage.has_wal_volume(instance),
    };
    pvc_misfit(view, instance.pvc.as_ref()?, &view.settings.data_volume()).or(wal_differs.then_some(Misfit::Wal))
}

pub fn pvc_misfit(view: &View, pvc: &PersistentVolumeClaim, wanted: &Volume) -> Option<Misfit> {
    let (claimed, class) = (pvc.claimed_bytes()?, pvc.class());
    if !pvc.is_provisioned() {
        None
    } else if wanted.class_name.is_some() && wanted.class_name.as_deref() != class {
        Some(Misfit::Class)
    } else if claimed > wanted.bytes {
        view.settings.allow_shrink.then_some(Misfit::TooLarge)
    } else {
        let can_grow = class.is_some_and(|class| view.snapshot.expandable_classes.contains(class));
        (claimed < wanted.bytes && !can_grow).then_some(Misfit::TooSmall)
    }
}

pub fn is_drained(view: &View, instance: &Instance) -> bool {
    let is_needed = view.settings.durability == Durability::Strict && view.full_copies() >= view.settings.instances;
    is_needed && instance.is_cordoned
}

pub fn successor<'v>(view: &'v View, current: &Instance) -> Option<&'v Instance<'v>> {
    let follows =
        |extra: &&Instance| Index::of(extra.ordinal) == Index::of(current.ordinal) && extra.ordinal > current.ordinal;
    let successor = view.instances.extra.iter().filter(follows).find(|extra| misfit(view, extra).is_none())?;
    (current.lost_since.is_none() && misfit(view, current).is_some()).then_some(successor)
}

pub fn is_successor(view: &View, extra: &Instance) -> bool {
    let mut successors = view.instances.current.iter().filter_map(|current| successor(view, current));
    successors.any(|successor| successor.name == extra.name)
}

/// Whether the cluster can do without an extra instance: the current one at its index works or, if that index is gone, all do.
pub fn may_leave(view: &View, extra: &Instance) -> bool {
    let stands = |instance: &Instance| {
        (instance.is_named_primary || instance.streams() && instance.is_voter) && !instance.pvc_is_deleted()
    };
    let is_spare = match view.instances.current_for(extra) {
        Some(current) => stands(current) && !is_successor(view, extra),
        None => view.instances.current.iter().all(stands) || extra.is_known_empty(),
    };
    is_spare && view.instances.primary_admits_clients()
}

/// When a lost instance is to be replaced.
pub fn replacement_due(view: &View, instance: &Instance) -> Option<Timestamp> {
    instance.lost_since?.checked_add(view.settings.replace_after?).ok()
}

pub fn has_primary_to_copy(view: &View) -> bool {
    view.instances.primary_admits_clients() || view.primary_stands_alone()
}

/// The ordinals that the next replacements would get.
pub fn successors_due(view: &View) -> impl Iterator<Item = usize> {
    let going =
        view.instances.all().filter(|instance| instance.lost_since.is_some() || misfit(view, instance).is_some());
    going.map(|instance| Index::of(instance.ordinal).next(view.snapshot))
}
