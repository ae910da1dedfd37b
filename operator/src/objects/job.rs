//! The Jobs that back up, verify, plan a restore and purge.

use howdah_contract::backup_settings::BackupSettings;
use howdah_contract::flaws::Flaws;
use howdah_contract::job::{self, GAVE_UP, JobConfig, Origin, PROGRAM_FILE, ROOTS_FILE, SCHEDULE_LABEL, Task};
use howdah_contract::pod::{INSTALL_DIR, RUN_DIR, VOLUME_DIR, env};
use howdah_contract::settings::Settings;
use howdah_crds::names::{self, CLUSTER_LABEL};
use howdah_crds::units::Amount;
use serde_json::{Value, json};

use super::mounts::{self, field, mount, value};
use super::pod::{self, AGENT_PROGRAM, INSTALL};
use super::{COMPONENT_LABEL, Object, access, autoscalers, labels, merge, workload};
use crate::kind::{Key, Kind};
use crate::view::View;

pub const JOB: &str = "job";
/// On a Job and its pods: one of the constants below.
pub const TASK_LABEL: &str = "howdah.dev/task";
const BACKUP: &str = "backup";
pub const VERIFY: &str = "verify";
const CHECK: &str = "check";
pub const PURGE: &str = "purge";
pub const PULL: &str = "pull";
/// Kubernetes gives it to a Job's pods.
pub const JOB_NAME_LABEL: &str = "batch.kubernetes.io/job-name";
/// The name of a drill's claim ends in this, which still shows on its volume when the claim has gone.
pub const DRILL_VOLUME: &str = "howdah-drill-scratch";

const PATH: &str = "spec.backup.podTemplate";
const HOUR: i64 = 3600;

/// It is deleted with `owner`, which it works for.
pub fn job(view: &View, key: Key, task: Task, owner: Option<(Kind, &Value)>) -> Option<Object> {
    let body = body(view, view.settings.backup.as_ref()?, task).ok()?;
    let mut job = Object::kept(view.snapshot, key, body.clone());
    job.json["metadata"]["labels"] = body["metadata"]["labels"].clone();
    if let Some((kind, owner)) = owner {
        job.json["metadata"]["ownerReferences"] = json!([{
            "apiVersion": "howdah.dev/v1", "kind": kind.resource().kind, "name": owner["metadata"]["name"],
            "uid": owner["metadata"]["uid"], "controller": true,
        }]);
    }
    Some(job)
}

/// A Job's labels and spec.
pub fn body(view: &View, backup: &BackupSettings, task: Task) -> Result<Value, Flaws> {
    // A drill's volume lasts as long as its pod, so that one goes soon.
    let (name, retries, kept_for) = match task {
        Task::Backup { .. } => (BACKUP, 3, 24 * HOUR),
        Task::Verify => (VERIFY, 1, HOUR),
        Task::PlanRestore { .. } => (CHECK, 3, 24 * HOUR),
        Task::Purge { .. } => (PURGE, 3, HOUR),
    };
    let mut labels = labels(view.name(), None);
    labels[COMPONENT_LABEL] = BACKUP.into();
    labels[TASK_LABEL] = name.into();
    if let Task::Backup { origin: Origin::Schedule(schedule), .. } = &task {
        labels[SCHEDULE_LABEL] = schedule.as_str().into();
    }
    let user = &backup.pod_template;
    let mut flaws = Flaws::default();
    merge::check_shape(user, PATH, &mut flaws);
    flaws.or(())?;

    let mut flaws = Flaws::default();
    pod::check_additions(user, PATH, &[("initContainers", INSTALL), ("containers", JOB)], &mut flaws);
    let layers = [defaults(view), essentials(view, backup, task, &labels)];
    let own = "job under containers, and install under initContainers";
    let template = pod::layered(view, layers, user, PATH, own, &mut flaws);
    let gave_up = json!({"containerName": JOB, "operator": "In", "values": [GAVE_UP]});
    flaws.or(json!({
        "metadata": {"labels": labels},
        "spec": {
            "backoffLimit": retries,
            "activeDeadlineSeconds": 7 * 24 * HOUR,
            "ttlSecondsAfterFinished": kept_for,
            "podFailurePolicy": {"rules": [{"action": "FailJob", "onExitCodes": gave_up}]},
            "template": template,
        },
    }))
}

