//! A cluster and its objects at one moment.
//!
//! Who leads and who works is read from the record and the pods, which stay true while the operator is not running.

use anyhow::{Context, Result, anyhow};
use howdah_contract::pod;
use howdah_crds::network_spec::Route;
use howdah_crds::status::{ConditionType, InstanceStatus, PostgresClusterStatus};
use howdah_crds::{PostgresCluster, PostgresClusterSpec, names};
use howdah_quorum::{Member, Record};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::kubectl::{CLUSTERS, Kubectl, Object};

const KINDS: &str = "configmaps,persistentvolumeclaims,pods,services";

#[derive(Clone)]
pub struct Snapshot {
    pub name: String,
    pub namespace: String,
    pub resource: PostgresCluster,
    /// The spec in force.
    pub spec: PostgresClusterSpec,
    pub status: PostgresClusterStatus,
    /// None if it is missing or cannot be read.
    pub record: Option<Record>,
    pub objects: Vec<Value>,
}

impl Snapshot {
    pub fn new(resource: PostgresCluster, objects: Vec<Value>) -> Self {
        let status = resource.status.clone().unwrap_or_default();
        let mut snapshot = Self {
            name: resource.metadata.name.clone().unwrap_or_default(),
            namespace: resource.metadata.namespace.clone().unwrap_or_default(),
            spec: PostgresClusterSpec::deserialize(&status.accepted_spec).unwrap_or_else(|_| resource.spec.clone()),
            status,
            resource,
            record: None,
            objects,
        };
        let stored = snapshot.leadership().and_then(|map| map["data"][pod::RECORD_KEY].as_str());
        snapshot.record = stored.and_then(|text| Record::from_json(text).ok());
        snapshot
    }

    pub async fn of(kubectl: &Kubectl, resource: PostgresCluster) -> Result<Self> {
        let objects = kubectl.labelled(KINDS, resource.metadata.name.as_deref().unwrap_or_default()).await?;
        Ok(Self::new(resource, objects))
    }

    pub async fn read(kubectl: &Kubectl, name: &str) -> Result<Self> {
        let (resource, objects) = tokio::try_join!(kubectl.find(CLUSTERS, name), kubectl.labelled(KINDS, name))?;
        Ok(Self::new(resource.with_context(|| format!("the cluster {name} has been deleted"))?, objects))
    }

    pub async fn again(&self, kubectl: &Kubectl) -> Result<Self> {
        Self::read(kubectl, &self.name).await
    }

    /// Sets or removes a request on the record's ConfigMap.
    pub async fn annotate(&self, kubectl: &Kubectl, name: &str, value: Option<String>) -> Result<()> {
        kubectl
            .patch("configmap", &names::leadership(&self.name), json!({"metadata": {"annotations": {name: value}}}))
            .await
    }

    pub fn all<'a>(&'a self, kind: &'a str) -> impl Iterator<Item = &'a Value> {
        self.objects.iter().filter(move |object| object["kind"] == kind)
    }

    fn object(&self, kind: &'static str, name: &str) -> Option<&Value> {
        self.all(kind).find(|object| object.name() == name)
    }

    fn leadership(&self) -> Option<&Value> {
        self.object("ConfigMap", &names::leadership(&self.name))
    }

    pub fn annotation(&self, name: &str) -> Option<&str> {
        self.leadership()?["metadata"]["annotations"][name].as_str()
    }

    pub fn pod(&self, instance: &str) -> Option<&Value> {
        self.object("Pod", &names::pod(instance))
    }

    pub fn node(&self, instance: &str) -> Option<&str> {
        self.pod(instance)?["spec"]["nodeName"].as_str().or_else(|| self.reported(instance)?.node.as_deref())
    }

    /// The data's, and then the WAL's.
    pub fn claims(&self, instance: &str) -> Vec<&Value> {
        let names = [instance.to_owned(), names::wal_claim(instance)];
        names.iter().filter_map(|name| self.object("PersistentVolumeClaim", name)).collect()
    }

    pub fn instances(&self) -> Vec<&str> {
        self.status.instances.iter().map(|instance| instance.name.as_str()).collect()
    }

    pub fn reported(&self, instance: &str) -> Option<&InstanceStatus> {
        self.status.instances.iter().find(|reported| reported.name == instance)
    }

    pub fn primary(&self) -> Option<&str> {
        Some(&self.record.as_ref()?.primary.as_ref()?.instance.0)
    }

    pub fn leads(&self, instance: &str) -> bool {
        self.primary() == Some(instance)
    }

    pub fn voter(&self, instance: &str) -> Option<&Member> {
        self.record.as_ref()?.voter_set.voters.iter().find(|voter| voter.instance.0 == instance)
    }

    pub fn is_fenced(&self, instance: &str) -> bool {
        self.annotation(&names::fence_annotation(instance)).is_some()
    }

    /// It votes, and serves or streams.
    pub fn works(&self, instance: &str) -> bool {
        let is_ready = |pod: &Value| {
            let says_so = |condition: &Value| condition["type"] == "Ready" && condition["status"] == "True";
            !pod.is_deleted() && pod.items("/status/conditions").iter().any(says_so)
        };
        self.voter(instance).is_some() && self.pod(instance).is_some_and(is_ready)
    }

    pub fn runs(&self, instance: &str) -> bool {
        self.pod(instance).is_some_and(|pod| pod.text("/status/phase") == "Running")
    }

    pub fn working_standbys(&self) -> Vec<&str> {
        self.instances().into_iter().filter(|instance| self.works(instance) && !self.leads(instance)).collect()
    }

