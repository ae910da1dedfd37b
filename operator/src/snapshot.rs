//! Everything that one pass knows about a cluster.

use std::collections::{BTreeMap, BTreeSet};

use howdah_contract::config::AgentConfig;
use howdah_contract::pod;
use howdah_contract::report::{
    Archive, FinalFlush, Loaded, LogicalSlot, Problem, Provisioned, UpgradeChore, VolumeUse,
};
use howdah_crds::status::{InstanceStatus, Phase, PostgresClusterStatus};
use howdah_crds::{PostgresClusterSpec, names};
use howdah_quorum::{MemberId, Record, RecordError, Returned};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::ByteString;
use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::{ContainerStatus, Node, PersistentVolumeClaim, Pod, PodCondition};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::claim::Claim;
use crate::kind::{Key, Kind};
use crate::objects::pod::{AGENT_TURN_LABEL, REPLACED_ANNOTATION, REPLACED_AT_ANNOTATION};
use crate::objects::workload::TURN_LABEL;
use crate::platform::Platform;

pub type SecretData = BTreeMap<String, String>;

/// On a cluster: the UID of the PostgresRestore that made it.
pub const RESTORE_ANNOTATION: &str = "howdah.dev/restore";

/// Longer than a container takes to stop.
const SWAP_PATIENCE: SignedDuration = SignedDuration::from_mins(2);

/// It holds Secrets, and so is not `Debug`.
#[derive(Clone)]
pub struct Snapshot {
    pub now: Timestamp,
    pub name: String,
    pub namespace: String,
    pub uid: String,
    pub generation: Option<i64>,
    pub spec: PostgresClusterSpec,
    /// As an earlier pass wrote it.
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
    /// The same for `NAME-pods`, by which agents first find each other.
    pub named_addresses: Option<BTreeSet<String>>,
    /// The zone of each node that has one.
    pub zones: BTreeMap<String, String>,
    /// What is wrong with the nodes of the instances that do not answer.
    pub lost_nodes: BTreeMap<String, Loss>,
    /// How many replacements, in all clusters, hold a turn.
    pub turns_taken: usize,
    /// How many agents, in all clusters, are being updated.
    pub agent_turns_taken: usize,
    pub cordoned_nodes: BTreeSet<String>,
    pub platform: Platform,
    /// The StorageClasses whose volumes can grow.
    pub expandable_classes: BTreeSet<String>,
    /// Unless this holds, `objects` may lack what backups and restores need, and nothing is decided about them.
    pub sees_backups: bool,
    /// Among the names that restores are to give new clusters, those that have claims.
    pub names_with_volumes: BTreeSet<String>,
    /// The value of [`RESTORE_ANNOTATION`].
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

/// What an agent says of itself.
#[derive(Clone, Debug, PartialEq)]
pub struct Answer {
    pub member: Option<MemberId>,
    pub has_data: bool,
    pub returned: Option<Returned>,
    pub final_flush: Option<FinalFlush>,
    pub record: Option<Record>,
    /// Its record is in a format that this release cannot read.
    pub record_is_newer: bool,
    pub phase: Phase,
    pub ready: bool,
    /// How many connections clients may have, while they have them all.
    pub exhausted_connections: Option<u32>,
    pub problem: Option<Problem>,
    pub postgres_version: Option<String>,
    pub logical_slots: Vec<LogicalSlot>,
    pub archive: Option<Archive>,
    pub detached: Option<Vec<String>>,
    /// Of the founder's restore or clone.
    pub progress: Option<String>,
    pub loaded: Option<Loaded>,
    pub data_version: Option<u32>,
    pub upgrade_chore: Option<UpgradeChore>,
    pub provisioned: Option<Provisioned>,
    pub volumes: Vec<VolumeUse>,
    pub source_trouble: Option<String>,
}

impl Answer {
    /// That of its image.
    pub fn major_version(&self) -> Option<u32> {
        self.postgres_version.as_ref()?.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
    }
}

pub fn record_in(map: &Value) -> Option<Result<Record, RecordError>> {
    map["data"][pod::RECORD_KEY].as_str().map(Record::from_json)
}

pub fn secret_data(secret: Option<&Value>) -> SecretData {
    let text = |encoded| String::from_utf8(<ByteString as serde::Deserialize>::deserialize(encoded).ok()?.0).ok();
    let data = secret.and_then(|secret| secret["data"].as_object());
    data.into_iter().flatten().filter_map(|(key, encoded)| Some((key.clone(), text(encoded)?))).collect()
}

impl Snapshot {
    /// Any one mark is enough, so that an edit of the others can be repaired.
    pub fn owns(&self, object: &Value) -> bool {
        let metadata = &object["metadata"];
        ["labels", "annotations"].iter().any(|marks| metadata[marks][names::CLUSTER_LABEL] == *self.name)
            || self.is_controller_of(object)
    }

