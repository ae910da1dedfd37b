//! Everything that one reconcile knows about a cluster.

use std::collections::{BTreeMap, BTreeSet};

use howdah_contract::config::AgentConfig;
use howdah_contract::job::{DRILL_FORMAT, Drill};
use howdah_contract::pod::CONFIG_KEY;
use howdah_crds::PostgresClusterSpec;
use howdah_crds::backup_status::{InPlaceStatus, Stage};
use howdah_crds::names::{self, CLUSTER_LABEL};
use howdah_crds::status::PostgresClusterStatus;
use howdah_quorum::{Record, RecordError};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::Value;

use super::answer::Answer;
use super::kind::{Key, Kind};
use super::naming;
use super::platform::Platform;
use super::random::Random;
use super::stored::{SecretData, Stored};

/// It holds Secrets, and so is not `Debug`.
#[derive(Clone)]
pub struct Snapshot {
    pub now: Timestamp,
    pub random: &'static dyn Random,
    pub name: String,
    pub namespace: String,
    pub uid: String,
    pub generation: Option<i64>,
    pub spec: PostgresClusterSpec,
    /// As an earlier reconcile wrote it.
    pub status: PostgresClusterStatus,
    /// What exists under the names that the cluster uses, whoever made it, and its Jobs, backups and restores. The
    /// leadership record is from a consistent read, made after the instances' objects and after `answers`, whenever
    /// a plan is to be carried out.
    pub objects: BTreeMap<Key, Value>,
    /// By instance.
    pub answers: BTreeMap<String, Answer>,
    /// By instance: Kubernetes' own last word on a pod or volume that it has not managed to make.
    pub warnings: BTreeMap<String, String>,
    /// The addresses that `NAME-rw` leads to, if it has an EndpointSlice.
    pub endpoints: Option<BTreeSet<String>>,
    /// The names of those slices.
    pub slices: BTreeSet<String>,
    /// The addresses of `NAME-pods`, by which agents first find each other.
    pub named_addresses: Option<BTreeSet<String>>,
    /// The zone of each node that has one.
    pub zones: BTreeMap<String, String>,
    /// What is wrong with the nodes of the instances that do not answer.
    pub lost_nodes: BTreeMap<String, Loss>,
    /// How many replacements, in all clusters, hold a permit.
    pub replacement_permits_taken: usize,
    /// How many agents, in all clusters, are being updated.
    pub agent_permits_taken: usize,
    pub cordoned_nodes: BTreeSet<String>,
    pub platform: Platform,
    /// The StorageClasses whose volumes can grow.
    pub expandable_classes: BTreeSet<String>,
    /// Unless this holds, `objects` may lack what backups and restores need, and nothing is decided about them.
    pub sees_backups: bool,
    /// Among the names that restores are to give new clusters, those that have PVCs.
    pub names_with_volumes: BTreeSet<String>,
    /// The UID of the PostgresRestore that made the cluster.
    pub made_by: Option<String>,
    pub has_finalizer: bool,
    pub deletion: Option<Deletion>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Deletion {
    Alone,
    /// The same, while Kubernetes still deletes what the cluster owns, as with `--cascade=foreground`.
    Foreground,
    /// With its namespace, or with the CRD.
    Wholesale,
    /// With `--cascade=orphan`, so that the instances run on.
    Orphaning,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    NotReadySince(Timestamp),
    Deleted,
}

impl Loss {
    pub fn of(node: Option<&Node>) -> Option<Self> {
        let Some(node) = node else { return Some(Self::Deleted) };
        let ready = node.status.as_ref()?.conditions.as_ref()?.iter().find(|condition| condition.type_ == "Ready")?;
        (ready.status != "True").then_some(Self::NotReadySince(ready.last_transition_time.as_ref()?.0))
    }
}

impl Snapshot {
    /// Any one mark is enough, so that an edit of the others can be repaired.
    pub fn owns(&self, object: Stored) -> bool {
        [object.label(CLUSTER_LABEL), object.annotation(CLUSTER_LABEL)].contains(&Some(&self.name))
            || object.has_owner(&self.uid)
    }

    /// Whoever made it.
    pub fn get(&self, key: &Key) -> Option<Stored<'_>> {
        self.objects.get(key).map(Stored)
    }

    pub fn own(&self, key: &Key) -> Option<Stored<'_>> {
        self.get(key).filter(|object| self.owns(*object))
    }

    /// Something of that name exists, and Howdah did not make it for this cluster.
    pub fn is_foreign(&self, key: &Key) -> bool {
        self.get(key).is_some_and(|object| !self.owns(object))
    }

    pub fn all_own(&self, kind: Kind) -> impl Iterator<Item = (&Key, Stored<'_>)> {
        let all = self.objects.iter().map(|(key, json)| (key, Stored(json)));
        all.filter(move |(key, object)| key.kind == kind && self.owns(*object))
    }

    /// Empty unless it is the cluster's own.
    pub fn secret(&self, name: String) -> SecretData {
        self.own(&Kind::Secret.named(name)).map(Stored::secret_data).unwrap_or_default()
    }

    pub fn anyones_secret(&self, name: &str) -> SecretData {
        self.get(&Kind::Secret.named(name)).map(Stored::secret_data).unwrap_or_default()
    }

    pub fn record_key(&self) -> Key {
        Kind::ConfigMap.named(names::leadership(&self.name))
    }

    /// The ConfigMap `NAME-leadership`.
    pub fn record_map(&self) -> Option<Stored<'_>> {
        self.own(&self.record_key())
    }

    pub fn record(&self) -> Option<Result<Record, RecordError>> {
        self.record_map()?.record()
    }

    /// What agents have been told.
    pub fn config(&self) -> Option<AgentConfig> {
        let map = self.own(&Kind::ConfigMap.named(names::config_map(&self.name)))?;
        serde_json::from_str(map.entry(CONFIG_KEY)?).ok()
    }

    /// `entry` is a key of the ConfigMap `NAME-drills`.
    pub fn drill(&self, entry: &str) -> Option<Drill> {
        let text = self.own(&naming::drill_log_key(&self.name))?.entry(entry)?;
        serde_json::from_str(text).ok().filter(|drill: &Drill| drill.format <= DRILL_FORMAT)
    }

    /// The restore in place that is under way, once the old instances have no more to do for it.
    pub fn restoring(&self) -> Option<&InPlaceStatus> {
        self.status.restore.as_ref().filter(|restore| !restore.awaits_last_commits())
    }

    /// The restore in place that is to found a new incarnation, and has not been seen to.
    pub fn refounding(&self) -> Option<&InPlaceStatus> {
        self.restoring().filter(|restore| matches!(restore.stage, Stage::Stopping | Stage::Restoring))
    }

    /// Zero for a time that is not known.
    pub fn since(&self, time: Option<&Time>) -> SignedDuration {
        time.map_or(SignedDuration::ZERO, |time| self.now.duration_since(time.0))
    }

    /// The time, unless it has come.
    pub fn ahead(&self, time: Option<&Time>) -> Option<Timestamp> {
        time.map(|time| time.0).filter(|time| self.now < *time)
    }
}

/// The API keeps no fractions, and a status that differs from the stored one would be written at every pass.
pub fn seconds(time: Timestamp) -> Time {
    Time(Timestamp::from_second(time.as_second()).unwrap_or(time))
}
