//! The writes for backups and drills. All are made in the background, so none can hold up the cluster.

use std::collections::BTreeMap;

use howdah_contract::job::{LAST_DRILL_KEY, Origin, SCHEDULE_LABEL, Task};
use howdah_crds::backup::{BackupPhase, BackupType, PostgresBackup, PostgresBackupSpec};
use howdah_crds::names::{self, CLUSTER_LABEL, WANTED_LABEL};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::{Value, json};

use super::object::{Object, owner};
use super::plan::{Event, Plan, Step, Write};
use super::request::StatusUpdate;
use super::words::with_last_error;
use super::{access, jobs, patch};
use crate::decide::backups::Backups;
use crate::decide::backups::requests::{BackupAction, BackupWait, UnrecordedBackup};
use crate::decide::backups::schedules::Schedules;
use crate::decide::backups::wanted::WantedBackup;
use crate::model::kind::{Key, Kind};
use crate::model::labels;
use crate::model::naming::drill_log_key;
use crate::model::request::Backup;
use crate::model::stored::Stored;
use crate::model::view::View;

pub fn render(view: &View, backups: Backups, plan: &mut Plan) {
    let snapshot = view.snapshot;
    keep_objects(view, backups.schedules.as_ref(), plan);
    for (key, why) in backups.stuck_jobs {
        let event = Event::warning("JobStuck", format!("Deleted the Job {}, which {why}.", key.name));
        plan.push_background(Step::delete(snapshot, key).map(|step| step.announced(event)));
    }
    backups.requests.into_iter().for_each(|(backup, action)| answer(view, &backup, action, plan));
    for UnrecordedBackup { key, schedule, kind } in backups.unrecorded {
        let labels = labels::from_pairs([(CLUSTER_LABEL, view.name()), (SCHEDULE_LABEL, &schedule)]);
        plan.push_background([Step::create(Object::kept(snapshot, key, request(view, kind)).with_labels(labels))]);
    }
    if let Some(WantedBackup { key, want }) = backups.wanted {
        let note = format!("Asked for the backup {}, because {}.", key.name, want.reason.trim_end_matches('.'));
        let backup = Object::owned(snapshot, key, request(view, BackupType::Full)).labelled(WANTED_LABEL, want.token);
        plan.push_background([Step::create(backup).announced(Event::normal("BackupWanted", note))]);
    }
    backups.spent.into_iter().for_each(|key| plan.push_background(Step::delete(snapshot, key)));
    if let Some(drill) = backups.failed_drill {
        let log = Object::edit(drill_log_key(view.name())).with_entry(LAST_DRILL_KEY, json!(drill).to_string());
        plan.push_background(patch::ensure_quietly(snapshot, &log));
    }
    if let Some(key) = backups.repeated_drill {
        let note = format!("Started the drill {}, because a full backup has followed the one that failed.", key.name);
        let job = jobs::job(view, key, Task::Verify, Some(owner(Kind::PostgresCluster, &snapshot.name, &snapshot.uid)));
        plan.push_background(job.map(|step| step.announced(Event::normal("DrillRepeated", note))));
    }
}

fn request(view: &View, kind: BackupType) -> PostgresBackup {
    PostgresBackup::new("", PostgresBackupSpec { cluster: view.name().to_owned(), kind })
}

