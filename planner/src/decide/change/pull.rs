//! Whether an instance's node has the images that it is about to need. Until all have, nothing is stopped.

use jiff::SignedDuration;
use k8s_openapi::api::core::v1::Pod;

use super::needs;
use crate::model::instance::Instance;
use crate::model::job::{Job, pod_phase};
use crate::model::obstacle::Obstacle;
use crate::model::view::View;
use crate::template::pull_pod::{self, PullJob};

/// A Job that a quota or a policy leaves without a pod holds a change up no longer than this.
const PATIENCE: SignedDuration = SignedDuration::from_secs(30);
/// The same for a pod that cannot begin to pull, as on a node that has no address left for it.
const SANDBOX_PATIENCE: SignedDuration = SignedDuration::from_mins(2);

pub enum Pull {
    UnderWay,
    /// With the Job's pod, which shows why. The kubelet keeps trying.
    Failing(Box<Pod>),
}

pub fn job(view: &View, instance: &Instance) -> Option<PullJob> {
    if needs::has_current_pod(view, instance) { None } else { pull_pod::job(view, instance) }
}

/// None once there is nothing to wait for. A node that has no room for the Job's pod fails it, and so goes without.
pub fn awaited(view: &View, instance: &Instance) -> Option<Pull> {
    let key = job(view, instance)?.key;
    let Some(job) = Job::find(view.snapshot, &key) else {
        return view.snapshot.ahead(view.snapshot.status.pull_retry_at.as_ref()).is_none().then_some(Pull::UnderWay);
    };
    if job.has_ended() {
        return None;
    }
    let Some(pod) = job.pod() else { return (job.age() < PATIENCE).then_some(Pull::UnderWay) };
    if Obstacle::of_pull(pod).is_some() {
        return Some(Pull::Failing(pod.clone().into()));
    }
    // Its first container has Howdah's image, which the node has.
    let mut helpers = pod.status.iter().flat_map(|status| status.init_container_statuses.iter().flatten());
    let is_stuck = job.age() >= SANDBOX_PATIENCE && helpers.all(|helper| helper.container_id.is_none());
    (pod_phase(pod) == "Pending" && !is_stuck).then_some(Pull::UnderWay)
}
