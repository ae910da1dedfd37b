//! What each instance's PVCs, StatefulSet and pod should be.

use howdah_contract::settings::Volume;
use howdah_crds::names::ROLE_LABEL;
use howdah_crds::status::Role;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube_core::ResourceExt;

use super::change::needs;
use super::change::next::Next;
use super::final_flush;
use super::membership::{moves, spread};
use super::reclaim::{self, Reclaim};
use crate::model::index::Index;
use crate::model::instance::Instance;
use crate::model::kind::Key;
use crate::model::labels::{FORMER_REVISION_ANNOTATION, PRIMARY_SINCE_ANNOTATION, container};
use crate::model::naming::instance_keys;
use crate::model::pvc::Pvc;
use crate::model::routing;
use crate::model::stored::Stored;
use crate::model::view::View;
use crate::template::instance_pod::Strictness;

/// With no maintenance window, autoscalers cause at most one switchover in this time.
const TENURE: SignedDuration = SignedDuration::from_hours(24);
/// How long the primary gets to archive. What it does not is archived when the cluster wakes.
const FLUSHING: SignedDuration = SignedDuration::from_mins(1);

pub struct Workload<'v> {
    pub instance: &'v Instance<'v>,
    /// The data's comes first, since it says whether there is another.
    pub pvcs: Vec<WantedPvc>,
    /// Whether it is to have a pod.
    pub runs: bool,
    pub strictness: Strictness,
    /// An outdated instance keeps its template until it is next. So if its pod is lost meanwhile, it comes back as it
    /// was, whatever the first to be renewed is doing.
    pub keeps_template: bool,
    /// Its pod is of the spec in force.
    pub has_current_pod: bool,
    /// Its pod was made while someone's edit of the StatefulSet stood, and does not work.
    pub has_stray_pod: bool,
    /// Its pod needs nothing that the StatefulSet's newest template has, and is given that revision.
    pub adopts_revision: bool,
    /// None while the pod's labels are to stay as they are.
    pub role: Option<Role>,
    pub primary_since: Option<Timestamp>,
    /// Autoscalers may evict a standby whenever the disruption budget allows. Evicting the primary interrupts clients,
    /// so that is held back, but never for good: its node could then not be replaced.
    pub holds_off_eviction: bool,
}

pub struct WantedPvc {
    pub key: Key,
    pub action: PvcAction,
    /// In bytes, while its volume is smaller and can grow.
    pub grows_to: Option<u64>,
}

pub enum PvcAction {
    Create(Volume),
    /// It is being deleted.
    Leave,
    Replace(Reclaim),
    /// To so many bytes, which may also be less than an expansion that has failed.
    Resize(u64),
    Keep,
}

pub struct Hibernation<'v> {
    pub workloads: Vec<Workload<'v>>,
    /// The address of a primary that is first to archive its last commits.
    pub flush: Option<&'v str>,
}

pub fn hibernation<'v>(view: &'v View) -> Hibernation<'v> {
    let in_time = view.snapshot.since(view.snapshot.status.hibernating_since.as_ref()) < FLUSHING;
    let archiving =
        view.instances.primary().filter(|primary| view.settings.backup.is_some() && primary.serves() && in_time);
    Hibernation {
        workloads: view.instances.all().map(|instance| decide(view, instance, &Next::Done)).collect(),
        flush: archiving.and_then(Instance::address),
    }
}

/// The instance that is to replace this one, or the object that has one of its names.
pub fn successor_of<'a>(view: &View<'a>, old: &Instance) -> Result<Instance<'a>, Key> {
    let new = Instance::of(view.snapshot, Index::of(old.ordinal).next(view.snapshot));
    let wal = view.storage.has_wal_volume(&new).then(|| new.wal_pvc_key());
    let taken =
        instance_keys(view.name(), new.ordinal).into_iter().chain(wal).find(|key| view.snapshot.get(key).is_some());
    taken.map_or(Ok(new), Err)
}

