//! Merges one partial pod template into another, much as `kubectl patch` would.

use howdah_contract::flaws::Flaws;
use k8s_openapi::api::core::v1::PodTemplateSpec;
use serde_json::{Value, json};

enum List {
    /// Entries with the same value in this field are merged.
    Merged(&'static str),
    /// An entry replaces the one with the same value in this field.
    Swapped(&'static str),
    Extended,
    Replaced,
}

fn list(field: &str) -> List {
    match field {
        "containers" | "initContainers" => List::Merged("name"),
        "ports" => List::Merged("containerPort"),
        "topologySpreadConstraints" => List::Merged("topologyKey"),
        "env" | "volumes" => List::Swapped("name"),
        // One volume may be mounted in several places.
        "volumeMounts" => List::Swapped("mountPath"),
        "preferredDuringSchedulingIgnoredDuringExecution" | "requiredDuringSchedulingIgnoredDuringExecution" => {
            List::Extended
        }
        _ => List::Replaced,
    }
}

/// Returns the paths of the values in `base` that were replaced by others.
pub fn merge(base: &mut Value, overlay: &Value) -> Vec<String> {
    let mut replaced = Vec::new();
    merge_at(base, overlay, "", &mut replaced);
    replaced
}

fn merge_at(base: &mut Value, overlay: &Value, path: &str, replaced: &mut Vec<String>) {
    let field = path.rsplit('.').next().unwrap_or_default();
    match (base, overlay, list(field)) {
        (Value::Object(base), Value::Object(overlay), _) => {
            for (field, value) in overlay {
                merge_at(base.entry(field).or_insert(Value::Null), value, &format!("{path}.{field}"), replaced);
            }
        }
        // A key with nothing under it, which is what commenting out its entries leaves.
        (Value::Object(_) | Value::Array(_), Value::Null, _) => {}
        (Value::Array(base), Value::Array(overlay), List::Extended) => base.extend(overlay.iter().cloned()),
        (Value::Array(base), Value::Array(overlay), ref rule @ (List::Merged(key) | List::Swapped(key))) => {
            let own = base.len();
            for entry in overlay {
                let name = entry[key].as_str().map_or_else(|| entry[key].to_string(), str::to_owned);
                let path = format!("{path}[{name}]");
                match (base.iter_mut().take(own).find(|existing| existing[key] == entry[key]), rule) {
                    (Some(existing), List::Merged(_)) => merge_at(existing, entry, &path, replaced),
                    (Some(existing), _) => replace(existing, entry, &path, replaced),
                    (None, _) => base.push(entry.clone()),
                }
            }
        }
        (base, _, _) => replace(base, overlay, path, replaced),
    }
}

fn replace(base: &mut Value, overlay: &Value, path: &str, replaced: &mut Vec<String>) {
    if !base.is_null() && base != overlay {
        replaced.push(path.to_owned());
    }
    *base = overlay.clone();
}

/// Applies a JSON merge patch.
pub fn patch(target: &mut Value, changes: &Value) {
    let Value::Object(changes) = changes else { return *target = changes.clone() };
    let mut fields = target.as_object_mut().map(std::mem::take).unwrap_or_default();
    for (field, change) in changes {
        patch(fields.entry(field).or_insert(Value::Null), change);
    }
    fields.retain(|_, value| !value.is_null());
    *target = fields.into();
}

pub fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, value| !value.is_null());
            fields.values_mut().for_each(drop_nulls);
        }
        Value::Array(entries) => entries.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}

/// Finds values of the wrong type, and fields that Kubernetes would drop in silence.
pub fn check_shape(template: &Value, path: &str, flaws: &mut Flaws) {
    match serde_path_to_error::deserialize::<_, PodTemplateSpec>(template) {
        Ok(understood) => unknown_fields(template, &json!(understood), path, flaws),
        Err(error) => {
            // The parser's message quotes the value, which may be a secret.
            let reason = error.inner().to_string();
            let expected = reason.rsplit_once(", expected ").map_or("of another type", |(_, expected)| expected);
            let advice = if expected == "a string" { ": put it in quotes" } else { ", as in a pod" };
            flaws.add(format!("{path}.{}", error.path()), format!("must be {expected}{advice}"));
        }
    }
}

fn unknown_fields(given: &Value, understood: &Value, path: &str, flaws: &mut Flaws) {
    for (field, value) in given.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()) {
        let path = format!("{path}.{field}");
        match understood.get(field) {
            Some(understood) => unknown_fields(value, understood, &path, flaws),
            None => flaws.add(path, "is not a field of a pod template: check its spelling and its indentation"),
        }
    }
    for (index, entry) in given.as_array().into_iter().flatten().enumerate() {
        let path = format!("{path}[{index}]");
        if entry.is_null() {
            flaws.add(&path, "is empty: remove it");
        }
        unknown_fields(entry, &understood[index], &path, flaws);
    }
}
