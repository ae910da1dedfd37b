//! The CronJobs that take backups and run drills, with or without the operator.

use howdah_contract::backup_settings::{BackupSchedule, BackupSettings};
use howdah_contract::job::{Origin, Task};
use howdah_crds::backup::BackupType;
use howdah_crds::names;
use howdah_crds::schedule::{Cron, Zone};
use serde_json::json;

use super::{Object, fingerprint, job, shortened};
use crate::kind::{Key, Kind};
use crate::view::View;

/// Kubernetes adds eleven characters for each Job.
const MAX_CRON_JOB_NAME: usize = 52;
const FIRST_INCREMENTAL_VERSION: u32 = 17;

/// When a cluster's default schedules run: the same for good, and not all clusters at once.
struct Slot {
    minute: u64,
    hour: u64,
    weekday: u64,
}

impl Slot {
    fn of(view: &View) -> Self {
        let digest = fingerprint(json!([view.snapshot.namespace, view.name()]));
        let number = u64::from_str_radix(&digest, 16).unwrap_or_default();
        Self { minute: number % 60, hour: number / 60 % 6, weekday: number / 360 % 7 }
    }

    fn cron(&self, weekdays: impl std::fmt::Display) -> Option<Cron> {
        Cron::parse(&format!("{} {} * * {weekdays}", self.minute, self.hour)).ok()
    }
}

/// None until the cluster has data, and its version is known.
pub fn in_force(view: &View, backup: &BackupSettings) -> Option<Vec<BackupSchedule>> {
    let version = view.major_version().filter(|_| view.has_been_founded())?;
    if backup.schedules.is_some() {
        return backup.schedules.clone();
    }
    let slot = Slot::of(view);
    let schedule = |name: &str, kind, weekdays: String| {
        let (name, cron) = (name.to_owned(), slot.cron(weekdays)?);
        Some(BackupSchedule { name, cron, zone: Zone::default(), kind, suspend: false })
    };
    if version < FIRST_INCREMENTAL_VERSION {
        return Some(vec![schedule("daily", BackupType::Full, "*".to_owned())?]);
    }
    let others: Vec<String> = (0..7).filter(|day| *day != slot.weekday).map(|day| day.to_string()).collect();
    Some(vec![
        schedule("weekly", BackupType::Full, slot.weekday.to_string())?,
        schedule("daily", BackupType::Incremental, others.join(","))?,
    ])
}

/// By default, midway between two full backups, so that a chain of incremental ones is tried too.
pub fn drill_cron(view: &View, backup: &BackupSettings) -> Option<Cron> {
    let slot = Slot::of(view);
    backup.drills.cron.clone().or_else(|| Slot { hour: (slot.hour + 3) % 6, ..slot }.cron((slot.weekday + 4) % 7))
}

pub fn cron_job_key(cluster: &str, schedule: &str) -> Key {
    Kind::CronJob.named(shortened(&format!("{cluster}-backup-{schedule}"), MAX_CRON_JOB_NAME))
}

pub fn cron_jobs(view: &View, backup: &BackupSettings) -> Option<Vec<Object>> {
    let cron_job = |key, cron: &Cron, zone: &Zone, suspend: bool, task| {
        let spec = json!({
            "schedule": cron.as_str(),
            "timeZone": zone.name(),
            "suspend": suspend || view.settings.hibernate || view.takes_no_writes(),
            "concurrencyPolicy": "Forbid",
            "successfulJobsHistoryLimit": 1,
            "failedJobsHistoryLimit": 1,
            "jobTemplate": job::body(view, backup, task).ok()?,
        });
        Some(Object::owned(view.snapshot, key, json!({"spec": spec})))
    };
    let backups = in_force(view, backup)?.into_iter().map(|schedule| {
        let key = cron_job_key(view.name(), &schedule.name);
        let (origin, retention_seconds) = (Origin::Schedule(schedule.name), backup.retention.as_secs());
        let task = Task::Backup { origin, kind: schedule.kind, retention_seconds };
        cron_job(key, &schedule.cron, &schedule.zone, schedule.suspend, task)
    });
    let key = Kind::CronJob.named(names::drill_cron_job(view.name()));
    let drills = cron_job(key, &drill_cron(view, backup)?, &backup.drills.zone, backup.drills.suspend, Task::Verify);
    backups.chain([drills]).collect()
}

/// Drills write its data.
pub fn drill_log(view: &View) -> Object {
    Object::owned(view.snapshot, drill_log_key(view), json!({}))
}

pub fn drill_log_key(view: &View) -> Key {
    Kind::ConfigMap.named(names::drills(view.name()))
}
