//! `status.backup`, and the conditions Archiving and BackedUp. Nothing here changes while all is well.

use std::time::Duration;

use howdah_contract::backup_settings::{BackupSchedule, BackupSettings};
use howdah_contract::job::{Drill, DrillOutcome, LAST_DRILL_KEY, LAST_GOOD_DRILL_KEY};
use howdah_crds::backup::BackupPhase;
use howdah_crds::backup_status::{BackupStatus, DrillResult, DrillStatus, ScheduleStatus};
use howdah_crds::schedule::Cron;
use howdah_crds::status::ConditionType;
use howdah_crds::text;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::finding::{Finding, sentences};
use super::holdings;
use crate::decide::backups::schedules::{self, Schedules};
use crate::model::job::{self, Job};
use crate::model::naming::cron_job_key;
use crate::model::reason::Reason;
use crate::model::request::Backup;
use crate::model::snapshot::seconds;
use crate::model::stored::Stored;
use crate::model::view::View;
use crate::render::plan::Plan;

/// How long after its time a scheduled backup may take to begin.
const LATENESS: SignedDuration = SignedDuration::from_hours(1);

/// The status, Archiving and BackedUp.
pub fn report(view: Option<&View>, plan: &Plan) -> (Option<BackupStatus>, [Finding; 2]) {
    let Some((view, settings)) = view.and_then(|view| Some((view, view.settings.backup.as_ref()?))) else {
        return (
            None,
            [(); 2].map(|()| Finding::no(Reason::NotConfigured, "There are no backups: set spec.backup.repository.")),
        );
    };
    if view.takes_no_writes() {
        let message = "A replica neither archives nor takes backups. It begins to when it is promoted.";
        return (None, [(); 2].map(|()| Finding::no(Reason::Replica, message)));
    }
    let schedules = schedules::in_force(view, settings);
    let status = status(view, settings, schedules.as_ref());
    let archiving = match view.archive() {
        Some(archive) if archive.failure.is_empty() => Finding::yes(Reason::Archiving, "WAL reaches the repository."),
        Some(archive) => Finding::no(Reason::Failing, sentences([&archive.failure])),
        None => last(view, ConditionType::Archiving),
    };
    let backed_up = match view.snapshot.sees_backups {
        true => {
            backed_up(view, settings, &status, schedules.as_ref().map_or(&[], |schedules| &schedules.backups), plan)
        }
        false => last(view, ConditionType::BackedUp),
    };
    (Some(status), [archiving, backed_up])
}

/// The last report stands while there is no new one.
fn last(view: &View, kind: ConditionType) -> Finding {
    let is_report = |last: &Finding| !last.has_reason(Reason::NotConfigured) && !last.has_reason(Reason::Replica);
    Finding::last(&view.snapshot.status, kind).filter(is_report).unwrap_or_else(waiting)
}

fn retention_error(view: &View) -> Option<String> {
    let holdings = view.archive().and_then(|archive| archive.backups.as_ref()?.holdings.as_ref());
    if let Some(hold) = holdings.and_then(|holdings| holdings.unmatched_holds.first()) {
        return Some(format!(
            "spec.backup.keep.held names {hold:?}, and no backup has that name or id. Correct it, or remove it"
        ));
    }
    let good =
        Backup::all(&view.snapshot.objects).into_iter().filter(|backup| backup.status.phase == BackupPhase::Succeeded);
    good.max_by_key(Backup::ended)?.status.retention_error
}

fn waiting() -> Finding {
    Finding::unknown(Reason::Waiting, "No primary has read the repository yet.")
}

