//! Which instances must give up their seat while they still work, and which must leave the cluster.
//!
//! A **successor** is built beside the instance that it replaces, and votes before that one goes. So a move never
//! leaves fewer copies, and needs no downtime even for a single instance.

use howdah_contract::settings::Volume;
use howdah_crds::cluster::Durability;

use crate::claim::Claim;
use crate::seat::Seat;
use crate::snapshot::Instance;
use crate::view::View;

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
    /// It shares a node or a zone, and [another is free](super::spread).
    Crowded,
}

pub fn misfit(view: &View, instance: &Instance) -> Option<Misfit> {
    volume_misfit(view, instance)
        .or(is_drained(view, instance).then_some(Misfit::Drained))
        .or_else(|| super::spread::is_crowded(view, instance).then_some(Misfit::Crowded))
}

fn volume_misfit(view: &View, instance: &Instance) -> Option<Misfit> {
    let data = instance.claim.as_ref().filter(|_| instance.is_provisioned() && !instance.claim_is_deleted())?;
    let wal_differs = match (&view.settings.wal, &instance.wal_claim) {
        (Some(wanted), Some(claim)) => claim_misfit(view, claim, wanted).is_some(),
        (wanted, _) => wanted.is_some() != view.has_wal_volume(instance),
    };
    claim_misfit(view, data, &view.settings.data_volume()).or(wal_differs.then_some(Misfit::Wal))
}

pub fn claim_misfit(view: &View, claim: &impl Claim, wanted: &Volume) -> Option<Misfit> {
    let (claimed, class) = (claim.claimed_bytes().filter(|_| claim.is_provisioned())?, claim.class());
    if wanted.class_name.is_some() && wanted.class_name.as_deref() != class {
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
    is_needed && view.is_cordoned(instance)
}

pub fn successor<'v>(view: &'v View, holder: &Instance) -> Option<&'v Instance<'v>> {
    let follows = |it: &&Instance| Seat::of(it.ordinal) == Seat::of(holder.ordinal) && it.ordinal > holder.ordinal;
    let successor = view.rivals.iter().filter(follows).find(|rival| misfit(view, rival).is_none());
    successor.filter(|_| holder.lost_since.is_none() && misfit(view, holder).is_some())
}

pub fn is_successor(view: &View, rival: &Instance) -> bool {
    view.instances.iter().filter_map(|holder| successor(view, holder)).any(|it| it.name == rival.name)
}

/// Whether the cluster can do without a rival: whoever holds its seat works or, if that seat is gone, all do.
pub fn may_leave(view: &View, rival: &Instance) -> bool {
    let leads = |it: &Instance| view.primary().is_some_and(|primary| primary.name == it.name);
    let stands = |it: &Instance| (leads(it) || view.streams(it) && view.is_voter(it)) && !it.claim_is_deleted();
    let is_spare = match view.holder_of(rival) {
        Some(holder) => stands(holder) && !is_successor(view, rival),
        None => view.instances.iter().all(stands) || rival.answer.is_some_and(|answer| !answer.has_data),
    };
    is_spare && view.primary_admits_clients()
}

/// The voters that the primary is to do without.
pub fn leaving<'v>(view: &'v View) -> impl Iterator<Item = &'v Instance<'v>> {
    view.rivals.iter().filter(|rival| view.lists(rival) && may_leave(view, rival))
}

/// The ordinals that the next replacements would get.
pub fn successors_due(view: &View) -> impl Iterator<Item = usize> {
    let going = view.everyone().filter(|it| it.lost_since.is_some() || misfit(view, it).is_some());
    going.map(|instance| Seat::of(instance.ordinal).next(view.snapshot))
}
