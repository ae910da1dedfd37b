//! An instance's StatefulSet and PersistentVolumeClaim.

use howdah_contract::settings::{Settings, Volume};
use howdah_crds::names;
use serde_json::{Value, json};

use super::{Object, labels, one_instance};
use crate::kind::Key;
use crate::snapshot::Instance;
use crate::view::View;

/// On a claim: the size and class that the spec asked for, before Kubernetes filled in a default class.
pub const STORAGE_ANNOTATION: &str = "howdah.dev/storage";
/// On the claim of an instance's data: it has a second for its WAL.
pub const WAL_ANNOTATION: &str = "howdah.dev/wal-volume";
/// On a StatefulSet: its instance has one of the fleet's few turns to replace a lost one. On the claim, which outlives
/// its cluster, a turn might never be given back.
pub const TURN_LABEL: &str = "howdah.dev/replacing";
/// On a claim: the incarnation that it holds, of which the cluster no longer has these commits. No cluster adopts it.
pub const SET_ASIDE_LABEL: &str = "howdah.dev/set-aside";

pub fn stateful_set(view: &View, instance: &Instance, template: &Value) -> Object {
    // A deleted claim lasts only as long as its pod.
    let is_fenced = instance.is_fenced && !(instance.claim_is_deleted() && instance.node().is_some());
    let spec = json!({
        "replicas": i32::from(!view.hibernates() && !is_fenced),
        "serviceName": names::pods_service(view.name()),
        "podManagementPolicy": "Parallel",
        "updateStrategy": {"type": "OnDelete"},
        "selector": {"matchLabels": one_instance(view.name(), &instance.name)},
        "template": template,
    });
    labelled(view, instance, Object::owned(view.snapshot, instance.set_key(), json!({"spec": spec})))
}

pub fn claim(view: &View, instance: &Instance, key: Key, volume: &Volume) -> Object {
    let spec = claim_spec(volume.bytes, volume.class_name.as_ref());
    labelled(view, instance, Object::kept(view.snapshot, key, json!({"spec": spec})))
}

pub fn claim_spec(bytes: u64, class: Option<&String>) -> Value {
    json!({
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": size(bytes)}},
        "storageClassName": class,
    })
}

pub fn storage_request(settings: &Settings) -> String {
    let text = |it: &Volume| format!("{}/{}", size(it.bytes), it.class_name.as_deref().unwrap_or_default());
    [settings.data_volume()].iter().chain(&settings.wal).map(text).collect::<Vec<_>>().join("+")
}

fn labelled(view: &View, instance: &Instance, mut object: Object) -> Object {
    object.json["metadata"]["labels"] = labels(view.name(), Some(&instance.name));
    object
}

/// In the largest unit that loses nothing.
pub fn size(bytes: u64) -> String {
    let units = [
        ("Ti", 1 << 40),
        ("T", 10u64.pow(12)),
        ("Gi", 1 << 30),
        ("G", 10u64.pow(9)),
        ("Mi", 1 << 20),
        ("M", 1_000_000),
    ];
    let (unit, scale) = units.into_iter().find(|(_, scale)| bytes.is_multiple_of(*scale)).unwrap_or(("", 1));
    format!("{}{unit}", bytes / scale)
}
