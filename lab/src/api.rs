//! The Kubernetes API as plain JSON, which is how a user sees Howdah's objects.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use kube::api::{
    ApiResource, DeleteParams, DynamicObject, GroupVersionKind, ListParams, Patch, PatchParams, PostParams,
};
use kube::config::{KubeConfigOptions, Kubeconfig};
use serde_json::Value;

const CALL_DEADLINE: Duration = Duration::from_secs(10);

/// A kind of object: its group, version and name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kind(&'static str, &'static str, &'static str);

impl Kind {
    pub const ARGO_APPLICATION: Self = Self("argoproj.io", "v1alpha1", "Application");
    pub const ARGO_PROJECT: Self = Self("argoproj.io", "v1alpha1", "AppProject");
    pub const BACKUP: Self = Self("howdah.dev", "v1", "PostgresBackup");
    pub const BUDGET: Self = Self("policy", "v1", "PodDisruptionBudget");
    pub const CLAIM: Self = Self("", "v1", "PersistentVolumeClaim");
    pub const CLUSTER: Self = Self("howdah.dev", "v1", "PostgresCluster");
    pub const CONFIG_MAP: Self = Self("", "v1", "ConfigMap");
    pub const CRON_JOB: Self = Self("batch", "v1", "CronJob");
    pub const DAEMON_SET: Self = Self("apps", "v1", "DaemonSet");
    pub const DEPLOYMENT: Self = Self("apps", "v1", "Deployment");
    pub const ENDPOINT_SLICE: Self = Self("discovery.k8s.io", "v1", "EndpointSlice");
    pub const EVENT: Self = Self("", "v1", "Event");
    pub const JOB: Self = Self("batch", "v1", "Job");
    pub const LEASE: Self = Self("coordination.k8s.io", "v1", "Lease");
    pub const NAMESPACE: Self = Self("", "v1", "Namespace");
    pub const NETWORK_POLICY: Self = Self("networking.k8s.io", "v1", "NetworkPolicy");
    pub const NODE: Self = Self("", "v1", "Node");
    pub const POD: Self = Self("", "v1", "Pod");
    pub const QUOTA: Self = Self("", "v1", "ResourceQuota");
    pub const RESTORE: Self = Self("howdah.dev", "v1", "PostgresRestore");
    pub const ROLE: Self = Self("rbac.authorization.k8s.io", "v1", "Role");
    pub const ROLE_BINDING: Self = Self("rbac.authorization.k8s.io", "v1", "RoleBinding");
    pub const SECRET: Self = Self("", "v1", "Secret");
    pub const SERVICE: Self = Self("", "v1", "Service");
    pub const SERVICE_ACCOUNT: Self = Self("", "v1", "ServiceAccount");
    pub const STATEFUL_SET: Self = Self("apps", "v1", "StatefulSet");
    pub const VOLUME: Self = Self("", "v1", "PersistentVolume");
    pub const WEBHOOK: Self = Self("admissionregistration.k8s.io", "v1", "ValidatingWebhookConfiguration");

    pub fn name(self) -> &'static str {
        self.2
    }

    fn resource(self) -> ApiResource {
        ApiResource::from_gvk(&GroupVersionKind::gvk(self.0, self.1, self.2))
    }
}

pub async fn client(kubeconfig: &Path) -> Result<kube::Client> {
    client_as(kubeconfig, None).await
}

/// With the rights of `user` alone, if one is named.
pub async fn client_as(kubeconfig: &Path, user: Option<String>) -> Result<kube::Client> {
    let file = Kubeconfig::read_from(kubeconfig)?;
    let mut config = kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?;
    // The lab is never behind the proxy that the environment may name.
    config.proxy_url = None;
    config.auth_info.impersonate = user;
    Ok(config.try_into()?)
}

/// Gives a call to the API server its deadline.
pub async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T> {
    Ok(tokio::time::timeout(crate::wait::stretched(CALL_DEADLINE), request)
        .await
        .context("the API server did not answer")??)
}

