//! PostgresBackups and PostgresRestores.

use std::collections::BTreeMap;

use howdah_contract::job::SCHEDULE_LABEL;
use howdah_contract::repository::Target;
use howdah_contract::restore;
use howdah_crds::backup::{BackupPhase, PostgresBackup, PostgresBackupSpec, PostgresBackupStatus};
use howdah_crds::names::WANTED_LABEL;
use howdah_crds::restore::{PostgresRestore, PostgresRestoreSpec, PostgresRestoreStatus, RestorePhase};
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::kind::{Key, Kind};
use super::naming::{fingerprint, shortened};
use super::stored::Stored;

/// The longest that leaves a Job's name fit for a label.
const MAX_JOB_NAME: usize = 63;

/// What the two kinds have in common.
#[derive(Clone)]
pub struct Request {
    pub key: Key,
    json: Value,
}

impl Request {
    pub fn name(&self) -> &str {
        &self.key.name
    }

    pub fn stored(&self) -> Stored<'_> {
        Stored(&self.json)
    }

    pub fn uid(&self) -> &str {
        self.stored().uid().unwrap_or_default()
    }

    /// A request that is deleted and made again gets another Job.
    pub fn job_key(&self) -> Key {
        let stem = shortened(&self.key.name.replace('.', "-"), MAX_JOB_NAME - 9);
        Kind::Job.named(format!("{stem}-{:.8}", fingerprint(self.uid())))
    }
}

/// Oldest first.
fn all<K: DeserializeOwned>(objects: &BTreeMap<Key, Value>, kind: Kind) -> impl Iterator<Item = (Request, K)> {
    let mut living: Vec<_> =
        objects.iter().filter(|(key, json)| key.kind == kind && !Stored(json).is_deleted()).collect();
    living.sort_by_key(|(_, json)| Stored(json).created());
    living
        .into_iter()
        .filter_map(|(key, json)| Some((Request { key: key.clone(), json: json.clone() }, Stored(json).parse()?)))
}

#[derive(Clone)]
pub struct Backup {
    pub request: Request,
    pub spec: PostgresBackupSpec,
    pub status: PostgresBackupStatus,
}

impl Backup {
    pub fn all(objects: &BTreeMap<Key, Value>) -> Vec<Self> {
        let all = all::<PostgresBackup>(objects, Kind::PostgresBackup);
        all.map(|(request, object)| Self { request, spec: object.spec, status: object.status.unwrap_or_default() })
            .collect()
    }

    pub fn name(&self) -> &str {
        self.request.name()
    }

    pub fn is_finished(&self) -> bool {
        matches!(self.status.phase, BackupPhase::Succeeded | BackupPhase::Failed)
    }

    /// When it succeeded or failed.
    pub fn ended(&self) -> Option<Timestamp> {
        if !self.is_finished() {
            return None;
        }
        self.status.finished.as_ref().map(|time| time.0).or(self.request.stored().created())
    }

    /// The Job that it is known to have had.
    pub fn started_job(&self) -> Option<Key> {
        let scheduled = self.request.stored().label(SCHEDULE_LABEL).map(|_| self.name());
        self.status.job.as_deref().or(scheduled).map(|name| Kind::Job.named(name))
    }

    /// The occasion, if the operator asked for it.
    pub fn wanted_for(&self) -> Option<&str> {
        self.request.stored().label(WANTED_LABEL)
    }
}

#[derive(Clone)]
pub struct Restore {
    pub request: Request,
    pub spec: PostgresRestoreSpec,
    pub status: PostgresRestoreStatus,
}

impl Restore {
    pub fn all(objects: &BTreeMap<Key, Value>) -> Vec<Self> {
        let all = all::<PostgresRestore>(objects, Kind::PostgresRestore);
        all.map(|(request, object)| Self { request, spec: object.spec, status: object.status.unwrap_or_default() })
            .collect()
    }

    pub fn is_finished(&self) -> bool {
        matches!(self.status.phase, RestorePhase::Succeeded | RestorePhase::Failed)
    }

    /// It has changed nothing yet.
    pub fn is_early(&self) -> bool {
        matches!(self.status.phase, RestorePhase::Pending | RestorePhase::Checking)
    }

    /// Why the last commits may be missing, if they are the target. Any other target was found in the repository.
    pub fn caveat(&self) -> Option<&str> {
        let is_latest = restore::check(&self.spec).is_ok_and(|(goal, _)| goal.target == Target::Latest);
        if is_latest { self.status.plan.as_ref()?.caveat.as_deref() } else { None }
    }
}
