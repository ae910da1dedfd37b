//! What the operator gives a Job's pod, and what the Job reports.
//!
//! The pod runs the cluster's PostgreSQL image. Its init container runs `howdah-agent install --job`, and its main
//! container [`PROGRAM_FILE`] with the argument `job`. It has the mounts of [`crate::pod`], with scratch space in
//! place of the instance's volume.

use std::collections::BTreeMap;

use howdah_crds::backup::BackupType;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::repository::{Goal, RepositoryConfig};

/// In [`crate::pod::INSTALL_DIR`].
pub const PROGRAM_FILE: &str = "howdah-agent";
/// CA roots, in [`crate::pod::INSTALL_DIR`], since the PostgreSQL image may have none. `SSL_CERT_FILE` names it.
pub const ROOTS_FILE: &str = "ca-certificates.crt";
/// The exit code of a Job that has recorded a failure which another attempt would not cure.
pub const GAVE_UP: u8 = 3;

/// A Job's environment, beside `CLUSTER` and `NAMESPACE` of [`crate::pod::env`].
pub mod env {
    /// [`super::JobConfig`] as JSON.
    pub const CONFIG: &str = "HOWDAH_JOB";
    /// The name of the Job.
    pub const NAME: &str = "HOWDAH_JOB_NAME";
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct JobConfig {
    pub repository: RepositoryConfig,
    /// Names that resolve to the addresses of all instances.
    pub agents: Vec<String>,
    pub task: Task,
    /// For a purge: the UID of the PostgresCluster whose backups are meant.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cluster_uid: Option<String>,
    /// For a drill: the cluster's [`library_parameters`].
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub libraries: BTreeMap<String, String>,
}

/// The parameters that say which libraries a server loads and where it finds them, and the libraries' own.
pub fn library_parameters(parameters: &BTreeMap<String, String>) -> BTreeMap<String, String> {
    const LOADING: [&str; 3] = ["shared_preload_libraries", "dynamic_library_path", "extension_control_path"];
    let mut chosen = parameters.clone();
    chosen.retain(|name, _| LOADING.contains(&name.as_str()) || name.contains('.'));
    chosen
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Task {
    /// Takes a backup, and then removes what the retention no longer needs.
    Backup { origin: Origin, kind: BackupType, retention_seconds: u64 },
    /// Restores the newest backup to scratch space, and records a [`Drill`].
    Verify,
    /// Finds whether the goal of this PostgresRestore can be reached, and sets its `status.plan` or fails it.
    PlanRestore { restore: String, goal: Goal, incarnation: String },
    /// Removes this incarnation from the repository, and those whose place it took.
    Purge { incarnation: String },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Origin {
    /// The PostgresBackup of this name asked for it.
    Request(String),
    /// The schedule of this name did. The Job records a PostgresBackup of its own name, with [`SCHEDULE_LABEL`].
    Schedule(String),
}

/// On a PostgresBackup that a scheduled Job made for itself. The operator starts no Job for it.
pub const SCHEDULE_LABEL: &str = "howdah.dev/schedule";

/// The key of the newest [`Drill`], as JSON, in the ConfigMap `NAME-drills`.
pub const LAST_DRILL_KEY: &str = "last";
/// The key of the newest one that passed.
pub const LAST_GOOD_DRILL_KEY: &str = "lastGood";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Drill {
    pub format: u32,
    pub job: String,
    pub started: Timestamp,
    pub outcome: DrillOutcome,
}

pub const DRILL_FORMAT: u32 = 1;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum DrillOutcome {
    Running,
    /// `restore_millis` is the time until the data was ready to serve, without the checks.
    Passed {
        backup: String,
        finished: Timestamp,
        restore_millis: u64,
    },
    Failed {
        finished: Timestamp,
        message: String,
        /// The backup or the WAL segment that it found damaged.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        damaged: Option<String>,
    },
}
