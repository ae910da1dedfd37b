//! The small objects that describe a repository. They are never encrypted, so that a catalogue needs no key.

use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::envelope::{FORMAT, check_format, hex, sha256};
use crate::{BackupId, Error, IncarnationId, Lsn, Result, Timeline};

/// One life of a cluster's data.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Incarnation {
    pub id: IncarnationId,
    /// `NAMESPACE/NAME`.
    pub cluster: String,
    pub system_id: u64,
    /// PostgreSQL's major version.
    pub major: u32,
    /// When it was first described to this repository.
    pub created: Timestamp,
    pub origin: Origin,
}

/// Where an incarnation's data came from. The default is that of initdb.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Origin {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restored_from: Option<RestoredFrom>,
    /// The incarnation whose place it took, and whose backups its retention removes in time.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub succeeds: Option<IncarnationId>,
    /// That is known only from the cluster's name, so the other may be alive and idle in another Kubernetes cluster.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub presumed: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RestoredFrom {
    pub incarnation: IncarnationId,
    /// Where replay stopped.
    pub lsn: Lsn,
}

/// How far a timeline's primary has archived.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    pub timeline: Timeline,
    /// All of the lineage before this that could be archived has been. Within a segment, that is in pieces.
    pub through: Lsn,
    /// The archive holds a commit later than this. Unset until the primary has archived a mark.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub time: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Point {
    pub timeline: Timeline,
    pub lsn: Lsn,
}

/// What only the taker of a backup knows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Facts {
    /// The name of its PostgresBackup.
    pub name: String,
    /// The instance that it was read from.
    pub instance: String,
    /// The backup that an incremental one was taken against.
    pub parent: Option<BackupId>,
    pub started: Timestamp,
    /// No earlier than the end of the stream. It is the earliest time that the backup is restored to.
    pub finished: Timestamp,
}

/// A backup exists once this is stored.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Manifest {
    pub id: BackupId,
    pub incarnation: IncarnationId,
    pub name: String,
    pub instance: String,
    /// Unset in a full backup.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parent: Option<BackupId>,
    pub started: Timestamp,
    pub finished: Timestamp,
    /// Where replay starts.
    pub start: Point,
    /// Where the data becomes consistent.
    pub end: Point,
    /// The size of the tar stream.
    pub data_bytes: u64,
    /// About the size of the data directory that it restores, with its ancestors if it is incremental.
    pub restored_bytes: u64,
    /// The size of its parts in the repository.
    pub stored_bytes: u64,
    pub parts: u64,
    /// The exclusive or of the parts' digests.
    pub parts_digest: String,
    /// The part in which PostgreSQL's `backup_manifest` begins.
    pub backup_manifest_part: u64,
    /// The public keys that it is encrypted to, of a post-quantum one only the start.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub recipients: Vec<String>,
}

#[derive(Serialize)]
struct Versioned<'a, T> {
    format: u32,
    #[serde(flatten)]
    body: &'a T,
}

const DIGEST_FIELD: &str = "  \"sha256\": \"";

/// JSON whose last field is a digest of the object's name and of the lines before that field.
pub(crate) fn encode<T: Serialize>(object: &str, body: &T) -> Result<Vec<u8>> {
    let json = serde_json::to_string_pretty(&Versioned { format: FORMAT, body })
        .map_err(|error| Error::Invalid(format!("cannot encode {object}: {error}")))?;
    let head = format!("{},\n", json.strip_suffix("\n}").unwrap_or(&json));
    Ok(format!("{head}{DIGEST_FIELD}{}\"\n}}\n", digest(object, head.as_bytes())).into_bytes())
}

pub(crate) fn decode<T: DeserializeOwned>(object: &str, bytes: &[u8]) -> Result<T> {
    #[derive(Deserialize)]
    struct Seal {
        format: u32,
        sha256: String,
    }
    let unreadable = |_| Error::damaged(object, "it is not the JSON that Howdah writes");
    let seal: Seal = serde_json::from_slice(bytes).map_err(unreadable)?;
    let head = bytes.strip_suffix(format!("{DIGEST_FIELD}{}\"\n}}\n", seal.sha256).as_bytes());
    if head.is_none_or(|head| digest(object, head) != seal.sha256) {
        return Err(Error::damaged(object, "its digest does not match"));
    }
    check_format(object, seal.format)?;
    serde_json::from_slice(bytes).map_err(unreadable)
}

/// A history file, after a comment that PostgreSQL skips.
pub(crate) fn encode_history(object: &str, history: &[u8]) -> Vec<u8> {
    [format!("# format {FORMAT} sha256 {}\n", digest(object, history)).as_bytes(), history].concat()
}

pub(crate) fn decode_history(object: &str, bytes: &[u8]) -> Result<Vec<u8>> {
    let mut lines = bytes.splitn(2, |byte| *byte == b'\n');
    let comment = String::from_utf8_lossy(lines.next().unwrap_or_default());
    let seal = comment.strip_prefix("# format ").and_then(|rest| rest.split_once(" sha256 "));
    match (seal.and_then(|(format, sum)| Some((format.parse().ok()?, sum))), lines.next()) {
        (Some((format, sum)), Some(history)) if sum == digest(object, history) => {
            check_format(object, format).map(|()| history.to_vec())
        }
        _ => Err(Error::damaged(object, "its digest does not match")),
    }
}

fn digest(object: &str, contents: &[u8]) -> String {
    hex(&sha256(&[object.as_bytes(), b"\n", contents].concat()))
}
