//! The pod of a Job that backs up, verifies, plans a restore or purges.

use std::collections::BTreeMap;

use howdah_contract::backup_settings::BackupSettings;
use howdah_contract::flaws::Flaws;
use howdah_contract::job::{self, JobConfig, Origin, PROGRAM_FILE, ROOTS_FILE, SCHEDULE_LABEL, Task};
use howdah_contract::pod::{INSTALL_DIR, RUN_DIR, VOLUME_DIR};
use howdah_crds::names::CLUSTER_LABEL;
use k8s_openapi::api::core::v1::{
    Container, EphemeralVolumeSource, PersistentVolumeClaimTemplate, PodSpec, PodTemplateSpec, Volume,
};
use serde_json::json;

use super::layers::{Layer, UserTemplate, layered};
use super::parts::{
    self, EVICTION_HOLDS, disk_volume, field_variable, install_container, installed_mounts, mount, privileged_mounts,
    pvc_spec, texts, variable,
};
use super::resources;
use crate::model::labels::{self, DRILL_VOLUME, JOB_NAME_LABEL, Labels, component, container, task};
use crate::model::view::View;

pub fn template(view: &View, backup: &BackupSettings, task: Task) -> Result<PodTemplateSpec, Flaws> {
    let own_containers = "job under containers, and install under initContainers";
    let user = UserTemplate { json: &backup.pod_template, path: "spec.backup.podTemplate", own_containers };
    layered(view, defaults(view).inheriting(&view.settings), user, essentials(view, backup, task), Flaws::default())
}

/// Those of the Job and of its pods.
pub fn job_labels(cluster: &str, task: &Task) -> Labels {
    let name = match task {
        Task::Backup { .. } => task::BACKUP,
        Task::Verify => task::VERIFY,
        Task::PlanRestore { .. } => task::CHECK,
        Task::Purge { .. } => task::PURGE,
    };
    let mut labels = labels::of_task(cluster, component::BACKUP, name);
    if let Task::Backup { origin: Origin::Schedule(schedule), .. } = task {
        labels.insert(SCHEDULE_LABEL.to_owned(), schedule.clone());
    }
    labels
}

fn essentials(view: &View, backup: &BackupSettings, task: Task) -> Layer {
    let (cluster, is_purge) = (view.name(), matches!(task, Task::Purge { .. }));
    let labels = job_labels(cluster, &task);
    let repositories: Vec<String> = backup.repository.claim().map(str::to_owned).into_iter().collect();
    // A cluster that is being deleted may have lost its certificates already.
    let mut volumes = parts::volumes(cluster, disk_volume("howdah-data"), &repositories, is_purge);
    let (scratch, libraries) = if task == Task::Verify {
        volumes.push(drill_volume(view, backup));
        (DRILL_VOLUME, job::library_parameters(&view.settings.parameters))
    } else {
        ("howdah-data", BTreeMap::new())
    };
    let cluster_uid = is_purge.then(|| view.snapshot.uid.clone());
    let config = JobConfig {
        repository: backup.repository.clone(),
        agents: vec![view.pods_host()],
        task,
        cluster_uid,
        libraries,
    };
    let own_mounts = [mount(scratch, VOLUME_DIR), mount("howdah-run", RUN_DIR)];
    let main = Container {
        env: Some(vec![
            variable(howdah_contract::pod::env::CLUSTER, cluster),
            field_variable(howdah_contract::pod::env::NAMESPACE, "metadata.namespace"),
            // The kubelet expands $(NAME) in a value, and a restore point's name may hold anything.
            variable(job::env::CONFIG, &json!(config).to_string().replace('$', "\\u0024")),
            field_variable(job::env::NAME, &format!("metadata.labels['{JOB_NAME_LABEL}']")),
        ]),
        volume_mounts: Some(installed_mounts().chain(own_mounts).chain(privileged_mounts(&repositories)).collect()),
        ..parts::container(
            container::JOB,
            &view.images.proven,
            texts([&format!("{INSTALL_DIR}/{PROGRAM_FILE}"), "job"]),
        )
    };
    let spec = PodSpec {
        service_account_name: Some(view.job_account(backup)),
        automount_service_account_token: Some(false),
        restart_policy: Some("Never".to_owned()),
        init_containers: Some(vec![install_container(&view.environment.agent_image, true)]),
        containers: vec![main],
        volumes: Some(volumes),
        ..PodSpec::default()
    };
    Layer { labels, annotations: labels::from_pairs([(CLUSTER_LABEL, cluster)]), spec }
}

fn drill_volume(view: &View, backup: &BackupSettings) -> Volume {
    let class = backup.drills.class_name.as_ref().or(view.settings.class_name.as_ref());
    let pvc = PersistentVolumeClaimTemplate { metadata: None, spec: pvc_spec(view.storage.new_volume_bytes, class) };
    let source = EphemeralVolumeSource { volume_claim_template: Some(pvc) };
    Volume { name: DRILL_VOLUME.to_owned(), ephemeral: Some(source), ..Volume::default() }
}

fn defaults(view: &View) -> Layer {
    let mut layer = Layer::basic(view, &[container::INSTALL], container::JOB, Some(resources::of_job(&view.settings)));
    // It ends by itself, and would have to start over.
    layer.annotations.extend(labels::from_pairs(EVICTION_HOLDS));
    for main in &mut layer.spec.containers {
        main.env = Some(vec![variable("SSL_CERT_FILE", &format!("{INSTALL_DIR}/{ROOTS_FILE}"))]);
    }
    layer
}
