//! The files in `deploy/monitoring`, and their manual. They are compiled in, since the tests give up root.

use serde_json::Value;

pub const MANUAL: &str = include_str!("../../../../docs/reference/metrics.md");
const RUNBOOK: &str = include_str!("../../../../docs/tasks/alerts.md");

fn parse(text: &str) -> Value {
    serde_yaml_ng::from_str(text).unwrap()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

pub fn text<'a>(object: &'a Value, key: &str) -> &'a str {
    object[key].as_str().unwrap_or_else(|| panic!("{object} has no {key}"))
}

pub fn alerts() -> Vec<Value> {
    let rules = parse(include_str!("../../../../deploy/monitoring/alerts.yaml"));
    items(&rules["spec"]["groups"]).flat_map(|group| items(&group["rules"])).cloned().collect()
}

/// The PodMonitor's, in Prometheus's own spelling.
pub fn relabelings() -> Value {
    let monitor = include_str!("../../../../deploy/monitoring/pod-monitor.yaml");
    let monitor = parse(&monitor.replace("targetLabel", "target_label").replace("sourceLabels", "source_labels"));
    monitor["spec"]["podMetricsEndpoints"][0]["relabelings"].clone()
}

fn dashboard() -> Value {
    serde_json::from_str(include_str!("../../../../deploy/monitoring/dashboard.json")).unwrap()
}

/// Each variable's name, and the selector and the label that its values come from.
pub fn variables() -> Vec<[String; 3]> {
    let read = |variable: &Value| {
        let arguments = text(variable, "query").strip_prefix("label_values(").unwrap().strip_suffix(')').unwrap();
        let (selector, label) = arguments.rsplit_once(", ").unwrap();
        [text(variable, "name"), selector, label].map(str::to_owned)
    };
    items(&dashboard()["templating"]["list"]).filter(|variable| variable["type"] == "query").map(read).collect()
}

/// The queries of all panels.
pub fn targets() -> Vec<Value> {
    items(&dashboard()["panels"]).flat_map(|panel| items(&panel["targets"])).cloned().collect()
}

#[test]
fn every_alert_has_its_entry_in_the_runbook_and_every_entry_its_alert() {
    let alerts = alerts();
    let entries = RUNBOOK.split("\n## ").skip(1);
    let entries: Vec<_> = entries.map(|entry| entry.split_once("\n\n").unwrap()).collect();
    let names: Vec<_> = alerts.iter().map(|alert| text(alert, "alert")).collect();
    assert_eq!(entries.iter().map(|(name, _)| *name).collect::<Vec<_>>(), names);
    for (alert, (name, entry)) in alerts.iter().zip(entries) {
        assert_eq!(alert["annotations"]["runbook"], format!("docs/tasks/alerts.md#{}", name.to_lowercase()));
        let wait = alert["for"].as_str().map_or("at once".to_owned(), |wait| format!("after {wait}"));
        let opening = format!("`{}`, {wait}.", text(&alert["labels"], "severity"));
        assert!(entry.starts_with(&opening), "the entry of {name} should begin with {opening}");
    }
}
