//! The `PostgresRestore` resource. Doc comments here are what `kubectl explain` prints.

#![allow(clippy::duplicated_attributes, reason = "printer columns repeat their types")]

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube_derive::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::schema;

/// Which backups to restore, how far, and where to. It cannot be edited.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    crates(kube_core = "::kube_core"),
    group = "howdah.dev",
    version = "v1",
    kind = "PostgresRestore",
    shortname = "pgrestore",
    namespaced,
    doc = "One restore from a PostgresCluster's backups, into a new cluster or in place.",
    status = "PostgresRestoreStatus",
    derive = "PartialEq",
    printcolumn(name = "Cluster", type_ = "string", json_path = ".spec.cluster"),
    printcolumn(name = "Into", type_ = "string", json_path = ".spec.into"),
    printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(name = "Message", type_ = "string", json_path = ".status.message")
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = schema::restore_rules()))]
pub struct PostgresRestoreSpec {
    /// The PostgresCluster in this namespace whose backups are restored. It need not be running.
    #[schemars(schema_with = "schema::cluster_name")]
    pub cluster: String,
    /// Which life of its data. Unset, it is the one that was live at the target.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 64))]
    pub incarnation: Option<String>,
    /// Where to stop. Unset, it is the latest commit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub target: Option<RestoreTarget>,
    /// The backup to start from, unless it is damaged: an id, or the name of a PostgresBackup. Unset, it is
    /// the newest that ends before the target.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253))]
    pub from_backup: Option<String>,
    /// The name of a new cluster that nothing owns. It has the source's spec, with one instance and no backup.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "schema::cluster_name")]
    pub into: Option<String>,
    /// A merge patch for the new cluster's spec.
    #[serde(default, skip_serializing_if = "Value::is_null")]
    #[schemars(schema_with = "schema::any_object")]
    pub overrides: Value,
    /// In place of into: the cluster itself stops, and starts on new volumes, with the same Services and Secrets.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub in_place: Option<InPlace>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct InPlace {
    /// The cluster's status.incarnation. Every restore changes that, so a manifest applied again rewinds nothing.
    #[schemars(length(min = 1, max = 64))]
    pub incarnation: String,
    /// How long the old volumes are kept after the restore has succeeded, such as 0s or 7d. Unset, it is 24h.
    #[serde(default, skip_serializing_if = "Value::is_null")]
    #[schemars(schema_with = "schema::text_or_number")]
    pub keep_old_volumes: Value,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = schema::target_rules()))]
pub struct RestoreTarget {
    /// An instant with its zone, such as 2026-12-24 17:59:00+01 or 2026-12-24T16:59:00Z.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 80))]
    pub time: Option<String>,
    /// A position in the WAL, such as 0/3000060.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 20))]
    pub lsn: Option<String>,
    /// The id of a transaction, as pg_current_xact_id() or the log gives it.
    #[serde(default, skip_serializing_if = "Value::is_null")]
    #[schemars(schema_with = "schema::text_or_number")]
    pub xid: Value,
    /// A name that was given to pg_create_restore_point().
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 63))]
    pub restore_point: Option<String>,
    /// The end of a backup, given by its id or by the name of its PostgresBackup.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253))]
    pub backup: Option<String>,
    /// Stop just after the time, lsn or xid, and not just before it.
    #[serde(default)]
    pub inclusive: bool,
}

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
    /// The error after which the check last tried again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_error: Option<String>,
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
    /// Why the source's last commits may be missing from the repository.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub caveat: Option<String>,
}
