//! Every deletion of data that the operator makes.
//!
//! A PVC, or a pod that is all that keeps one, is deleted only with a [`Reclaim`], and a repository is purged only
//! with a [`Purge`]. Neither can be made outside this file.

use howdah_crds::backup_status::Stage;
use howdah_crds::names;
use howdah_crds::status::Phase;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use kube_core::ResourceExt;

use super::final_flush;
use super::membership::moves;
use crate::model::instance::Instance;
use crate::model::kind::{Key, Kind};
use crate::model::labels::{DELETE_AT_ANNOTATION, DRILL_VOLUME, PASSED_OVER_ANNOTATION, STORAGE_ANNOTATION};
use crate::model::pvc::Pvc;
use crate::model::view::View;
use crate::model::{index, storage};

/// Objects that hold data, in the order in which they are to be deleted.
pub struct Reclaim(Vec<Key>);

impl Reclaim {
    pub fn keys(&self) -> &[Key] {
        &self.0
    }

    /// The data's PVC comes last, since it is what shows that there is an instance.
    fn pvcs_of(instance: &Instance) -> Self {
        Self(vec![instance.wal_pvc_key(), instance.pvc_key()])
    }
}

/// The incarnation whose backups are to be deleted.
pub struct Purge(String);

impl Purge {
    pub fn incarnation(&self) -> &str {
        &self.0
    }
}

// A PVC that never had a volume.

/// One that was made for an earlier `spec.storage` is made again.
pub fn unbound_pvc(view: &View, pvc: &PersistentVolumeClaim) -> Option<Reclaim> {
    let is_outdated =
        pvc.annotations().get(STORAGE_ANNOTATION).is_some_and(|old| *old != storage::request(&view.settings));
    (is_outdated && !pvc.is_provisioned()).then(|| Reclaim(vec![Kind::PersistentVolumeClaim.named(pvc.name_any())]))
}

// An instance that the cluster can do without.

pub struct Removal<'v> {
    pub instance: &'v Instance<'v>,
    pub why: RemovalReason<'v>,
    pub stage: RemovalStage,
}

pub enum RemovalReason<'v> {
    ScaledDown,
    ReplacedBy(&'v Instance<'v>),
    /// It was to replace this instance, which votes after all.
    PlaceKeptBy(&'v Instance<'v>),
    /// It was to replace this instance, and that is no longer due.
    NotDueFor(&'v Instance<'v>),
    OwnNodeLost,
}

pub enum RemovalStage {
    Fenced,
    /// Until agents have been told to ignore it, it could become a voter.
    AwaitingAgents,
    Now(Disposal),
    /// It never had a volume, so nothing is waited for.
    AtOnce(Disposal),
}

pub enum Disposal {
    Delete(Reclaim),
    /// It may hold commits that a forced election gave up.
    SetAside,
}

pub fn extra_instance<'v>(view: &'v View, instance: &'v Instance<'v>) -> Option<Removal<'v>> {
    let why = if instance.is_listed { return None } else { removal_reason(view, instance)? };
    let disposal = match is_passed_over(view, instance) && !instance.pvc_is_deleted() {
        true => Disposal::SetAside,
        false => Disposal::Delete(Reclaim::pvcs_of(instance)),
    };
    let is_ignored = view.snapshot.config().is_some_and(|config| !config.instances.contains_key(&instance.name));
    let stage = match why {
        RemovalReason::ScaledDown if !instance.is_provisioned() => RemovalStage::AtOnce(disposal),
        _ if instance.is_fenced => RemovalStage::Fenced,
        _ if is_ignored => RemovalStage::Now(disposal),
        _ => RemovalStage::AwaitingAgents,
    };
    Some(Removal { instance, why, stage })
}

fn removal_reason<'v>(view: &'v View, extra: &Instance) -> Option<RemovalReason<'v>> {
    let Some(current) = view.instances.current_for(extra) else {
        return (!extra.is_provisioned() || moves::may_leave(view, extra)).then_some(RemovalReason::ScaledDown);
    };
    let is_older = extra.ordinal < current.ordinal;
    if view.leadership.founded().is_none() || moves::is_successor(view, extra) {
        None
    } else if current.is_listed {
        let why = if is_older { RemovalReason::ReplacedBy(current) } else { RemovalReason::PlaceKeptBy(current) };
        (!extra.is_fenced && moves::may_leave(view, extra)).then_some(why)
    } else if is_older {
        // Its replacement has yet to vote.
        None
    } else if !extra.is_provisioned() && moves::replacement_due(view, current).is_none() {
        Some(RemovalReason::NotDueFor(current))
    } else {
        let is_overdue = moves::replacement_due(view, extra).is_some_and(|due| due <= view.snapshot.now);
        (is_overdue && moves::has_primary_to_copy(view)).then_some(RemovalReason::OwnNodeLost)
    }
}

