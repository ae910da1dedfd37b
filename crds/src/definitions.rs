//! The CustomResourceDefinitions.

use kube_core::CustomResourceExt;
use serde_json::{Value, json};

use crate::backup::PostgresBackup;
use crate::cluster::PostgresCluster;
use crate::names::MAX_CLUSTER_NAME;
use crate::restore::PostgresRestore;
use crate::schema::is_cluster_name;

/// The CustomResourceDefinition of [`PostgresCluster`].
pub fn cluster_crd() -> Value {
    let mut crd = json!(PostgresCluster::crd());
    let root = &mut crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"];
    root["x-kubernetes-validations"] = json!([{
        "rule": is_cluster_name("self.metadata.name"),
        "message": format!(
            "metadata.name must start with a letter and have at most {MAX_CLUSTER_NAME} lower-case letters, digits \
             and hyphens, because Services and labels are named after it"
        ),
    }]);
    unwrap_descriptions(root);
    crd
}

pub fn backup_crd() -> Value {
    finished(json!(PostgresBackup::crd()))
}

pub fn restore_crd() -> Value {
    finished(json!(PostgresRestore::crd()))
}

fn finished(mut crd: Value) -> Value {
    unwrap_descriptions(&mut crd["spec"]["versions"][0]["schema"]);
    crd
}

/// The paths, such as `.storage.sise`, that the API server would drop from a cluster's spec in silence.
pub fn unknown_spec_fields(spec: &Value) -> Vec<String> {
    fn walk(value: &Value, schema: &Value, path: &str, unknown: &mut Vec<String>) {
        for (index, entry) in value.as_array().into_iter().flatten().enumerate() {
            walk(entry, &schema["items"], &format!("{path}[{index}]"), unknown);
        }
        let Some((fields, known)) = value.as_object().zip(schema["properties"].as_object()) else { return };
        for (field, value) in fields {
            match known.get(field) {
                Some(schema) => walk(value, schema, &format!("{path}.{field}"), unknown),
                None => unknown.push(format!("{path}.{}", crate::text::excerpt(field))),
            }
        }
    }
    let (crd, mut unknown) = (cluster_crd(), Vec::new());
    walk(spec, &crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"], "", &mut unknown);
    unknown
}

/// Doc comments are wrapped for the source, and `kubectl explain` wraps them again.
fn unwrap_descriptions(schema: &mut Value) {
    for (key, value) in schema.as_object_mut().into_iter().flatten() {
        match value {
            Value::String(text) if key == "description" => *text = text.replace('\n', " "),
            _ => unwrap_descriptions(value),
        }
    }
}
