//! The objects of an installation.

use howdah_contract::operator::HTTP_PORT;
use howdah_contract::operator::env::{AGENT_IMAGE, POOLER_IMAGE, POSTGRES_IMAGE, image_variable};
use howdah_contract::pod::AGENT_PORT;
use howdah_crds::image::MAJORS;
use serde_json::{Value, json};

use crate::part::{OPERATOR, namespaces_variable};
use crate::placeholder::{Placeholder, entries, merged, optional, setting, unless, when};
use crate::{NAME, NAMESPACE, Values, guard, resetter, rights, webhook};

const PORT_NAME: &str = "metrics";
const ONCE: &str = "once.enabled";

/// Each is a file of the chart. An optional one wraps its objects in `when`, with a switch in the values.
pub fn groups() -> Vec<(&'static str, Vec<Value>)> {
    vec![
        (
            "crds",
            definitions().into_iter().chain(guard::objects()).map(|object| when("crds.install", object)).collect(),
        ),
        ("access", access()),
        ("operator", vec![unless(ONCE, deployment()), when(ONCE, cron_job())]),
        ("network-policy", vec![when("networkPolicy.enabled", network_policy())]),
        ("pod-monitor", vec![unless(ONCE, when("podMonitor.enabled", pod_monitor()))]),
        ("resetter", resetter::objects().into_iter().map(|object| when("resetter.enabled", object)).collect()),
        ("webhook", webhook::objects().into_iter().map(|object| when("webhook.enabled", object)).collect()),
    ]
}

pub fn definitions() -> [Value; 3] {
    [howdah_crds::cluster_crd(), howdah_crds::backup_crd(), howdah_crds::restore_crd()].map(guard::protected)
}

/// It may hold clusters too. Like the definitions it lacks the operator's so that a deletion by those leaves it.
pub fn namespace(values: &Values) -> Value {
    let standard = if values.resetter.enabled { "privileged" } else { "restricted" };
    guard::protected(json!({
        "apiVersion": "v1", "kind": "Namespace",
        "metadata": {"name": NAMESPACE, "labels": {"pod-security.kubernetes.io/enforce": standard}},
    }))
}

/// The Roles' names have a dot, which no cluster's can.
fn access() -> Vec<Value> {
    let everything = [rights::namespaced(), rights::cluster_wide()].concat();
    let mut objects = vec![OPERATOR.account()];
    objects.extend(OPERATOR.grant("howdah.leader", Some(Placeholder::Namespace), rights::leadership()));
    objects.extend(OPERATOR.grant_where_it_serves("howdah.operator", everything, rights::namespaced()));
    objects
}

fn deployment() -> Value {
    let mut container = container();
    serve(&mut container);
    let mut template = OPERATOR.pod(container);
    // Counting one revision at a time keeps the new pods apart in a rollout.
    template["spec"]["topologySpreadConstraints"] = json!([{
        "topologyKey": "kubernetes.io/hostname", "maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway",
        "labelSelector": {"matchLabels": OPERATOR.labels()}, "matchLabelKeys": ["pod-template-hash"],
    }]);
    let spec =
        json!({"replicas": setting("replicas"), "selector": {"matchLabels": OPERATOR.labels()}, "template": template});
    OPERATOR.object("apps/v1", "Deployment", json!({"spec": spec}))
}

fn serve(container: &mut Value) {
    container["ports"] = json!([{"name": PORT_NAME, "containerPort": HTTP_PORT}]);
    let probe = |path, period| json!({"httpGet": {"path": path, "port": PORT_NAME}, "periodSeconds": period, "timeoutSeconds": 5});
    container["livenessProbe"] = probe("/healthz", 30);
    container["readinessProbe"] = probe("/readyz", 30);
    // The others come seldom, to cost little at rest. This one has a new pod seen to be ready at once.
    container["startupProbe"] = probe("/readyz", 1);
    container["startupProbe"]["failureThreshold"] = 600.into();
}

fn cron_job() -> Value {
    let mut container = container();
    container["args"] = json!(["--once"]);
    let mut template = OPERATOR.pod(container);
    template["spec"]["restartPolicy"] = "Never".into();
    // The next run is the retry. A run that hangs, or whose pod cannot start, must not hold it up for good.
    let job = json!({"backoffLimit": 0, "activeDeadlineSeconds": 900, "template": template});
    let spec = json!({
        "schedule": setting("once.schedule"),
        "concurrencyPolicy": "Forbid",
        "successfulJobsHistoryLimit": 1,
        "failedJobsHistoryLimit": 1,
        "jobTemplate": {"metadata": {"labels": OPERATOR.labels()}, "spec": job},
    });
    OPERATOR.object("batch/v1", "CronJob", json!({"spec": spec}))
}

fn container() -> Value {
    let variable = |name: &str, value: Value| json!({"name": name, "value": value});
    let image = |name: &str, field: &str| variable(name, setting(&format!("defaultImages.{field}")));
    let mut env = vec![variable(AGENT_IMAGE, json!(Placeholder::Image)), image(POSTGRES_IMAGE, "postgres")];
    env.extend(MAJORS.rev().map(|major| image(&image_variable(major), &format!("postgres{major}"))));
    env.extend([
        image(POOLER_IMAGE, "pooler"),
        variable("HOWDAH_CONCURRENCY", json!(Placeholder::Digits("concurrency".into()))),
        namespaces_variable(),
        when("clusterDomain", variable("HOWDAH_CLUSTER_DOMAIN", setting("clusterDomain"))),
    ]);
    OPERATOR.container(env)
}

/// No selector can name the API server, so the way out is left alone until the user says where that is.
fn network_policy() -> Value {
    let port = |port: u16| json!([{"protocol": "TCP", "port": port}]);
    let instances = json!({"app.kubernetes.io/managed-by": NAME, "app.kubernetes.io/component": "database"});
    let agents = json!({
        "ports": port(AGENT_PORT), "to": [{"namespaceSelector": {}, "podSelector": {"matchLabels": instances}}],
    });
    let egress = "networkPolicy.egress";
    let spec = json!({
        "podSelector": {"matchLabels": OPERATOR.labels()},
        "policyTypes": ["Ingress", when(egress, json!("Egress"))],
        "ingress": unless(ONCE, json!([{"ports": port(HTTP_PORT), "from": optional("networkPolicy.scrapers")}])),
        "egress": when(egress, json!([agents, entries(egress)])),
    });
    OPERATOR.object("networking.k8s.io/v1", "NetworkPolicy", json!({"spec": spec}))
}

fn pod_monitor() -> Value {
    let name = "howdah-operator";
    let spec = json!({
        "selector": {"matchLabels": OPERATOR.labels()},
        "podMetricsEndpoints": [{
            "port": PORT_NAME,
            "interval": setting("podMonitor.interval"),
            // The label `namespace` of a cluster's series is the cluster's, and not the operator's.
            "honorLabels": true,
            "relabelings": [{"action": "replace", "targetLabel": "job", "replacement": name}],
        }],
    });
    let mut monitor = OPERATOR.object("monitoring.coreos.com/v1", "PodMonitor", json!({"spec": spec}));
    monitor["metadata"]["name"] = name.into();
    monitor["metadata"]["labels"] = merged(OPERATOR.labels(), "podMonitor.labels");
    monitor
}
