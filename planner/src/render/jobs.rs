//! The Jobs and CronJobs that back up, verify, plan a restore and purge.

use howdah_contract::backup_settings::BackupSettings;
use howdah_contract::job::{GAVE_UP, Origin, Task};
use howdah_crds::names;
use howdah_crds::schedule::{Cron, Zone};
use k8s_openapi::api::batch::v1::{
    CronJob, CronJobSpec, Job, JobSpec, JobTemplateSpec, PodFailurePolicy, PodFailurePolicyOnExitCodesRequirement,
    PodFailurePolicyRule,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};

use super::object::{Object, owner};
use super::plan::Step;
use crate::decide::backups::schedules::Schedules;
use crate::model::kind::{Key, Kind};
use crate::model::labels::container;
use crate::model::naming::cron_job_key;
use crate::model::request::Request;
use crate::model::view::View;
use crate::template::job_pod::{self, job_labels};

const HOUR: i32 = 3600;

/// It is deleted with `owner`, which it works for.
pub fn job(view: &View, key: Key, task: Task, owner: Option<OwnerReference>) -> Option<Step> {
    let labels = job_labels(view.name(), &task);
    let job = Job { spec: Some(spec(view, view.settings.backup.as_ref()?, task)?), ..Job::default() };
    Some(Step::create(Object::kept(view.snapshot, key, job).with_labels(labels).owned_by(owner)))
}

pub fn job_for(view: &View, request: &Request, task: Task) -> Option<Step> {
    job(view, request.job_key(), task, Some(owner(request.key.kind, request.name(), request.uid())))
}

/// They run with or without the operator.
pub fn cron_jobs(view: &View, backup: &BackupSettings, schedules: &Schedules) -> Option<Vec<Object>> {
    let cron_job = |key, cron: &Cron, zone: &Zone, suspend: bool, task| {
        let metadata = ObjectMeta { labels: Some(job_labels(view.name(), &task)), ..ObjectMeta::default() };
        let spec = CronJobSpec {
            schedule: cron.as_str().to_owned(),
            time_zone: Some(zone.name().to_owned()),
            suspend: Some(suspend || view.settings.hibernate || view.takes_no_writes()),
            concurrency_policy: Some("Forbid".to_owned()),
            successful_jobs_history_limit: Some(1),
            failed_jobs_history_limit: Some(1),
            job_template: JobTemplateSpec { metadata: Some(metadata), spec: Some(spec(view, backup, task)?) },
            starting_deadline_seconds: None,
        };
        Some(Object::owned(view.snapshot, key, CronJob { spec: Some(spec), ..CronJob::default() }))
    };
    let backups = schedules.backups.iter().map(|schedule| {
        let task = backup.task(Origin::Schedule(schedule.name.clone()), schedule.kind);
        cron_job(cron_job_key(view.name(), &schedule.name), &schedule.cron, &schedule.zone, schedule.suspend, task)
    });
    let key = Kind::CronJob.named(names::drill_cron_job(view.name()));
    let drills = cron_job(key, &schedules.drills, &backup.drills.zone, backup.drills.suspend, Task::Verify);
    backups.chain([drills]).collect()
}

fn spec(view: &View, backup: &BackupSettings, task: Task) -> Option<JobSpec> {
    // A drill's volume lasts as long as its pod, so that one goes soon.
    let (retries, kept_for) = match task {
        Task::Backup { .. } | Task::PlanRestore { .. } => (3, 24 * HOUR),
        Task::Verify => (1, HOUR),
        Task::Purge { .. } => (3, HOUR),
    };
    let gave_up = PodFailurePolicyOnExitCodesRequirement {
        container_name: Some(container::JOB.to_owned()),
        operator: "In".to_owned(),
        values: vec![GAVE_UP.into()],
    };
    let rule =
        PodFailurePolicyRule { action: "FailJob".to_owned(), on_exit_codes: Some(gave_up), on_pod_conditions: None };
    Some(JobSpec {
        backoff_limit: Some(retries),
        active_deadline_seconds: Some((7 * 24 * HOUR).into()),
        ttl_seconds_after_finished: Some(kept_for),
        pod_failure_policy: Some(PodFailurePolicy { rules: vec![rule] }),
        template: job_pod::template(view, backup, task).ok()?,
        ..JobSpec::default()
    })
}
