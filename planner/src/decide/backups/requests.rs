//! Starts a Job for each PostgresBackup, one at a time, and fails those whose Jobs ended with no verdict.

use howdah_contract::job::SCHEDULE_LABEL;
use howdah_crds::backup::BackupType;

use super::schedules::Schedules;
use crate::model::job::{Ending, Holdup, Job};
use crate::model::kind::{Key, Kind};
use crate::model::request::Backup;
use crate::model::snapshot::Snapshot;
use crate::model::view::View;

pub enum BackupAction {
    Wait(BackupWait),
    Start,
    /// Its Job exists, and its status does not name that yet.
    NoteJob(Key),
    Report(Holdup),
    JobEnded(Ending),
    JobDeleted(Key),
}

pub enum BackupWait {
    NoRepository,
    Replica,
    Restore,
    NoPrimary,
    OtherBackup(String),
}

/// A scheduled Job that failed before it could make its PostgresBackup. It gets one, which the next reconcile fails.
pub struct UnrecordedBackup {
    pub key: Key,
    pub schedule: String,
    pub kind: BackupType,
}

pub fn decide(view: &View, backups: &[Backup]) -> Vec<(Backup, BackupAction)> {
    let open = || backups.iter().filter(|backup| !backup.is_finished());
    let job_of = |backup: &Backup| Job::find(view.snapshot, &backup.started_job().unwrap_or(backup.request.job_key()));
    let mut running = open().find(|backup| job_of(backup).is_some()).map(Backup::name);
    let mut actions = Vec::new();
    for backup in open() {
        let action = match (job_of(backup), backup.started_job()) {
            (Some(job), started) => match job.ending() {
                Some(ending) => Some(BackupAction::JobEnded(ending)),
                None if started.is_none() => Some(BackupAction::NoteJob(job.key)),
                None => job.holdup().map(BackupAction::Report),
            },
            (None, Some(key)) => Some(BackupAction::JobDeleted(key)),
            (None, None) => Some(wait(view, running).map_or(BackupAction::Start, BackupAction::Wait)),
        };
        if matches!(action, Some(BackupAction::Start)) {
            running = Some(backup.name());
        }
        actions.extend(action.map(|action| (backup.clone(), action)));
    }
    actions
}

fn wait(view: &View, running: Option<&str>) -> Option<BackupWait> {
    if view.settings.backup.is_none() {
        Some(BackupWait::NoRepository)
    } else if view.takes_no_writes() {
        Some(BackupWait::Replica)
    } else if view.snapshot.restoring().is_some() {
        Some(BackupWait::Restore)
    } else if !view.instances.primary_serves() {
        Some(BackupWait::NoPrimary)
    } else {
        running.map(|other| BackupWait::OtherBackup(other.to_owned()))
    }
}

pub fn unrecorded(snapshot: &Snapshot, schedules: &Schedules) -> Vec<UnrecordedBackup> {
    let last = snapshot.status.backup.as_ref().and_then(|status| status.last_backup.as_ref());
    let failed = Job::all(snapshot).filter(|job| job.has_ended() && !job.succeeded());
    let unrecorded = failed.filter_map(|job| {
        let schedule = schedules.backups.iter().find(|schedule| job.label(SCHEDULE_LABEL) == Some(&schedule.name))?;
        let key = Kind::PostgresBackup.named(&job.key.name);
        let is_news = snapshot.get(&key).is_none() && last.is_none_or(|last| last.0 <= job.created());
        is_news.then(|| UnrecordedBackup { key, schedule: schedule.name.clone(), kind: schedule.kind })
    });
    unrecorded.collect()
}
