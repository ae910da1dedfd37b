//! Starts a Job for each PostgresBackup, one at a time, and fails those whose Jobs ended with no verdict.

use std::collections::BTreeMap;

use howdah_contract::job::{Origin, SCHEDULE_LABEL, Task};
use howdah_crds::backup::BackupPhase;
use howdah_crds::names::CLUSTER_LABEL;
use howdah_crds::status::Phase;
use jiff::Timestamp;
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::kind::{Key, Kind};
use crate::objects::{Object, job, schedules};
use crate::plan::jobs::Job;
use crate::plan::request::Backup;
use crate::plan::{Event, Plan, Step, Write};
use crate::view::View;

pub(super) fn plan(view: &View, backups: &[Backup], plan: &mut Plan) {
    let snapshot = view.snapshot;
    let open = || backups.iter().filter(|backup| !backup.is_finished());
    let job_of = |backup: &Backup| Job::find(snapshot, &started_job(backup).unwrap_or(backup.request.job_key()));
    let mut busy = open().find(|backup| job_of(backup).is_some()).map(Backup::name);
    for backup in open() {
        let request = &backup.request;
        let fail = |why: String| {
            // A Job that meant to try again has left its last error here.
            let last = backup.status.message.as_ref().filter(|message| !message.starts_with("The Job "));
            let message = last.map_or(why.clone(), |last| format!("{why} Its last word: {last}"));
            let event = Event::warning("BackupFailed", format!("The backup {} failed. {message}", backup.name()));
            request.finish(BackupPhase::Failed, &message, snapshot.now).map(|step| step.announced(event))
        };
        let steps = match (job_of(backup), started_job(backup)) {
            (Some(job), started) => match (job.end(), job.obstacle()) {
                (Some(end), _) => fail(end),
                (None, _) if started.is_none() => note_job(backup, &job.key),
                (None, Some(obstacle)) => request.say(&obstacle),
                (None, None) => None,
            },
            (None, Some(key)) => fail(format!("The Job {} was deleted before the backup was finished.", key.name)),
            (None, None) => match wait(view, busy) {
                Some(wait) => request.enter(BackupPhase::Pending, &wait),
                None => {
                    busy = Some(backup.name());
                    plan.errands.push(request.errand(start(view, backup).into_iter().flatten()));
                    None
                }
            },
        };
        plan.run(steps);
    }
    for job in Job::all(snapshot).filter(|job| job.end().is_some() && !job.succeeded()) {
        plan.run(record_for(view, &job));
    }
}

/// The Job that the backup is known to have had.
pub(super) fn started_job(backup: &Backup) -> Option<Key> {
    let scheduled = backup.object.labels().contains_key(SCHEDULE_LABEL).then(|| backup.name());
    backup.status.job.as_deref().or(scheduled).map(|name| Kind::Job.named(name))
}

fn wait(view: &View, busy: Option<&str>) -> Option<String> {
    let name = view.name();
    if view.settings.backup.is_none() {
        Some(format!("The cluster {name} has no repository: set its spec.backup.repository."))
    } else if view.takes_no_writes() {
        Some(format!("The cluster {name} is a replica, and takes no backups until it is promoted: back its source up."))
    } else if view.restoring().is_some() {
        Some(format!("Waiting for the restore of {name} to finish."))
    } else if view.primary_phase() != Some(Phase::Serving) {
        Some(format!("Waiting for the cluster {name} to take writes: see its condition Ready."))
    } else {
        busy.map(|other| format!("Waiting for the backup {other} to finish."))
    }
}

fn start(view: &View, backup: &Backup) -> Option<Vec<Step>> {
    let retention_seconds = view.settings.backup.as_ref()?.retention.as_secs();
    let (origin, kind) = (Origin::Request(backup.name().to_owned()), backup.object.spec.kind);
    let (key, task) = (backup.request.job_key(), Task::Backup { origin, kind, retention_seconds });
    let job = job::job(view, key.clone(), task, Some((Kind::PostgresBackup, &backup.request.json)))?;
    Some([Step::create(job)].into_iter().chain(note_job(backup, &key)).collect())
}

fn note_job(backup: &Backup, job: &Key) -> Option<Step> {
    let mut status = json!({"job": job.name});
    if backup.status.phase == BackupPhase::Pending {
        status["message"] = format!("The Job {} is starting.", job.name).into();
    }
    backup.request.update(status)
}

/// A scheduled Job that failed before it could make its PostgresBackup gets one, which the next pass fails.
fn record_for(view: &View, job: &Job) -> Option<Step> {
    let (name, key) = (job.label(SCHEDULE_LABEL)?, Kind::PostgresBackup.named(&job.key.name));
    let last = view.snapshot.status.backup.as_ref().and_then(|status| status.last_backup.as_ref());
    if view.snapshot.objects.contains_key(&key) || last.is_some_and(|last| last.0 > job.created()) {
        return None;
    }
    let schedules = schedules::in_force(view, view.settings.backup.as_ref()?)?;
    let kind = schedules.iter().find(|schedule| schedule.name == name)?.kind;
    let mut record = Object::kept(view.snapshot, key, json!({"spec": {"cluster": view.name(), "type": kind}}));
    record.json["metadata"]["labels"] = json!({CLUSTER_LABEL: view.name(), SCHEDULE_LABEL: name});
    Some(Step::create(record))
}

/// `absence` says why there is no cluster to back up.
pub fn without_cluster(objects: &BTreeMap<Key, Value>, absence: &str, now: Timestamp, plan: &mut Plan) {
    for backup in Backup::all(objects).iter().filter(|backup| !backup.is_finished()) {
        let Some(key) = started_job(backup) else {
            plan.run(backup.request.enter(BackupPhase::Pending, absence));
            continue;
        };
        let uid = objects.get(&key).and_then(|job| job["metadata"]["uid"].as_str());
        let stop = uid.map(|uid| Step::new(key, Write::Delete { uid: Some(uid.to_owned()), resource_version: None }));
        let message = "The cluster was deleted before the backup was finished.";
        plan.run(backup.request.finish(BackupPhase::Failed, message, now).into_iter().chain(stop));
    }
}
