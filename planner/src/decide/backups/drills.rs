//! What follows from a drill that has failed: a record of that, a full backup, and another drill.

use howdah_contract::job::{DRILL_FORMAT, Drill, DrillOutcome, LAST_DRILL_KEY, LAST_GOOD_DRILL_KEY};
use howdah_contract::report::Want;
use howdah_crds::backup::{BackupPhase, BackupType};
use howdah_crds::names;
use jiff::SignedDuration;

use crate::model::job::Job;
use crate::model::kind::{Key, Kind};
use crate::model::naming::{drill_log_key, fingerprint};
use crate::model::request::Backup;
use crate::model::snapshot::Snapshot;
use crate::model::view::View;

const TOKEN_STEM: &str = "drill";
/// A drill that fails this soon after such a backup has a cause that another would not cure.
const RESPITE: SignedDuration = SignedDuration::from_hours(24);

pub fn running_job(snapshot: &Snapshot) -> Option<Key> {
    let running = snapshot.drill(LAST_DRILL_KEY).filter(|drill| drill.outcome == DrillOutcome::Running);
    running.map(|drill| Kind::Job.named(drill.job))
}

/// Of a drill that was killed, or never started.
pub fn unrecorded_failure(snapshot: &Snapshot) -> Option<Drill> {
    snapshot.own(&drill_log_key(&snapshot.name))?;
    let last = snapshot.drill(LAST_DRILL_KEY);
    let killed = || {
        let key = running_job(snapshot)?;
        let message = match Job::find(snapshot, &key) {
            Some(job) => job.ending()?.to_string(),
            None => format!("The Job {} was deleted before the drill was finished.", key.name),
        };
        Some((key.name, last.as_ref()?.started, message))
    };
    let never_started = || {
        let is_later =
            |job: &Job| last.as_ref().is_none_or(|last| last.job != job.key.name && last.started < job.created());
        let drills = Job::all(snapshot).filter(|job| job.is_drill() && is_later(job));
        let job = drills.max_by_key(Job::created).filter(|job| !job.succeeded())?;
        Some((job.key.name.clone(), job.created(), job.ending()?.to_string()))
    };
    let (job, started, message) = killed().or_else(never_started)?;
    let outcome = DrillOutcome::Failed { finished: snapshot.now, message, damaged: None };
    Some(Drill { format: DRILL_FORMAT, job, started, outcome })
}

/// The last drill, if it has failed and no other is under way.
fn failed(view: &View) -> Option<Drill> {
    let is_on = view.settings.backup.as_ref().is_some_and(|backup| !backup.drills.suspend);
    let last =
        view.snapshot.drill(LAST_DRILL_KEY).filter(|last| matches!(last.outcome, DrillOutcome::Failed { .. }))?;
    (is_on && !Job::all(view.snapshot).any(|job| job.is_drill() && !job.has_ended())).then_some(last)
}

fn occasion(drill: &Drill) -> String {
    format!("{:.7}", fingerprint((&drill.job, drill.started)))
}

fn is_followed_by_full_backup(drill: &Drill, backups: &[Backup]) -> bool {
    backups.iter().map(|backup| &backup.status).any(|status| {
        let is_later = status.started.as_ref().is_some_and(|time| time.0 > drill.started);
        is_later && status.phase == BackupPhase::Succeeded && status.kind == Some(BackupType::Full)
    })
}

pub fn want(view: &View, backups: &[Backup]) -> Option<Want> {
    let drill = failed(view).filter(|drill| !is_followed_by_full_backup(drill, backups))?;
    let last_good = view.snapshot.drill(LAST_GOOD_DRILL_KEY).map(|drill| drill.started);
    let was_in_vain = |backup: &Backup| {
        let is_for_drill = backup.wanted_for().is_some_and(|occasion| occasion.starts_with(TOKEN_STEM));
        let is_recent = backup.ended() > last_good
            && backup.ended().is_some_and(|ended| drill.started.duration_since(ended) < RESPITE);
        is_for_drill && backup.status.phase == BackupPhase::Succeeded && is_recent
    };
    let (token, reason) = (format!("{TOKEN_STEM}{}", occasion(&drill)), format!("the drill {} failed", drill.job));
    (!backups.iter().any(was_in_vain)).then_some(Want { token, reason })
}

pub fn repetition(view: &View, backups: &[Backup]) -> Option<Key> {
    let drill = failed(view).filter(|drill| is_followed_by_full_backup(drill, backups))?;
    let key = Kind::Job.named(format!("{}-{}", names::drill_cron_job(view.name()), occasion(&drill)));
    (view.archive().is_some() && view.snapshot.status.restore.is_none() && view.snapshot.get(&key).is_none())
        .then_some(key)
}