/// A forced election has done without it, and it has not followed a primary since.
pub fn is_passed_over(view: &View, instance: &Instance) -> bool {
    let status = &view.snapshot.status;
    let forced = view.leadership.record.as_ref().and_then(|record| record.forced?.0.try_into().ok());
    let was = status.instances.iter().any(|before| before.name == instance.name && before.passed_over);
    let is_news = forced.is_some() && forced != status.forced_epoch && instance.is_provisioned();
    (was || is_news) && !instance.is_listed && !instance.streams()
}

// A PVC that someone has deleted. Kubernetes keeps it while a pod on a node uses it, so deleting that pod is what
// destroys the data. The pod that replaces it cannot be scheduled, and so holds nothing, until the new PVC exists.

pub enum DeletedPvc<'v> {
    Release(&'v Instance<'v>, Reclaim),
    /// Until the other instances can do without it.
    Hold(&'v Instance<'v>),
    LastCopy(&'v Instance<'v>),
}

pub fn deleted_pvcs<'v>(view: &'v View) -> Vec<DeletedPvc<'v>> {
    let holds =
        |instance: &&Instance| instance.pvc_is_deleted() && instance.node().is_some() && !instance.pod_is_deleted();
    let mut held: Vec<&Instance> = view.instances.current.iter().filter(holds).collect();
    held.sort_by_key(|instance| (instance.leads(), instance.streams()));
    // One at a time, because each decision counts on all the others staying.
    if let Some(instance) = held.iter().find(|instance| can_be_released(view, instance)) {
        return vec![DeletedPvc::Release(instance, Reclaim(vec![instance.pod_key()]))];
    }
    let is_last = |instance: &Instance| !instance.is_known_empty() && !others(view, instance).any(Instance::has_data);
    held.into_iter()
        .map(|held| if is_last(held) { DeletedPvc::LastCopy(held) } else { DeletedPvc::Hold(held) })
        .collect()
}

fn others<'v>(view: &'v View, instance: &'v Instance) -> impl Iterator<Item = &'v Instance<'v>> {
    view.instances.all().filter(|other| other.name != instance.name)
}

fn can_be_released(view: &View, instance: &Instance) -> bool {
    let Some(record) = view.leadership.founded() else {
        return instance.is_known_empty() && view.leadership.founder() != Some(&instance.name);
    };
    let lasting =
        || others(view, instance).filter(|other| !other.pvc_is_deleted() && other.is_voter && other.has_data());
    let follows = |standby: &Instance| standby.streams() && standby.is_voter && !standby.pod_is_deleted();
    let primary_is_up = view.instances.primary_is_up();
    let primary_stays = primary_is_up && view.instances.primary().is_some_and(|primary| !primary.pod_is_deleted());
    if instance.is_known_empty() && !instance.is_voter {
        true
    } else if instance.leads() && primary_is_up {
        lasting().filter(|standby| follows(standby)).count() >= record.voter_set.read_quorum()
    } else if !instance.leads() && primary_stays {
        // The primary has every commit. A standby that commits rely on waits for the others to be back.
        !instance.streams() || others(view, instance).filter(|other| !other.leads()).all(follows)
    } else {
        lasting().count() >= record.voter_set.read_quorum()
    }
}

// A restore in place.

/// The new volumes of one that is taken back. `is_unfounded` says that the record shows that no client has reached them,
/// and that no founder can any longer make them count. Without it there is none, unless there are no such volumes.
pub fn abandoned_restore(new: &[Instance], is_unfounded: bool) -> Option<Vec<Reclaim>> {
    let has_volumes = new.iter().any(|instance| instance.is_provisioned() && !instance.pvc_is_deleted());
    (is_unfounded || !has_volumes).then(|| new.iter().map(Reclaim::pvcs_of).collect())
}