fn essentials(view: &View, backup: &BackupSettings, task: Task, labels: &Value) -> Value {
    let cluster = view.name();
    let claims: Vec<String> = backup.repository.claim().map(str::to_owned).into_iter().collect();
    // A cluster that is being deleted may have lost its certificates already.
    let mut volumes = mounts::volumes(cluster, json!({"emptyDir": {}}), &claims, matches!(task, Task::Purge { .. }));
    let (scratch, libraries) = if task == Task::Verify {
        let class = backup.drills.class_name.as_ref().or(view.settings.class_name.as_ref());
        let claim = json!({"spec": workload::claim_spec(view.volume_bytes(), class)});
        volumes.push(json!({"name": DRILL_VOLUME, "ephemeral": {"volumeClaimTemplate": claim}}));
        (DRILL_VOLUME, job::library_parameters(&view.settings.parameters))
    } else {
        ("howdah-data", Default::default())
    };
    let agents = vec![view.environment.service_host(&names::pods_service(cluster), &view.snapshot.namespace)];
    let cluster_uid = matches!(task, Task::Purge { .. }).then(|| view.snapshot.uid.clone());
    let config = JobConfig { repository: backup.repository.clone(), agents, task, cluster_uid, libraries };
    let own_mounts = [mount(scratch, VOLUME_DIR), mount("howdah-run", RUN_DIR)];
    let all_mounts: Value =
        mounts::installed().into_iter().chain(own_mounts).chain(mounts::privileged(&claims)).collect();
    json!({
        "metadata": {"labels": labels, "annotations": {CLUSTER_LABEL: cluster}},
        "spec": {
            "serviceAccountName": access::job_account(view, backup),
            "automountServiceAccountToken": false,
            "restartPolicy": "Never",
            "initContainers": [{
                "name": INSTALL,
                "image": view.environment.agent_image,
                "command": [AGENT_PROGRAM, "install", "--job"],
                "volumeMounts": [mount("howdah-install", INSTALL_DIR)],
            }],
            "containers": [{
                "name": JOB,
                "image": view.proven_image(),
                "command": [format!("{INSTALL_DIR}/{PROGRAM_FILE}"), "job"],
                "env": [
                    value(env::CLUSTER, cluster),
                    field(env::NAMESPACE, "metadata.namespace"),
                    // The kubelet expands $(NAME) in a value, and a restore point's name may hold anything.
                    value(job::env::CONFIG, &json!(config).to_string().replace('$', "\\u0024")),
                    field(job::env::NAME, &format!("metadata.labels['{JOB_NAME_LABEL}']")),
                ],
                "volumeMounts": all_mounts,
            }],
            "volumes": volumes,
        },
    })
}

fn defaults(view: &View) -> Value {
    let settings = &view.settings;
    let mut template = pod::basics(view, &[INSTALL], JOB);
    merge::patch(&mut template["metadata"]["annotations"], &autoscalers::until_it_ends());
    let container = &mut template["spec"]["containers"][0];
    container["resources"] = resources(settings);
    container["env"] = json!([value("SSL_CERT_FILE", &format!("{INSTALL_DIR}/{ROOTS_FILE}"))]);
    merge::merge(&mut template, &pod::inherited(settings));
    template
}

/// A quota that demands a limit demands it of all, and the limit of postgres is known to be allowed. A drill runs
/// postgres too.
fn resources(settings: &Settings) -> Value {
    let mut resources = json!({});
    for (name, request, least_limit) in [("cpu", "100m", "100m"), ("memory", "128Mi", "256Mi")] {
        resources["requests"][name] = request.into();
        if let Some(limit) = settings.limits.get(name) {
            let is_enough = Some(limit.amount) >= Amount::parse(least_limit);
            resources["limits"][name] = if is_enough { &limit.text } else { least_limit }.into();
        }
    }
    resources
}