/// The objects of one namespace, or of the whole cluster.
#[derive(Clone)]
pub struct Api {
    client: kube::Client,
    namespace: Option<String>,
}

impl Api {
    pub fn new(client: kube::Client) -> Self {
        Self { client, namespace: None }
    }

    pub fn within(&self, namespace: &str) -> Self {
        Self { client: self.client.clone(), namespace: Some(namespace.to_owned()) }
    }

    pub fn everywhere(&self) -> Self {
        Self::new(self.client.clone())
    }

    pub async fn find(&self, kind: Kind, name: &str) -> Result<Option<Value>> {
        Ok(call(self.of(kind).get_opt(name)).await?.map(serde_json::to_value).transpose()?)
    }

    pub async fn get(&self, kind: Kind, name: &str) -> Result<Value> {
        self.find(kind, name).await?.with_context(|| format!("there is no {} {name}", kind.name()))
    }

    pub async fn ensure_absent(&self, kind: Kind, name: &str) -> Result<()> {
        ensure!(self.find(kind, name).await?.is_none(), "the {} {name} is there", kind.name());
        Ok(())
    }

    /// The objects that match a label selector, which may be empty.
    pub async fn list(&self, kind: Kind, selector: &str) -> Result<Vec<Value>> {
        let list = call(self.of(kind).list(&ListParams::default().labels(selector))).await?;
        Ok(list.items.into_iter().map(serde_json::to_value).collect::<Result<_, _>>()?)
    }

    /// Creates an object, which needs neither `apiVersion` nor `kind`.
    pub async fn create(&self, kind: Kind, mut object: Value) -> Result<Value> {
        object["apiVersion"] = kind.resource().api_version.into();
        object["kind"] = kind.name().into();
        let created = call(self.of(kind).create(&PostParams::default(), &serde_json::from_value(object)?)).await?;
        Ok(serde_json::to_value(created)?)
    }

    /// Edits an object with a JSON merge patch.
    pub async fn patch(&self, kind: Kind, name: &str, patch: Value) -> Result<()> {
        call(self.of(kind).patch(name, &PatchParams::default(), &Patch::Merge(patch))).await.map(drop)
    }

    pub async fn patch_status(&self, kind: Kind, name: &str, status: Value) -> Result<()> {
        let patch = Patch::Merge(serde_json::json!({"status": status}));
        call(self.of(kind).patch_status(name, &PatchParams::default(), &patch)).await.map(drop)
    }

    /// Asks for a deletion, and does not wait for it.
    pub async fn delete(&self, kind: Kind, name: &str) -> Result<()> {
        call(self.of(kind).delete(name, &DeleteParams::default())).await.map(drop)
    }

    fn of(&self, kind: Kind) -> kube::Api<DynamicObject> {
        match &self.namespace {
            Some(namespace) => kube::Api::namespaced_with(self.client.clone(), namespace, &kind.resource()),
            None => kube::Api::all_with(self.client.clone(), &kind.resource()),
        }
    }
}

/// Reading an object's fields, where an absent one counts as empty.
pub trait Object {
    fn text(&self, pointer: &str) -> &str;
    fn items(&self, pointer: &str) -> &[Value];

    fn name(&self) -> &str {
        self.text("/metadata/name")
    }

    fn uid(&self) -> &str {
        self.text("/metadata/uid")
    }

    fn condition(&self, name: &str) -> Option<&Value> {
        self.items("/status/conditions").iter().find(|condition| condition["type"] == name)
    }

    /// Whether a condition is true.
    fn is(&self, name: &str) -> bool {
        self.condition(name).is_some_and(|condition| condition["status"] == "True")
    }
}

impl Object for Value {
    fn text(&self, pointer: &str) -> &str {
        self.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
    }

    fn items(&self, pointer: &str) -> &[Value] {
        self.pointer(pointer).and_then(Value::as_array).map_or(&[], Vec::as_slice)
    }
}
