//! An object as Howdah wants it, with only the fields that Howdah cares about.
//!
//! It is held in the form of a merge patch, since Kubernetes' types cannot say that a field must be absent.

use howdah_crds::names::CLUSTER_LABEL;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use serde::Serialize;
use serde_json::{Value, json};

use crate::model::kind::{Key, Kind};
use crate::model::labels::{self, GIVEN_ANNOTATION, Labels, component};
use crate::model::snapshot::Snapshot;

#[derive(Clone)]
pub struct Object {
    pub key: Key,
    pub(super) json: Value,
}

impl Object {
    /// No demand but those that are added to it.
    pub fn edit(key: Key) -> Self {
        Self { key, json: json!({}) }
    }

    /// A new object that has none of the cluster's marks. The metadata of `body` is ignored.
    pub fn plain(key: Key, body: impl Serialize) -> Self {
        let (mut json, resource) = (json!(body), key.kind.resource());
        (json["apiVersion"], json["kind"]) = (resource.api_version.into(), resource.kind.into());
        json["metadata"] = json!({"name": key.name});
        Self { key, json }
    }

    fn marked(cluster: &Snapshot, key: Key, body: impl Serialize) -> Self {
        let labels = labels::of_component(&cluster.name, component::DATABASE);
        Self::plain(key, body).with_labels(labels).annotated(CLUSTER_LABEL, &*cluster.name)
    }

    /// An object that outlives the cluster.
    ///
    /// Argo CD can take an object with no owner for part of the Application that its label `app.kubernetes.io/instance`
    /// names, and would prune it.
    pub fn kept(cluster: &Snapshot, key: Key, body: impl Serialize) -> Self {
        Self::marked(cluster, key, body)
            .annotated("argocd.argoproj.io/sync-options", "Prune=false,Delete=false")
            .annotated("argocd.argoproj.io/compare-options", "IgnoreExtraneous")
    }

    /// An object that is deleted with the cluster.
    pub fn owned(cluster: &Snapshot, key: Key, body: impl Serialize) -> Self {
        Self::marked(cluster, key, body).owned_by_cluster(cluster)
    }

    pub fn owned_by_cluster(self, cluster: &Snapshot) -> Self {
        let owner = owner(Kind::PostgresCluster, &cluster.name, &cluster.uid);
        self.owned_by(Some(OwnerReference { block_owner_deletion: Some(true), ..owner }))
    }

    pub fn owned_by(self, owner: Option<OwnerReference>) -> Self {
        self.with(&["metadata", "ownerReferences"], owner.map(|owner| [owner]))
    }

    /// Sets the field at this path. With None, it must be absent.
    pub fn with(mut self, path: &[&str], value: impl Serialize) -> Self {
        *path.iter().fold(&mut self.json, |parent, field| &mut parent[field]) = json!(value);
        self
    }

    pub fn without(self, path: &[&str]) -> Self {
        self.with(path, ())
    }

    /// In place of all that it had.
    pub fn with_labels(self, labels: Labels) -> Self {
        self.with(&["metadata", "labels"], labels)
    }

    pub fn labelled(self, name: &str, value: impl Serialize) -> Self {
        self.with(&["metadata", "labels", name], value)
    }

    pub fn annotated(self, name: &str, value: impl Serialize) -> Self {
        self.with(&["metadata", "annotations", name], value)
    }

    /// Of a ConfigMap or a Secret.
    pub fn with_entry(self, key: &str, value: impl Serialize) -> Self {
        self.with(&["data", key], value)
    }

    /// Adds annotations from the spec, and removes those that have left it.
    pub fn with_given<'a>(
        mut self,
        cluster: &Snapshot,
        given: impl IntoIterator<Item = (&'a String, &'a String)>,
    ) -> Self {
        let before = cluster.get(&self.key).and_then(|live| live.annotation(GIVEN_ANNOTATION));
        for annotation in before.into_iter().flat_map(str::split_whitespace) {
            self = self.annotated(annotation, ());
        }
        let mut list = Vec::new();
        for (annotation, value) in given {
            self = self.annotated(annotation, value);
            list.push(annotation.as_str());
        }
        self.annotated(GIVEN_ANNOTATION, (!list.is_empty()).then(|| list.join(" ")))
    }

    pub fn metadata_only(&self) -> Self {
        Self::edit(self.key.clone()).with(&["metadata"], &self.json["metadata"])
    }
}

/// Of one of Howdah's kinds.
pub fn owner(kind: Kind, name: &str, uid: &str) -> OwnerReference {
    let resource = kind.resource();
    OwnerReference {
        api_version: resource.api_version,
        kind: resource.kind,
        name: name.to_owned(),
        uid: uid.to_owned(),
        controller: Some(true),
        block_owner_deletion: None,
    }
}
