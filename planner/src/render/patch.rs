//! Brings an object back to what Howdah wants, and leaves alone the fields that others have added.
//!
//! Server-side apply would keep a port or a selector's label that someone added, and could not refuse to take over
//! an object of the same name. A merge patch under `resourceVersion` does both.

use k8s_openapi::api::core::v1::{Container, Pod, PodTemplateSpec};
use kube_core::ResourceExt;
use serde_json::{Map, Value, json};

use super::object::Object;
use super::plan::{Event, Step, Write};
use crate::model::kind::Kind;
use crate::model::labels::STAMP_ANNOTATION;
use crate::model::naming::fingerprint;
use crate::model::snapshot::Snapshot;
use crate::model::stored::Stored;
use crate::template::merge;

/// The value of [`STAMP_ANNOTATION`].
pub fn stamp(digest: &str, generation: i64) -> String {
    format!("{digest}/{generation}")
}

/// Creates or patches it, with an event once the cluster has been Ready.
pub(super) fn ensure(snapshot: &Snapshot, wanted: &Object) -> Option<Step> {
    let key = &wanted.key;
    let (step, done) = match snapshot.get(key) {
        None => (Step::create(wanted.clone()), "Recreated"),
        Some(live) => (Step::new(key.clone(), Write::Patch(conditional(wanted, live)?)), "Updated"),
    };
    // These follow the instances' state.
    let is_routine =
        key.kind == Kind::Pod || key.kind == Kind::PodDisruptionBudget && matches!(step.write, Write::Patch(_));
    let event = (snapshot.status.established && !is_routine).then(|| Event::normal(done, format!("{done} {key}.")));
    Some(Step { event, ..step })
}

pub(super) fn ensure_quietly(snapshot: &Snapshot, wanted: &Object) -> Option<Step> {
    ensure(snapshot, wanted).map(Step::unannounced)
}

pub(super) fn ensure_with(snapshot: &Snapshot, wanted: &Object, event: Event) -> Option<Step> {
    Some(ensure(snapshot, wanted)?.announced(event))
}

/// Like [`ensure`], but the whole spec is Howdah's. `note` is an annotation that is written only with a new spec.
pub(super) fn ensure_spec(snapshot: &Snapshot, wanted: Object, note: Option<(&str, &str)>) -> Option<Step> {
    let digest = fingerprint(&wanted.json["spec"]);
    let Some(live) = snapshot.get(&wanted.key) else {
        return ensure(snapshot, &wanted.annotated(STAMP_ANNOTATION, stamp(&digest, 1)));
    };
    if live.is_deleted() {
        return None;
    }
    if live.annotation(STAMP_ANNOTATION) == Some(&stamp(&digest, live.generation().unwrap_or(0))) {
        return ensure(snapshot, &wanted.metadata_only());
    }
    let mut whole = wanted.with(&["metadata"], &live.0["metadata"]).annotated(STAMP_ANNOTATION, ());
    if let Some((name, value)) = note {
        whole = whole.annotated(name, value);
    }
    let Object { key, json: mut object } = whole;
    merge::drop_nulls(&mut object);
    let event = Event::normal("Updated", format!("Updated {key}."));
    Some(Step::new(key, Write::Reset { object, digest }).announced(event))
}

/// Like [`ensure`], and the pod template becomes exactly this one.
pub(super) fn ensure_template(snapshot: &Snapshot, wanted: &Object, template: &PodTemplateSpec) -> Option<Step> {
    let mut step = ensure(snapshot, wanted)?;
    if let Write::Patch(patch) = &mut step.write {
        patch["spec"]["template"] = exactly(&json!(template), &snapshot.get(&wanted.key)?.0["spec"]["template"]);
    }
    Some(step)
}

/// Changes the images of a pod that runs, which takes a strategic merge patch.
pub(super) fn swap_images(pod: &Pod, marks: Object, list: &str, containers: &[Container]) -> Step {
    let Object { key, json } =
        marks.with(&["metadata", "resourceVersion"], pod.resource_version()).with(&["spec", list], containers);
    Step::new(key, Write::Strategic(json))
}

/// The merge patch that makes `live` satisfy `wanted`, with its precondition.
pub(super) fn conditional(wanted: &Object, live: Stored) -> Option<Value> {
    let mut patch = difference(&wanted.json, live.0)?;
    // The kubelet keeps writing to a pod, and a label is right whatever it wrote.
    let precondition = if wanted.key.kind == Kind::Pod { "uid" } else { "resourceVersion" };
    patch["metadata"][precondition] = live.0["metadata"][precondition].clone();
    Some(patch)
}

/// The merge patch that makes `live` satisfy `wanted`, in which null stands for a field that must be absent.
fn difference(wanted: &Value, live: &Value) -> Option<Value> {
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
fn exactly(wanted: &Value, live: &Value) -> Value {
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
