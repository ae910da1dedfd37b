//! What a drill cannot do for itself: record that it was killed or never started, and have its volume deleted.

use howdah_contract::job::{DRILL_FORMAT, Drill, DrillOutcome, LAST_DRILL_KEY};
use k8s_openapi::api::core::v1::PersistentVolume;
use kube::ResourceExt;
use serde_json::json;

use crate::kind::{Key, Kind};
use crate::objects::job::{DRILL_VOLUME, TASK_LABEL, VERIFY};
use crate::objects::{Object, schedules};
use crate::plan::jobs::Job;
use crate::plan::{Plan, Step, drift};
use crate::view::View;

/// `entry` is a key of the ConfigMap `NAME-drills`.
pub fn recorded(view: &View, entry: &str) -> Option<Drill> {
    let text = view.snapshot.own(&schedules::drill_log_key(view))?["data"][entry].as_str()?;
    serde_json::from_str(text).ok().filter(|drill: &Drill| drill.format <= DRILL_FORMAT)
}

pub(super) fn running_job(view: &View) -> Option<Key> {
    let running = recorded(view, LAST_DRILL_KEY).filter(|drill| drill.outcome == DrillOutcome::Running);
    running.map(|drill| Kind::Job.named(drill.job))
}

pub(super) fn plan(view: &View, plan: &mut Plan) {
    let (snapshot, key) = (view.snapshot, schedules::drill_log_key(view));
    let last = recorded(view, LAST_DRILL_KEY);
    let killed = || {
        let key = running_job(view)?;
        let deleted = format!("The Job {} was deleted before the drill was finished.", key.name);
        let message = Job::find(snapshot, &key).map_or(Some(deleted), |job| job.end())?;
        Some((key.name, last.as_ref()?.started, message))
    };
    let unrecorded = || {
        let is_later = |job: &Job| last.as_ref().is_none_or(|it| it.job != job.key.name && it.started < job.created());
        let drills = Job::all(snapshot).filter(|job| job.label(TASK_LABEL) == Some(VERIFY) && is_later(job));
        let job = drills.max_by_key(Job::created).filter(|job| !job.succeeded())?;
        Some((job.key.name.clone(), job.created(), job.end()?))
    };
    let Some((job, started, message)) = killed().or_else(unrecorded).filter(|_| snapshot.own(&key).is_some()) else {
        return;
    };
    let outcome = DrillOutcome::Failed { finished: snapshot.now, message, damaged: None };
    let drill = json!(Drill { format: DRILL_FORMAT, job, started, outcome }).to_string();
    let step = drift::ensure(snapshot, &Object { key, json: json!({"data": {LAST_DRILL_KEY: drill}}) });
    plan.run(step.map(|step| Step { event: None, ..step }));
}

/// Whether it was made for a drill's claim, and would outlast that. One that existed before and was merely bound to
/// the claim is not named after it, and is somebody's to keep.
pub fn would_be_left_behind(volume: &PersistentVolume) -> bool {
    let Some((spec, claim)) = volume.spec.as_ref().and_then(|spec| Some((spec, spec.claim_ref.as_ref()?))) else {
        return false;
    };
    spec.persistent_volume_reclaim_policy.as_deref() == Some("Retain")
        && claim.name.as_ref().is_some_and(|name| name.ends_with(&format!("-{DRILL_VOLUME}")))
        && claim.uid.as_ref().is_some_and(|uid| !uid.is_empty() && volume.name_any().ends_with(uid))
}
