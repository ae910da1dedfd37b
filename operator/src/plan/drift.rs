//! Brings an object back to what Howdah wants, and leaves alone the fields that others have added.
//!
//! Server-side apply would keep a port or a selector's label that someone added, and could not refuse to take over
//! an object of the same name. A merge patch under `resourceVersion` does both.

use serde_json::{Map, Value, json};

use super::{Event, Step, Write};
use crate::kind::Kind;
use crate::objects::merge::drop_nulls;
use crate::objects::{Object, fingerprint};
use crate::snapshot::Snapshot;

/// On a StatefulSet or CronJob: the digest of the spec that Howdah wrote, and the generation that resulted. Any edit
/// raises the generation, so this finds additions too, which a comparison could not tell from the API server's defaults.
pub const STAMP_ANNOTATION: &str = "howdah.dev/written";

pub fn stamp(digest: &str, generation: i64) -> String {
    format!("{digest}/{generation}")
}

/// Nobody has changed the spec since Howdah wrote it.
pub fn is_unedited(live: &Value) -> bool {
    let written = live["metadata"]["annotations"][STAMP_ANNOTATION].as_str().and_then(|it| it.split_once('/'));
    written.and_then(|(_, generation)| generation.parse().ok()) == live["metadata"]["generation"].as_i64()
}

/// Like [`ensure`], but the whole spec is Howdah's.
pub fn ensure_spec(snapshot: &Snapshot, wanted: Object) -> Option<Step> {
    let digest = fingerprint(wanted.json["spec"].clone());
    let Some(live) = snapshot.objects.get(&wanted.key) else {
        return ensure(snapshot, &wanted.annotated(STAMP_ANNOTATION, stamp(&digest, 1)));
    };
    let mut metadata = live["metadata"].clone();
    if !metadata["deletionTimestamp"].is_null() {
        return None;
    }
    let written = metadata["annotations"].as_object_mut().and_then(|it| it.remove(STAMP_ANNOTATION));
    if written.is_some_and(|written| written == stamp(&digest, metadata["generation"].as_i64().unwrap_or(0))) {
        return ensure(snapshot, &wanted.metadata_only());
    }
    let Object { key, json: mut object } = wanted;
    object["metadata"] = metadata;
    drop_nulls(&mut object);
    let event = Event::normal("Updated", format!("Updated {key}."));
    Some(Step::new(key, Write::Reset { object, digest }).announced(event))
}

pub fn ensure(snapshot: &Snapshot, wanted: &Object) -> Option<Step> {
    let key = wanted.key.clone();
    let (write, done) = match snapshot.objects.get(&key) {
        None => (Step::create(wanted.clone()).write, "Recreated"),
        Some(live) => {
            let mut patch = difference(&wanted.json, live)?;
            // The kubelet keeps writing to a pod, and a label is right whatever it wrote.
            let precondition = if key.kind == Kind::Pod { "uid" } else { "resourceVersion" };
            patch["metadata"][precondition] = live["metadata"][precondition].clone();
            (Write::Patch(patch), "Updated")
        }
    };
    let event = Event::normal(done, format!("{done} {key}."));
    // These follow the instances' state.
    let is_routine = key.kind == Kind::Pod || key.kind == Kind::PodDisruptionBudget && matches!(write, Write::Patch(_));
    Some(Step { event: (snapshot.status.established && !is_routine).then_some(event), key, write })
}

/// The merge patch that makes `live` satisfy `wanted`, in which null stands for a field that must be absent.
pub(super) fn difference(wanted: &Value, live: &Value) -> Option<Value> {
    let mut patch = Map::new();
    for (field, wanted) in wanted.as_object()? {
        let live = &live[field];
        let change = match wanted {
            _ if field == "apiVersion" || field == "kind" => None,
            Value::Object(_) if field == "selector" => (wanted != live).then(|| exactly(wanted, live)),
            Value::Object(_) => difference(wanted, live),
            _ => (!covers(live, wanted)).then(|| wanted.clone()),
        };
        patch.extend(change.map(|change| (field.clone(), change)));
    }
    (!patch.is_empty()).then_some(patch.into())
}

/// The merge patch that turns `live` into `wanted`.
pub(super) fn exactly(wanted: &Value, live: &Value) -> Value {
    let (Value::Object(fields), Value::Object(present)) = (wanted, live) else { return wanted.clone() };
    let mut patch = json!({});
    for field in fields.keys().chain(present.keys()) {
        patch[field] = exactly(&wanted[field], &live[field]);
    }
    patch
}

/// The API server fills in defaults, and leaves out `false`.
fn covers(live: &Value, wanted: &Value) -> bool {
    match (live, wanted) {
        (Value::Array(live), Value::Array(wanted)) => {
            live.len() == wanted.len() && live.iter().zip(wanted).all(|(live, wanted)| covers(live, wanted))
        }
        (Value::Object(_), Value::Object(wanted)) => wanted.iter().all(|(field, wanted)| covers(&live[field], wanted)),
        (Value::Null, Value::Bool(false)) => true,
        _ => live == wanted,
    }
}
