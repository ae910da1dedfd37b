//! What backups need. None of it can hold up the cluster itself.

pub mod drills;
pub mod requests;
pub mod schedules;
pub mod wanted;

use howdah_contract::job::Drill;

use self::requests::{BackupAction, UnrecordedBackup};
use self::schedules::Schedules;
use self::wanted::WantedBackup;
use crate::model::job::{Job, Stuck};
use crate::model::kind::Key;
use crate::model::request::Backup;
use crate::model::view::View;

pub struct Backups {
    /// None without a repository, or until the cluster has data.
    pub schedules: Option<Schedules>,
    pub stuck_jobs: Vec<(Key, Stuck)>,
    pub requests: Vec<(Backup, BackupAction)>,
    pub unrecorded: Vec<UnrecordedBackup>,
    pub wanted: Option<WantedBackup>,
    /// The PostgresBackups that the operator asked for, and that no longer tell anyone anything.
    pub spent: Vec<Key>,
    /// A drill that has failed, and could not record that itself.
    pub failed_drill: Option<Drill>,
    /// The Job that repeats a failed drill.
    pub repeated_drill: Option<Key>,
}

pub fn decide(view: &View) -> Backups {
    let backups = Backup::all(&view.snapshot.objects);
    let schedules = view.settings.backup.as_ref().and_then(|backup| schedules::in_force(view, backup));
    Backups {
        stuck_jobs: Job::all(view.snapshot).filter_map(|job| Some((job.key.clone(), job.stuck()?))).collect(),
        requests: requests::decide(view, &backups),
        unrecorded: schedules.iter().flat_map(|schedules| requests::unrecorded(view.snapshot, schedules)).collect(),
        wanted: wanted::decide(view, &backups),
        spent: wanted::spent(view, &backups),
        failed_drill: drills::unrecorded_failure(view.snapshot),
        repeated_drill: drills::repetition(view, &backups),
        schedules,
    }
}
