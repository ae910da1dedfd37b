//! What is wrong with one instance, in words that stay the same while the trouble does.

use howdah_contract::report::ProblemKind;
use howdah_crds::names;
use howdah_crds::status::{Phase, Role};
use jiff::SignedDuration;
use k8s_openapi::api::core::v1::{ContainerStatus, Pod, PodCondition};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use crate::claim::Claim;
use crate::objects::pod::{AGENT, INSTALL, OLD_POSTGRES, POSTGRES};
use crate::snapshot::Instance;
use crate::view::View;

/// How long a pod may wait for a node before a person is called. An autoscaler may be adding one.
const SCHEDULING: SignedDuration = SignedDuration::from_mins(2);
/// How long an agent may take from its start to its first answer.
const WAKING: SignedDuration = SignedDuration::from_secs(15);
const REMEMBERED: SignedDuration = SignedDuration::from_hours(24);
const PULL_ERRORS: [&str; 4] = ["ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName"];

/// None for a primary that serves, or a voter that streams.
pub fn trouble(view: &View, instance: &Instance) -> Option<String> {
    let pod = names::pod(&instance.name);
    let leads = view.role(instance) == Some(Role::Primary);
    let working = if leads { view.primary_phase() == Some(Phase::Serving) } else { view.streams(instance) };
    let problem = instance.answer.and_then(|answer| answer.problem.as_ref());
    let problem = problem.filter(|problem| !working || problem.kind() == ProblemKind::FailedVolume);
    let what = if let (Some(node), Some(since)) = (&instance.last_node, instance.lost_since) {
        format!("lost its node {node} at {since:.0}")
    } else if instance.claim_is_deleted() {
        "is losing its volume, whose claim was deleted".to_owned()
    } else if let Some(deadline) = instance.pod.as_ref().and_then(|it| it.metadata.deletion_timestamp.as_ref()) {
        match view.snapshot.now > deadline.0 {
            true => format!("does not stop (if its node is gone for good, delete the Node, which frees the pod {pod})"),
            false => "is stopping".to_owned(),
        }
    } else if instance.is_fenced {
        format!("is fenced, until `kubectl howdah unfence {}`", instance.name)
    } else if let Some(obstacle) = obstacle(instance) {
        obstacle
    } else if let Some(setback) = setback(instance) {
        setback
    } else if instance.is_swapping_container {
        "is restarting with a new image".to_owned()
    } else if instance.pod.is_none() {
        "has no pod yet".to_owned()
    } else if let Some(condition) = unscheduled(instance) {
        refusal(condition)
    } else if let Some(problem) = problem {
        format!("reports: {}", problem.message)
    } else if !working {
        match instance.phase() {
            Phase::Pending => "is starting".to_owned(),
            Phase::Silent if has_just_started(view, instance) => "is starting".to_owned(),
            Phase::Silent => format!("does not answer: check its node, and `kubectl logs {pod} -c agent`"),
            Phase::Waiting => "is waiting to start PostgreSQL".to_owned(),
            Phase::Initializing => match instance.answer.and_then(|answer| answer.progress.as_ref()) {
                Some(progress) => format!("is getting the data: {progress}"),
                None => "is preparing the data".to_owned(),
            },
            Phase::Cloning => "is copying the primary".to_owned(),
            Phase::Rewinding => "is rewinding to follow the primary".to_owned(),
            Phase::Detached => "receives no WAL".to_owned(),
            Phase::Opening => "keeps clients out until enough standbys follow it".to_owned(),
            Phase::Blocked => "has too few standbys to commit".to_owned(),
            Phase::Stopping => "is stopping".to_owned(),
            Phase::Upgrading => "is stopped for the major upgrade".to_owned(),
            Phase::Streaming | Phase::Serving => "has not acted on the leadership record yet".to_owned(),
        }
    } else if !view.is_voter(instance) {
        "is catching up, and is not a voter yet".to_owned()
    } else if !instance.pod_is_ready() {
        "has a pod that is not ready".to_owned()
    } else {
        return None;
    };
    Some(format!("{} {what}", instance.name))
}

fn has_just_started(view: &View, instance: &Instance) -> bool {
    let agent = instance.containers().find(|container| container.name == AGENT);
    let started = agent.and_then(|agent| agent.state.as_ref()?.running.as_ref()?.started_at.as_ref());
    started.is_some() && view.snapshot.since(started) < WAKING && !instance.pod_is_ready()
}

pub fn unscheduled<'a>(instance: &'a Instance) -> Option<&'a PodCondition> {
    instance.pod_condition("PodScheduled").filter(|condition| condition.status == "False")
}

fn refusal(condition: &PodCondition) -> String {
    format!("cannot be scheduled: {}", condition.message.as_deref().unwrap_or("no node fits").trim_end_matches('.'))
}

/// Why the instance has long had no node. One whose volume went with a lost node is a matter for `replaceAfter`.
pub fn stranded(view: &View, instance: &Instance) -> Option<String> {
    let condition = unscheduled(instance).filter(|_| instance.lost_since.is_none())?;
    (view.snapshot.since(condition.last_transition_time.as_ref()) >= SCHEDULING).then(|| {
        format!(
            "{} {}. Add or free a node that fits spec.placement, spec.resources, spec.podTemplate and its volume.",
            instance.name,
            refusal(condition)
        )
    })
}

