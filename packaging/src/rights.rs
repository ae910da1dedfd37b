//! What the operator may do.

use howdah_crds::PostgresCluster;
use kube_core::CustomResourceExt;
use serde_json::{Value, json};

use crate::NAME;

fn rule(group: &str, resources: &str, verbs: &str) -> Value {
    let words = |text: &str| text.split(' ').map(Value::from).collect::<Value>();
    json!({"apiGroups": [group], "resources": words(resources), "verbs": words(verbs)})
}

fn only(name: &str, mut rule: Value) -> Value {
    rule["resourceNames"] = json!([name]);
    rule
}

/// In each namespace that it serves.
pub fn namespaced() -> Vec<Value> {
    vec![
        rule("howdah.dev", "postgresclusters", "get list watch create patch"),
        rule("howdah.dev", "postgresbackups", "get list watch create delete"),
        rule("howdah.dev", "postgresrestores", "get list watch patch"),
        rule("howdah.dev", "postgresbackups/status postgresrestores/status", "patch"),
        // Some API servers demand the second of whoever sets blockOwnerDeletion.
        rule("howdah.dev", "postgresclusters/status postgresclusters/finalizers", "update"),
        // It writes neither of these. Agents do, and only what is held can be granted.
        rule("discovery.k8s.io", "endpointslices", "get list watch patch"),
        rule("", "pods/status", "get patch"),
        rule("", "secrets serviceaccounts services", "get list watch create patch delete"),
        // Agents update the leadership record.
        // Some API servers demand `delete` of whoever changes an owner, as in adopting an orphaned record.
        rule("", "configmaps", "get list watch create patch update delete"),
        rule("", "persistentvolumeclaims", "get list watch create patch delete"),
        rule("", "pods", "get list watch patch delete"),
        rule("", "events", "list"),
        rule("", "limitranges", "list watch"),
        // In a Role, this covers only the Role's own namespace.
        rule("", "namespaces", "get"),
        // For agents whose ServiceAccount was deleted.
        rule("", "serviceaccounts/token", "create"),
        rule("events.k8s.io", "events", "create patch"),
        rule("apps", "statefulsets", "get list watch create patch update delete"),
        rule("apps", "deployments", "get list watch create patch delete"),
        rule("networking.k8s.io", "networkpolicies", "get list watch create patch update delete"),
        rule("batch", "cronjobs", "get list watch create patch update delete"),
        rule("batch", "jobs", "get list watch create delete"),
        rule("policy", "poddisruptionbudgets", "get list watch create patch delete"),
        rule("rbac.authorization.k8s.io", "roles rolebindings", "get list watch create patch delete"),
    ]
}

/// What lies outside namespaces. With named namespaces the operator does without.
pub fn cluster_wide() -> Vec<Value> {
    vec![
        rule("", "nodes", "get list watch"),
        rule("storage.k8s.io", "storageclasses", "list watch"),
        // A drill's volume is to go with its claim, whatever its class says.
        rule("", "persistentvolumes", "list watch patch"),
        // A deletion of the CRD must not be taken for a deletion of each cluster's data.
        only(PostgresCluster::crd_name(), rule("apiextensions.k8s.io", "customresourcedefinitions", "get")),
    ]
}

/// In its own namespace. A right to create cannot be limited to a name.
pub fn leadership() -> Vec<Value> {
    let leases = |verbs| rule("coordination.k8s.io", "leases", verbs);
    vec![leases("create"), only(NAME, leases("get update"))]
}

/// What the admission webhook may do.
pub fn webhook() -> Vec<Value> {
    let configurations = rule("admissionregistration.k8s.io", "validatingwebhookconfigurations", "list watch patch");
    vec![
        rule("storage.k8s.io", "storageclasses", "list"),
        only(howdah_contract::operator::webhook::NAME, configurations),
    ]
}

/// What the resetter may do.
pub fn resetter() -> Vec<Value> {
    vec![rule("", "services", "list watch"), rule("discovery.k8s.io", "endpointslices", "list watch")]
}