pub fn decide<'v>(view: &View, instance: &'v Instance<'v>, next: &Next) -> Workload<'v> {
    let (now, has_current_pod) = (view.snapshot.now, needs::has_current_pod(view, instance));
    // A deleted PVC lasts only as long as its pod.
    let is_fenced = instance.is_fenced && !(instance.pvc_is_deleted() && instance.node().is_some());
    let is_outdated = || instance.template_annotations().is_some_and(|made| needs::difference(view, made).is_some());
    let is_unedited = || view.snapshot.own(&instance.set_key()).is_some_and(Stored::is_unedited);
    // A new role changes `NAME-ro`, and kube-proxy would make a move of `NAME-rw` that came just after wait a second.
    let has_role = instance.pod.as_ref().is_some_and(|pod| pod.labels().contains_key(ROLE_LABEL));
    let since = instance.pod_annotation(PRIMARY_SINCE_ANNOTATION).and_then(|text| text.parse().ok()).unwrap_or(now);
    let is_untimely = match view.settings.window {
        Some(_) => view.window_closed_until().is_some(),
        None => now.duration_since(since) < TENURE,
    };
    Workload {
        instance,
        pvcs: pvcs(view, instance),
        runs: !final_flush::hibernates(view) && !is_fenced,
        strictness: spread::strictness(view, instance),
        keeps_template: !has_current_pod && !next.renews_pod_of(instance) && is_outdated() && is_unedited(),
        has_current_pod,
        has_stray_pod: has_stray_pod(view, instance),
        adopts_revision: is_of_former_template(instance)
            && instance.runs(container::POSTGRES)
            && has_current_pod
            && !needs::has_old_agent(view, instance),
        role: if !has_role || routing::selects_primary(view) { instance.role } else { None },
        primary_since: instance.leads().then_some(since),
        holds_off_eviction: instance.leads() && is_untimely && !instance.is_cordoned,
    }
}

fn is_of_former_template(instance: &Instance) -> bool {
    let former = instance.set.as_ref().and_then(|set| set.annotations().get(FORMER_REVISION_ANNOTATION));
    former.is_some_and(|former| Some(former.as_str()) == instance.pod_revision())
}

/// A pod is all that keeps a deleted PVC's data, so its fate is left to [`reclaim`].
fn has_stray_pod(view: &View, instance: &Instance) -> bool {
    let is_of_other_template =
        instance.set_revision().is_some_and(|revision| instance.pod_revision() != Some(revision));
    // An older agent or release is reason enough for the template to differ, and no reason to stop postgres.
    let is_spared =
        needs::has_old_agent(view, instance) || needs::is_busy(view, instance) || is_of_former_template(instance);
    is_of_other_template
        && needs::is_long_unready(view, instance)
        && !(is_spared && instance.runs(container::POSTGRES))
        && !instance.pvc_is_deleted()
}

fn pvcs(view: &View, instance: &Instance) -> Vec<WantedPvc> {
    let decide = |key, live: &Option<PersistentVolumeClaim>, wanted: Option<&Volume>, new: Volume| {
        let Some(live) = live else { return WantedPvc { key, action: PvcAction::Create(new), grows_to: None } };
        let can_grow = |wanted: &&Volume| {
            let is_small = live.capacity().is_some_and(|held| held < wanted.bytes);
            is_small && !instance.pvc_is_deleted() && moves::pvc_misfit(view, live, wanted).is_none()
        };
        let grows_to = wanted.filter(can_grow).map(|wanted| wanted.bytes);
        let action = match (reclaim::unbound_pvc(view, live), grows_to) {
            _ if live.is_deleted() => PvcAction::Leave,
            (Some(reclaim), _) => PvcAction::Replace(reclaim),
            (None, Some(bytes)) if live.claimed_bytes() != Some(bytes) => PvcAction::Resize(bytes),
            (None, _) => PvcAction::Keep,
        };
        WantedPvc { key, action, grows_to }
    };
    let (data, wal) = (view.settings.data_volume(), view.settings.wal.as_ref());
    let new_data = Volume { bytes: view.storage.new_volume_bytes, ..data.clone() };
    let mut pvcs = vec![decide(instance.pvc_key(), &instance.pvc, Some(&data), new_data)];
    if view.storage.has_wal_volume(instance) {
        // One that the spec no longer has may still have to be made again.
        pvcs.push(decide(instance.wal_pvc_key(), &instance.wal_pvc, wal, wal.unwrap_or(&data).clone()));
    }
    pvcs
}
