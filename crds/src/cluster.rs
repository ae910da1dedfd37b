//! The `PostgresCluster` resource, as people write it. Doc comments here are what `kubectl explain` prints.
//!
//! Whatever the schema admits must deserialize, or one odd resource would break the watch of all. So values that the
//! schema cannot type stay JSON here, and the crate `howdah-contract` judges them.

#![allow(clippy::duplicated_attributes, reason = "printer columns repeat their types")]

use std::collections::BTreeMap;

use kube_derive::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::backup_spec::{Backup, Bootstrap, OnDelete, ServiceAccount};
use crate::durability::Durability;
use crate::network_spec::{NetworkPolicy, Pooler, Services, Tls};
use crate::provision_spec::{Database, Role};
use crate::replica::ReplicaOf;
use crate::schema::{self, is_default};
use crate::status::PostgresClusterStatus;

pub const MAX_INSTANCES: usize = 9;

/// What the cluster should be. An edit is carried out in a safe order, and the condition Reconciling says how far it is.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    crates(kube_core = "::kube_core"),
    group = "howdah.dev",
    version = "v1",
    kind = "PostgresCluster",
    shortname = "pgc",
    namespaced,
    doc = "A PostgreSQL primary and its standbys, with automatic failover.",
    status = "PostgresClusterStatus",
    derive = "PartialEq",
    scale(
        spec_replicas_path = ".spec.instances",
        status_replicas_path = ".status.replicas",
        label_selector_path = ".status.selector"
    ),
    printcolumn(name = "Instances", type_ = "integer", json_path = ".spec.instances"),
    printcolumn(name = "Up", type_ = "integer", json_path = ".status.readyInstances"),
    printcolumn(name = "Primary", type_ = "string", json_path = ".status.primary"),
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"),
    printcolumn(name = "Healthy", type_ = "string", json_path = ".status.conditions[?(@.type==\"Healthy\")].status"),
    printcolumn(name = "BackedUp", type_ = "string", json_path = ".status.conditions[?(@.type==\"BackedUp\")].status"),
    printcolumn(name = "Stalled", type_ = "string", json_path = ".status.conditions[?(@.type==\"Stalled\")].status"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = schema::spec_rules()))]
