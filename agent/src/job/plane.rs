//! All that a Job needs of the Kubernetes API.

use std::time::Duration;

use anyhow::{Context, Result};
use howdah_contract::config::AgentConfig;
use howdah_contract::job::{Drill, DrillOutcome, LAST_DRILL_KEY, LAST_GOOD_DRILL_KEY, SCHEDULE_LABEL};
use howdah_contract::pod::CONFIG_KEY;
use howdah_crds::backup::{PostgresBackup, PostgresBackupStatus};
use howdah_crds::names::{self, CLUSTER_LABEL};
use howdah_crds::restore::{PostgresRestoreStatus, RestorePhase};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, ListParams, Patch, PatchParams};
use kube::{Api, Client};
use serde_json::json;
use tokio::time::{sleep, timeout};

use crate::control::{SecretData, SecretSource};
use crate::kubernetes;

const DEADLINE: Duration = Duration::from_secs(5);
/// A result is worth waiting out a restart of the API server, or a service mesh that starts late.
const ATTEMPTS: u32 = 24;

/// The caller puts a deadline on every call, as [`persistently`] does.
#[tonic::async_trait]
pub trait JobPlane: SecretSource {
    /// Does nothing if it exists.
    async fn create_backup(&self, backup: &PostgresBackup) -> Result<()>;

    /// Replaces the whole status. A PostgresBackup that has been deleted is no error.
    async fn report_backup(&self, name: &str, status: &PostgresBackupStatus) -> Result<()>;

    /// Those that this cluster's schedules have made.
    async fn scheduled_backups(&self) -> Result<Vec<PostgresBackup>>;

    async fn delete_backup(&self, name: &str) -> Result<()>;

    /// Sets the message, the other fields that `status` has, and the phase only if that is `Failed`.
    async fn report_restore(&self, name: &str, status: &PostgresRestoreStatus) -> Result<()>;

    async fn record_drill(&self, drill: &Drill) -> Result<()>;

    async fn last_drill(&self) -> Result<Option<Drill>>;

    /// What the instances are told now.
    async fn config(&self) -> Result<AgentConfig>;
}

pub(super) async fn once<T>(call: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(DEADLINE, call).await.context("the Kubernetes API did not answer")?
}

/// Repeats a call to the API for about two minutes.
pub(super) async fn persistently<T, F: Future<Output = Result<T>>>(call: impl Fn() -> F) -> Result<T> {
    for _ in 1..ATTEMPTS {
        match once(call()).await {
            Ok(value) => return Ok(value),
            Err(error) => tracing::warn!("trying a call to the Kubernetes API again: {error:#}"),
        }
        sleep(DEADLINE).await;
    }
    once(call()).await
}

pub struct Kubernetes {
    client: Client,
    namespace: String,
    cluster: String,
}

impl Kubernetes {
    pub fn connect(namespace: &str, cluster: &str) -> Result<Self> {
        Ok(Self { client: kubernetes::client()?.0, namespace: namespace.to_owned(), cluster: cluster.to_owned() })
    }

    fn maps(&self) -> Api<ConfigMap> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }

    fn backups(&self) -> Api<PostgresBackup> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }
}

fn tolerating<T>(code: u16, result: kube::Result<T>) -> Result<()> {
    match result {
        Err(kube::Error::Api(status)) if status.code == code => Ok(()),
        other => Ok(other.map(drop)?),
    }
}

#[tonic::async_trait]
impl SecretSource for Kubernetes {
    async fn secret(&self, name: &str) -> Result<Option<SecretData>> {
        kubernetes::secret(&self.client, &self.namespace, name).await
    }
}

#[tonic::async_trait]
impl JobPlane for Kubernetes {
    async fn create_backup(&self, backup: &PostgresBackup) -> Result<()> {
        tolerating(409, self.backups().create(&Default::default(), backup).await)
    }

    async fn report_backup(&self, name: &str, status: &PostgresBackupStatus) -> Result<()> {
        // A merge patch keeps what it does not name, and an earlier attempt may have set these.
        let mut patch = json!({"status": status});
        for field in [
            "message",
            "lastError",
            "retentionError",
            "id",
            "type",
            "instance",
            "progress",
            "dataBytes",
            "storedBytes",
            "size",
        ] {
            patch["status"][field] = patch["status"][field].take();
        }
        tolerating(404, self.backups().patch_status(name, &PatchParams::default(), &Patch::Merge(patch)).await)
    }

    async fn scheduled_backups(&self) -> Result<Vec<PostgresBackup>> {
        let selector = format!("{CLUSTER_LABEL}={},{SCHEDULE_LABEL}", self.cluster);
        Ok(self.backups().list(&ListParams::default().labels(&selector)).await?.items)
    }

    async fn delete_backup(&self, name: &str) -> Result<()> {
        tolerating(404, self.backups().delete(name, &Default::default()).await)
    }

    async fn report_restore(&self, name: &str, status: &PostgresRestoreStatus) -> Result<()> {
        let kind = ApiResource::from_gvk(&GroupVersionKind::gvk("howdah.dev", "v1", "PostgresRestore"));
        let restores: Api<DynamicObject> = Api::namespaced_with(self.client.clone(), &self.namespace, &kind);
        let mut patch = json!({"status": status});
        patch["status"]["message"] = json!(status.message);
        patch["status"]["lastError"] = json!(status.last_error);
        // A call that is repeated may arrive after the operator has moved on.
        if status.phase != RestorePhase::Failed
            && let Some(fields) = patch["status"].as_object_mut()
        {
            fields.remove("phase");
        }
        tolerating(404, restores.patch_status(name, &PatchParams::default(), &Patch::Merge(patch)).await)
    }

    async fn record_drill(&self, drill: &Drill) -> Result<()> {
        let text = serde_json::to_string(drill)?;
        let mut patch = json!({"data": {LAST_DRILL_KEY: text}});
        if matches!(drill.outcome, DrillOutcome::Passed { .. }) {
            patch["data"][LAST_GOOD_DRILL_KEY] = text.into();
        }
        self.maps().patch(&names::drills(&self.cluster), &PatchParams::default(), &Patch::Merge(patch)).await?;
        Ok(())
    }

    async fn config(&self) -> Result<AgentConfig> {
        let entries = self.maps().get(&names::config_map(&self.cluster)).await?.data.unwrap_or_default();
        crate::config::parse(entries.get(CONFIG_KEY).context("the instances have no configuration")?.as_bytes())
    }

    async fn last_drill(&self) -> Result<Option<Drill>> {
        let map = self.maps().get_opt(&names::drills(&self.cluster)).await?;
        Ok(map.and_then(|map| serde_json::from_str(map.data?.get(LAST_DRILL_KEY)?).ok()))
    }
}
