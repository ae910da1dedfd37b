//! One instance: its objects, what its agent says, and where it stands in the leadership record.

use howdah_contract::report::Problem;
use howdah_crds::names;
use howdah_crds::status::{InstanceStatus, Phase, Role};
use howdah_quorum::Record;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::{ContainerStatus, PersistentVolumeClaim, Pod, PodCondition, PodTemplateSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube_core::ResourceExt;

use super::answer::Answer;
use super::kind::{Key, Kind};
use super::labels::{
    AGENT_PERMIT_LABEL, Labels, REPLACED_ANNOTATION, REPLACED_AT_ANNOTATION, REPLACEMENT_PERMIT_LABEL, REVISION_LABEL,
    container,
};
use super::pvc::Pvc;
use super::snapshot::{Loss, Snapshot};
use super::stored::Stored;

/// Longer than a container takes to stop.
const SWAP_PATIENCE: SignedDuration = SignedDuration::from_mins(2);

pub struct Instance<'a> {
    pub ordinal: usize,
    pub name: String,
    pub set: Option<StatefulSet>,
    pub pvc: Option<PersistentVolumeClaim>,
    pub wal_pvc: Option<PersistentVolumeClaim>,
    pub pod: Option<Pod>,
    pub answer: Option<&'a Answer>,
    pub warning: Option<&'a str>,
    /// The node of its pod or, while that has none, the node where its volume was last used.
    pub last_node: Option<String>,
    /// Since when that node has been not ready, or gone. An instance whose agent answers is not lost.
    pub lost_since: Option<Timestamp>,
    /// That node is cordoned.
    pub is_cordoned: bool,
    /// The pod has a new image, and the kubelet has yet to start a container from it.
    pub is_swapping_container: bool,
    /// A person has asked that it stay stopped, and keep its volume.
    pub is_fenced: bool,
    /// The record has a voter of this name.
    pub is_listed: bool,
    /// The record lists it, and its agent does not say that the volume is another by now.
    pub is_voter: bool,
    /// The record's primary has this name.
    pub is_named_primary: bool,
    /// None until the cluster has data.
    pub role: Option<Role>,
    /// The phase that its agent reports, if that speaks of the record's epoch.
    pub phase_in_epoch: Option<Phase>,
}

impl<'a> Instance<'a> {
    pub fn of(snapshot: &'a Snapshot, ordinal: usize) -> Self {
        Self::under(snapshot, snapshot.record().and_then(Result::ok).as_ref(), ordinal)
    }

    /// `record` is the snapshot's.
    pub(super) fn under(snapshot: &'a Snapshot, record: Option<&Record>, ordinal: usize) -> Self {
        let name = names::instance(&snapshot.name, ordinal);
        let answer = snapshot.answers.get(&name);
        let namesakes =
            || record.iter().flat_map(|record| &record.voter_set.voters).filter(|voter| voter.instance.0 == name);
        let is_voter = namesakes().any(|voter| answer.is_none_or(|answer| answer.member == Some(voter.id)));
        let is_named_primary =
            record.and_then(|record| record.primary.as_ref()).is_some_and(|primary| primary.instance.0 == name);
        let is_founded = record.is_some_and(|record| record.system_id.is_some());
        let mut instance = Self {
            ordinal,
            set: snapshot.own(&Kind::StatefulSet.named(&name)).and_then(Stored::parse),
            pvc: snapshot.own(&Kind::PersistentVolumeClaim.named(&name)).and_then(Stored::parse),
            wal_pvc: snapshot.own(&Kind::PersistentVolumeClaim.named(names::wal_claim(&name))).and_then(Stored::parse),
            pod: snapshot.own(&Kind::Pod.named(names::pod(&name))).and_then(Stored::parse),
            answer,
            warning: snapshot.warnings.get(&name).map(String::as_str),
            last_node: None,
            lost_since: None,
            is_cordoned: false,
            is_swapping_container: false,
            is_fenced: snapshot
                .record_map()
                .is_some_and(|map| map.annotation(&names::fence_annotation(&name)).is_some()),
            is_listed: namesakes().next().is_some(),
            is_voter,
            is_named_primary,
            role: is_founded.then_some(if is_named_primary && is_voter { Role::Primary } else { Role::Standby }),
            phase_in_epoch: answer.zip(record).and_then(|(answer, record)| phase_in_epoch(answer, record)),
            name,
        };
        let before = snapshot.status.instances.iter().find(|before| before.name == instance.name);
        let remembered =
            if instance.is_provisioned() { before.and_then(|before| before.node.as_deref()) } else { None };
        instance.last_node = instance.node().or(remembered).map(str::to_owned);
        instance.lost_since = lost_since(snapshot, &instance, before);
        instance.is_cordoned = instance.last_node.as_ref().is_some_and(|node| snapshot.cordoned_nodes.contains(node));
        instance.is_swapping_container = is_swapping_container(snapshot, &instance).unwrap_or(false);
        instance
    }

    pub fn pvc_key(&self) -> Key {
        Kind::PersistentVolumeClaim.named(&self.name)
    }

    pub fn wal_pvc_key(&self) -> Key {
        Kind::PersistentVolumeClaim.named(names::wal_claim(&self.name))
    }

    pub fn set_key(&self) -> Key {
        Kind::StatefulSet.named(&self.name)
    }

    pub fn pod_key(&self) -> Key {
        Kind::Pod.named(names::pod(&self.name))
    }

    pub fn is_provisioned(&self) -> bool {
        self.pvc.as_ref().is_some_and(Pvc::is_provisioned)
    }

    /// Either one. The data is of no use without its WAL.
    pub fn pvc_is_deleted(&self) -> bool {
        self.pvc.iter().chain(&self.wal_pvc).any(Pvc::is_deleted)
    }

