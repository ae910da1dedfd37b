//! Whether anything ends the connections to a pod whose node is lost.

use anyhow::Result;
use serde_json::Value;

use super::{Check, Finding, Severity};
use crate::kubectl::{Kubectl, Object};

const LABELS: &str = "--selector=app.kubernetes.io/name=howdah,app.kubernetes.io/component=resetter";
const EFFECT: &str = "When a node is lost, open connections to it hang for minutes after the failover.";
const TIMEOUTS: &str = "give every client timeouts, as the Secret's key libpq-uri has";

pub async fn examine(kubectl: &Kubectl, namespace: &str) -> Result<Vec<Finding>> {
    let system = kubectl.within("kube-system");
    let (sets, maps) = tokio::try_join!(
        kubectl.get(&["daemonsets", "--all-namespaces", LABELS]),
        system.get(&["configmaps", "cilium-config", "kube-proxy", "kube-proxy-config"]),
    )?;
    Ok(Vec::from_iter(bypassed(&maps).or_else(|| missing(&sets, namespace))))
}

/// The resetter works on the connections that netfilter routes.
fn bypassed(maps: &[Value]) -> Option<Finding> {
    let texts = || maps.iter().flat_map(|map| map["data"].as_object()).flatten();
    let is_on = |(key, value): (&String, &Value)| {
        ["kube-proxy-replacement", "bpf-lb-sock"].contains(&key.as_str()) && value == "true"
    };
    let is_ipvs = |line: &str| line.strip_prefix("mode:").is_some_and(|mode| mode.contains("ipvs"));
    let (router, remedy) = if texts().any(is_on) {
        ("Cilium", format!("To have them end sooner, {TIMEOUTS}."))
    } else if texts().filter_map(|(_, text)| text.as_str()).flat_map(str::lines).any(is_ipvs) {
        ("IPVS", format!("Move kube-proxy to its mode nftables or iptables, or {TIMEOUTS}."))
    } else {
        return None;
    };
    let problem = format!("{router} routes the Services, where the resetter cannot act. {EFFECT}");
    Some(Check::Resetter.finds(Severity::Warning, problem, remedy))
}

fn serves(set: &Value, namespace: &str) -> bool {
    let variables = set["spec"]["template"]["spec"]["containers"][0]["env"].as_array().into_iter().flatten();
    let mut named = variables.filter(|variable| variable["name"] == "HOWDAH_NAMESPACES");
    named.all(|variable| variable.text("/value").split(',').any(|name| name == namespace))
}

fn missing(sets: &[Value], namespace: &str) -> Option<Finding> {
    let Some(set) = sets.iter().find(|set| serves(set, namespace)) else {
        let remedy = format!("Install Howdah with its resetter, or {TIMEOUTS}.");
        return Some(Check::Resetter.finds(Severity::Warning, format!("No resetter is installed. {EFFECT}"), remedy));
    };
    let count = |field: &str| set["status"][field].as_u64().unwrap_or(0);
    let [ready, made, wanted] = ["numberReady", "currentNumberScheduled", "desiredNumberScheduled"].map(count);
    let home = set.text("/metadata/namespace");
    if (1..wanted).contains(&ready) && made >= wanted {
        let problem =
            format!("The resetter is ready on {ready} of {wanted} nodes. That is no matter where a node is down.");
        let remedy = format!("If all are up, see `kubectl --namespace {home} get pods --output wide`.");
        return Some(Check::Resetter.finds(Severity::Advice, problem, remedy));
    }
    let problem = format!("The resetter runs on {ready} of {wanted} nodes. {EFFECT}");
    let remedy = format!(
        "Its pods need hostNetwork, NET_ADMIN and NET_RAW, and so the Pod Security standard `privileged` in {home}. \
         See `kubectl --namespace {home} describe daemonset {}`.",
        set.name()
    );
    (ready < wanted.max(1)).then(|| Check::Resetter.finds(Severity::Warning, problem, remedy))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn first_words(finding: Option<Finding>) -> String {
        finding.and_then(|finding| Some(finding.problem.split_once(['.', ','])?.0.to_owned())).unwrap_or_default()
    }

    #[test]
    fn a_resetter_must_serve_the_namespace_and_run_on_every_node() {
        let found = |ready: u32, env: Value| {
            let spec = json!({"template": {"spec": {"containers": [{"env": env}]}}});
            let set = json!({"spec": spec, "status": {"numberReady": ready, "currentNumberScheduled": 3, "desiredNumberScheduled": 3}});
            first_words(missing(&[set], "sales"))
        };
        let only = |names: &str| json!([{"name": "HOWDAH_NAMESPACES", "value": names}]);
        assert_eq!([found(3, json!([])), found(3, only("billing,sales"))], ["", ""]);
        assert_eq!(found(3, only("billing")), "No resetter is installed");
        assert_eq!(found(0, json!([])), "The resetter runs on 0 of 3 nodes");
        assert_eq!(found(2, json!([])), "The resetter is ready on 2 of 3 nodes");
    }

    #[test]
    fn cilium_and_ipvs_get_round_it() {
        let found = |data: Value| first_words(bypassed(&[json!({"data": data})]));
        assert_eq!(found(json!({"kube-proxy-replacement": "true"})), "Cilium routes the Services");
        assert_eq!(
            found(json!({"config.conf": "ipvs:\n  strictARP: true\nmode: \"ipvs\"\n"})),
            "IPVS routes the Services"
        );
        assert_eq!(
            found(json!({"kube-proxy-replacement": "false", "config": "ipvs:\n  scheduler: rr\nmode: nftables"})),
            ""
        );
    }
}
