//! The labels, annotations and container names that the operator writes and reads back. Those that agents or the
//! plugin know too are in [`howdah_crds::names`] and [`howdah_contract::pod`].

use std::collections::BTreeMap;

use howdah_crds::names::{CLUSTER_LABEL, INSTANCE_LABEL};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

use super::kind::Kind;

pub type Labels = BTreeMap<String, String>;

/// The containers of an instance's pod.
pub mod container {
    pub const INSTALL: &str = "install";
    pub const AGENT: &str = "agent";
    pub const POSTGRES: &str = "postgres";
    /// Serves from the earlier image, from before a major upgrade until it is done.
    pub const OLD_POSTGRES: &str = "old-postgres";
    /// The main container of a Job's pod.
    pub const JOB: &str = "job";
}

/// The values of [`COMPONENT_LABEL`].
pub mod component {
    pub const DATABASE: &str = "database";
    pub const BACKUP: &str = "backup";
    pub const PULL: &str = "pull";
    /// A pod that the pooler's Service leads to.
    pub const POOLER: &str = "pooler";
    /// One that it no longer does.
    pub const RETIRED_POOLER: &str = "retired-pooler";
}

/// The values of [`TASK_LABEL`].
pub mod task {
    pub const BACKUP: &str = "backup";
    pub const VERIFY: &str = "verify";
    pub const CHECK: &str = "check";
    pub const PURGE: &str = "purge";
    pub const PULL: &str = "pull";
}

// Kubernetes' own.
pub const MANAGER_LABEL: &str = "app.kubernetes.io/managed-by";
pub const COMPONENT_LABEL: &str = "app.kubernetes.io/component";
/// Howdah selects nothing by these, so a pod template may give them other values.
pub const DESCRIPTIVE_LABELS: [&str; 2] = ["app.kubernetes.io/name", "app.kubernetes.io/instance"];
pub const NODE_LABEL: &str = "kubernetes.io/hostname";
pub const ZONE_LABEL: &str = "topology.kubernetes.io/zone";
/// Kubernetes' name for the template that a pod was made from.
pub const REVISION_LABEL: &str = "controller-revision-hash";
/// Kubernetes gives it to a Job's pods.
pub const JOB_NAME_LABEL: &str = "batch.kubernetes.io/job-name";
/// Kubernetes' label by which a ReplicaSet knows its pods.
pub const REPLICA_SET_LABEL: &str = "pod-template-hash";

/// On a cluster: the UID of the PostgresRestore that made it.
pub const RESTORE_ANNOTATION: &str = "howdah.dev/restore";
/// On a cluster whose `spec.onDelete` asks for a Delete.
pub const FINALIZER: &str = "howdah.dev/on-delete";
/// The annotations that came from the spec, so that one taken out of it can be removed.
pub const GIVEN_ANNOTATION: &str = "howdah.dev/annotations";
/// On a StatefulSet or CronJob: the digest of the spec that Howdah wrote, and the generation that resulted. Any edit
/// raises the generation, so this finds additions too, which a comparison could not tell from the API server's defaults.
pub const STAMP_ANNOTATION: &str = "howdah.dev/written";

/// On a pod: a digest of the parts of the spec that only a new pod can follow.
pub const SPEC_ANNOTATION: &str = "howdah.dev/pod-spec";
/// On a pod: the images that it was given, before any webhook rewrote them.
pub const IMAGE_ANNOTATION: &str = "howdah.dev/image";
pub const AGENT_IMAGE_ANNOTATION: &str = "howdah.dev/agent-image";
/// On a pod: the id of the container whose image was last changed in place, and when.
pub const REPLACED_ANNOTATION: &str = "howdah.dev/replaced-container";
pub const REPLACED_AT_ANNOTATION: &str = "howdah.dev/replaced-at";
/// On a pod: a digest of the cloud identity that its ServiceAccount had.
pub const CLOUD_ANNOTATION: &str = "howdah.dev/cloud-identity";
/// On a pod: the preferences of `spec.placement` that were demands for it.
pub const STRICT_ANNOTATION: &str = "howdah.dev/strict-placement";
/// On the primary's pod: since when autoscalers have been asked to spare it.
pub const PRIMARY_SINCE_ANNOTATION: &str = "howdah.dev/primary-since";
/// On a pod: it holds one of the fleet's few permits, until its new agent answers.
pub const AGENT_PERMIT_LABEL: &str = "howdah.dev/updating-agent";
/// On a StatefulSet: its instance holds one of the fleet's few permits to replace another. On the PVC, which outlives
/// its cluster, a permit might never be given back.
pub const REPLACEMENT_PERMIT_LABEL: &str = "howdah.dev/replacing";
/// On a StatefulSet: the revision that its pod had when Howdah itself changed the template. Most such changes call for
/// no new pod, so that one is given the new revision.
pub const FORMER_REVISION_ANNOTATION: &str = "howdah.dev/former-revision";

