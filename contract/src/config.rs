//! What the operator tells agents, in the ConfigMap `NAME-config`.
//!
//! An agent may be of an earlier release than the operator, and keeps a copy on its volume, so nothing here may change its meaning.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use howdah_crds::durability::Durability;
use serde::{Deserialize, Serialize};

use crate::provision::Provision;
use crate::replica::ReplicaConfig;
use crate::repository::{ArchiveConfig, Bootstrap};
use crate::settings::DEFAULT_MAX_REPLAY;

pub const CONFIG_FORMAT: u32 = 1;

/// The part of the spec that agents carry out, validated and with every default filled in.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AgentConfig {
    pub format: u32,
    /// Each instance, and the DNS name of its pod.
    pub instances: BTreeMap<String, String>,
    /// The size of cluster that a commit's copies follow from. Unset, all of `instances` count.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub quorum_size: Option<usize>,
    pub durability: Durability,
    pub failover_after_millis: u64,
    pub max_lag_bytes: u64,
    pub volume_bytes: u64,
    /// The size that the limits on WAL are shares of, if it is not `volume_bytes`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub wal_scale_bytes: Option<u64>,
    /// Whether the pod requests huge pages.
    pub huge_pages: bool,
    #[serde(flatten)]
    pub tuning: Tuning,
    /// For an agent whose PostgreSQL refuses `tuning`: earlier ones, the newest first. All instances ran on the last.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub fallbacks: Vec<Tuning>,
    /// `INSTANCE@EPOCH`: the one that may now restart PostgreSQL, if a parameter waits for that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restart: Option<String>,
    /// The volumes are to be given up: clients are kept out, and the primary archives all. Agents answer with this id.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub final_flush: Option<String>,
    /// The instances that are to stop voting, so that they can be removed.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub leaving: BTreeSet<String>,
    /// The instances on nodes that are cordoned.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub cordoned: BTreeSet<String>,
    pub allow_collation_change: bool,
    /// The major version that the founder's image must have.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub version: Option<u32>,
    /// Options for initdb, each of the form `--name=value`.
    pub initdb: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub archive: Option<ArchiveConfig>,
    pub bootstrap: Bootstrap,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replica: Option<ReplicaConfig>,
    pub provision: Provision,
    /// The Service for writers, if it is not `NAME-rw`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service: Option<String>,
    /// How far a ready standby may be behind, if that is not the default.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_lag_millis: Option<u64>,
    /// `failover.maxReplay`, if it is not the default.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_replay_millis: Option<u64>,
    /// The zone of each instance that has one, if commits are to reach two.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub zones: BTreeMap<String, String>,
    /// Unset by an operator that does not say.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub identity: Option<Identity>,
}

impl AgentConfig {
    pub fn max_replay(&self) -> Duration {
        self.max_replay_millis.map_or(DEFAULT_MAX_REPLAY, Duration::from_millis)
    }
}

/// What tells a cluster from the copies of it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    /// `NAMESPACE/NAME`.
    pub name: String,
    /// That of the PostgresCluster.
    pub uid: String,
    /// Its instances are being stopped, and it is not going away.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub hibernates: bool,
}

/// What the spec sets in PostgreSQL's configuration files.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tuning {
    /// A digest of the rest, by which an agent says what its server has loaded.
    pub revision: String,
    /// Names in lower case, and values as unquoted text.
    pub parameters: BTreeMap<String, String>,
    pub hba: Vec<String>,
}