pub struct PostgresClusterSpec {
    /// How many PostgreSQL servers to run, from 1 to 9: one primary, and the rest standbys.
    #[serde(default = "default_instances")]
    #[schemars(range(min = 1, max = MAX_INSTANCES))]
    pub instances: i32,
    /// Any image with PostgreSQL's own programs, by tag or digest. Unset, it is the one in status.image, which starts
    /// as the operator's default for postgres.version.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 512))]
    pub image: Option<String>,
    /// While image is unset: with Pinned the image stays as it is, and with Follow it changes with the operator's
    /// default for the cluster's major version.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Updates")]
    pub image_updates: Option<Updates>,
    /// With Follow, the default, the agents are updated with the operator, which restarts no PostgreSQL. With Pinned
    /// they stay as they are.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Updates")]
    pub agent_updates: Option<Updates>,
    /// When an edit may restart PostgreSQL or cause a switchover. Unset, it may at once. Failovers, repairs and drains
    /// never wait for it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub maintenance_window: Option<MaintenanceWindow>,
    /// Stops all instances and scheduled backups, and keeps the volumes.
    #[serde(default, skip_serializing_if = "is_default")]
    pub hibernate: bool,
    /// What commits do when too few standbys answer. With Strict they wait. With Available they go on with fewer
    /// copies, and failover is refused if the last copy is then lost. With Async they never wait, and a failover can
    /// lose them. Unset, it is Strict for 3 or more instances, and Available for fewer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Durability")]
    pub durability: Option<Durability>,
    /// How instances are spread.
    #[serde(default)]
    pub placement: Placement,
    /// When the primary, or an instance on a lost node, is replaced.
    #[serde(default)]
    pub failover: Failover,
    /// The volume of each instance. Volumes outlive the cluster, unless onDelete says otherwise.
    pub storage: Storage,
    /// Requests and limits of the postgres container, as in a pod. The settings for memory and workers follow from them.
    /// Unset, it requests the default of the namespace's LimitRange, or else 200m of CPU and 512Mi of memory.
    #[serde(default, skip_serializing_if = "is_default")]
    pub resources: Resources,
    /// PostgreSQL's own configuration.
    #[serde(default, skip_serializing_if = "is_default")]
    pub postgres: Postgres,
    /// Roles, which are kept as described. The role app exists unless it is marked absent.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(max = 100))]
    pub roles: Vec<Role>,
    /// Databases, which are kept as described. The database app exists unless it is marked absent.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(max = 50))]
    pub databases: Vec<Database>,
    /// Certificates. Unset, they come from the cluster's own CA, and all renew by themselves.
    #[serde(default, skip_serializing_if = "is_default")]
    pub tls: Tls,
    /// The names, types and annotations of the Services.
    #[serde(default, skip_serializing_if = "is_default")]
    pub services: Services,
    /// Makes a NetworkPolicy that admits only these clients, and what Howdah itself needs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub network_policy: Option<NetworkPolicy>,
    /// Runs PgBouncer, whose clients wait through a switchover. Written as {}, it has the defaults.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pooler: Option<Pooler>,
    /// A partial pod template (metadata and spec) that is merged into each instance's pod. The containers are
    /// "postgres" and, under initContainers, "install" and "agent".
    #[serde(default, skip_serializing_if = "Value::is_null")]
    #[schemars(schema_with = "schema::any_object")]
    pub pod_template: Value,
    /// The account of the instances, for cloud identities. Its name defaults to the cluster's.
    #[serde(default, skip_serializing_if = "is_default")]
    pub service_account: ServiceAccount,
    /// WAL archiving, scheduled backups, retention and restore drills. Only repository is required.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backup: Option<Backup>,
    /// Where the data comes from at creation. Kept volumes always win. Unset, initdb runs, unless backup.repository
    /// holds backups.
    #[serde(default, skip_serializing_if = "is_default")]
    pub bootstrap: Bootstrap,
    /// Follow another cluster or any PostgreSQL of the same major version, and serve only reads. On a cluster that
    /// takes writes, this ends them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replica_of: Option<ReplicaOf>,
    /// What becomes of the volumes and the backups when the cluster is deleted.
    #[serde(default, skip_serializing_if = "is_default")]
    pub on_delete: OnDelete,
}