/// On a PVC: the size and class that the spec asked for, before Kubernetes filled in a default class.
pub const STORAGE_ANNOTATION: &str = "howdah.dev/storage";
/// On the PVC of an instance's data: it has a second for its WAL.
pub const WAL_ANNOTATION: &str = "howdah.dev/wal-volume";
/// On a PVC: the incarnation that it holds, of which the cluster no longer has these commits. No cluster adopts it.
pub const SET_ASIDE_LABEL: &str = "howdah.dev/set-aside";
/// On a PVC that is set aside: when it expires.
pub const DELETE_AT_ANNOTATION: &str = "howdah.dev/delete-at";
/// On a PVC that is set aside: a forced election did without it.
pub const PASSED_OVER_ANNOTATION: &str = "howdah.dev/passed-over";
/// On the PVCs: `status.failedRestores`.
pub const FAILED_RESTORES_ANNOTATION: &str = "howdah.dev/failed-restores";

/// On a Job and its pods: one of [`task`].
pub const TASK_LABEL: &str = "howdah.dev/task";
/// The name of a drill's PVC ends in this, which still shows on its volume when the PVC has gone.
pub const DRILL_VOLUME: &str = "howdah-drill-scratch";

/// On a pod: since when it has been retired.
pub const RETIRED_ANNOTATION: &str = "howdah.dev/retired-at";
/// On the Deployment and its pods: a digest of the whole template, which a new release of Howdah changes too.
pub const BUILD_ANNOTATION: &str = "howdah.dev/build";

pub fn from_pairs<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> Labels {
    pairs.into_iter().map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
}

/// What an object of this cluster and [`component`] bears.
pub fn of_component(cluster: &str, component: &str) -> Labels {
    from_pairs([
        (CLUSTER_LABEL, cluster),
        (COMPONENT_LABEL, component),
        ("app.kubernetes.io/name", "postgresql"),
        ("app.kubernetes.io/instance", cluster),
        (MANAGER_LABEL, "howdah"),
    ])
}

pub fn of_instance(cluster: &str, instance: &str) -> Labels {
    of_component(cluster, component::DATABASE).into_iter().chain(select_instance(cluster, instance)).collect()
}

pub fn of_task(cluster: &str, component: &str, task: &str) -> Labels {
    of_component(cluster, component).into_iter().chain(from_pairs([(TASK_LABEL, task)])).collect()
}

/// Matches the pods of all instances, and no other pod that belongs to the cluster.
pub fn select_instances(cluster: &str) -> Labels {
    from_pairs([(CLUSTER_LABEL, cluster), (COMPONENT_LABEL, component::DATABASE)])
}

pub fn select_instances_as_text(cluster: &str) -> String {
    format!("{CLUSTER_LABEL}={cluster},{COMPONENT_LABEL}={}", component::DATABASE)
}

pub fn select_instance(cluster: &str, instance: &str) -> Labels {
    from_pairs([(CLUSTER_LABEL, cluster), (INSTANCE_LABEL, instance)])
}

pub fn select_poolers(cluster: &str) -> Labels {
    from_pairs([(CLUSTER_LABEL, cluster), (COMPONENT_LABEL, component::POOLER)])
}

pub fn selector(labels: Labels) -> LabelSelector {
    LabelSelector { match_labels: Some(labels), match_expressions: None }
}

/// Takes the value of a pod's [`COMPONENT_LABEL`].
pub fn is_pooler(label: Option<&str>) -> bool {
    matches!(label, Some(component::POOLER | component::RETIRED_POOLER))
}

/// What only a few clusters may do at once.
#[derive(Clone, Copy, Default)]
pub enum Permit {
    #[default]
    Replacement,
    AgentUpdate,
}

impl Permit {
    /// How many of each kind all clusters have between them.
    pub const COUNT: usize = 3;

    /// A permit is this label on an object of this kind, and so outlasts the operator.
    pub fn mark(self) -> (Kind, &'static str) {
        match self {
            Self::Replacement => (Kind::StatefulSet, REPLACEMENT_PERMIT_LABEL),
            Self::AgentUpdate => (Kind::Pod, AGENT_PERMIT_LABEL),
        }
    }
}
