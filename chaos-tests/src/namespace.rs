//! Namespaces that enforce the Pod Security standard `restricted`.

use anyhow::{Result, ensure};
use howdah_lab::api::{Api, Kind, Object};
use howdah_lab::machine::images::Image;
use howdah_lab::machine::{Lab, Stored, checkout};
use howdah_lab::process::Run;
use howdah_lab::wait::until;
use serde_json::{Value, json};

/// Marks the namespaces that the demo, a test or a benchmark made.
const SCRATCH_LABEL: &str = "lab.howdah.dev/scratch";
/// The part of the bucket that those use.
const SCRATCH_PREFIX: &str = "scratch";

#[derive(Clone)]
pub struct Namespace {
    pub lab: Lab,
    pub api: Api,
    pub name: String,
}

impl Namespace {
    /// Creates a namespace whose name is `prefix` and a random ending.
    pub async fn create(lab: &Lab, prefix: &str) -> Result<Self> {
        Self::create_as(lab, json!({"generateName": format!("{prefix}-")})).await
    }

    /// Deletes this namespace with all that is in it, and creates it again.
    pub async fn recreate(&self) -> Result<()> {
        self.remove().await?;
        until("the namespace to go", 180, || self.lab.api.ensure_absent(Kind::NAMESPACE, &self.name)).await?;
        Self::create_as(&self.lab, json!({"name": self.name})).await.map(drop)
    }

    async fn create_as(lab: &Lab, mut metadata: Value) -> Result<Self> {
        metadata["labels"] = json!({SCRATCH_LABEL: "true", "pod-security.kubernetes.io/enforce": "restricted"});
        let name = lab.api.create(Kind::NAMESPACE, json!({"metadata": metadata})).await?.name().to_owned();
        let api = lab.api.within(&name);
        until("the namespace's service account", 60, || api.get(Kind::SERVICE_ACCOUNT, "default")).await?;
        Ok(Self { lab: lab.clone(), api, name })
    }

    /// Starts to remove this namespace.
    pub async fn remove(&self) -> Result<()> {
        self.lab.api.delete(Kind::NAMESPACE, &self.name).await
    }

    /// Removes every namespace that `create` made, waits until their pods are gone, and deletes their backups.
    pub async fn remove_all(lab: &Lab) -> Result<()> {
        lab.kubectl().words("delete namespaces --wait=false --selector").arg(SCRATCH_LABEL).done().await?;
        until("earlier clusters to go", 180, || async {
            for namespace in lab.api.list(Kind::NAMESPACE, SCRATCH_LABEL).await? {
                let pods = lab.api.within(namespace.name()).list(Kind::POD, "").await?;
                ensure!(pods.is_empty(), "{} still has pods", namespace.name());
            }
            Ok(())
        })
        .await?;
        lab.delete_objects(SCRATCH_PREFIX).await
    }

    /// Where in the bucket this namespace's clusters keep their backups.
    pub fn prefix(&self) -> String {
        format!("{SCRATCH_PREFIX}/{}", self.name)
    }

    /// The objects under that prefix.
    pub async fn stored(&self) -> Result<Vec<Stored>> {
        self.lab.objects(&self.prefix()).await
    }

    pub fn kubectl(&self) -> Run {
        self.lab.kubectl().args(["--namespace", &self.name])
    }

    /// Applies a manifest as a user would. A refusal comes back in kubectl's words.
    pub async fn apply(&self, manifest: &str) -> Result<()> {
        self.kubectl().words("apply -f -").input(manifest).done().await
    }

    /// Applies one of Howdah's resources.
    pub async fn apply_resource(&self, kind: Kind, name: &str, spec: Value) -> Result<()> {
        let manifest =
            json!({"apiVersion": "howdah.dev/v1", "kind": kind.name(), "metadata": {"name": name}, "spec": spec});
        self.apply(&manifest.to_string()).await
    }

    /// A pod in the default PostgreSQL image that `restricted` admits. `container` is laid over its one container.
    pub fn application_pod(container: Value) -> Value {
        let mut merged = json!({
            "name": "app",
            "image": Image::Postgres.name(),
            "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
        });
        for (field, value) in container.as_object().into_iter().flatten() {
            merged[field] = value.clone();
        }
        let user = json!({"runAsNonRoot": true, "runAsUser": 999, "fsGroup": 999, "seccompProfile": {"type": "RuntimeDefault"}});
        json!({
            "metadata": {"generateName": "app-"},
            "spec": {"restartPolicy": "Never", "terminationGracePeriodSeconds": 1, "securityContext": user, "containers": [merged]},
        })
    }

    /// Runs a pod to its end. Its log is the result or, if it failed, the error.
    pub async fn run_pod(&self, pod: Value) -> Result<String> {
        let pod = self.api.create(Kind::POD, pod).await?;
        let succeeded = until("an application pod to end", 120, || async {
            let status = self.api.get(Kind::POD, pod.name()).await?["status"].take();
            ensure!(matches!(status.text("/phase"), "Succeeded" | "Failed"), "its status is {status}");
            Ok(status["phase"] == "Succeeded")
        })
        .await?;
        // The API server may try a connection that it had to the kubelet before that lost its power.
        let log = until("an application pod's log", 60, || self.kubectl().args(["logs", pod.name()]).output()).await?;
        self.api.delete(Kind::POD, pod.name()).await?;
        ensure!(succeeded, "the application pod failed: {log}");
        Ok(log)
    }
}

pub fn minimal_manifest() -> Result<String> {
    Ok(std::fs::read_to_string(checkout().join("examples/minimal.yaml"))?)
}
