//! The resetter's objects. It alone of Howdah's programs needs more than the Pod Security standard `restricted` allows.

use serde_json::{Value, json};

use crate::part::{Part, namespaces_variable};
use crate::rights;

const PART: Part = Part { name: "howdah-resetter", component: "resetter" };

pub fn objects() -> Vec<Value> {
    let mut objects = vec![PART.account(), daemon_set()];
    objects.extend(PART.grant_where_it_serves("howdah.resetter", rights::resetter(), rights::resetter()));
    objects
}

/// Clients may be on any node, so the operator's placement does not apply.
fn daemon_set() -> Value {
    let mut container = PART.container(vec![namespaces_variable()]);
    container["args"] = json!(["resetter"]);
    container["resources"] = json!({"requests": {"cpu": "1m", "memory": "16Mi"}});
    container["securityContext"]["capabilities"]["add"] = json!(["NET_ADMIN", "NET_RAW"]);
    let mut template = PART.pod(container);
    let spec = &mut template["spec"];
    spec["hostNetwork"] = true.into();
    // Kubernetes gives added capabilities only to root.
    spec["securityContext"] = json!({"runAsUser": 0, "seccompProfile": {"type": "RuntimeDefault"}});
    spec["nodeSelector"] = json!({"kubernetes.io/os": "linux"});
    spec["tolerations"] = json!([{"operator": "Exists"}]);
    if let Some(fields) = spec.as_object_mut() {
        fields.remove("affinity");
    }
    // A pod on a lost node counts as unavailable, and must not hold a rollout up.
    let strategy = json!({"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": "50%"}});
    let spec = json!({"selector": {"matchLabels": PART.labels()}, "template": template, "updateStrategy": strategy});
    PART.object("apps/v1", "DaemonSet", json!({"spec": spec}))
}
