//! Each instance's PVCs, StatefulSet and pod.

use howdah_crds::names::{self, ROLE_LABEL};
use k8s_openapi::api::apps::v1::{StatefulSet, StatefulSetSpec, StatefulSetUpdateStrategy};
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, PodTemplateSpec};
use kube_core::ResourceExt;

use super::object::Object;
use super::patch;
use super::plan::{Event, Plan, Step};
use crate::decide::change::next::Next;
use crate::decide::reclaim::DeletedPvc;
use crate::decide::restores::repeats;
use crate::decide::stall::StallReason;
use crate::decide::workload::{Hibernation, PvcAction, WantedPvc, Workload, successor_of};
use crate::model::instance::Instance;
use crate::model::labels::{
    self, CLOUD_ANNOTATION, DESCRIPTIVE_LABELS, FAILED_RESTORES_ANNOTATION, FORMER_REVISION_ANNOTATION,
    PRIMARY_SINCE_ANNOTATION, REPLACEMENT_PERMIT_LABEL, REVISION_LABEL, STORAGE_ANNOTATION, WAL_ANNOTATION,
};
use crate::model::pvc::quantity;
use crate::model::storage;
use crate::model::stored::Stored;
use crate::model::view::View;
use crate::template::parts::{EVICTION_HOLDS, pvc_spec, storage_request};
use crate::template::{identity, instance_pod};

pub fn keep(view: &View, workload: &Workload, plan: &mut Plan) {
    let (instance, set) = (workload.instance, stateful_set(view, workload));
    let replaces_pod = set.is_none() && workload.has_stray_pod;
    plan.push(pvcs(view, workload));
    plan.push(set);
    if plan.touches(&instance.pod_key()) {
        return;
    }
    let replacement = if replaces_pod { Step::delete(view.snapshot, instance.pod_key()) } else { None };
    let note =
        format!("Replacing the pod {}: it was made from another template, and does not work.", instance.pod_key().name);
    plan.push(
        replacement
            .map(|step| step.announced(Event::normal("ReplacingPod", note)))
            .or_else(|| label_pod(view, workload)),
    );
}

/// Stops all instances, once the repository has their last commits.
pub fn hibernate(view: &View, Hibernation { workloads, flush }: &Hibernation, plan: &mut Plan) {
    workloads.iter().for_each(|workload| plan.push(pvcs(view, workload)));
    let steps: Vec<Step> = workloads.iter().filter_map(|workload| stateful_set(view, workload)).collect();
    if steps.is_empty() {
        plan.push_each(view.instances.all().filter_map(|instance| set_permit(view, instance, false)));
    } else if let Some(primary) = flush {
        plan.waits.push("The primary archives its last commits, and then the instances stop.".to_owned());
        return plan.push_after_flush(primary, steps);
    }
    plan.push_each(steps);
    if view.instances.all().any(|instance| instance.pod.is_some()) {
        plan.waits.push("The instances are stopping.".to_owned());
    }
}

/// Makes the instance that is to replace `old`. The event comes with its StatefulSet, which is the last step.
pub fn build(
    view: &View,
    old: &Instance,
    takes_permit: bool,
    event: impl FnOnce(&str) -> Event,
    plan: &mut Plan,
) -> Vec<Step> {
    let new = match successor_of(view, old) {
        Ok(new) => new,
        Err(key) => {
            let message =
                format!("Howdah needs the name of {key}, which it did not make, to replace {}. Delete it.", old.name);
            plan.stalls.push(StallReason::NameTaken.because(message));
            return Vec::new();
        }
    };
    let workload = crate::decide::workload::decide(view, &new, &Next::Done);
    let Ok(template) = instance_pod::template(view, &new, workload.strictness) else { return Vec::new() };
    let set = set_of(view, &workload, template).labelled(REPLACEMENT_PERMIT_LABEL, takes_permit.then_some("true"));
    let set = patch::ensure_spec(view.snapshot, set, None).map(|step| step.announced(event(&new.name)));
    pvcs(view, &workload).into_iter().map(Step::unannounced).chain(set).collect()
}

