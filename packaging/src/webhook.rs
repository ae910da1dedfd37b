//! The objects of the optional admission webhook.

use howdah_contract::operator::webhook::{HOOK, NAME, PORT};
use serde_json::{Value, json};

use crate::part::Part;
use crate::placeholder::{Placeholder, setting, when};
use crate::rights;

const WEBHOOK: Part = Part { name: NAME, component: "webhook" };

pub fn objects() -> Vec<Value> {
    let ports = json!([{"name": "https", "port": 443, "targetPort": PORT}]);
    let service = WEBHOOK.object("v1", "Service", json!({"spec": {"selector": WEBHOOK.labels(), "ports": ports}}));
    let mut objects = vec![WEBHOOK.account()];
    objects.extend(WEBHOOK.grant(NAME, None, rights::webhook()));
    objects.extend([deployment(), service, when("networkPolicy.enabled", network_policy()), configuration()]);
    objects
}

/// Only one pod's CA can be in the configuration, so the old one ends before the new one starts.
fn deployment() -> Value {
    let mut container = WEBHOOK.container(Vec::new());
    container["args"] = json!(["webhook"]);
    container["ports"] = json!([{"name": "https", "containerPort": PORT}]);
    container["readinessProbe"] = json!({"tcpSocket": {"port": PORT}, "periodSeconds": 5});
    let spec = json!({
        "replicas": 1, "strategy": {"type": "Recreate"},
        "selector": {"matchLabels": WEBHOOK.labels()}, "template": WEBHOOK.pod(container),
    });
    WEBHOOK.object("apps/v1", "Deployment", json!({"spec": spec}))
}

fn network_policy() -> Value {
    let egress = "networkPolicy.egress";
    let spec = json!({
        "podSelector": {"matchLabels": WEBHOOK.labels()},
        "policyTypes": ["Ingress", when(egress, json!("Egress"))],
        "ingress": [{"ports": [{"protocol": "TCP", "port": PORT}]}],
        "egress": when(egress, setting(egress)),
    });
    WEBHOOK.object("networking.k8s.io/v1", "NetworkPolicy", json!({"spec": spec}))
}

/// It has no `caBundle`, which the webhook writes itself, so Helm and Argo CD find nothing to put back.
fn configuration() -> Value {
    let named = json!({"key": "kubernetes.io/metadata.name", "operator": "In", "values": setting("namespaces")});
    json!({
        "apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingWebhookConfiguration",
        "metadata": {"name": NAME, "labels": WEBHOOK.labels()},
        "webhooks": [{
            "name": HOOK,
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "failurePolicy": "Ignore",
            "timeoutSeconds": 3,
            "clientConfig": {"service": {"name": NAME, "namespace": Placeholder::Namespace, "port": 443}},
            "namespaceSelector": when("namespaces", json!({"matchExpressions": [named]})),
            "rules": [{
                "apiGroups": ["howdah.dev"], "apiVersions": ["v1"], "scope": "Namespaced",
                "operations": ["CREATE", "UPDATE"], "resources": ["postgresclusters", "postgresrestores"],
            }],
        }],
    })
}