fn default_instances() -> i32 {
    3
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Updates {
    Pinned,
    Follow,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct MaintenanceWindow {
    /// When it opens, in CronJob's syntax, such as "0 3 * * 6".
    #[schemars(schema_with = "schema::cron")]
    pub cron: String,
    /// A name such as Europe/Berlin. Unset, it is UTC.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 64))]
    pub time_zone: Option<String>,
    /// How long it stays open, from 1m to 7d, such as 2h. A step that has begun is finished.
    #[schemars(schema_with = "schema::text_or_number")]
    pub duration: Value,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Placement {
    /// Whether instances run on different nodes: Preferred, Required or Off.
    #[serde(default)]
    #[schemars(schema_with = "schema::spread")]
    pub nodes: Spread,
    /// Whether instances are spread evenly over zones: Preferred, Required or Off.
    #[serde(default)]
    #[schemars(schema_with = "schema::spread")]
    pub zones: Spread,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub enum Spread {
    #[default]
    Preferred,
    Required,
    Off,
}

impl<'de> Deserialize<'de> for Spread {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = Value::deserialize(deserializer)?;
        match (value.as_str(), value.as_bool()) {
            (Some("Preferred"), _) => Ok(Self::Preferred),
            (Some("Required"), _) => Ok(Self::Required),
            // kubectl reads an unquoted Off as false.
            (Some("Off"), _) | (_, Some(false)) => Ok(Self::Off),
            _ => Err(serde::de::Error::custom("expected Preferred, Required or Off")),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Failover {
    /// How long the primary may give no sign of life before an election, from 1s to 1h.
    #[serde(default = "default_after")]
    #[schemars(schema_with = "schema::failover_after")]
    pub after: Value,
    /// With durability Async, a standby that is further behind than this is not promoted. From 0 to 1Ti.
    #[serde(default = "default_max_lag")]
    #[schemars(schema_with = "schema::max_lag")]
    pub max_lag_bytes: Value,
    /// How long a failover should at most wait for standbys to replay WAL, from 1s to 24h. Writers are slowed, and
    /// queries on standbys cancelled sooner, to keep to it. Unset, it is 1s.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_replay: Option<String>,
    /// How long an instance's node may stay lost before the instance is rebuilt elsewhere on a new volume, from 1s to
    /// 720h. With "never" it waits for its node.
    #[serde(default = "default_replace_after")]
    #[schemars(schema_with = "schema::replace_after")]
    pub replace_after: Value,
}

fn default_after() -> Value {
    "3s".into()
}

fn default_max_lag() -> Value {
    "16Mi".into()
}

fn default_replace_after() -> Value {
    "15m".into()
}

impl Default for Failover {
    fn default() -> Self {
        Self {
            after: default_after(),
            max_lag_bytes: default_max_lag(),
            max_replay: None,
            replace_after: default_replace_after(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Storage {
    /// The size of each volume, such as 10Gi or 10G, from 256Mi to 256Ti. It holds the data and, without wal, the WAL.
    /// A smaller size than the volumes have is ignored, unless allowShrink is true.
    #[schemars(schema_with = "schema::size")]
    pub size: Value,
    /// The volumes grow by half whenever one is 80% full, up to this size. Unset, they grow only with size.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "schema::size")]
    pub grow_to: Option<Value>,
    /// The StorageClass. Another class replaces the instances one at a time. Unset, new volumes get the default class.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253))]
    pub class_name: Option<String>,
    /// Replaces, one at a time, the instances whose volumes are larger than size.
    #[serde(default, skip_serializing_if = "is_default")]
    pub allow_shrink: bool,
    /// A second volume for the WAL. Adding or removing it replaces the instances one at a time.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub wal: Option<WalStorage>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct WalStorage {
    /// The size of each WAL volume, from 256Mi to 256Ti. It changes as storage.size does.
    #[schemars(schema_with = "schema::size")]
    pub size: Value,
    /// Its StorageClass. Unset, it is storage.className.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253))]
    pub class_name: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Resources {
    /// What the container is guaranteed, such as {cpu: 500m, memory: 2Gi}.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(schema_with = "schema::quantities")]
    pub requests: BTreeMap<String, Value>,
    /// The most that the container may use.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(schema_with = "schema::quantities")]
    pub limits: BTreeMap<String, Value>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Postgres {
    /// The major version, from 14 to 18. Raising it upgrades the data, which cannot be undone. Unset, it is that of
    /// the data, or of the image if there is none yet.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "schema::major_version")]
    pub version: Option<Value>,
    /// Settings of postgresql.conf, such as {max_connections: 200, jit: off, work_mem: 16MB}. Those that failover
    /// depends on are refused in the Stalled condition.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(schema_with = "schema::parameters")]
    pub parameters: BTreeMap<String, Value>,
    /// Lines of pg_hba.conf, one in each entry.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(max = 200), inner(length(max = 1024)))]
    pub hba: Vec<String>,
    /// Options of initdb, which runs once.
    #[serde(default, skip_serializing_if = "is_default")]
    pub initdb: Initdb,
    /// Lets PostgreSQL run on an image whose C library or ICU sorts by other rules than the data was indexed with.
    /// Indexes on text can then give wrong results until you have run REINDEX.
    #[serde(default, skip_serializing_if = "is_default")]
    pub allow_collation_change: bool,
}

impl Postgres {
    /// None also for one that is not valid.
    pub fn major_version(&self) -> Option<u32> {
        crate::image::parse_major(self.version.as_ref()).ok().flatten()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Initdb {
    /// The locale of new databases, such as C.UTF-8. The image must have it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub locale: Option<String>,
    /// The encoding of new databases, such as UTF8.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub encoding: Option<String>,
    /// The locale for sorting, where it differs from locale.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lc_collate: Option<String>,
    /// The locale for classifying characters, where it differs from locale.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lc_ctype: Option<String>,
    /// Where collations come from: libc, icu (PostgreSQL 15 and later) or builtin (17 and later).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "LocaleProvider")]
    pub locale_provider: Option<LocaleProvider>,
    /// The ICU locale, such as de-DE, for the provider icu.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub icu_locale: Option<String>,
    /// The locale, such as C.UTF-8, for the provider builtin.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub builtin_locale: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum LocaleProvider {
    Libc,
    Icu,
    Builtin,
}
