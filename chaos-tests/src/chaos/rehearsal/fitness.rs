//! Which faults suit a cluster that people depend on, and when it can take one.

use anyhow::{Result, bail, ensure};
use clap::ValueEnum;
use howdah_lab::api::Object;
use serde_json::Value;

use crate::chaos::fault::Fault;
use crate::cluster::{Record, pod_of};

/// What routine maintenance does to any cluster.
const ROUTINE: [Fault; 3] = [Fault::Switchover, Fault::DeletePod, Fault::EvictPod];

/// What a fault does to a user's cluster, if it can be rehearsed.
pub(super) fn effect(fault: Fault) -> Option<&'static str> {
    Some(match fault {
        Fault::Switchover => "asks the primary to hand over to a standby",
        Fault::DeletePod => "deletes the primary's pod",
        Fault::EvictPod => "evicts the primary's pod as a drain would, and cordons no node",
        Fault::KillPostgres => "CRASHES the primary's postgres with SIGKILL",
        Fault::DeleteVolume => "DELETES THE PRIMARY'S VOLUME CLAIM; the instance is then cloned from the new primary",
        _ => return None,
    })
}

/// The faults to draw from, given those that were named.
pub fn admit(named: Vec<Fault>) -> Result<Vec<Fault>> {
    let list = |faults: &[Fault], keep: &dyn Fn(Fault) -> bool| {
        faults.iter().filter(|fault| keep(**fault)).map(Fault::to_string).collect::<Vec<_>>().join(", ")
    };
    let refused = list(&named, &|fault| effect(fault).is_none());
    if !refused.is_empty() {
        let works = list(Fault::value_variants(), &|fault| effect(fault).is_some());
        bail!(
            "only the lab can take {refused}, which would touch more than this cluster's pods. On your own cluster these work: {works}"
        );
    }
    Ok(if named.is_empty() { ROUTINE.to_vec() } else { named })
}

/// Whether a cluster is of a kind that can take these faults.
pub(super) fn ensure_suitable(resource: &Value, faults: &[Fault]) -> Result<()> {
    let instances = resource["spec"]["instances"].as_u64().unwrap_or(0);
    ensure!(instances >= 2, "it has one instance, so nothing could take over");
    ensure!(
        instances >= 3 || !faults.contains(&Fault::DeleteVolume),
        "delete-volume would leave one copy of the data, so it needs 3 instances"
    );
    ensure!(resource.text("/metadata/deletionTimestamp").is_empty(), "it is being deleted");
    Ok(())
}

/// Whether the operator calls a cluster healthy.
pub(super) fn ensure_healthy(resource: &Value) -> Result<()> {
    for (name, wanted) in [("Stalled", false), ("Ready", true), ("Healthy", true)] {
        let why =
            resource.condition(name).map_or("it has no status; is the operator running?", |it| it.text("/message"));
        ensure!(resource.is(name) == wanted, "it is {}{name}: {why}", if wanted { "not " } else { "" });
    }
    let slots = resource.condition("SlotsAtRisk").map_or("", |it| it.text("/message"));
    ensure!(!resource.is("SlotsAtRisk"), "a logical replication slot is at risk: {slots}");
    Ok(())
}

/// Whether that status is up to date, as far as the record and the pods show.
pub(super) fn ensure_whole(resource: &Value, record: &Record, pods: &[Value]) -> Result<()> {
    ensure_healthy(resource)?;
    let current = resource["status"]["epoch"] == record.epoch && resource.text("/status/primary") == record.leader()?;
    ensure!(current, "its status is behind its leadership record; is the operator running?");
    ensure!(resource["spec"]["instances"] == record.voters.len(), "{} instances vote", record.voters.len());
    for name in record.voters.iter().map(|voter| pod_of(&voter.instance)) {
        let up =
            |pod: &Value| pod.name() == name && pod.is("Ready") && pod.text("/metadata/deletionTimestamp").is_empty();
        ensure!(pods.iter().any(up), "the pod {name} is not ready");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_harsh_fault_must_be_named_and_a_node_fault_is_refused() {
        assert_eq!(admit(vec![]).unwrap(), [Fault::Switchover, Fault::DeletePod, Fault::EvictPod]);
        assert_eq!(admit(vec![Fault::DeleteVolume]).unwrap(), [Fault::DeleteVolume]);
        let refusal = admit(vec![Fault::Switchover, Fault::Drain, Fault::StopOperator]).unwrap_err().to_string();
        assert!(refusal.contains("take drain, stop-operator,"), "{refusal}");
        assert!(refusal.ends_with("switchover, delete-pod, evict-pod, delete-volume, kill-postgres"), "{refusal}");
    }

    #[test]
    fn a_slot_that_a_failover_would_lose_forbids_one() {
        let with_slots = |status| {
            let conditions = [("Ready", "True"), ("Healthy", "True"), ("SlotsAtRisk", status)];
            let conditions = conditions.map(|(name, status)| json!({"type": name, "status": status}));
            ensure_healthy(&json!({"status": {"conditions": conditions}})).is_ok()
        };
        assert_eq!(["False", "True"].map(with_slots), [true, false]);
    }

    #[test]
    fn a_fault_needs_enough_instances() {
        let cases = [
            (1, Fault::DeletePod, false),
            (2, Fault::DeletePod, true),
            (2, Fault::DeleteVolume, false),
            (3, Fault::DeleteVolume, true),
        ];
        for (instances, fault, suits) in cases {
            assert_eq!(ensure_suitable(&json!({"spec": {"instances": instances}}), &[fault]).is_ok(), suits);
        }
    }

    #[test]
    fn a_stale_status_does_not_make_a_cluster_whole() {
        let condition = |name, status| json!({"type": name, "status": status});
        let member = |instance| json!({"instance": instance, "id": "x"});
        let pod = |name| json!({"metadata": {"name": name, "deletionTimestamp": ""}, "status": {"conditions": [condition("Ready", "True")]}});
        let conditions = [condition("Ready", "True"), condition("Healthy", "True"), condition("Stalled", "False")];
        let whole = json!([
            {"spec": {"instances": 2}, "status": {"epoch": 4, "primary": "a-1", "conditions": conditions}},
            {"epoch": 4, "primary": member("a-1"), "voters": [member("a-1"), member("a-2")], "copies": 2},
            [pod("a-1-0"), pod("a-2-0")],
        ]);
        let judge =
            |all: &Value| ensure_whole(&all[0], &serde_json::from_value(all[1].clone()).unwrap(), all.items("/2"));
        judge(&whole).unwrap();
        for (pointer, value) in [
            ("/0/status/conditions/1/status", json!("False")),
            ("/0/status/conditions/2/status", json!("True")),
            ("/1/epoch", json!(5)),
            ("/1/primary", json!(null)),
            ("/1/voters", json!([member("a-1")])),
            ("/2/1/metadata/deletionTimestamp", json!("now")),
            ("/2/1/status/conditions/0/status", json!("False")),
        ] {
            let mut broken = whole.clone();
            *broken.pointer_mut(pointer).unwrap() = value;
            assert!(judge(&broken).is_err(), "{pointer}");
        }
    }
}
