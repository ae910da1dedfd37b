//! Has the API server refuse the deletions that would take databases with them.
//!
//! The CRDs are in the manifest, so that one `kubectl apply` installs or upgrades Howdah. Deleting a CRD deletes every
//! cluster, and so `kubectl delete -f` of that manifest must not get that far.

use serde_json::{Value, json};

const LABEL: &str = "howdah.dev/protected";
const NAME: &str = "howdah-protected";

/// Helm, Argo CD and Flux are told never to delete it.
fn kept(mut object: Value) -> Value {
    object["metadata"]["annotations"] = json!({
        "helm.sh/resource-policy": "keep",
        "argocd.argoproj.io/sync-options": "Prune=false,Delete=false",
        "kustomize.toolkit.fluxcd.io/prune": "disabled",
    });
    object
}

/// For a CRD or a Namespace.
pub fn protected(mut object: Value) -> Value {
    object["metadata"]["labels"][LABEL] = "true".into();
    kept(object)
}

/// No policy can protect another. With the finalizer these stay in force once deleted, so a second try fails too.
pub fn objects() -> [Value; 2] {
    let object = |kind: &str, spec: Value| {
        kept(json!({
            "apiVersion": "admissionregistration.k8s.io/v1", "kind": kind,
            "metadata": {"name": NAME, "finalizers": [LABEL]}, "spec": spec,
        }))
    };
    let rule = |group: &str, resource: &str| json!({"apiGroups": [group], "apiVersions": ["*"], "operations": ["DELETE"], "resources": [resource], "scope": "*"});
    let message = format!(
        "It is kept, since PostgreSQL clusters would be deleted with it. Howdah can be uninstalled without that. To \
         delete it all the same, first remove its label {LABEL}."
    );
    // With Kubernetes' defaults written out, since a server-side apply compares these constraints as a whole.
    let policy = json!({
        "matchConstraints": {
            "matchPolicy": "Equivalent",
            "namespaceSelector": {},
            "objectSelector": {"matchLabels": {LABEL: "true"}},
            "resourceRules": [rule("apiextensions.k8s.io", "customresourcedefinitions"), rule("", "namespaces")],
        },
        "validations": [{"expression": "false", "reason": "Forbidden", "message": message}],
    });
    [
        object("ValidatingAdmissionPolicy", policy),
        object("ValidatingAdmissionPolicyBinding", json!({"policyName": NAME, "validationActions": ["Deny"]})),
    ]
}
