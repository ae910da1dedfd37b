//! The names and labels that follow from a cluster's name.

pub const CLUSTER_LABEL: &str = "howdah.dev/cluster";
pub const INSTANCE_LABEL: &str = "howdah.dev/instance";

pub fn config_map(cluster: &str) -> String {
    format!("{cluster}-config")
}

pub fn leadership(cluster: &str) -> String {
    format!("{cluster}-leadership")
}

pub fn read_write_service(cluster: &str) -> String {
    format!("{cluster}-rw")
}

pub const ROLE_LABEL: &str = "howdah.dev/role";

/// Leaves room for the longest suffix, which is in a label that Kubernetes gives each pod of a StatefulSet.
pub const MAX_CLUSTER_NAME: usize = 40;

/// Instances count from 1.
pub fn instance(cluster: &str, ordinal: usize) -> String {
    format!("{cluster}-{ordinal}")
}

/// The inverse of [`instance`].
pub fn ordinal(cluster: &str, name: &str) -> Option<usize> {
    let ordinal = name.strip_prefix(cluster)?.strip_prefix('-')?.parse::<u32>().ok()?.try_into().ok()?;
    (name == instance(cluster, ordinal)).then_some(ordinal)
}

pub fn pod(instance: &str) -> String {
    format!("{instance}-0")
}

pub fn read_only_service(cluster: &str) -> String {
    format!("{cluster}-ro")
}

pub fn read_service(cluster: &str) -> String {
    format!("{cluster}-r")
}

pub fn pods_service(cluster: &str) -> String {
    format!("{cluster}-pods")
}

pub fn app_secret(cluster: &str) -> String {
    format!("{cluster}-app")
}

pub fn password_secret(cluster: &str) -> String {
    format!("{cluster}-passwords")
}

pub fn ca_secret(cluster: &str) -> String {
    format!("{cluster}-ca")
}

pub fn certificate_secret(cluster: &str) -> String {
    format!("{cluster}-certificates")
}

pub fn drills(cluster: &str) -> String {
    format!("{cluster}-drills")
}
