//! The NetworkPolicy: who may connect to a cluster's pods. It leaves their own connections alone.

use howdah_contract::pod::{AGENT_PORT, METRICS_PORT, POSTGRES_PORT};
use howdah_crds::names::CLUSTER_LABEL;
use serde_json::{Value, json};

use super::{COMPONENT, COMPONENT_LABEL, MANAGER_LABEL, Object};
use crate::install;
use crate::kind::Kind;
use crate::view::View;

/// The kubelet's probes need no rule, since a pod can always be reached from its node.
pub fn policy(view: &View) -> Option<Object> {
    let given = view.settings.network_policy.as_ref()?;
    let pods = |labels| json!({"podSelector": {"matchLabels": labels}});
    let own = pods(json!({CLUSTER_LABEL: view.name()}));
    // Another cluster in the namespace may be a clone in the making.
    let clones = pods(json!({MANAGER_LABEL: "howdah", COMPONENT_LABEL: COMPONENT}));
    let mut operator = pods(install::labels());
    operator["namespaceSelector"] = match &view.environment.namespace {
        Some(namespace) => json!({"matchLabels": {"kubernetes.io/metadata.name": namespace}}),
        None => json!({}),
    };
    let clients = [own.clone(), clones].into_iter().chain(given.clients.iter().map(|peer| json!(peer)));
    let rule = |port: u16, from: Value| json!({"ports": [{"protocol": "TCP", "port": port}], "from": from});
    let spec = json!({
        "podSelector": own["podSelector"],
        "policyTypes": ["Ingress"],
        "ingress": [
            rule(POSTGRES_PORT, clients.collect()),
            rule(AGENT_PORT, json!([own, operator])),
            rule(METRICS_PORT, json!(Some(&given.scrapers).filter(|it| !it.is_empty()))),
        ],
    });
    Some(Object::owned(view.snapshot, Kind::NetworkPolicy.named(view.name()), json!({"spec": spec})))
}