pub fn set_permit(view: &View, instance: &Instance, is_held: bool) -> Option<Step> {
    instance.set.as_ref()?;
    let set = Object::edit(instance.set_key()).labelled(REPLACEMENT_PERMIT_LABEL, is_held.then_some("true"));
    patch::ensure_quietly(view.snapshot, &set)
}

/// The StatefulSet's revision, once it would make a pod as the spec asks.
pub fn current_revision<'v>(view: &View, workload: &Workload<'v>) -> Option<&'v str> {
    let revision = workload.instance.set_revision()?;
    with_current_template(view, workload).is_none().then_some(revision)
}

fn stateful_set(view: &View, workload: &Workload) -> Option<Step> {
    let instance = workload.instance;
    let (true, Some(live)) = (workload.keeps_template, instance.set.as_ref().and_then(|set| set.spec.as_ref())) else {
        return with_current_template(view, workload);
    };
    let set = set_of(view, workload, live.template.clone());
    if live.replicas == Some(workload.runs.into()) {
        patch::ensure(view.snapshot, &set.metadata_only())
    } else {
        patch::ensure_spec(view.snapshot, set, None)
    }
}

fn with_current_template(view: &View, workload: &Workload) -> Option<Step> {
    let instance = workload.instance;
    let set = set_of(view, workload, instance_pod::template(view, instance, workload.strictness).ok()?);
    let is_unedited = view.snapshot.own(&set.key).is_some_and(Stored::is_unedited);
    let former = instance.pod_revision().filter(|revision| is_unedited && instance.set_revision() == Some(revision));
    patch::ensure_spec(view.snapshot, set, former.map(|revision| (FORMER_REVISION_ANNOTATION, revision)))
}

fn set_of(view: &View, workload: &Workload, template: PodTemplateSpec) -> Object {
    let (cluster, instance) = (view.name(), workload.instance);
    let spec = StatefulSetSpec {
        replicas: Some(workload.runs.into()),
        service_name: Some(names::pods_service(cluster)),
        pod_management_policy: Some("Parallel".to_owned()),
        update_strategy: Some(StatefulSetUpdateStrategy { type_: Some("OnDelete".to_owned()), rolling_update: None }),
        selector: labels::selector(labels::select_instance(cluster, &instance.name)),
        template,
        ..StatefulSetSpec::default()
    };
    let set = StatefulSet { spec: Some(spec), ..StatefulSet::default() };
    Object::owned(view.snapshot, instance.set_key(), set).with_labels(labels::of_instance(cluster, &instance.name))
}

fn label_pod(view: &View, workload: &Workload) -> Option<Step> {
    let (instance, live) = (workload.instance, workload.instance.pod.as_ref()?);
    let mut labels = labels::of_instance(view.name(), &instance.name);
    labels.extend(
        DESCRIPTIVE_LABELS.into_iter().filter_map(|name| Some((name.to_owned(), live.labels().get(name)?.clone()))),
    );
    let mut pod = Object::edit(instance.pod_key()).with_labels(labels);
    if let Some(role) = workload.role {
        let since = workload.primary_since.map(|since| format!("{since:.0}"));
        pod = pod.labelled(ROLE_LABEL, role).annotated(PRIMARY_SINCE_ANNOTATION, since);
        let has_led = instance.leads() || instance.pod_annotation(PRIMARY_SINCE_ANNOTATION).is_some();
        // Those that `spec.podTemplate` sets are left alone.
        let given = &view.settings.pod_template["metadata"]["annotations"];
        for (name, value) in EVICTION_HOLDS.into_iter().filter(|(name, _)| has_led && given[name].is_null()) {
            pod = pod.annotated(name, workload.holds_off_eviction.then_some(value));
        }
    }
    if instance.pod_annotation(CLOUD_ANNOTATION).is_none() {
        pod = pod.annotated(CLOUD_ANNOTATION, identity::known_cloud(view));
    }
    if workload.adopts_revision
        && let Some(revision) = current_revision(view, workload)
    {
        pod = pod.labelled(REVISION_LABEL, revision);
    }
    patch::ensure(view.snapshot, &pod)
}