fn keep_objects(view: &View, schedules: Option<&Schedules>, plan: &mut Plan) {
    let (snapshot, mut wanted) = (view.snapshot, Vec::new());
    if let Some(backup) = &view.settings.backup {
        wanted = access::for_jobs(view, backup);
        wanted.retain(|object| object.key != Kind::ServiceAccount.named(view.account()));
        // Drills write its data.
        wanted.push(Object::owned(snapshot, drill_log_key(view.name()), ConfigMap::default()));
        wanted.extend(schedules.and_then(|schedules| jobs::cron_jobs(view, backup, schedules)).into_iter().flatten());
    }
    for object in &wanted {
        if snapshot.is_foreign(&object.key) {
            plan.hindrances.push(format!("Howdah needs the name of {}, which it did not make. Delete it.", object.key));
        } else if object.key.kind == Kind::CronJob {
            plan.push_background(patch::ensure_spec(snapshot, object.clone(), None));
        } else {
            plan.push_background(patch::ensure(snapshot, object));
        }
    }
    // A re-created cluster does not know its schedules at first, and the old ones go with their owner.
    let knows_schedules =
        view.settings.backup.is_none() || wanted.iter().any(|object| object.key.kind == Kind::CronJob);
    let cron_jobs =
        snapshot.all_own(Kind::CronJob).filter(|(_, object)| knows_schedules && object.has_owner(&snapshot.uid));
    let rights = [Kind::Role, Kind::RoleBinding].map(|kind| kind.named(names::job_role(view.name())));
    for key in cron_jobs.map(|(key, _)| key.clone()).chain(rights) {
        if wanted.iter().all(|object| object.key != key) {
            plan.push_background(Step::delete(snapshot, key));
        }
    }
}

fn answer(view: &View, backup: &Backup, action: BackupAction, plan: &mut Plan) {
    let request = &backup.request;
    let fail = |why: String| {
        let message = with_last_error(why, backup.status.last_error.as_ref());
        let event = Event::warning("BackupFailed", format!("The backup {} failed. {message}", backup.name()));
        request.finish(BackupPhase::Failed, &message, view.snapshot.now).map(|step| step.announced(event))
    };
    let step = match action {
        BackupAction::Wait(wait) => request.enter(BackupPhase::Pending, &describe(view.name(), wait)),
        BackupAction::Start => return plan.push_for(request, start(view, backup).into_iter().flatten()),
        BackupAction::NoteJob(key) => note_job(backup, &key),
        BackupAction::Report(holdup) => request.say(&holdup.to_string()),
        BackupAction::JobEnded(ending) => fail(ending.to_string()),
        BackupAction::JobDeleted(key) => {
            fail(format!("The Job {} was deleted before the backup was finished.", key.name))
        }
    };
    plan.push_background(step);
}

fn describe(name: &str, wait: BackupWait) -> String {
    match wait {
        BackupWait::NoRepository => format!("The cluster {name} has no repository: set its spec.backup.repository."),
        BackupWait::Replica => {
            format!("The cluster {name} is a replica, and takes no backups until it is promoted: back its source up.")
        }
        BackupWait::Restore => format!("Waiting for the restore of {name} to finish."),
        BackupWait::NoPrimary => format!("Waiting for the cluster {name} to take writes: see its condition Ready."),
        BackupWait::OtherBackup(other) => format!("Waiting for the backup {other} to finish."),
    }
}

fn start(view: &View, backup: &Backup) -> Option<Vec<Step>> {
    let task = view.settings.backup.as_ref()?.task(Origin::Request(backup.name().to_owned()), backup.spec.kind);
    let job = jobs::job_for(view, &backup.request, task)?;
    Some([job].into_iter().chain(note_job(backup, &backup.request.job_key())).collect())
}

fn note_job(backup: &Backup, job: &Key) -> Option<Step> {
    let update = StatusUpdate::of(&backup.request).set("job", &job.name);
    match backup.status.phase {
        BackupPhase::Pending => update.message(&format!("The Job {} is starting.", job.name)).step(),
        _ => update.step(),
    }
}

pub fn without_cluster(objects: &BTreeMap<Key, Value>, absence: &str, now: Timestamp, plan: &mut Plan) {
    for backup in Backup::all(objects).iter().filter(|backup| !backup.is_finished()) {
        let Some(key) = backup.started_job() else {
            plan.push_background(backup.request.enter(BackupPhase::Pending, absence));
            continue;
        };
        let uid = objects.get(&key).and_then(|job| Stored(job).uid());
        let stop = uid.map(|uid| Step::new(key, Write::Delete { uid: Some(uid.to_owned()), resource_version: None }));
        let message = "The cluster was deleted before the backup was finished.";
        plan.push_background(backup.request.finish(BackupPhase::Failed, message, now).into_iter().chain(stop));
    }
}
