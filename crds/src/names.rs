//! The names and labels that follow from a cluster's name.

use std::collections::BTreeMap;

pub const CLUSTER_LABEL: &str = "howdah.dev/cluster";
pub const INSTANCE_LABEL: &str = "howdah.dev/instance";
/// In a selector. No instance has this name, and an empty selector would leave the last endpoints in place.
pub const NO_INSTANCE: &str = "none";

/// On a cluster, with any value but `false`: the operator is to leave it alone.
pub const PAUSED_ANNOTATION: &str = "howdah.dev/paused";
/// On a cluster: each new value has the operator try again at once.
pub const RETRY_ANNOTATION: &str = "howdah.dev/retry";
/// On a PostgresBackup that the operator asked for: the occasion.
pub const WANTED_LABEL: &str = "howdah.dev/wanted";
/// On a cluster that the operator creates as a dry run, only to hear Kubernetes' answer.
pub const TRIAL_ANNOTATION: &str = "howdah.dev/trial";

pub fn is_paused(annotations: &BTreeMap<String, String>) -> bool {
    annotations.get(PAUSED_ANNOTATION).is_some_and(|value| !value.eq_ignore_ascii_case("false"))
}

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

/// The claim of an instance's data has the instance's own name.
pub fn wal_claim(instance: &str) -> String {
    format!("{instance}-wal")
}

/// The ordinal of the instance that a claim of either kind belongs to.
pub fn claim_ordinal(cluster: &str, claim: &str) -> Option<usize> {
    ordinal(cluster, claim.strip_suffix("-wal").unwrap_or(claim))
}

/// People name an instance by its pod too.
pub fn instance_meant<'a>(cluster: &str, name: &'a str) -> &'a str {
    name.strip_suffix("-0").filter(|instance| ordinal(cluster, instance).is_some()).unwrap_or(name)
}

/// On the record's ConfigMap, with any value: the instance is to have no pod, and to keep its volume.
pub fn fence_annotation(instance: &str) -> String {
    format!("fence.howdah.dev/{instance}")
}

pub fn pods_service(cluster: &str) -> String {
    format!("{cluster}-pods")
}

/// The usual name of the Secret that an application logs in with.
pub fn role_secret(cluster: &str, role: &str) -> String {
    let lower = role.to_ascii_lowercase();
    let words: Vec<&str> = lower.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
    let name = [&[cluster], &words[..]].concat().join("-");
    let loses_much = words.is_empty() || !role.is_ascii();
    if loses_much || own_secrets(cluster).contains(&name) { format!("{name}-{:.8}", digest(role)) } else { name }
}

/// The key of a role's password in `NAME-passwords`.
pub fn password_key(role: &str) -> String {
    if is_key(role) { role.to_owned() } else { format!("role-{}", digest(role)) }
}

/// Sixteen hexadecimal digits, which stay the same from release to release.
pub fn digest(text: &str) -> String {
    let digest = ring::digest::digest(&ring::digest::SHA256, text.as_bytes());
    digest.as_ref().iter().take(8).map(|byte| format!("{byte:02x}")).collect()
}

/// Those that are not for applications.
pub fn own_secrets(cluster: &str) -> [String; 3] {
    [password_secret(cluster), ca_secret(cluster), certificate_secret(cluster)]
}

/// The Deployment.
pub fn pooler(cluster: &str) -> String {
    format!("{cluster}-pooler")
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

/// The default ServiceAccount of the Jobs.
pub fn job_account(cluster: &str) -> String {
    format!("{cluster}-backup")
}

/// The Jobs' Role and RoleBinding. With the dot, it cannot be another cluster's name.
pub fn job_role(cluster: &str) -> String {
    format!("{cluster}.backup")
}

pub fn drill_cron_job(cluster: &str) -> String {
    format!("{cluster}-verify")
}

pub fn is_label(name: &str) -> bool {
    let is_plain = name.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '-'));
    is_plain && !name.is_empty() && !name.starts_with('-') && !name.ends_with('-')
}

pub fn is_object_name(name: &str) -> bool {
    name.len() <= 253 && name.split('.').all(is_label)
}

pub fn is_namespace(name: &str) -> bool {
    is_label(name) && name.len() <= 63
}

pub fn is_cluster_name(name: &str) -> bool {
    is_service_name(name) && name.len() <= MAX_CLUSTER_NAME
}

pub fn is_service_name(name: &str) -> bool {
    is_label(name) && name.len() <= 63 && name.starts_with(|c: char| c.is_ascii_lowercase())
}

/// Of a Secret or a ConfigMap.
pub fn is_key(key: &str) -> bool {
    let is_plain = key.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    is_plain && (1..=253).contains(&key.len()) && key != "." && !key.starts_with("..")
}