    pub fn write_service(&self) -> String {
        self.spec.services.name(&self.name, Route::ReadWrite)
    }

    /// The Service for writers leads to the primary.
    pub fn is_routed(&self) -> bool {
        let service = self.object("Service", &self.write_service());
        service
            .and_then(|service| service["spec"]["selector"][names::INSTANCE_LABEL].as_str())
            .is_some_and(|instance| self.leads(instance))
    }

    /// The status answers the latest edit of the spec.
    pub fn is_current(&self) -> bool {
        self.status.observed_generation.is_some()
            && self.status.observed_generation == self.resource.metadata.generation
    }

    pub fn reason(&self, kind: ConditionType) -> &str {
        self.status.condition(kind).map_or("", |condition| &condition.reason)
    }

    pub fn message(&self, kind: ConditionType) -> &str {
        self.status.condition(kind).map_or("", |condition| &condition.message)
    }

    /// How to end the pause, while there is one.
    pub fn how_to_resume(&self) -> Option<String> {
        let is_paused = self.resource.metadata.annotations.as_ref().is_some_and(names::is_paused);
        is_paused.then(|| format!("To resume: kubectl annotate pgc {} {}-", self.name, names::PAUSED_ANNOTATION))
    }

    fn pause(&self) -> Option<String> {
        self.how_to_resume().map(|advice| format!("{} is paused. {advice}", self.name))
    }

    /// For a request that only the operator can carry out.
    pub fn ensure_not_paused(&self) -> Result<()> {
        self.pause().map_or(Ok(()), |pause| Err(anyhow!(pause)))
    }

    /// What the operator says that it is waiting for.
    pub fn news(&self) -> String {
        let kind = [ConditionType::Stalled, ConditionType::Reconciling].into_iter().find(|kind| self.status.is(*kind));
        let said = kind.filter(|_| self.is_current()).map(|kind| self.message(kind).to_owned());
        self.pause().or(said).unwrap_or_else(|| "The operator has yet to report.".to_owned())
    }
}

#[cfg(test)]
pub mod sample {
    use super::*;

    /// Three instances that work, led by shop-1 in epoch 4.
    pub fn healthy() -> Snapshot {
        let all = ["shop-1", "shop-2", "shop-3"];
        let member = |number: usize| json!({"instance": all[number], "id": format!("{number:016x}")});
        let record = json!({
            "format": 1, "serial": 9, "incarnation": "first", "systemId": "7001", "epoch": 4, "timeline": 4,
            "primary": member(0), "voters": [member(0), member(1), member(2)], "copies": 2,
        });
        let mut objects = vec![
            json!({"kind": "ConfigMap", "metadata": {"name": "shop-leadership"}, "data": {"record": record.to_string()}}),
            json!({"kind": "Service", "metadata": {"name": "shop-rw"}, "spec": {"selector": {names::INSTANCE_LABEL: all[0]}}}),
        ];
        for name in all {
            let status = json!({"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]});
            let (pod, spec) =
                (json!({"name": names::pod(name), "uid": "old"}), json!({"nodeName": name.replace("shop", "node")}));
            objects.push(json!({"kind": "Pod", "metadata": pod, "spec": spec, "status": status}));
            objects.push(json!({"kind": "PersistentVolumeClaim", "metadata": {"name": name, "uid": "old"}}));
        }
        let phase = |name| if name == all[0] { "Serving" } else { "Streaming" };
        let instances =
            all.map(|name| json!({"name": name, "phase": phase(name), "voter": true, "postgresVersion": "18.6"}));
        let resource = json!({
            "apiVersion": "howdah.dev/v1", "kind": "PostgresCluster",
            "metadata": {"name": "shop", "namespace": "sales", "generation": 1},
            "spec": {"storage": {"size": "10Gi"}},
            "status": {"observedGeneration": 1, "instances": instances, "durability": "Strict", "incarnation": "first"},
        });
        let snapshot = Snapshot::new(serde_json::from_value(resource).unwrap(), objects);
        snapshot.saying("Ready", true, "Serving", "").saying("Healthy", true, "AllInstancesReady", "")
    }

    impl Snapshot {
        pub fn saying(mut self, kind: &str, holds: bool, reason: &str, message: &str) -> Self {
            let condition = json!({
                "type": kind, "status": if holds { "True" } else { "False" }, "reason": reason, "message": message,
                "lastTransitionTime": "2030-01-01T00:00:00Z",
            });
            self.status.conditions.retain(|condition| condition.type_ != kind);
            self.status.conditions.push(serde_json::from_value(condition).unwrap());
            self
        }

        pub fn paused(mut self) -> Self {
            self.resource.metadata.annotations = Some([(names::PAUSED_ANNOTATION.into(), "true".into())].into());
            self
        }

        pub fn editing(mut self, name: &str, edit: impl FnOnce(&mut Value)) -> Self {
            edit(self.objects.iter_mut().find(|object| object.name() == name).unwrap());
            self
        }

        pub fn unready(self, instance: &str) -> Self {
            self.editing(&names::pod(instance), |pod| pod["status"]["conditions"] = json!([]))
        }

        pub fn annotated(self, name: &str, value: &str) -> Self {
            self.editing("shop-leadership", |map| map["metadata"]["annotations"][name] = value.into())
        }

        pub fn recording(self, edit: impl FnOnce(&Record) -> Record) -> Self {
            Self { record: self.record.as_ref().map(edit), ..self }
        }
    }
}
