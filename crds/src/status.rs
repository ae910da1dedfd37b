//! What the operator reports about a cluster.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::backup_status::{BackupStatus, InPlaceStatus};
use crate::durability::Durability;
use crate::schema;

/// What the operator last saw. It goes stale while the operator is not running.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PostgresClusterStatus {
    /// The generation of the spec that this status answers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// Ready, Healthy, FaultTolerant, SlotsAtRisk, SizeIgnored, DiskLow, ConnectionsExhausted, Archiving, BackedUp,
    /// Reconciling and Stalled. With spec.replicaOf, also Replica. In a copy of another cluster, perhaps Detached.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// The instance that leads. It is absent during an election.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub primary: Option<String>,
    /// Rises with every election. A request for a switchover names it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub epoch: Option<i64>,
    /// The last epoch whose election was forced, and may have lost acknowledged commits.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub forced_epoch: Option<i64>,
    /// Each instance, and what it is doing.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub instances: Vec<InstanceStatus>,
    /// How many instances have a pod.
    #[serde(default)]
    pub replicas: i32,
    /// How many instances admit clients as the primary, or stream as a standby.
    #[serde(default)]
    pub ready_instances: i32,
    /// The label selector of the instances' pods.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub selector: Option<String>,
    /// The durability in force.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub durability: Option<Durability>,
    /// The PostgreSQL image that all instances last ran. It changes once a new one has been rolled out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    /// Howdah's image that all agents last ran.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub agent_image: Option<String>,
    /// The epoch in which the change that is under way first asked for a switchover.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub switchover_epoch: Option<i64>,
    /// Since when it has been asking for one in the present epoch.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub switchover_since: Option<Time>,
    /// When the operator began to carry out spec.hibernate.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hibernating_since: Option<Time>,
    /// The UID of the pods, unless spec.podTemplate sets one. It stays as it is once there is data.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run_as_user: Option<i64>,
    /// When the operator next tries to move an instance to a free node or zone, after a try that found no room there.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub spread_retry_at: Option<Time>,
    /// Until when new images are not pulled ahead, since Kubernetes has refused the Job for that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pull_retry_at: Option<Time>,
    /// PostgreSQL's system identifier. Once it is set, initdb never runs again for this cluster.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub system_id: Option<String>,
    /// Names this life of the cluster's data.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub incarnation: Option<String>,
    /// The major version of PostgreSQL that the data has.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub postgres_version: Option<i32>,
    /// By major version, the last image before each upgrade. A restore of an older backup runs it.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub former_images: BTreeMap<String, String>,
    /// By major version, the last parameters before each upgrade, if there were any. Such a restore gets them too.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(schema_with = "schema::any_object")]
    pub former_parameters: BTreeMap<String, BTreeMap<String, Value>>,
    /// A digest of the roles, databases and passwords that a primary last had in full.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub provisioned: Option<String>,
    /// Publications or slots have made wal_level logical. It stays so until the spec sets it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub logical_wal: bool,
    /// The window that can be restored, the schedules, and the drills.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backup: Option<BackupStatus>,
    /// The restore in place that is under way.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restore: Option<InPlaceStatus>,
    /// Digests of the last restores in place that have failed. None of them runs again if it is applied anew.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub failed_restores: Vec<String>,
    /// Instances with a lower number belong to an incarnation that a restore in place has replaced.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retired_below: Option<i64>,
    /// When the operator began to carry out spec.onDelete.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cleanup_started: Option<Time>,
    /// Whether the cluster has been Ready. Until then, an edit reaches all instances at once.
    #[serde(default)]
    pub established: bool,
    /// The operator keeps failing on the cluster, and tries it only rarely.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub dead_letter: bool,
    /// The spec in force, from which the operator repairs the cluster.
    #[serde(default, skip_serializing_if = "Value::is_null")]
    #[schemars(schema_with = "schema::any_object")]
    pub accepted_spec: Value,
}

impl PostgresClusterStatus {
    pub fn condition(&self, kind: ConditionType) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.type_ == kind.as_str())
    }

    pub fn is(&self, kind: ConditionType) -> bool {
        self.condition(kind).is_some_and(|condition| condition.status == "True")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConditionType {
    Ready,
    Healthy,
    FaultTolerant,
    SlotsAtRisk,
    SizeIgnored,
    DiskLow,
    ConnectionsExhausted,
    Archiving,
    BackedUp,
    Replica,
    Detached,
    Reconciling,
    Stalled,
}

impl ConditionType {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Ready => "Ready",
            Self::Healthy => "Healthy",
            Self::FaultTolerant => "FaultTolerant",
            Self::SlotsAtRisk => "SlotsAtRisk",
            Self::SizeIgnored => "SizeIgnored",
            Self::DiskLow => "DiskLow",
            Self::ConnectionsExhausted => "ConnectionsExhausted",
            Self::Archiving => "Archiving",
            Self::BackedUp => "BackedUp",
            Self::Replica => "Replica",
            Self::Detached => "Detached",
            Self::Reconciling => "Reconciling",
            Self::Stalled => "Stalled",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct InstanceStatus {
    /// The name of the instance, its StatefulSet and its PersistentVolumeClaim.
    pub name: String,
    /// Its role in the leadership record.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub role: Option<Role>,
    /// What its agent reports. Pending means that the agent has not started, and Silent that it does not answer.
    pub phase: Phase,
    /// Whether the leadership record counts its data towards commits and elections.
    pub voter: bool,
    /// The node of its pod. While an instance with a volume has no place, it is the node that it last had.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    /// Since when that node has been lost. spec.failover.replaceAfter counts from here.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lost_since: Option<Time>,
    /// A forced election has done without it, and it has not followed a primary since. Its volume may hold commits
    /// that the cluster lacks.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub passed_over: bool,
    /// One of its volumes is full.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub disk_full: bool,
    /// When the kernel last killed a container of its pod for want of memory.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub oom_killed_at: Option<Time>,
    /// The instance that this one is being built to replace.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replaces: Option<String>,
    /// The version of PostgreSQL, such as 18.6.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub postgres_version: Option<String>,
    /// The parameters that take effect when its PostgreSQL restarts.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pending_restart: Vec<String>,
    /// How far it has come with the restore or clone that gives a new cluster its data.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub progress: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Primary,
    Standby,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Phase {
    Pending,
    Silent,
    Waiting,
    Initializing,
    Cloning,
    Rewinding,
    Detached,
    Streaming,
    Opening,
    Serving,
    Blocked,
    Stopping,
    Upgrading,
}
