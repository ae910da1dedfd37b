//! Keeps each instance's claim, StatefulSet and pod.

use howdah_crds::names::ROLE_LABEL;
use howdah_crds::status::{Phase, Role};
use jiff::SignedDuration;
use kube::ResourceExt;
use serde_json::json;

use super::{Event, Plan, Step, drift, route};
use crate::objects::workload::{self, STORAGE_ANNOTATION, storage_request};
use crate::objects::{Object, labels, pod};
use crate::seat;
use crate::snapshot::Instance;
use crate::view::View;

/// How long a pod from another template may stay unready.
const PATIENCE: SignedDuration = SignedDuration::from_secs(30);

pub fn plan(view: &View, plan: &mut Plan) {
    for instance in &view.instances {
        keep(view, instance, plan);
    }
    // These are left from a spec that was corrected.
    for instance in seat::beyond(view.snapshot, view.settings.instances) {
        let unbound = (!instance.is_provisioned()).then(|| instance.claim_key());
        plan.push(unbound.into_iter().chain([instance.set_key()]).filter_map(|key| Step::delete(view.snapshot, key)));
    }
}

pub(super) fn keep(view: &View, instance: &Instance, plan: &mut Plan) {
    let set = stateful_set(view, instance);
    // A pod is all that keeps a deleted claim's data, so its fate is left to `volumes`.
    let replacement = if set.is_none() && !instance.claim_is_deleted() { replace_pod(view, instance) } else { None };
    plan.push(claim(view, instance));
    plan.push(set);
    plan.push(replacement.or_else(|| label_pod(view, instance)));
}

pub(super) fn claim(view: &View, instance: &Instance) -> Option<Step> {
    let (wanted, request) = (workload::claim(view, instance), storage_request(&view.settings));
    let Some(live) = &instance.claim else {
        return drift::ensure(view.snapshot, &wanted.annotated(STORAGE_ANNOTATION, request));
    };
    if instance.claim_is_deleted() {
        None
    } else if !instance.is_provisioned()
        && live.annotations().get(STORAGE_ANNOTATION).is_some_and(|old| *old != request)
    {
        let note =
            format!("Replacing the unbound claim {}, which was made for an earlier spec.storage.", instance.name);
        Some(Step::delete(view.snapshot, instance.claim_key())?.announced(Event::normal("ReplacingClaim", note)))
    } else {
        drift::ensure(view.snapshot, &wanted.metadata_only())
    }
}

pub(super) fn stateful_set(view: &View, instance: &Instance) -> Option<Step> {
    drift::ensure_spec(view.snapshot, workload::stateful_set(view, instance, &view.template(&instance.name).ok()?))
}

/// The pod was made for a spec that has since been corrected.
pub fn is_outdated(view: &View, instance: &Instance) -> bool {
    let made_for = instance.pod.as_ref().and_then(|live| live.annotations().get(pod::SPEC_ANNOTATION));
    let volumes = || instance.pod.iter().flat_map(|live| &live.spec).flat_map(|spec| spec.volumes.iter().flatten());
    let mounts = |name: &String| volumes().flat_map(|it| &it.persistent_volume_claim).any(|it| it.claim_name == *name);
    let differs = |digest: &String| {
        *digest != pod::spec_fingerprint(&view.settings) || !view.repository_claims().iter().all(mounts)
    };
    !view.snapshot.status.established && made_for.is_some_and(differs)
}

fn replace_pod(view: &View, instance: &Instance) -> Option<Step> {
    let (set, live) = (instance.set.as_ref()?, instance.pod.as_ref()?);
    let status = set.status.as_ref().filter(|status| status.observed_generation == set.metadata.generation)?;
    let other_template = live.labels().get("controller-revision-hash") != status.update_revision.as_ref();
    let why = if is_outdated(view, instance) {
        "it was made for an earlier spec"
    } else if other_template && is_broken(view, instance) {
        "it was made from another template, and does not work"
    } else {
        return None;
    };
    let event = Event::normal("ReplacingPod", format!("Replacing the pod {}: {why}.", live.name_any()));
    Some(Step::delete(view.snapshot, instance.pod_key())?.announced(event))
}

/// Whether a new pod has more to gain than to interrupt.
fn is_broken(view: &View, instance: &Instance) -> bool {
    let Some(live) = &instance.pod else { return false };
    let changed = instance.pod_condition("Ready").and_then(|ready| ready.last_transition_time.as_ref());
    let unready_for = view.snapshot.since(changed.or(live.metadata.creation_timestamp.as_ref()));
    if instance.pod_is_ready() || unready_for < PATIENCE {
        return false;
    }
    // An older agent is reason enough for the template to differ, and no reason to stop postgres.
    let mut containers = live.spec.iter().flat_map(|spec| spec.init_containers.iter().flatten());
    let older_agent =
        containers.any(|it| it.name == pod::AGENT && it.image.as_ref() != Some(&view.environment.agent_image));
    let working = matches!(instance.phase(), Phase::Initializing | Phase::Cloning | Phase::Rewinding)
        || view.role(instance) == Some(Role::Primary) && view.primary_is_up();
    !instance.runs(pod::POSTGRES) || !older_agent && !working
}

fn label_pod(view: &View, instance: &Instance) -> Option<Step> {
    let live = instance.pod.as_ref()?;
    let mut labels = labels(view.name(), Some(&instance.name));
    // A new role changes `NAME-ro`, and kube-proxy would make a move of `NAME-rw` that came just after wait a second.
    let routed = view.primary().is_some_and(|primary| route::selected(view) == Some(&primary.name));
    if let Some(role) = view.role(instance).filter(|_| routed || !live.labels().contains_key(ROLE_LABEL)) {
        labels[ROLE_LABEL] = json!(role);
    }
    drift::ensure(view.snapshot, &Object { key: instance.pod_key(), json: json!({"metadata": {"labels": labels}}) })
}
