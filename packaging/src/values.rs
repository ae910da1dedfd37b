//! What can be chosen about an installation. Doc comments here are those of the chart's `values.yaml` and schema.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::{NAME, VERSION};

type Object = Map<String, Value>;
type Marks = std::collections::BTreeMap<String, String>;

// Helm removes a value that is set to null, so whatever can be empty has `default`, and is not required.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Values {
    /// The namespaces to serve, with a Role in each. Empty means the whole cluster, with a ClusterRole.
    #[serde(default)]
    #[schemars(length(max = 50), extend("uniqueItems" = true), inner(pattern("^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$")))]
    pub namespaces: Vec<String>,
    pub once: Once,
    /// One leads, and the others stand by.
    #[schemars(range(max = 9))]
    pub replicas: u8,
    /// How many clusters are reconciled at a time.
    #[schemars(range(min = 1, max = 256))]
    pub concurrency: u16,
    pub image: Image,
    /// For the operator's pods, as in [{name: pull}]. A cluster names its own in spec.podTemplate.
    #[serde(default)]
    pub image_pull_secrets: Vec<SecretName>,
    pub default_images: DefaultImages,
    /// The cluster's DNS domain. Empty, it is read from the pod's resolv.conf.
    #[serde(default)]
    pub cluster_domain: String,
    /// More variables for the operator, as in [{name: RUST_LOG, value: debug}].
    #[serde(default)]
    pub env: Vec<Object>,
    /// Of the operator's container.
    #[serde(default)]
    pub resources: Object,
    /// Of the operator's pods.
    #[serde(default)]
    pub node_selector: Marks,
    /// Added to Howdah's own, which move the operator off a lost node after 15 s.
    #[serde(default)]
    pub tolerations: Vec<Object>,
    /// Of the operator's pods. They are spread over nodes without it.
    #[serde(default)]
    pub affinity: Object,
    /// Of the operator's pods.
    #[serde(default)]
    pub priority_class_name: String,
    /// Added to the operator's pods.
    #[serde(default)]
    pub pod_labels: Marks,
    /// Added to the operator's pods.
    #[serde(default)]
    pub pod_annotations: Marks,
    /// It names no user, so the operator runs as the image's, or as the one that OpenShift assigns.
    #[serde(default)]
    pub pod_security_context: Object,
    pub network_policy: NetworkPolicy,
    pub pod_monitor: PodMonitor,
    pub resetter: Resetter,
    pub webhook: Webhook,
    pub crds: Crds,
}

/// Scaled to zero: a CronJob reconciles everything and exits. There are no replicas then, and no metrics to scrape.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Once {
    pub enabled: bool,
    /// It has no effect unless this mode is enabled.
    #[schemars(pattern(r"^(@[a-z]+|\S+( +\S+){4})$"))]
    pub schedule: String,
}

/// Of the operator, and of the agents in every cluster's pods.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Image {
    /// With no tag or digest.
    #[schemars(pattern(r"^([^\s@/]+/)*[^\s@/:]+$"))]
    pub repository: String,
    /// Empty, it is the chart's appVersion.
    #[serde(default)]
    #[schemars(pattern(r"^(\w[-.\w]{0,127})?$"))]
    pub tag: String,
    /// Such as sha256:0123…
    #[serde(default)]
    #[schemars(pattern("^(sha256:[0-9a-f]{64})?$"))]
    pub digest: String,
    /// For the operator's pods.
    pub pull_policy: PullPolicy,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
pub enum PullPolicy {
    Always,
    IfNotPresent,
    Never,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SecretName {
    pub name: String,
}

/// For clusters that name no image. CRI-O needs the registry in each name.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct DefaultImages {
    /// For those that name no version either.
    #[schemars(length(min = 1))]
    pub postgres: String,
    /// For version 18, if the one above is of another.
    pub postgres18: String,
    pub postgres17: String,
    pub postgres16: String,
    pub postgres15: String,
    pub postgres14: String,
    /// PgBouncer.
    #[schemars(length(min = 1))]
    pub pooler: String,
}

/// For the operator's pods. It admits connections to the port of the metrics, and to no other.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct NetworkPolicy {
    pub enabled: bool,
    /// The peers that may read the metrics. Empty means any.
    #[serde(default)]
    pub scrapers: Vec<Object>,
    /// Rules that reach the API server. With any, the operator can reach only those and the agents.
    #[serde(default)]
    pub egress: Vec<Object>,
}

/// Has the Prometheus operator scrape Howdah's operator.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct PodMonitor {
    pub enabled: bool,
    /// Those by which your Prometheus selects it.
    #[serde(default)]
    pub labels: Marks,
    #[schemars(pattern("^([0-9]+(ms|s|m|h))+$"))]
    pub interval: String,
}

/// Ends connections to pods whose node is lost. It runs on every node, with hostNetwork, NET_ADMIN and NET_RAW, so the
/// namespace must allow the Pod Security standard `privileged`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Resetter {
    pub enabled: bool,
}

/// Says at `kubectl apply` what the CRDs cannot. It needs a ClusterRole, and only one release can have it.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Webhook {
    pub enabled: bool,
}

/// They are upgraded with the chart, and never deleted with it.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Crds {
    /// Set it to false where an administrator or another release installs them.
    pub install: bool,
}

impl Image {
    pub fn reference(&self) -> String {
        let tag = if self.tag.is_empty() { VERSION } else { &self.tag };
        let at = if self.digest.is_empty() { "" } else { "@" };
        format!("{}:{tag}{at}{}", self.repository, self.digest)
    }
}

impl Default for Values {
    fn default() -> Self {
        let object = |value: Value| value.as_object().cloned().unwrap_or_default();
        Self {
            namespaces: Vec::new(),
            once: Once { enabled: false, schedule: "*/5 * * * *".into() },
            replicas: 2,
            concurrency: 16,
            image: Image {
                repository: NAME.into(),
                tag: String::new(),
                digest: String::new(),
                pull_policy: PullPolicy::IfNotPresent,
            },
            image_pull_secrets: Vec::new(),
            default_images: DefaultImages {
                postgres: "docker.io/library/postgres:18.7".into(),
                postgres18: "docker.io/library/postgres:18.7".into(),
                postgres17: "docker.io/library/postgres:17.12".into(),
                postgres16: "docker.io/library/postgres:16.16".into(),
                postgres15: "docker.io/library/postgres:15.20".into(),
                postgres14: "docker.io/library/postgres:14.25".into(),
                pooler: "docker.io/edoburu/pgbouncer:v1.26.1-p0".into(),
            },
            cluster_domain: String::new(),
            env: Vec::new(),
            resources: object(json!({"requests": {"cpu": "10m", "memory": "64Mi"}})),
            node_selector: Marks::new(),
            tolerations: Vec::new(),
            affinity: Object::new(),
            priority_class_name: String::new(),
            pod_labels: Marks::new(),
            pod_annotations: Marks::new(),
            pod_security_context: object(json!({"runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}})),
            network_policy: NetworkPolicy { enabled: true, scrapers: Vec::new(), egress: Vec::new() },
            pod_monitor: PodMonitor { enabled: false, labels: Marks::new(), interval: "30s".into() },
            resetter: Resetter { enabled: true },
            webhook: Webhook { enabled: false },
            crds: Crds { install: true },
        }
    }
}