    /// It may clone the primary, to replace another instance.
    pub fn has_permit(&self) -> bool {
        self.set.as_ref().is_some_and(|set| set.labels().contains_key(REPLACEMENT_PERMIT_LABEL))
    }

    pub fn is_updating_agent(&self) -> bool {
        self.pod.as_ref().is_some_and(|pod| pod.labels().contains_key(AGENT_PERMIT_LABEL))
    }

    /// That of its StatefulSet.
    pub fn template(&self) -> Option<&PodTemplateSpec> {
        Some(&self.set.as_ref()?.spec.as_ref()?.template)
    }

    pub fn template_annotations(&self) -> Option<&Labels> {
        self.template()?.metadata.as_ref()?.annotations.as_ref()
    }

    /// Kubernetes' name for that template, once it has seen the last edit.
    pub fn set_revision(&self) -> Option<&str> {
        let set = self.set.as_ref()?;
        let status = set.status.as_ref().filter(|status| status.observed_generation == set.metadata.generation)?;
        status.update_revision.as_deref()
    }

    pub fn pod_revision(&self) -> Option<&str> {
        self.pod.as_ref()?.labels().get(REVISION_LABEL).map(String::as_str)
    }

    pub fn pod_annotation(&self, name: &str) -> Option<&str> {
        self.pod.as_ref()?.annotations().get(name).map(String::as_str)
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

    /// The scheduler's refusal.
    pub fn unscheduled(&self) -> Option<&PodCondition> {
        self.pod_condition("PodScheduled").filter(|condition| condition.status == "False")
    }

    pub fn containers(&self) -> impl Iterator<Item = &ContainerStatus> {
        self.pod.iter().flat_map(container_statuses)
    }

    pub fn runs(&self, container: &str) -> bool {
        self.containers().any(|status| {
            status.name == container && status.state.as_ref().is_some_and(|state| state.running.is_some())
        })
    }

    pub fn agent_started_at(&self) -> Option<&Time> {
        let agent = self.containers().find(|status| status.name == container::AGENT)?;
        agent.state.as_ref()?.running.as_ref()?.started_at.as_ref()
    }

    pub fn is_full(&self) -> bool {
        self.answer.is_some_and(|answer| answer.volumes.iter().any(|volume| volume.full))
    }

    pub fn phase(&self) -> Phase {
        match self.answer {
            Some(answer) => answer.phase,
            None if self.runs(container::AGENT) => Phase::Silent,
            None => Phase::Pending,
        }
    }

    pub fn has_data(&self) -> bool {
        self.answer.is_some_and(|answer| answer.has_data)
    }

    /// Its agent says that it has no data. One that is silent may have.
    pub fn is_known_empty(&self) -> bool {
        self.answer.is_some_and(|answer| !answer.has_data)
    }

    pub fn problem(&self) -> Option<&'a Problem> {
        self.answer?.problem.as_ref()
    }

    pub fn pending_restart(&self) -> &[String] {
        self.answer.and_then(|answer| answer.loaded.as_ref()).map_or(&[], |loaded| &loaded.pending)
    }

    pub fn leads(&self) -> bool {
        self.role == Some(Role::Primary)
    }

    pub fn serves(&self) -> bool {
        self.leads() && self.phase_in_epoch == Some(Phase::Serving)
    }

    pub fn streams(&self) -> bool {
        self.role == Some(Role::Standby) && self.phase_in_epoch == Some(Phase::Streaming)
    }

    /// It serves or streams as a voter, and nothing is about to stop it.
    pub fn works(&self) -> bool {
        self.postgres_works() && self.pod_is_ready()
    }

    /// The same, whatever the pod's other containers do.
    pub fn postgres_works(&self) -> bool {
        let is_stopping = self.pod_is_deleted() || self.pvc_is_deleted() || self.is_swapping_container;
        let is_ready = self.answer.is_some_and(|answer| answer.ready);
        (self.serves() || self.streams()) && self.is_voter && is_ready && !is_stopping
    }
}

pub fn container_statuses(pod: &Pod) -> impl Iterator<Item = &ContainerStatus> {
    pod.status
        .iter()
        .flat_map(|status| status.init_container_statuses.iter().chain(&status.container_statuses).flatten())
}

fn phase_in_epoch(answer: &Answer, record: &Record) -> Option<Phase> {
    let seen = answer.record.as_ref()?;
    (seen.epoch == record.epoch && seen.incarnation == record.incarnation).then_some(answer.phase)
}

/// The kubelet leaves the container running if a webhook has made the two images one.
fn is_swapping_container(snapshot: &Snapshot, instance: &Instance) -> Option<bool> {
    let id = instance.pod_annotation(REPLACED_ANNOTATION)?;
    let at = instance.pod_annotation(REPLACED_AT_ANNOTATION)?.parse().ok()?;
    let old = instance.containers().find(|status| status.container_id.as_deref() == Some(id))?;
    Some(snapshot.now.duration_since(at) < SWAP_PATIENCE || !instance.runs(&old.name))
}

/// A Node that was deleted tells no time, so the status keeps one.
fn lost_since(snapshot: &Snapshot, instance: &Instance, before: Option<&InstanceStatus>) -> Option<Timestamp> {
    if instance.answer.is_some() {
        return None;
    }
    Some(match snapshot.lost_nodes.get(instance.last_node.as_ref()?)? {
        Loss::NotReadySince(time) => *time,
        Loss::Deleted => {
            let before = before.filter(|before| before.node == instance.last_node);
            before.and_then(|before| before.lost_since.as_ref()).map_or(snapshot.now, |time| time.0)
        }
    })
}
