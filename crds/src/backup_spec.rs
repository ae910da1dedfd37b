//! The parts of a cluster's spec that concern backups. Doc comments here are what `kubectl explain` prints.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::backup::BackupType;
use crate::restore::RestoreTarget;
use crate::schema;

pub const MAX_SCHEDULES: usize = 10;
pub const MAX_PERIODS: i32 = 1000;
pub const MAX_HOLDS: usize = 100;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Backup {
    /// Where backups and WAL go.
    pub repository: Repository,
    /// The longest that a commit waits to reach the repository, and so what losing every volume costs: from 2s to 10m.
    /// A longer one saves requests. Unset, it is 2s.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 32))]
    pub archive_delay: Option<String>,
    /// When backups are taken. Unset, a full one is taken weekly and an incremental one daily, or before PostgreSQL 17
    /// a full one daily, at a time that follows from the cluster's name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = MAX_SCHEDULES), extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub schedules: Option<Vec<Schedule>>,
    /// Any instant in this window can be restored: from 1s to 3650d, such as 36h, 4w or 6 months. Unset, it is 30d.
    #[serde(default, skip_serializing_if = "Value::is_null")]
    #[schemars(schema_with = "schema::retention")]
    pub retention: Value,
    /// The backups that stay when they are older than the retention. Each restores to its own end.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub keep: Option<Keep>,
    /// Drills, which restore the newest backup to scratch space and check it.
    #[serde(default)]
    pub verify: Verify,
    /// The account of the Jobs. Its name defaults to NAME-backup.
    #[serde(default)]
    pub service_account: ServiceAccount,
    /// A partial pod template that is merged into each Job's pod. The containers are "job" and, under initContainers,
    /// "install".
    #[serde(default, skip_serializing_if = "Value::is_null")]
    #[schemars(schema_with = "schema::any_object")]
    pub pod_template: Value,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = schema::repository_rules()))]
