//! What the Kubernetes cluster and the namespace offer a pod, and demand of it.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{LimitRangeItem, Node, NodeSelectorRequirement, PodSpec, Taint, Toleration};

use super::labels::ZONE_LABEL;

/// On a namespace, such as `1000650000/10000`.
const OPENSHIFT_USERS: &str = "openshift.io/sa.scc.uid-range";
/// Autoscalers taint a node that they are about to drain, and do not cordon it.
const LEAVING_TAINTS: [&str; 2] = ["karpenter.sh/disrupted", "ToBeDeletedByClusterAutoscaler"];

#[derive(Clone, Default)]
pub struct Platform {
    /// Empty for an operator that may not read Nodes.
    pub nodes: Arc<BTreeMap<String, NodeFacts>>,
    /// Of all the namespace's LimitRanges.
    pub limits: Vec<LimitRangeItem>,
    /// The first UID that OpenShift allows in the namespace. It is read only until the status has one for good.
    pub assigned_user: Option<i64>,
}

pub fn assigned_user(namespace_annotations: &BTreeMap<String, String>) -> Option<i64> {
    namespace_annotations.get(OPENSHIFT_USERS)?.split(['/', '-']).next()?.trim().parse().ok().filter(|user| *user > 0)
}

/// The part of a Node that seldom changes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeFacts {
    labels: BTreeMap<String, String>,
    taints: Vec<Taint>,
    /// Or about to be removed by an autoscaler.
    pub is_cordoned: bool,
    pub ready_since: Option<Timestamp>,
}

impl NodeFacts {
    pub fn of(node: Node) -> Self {
        let spec = node.spec.unwrap_or_default();
        let taints = spec.taints.unwrap_or_default();
        let mut conditions = node.status.and_then(|status| status.conditions).into_iter().flatten();
        let ready = conditions.find(|condition| condition.type_ == "Ready" && condition.status == "True");
        Self {
            labels: node.metadata.labels.unwrap_or_default(),
            is_cordoned: spec.unschedulable == Some(true)
                || taints.iter().any(|taint| LEAVING_TAINTS.contains(&&*taint.key)),
            taints,
            ready_since: ready.and_then(|ready| ready.last_transition_time).map(|time| time.0),
        }
    }

    pub fn zone(&self) -> Option<&String> {
        self.labels.get(ZONE_LABEL)
    }

    /// As far as labels and taints tell. Only the scheduler knows whether there is room.
    pub fn admits(&self, pod: &PodSpec) -> bool {
        let is_tolerated = |taint: &Taint| {
            taint.effect == "PreferNoSchedule"
                || pod.tolerations.iter().flatten().any(|toleration| tolerates(toleration, taint))
        };
        let affinity = pod.affinity.as_ref().and_then(|affinity| affinity.node_affinity.as_ref());
        let required =
            affinity.and_then(|affinity| affinity.required_during_scheduling_ignored_during_execution.as_ref());
        let has_affinity = required.is_none_or(|required| {
            let mut terms = required.node_selector_terms.iter();
            terms.any(|term| term.match_expressions.iter().flatten().all(|requirement| self.meets(requirement)))
        });
        let is_selected = pod.node_selector.iter().flatten().all(|(name, value)| self.labels.get(name) == Some(value));
        !self.is_cordoned
            && self.ready_since.is_some()
            && self.taints.iter().all(is_tolerated)
            && is_selected
            && has_affinity
    }

    fn meets(&self, requirement: &NodeSelectorRequirement) -> bool {
        let (label, values) = (self.labels.get(&requirement.key), requirement.values.as_deref().unwrap_or_default());
        let number = |text: Option<&String>| text?.parse::<i64>().ok();
        let numbers = number(label).zip(number(values.first()));
        match requirement.operator.as_str() {
            "In" => label.is_some_and(|label| values.contains(label)),
            "NotIn" => label.is_none_or(|label| !values.contains(label)),
            "Exists" => label.is_some(),
            "DoesNotExist" => label.is_none(),
            "Gt" => numbers.is_some_and(|(has, bound)| has > bound),
            "Lt" => numbers.is_some_and(|(has, bound)| has < bound),
            _ => false,
        }
    }
}

/// An empty key or effect stands for all.
fn tolerates(toleration: &Toleration, taint: &Taint) -> bool {
    let covers =
        |given: &Option<String>, text: &str| given.as_deref().is_none_or(|given| given.is_empty() || given == text);
    let has_value = toleration.operator.as_deref() == Some("Exists")
        || toleration.value.as_deref().unwrap_or_default() == taint.value.as_deref().unwrap_or_default();
    covers(&toleration.key, &taint.key) && covers(&toleration.effect, &taint.effect) && has_value
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn node(spec: Value) -> NodeFacts {
        let ready = json!({"type": "Ready", "status": "True", "lastTransitionTime": "2030-01-01T00:00:00Z"});
        let node = json!({"metadata": {"labels": {"disks": "2"}}, "spec": spec, "status": {"conditions": [ready]}});
        NodeFacts::of(serde_json::from_value(node).unwrap())
    }

    #[test]
    fn a_node_admits_a_pod_by_its_taints_and_labels() {
        let taint = |key: &str, effect: &str| json!({"taints": [{"key": key, "value": "db", "effect": effect}]});
        let affinity = |operator: &str, value: &str| {
            let terms = json!([{"matchExpressions": [{"key": "disks", "operator": operator, "values": [value]}]}]);
            let required = json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}});
            json!({"affinity": {"nodeAffinity": required}})
        };
        let (any, all) = (json!({}), json!({"tolerations": [{"operator": "Exists"}]}));
        for (spec, pod, admits) in [
            (any.clone(), any.clone(), true),
            (json!({"unschedulable": true}), all.clone(), false),
            (taint("karpenter.sh/disrupted", "NoSchedule"), all.clone(), false),
            (taint("pool", "NoSchedule"), any.clone(), false),
            (taint("pool", "PreferNoSchedule"), any.clone(), true),
            (taint("pool", "NoSchedule"), all, true),
            (taint("pool", "NoSchedule"), json!({"tolerations": [{"key": "pool", "value": "db"}]}), true),
            (taint("pool", "NoSchedule"), json!({"tolerations": [{"key": "pool", "value": "web"}]}), false),
            (any.clone(), json!({"nodeSelector": {"disks": "3"}}), false),
            (any.clone(), affinity("In", "2"), true),
            (any.clone(), affinity("NotIn", "2"), false),
            (any.clone(), affinity("Gt", "1"), true),
            (any.clone(), affinity("Lt", "1"), false),
        ] {
            assert_eq!(
                node(spec.clone()).admits(&serde_json::from_value(pod.clone()).unwrap()),
                admits,
                "{spec} {pod}"
            );
        }
    }

    #[test]
    fn openshift_writes_its_range_in_two_ways() {
        for (range, user) in
            [("1000650000/10000", Some(1_000_650_000)), ("500-599", Some(500)), ("0/9", None), ("", None)]
        {
            assert_eq!(assigned_user(&[(OPENSHIFT_USERS.to_owned(), range.to_owned())].into()), user, "{range}");
        }
    }
}