fn pvcs(view: &View, workload: &Workload) -> Vec<Step> {
    workload.pvcs.iter().flat_map(|pvc| pvc_steps(view, workload.instance, pvc)).collect()
}

fn pvc_steps(view: &View, instance: &Instance, WantedPvc { key, action, .. }: &WantedPvc) -> Vec<Step> {
    let (snapshot, name, is_data) = (view.snapshot, &key.name, *key == instance.pvc_key());
    let failed = Some(repeats::failed(view).join(",")).filter(|failed| is_data && !failed.is_empty());
    let pvc = |spec| {
        Object::kept(snapshot, key.clone(), PersistentVolumeClaim { spec, ..PersistentVolumeClaim::default() })
            .with_labels(labels::of_instance(view.name(), &instance.name))
            .annotated(FAILED_RESTORES_ANNOTATION, &failed)
    };
    Vec::from_iter(match action {
        PvcAction::Create(volume) => {
            let new = pvc(Some(pvc_spec(volume.bytes, volume.class_name.as_ref())))
                .annotated(STORAGE_ANNOTATION, storage::request(&view.settings))
                .annotated(WAL_ANNOTATION, (is_data && view.storage.has_wal_volume(instance)).then_some("true"));
            patch::ensure(snapshot, &new)
        }
        PvcAction::Leave => None,
        PvcAction::Replace(reclaim) => {
            let note = format!("Replacing the unbound claim {name}, which was made for an earlier spec.storage.");
            return Step::reclaim(snapshot, reclaim, Some(Event::normal("ReplacingClaim", note)));
        }
        PvcAction::Resize(bytes) => {
            let event = Event::normal("Growing", format!("The volume of {name} grows to {}.", quantity(*bytes)));
            patch::ensure_with(
                snapshot,
                &Object::edit(key.clone()).with(&["spec", "resources"], storage_request(*bytes)),
                event,
            )
        }
        PvcAction::Keep => patch::ensure(snapshot, &pvc(None)),
    })
}

pub fn report_growth(workload: &Workload, plan: &mut Plan) {
    for (name, bytes) in workload.pvcs.iter().filter_map(|pvc| Some((&pvc.key.name, pvc.grows_to?))) {
        plan.waits
            .push(format!("The volume of {name} grows to {}: see `kubectl describe pvc {name}`.", quantity(bytes)));
    }
}

/// For a PVC that someone has deleted.
pub fn release(view: &View, deleted: &DeletedPvc, plan: &mut Plan) {
    let (DeletedPvc::Release(instance, _) | DeletedPvc::Hold(instance) | DeletedPvc::LastCopy(instance)) = deleted;
    let (name, pod) = (&instance.name, names::pod(&instance.name));
    match deleted {
        DeletedPvc::Release(_, reclaim) => {
            let note = format!("The claim {name} was deleted, so its pod is replaced and gets a new volume.");
            plan.push(Step::reclaim(view.snapshot, reclaim, Some(Event::warning("ReleasingVolume", note))));
        }
        DeletedPvc::Hold(_) => plan.waits.push(format!(
            "The claim {name} was deleted. The pod {pod} keeps it until the other instances can do without it."
        )),
        DeletedPvc::LastCopy(_) => plan.stalls.push(StallReason::LastCopy.because(format!(
            "The claim {name} was deleted, and may hold the last copy of the data. It lasts only as long as the \
             pod {pod}. Bring another instance back, or dump the data and set the PersistentVolume's reclaim \
             policy to Retain. Deleting the pod gives the data up."
        ))),
    }
}
