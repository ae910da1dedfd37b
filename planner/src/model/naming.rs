//! The names of a cluster's objects, and the digests that go into some.

use howdah_crds::names;
use howdah_crds::network_spec::{Route, Services};
use serde::Serialize;
use serde_json::json;

use super::kind::{Key, Kind};

/// The names that a cluster of this size uses, but for those of its instances, accounts, roles, pooler and backups.
pub fn keys(cluster: &str, instances: usize, services: &Services) -> Vec<Key> {
    let mut keys = vec![
        Kind::ConfigMap.named(names::config_map(cluster)),
        Kind::ConfigMap.named(names::leadership(cluster)),
        Kind::Role.named(cluster),
        Kind::RoleBinding.named(cluster),
        Kind::Secret.named(names::ca_secret(cluster)),
        Kind::Secret.named(names::certificate_secret(cluster)),
        Kind::Secret.named(names::password_secret(cluster)),
        Kind::Service.named(names::pods_service(cluster)),
    ];
    keys.extend(
        [Route::ReadOnly, Route::Read, Route::ReadWrite]
            .map(|route| Kind::Service.named(services.name(cluster, route))),
    );
    keys.extend((instances > 1).then(|| Kind::PodDisruptionBudget.named(cluster)));
    keys
}

pub fn instance_keys(cluster: &str, ordinal: usize) -> [Key; 3] {
    let name = names::instance(cluster, ordinal);
    [Kind::Pod.named(names::pod(&name)), Kind::PersistentVolumeClaim.named(&name), Kind::StatefulSet.named(name)]
}

/// A short digest that stays the same from release to release.
pub fn fingerprint(value: impl Serialize) -> String {
    let mut value = json!(value);
    value.sort_all_objects();
    names::digest(&value.to_string())
}

/// Cuts a name that is too long, and keeps it apart from others with a digest.
pub fn shortened(name: &str, most: usize) -> String {
    if name.len() <= most {
        return name.to_owned();
    }
    let (kept, digest) = (most - 9, fingerprint(name));
    format!("{name:.kept$}-{digest:.8}")
}

pub fn cron_job_key(cluster: &str, schedule: &str) -> Key {
    // Kubernetes adds eleven characters for each Job.
    Kind::CronJob.named(shortened(&format!("{cluster}-backup-{schedule}"), 52))
}

pub fn drill_log_key(cluster: &str) -> Key {
    Kind::ConfigMap.named(names::drills(cluster))
}

pub fn passwords_key(cluster: &str) -> Key {
    Kind::Secret.named(names::password_secret(cluster))
}
