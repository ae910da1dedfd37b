//! What the operator tells agents and Jobs about backups: validated, and with every default filled in.
//!
//! Secrets are named here, and read through the API by whoever needs them, so a changed one needs no restart.

use std::collections::BTreeSet;
use std::time::Duration;

use howdah_crds::backup_spec::{Checksum, Keep};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// Where the claim of [`Location::VolumeClaim`] is mounted, in a folder that has the claim's name.
pub const CLAIMS_DIR: &str = "/var/lib/howdah-repositories";
/// It is also the shortest.
pub const DEFAULT_ARCHIVE_DELAY: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RepositoryConfig {
    pub location: Location,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub endpoint: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub region: Option<String>,
    /// Unset, buckets are in the path with an `endpoint`, and in the host name without.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub path_style: Option<bool>,
    #[serde(default)]
    pub checksum: Checksum,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub credentials_secret: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ca_secret: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub encryption_secret: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kms_key: Option<String>,
}

impl RepositoryConfig {
    pub fn at(location: Location) -> Self {
        Self {
            location,
            endpoint: None,
            region: None,
            path_style: None,
            checksum: Checksum::default(),
            credentials_secret: None,
            ca_secret: None,
            encryption_secret: None,
            kms_key: None,
        }
    }

    pub fn claim(&self) -> Option<&str> {
        match &self.location {
            Location::VolumeClaim(claim) => Some(claim),
            Location::Url(_) => None,
        }
    }

    pub fn is_s3(&self) -> bool {
        matches!(&self.location, Location::Url(url) if url.starts_with("s3://"))
    }

    pub fn is_same_place(&self, other: &Self) -> bool {
        (&self.location, &self.endpoint) == (&other.location, &other.endpoint)
    }

    pub fn secrets(&self) -> impl Iterator<Item = &String> {
        [&self.credentials_secret, &self.ca_secret, &self.encryption_secret].into_iter().flatten()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Location {
    /// `s3://`, `gs://` or `az://`, with a bucket and perhaps a prefix.
    Url(String),
    VolumeClaim(String),
}

/// Where an instance archives its WAL.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ArchiveConfig {
    pub repository: RepositoryConfig,
    /// `NAMESPACE/NAME`, by which the repository tells people whose backups it holds.
    pub cluster: String,
    /// `backup.archiveDelay`, if it is not the default.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub delay_millis: Option<u64>,
    /// Jobs read it too, when they are about to remove backups.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub keep: Option<Keep>,
}

impl ArchiveConfig {
    pub fn new(repository: RepositoryConfig, cluster: String) -> Self {
        Self { repository, cluster, delay_millis: None, keep: None }
    }

    pub fn delay(&self) -> Duration {
        self.delay_millis.map_or(DEFAULT_ARCHIVE_DELAY, Duration::from_millis)
    }
}

/// How the founder of a cluster gets its data.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Bootstrap {
    /// initdb, unless the cluster's repository holds backups.
    #[default]
    InitdbIfNew,
    Initdb,
    Restore(Box<RestoreConfig>),
    Clone(CloneConfig),
    Import(ImportConfig),
    /// From the source that the cluster follows.
    Replica,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RestoreConfig {
    pub repository: RepositoryConfig,
    pub goal: Goal,
    /// The bucket is read as it was then.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub as_of: Option<Timestamp>,
    /// Run initdb if the repository can be listed and holds no backup.
    #[serde(default)]
    pub initialize_if_empty: bool,
    /// In a restore in place, the incarnation whose place the new one takes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub succeeds: Option<String>,
}

/// What a restore is to reach.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Goal {
    /// Unset, it is the one that was live at the target.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub incarnation: Option<String>,
    /// The id of the backup to start from. Unset, it is the newest that ends before the target.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backup: Option<String>,
    pub target: Target,
    /// Stop just after the target, not just before it.
    #[serde(default)]
    pub inclusive: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Target {
    #[default]
    Latest,
    Time(Timestamp),
    Lsn(u64),
    Xid(u64),
    RestorePoint(String),
    /// The end of the backup that has this id, or that was made for the PostgresBackup of this name.
    Backup(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CloneConfig {
    /// The DNS name of the source's Service `NAME-r`.
    pub host: String,
    /// The source's Secret `NAME-certificates`.
    pub certificate_secret: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ImportConfig {
    pub connection_secret: String,
    /// Empty for all.
    #[serde(default)]
    pub databases: BTreeSet<String>,
}

/// One of what `howdah-agent test-repository` prints, as a JSON list on its last line.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoreFinding {
    pub check: String,
    pub result: StoreResult,
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StoreResult {
    Passed,
    /// Howdah works with it, at a cost.
    Limited,
    Failed,
}
