//! How closely a cluster is watched after a reconcile.
//!
//! A change to any of its objects wakes it at once. Timers are for the rest: what only agents know, and what comes due.

use std::time::Duration;

use howdah_crds::status::{ConditionType, PostgresClusterStatus};
use howdah_quorum::Epoch;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use crate::decide::change::rollout::Progress;
use crate::decide::lookups;
use crate::model::instance::Instance;
use crate::model::job::Job;
use crate::model::reason::Reason;
use crate::model::request::{Backup, Restore};
use crate::model::snapshot::Snapshot;
use crate::model::storage::LOW_PERCENT;
use crate::model::view::View;
use crate::model::{instances, routing};
use crate::render::plan::Plan;

const FAST: Duration = Duration::from_millis(500);
pub const SLOW: Duration = Duration::from_secs(5);
pub const AT_REST: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Requeue {
    /// Something has just happened.
    Soon(Duration),
    /// It is not as it should be, and nothing has happened for a while.
    Unsettled,
    /// It is well, and something is under way that may end or go wrong with no object changing.
    Watchful,
    /// It is well, and depends on what no watch covers: an object of the user's, or the hour.
    Polling {
        at_most: Duration,
    },
    /// Certificates bound the time between two checks.
    Resting {
        at_most: Duration,
    },
    Paused,
    /// It is paused and deleted. The deletion of the CRD would let it go, and changes none of its objects.
    Held,
}

/// For a reconcile that has carried out `plan`, and left this status.
pub fn after(snapshot: &Snapshot, view: Option<&View>, plan: &Plan, status: &PostgresClusterStatus) -> Requeue {
    match (interval(snapshot, status), view) {
        (wait, _) if wait < SLOW => Requeue::Soon(wait),
        (AT_REST, Some(view)) => at_rest(view, plan, status),
        _ => Requeue::Unsettled,
    }
}

/// Another reconcile may get further with no help from a person.
pub fn is_under_way(snapshot: &Snapshot, plan: &Plan, status: &PostgresClusterStatus) -> bool {
    let awaits_first_report = plan.awaits_provisioning && status.provisioned.is_none();
    let goes_on = (!is_at_rest(status) || awaits_first_report) && !status.is(ConditionType::Stalled);
    let has_written = !plan.is_empty() && plan.hindrances.is_empty();
    let is_restoring = Restore::all(&snapshot.objects).iter().any(|restore| !restore.is_finished());
    goes_on || has_written || is_restoring || !snapshot.sees_backups
}

/// Though an edit may have been refused.
pub fn all_are_well(status: &PostgresClusterStatus) -> bool {
    status.is(ConditionType::Healthy) || Reason::of(status, ConditionType::Healthy) == Some(Reason::EditRefused)
}

/// How long an agent gets to answer. On a busy node that can take seconds, which alone should raise no warning. Once
/// anything else is amiss, the reconcile must not wait so long.
pub fn patience(status: &PostgresClusterStatus, instance: &Instance, epoch: Option<Epoch>) -> Duration {
    let same_epoch = epoch.is_some_and(|epoch| status.epoch == epoch.0.try_into().ok());
    let all_is_well = all_are_well(status) && instance.pod_is_ready() && same_epoch;
    Duration::from_millis(if all_is_well { 8000 } else { 1500 })
}

/// Nothing is expected to happen by itself.
pub fn is_at_rest(status: &PostgresClusterStatus) -> bool {
    let awaits_backup = matches!(Reason::of(status, ConditionType::BackedUp), Some(Reason::Waiting | Reason::NoBackup));
    let healthy = Reason::of(status, ConditionType::Healthy);
    let is_well = all_are_well(status) && !awaits_backup || healthy == Some(Reason::Hibernated);
    is_well && !status.is(ConditionType::Reconciling) || healthy == Some(Reason::Deferred)
}

/// Agents are polled, and their phases change without any object changing. So the interval is short while something
/// has just happened, and grows the longer nothing does. The operator fits the longer ones to the size of the fleet.
pub fn interval(snapshot: &Snapshot, status: &PostgresClusterStatus) -> Duration {
    if is_at_rest(status) {
        return AT_REST;
    }
    let mut changes: Vec<Time> =
        status.conditions.iter().map(|condition| condition.last_transition_time.clone()).collect();
    for instance in instances::candidates(snapshot) {
        changes.extend(instance.pod_condition("Ready").and_then(|ready| ready.last_transition_time.clone()));
        changes.extend(
            instance.containers().filter_map(|status| status.state.as_ref()?.running.as_ref()?.started_at.clone()),
        );
    }
    let quiet = Duration::try_from(snapshot.since(changes.iter().max())).unwrap_or_default();
    (quiet / 40).clamp(FAST, SLOW)
}

fn at_rest(view: &View, plan: &Plan, status: &PostgresClusterStatus) -> Requeue {
    let snapshot = view.snapshot;
    let has_work = Job::all(snapshot).any(|job| !job.has_ended())
        || Backup::all(&snapshot.objects).iter().any(|backup| !backup.is_finished())
        || Restore::all(&snapshot.objects).iter().any(|restore| !restore.is_finished())
        || view.archive().and_then(|archive| archive.backups.as_ref()).is_some_and(|backups| backups.want.is_some());
    let mut volumes = snapshot.answers.values().flat_map(|answer| &answer.volumes);
    let may_grow = view.settings.grow_to.is_some() && volumes.any(|volume| volume.used_percent >= LOW_PERCENT - 10);
    let awaits_slot = Reason::of(status, ConditionType::SlotsAtRisk) == Some(Reason::NotCopied);
    let is_unsure = !plan.is_empty() || !snapshot.sees_backups || routing::unnamed(view).next().is_some();
    let at_most = (view.settings.tls.lifetime.min(view.settings.tls.ca_lifetime) / 32).max(AT_REST);
    let until_window = view.window_closed_until().map(|opening| snapshot.now.duration_until(opening).unsigned_abs());
    // What autoscalers are told changes when the maintenance window opens or closes.
    let at_most = if view.settings.window.is_some() {
        at_most.min(until_window.unwrap_or(Duration::from_mins(5)))
    } else {
        at_most
    };
    let needs_others_objects =
        || lookups::for_cluster(view).iter().chain(&lookups::for_backups(view)).any(|key| snapshot.own(key).is_none());
    // A person may cure a stall by changing what no watch covers.
    if !plan.stalls.is_empty() || has_work || may_grow || awaits_slot || is_unsure || snapshot.deletion.is_some() {
        Requeue::Watchful
    } else if plan.progress == Progress::Deferred {
        Requeue::Polling { at_most: at_most.min(until_window.unwrap_or(AT_REST)) }
    } else if needs_others_objects() {
        Requeue::Polling { at_most }
    } else {
        Requeue::Resting { at_most }
    }
}
