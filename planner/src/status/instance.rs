//! What is wrong with one instance, in words that stay the same while the trouble does.

use howdah_contract::report::ProblemKind;
use howdah_crds::names;
use howdah_crds::status::Phase;
use jiff::SignedDuration;
use k8s_openapi::api::core::v1::PodCondition;

use crate::model::instance::Instance;
use crate::model::obstacle::{Obstacle, awaits_kubelet, last_oom_kill};
use crate::model::view::View;
use crate::render::words::{self, short_of_memory};

/// How long a pod may wait for a node before a person is called. An autoscaler may be adding one.
const SCHEDULING: SignedDuration = SignedDuration::from_mins(2);
/// How long an agent may take from its start to its first answer.
const WAKING: SignedDuration = SignedDuration::from_secs(15);
const REMEMBERED: SignedDuration = SignedDuration::from_hours(24);

/// None for a primary that serves, or a voter that streams.
pub fn trouble(view: &View, instance: &Instance) -> Option<String> {
    let pod = names::pod(&instance.name);
    let is_working = instance.serves() || instance.streams();
    let problem = instance.problem().filter(|problem| !is_working || problem.kind() == ProblemKind::FailedVolume);
    let what = if let (Some(node), Some(since)) = (&instance.last_node, instance.lost_since) {
        format!("lost its node {node} at {since:.0}")
    } else if instance.pvc_is_deleted() {
        "is losing its volume, whose claim was deleted".to_owned()
    } else if let Some(deadline) = instance.pod.as_ref().and_then(|pod| pod.metadata.deletion_timestamp.as_ref()) {
        match view.snapshot.now > deadline.0 {
            true => format!("does not stop (if its node is gone for good, delete the Node, which frees the pod {pod})"),
            false => "is stopping".to_owned(),
        }
    } else if instance.is_fenced {
        format!("is fenced, until `kubectl howdah unfence {}`", instance.name)
    } else if let Some(obstacle) = Obstacle::of(instance) {
        words::obstacle(instance, &obstacle)
    } else if let Some(setback) = setback(instance) {
        setback
    } else if instance.is_swapping_container {
        "is restarting with a new image".to_owned()
    } else if instance.pod.is_none() {
        "has no pod yet".to_owned()
    } else if let Some(condition) = instance.unscheduled() {
        refusal(condition)
    } else if let Some(problem) = problem {
        format!("reports: {}", problem.message)
    } else if !is_working {
        activity(view, instance)
    } else if !instance.is_voter {
        "is catching up, and is not a voter yet".to_owned()
    } else if !instance.pod_is_ready() {
        "has a pod that is not ready".to_owned()
    } else {
        return None;
    };
    Some(format!("{} {what}", instance.name))
}

fn activity(view: &View, instance: &Instance) -> String {
    let started = instance.agent_started_at();
    let has_just_started = started.is_some() && view.snapshot.since(started) < WAKING && !instance.pod_is_ready();
    match instance.phase() {
        Phase::Pending => "is starting".to_owned(),
        Phase::Silent if has_just_started => "is starting".to_owned(),
        Phase::Silent => {
            format!("does not answer: check its node, and `kubectl logs {} -c agent`", names::pod(&instance.name))
        }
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
}

fn refusal(condition: &PodCondition) -> String {
    format!("cannot be scheduled: {}", condition.message.as_deref().unwrap_or("no node fits").trim_end_matches('.'))
}

/// Why the instance has long had no node. One whose volume went with a lost node is a matter for `replaceAfter`.
pub fn stranded(view: &View, instance: &Instance) -> Option<String> {
    let condition = instance.unscheduled()?;
    (instance.lost_since.is_none() && view.snapshot.since(condition.last_transition_time.as_ref()) >= SCHEDULING).then(
        || {
            format!(
                "{} {}. Add or free a node that fits spec.placement, spec.resources, spec.podTemplate and its volume.",
                instance.name,
                refusal(condition)
            )
        },
    )
}

/// Such as a volume that does not attach or mount. It often passes, as when the volume is still leaving another node.
fn setback(instance: &Instance) -> Option<String> {
    let warning = instance.warning?;
    awaits_kubelet(instance).then(|| format!("does not start: {warning}"))
}

/// The same, once it has lasted.
pub fn lasting_setback(view: &View, instance: &Instance) -> Option<String> {
    let (setback, scheduled) = (setback(instance)?, instance.pod_condition("PodScheduled")?);
    let has_lasted =
        view.snapshot.since(scheduled.last_transition_time.as_ref()) >= SCHEDULING && instance.lost_since.is_none();
    has_lasted.then(|| format!("{} {setback}", instance.name))
}

/// It is said for a while after the instance is back, since it will happen again.
pub fn recent_oom_kill(view: &View, instance: &Instance) -> Option<String> {
    let (time, container) = last_oom_kill(instance).filter(|(time, _)| view.snapshot.since(Some(time)) < REMEMBERED)?;
    Some(format!("At {:.0}, {} had a container {}", time.0, instance.name, short_of_memory(container)))
}