fn status(view: &View, settings: &BackupSettings, schedules: Option<&Schedules>) -> BackupStatus {
    let (now, is_awake) = (view.snapshot.now, !view.settings.hibernate);
    let mut status = view.snapshot.status.backup.clone().unwrap_or_default();
    let time = |micros: i64| Timestamp::from_microsecond(micros).ok().map(seconds);
    if let Some(archive) = view.archive() {
        if let Some(backups) = &archive.backups {
            let severed = backups.severed.as_ref();
            let from = backups.restorable_from_micros.or(severed.map(|window| window.from_micros));
            let until = severed.map(|window| window.until_micros).or(archive.archived_until_micros);
            // Rounded up, so that the time as it is shown can be restored. A backup needs no later WAL for its own end.
            status.restorable_from = from.and_then(|micros| time(micros.saturating_add(999_999)));
            status.restorable_until = until
                .and_then(time)
                .map(|until| status.restorable_from.clone().filter(|from| from.0 > until.0).unwrap_or(until));
            status.last_backup = backups.newest_micros.and_then(time);
            status.count = Some(backups.count.into());
            status.size = Some(text::size(backups.stored_bytes));
        } else if !archive.failure.is_empty() {
            // What was known may be of another repository.
            (status.restorable_from, status.last_backup, status.count, status.size) = (None, None, None, None);
            status.restorable_until = archive.archived_until_micros.and_then(time);
        }
    }
    if let Some(archive) = view.archive().filter(|archive| archive.backups.is_some() || !archive.failure.is_empty()) {
        holdings::report(archive.backups.as_ref().and_then(|backups| backups.holdings.as_ref()), &mut status);
    }
    status.retention_error = retention_error(view);
    let next_run = |cron: &Cron, zone, suspend: bool| {
        if is_awake && !suspend { cron.next_after(now, zone).map(Time) } else { None }
    };
    status.schedules = (schedules.into_iter().flat_map(|schedules| &schedules.backups))
        .map(|schedule| ScheduleStatus {
            name: schedule.name.clone(),
            cron: schedule.cron.as_str().to_owned(),
            time_zone: schedule.zone.name().to_owned(),
            kind: schedule.kind,
            cron_job: cron_job_key(view.name(), &schedule.name).name,
            next_run: next_run(&schedule.cron, &schedule.zone, schedule.suspend),
        })
        .collect();
    status.next_drill =
        schedules.and_then(|schedules| next_run(&schedules.drills, &settings.drills.zone, settings.drills.suspend));
    let recorded = |entry| view.snapshot.drill(entry).and_then(ended);
    status.last_good_drill = recorded(LAST_GOOD_DRILL_KEY).or(status.last_good_drill);
    status.last_drill = recorded(LAST_DRILL_KEY).or(status.last_drill).or(status.last_good_drill.clone());
    status
}

fn ended(drill: Drill) -> Option<DrillStatus> {
    let (result, finished, backup, restore_time, message) = match drill.outcome {
        DrillOutcome::Running => return None,
        DrillOutcome::Passed { backup, finished, restore_millis } => {
            let restore_time = text::duration(Duration::from_millis(restore_millis));
            (DrillResult::Passed, finished, Some(backup), Some(restore_time), None)
        }
        DrillOutcome::Failed { finished, message, .. } => (DrillResult::Failed, finished, None, None, Some(message)),
    };
    let (started, finished) = (seconds(drill.started), seconds(finished));
    Some(DrillStatus { result, job: drill.job, started, finished, backup, restore_time, message })
}

