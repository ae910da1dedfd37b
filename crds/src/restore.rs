//! The `PostgresRestore` resource. Doc comments here are what `kubectl explain` prints.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum RestorePhase {
    #[default]
    Pending,
    Checking,
    Restoring,
    Succeeded,
    Failed,
}

/// How far the restore has come.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PostgresRestoreStatus {
    /// Pending, Checking, Restoring, Succeeded or Failed. Nothing is changed before Restoring.
    #[serde(default)]
    pub phase: RestorePhase,
    /// What it is doing or waiting for, or why it failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    /// What the check found in the repository.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub plan: Option<RestorePlan>,
    /// When it succeeded or failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub finished: Option<Time>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RestorePlan {
    /// The incarnation that is restored from.
    pub incarnation: String,
    /// The id of the backup that replay starts from.
    pub backup: String,
    /// The major version of PostgreSQL that made it.
    pub postgres_version: i32,
    /// The room that the restore needs on a volume.
    pub needed_bytes: i64,
}
