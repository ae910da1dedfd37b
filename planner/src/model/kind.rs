//! The kinds of object that the operator makes or follows.

use std::fmt;

use howdah_crds::PostgresCluster;
use howdah_crds::backup::PostgresBackup;
use howdah_crds::restore::PostgresRestore;
use k8s_openapi::api::{apps, batch, core, discovery, networking, policy, rbac};
use kube_core::ApiResource;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    ConfigMap,
    CronJob,
    Deployment,
    EndpointSlice,
    Job,
    LimitRange,
    NetworkPolicy,
    PersistentVolumeClaim,
    Pod,
    PodDisruptionBudget,
    PostgresBackup,
    PostgresCluster,
    PostgresRestore,
    Role,
    RoleBinding,
    Secret,
    Service,
    ServiceAccount,
    StatefulSet,
}

impl Kind {
    /// Those that only backups and restores need.
    pub const FOR_BACKUPS: [Self; 4] = [Self::CronJob, Self::Job, Self::PostgresBackup, Self::PostgresRestore];
    /// The rest of what a cluster has.
    pub const BASIC: [Self; 12] = [
        Self::ConfigMap,
        Self::Deployment,
        Self::NetworkPolicy,
        Self::PersistentVolumeClaim,
        Self::Pod,
        Self::PodDisruptionBudget,
        Self::Role,
        Self::RoleBinding,
        Self::Secret,
        Self::Service,
        Self::ServiceAccount,
        Self::StatefulSet,
    ];

    pub fn resource(self) -> ApiResource {
        match self {
            Self::ConfigMap => ApiResource::erase::<core::v1::ConfigMap>(&()),
            Self::LimitRange => ApiResource::erase::<core::v1::LimitRange>(&()),
            Self::PersistentVolumeClaim => ApiResource::erase::<core::v1::PersistentVolumeClaim>(&()),
            Self::Pod => ApiResource::erase::<core::v1::Pod>(&()),
            Self::PodDisruptionBudget => ApiResource::erase::<policy::v1::PodDisruptionBudget>(&()),
            Self::Deployment => ApiResource::erase::<apps::v1::Deployment>(&()),
            Self::EndpointSlice => ApiResource::erase::<discovery::v1::EndpointSlice>(&()),
            Self::NetworkPolicy => ApiResource::erase::<networking::v1::NetworkPolicy>(&()),
            Self::CronJob => ApiResource::erase::<batch::v1::CronJob>(&()),
            Self::Job => ApiResource::erase::<batch::v1::Job>(&()),
            Self::PostgresBackup => ApiResource::erase::<PostgresBackup>(&()),
            Self::PostgresCluster => ApiResource::erase::<PostgresCluster>(&()),
            Self::PostgresRestore => ApiResource::erase::<PostgresRestore>(&()),
            Self::Role => ApiResource::erase::<rbac::v1::Role>(&()),
            Self::RoleBinding => ApiResource::erase::<rbac::v1::RoleBinding>(&()),
            Self::Secret => ApiResource::erase::<core::v1::Secret>(&()),
            Self::Service => ApiResource::erase::<core::v1::Service>(&()),
            Self::ServiceAccount => ApiResource::erase::<core::v1::ServiceAccount>(&()),
            Self::StatefulSet => ApiResource::erase::<apps::v1::StatefulSet>(&()),
        }
    }

    pub fn named(self, name: impl Into<String>) -> Key {
        Key { kind: self, name: name.into() }
    }
}

/// An object in a cluster's namespace.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub kind: Kind,
    pub name: String,
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {}", self.kind, self.name)
    }
}