fn backed_up(
    view: &View,
    settings: &BackupSettings,
    status: &BackupStatus,
    schedules: &[BackupSchedule],
    plan: &Plan,
) -> Finding {
    let snapshot = view.snapshot;
    let old_jobs = Job::all(snapshot).filter(|job| job.age() >= job::PATIENCE);
    let hindrances: Vec<String> =
        plan.hindrances.iter().cloned().chain(old_jobs.filter_map(|job| Some(job.holdup()?.to_string()))).collect();
    if !hindrances.is_empty() {
        return Finding::no(Reason::CannotRun, sentences(&hindrances));
    }
    let backups = Backup::all(&snapshot.objects);
    let newest = status.last_backup.as_ref().map(|time| time.0);
    let failure = backups.iter().max_by_key(|backup| backup.ended()).and_then(|backup| {
        let message = backup.status.message.as_deref().unwrap_or_default();
        let is_news = backup.status.phase == BackupPhase::Failed && backup.ended() >= newest;
        is_news.then(|| format!("The backup {} failed: {message}", backup.name()))
    });
    let Some(from) = &status.restorable_from else {
        let archive = view.archive();
        let want = archive.and_then(|archive| archive.backups.as_ref()?.want.as_ref());
        let why = match (want, archive.filter(|archive| !archive.failure.is_empty())) {
            (Some(want), None) => format!("A full backup is needed, because {}", want.reason),
            (_, Some(_)) => {
                "What the repository holds is not known, and no backup can be taken: see the condition Archiving"
                    .to_owned()
            }
            (None, None) if status.count.is_some() => "No backup reaches the end of the archive".to_owned(),
            (None, None) => return waiting(),
        };
        return Finding::no(Reason::NoBackup, sentences([&why].into_iter().chain(&failure)));
    };
    let known = view.archive().and_then(|archive| archive.backups.as_ref());
    if let Some(until) = &status.restorable_until
        && known.is_some_and(|backups| backups.severed.is_some())
    {
        let mut why = vec![format!("Only the instants from {} until {} can be restored", from.0, until.0)];
        why.extend(
            known
                .and_then(|backups| backups.want.as_ref())
                .map(|want| format!("A full backup is needed, because {}", want.reason)),
        );
        if view.archive().is_some_and(|archive| !archive.failure.is_empty()) {
            why.push("None can be taken yet: see the condition Archiving".to_owned());
        }
        return Finding::no(Reason::NoBackup, sentences(why.iter().chain(&failure)));
    } else if known.is_none() && Reason::of(&snapshot.status, ConditionType::BackedUp) == Some(Reason::NoBackup) {
        return last(view, ConditionType::BackedUp);
    }
    let failed_drill =
        status.last_drill.as_ref().filter(|drill| drill.result == DrillResult::Failed && !settings.drills.suspend);
    let is_overdue = |schedule: &&BackupSchedule| {
        let key = cron_job_key(view.name(), &schedule.name);
        let made = snapshot.own(&key).and_then(Stored::created);
        let next = |time| schedule.cron.next_after(time, &schedule.zone);
        let second_run = newest.max(made).and_then(next).and_then(next);
        !schedule.suspend && second_run.is_some_and(|run| snapshot.now.duration_since(run) > LATENESS)
    };
    let is_running = backups.iter().any(|backup| backup.status.phase == BackupPhase::Running);
    if let Some(failure) = failure {
        Finding::no(Reason::BackupFailed, sentences([&failure]))
    } else if let Some(drill) = failed_drill {
        let message = drill.message.as_deref().unwrap_or_default();
        Finding::no(Reason::DrillFailed, sentences([&format!("The drill {} failed: {message}", drill.job)]))
    } else if let Some(schedule) = schedules.iter().find(is_overdue)
        && !is_running
        && !view.settings.hibernate
    {
        let name = cron_job_key(view.name(), &schedule.name).name;
        let message =
            format!("The schedule {} has missed two runs: see `kubectl describe cronjob {name}`.", schedule.name);
        Finding::no(Reason::Overdue, message)
    } else {
        let until = match &status.restorable_until {
            Some(until) => until.0.to_string(),
            None if view.archive().is_some_and(|archive| !archive.failure.is_empty()) => "archiving stopped".to_owned(),
            None => "now".to_owned(),
        };
        let window = format!("Any instant from {} until {until} can be restored", from.0);
        let hindrance = status.retention_error.as_ref().map(|why| format!("Retention frees no space: {why}"));
        Finding::yes(Reason::Restorable, sentences([&window].into_iter().chain(&hindrance)))
    }
}
