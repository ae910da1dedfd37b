//! Whether anything keeps the clusters' status true.

use howdah_contract::operator::POD_LABELS;
use serde_json::Value;

use crate::kubectl::{Kubectl, Object};

/// The namespace of an operator that has no ready pod, if no other has one. Whoever may not see it is told nothing.
pub async fn down_in(kubectl: &Kubectl) -> Option<String> {
    let selector = format!("--selector={}", POD_LABELS.map(|(name, value)| format!("{name}={value}")).join(","));
    all_down(&kubectl.get(&["deployments", "--all-namespaces", &selector]).await.ok()?)
}

fn all_down(deployments: &[Value]) -> Option<String> {
    let is_up = |deployment: &Value| deployment["status"]["readyReplicas"].as_u64() > Some(0);
    deployments
        .first()
        .filter(|_| !deployments.iter().any(is_up))
        .map(|first| first.text("/metadata/namespace").to_owned())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_operator_that_is_only_run_by_hand_is_not_down() {
        let with = |status| json!({"metadata": {"namespace": "ops"}, "status": status});
        let (idle, ready) = (with(json!({})), with(json!({"readyReplicas": 1})));
        assert_eq!(
            [all_down(&[]), all_down(&[idle.clone(), ready]), all_down(&[idle])],
            [None, None, Some("ops".to_owned())]
        );
    }
}
