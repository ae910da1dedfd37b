//! What the objects of the operator, the webhook and the resetter have in common.

use howdah_contract::operator;
use howdah_contract::pod::env;
use howdah_planner::template::parts::restricted;
use serde_json::{Value, json};

use crate::NAME;
use crate::placeholder::{Placeholder, each, entries, merged, optional, setting, unless, when};

pub const NAMESPACES_VARIABLE: &str = "HOWDAH_NAMESPACES";
const RBAC: &str = "rbac.authorization.k8s.io";
const RBAC_V1: &str = "rbac.authorization.k8s.io/v1";

pub const OPERATOR: Part = Part { name: NAME, component: operator::POD_LABELS[1].1 };

/// A program with pods and an account of its own.
#[derive(Clone, Copy)]
pub struct Part {
    pub name: &'static str,
    pub component: &'static str,
}

impl Part {
    pub fn labels(self) -> Value {
        json!({"app.kubernetes.io/name": operator::POD_LABELS[0].1, "app.kubernetes.io/component": self.component})
    }

    /// An object of its name, in the installation's namespace. `json` holds the fields beside `metadata`.
    pub fn object(self, api_version: &str, kind: &str, mut json: Value) -> Value {
        (json["apiVersion"], json["kind"]) = (api_version.into(), kind.into());
        json["metadata"] = json!({"name": self.name, "namespace": Placeholder::Namespace, "labels": self.labels()});
        json
    }

    pub fn account(self) -> Value {
        self.object("v1", "ServiceAccount", json!({}))
    }

    /// A Role and its binding, or with no namespace a ClusterRole and its binding.
    pub fn grant(self, name: &str, namespace: Option<Placeholder>, rules: Vec<Value>) -> [Value; 2] {
        let (kind, metadata) = match namespace {
            Some(namespace) => ("Role", json!({"name": name, "namespace": namespace, "labels": self.labels()})),
            None => ("ClusterRole", json!({"name": name, "labels": self.labels()})),
        };
        let binding = json!({
            "apiVersion": RBAC_V1, "kind": format!("{kind}Binding"), "metadata": metadata,
            "roleRef": {"apiGroup": RBAC, "kind": kind, "name": name},
            "subjects": [{"kind": "ServiceAccount", "name": self.name, "namespace": Placeholder::Namespace}],
        });
        [json!({"apiVersion": RBAC_V1, "kind": kind, "metadata": metadata, "rules": rules}), binding]
    }

    /// A ClusterRole of its own name or, with named namespaces, the Role `role` in each of them.
    pub fn grant_where_it_serves(self, role: &str, everywhere: Vec<Value>, within: Vec<Value>) -> Vec<Value> {
        let cluster_wide = self.grant(self.name, None, everywhere).map(|object| unless("namespaces", object));
        let named = self.grant(role, Some(Placeholder::Item), within).map(|object| each("namespaces", object));
        [cluster_wide, named].concat()
    }

    pub fn container(self, mut variables: Vec<Value>) -> Value {
        let namespace = json!({"name": env::NAMESPACE, "valueFrom": {"fieldRef": {"fieldPath": "metadata.namespace"}}});
        variables.extend([namespace, entries("env")]);
        json!({
            "name": self.component,
            "image": Placeholder::Image,
            "imagePullPolicy": setting("image.pullPolicy"),
            "env": variables,
            "resources": optional("resources"),
            "securityContext": restricted(),
        })
    }

    pub fn pod(self, container: Value) -> Value {
        // A twin does no harm, so a pod on a lost node can be replaced early.
        let leave = |taint| json!({"key": taint, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 15});
        json!({
            "metadata": {"labels": merged(self.labels(), "podLabels"), "annotations": optional("podAnnotations")},
            "spec": {
                "serviceAccountName": self.name,
                "enableServiceLinks": false,
                "terminationGracePeriodSeconds": 10,
                "tolerations": [
                    leave("node.kubernetes.io/not-ready"), leave("node.kubernetes.io/unreachable"),
                    entries("tolerations"),
                ],
                "securityContext": optional("podSecurityContext"),
                "imagePullSecrets": optional("imagePullSecrets"),
                "nodeSelector": optional("nodeSelector"),
                "affinity": optional("affinity"),
                "priorityClassName": optional("priorityClassName"),
                "containers": [container],
            },
        })
    }
}

pub fn namespaces_variable() -> Value {
    when("namespaces", json!({"name": NAMESPACES_VARIABLE, "value": Placeholder::Joined("namespaces".into())}))
}
