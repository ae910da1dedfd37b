//! What a cluster's status says of its backups, and of a restore in place.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::backup::BackupType;
use crate::schema;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BackupStatus {
    /// The start of the window that can be restored.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restorable_from: Option<Time>,
    /// The end of that window, while archiving fails or no backup follows a gap in the WAL. Otherwise the window reaches the present.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restorable_until: Option<Time>,
    /// When the newest backup ended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_backup: Option<Time>,
    /// How many backups the repository holds.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub count: Option<i64>,
    /// What the backups and the WAL took up after the last backup, such as 1.2Gi.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub size: Option<String>,
    /// The windows of the incarnations whose place this one took, newest first, and at most 10.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub earlier: Vec<EarlierWindow>,
    /// The backups in the repository that can be restored, newest first: the last 30, and up to 120 that spec.backup.keep keeps.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stored: Vec<StoredBackup>,
    /// Why retention frees no space.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retention_error: Option<String>,
    /// The schedules in force.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub schedules: Vec<ScheduleStatus>,
    /// When the next drill starts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub next_drill: Option<Time>,
    /// The newest drill that has ended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_drill: Option<DrillStatus>,
    /// The newest drill that has passed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_good_drill: Option<DrillStatus>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct EarlierWindow {
    /// What to give as spec.incarnation of a PostgresRestore.
    pub incarnation: String,
    /// The first instant that can be restored.
    pub from: Time,
    /// The last one.
    pub until: Time,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct StoredBackup {
    /// Its name in the repository.
    pub id: String,
    /// That of its PostgresBackup, which may be gone.
    pub name: String,
    /// Full or Incremental.
    #[serde(rename = "type")]
    pub kind: BackupType,
    /// When it ended.
    pub finished: Time,
    /// What it takes up, such as 1.2Gi.
    pub size: String,
    /// Why it outlasts the retention: Held, Yearly, Monthly, Weekly or Daily.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub kept_as: Vec<Tier>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Tier {
    Held,
    Yearly,
    Monthly,
    Weekly,
    Daily,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ScheduleStatus {
    pub name: String,
    pub cron: String,
    pub time_zone: String,
    #[serde(rename = "type")]
    pub kind: BackupType,
    /// The CronJob that carries it out.
    pub cron_job: String,
    /// It is absent while the schedule is suspended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub next_run: Option<Time>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DrillStatus {
    /// Passed or Failed.
    pub result: DrillResult,
    /// The Job that ran it.
    pub job: String,
    /// When it began.
    pub started: Time,
    /// When it ended.
    pub finished: Time,
    /// The id of the backup that was restored.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backup: Option<String>,
    /// How long it took until the data was ready to serve, without the checks, such as 2m 5s.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restore_time: Option<String>,
    /// Why it failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum DrillResult {
    Passed,
    Failed,
}

/// All that the operator needs to finish a restore in place or take it back, even if the PostgresRestore is gone.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct InPlaceStatus {
    /// The name of the PostgresRestore.
    pub name: String,
    /// Its UID.
    pub uid: String,
    /// Stopping, Restoring and Opening, or Returning to the old volumes.
    pub stage: Stage,
    /// When it began.
    pub started: Time,
    /// Awaited, and then Archived; or Unarchived, if only the old volumes may have them; or Lost, if those have no data.
    #[serde(default)]
    pub last_commits: LastCommits,
    /// The incarnation on the old volumes.
    pub old_incarnation: String,
    /// The incarnation on the new volumes.
    pub new_incarnation: String,
    /// The old instances' numbers are below this, and the new ones' above.
    pub boundary: i64,
    /// The size of the new volumes.
    pub volume_bytes: i64,
    /// How long the old volumes are kept after a success.
    pub keep_seconds: i64,
    /// What the first new instance is told to restore.
    #[schemars(schema_with = "schema::any_object")]
    pub source: Value,
    /// Why the cluster returns to its old volumes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failure: Option<String>,
}

impl InPlaceStatus {
    pub fn may_delete_old_volumes(&self) -> bool {
        matches!(self.last_commits, LastCommits::Archived | LastCommits::Lost)
    }

    /// The old instances still run, and nothing has been changed.
    pub fn awaits_last_commits(&self) -> bool {
        self.stage == Stage::Stopping && self.last_commits == LastCommits::Awaited
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Stage {
    Stopping,
    Restoring,
    Opening,
    Returning,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum LastCommits {
    #[default]
    Awaited,
    Archived,
    Unarchived,
    Lost,
}
