//! The manifests that install Howdah.

use anyhow::Result;
use howdah_crds::PostgresCluster;
use howdah_crds::pod::env;
use kube::CustomResourceExt;
use serde_json::{Value, json};

use crate::environment::{AGENT_IMAGE, POOLER_IMAGE, POSTGRES_IMAGE, image_variable};
use crate::objects::pod::restricted;

const NAMESPACE: &str = "howdah-system";
const NAME: &str = "howdah";
const IMAGE: &str = concat!("howdah:", env!("CARGO_PKG_VERSION"));
const USER: u32 = 65532;

pub fn crd() -> Result<String> {
    render("crd", &definitions())
}

fn definitions() -> [Value; 3] {
    [howdah_crds::cluster_crd(), howdah_crds::backup_crd(), howdah_crds::restore_crd()]
}

/// Of the operator's pods.
pub fn labels() -> Value {
    json!({"app.kubernetes.io/name": NAME, "app.kubernetes.io/component": "operator"})
}

pub fn manifest() -> Result<String> {
    let labels = labels();
    let rbac = "rbac.authorization.k8s.io";
    let objects = [
        json!({
            "apiVersion": "v1", "kind": "Namespace",
            "metadata": {"name": NAMESPACE, "labels": {"pod-security.kubernetes.io/enforce": "restricted"}},
        }),
        json!({
            "apiVersion": "v1", "kind": "ServiceAccount",
            "metadata": {"name": NAME, "namespace": NAMESPACE, "labels": labels},
        }),
        json!({
            "apiVersion": format!("{rbac}/v1"), "kind": "ClusterRole",
            "metadata": {"name": NAME, "labels": labels},
            "rules": rules(),
        }),
        json!({
            "apiVersion": format!("{rbac}/v1"), "kind": "ClusterRoleBinding",
            "metadata": {"name": NAME, "labels": labels},
            "roleRef": {"apiGroup": rbac, "kind": "ClusterRole", "name": NAME},
            "subjects": [{"kind": "ServiceAccount", "name": NAME, "namespace": NAMESPACE}],
        }),
        deployment(&labels),
    ];
    render("manifest", &[&definitions()[..], &objects].concat())
}

fn rules() -> Vec<Value> {
    let rule = |group: &str, resources: &str, verbs: &str| {
        let words = |text: &str| text.split(' ').map(Value::from).collect::<Value>();
        json!({"apiGroups": [group], "resources": words(resources), "verbs": words(verbs)})
    };
    // A deletion of the CRD must not be taken for a deletion of each cluster's data.
    let mut own_crd = rule("apiextensions.k8s.io", "customresourcedefinitions", "get");
    own_crd["resourceNames"] = json!([PostgresCluster::crd_name()]);
    vec![
        rule("howdah.dev", "postgresclusters", "get list watch create patch"),
        rule("howdah.dev", "postgresbackups", "get list watch create delete"),
        rule("howdah.dev", "postgresrestores", "get list watch"),
        rule("howdah.dev", "postgresbackups/status postgresrestores/status", "patch"),
        // Some API servers demand the second of whoever sets blockOwnerDeletion.
        rule("howdah.dev", "postgresclusters/status postgresclusters/finalizers", "update"),
        rule("discovery.k8s.io", "endpointslices", "list watch"),
        rule("", "secrets serviceaccounts services", "get list watch create patch delete"),
        // Agents update the leadership record, and only what is held can be granted.
        rule("", "configmaps", "get list watch create patch update"),
        rule("", "persistentvolumeclaims", "get list watch create patch delete"),
        rule("", "pods", "get list watch patch delete"),
        rule("", "nodes", "get list watch"),
        rule("storage.k8s.io", "storageclasses", "list watch"),
        rule("", "namespaces", "get"),
        own_crd,
        rule("", "events", "list"),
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

fn deployment(labels: &Value) -> Value {
    // Every write is conditional, so a second operator does no harm, and one on a lost node can be replaced early.
    let leave = |taint| json!({"key": taint, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 15});
    json!({
        "apiVersion": "apps/v1", "kind": "Deployment",
        "metadata": {"name": NAME, "namespace": NAMESPACE, "labels": labels},
        "spec": {
            "replicas": 1,
            "selector": {"matchLabels": labels},
            "template": {
                "metadata": {"labels": labels},
                "spec": {
                    "serviceAccountName": NAME,
                    "enableServiceLinks": false,
                    "terminationGracePeriodSeconds": 10,
                    "tolerations": [leave("node.kubernetes.io/not-ready"), leave("node.kubernetes.io/unreachable")],
                    "securityContext": {
                        "runAsNonRoot": true, "runAsUser": USER, "runAsGroup": USER,
                        "seccompProfile": {"type": "RuntimeDefault"},
                    },
                    "containers": [{
                        "name": "operator",
                        "image": IMAGE,
                        "imagePullPolicy": "IfNotPresent",
                        "env": [
                            {"name": AGENT_IMAGE, "value": IMAGE},
                            {"name": POSTGRES_IMAGE, "value": "postgres:18.6"},
                            {"name": image_variable(17), "value": "postgres:17.10"},
                            {"name": image_variable(16), "value": "postgres:16.14"},
                            {"name": image_variable(15), "value": "postgres:15.18"},
                            {"name": image_variable(14), "value": "postgres:14.23"},
                            {"name": POOLER_IMAGE, "value": "edoburu/pgbouncer:v1.24.1-p1"},
                            {"name": env::NAMESPACE, "valueFrom": {"fieldRef": {"fieldPath": "metadata.namespace"}}},
                        ],
                        "resources": {"requests": {"cpu": "10m", "memory": "64Mi"}},
                        "securityContext": restricted(),
                    }],
                },
            },
        },
    })
}

fn render(command: &str, objects: &[Value]) -> Result<String> {
    let mut text = format!("# Generated by `cargo run -p howdah-operator -- {command}`. Do not edit.\n");
    for object in objects {
        let mut object = object.clone();
        object.sort_all_objects();
        text.push_str("---\n");
        // kubectl reads YAML 1.1, in which a bare Off is a boolean.
        text.push_str(&serde_yaml_ng::to_string(&object)?.replace("- Off\n", "- 'Off'\n"));
    }
    Ok(text)
}