    pub fn is_controller_of(&self, object: &Value) -> bool {
        object["metadata"]["ownerReferences"].as_array().into_iter().flatten().any(|owner| owner["uid"] == *self.uid)
    }

    /// Something of that name exists, and Howdah did not make it for this cluster.
    pub fn is_foreign(&self, key: &Key) -> bool {
        self.objects.get(key).is_some_and(|object| !self.owns(object))
    }

    pub fn all_own(&self, kind: Kind) -> impl Iterator<Item = (&Key, &Value)> {
        self.objects.iter().filter(move |(key, object)| key.kind == kind && self.owns(object))
    }

    pub fn own(&self, key: &Key) -> Option<&Value> {
        self.objects.get(key).filter(|object| self.owns(object))
    }

    fn typed<K: DeserializeOwned>(&self, key: &Key) -> Option<K> {
        K::deserialize(self.own(key)?).ok()
    }

    /// The entries of a Secret that are text.
    pub fn secret(&self, name: String) -> SecretData {
        if self.is_foreign(&Kind::Secret.named(&name)) { SecretData::new() } else { self.anyones_secret(&name) }
    }

    pub fn anyones_secret(&self, name: &str) -> SecretData {
        secret_data(self.objects.get(&Kind::Secret.named(name)))
    }

    pub fn record_key(&self) -> Key {
        Kind::ConfigMap.named(names::leadership(&self.name))
    }

    pub fn record(&self) -> Option<Result<Record, RecordError>> {
        record_in(self.own(&self.record_key())?)
    }

    /// What agents have been told.
    pub fn config(&self) -> Option<AgentConfig> {
        let map = self.own(&Kind::ConfigMap.named(names::config_map(&self.name)))?;
        serde_json::from_str(map["data"][pod::CONFIG_KEY].as_str()?).ok()
    }

    pub fn instance(&self, ordinal: usize) -> Instance<'_> {
        let name = names::instance(&self.name, ordinal);
        let requests = self.own(&self.record_key()).map(|map| &map["metadata"]["annotations"]);
        let mut instance = Instance {
            ordinal,
            is_fenced: requests.is_some_and(|all| !all[names::fence_annotation(&name)].is_null()),
            last_node: None,
            lost_since: None,
            is_swapping_container: false,
            set: self.typed(&Kind::StatefulSet.named(&name)),
            claim: self.typed(&Kind::PersistentVolumeClaim.named(&name)),
            wal_claim: self.typed(&Kind::PersistentVolumeClaim.named(names::wal_claim(&name))),
            pod: self.typed(&Kind::Pod.named(names::pod(&name))),
            answer: self.answers.get(&name),
            warning: self.warnings.get(&name).map(String::as_str),
            name,
        };
        let before = self.status.instances.iter().find(|before| before.name == instance.name);
        let remembered = before.and_then(|before| before.node.as_deref()).filter(|_| instance.is_provisioned());
        instance.last_node = instance.node().or(remembered).map(str::to_owned);
        instance.lost_since = self.lost_since(&instance, before);
        instance.is_swapping_container = self.is_swapping_container(&instance).unwrap_or(false);
        instance
    }

    /// The kubelet leaves the container running if a webhook has made the two images one.
    fn is_swapping_container(&self, instance: &Instance) -> Option<bool> {
        let notes = instance.pod.as_ref()?.annotations();
        let (id, at) = (notes.get(REPLACED_ANNOTATION)?, notes.get(REPLACED_AT_ANNOTATION)?.parse().ok()?);
        let old = instance.containers().find(|status| status.container_id.as_ref() == Some(id))?;
        Some(self.now.duration_since(at) < SWAP_PATIENCE || !instance.runs(&old.name))
    }

