//! Whether an instance's node has the images that it is about to need. Until all have, nothing is stopped.

use jiff::{SignedDuration, Timestamp};

use super::needs::{Need, need};
use crate::objects::{Object, pull};
use crate::plan::jobs::Job;
use crate::report::instance::pull_failure;
use crate::snapshot::Instance;
use crate::view::View;

/// A Job that a quota or a policy leaves without a pod holds a change up no longer than this.
const PATIENCE: SignedDuration = SignedDuration::from_secs(30);
/// The same for a pod that cannot begin to pull, as on a node that has no address left for it.
const SANDBOX_PATIENCE: SignedDuration = SignedDuration::from_mins(2);
const RETRY: SignedDuration = SignedDuration::from_hours(1);

pub enum Pull {
    UnderWay,
    /// With the reason. The kubelet keeps trying.
    Failing(String),
}

pub fn job(view: &View, instance: &Instance) -> Option<Object> {
    need(view, instance).filter(|need| *need != Need::Restart).and_then(|_| pull::job(view, instance))
}

/// None once there is nothing to wait for. A node that has no room for the Job's pod fails it, and so goes without.
pub fn awaited(view: &View, instance: &Instance) -> Option<Pull> {
    let key = job(view, instance)?.key;
    let Some(job) = Job::find(view.snapshot, &key) else {
        return view.snapshot.ahead(view.snapshot.status.pull_retry_at.as_ref()).is_none().then_some(Pull::UnderWay);
    };
    if job.end().is_some() {
        return None;
    }
    let age = view.snapshot.now.duration_since(job.created());
    let Some(pod) = job.pod() else { return (age < PATIENCE).then_some(Pull::UnderWay) };
    let status = pod.status.clone().unwrap_or_default();
    let has_started = status.phase.is_some_and(|it| it != "Pending");
    // Its first container has Howdah's image, which the node has.
    let is_stuck =
        age >= SANDBOX_PATIENCE && status.init_container_statuses.iter().flatten().all(|it| it.container_id.is_none());
    pull_failure(pod).map(Pull::Failing).or((!has_started && !is_stuck).then_some(Pull::UnderWay))
}

/// The next `status.pullRetryAt`.
pub fn retry_at(view: &View, is_refused: bool) -> Option<Timestamp> {
    let snapshot = view.snapshot;
    snapshot.ahead(snapshot.status.pull_retry_at.as_ref()).or(is_refused.then(|| snapshot.now + RETRY))
}
