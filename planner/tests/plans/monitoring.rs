//! The PodMonitor against the pods that the operator makes.

use howdah_contract::pod::METRICS_PORT;
use howdah_planner::model::kind::Kind::{CronJob, Deployment, StatefulSet};
use serde_json::{Value, json};

use crate::world::World;

#[test]
fn the_pod_monitor_finds_the_instances_alone_and_the_labels_that_it_copies() {
    let monitor: Value = serde_yaml_ng::from_str(include_str!("../../../deploy/monitoring/pod-monitor.yaml")).unwrap();
    let (selector, endpoint) =
        (&monitor["spec"]["selector"]["matchLabels"], &monitor["spec"]["podMetricsEndpoints"][0]);
    let mut world = World::backed_up();
    world.edit_spec(json!({"pooler": {}}));
    world.settle();
    let instance = &world.get(StatefulSet, "shop-1")["spec"]["template"];
    let pooler = &world.get(Deployment, "shop-pooler")["spec"]["template"];
    let job = &world.get(CronJob, "shop-verify")["spec"]["jobTemplate"]["spec"]["template"];
    let labels = |pod: &Value| pod["metadata"]["labels"].as_object().unwrap().clone();
    let is_selected =
        |pod| selector.as_object().unwrap().iter().all(|(key, value)| labels(pod).get(key) == Some(value));
    assert_eq!([instance, pooler, job].map(is_selected), [true, false, false]);

    let ports = instance["spec"]["containers"][0]["ports"].as_array().unwrap();
    assert!(ports.contains(&json!({"name": endpoint["port"], "containerPort": METRICS_PORT})), "{ports:?}");

    let discovered =
        labels(instance).into_iter().map(|(key, _)| format!("pod_label_{}", key.replace(['.', '/', '-'], "_")));
    let discovered = discovered.chain(["namespace", "pod_name"].map(str::to_owned));
    let discovered: Vec<Value> = discovered.map(|name| format!("__meta_kubernetes_{name}").into()).collect();
    let sources = endpoint["relabelings"].as_array().unwrap().iter().filter_map(|it| it["sourceLabels"].as_array());
    sources.flatten().for_each(|source| assert!(discovered.contains(source), "{source}"));
}
