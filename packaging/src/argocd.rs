//! The health checks, as Argo CD's settings want them.

use serde_json::{Value, json};

const CLUSTER: &str = include_str!("../../deploy/argocd/cluster.lua");
const REQUEST: &str = include_str!("../../deploy/argocd/request.lua");

/// A patch for the ConfigMap `argocd-cm`.
pub fn patch() -> Value {
    let scripts = [("PostgresCluster", CLUSTER), ("PostgresBackup", REQUEST), ("PostgresRestore", REQUEST)];
    let data = scripts.map(|(kind, script)| (format!("resource.customizations.health.howdah.dev_{kind}"), script));
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "argocd-cm"}, "data": Value::from_iter(data)})
}