/// A volume that was set aside, once its time has come and the cluster is well without it.
pub fn expired(view: &View, replaced: &Instance) -> Option<Reclaim> {
    let expiry: Timestamp = replaced.pvc.as_ref()?.annotations().get(DELETE_AT_ANNOTATION)?.parse().ok()?;
    let is_well = view.snapshot.status.restore.is_none() && view.instances.primary_serves();
    (expiry <= view.snapshot.now && is_well).then(|| Reclaim::pvcs_of(replaced))
}

// A cluster that is deleted, as `spec.onDelete` asks.

/// The cluster's volumes would go while its backups stay, and those lack commits.
pub fn lacks_final_flush(view: &View) -> bool {
    let is_midway = view.snapshot.status.restore.as_ref().is_some_and(|restore| restore.stage != Stage::Opening);
    final_flush::leaves_only_backups(view) && (is_midway || final_flush::outcome(view).is_none())
}

/// What is yet to be deleted, and the PVCs that stay for the sake of their commits. The Secrets that open the data go last.
pub fn deleted_cluster(view: &View) -> (Reclaim, Vec<Key>) {
    if !final_flush::deletes_volumes(view) {
        return (Reclaim(Vec::new()), Vec::new());
    }
    let lacks_commits = lacks_final_flush(view) || is_cut_off(view);
    let is_needed = |ordinal| lacks_commits || final_flush::keeps_backups(view) && has_other_commits(view, ordinal);
    let (mut doomed, mut kept) = (Vec::new(), Vec::new());
    for (key, _) in view.snapshot.all_own(Kind::PersistentVolumeClaim).filter(|(_, pvc)| !pvc.is_deleted()) {
        let Some(ordinal) = names::claim_ordinal(view.name(), &key.name) else { continue };
        if is_needed(ordinal) { &mut kept } else { &mut doomed }.push(key.clone());
    }
    if doomed.is_empty() && kept.is_empty() {
        doomed.extend([names::password_secret, names::ca_secret].map(|name| Kind::Secret.named(name(view.name()))));
    }
    (Reclaim(doomed), kept)
}

/// A replica archives nothing. Unless it is seen to follow its source, it may have commits that nothing else does.
fn is_cut_off(view: &View) -> bool {
    let leader = view.instances.primary().and_then(|leader| leader.answer);
    let follows = view.leadership.is_replica()
        && view.settings.follows()
        && leader.is_some_and(|leader| leader.phase == Phase::Serving && leader.source_trouble.is_none());
    final_flush::keeps_backups(view) && view.takes_no_writes() && view.leadership.has_been_founded && !follows
}

/// A restore or a forced election has left it behind with commits that no backup has.
fn has_other_commits(view: &View, ordinal: usize) -> bool {
    let instance = Instance::of(view.snapshot, ordinal);
    let says = |annotation| instance.pvc.as_ref().is_some_and(|pvc| pvc.annotations().contains_key(annotation));
    let is_set_aside =
        index::is_replaced(view.snapshot, ordinal) && instance.pvc.is_some() && !instance.pvc_is_deleted();
    is_set_aside && (!says(DELETE_AT_ANNOTATION) || says(PASSED_OVER_ANNOTATION)) || is_passed_over(view, &instance)
}

/// A cluster that never had data has no backups of its own, whatever its repository holds.
pub fn purge(view: &View) -> Option<Purge> {
    if !final_flush::deletes_backups(view) || view.settings.backup.is_none() || !view.leadership.has_been_founded {
        return None;
    }
    match (&view.snapshot.status.restore, view.leadership.founded()) {
        (Some(restore), None) => Some(Purge(restore.old_incarnation.clone())),
        _ => view.leadership.incarnation.clone().map(Purge),
    }
}

// A drill's scratch volume.

/// Whether it was made for a drill's PVC, and would outlast that. One that existed before and was merely bound to
/// the PVC is not named after it, and is somebody's to keep.
pub fn is_retained_drill_volume(volume: &PersistentVolume) -> bool {
    let Some((spec, pvc)) = volume.spec.as_ref().and_then(|spec| Some((spec, spec.claim_ref.as_ref()?))) else {
        return false;
    };
    spec.persistent_volume_reclaim_policy.as_deref() == Some("Retain")
        && pvc.name.as_ref().is_some_and(|name| name.ends_with(&format!("-{DRILL_VOLUME}")))
        && pvc.uid.as_ref().is_some_and(|uid| !uid.is_empty() && volume.name_any().ends_with(uid))
}