/// What keeps the pod from starting, where waiting is unlikely to help.
pub fn obstacle(instance: &Instance) -> Option<String> {
    if instance.answer.is_some() && instance.pod_is_ready() {
        return None;
    }
    let container = instance.containers().find_map(|container| container_obstacle(instance, container));
    container.or_else(|| match (instance.warning.filter(|_| !awaits_kubelet(instance))?, &instance.pod) {
        (warning, None) => Some(format!("cannot get a pod (check spec.podTemplate and spec.resources): {warning}")),
        (warning, Some(_)) => Some(format!("cannot get a volume (check spec.storage): {warning}")),
    })
}

fn container_obstacle(instance: &Instance, container: &ContainerStatus) -> Option<String> {
    let (pod, name) = (names::pod(&instance.name), &container.name);
    let waiting = container.state.as_ref()?.waiting.as_ref()?;
    Some(match waiting.reason.as_deref()? {
        reason if PULL_ERRORS.contains(&reason) => unpulled(instance.pod.as_ref()?, name)?,
        // The second is how CRI-O refuses the name of an image that has no registry in it.
        "CreateContainerConfigError" | "ImageInspectError" => {
            format!("cannot start its container {name}: {}", waiting.message.as_deref()?)
        }
        "CrashLoopBackOff" if oom_kill(container).is_some() => format!("has a container {}", short_of_memory(name)),
        "CrashLoopBackOff" => format!("has a container that keeps failing: see `kubectl logs {pod} -c {name}`"),
        _ => return None,
    })
}

/// After a change in place, a container's status names the image that ran last.
fn unpulled(pod: &Pod, name: &str) -> Option<String> {
    let spec = pod.spec.as_ref()?;
    let image =
        spec.init_containers.iter().flatten().chain(&spec.containers).find(|it| it.name == name)?.image.as_ref()?;
    let source = match name {
        POSTGRES => "spec.image",
        OLD_POSTGRES => "status.image",
        INSTALL | AGENT => "the operator's HOWDAH_AGENT_IMAGE",
        _ => "spec.podTemplate",
    };
    Some(format!("cannot pull the image {image}: check {source}, and the pull secrets in spec.podTemplate"))
}

/// For the pod of a Job that pulls an instance's images.
pub fn pull_failure(pod: &Pod) -> Option<String> {
    let status = pod.status.as_ref()?;
    status.init_container_statuses.iter().chain(&status.container_statuses).flatten().find_map(|container| {
        let waiting = container.state.as_ref()?.waiting.as_ref()?;
        match waiting.reason.as_deref()? {
            reason if PULL_ERRORS.contains(&reason) => unpulled(pod, &container.name),
            "ImageInspectError" => Some(format!("cannot pull an image: {}", waiting.message.as_deref()?)),
            _ => None,
        }
    })
}

/// It has its node and its volumes, and no container has started yet.
pub fn awaits_kubelet(instance: &Instance) -> bool {
    let is_bound = instance.claim.iter().chain(&instance.wal_claim).all(Claim::is_provisioned);
    let has_started = instance.containers().any(|it| it.container_id.is_some()) || instance.runs(AGENT);
    instance.node().is_some() && is_bound && !has_started
}

/// Such as a volume that does not attach or mount. It often passes, as when the volume is still leaving another node.
fn setback(instance: &Instance) -> Option<String> {
    Some(format!("does not start: {}", instance.warning.filter(|_| awaits_kubelet(instance))?))
}

/// The same, once it has lasted.
pub fn lasting_setback(view: &View, instance: &Instance) -> Option<String> {
    let scheduled = instance.pod_condition("PodScheduled")?.last_transition_time.as_ref();
    let has_lasted = view.snapshot.since(scheduled) >= SCHEDULING && instance.lost_since.is_none();
    Some(format!("{} {}", instance.name, setback(instance).filter(|_| has_lasted)?))
}

fn oom_kill(container: &ContainerStatus) -> Option<&Time> {
    let mut endings = container.state.iter().chain(&container.last_state).filter_map(|it| it.terminated.as_ref());
    endings.find(|it| it.reason.as_deref() == Some("OOMKilled"))?.finished_at.as_ref()
}

/// The last time that the kernel killed one of the pod's containers, and that one's name.
pub fn last_oom_kill<'a>(instance: &'a Instance) -> Option<(&'a Time, &'a str)> {
    instance.containers().filter_map(|it| Some((oom_kill(it)?, it.name.as_str()))).max()
}

fn short_of_memory(container: &str) -> String {
    let remedy = match container {
        POSTGRES | OLD_POSTGRES => "raise the memory in spec.resources, or lower work_mem or max_connections",
        _ => "raise its memory in spec.podTemplate",
    };
    format!("{container} that was OOMKilled: {remedy}")
}

/// It is said for a while after the instance is back, since it will happen again.
pub fn recent_oom_kill(view: &View, instance: &Instance) -> Option<String> {
    let (time, container) = last_oom_kill(instance).filter(|(time, _)| view.snapshot.since(Some(time)) < REMEMBERED)?;
    Some(format!("At {:.0}, {} had a container {}", time.0, instance.name, short_of_memory(container)))
}