pub struct Repository {
    /// s3://, gs:// or az://, then a bucket and perhaps a prefix.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 512))]
    pub url: Option<String>,
    /// In place of url, a PersistentVolumeClaim that all instances and Jobs can mount at once.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253))]
    pub volume_claim: Option<String>,
    /// The address of a store other than the cloud's own, such as `https://s3.example.com`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 512))]
    pub endpoint: Option<String>,
    /// The region of an S3 bucket.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 64))]
    pub region: Option<String>,
    /// Whether an S3 bucket goes in the path, and not in the host name. Unset, it does with an endpoint.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub path_style: Option<bool>,
    /// The checksum sent to S3 with each object: None, SHA256 or CRC64NVME. With None, SHA256 is sent if the bucket demands one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "schema::checksum")]
    pub checksum: Option<Checksum>,
    /// A Secret with AWS_ACCESS_KEY_ID and the like. Without it, the pod's cloud identity is used.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253))]
    pub credentials_secret: Option<String>,
    /// A Secret with the CA of the endpoint.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253))]
    pub ca_secret: Option<String>,
    /// A Secret with an age key. Nothing that it has encrypted can be restored without it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253))]
    pub encryption_secret: Option<String>,
    /// The id, alias or ARN of the KMS key with which S3 is to encrypt each new object.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 2048))]
    pub kms_key: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Schedule {
    /// At most 40 lower-case letters, digits and hyphens.
    #[schemars(schema_with = "schema::schedule_name")]
    pub name: String,
    /// In CronJob's syntax, such as "0 2 * * *" or @daily.
    #[schemars(schema_with = "schema::cron")]
    pub cron: String,
    /// Such as Europe/Berlin. Unset, it is UTC.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 64))]
    pub time_zone: Option<String>,
    /// Full or Incremental. Where an incremental backup is impossible, a full one is taken.
    #[serde(default, rename = "type")]
    pub kind: BackupType,
    /// Starts no more backups.
    #[serde(default)]
    pub suspend: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Keep {
    /// For how many days one backup each is kept.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0, max = MAX_PERIODS))]
    pub daily: Option<i32>,
    /// For how many weeks one backup each is kept.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0, max = MAX_PERIODS))]
    pub weekly: Option<i32>,
    /// For how many months one backup each is kept.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0, max = MAX_PERIODS))]
    pub monthly: Option<i32>,
    /// For how many years one backup each is kept.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0, max = MAX_PERIODS))]
    pub yearly: Option<i32>,
    /// The names or ids of backups that are never removed. While one names no backup, none at all is.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = MAX_HOLDS), inner(length(min = 1, max = 253)))]
    pub held: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Verify {
    /// In CronJob's syntax. Unset, a drill runs weekly.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "schema::cron")]
    pub cron: Option<String>,
    /// Such as Europe/Berlin. Unset, it is UTC.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 64))]
    pub time_zone: Option<String>,
    /// The StorageClass of the scratch volume. Unset, it is that of the instances.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253))]
    pub class_name: Option<String>,
    /// Starts no more drills.
    #[serde(default)]
    pub suspend: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ServiceAccount {
    /// An account of this name that Howdah did not make is used untouched.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253))]
    pub name: Option<String>,
    /// For an account that Howdah makes, such as those that give it a cloud identity.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(extend("maxProperties" = 32))]
    pub annotations: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = schema::bootstrap_rules()))]
pub struct Bootstrap {
    /// Written as {}, it starts with no data even if backup.repository holds backups.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub initdb: Option<Empty>,
    /// Restores from a repository.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restore: Option<FromRepository>,
    /// Copies a running cluster.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub clone: Option<FromCluster>,
    /// Copies the roles and databases of any PostgreSQL that is no newer, by pg_dump.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub import: Option<FromServer>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Empty {}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct FromRepository {
    /// Unset, it is backup.repository. With the same url as that one, it takes the fields that it lacks from there.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub repository: Option<Repository>,
    /// Reads a versioned S3 bucket as it was at this time, whatever has been deleted or overwritten since. It is
    /// written like target.time.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 64))]
    pub as_of: Option<String>,
    /// Where to stop. Unset, it is the latest commit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub target: Option<RestoreTarget>,
    /// Which life of the data. Unset, it is the one that was live at the target.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 64))]
    pub incarnation: Option<String>,
    /// The id of the backup to start from. Unset, it is the newest that ends before the target.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253))]
    pub from_backup: Option<String>,
    /// What to do if the repository can be listed and holds no backup: Fail, or Initialize with no data. An empty
    /// volumeClaim counts only if the claim names its volume in volumeName.
    #[serde(default)]
    pub if_empty: IfEmpty,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum IfEmpty {
    #[default]
    Fail,
    Initialize,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct FromCluster {
    /// A PostgresCluster in this namespace.
    #[schemars(schema_with = "schema::cluster_name")]
    pub cluster: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct FromServer {
    /// A Secret with the key uri, and perhaps ca.crt, tls.crt and tls.key.
    #[schemars(length(min = 1, max = 253))]
    pub connection_secret: String,
    /// The databases to copy. Unset, it is all but the templates and a cloud's own.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 256), inner(length(min = 1, max = 63)))]
    pub databases: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct OnDelete {
    /// Retain, or Delete the PersistentVolumeClaims, and with them the passwords and the CA.
    #[serde(default)]
    pub volumes: Fate,
    /// Retain, or Delete this cluster's backups from the repository. They are kept when the namespace is deleted, or one is held.
    #[serde(default)]
    pub backups: Fate,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Fate {
    #[default]
    Retain,
    Delete,
}

/// The checksum that is sent to S3 with each object. Howdah's own digests do not depend on it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Checksum {
    #[default]
    None,
    #[serde(rename = "SHA256")]
    Sha256,
    #[serde(rename = "CRC64NVME")]
    Crc64Nvme,
}
