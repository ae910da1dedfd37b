//! How an instance differs from the spec.

use std::collections::BTreeMap;

use howdah_contract::report::ProblemKind;
use howdah_crds::status::{Phase, Role};
use jiff::SignedDuration;

use super::tuning;
use crate::objects::identity;
use crate::objects::pod::{self, AGENT_IMAGE_ANNOTATION, IMAGE_ANNOTATION, SPEC_ANNOTATION};
use crate::report::instance::{obstacle, unscheduled};
use crate::snapshot::Instance;
use crate::view::View;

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

type Annotations = BTreeMap<String, String>;

pub fn template_annotations<'a>(instance: &'a Instance) -> Option<&'a Annotations> {
    instance.set.as_ref()?.spec.as_ref()?.template.metadata.as_ref()?.annotations.as_ref()
}

/// Those of its pod or, if it has none, of the pod that it would get.
fn annotations<'a>(instance: &'a Instance) -> Option<&'a Annotations> {
    instance.pod.as_ref().map_or(template_annotations(instance), |pod| pod.metadata.annotations.as_ref())
}

/// Annotations are compared, because admission webhooks rewrite images and add containers.
pub fn difference(view: &View, made: &Annotations) -> Option<Need> {
    let differs = |name, wanted: &str| made.get(name).is_some_and(|value| value != wanted);
    let lacks_identity = || made.get(identity::CLOUD_ANNOTATION).is_some_and(|it| identity::lacks_cloud(view, it));
    if differs(SPEC_ANNOTATION, &pod::spec_fingerprint(view)) || lacks_identity() {
        Some(Need::Pod)
    } else {
        differs(IMAGE_ANNOTATION, &view.settings.image).then_some(Need::Image)
    }
}

pub fn need(view: &View, instance: &Instance) -> Option<Need> {
    let lacks_claim = |spec: &k8s_openapi::api::core::v1::PodSpec| {
        let mounted = || spec.volumes.iter().flatten().flat_map(|volume| &volume.persistent_volume_claim);
        view.repository_claims().iter().any(|name| mounted().all(|claim| claim.claim_name != *name))
    };
    let cannot_found = !view.has_been_founded() && instance.pod.iter().flat_map(|pod| &pod.spec).any(lacks_claim);
    let is_pending = tuning::loaded(view, instance).is_some_and(|loaded| !loaded.pending.is_empty());
    (cannot_found.then_some(Need::Pod))
        .or_else(|| difference(view, annotations(instance)?))
        .or(is_pending.then_some(Need::Restart))
}

pub fn has_current_pod(view: &View, instance: &Instance) -> bool {
    matches!(need(view, instance), None | Some(Need::Restart))
}

fn agent_image<'a>(instance: &'a Instance) -> Option<&'a String> {
    instance.pod.as_ref()?.metadata.annotations.as_ref()?.get(AGENT_IMAGE_ANNOTATION)
}

pub fn has_old_agent(view: &View, instance: &Instance) -> bool {
    agent_image(instance).is_some_and(|image| image != view.agent_image()) && !instance.pod_is_deleted()
}

/// Its pod was made during an update of the agents that has since been taken back.
pub fn has_failed_agent(view: &View, instance: &Instance) -> bool {
    let is_untried = agent_image(instance) != view.snapshot.status.agent_image.as_ref();
    let is_silent = instance.answer.is_none() && instance.node().is_some() && instance.lost_since.is_none();
    has_old_agent(view, instance) && is_untried && is_silent && is_long_unready(view, instance)
}

fn blames_spec(instance: &Instance) -> bool {
    instance.answer.and_then(|answer| answer.problem.as_ref()).is_some_and(|it| it.kind() == ProblemKind::BadSpec)
}

/// It has all that the spec asks for, and PostgreSQL does not take it. An earlier image may refuse what a later takes.
pub fn refuses(view: &View, instance: &Instance) -> bool {
    blames_spec(instance) && has_current_pod(view, instance)
}

pub fn is_long_unready(view: &View, instance: &Instance) -> bool {
    let Some(pod) = instance.pod.as_ref().filter(|_| !instance.pod_is_ready()) else { return false };
    let changed = instance.pod_condition("Ready").and_then(|ready| ready.last_transition_time.as_ref());
    view.snapshot.since(changed.or(pod.metadata.creation_timestamp.as_ref())) >= PATIENCE
}

/// Whether a new pod would interrupt work that is of use.
pub fn is_busy(view: &View, instance: &Instance) -> bool {
    matches!(instance.phase(), Phase::Initializing | Phase::Cloning | Phase::Rewinding) && !lacks_container(instance)
        || view.role(instance) == Some(Role::Primary) && view.primary_is_up()
}

/// It does not work, and is not about to. A pod on a lost node cannot be deleted, and one with a deleted claim is all
/// that keeps the data.
pub fn is_down(view: &View, instance: &Instance) -> bool {
    if instance.lost_since.is_some() || instance.pod_is_deleted() || instance.claim_is_deleted() {
        return false;
    }
    // With no primary, a postgres that runs or recovers is needed for the election.
    let is_sound = instance.answer.is_some_and(|answer| answer.problem.is_none()) && !lacks_container(instance);
    let may_recover = !is_stopped(instance) || is_sound;
    // All pods are unready for as long as a major upgrade takes.
    let is_returning = view.was_upgraded() && instance.runs(pod::OLD_POSTGRES) && obstacle(instance).is_none();
    let lingers = is_long_unready(view, instance) && !is_returning && (view.primary_is_up() || !may_recover);
    !is_busy(view, instance) && (cannot_start(instance) || unscheduled(instance).is_some() || lingers)
}

/// Waiting will not help.
pub fn cannot_start(instance: &Instance) -> bool {
    is_stopped(instance) && (obstacle(instance).is_some() || blames_spec(instance))
}

fn is_stopped(instance: &Instance) -> bool {
    matches!(instance.phase(), Phase::Pending | Phase::Silent | Phase::Waiting) || lacks_container(instance)
}

/// Its agent cannot see that, and goes on reporting what it last did or means to do: stopping, say, or cloning.
fn lacks_container(instance: &Instance) -> bool {
    let is_held_up = instance.is_swapping_container || obstacle(instance).is_some();
    is_held_up && !instance.runs(pod::POSTGRES) && !instance.runs(pod::OLD_POSTGRES)
}
