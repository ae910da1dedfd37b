//! How an instance differs from the spec.

use howdah_contract::report::ProblemKind;
use howdah_crds::status::Phase;
use jiff::SignedDuration;
use k8s_openapi::api::core::v1::PodSpec;

use super::tuning;
use crate::model::bootstrap;
use crate::model::instance::Instance;
use crate::model::labels::{
    AGENT_IMAGE_ANNOTATION, CLOUD_ANNOTATION, IMAGE_ANNOTATION, Labels, SPEC_ANNOTATION, container,
};
use crate::model::obstacle::Obstacle;
use crate::model::view::View;
use crate::template::{identity, instance_pod};

/// How long a pod may be unready before it counts as broken.
const PATIENCE: SignedDuration = SignedDuration::from_secs(30);

/// Each includes those after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    Pod,
    /// Kubernetes can change that in a pod that runs.
    Image,
    Restart,
}

/// Annotations are compared, because admission webhooks rewrite images and add containers.
pub fn difference(view: &View, made: &Labels) -> Option<Need> {
    let differs = |name, wanted: &str| made.get(name).is_some_and(|value| value != wanted);
    let lacks_identity = || made.get(CLOUD_ANNOTATION).is_some_and(|digest| identity::lacks_cloud(view, digest));
    if differs(SPEC_ANNOTATION, &instance_pod::spec_fingerprint(view)) || lacks_identity() {
        Some(Need::Pod)
    } else {
        differs(IMAGE_ANNOTATION, &view.settings.image).then_some(Need::Image)
    }
}

pub fn need(view: &View, instance: &Instance) -> Option<Need> {
    let lacks_repository = |spec: &PodSpec| {
        let mounted = || spec.volumes.iter().flatten().flat_map(|volume| &volume.persistent_volume_claim);
        bootstrap::repository_pvcs(view).iter().any(|name| mounted().all(|pvc| pvc.claim_name != *name))
    };
    let cannot_found =
        !view.leadership.has_been_founded && instance.pod.iter().flat_map(|pod| &pod.spec).any(lacks_repository);
    let is_pending = tuning::loaded(view, instance).is_some_and(|loaded| !loaded.pending.is_empty());
    // Those of its pod or, if it has none, of the pod that it would get.
    let made = instance.pod.as_ref().map_or(instance.template_annotations(), |pod| pod.metadata.annotations.as_ref());
    (cannot_found.then_some(Need::Pod)).or_else(|| difference(view, made?)).or(is_pending.then_some(Need::Restart))
}

pub fn has_current_pod(view: &View, instance: &Instance) -> bool {
    matches!(need(view, instance), None | Some(Need::Restart))
}

pub fn has_old_agent(view: &View, instance: &Instance) -> bool {
    instance.pod_annotation(AGENT_IMAGE_ANNOTATION).is_some_and(|image| image != view.images.agent)
        && !instance.pod_is_deleted()
}

/// Its pod was made during an update of the agents that has since been taken back.
pub fn has_failed_agent(view: &View, instance: &Instance) -> bool {
    let is_untried = instance.pod_annotation(AGENT_IMAGE_ANNOTATION) != view.snapshot.status.agent_image.as_deref();
    let is_silent = instance.answer.is_none() && instance.node().is_some() && instance.lost_since.is_none();
    has_old_agent(view, instance) && is_untried && is_silent && is_long_unready(view, instance)
}

fn blames_spec(instance: &Instance) -> bool {
    instance.problem().is_some_and(|problem| problem.kind() == ProblemKind::BadSpec)
}

/// It has all that the spec asks for, and PostgreSQL does not take it. An earlier image may refuse what a later takes.
pub fn refuses(view: &View, instance: &Instance) -> bool {
    blames_spec(instance) && has_current_pod(view, instance)
}

pub fn is_long_unready(view: &View, instance: &Instance) -> bool {
    let Some(pod) = &instance.pod else { return false };
    let changed = instance.pod_condition("Ready").and_then(|ready| ready.last_transition_time.as_ref());
    !instance.pod_is_ready() && view.snapshot.since(changed.or(pod.metadata.creation_timestamp.as_ref())) >= PATIENCE
}

/// Whether a new pod would interrupt work that is of use.
pub fn is_busy(view: &View, instance: &Instance) -> bool {
    matches!(instance.phase(), Phase::Initializing | Phase::Cloning | Phase::Rewinding) && !lacks_container(instance)
        || instance.leads() && view.instances.primary_is_up()
}

/// It does not work, and is not about to. A pod on a lost node cannot be deleted, and one with a deleted PVC is all
/// that keeps the data.
pub fn is_down(view: &View, instance: &Instance) -> bool {
    if instance.lost_since.is_some() || instance.pod_is_deleted() || instance.pvc_is_deleted() {
        return false;
    }
    // With no primary, a postgres that runs or recovers is needed for the election.
    let is_sound = instance.answer.is_some_and(|answer| answer.problem.is_none()) && !lacks_container(instance);
    let may_recover = !is_stopped(instance) || is_sound;
    // All pods are unready for as long as a major upgrade takes.
    let is_returning = view.leadership.upgraded_to().is_some()
        && instance.runs(container::OLD_POSTGRES)
        && Obstacle::of(instance).is_none();
    let lingers = is_long_unready(view, instance) && !is_returning && (view.instances.primary_is_up() || !may_recover);
    !is_busy(view, instance) && (cannot_start(instance) || instance.unscheduled().is_some() || lingers)
}

/// Waiting will not help.
pub fn cannot_start(instance: &Instance) -> bool {
    is_stopped(instance) && (Obstacle::of(instance).is_some() || blames_spec(instance))
}

fn is_stopped(instance: &Instance) -> bool {
    matches!(instance.phase(), Phase::Pending | Phase::Silent | Phase::Waiting) || lacks_container(instance)
}

/// Its agent cannot see that, and goes on reporting what it last did or means to do: stopping, say, or cloning.
fn lacks_container(instance: &Instance) -> bool {
    let is_held_up = instance.is_swapping_container || Obstacle::of(instance).is_some();
    is_held_up && !instance.runs(container::POSTGRES) && !instance.runs(container::OLD_POSTGRES)
}