    /// A Node that was deleted tells no time, so the status keeps one.
    fn lost_since(&self, instance: &Instance, before: Option<&InstanceStatus>) -> Option<Timestamp> {
        let node = instance.last_node.as_ref().filter(|_| instance.answer.is_none())?;
        Some(match self.lost_nodes.get(node)? {
            Loss::NotReadySince(time) => *time,
            Loss::Deleted => {
                let noted = before.filter(|it| it.node == instance.last_node).and_then(|it| it.lost_since.as_ref());
                noted.map_or(self.now, |time| time.0)
            }
        })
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

/// The cluster's own objects for one instance.
pub struct Instance<'a> {
    pub ordinal: usize,
    pub name: String,
    pub set: Option<StatefulSet>,
    pub claim: Option<PersistentVolumeClaim>,
    pub wal_claim: Option<PersistentVolumeClaim>,
    pub pod: Option<Pod>,
    pub answer: Option<&'a Answer>,
    pub warning: Option<&'a str>,
    /// The node of its pod or, while that has none, the node where its volume was last used.
    pub last_node: Option<String>,
    /// Since when that node has been not ready, or gone. An instance whose agent answers is not lost.
    pub lost_since: Option<Timestamp>,
    /// The pod has a new image, and the kubelet has yet to start a container from it.
    pub is_swapping_container: bool,
    /// A person has asked that it stay stopped, and keep its volume.
    pub is_fenced: bool,
}

impl Instance<'_> {
    pub fn claim_key(&self) -> Key {
        Kind::PersistentVolumeClaim.named(&self.name)
    }

    pub fn set_key(&self) -> Key {
        Kind::StatefulSet.named(&self.name)
    }

    pub fn pod_key(&self) -> Key {
        Kind::Pod.named(names::pod(&self.name))
    }

    pub fn wal_claim_key(&self) -> Key {
        Kind::PersistentVolumeClaim.named(names::wal_claim(&self.name))
    }

    /// That of the data comes last, since it is what shows that there is an instance.
    pub fn claim_keys(&self) -> [Key; 2] {
        [self.wal_claim_key(), self.claim_key()]
    }

    pub fn is_provisioned(&self) -> bool {
        self.claim.as_ref().is_some_and(Claim::is_provisioned)
    }

    /// Either one. The data is of no use without its WAL.
    pub fn claim_is_deleted(&self) -> bool {
        self.claim.iter().chain(&self.wal_claim).any(Claim::is_deleted)
    }

    /// It may clone the primary, to replace a lost instance.
    pub fn has_turn(&self) -> bool {
        self.set.as_ref().and_then(|set| set.metadata.labels.as_ref()).is_some_and(|it| it.contains_key(TURN_LABEL))
    }

    pub fn is_updating_agent(&self) -> bool {
        self.pod.as_ref().is_some_and(|pod| pod.labels().contains_key(AGENT_TURN_LABEL))
    }

    pub fn pending_restart(&self) -> &[String] {
        self.answer.and_then(|answer| answer.loaded.as_ref()).map_or(&[], |loaded| &loaded.pending)
    }

    pub fn pod_is_deleted(&self) -> bool {
        self.pod.as_ref().is_some_and(|pod| pod.metadata.deletion_timestamp.is_some())
    }

    pub fn node(&self) -> Option<&str> {
        self.pod.as_ref()?.spec.as_ref()?.node_name.as_deref()
    }

    pub fn address(&self) -> Option<&str> {
        self.pod.as_ref()?.status.as_ref()?.pod_ip.as_deref()
    }

    pub fn pod_condition(&self, kind: &str) -> Option<&PodCondition> {
        self.pod.as_ref()?.status.as_ref()?.conditions.as_ref()?.iter().find(|condition| condition.type_ == kind)
    }

    pub fn pod_is_ready(&self) -> bool {
        self.pod_condition("Ready").is_some_and(|condition| condition.status == "True")
    }

    pub fn containers(&self) -> impl Iterator<Item = &ContainerStatus> {
        let status = self.pod.iter().filter_map(|pod| pod.status.as_ref());
        status.flat_map(|status| status.init_container_statuses.iter().chain(&status.container_statuses).flatten())
    }

    pub fn runs(&self, container: &str) -> bool {
        self.containers().any(|status| {
            status.name == container && status.state.as_ref().is_some_and(|state| state.running.is_some())
        })
    }

    pub fn phase(&self) -> Phase {
        match self.answer {
            Some(answer) => answer.phase,
            None if self.runs(crate::objects::pod::AGENT) => Phase::Silent,
            None => Phase::Pending,
        }
    }

    pub fn has_data(&self) -> bool {
        self.answer.is_some_and(|answer| answer.has_data)
    }
}
