//! Findings about where the cluster runs, and what would be left of it after a mishap.

use std::collections::BTreeMap;

use anyhow::Result;
use howdah_crds::status::ConditionType;
use howdah_crds::text::given;
use serde_json::Value;

use super::{Check, Finding, Severity, resetter};
use crate::kubectl::{Kubectl, Object};
use crate::operator;
use crate::output::listed;
use crate::snapshot::Snapshot;

/// On the Secret of a backup key: a person says that there is a copy outside Kubernetes.
const COPY_ANNOTATION: &str = "howdah.dev/copy-kept";
/// What makes a Secret from a source outside the namespace.
const KEEPERS: [&str; 5] = ["ExternalSecret", "SealedSecret", "SopsSecret", "VaultStaticSecret", "OnePasswordItem"];

pub async fn examine(kubectl: &Kubectl, snapshot: &Snapshot) -> Vec<Finding> {
    let resetter = resetter::examine(kubectl, &snapshot.namespace);
    let (volumes, key, resetter, down_in) =
        tokio::join!(volumes(kubectl, snapshot), key(kubectl, snapshot), resetter, operator::down_in(kubectl));
    let mut findings = [conditions(snapshot), shared_nodes(snapshot)].concat();
    findings.extend(down_in.map(|home| {
        let problem = "The operator does not run. Failover and scheduled backups go on, but edits wait, and nothing \
                       reports a lost instance or a failing archive.";
        Check::Health.finds(
            Severity::Warning,
            problem,
            format!("See `kubectl --namespace {home} get deployments,pods`."),
        )
    }));
    for (what, found) in [("the PersistentVolumes", volumes), ("the backup key", key), ("the resetter", resetter)] {
        findings.extend(found.unwrap_or_else(|error| vec![Finding::unchecked(what, error)]));
    }
    findings
}

fn conditions(snapshot: &Snapshot) -> Vec<Finding> {
    use ConditionType::{Archiving, BackedUp, DiskLow, Healthy, Ready, SlotsAtRisk, Stalled};
    use Severity::{Critical, Warning};
    let (cluster, awake) = (&snapshot.name, !snapshot.spec.hibernate);
    let logs = format!("See `kubectl howdah status {cluster}` and `kubectl howdah logs {cluster}`.");
    let is_false = |kind| awake && snapshot.status.condition(kind).is_some_and(|condition| condition.status == "False");
    let pause = "The cluster is paused: edits wait, and its certificates are not renewed.";
    let mut findings =
        Vec::from_iter(snapshot.how_to_resume().map(|advice| Check::Health.finds(Warning, pause, advice)));
    // Where the operator's message has the remedy, there is no other.
    let mut add = |applies: bool, kind, check: Check, severity, problem: &str, remedy: Option<&str>| {
        let message = snapshot.message(kind);
        findings.extend(applies.then(|| match remedy {
            Some(remedy) => check.finds(severity, format!("{problem} {message}"), remedy),
            None => check.finds(severity, problem, message),
        }));
    };
    add(snapshot.status.is(Stalled), Stalled, Check::Health, Critical, "The operator needs a person to act.", None);
    add(is_false(Ready), Ready, Check::Health, Critical, "The cluster takes no writes.", Some(&logs));
    add(
        is_false(Healthy) && !is_false(Ready),
        Healthy,
        Check::Health,
        Warning,
        "The cluster is not healthy.",
        Some(&logs),
    );
    let fullness = if snapshot.reason(DiskLow) == "Full" { Critical } else { Warning };
    add(snapshot.status.is(DiskLow), DiskLow, Check::Disk, fullness, "A volume is short of room.", None);
    add(snapshot.status.is(SlotsAtRisk), SlotsAtRisk, Check::Slot, Warning, "A logical slot is at risk.", None);
    if snapshot.spec.backup.is_none() {
        let problem = "There are no backups. Replication is no defence against a mistaken DROP TABLE.";
        let remedy = format!("Set spec.backup.repository to a bucket, with `kubectl edit pgc {cluster}`.");
        findings.push(Check::Backups.finds(Critical, problem, remedy));
    } else {
        let remedy =
            "Fix spec.backup.repository, its Secrets or the store. WAL is kept meanwhile, as far as there is room.";
        add(
            is_false(Archiving),
            Archiving,
            Check::Backups,
            Critical,
            "WAL does not reach the repository.",
            Some(remedy),
        );
        let remedy = format!(
            "See `kubectl howdah backups {cluster}`, fix the cause, and run `kubectl howdah backup {cluster}`."
        );
        let has_window = snapshot.status.backup.as_ref().is_some_and(|backup| backup.restorable_from.is_some());
        let severity = if has_window { Warning } else { Critical };
        add(
            awake && !snapshot.status.is(BackedUp),
            BackedUp,
            Check::Backups,
            severity,
            "The backups are not in order.",
            Some(&remedy),
        );
        let hindrance = snapshot.status.backup.as_ref().and_then(|backup| backup.retention_error.as_ref());
        findings
            .extend(hindrance.map(|why| Check::Backups.finds(Warning, "Retention frees no space.", format!("{why}."))));
    }
    findings
}

fn shared_nodes(snapshot: &Snapshot) -> Vec<Finding> {
    let mut nodes = BTreeMap::<&str, Vec<&str>>::new();
    for (instance, node) in
        snapshot.instances().into_iter().filter_map(|instance| Some((instance, snapshot.node(instance)?)))
    {
        nodes.entry(node).or_default().push(instance);
    }
    let finding = |(node, instances): (&str, Vec<&str>)| {
        let standby = instances.iter().rfind(|instance| !snapshot.leads(instance)).filter(|_| instances.len() > 1)?;
        Some(Check::SharedNode.finds(
            Severity::Warning,
            format!("The node {node} runs {}, and its loss would take them all.", listed(&instances)),
            format!(
                "Add or free a node. If no standby then moves there by itself, run `kubectl howdah rebuild {standby}`."
            ),
        ))
    };
    nodes.into_iter().filter_map(finding).collect()
}

async fn volumes(kubectl: &Kubectl, snapshot: &Snapshot) -> Result<Vec<Finding>> {
    let repository = snapshot.spec.backup.as_ref().and_then(|backup| given(&backup.repository.volume_claim));
    let repository: Option<Value> = if let Some(claim) = repository { kubectl.find("pvc", claim).await? } else { None };
    let claims = snapshot.instances().into_iter().flat_map(|instance| snapshot.claims(instance)).chain(&repository);
    let names: Vec<&str> = claims.map(|claim| claim.text("/spec/volumeName")).filter(|name| !name.is_empty()).collect();
    let volumes = if names.is_empty() { Vec::new() } else { kubectl.get(&[&["pv"], &names[..]].concat()).await? };
    Ok(vanishing(snapshot, repository.as_ref().map(Value::name), &volumes))
}

/// `repository` is the claim that holds the backups.
fn vanishing(snapshot: &Snapshot, repository: Option<&str>, volumes: &[Value]) -> Vec<Finding> {
    let doomed = volumes.iter().filter(|volume| volume.text("/spec/persistentVolumeReclaimPolicy") != "Retain");
    let (backups, data): (Vec<&Value>, Vec<&Value>) =
        doomed.partition(|volume| Some(volume.text("/spec/claimRef/name")) == repository);
    let is_backed_up = snapshot.spec.backup.is_some() && backups.is_empty();
    let finding = |volumes: &[&Value], what: &str, severity| {
        let claims = listed(volumes.iter().map(|volume| volume.text("/spec/claimRef/name")));
        let names = volumes.iter().map(|volume| volume.name()).collect::<Vec<_>>().join(" ");
        let problem =
            format!("Deleting the namespace would erase {what}: the reclaim policy of {claims} is not Retain.");
        let remedy = format!(
            "Use a StorageClass that retains, and for now: kubectl patch pv {names} -p \
             '{{\"spec\":{{\"persistentVolumeReclaimPolicy\":\"Retain\"}}}}'"
        );
        (!volumes.is_empty()).then(|| Check::Volumes.finds(severity, problem, remedy))
    };
    let data = finding(&data, "the data", if is_backed_up { Severity::Advice } else { Severity::Warning });
    data.into_iter().chain(finding(&backups, "the backups", Severity::Warning)).collect()
}

async fn key(kubectl: &Kubectl, snapshot: &Snapshot) -> Result<Vec<Finding>> {
    let secret = snapshot.spec.backup.as_ref().and_then(|backup| given(&backup.repository.encryption_secret));
    let Some(name) = secret else { return Ok(Vec::new()) };
    // The key itself never leaves kubectl.
    let marks = format!(
        "--output=jsonpath={{.metadata.name}} {{.metadata.ownerReferences[*].kind}}/{{.metadata.annotations.{}}}",
        COPY_ANNOTATION.replace('.', "\\.")
    );
    let marks = kubectl.command(["get", &format!("secret/{name}"), "--ignore-not-found", &marks]).output().await?;
    Ok(Vec::from_iter(lonely_key(name, &marks)))
}

/// `marks` is `NAME OWNERS/ANNOTATION`, or empty if there is no such Secret.
fn lonely_key(name: &str, marks: &str) -> Option<Finding> {
    let Some((owners, annotation)) = marks.split_once('/') else {
        let problem = format!("The Secret {name} is missing, and no backup can be restored without its key.");
        return Some(Check::BackupKey.finds(Severity::Critical, problem, "Create it again from your copy."));
    };
    let is_kept = !["", "false"].contains(&annotation.trim()) || owners.split(' ').any(|kind| KEEPERS.contains(&kind));
    (!is_kept).then(|| {
        Check::BackupKey.finds(
            Severity::Warning,
            format!(
                "The key in the Secret {name} would go with the namespace, and no backup can be restored without it."
            ),
            format!(
                "Keep a copy outside Kubernetes, and then say so: kubectl annotate secret {name} {COPY_ANNOTATION}=true"
            ),
        )
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::snapshot::sample::healthy;

    fn backed_up() -> Snapshot {
        let mut snapshot = healthy().saying("BackedUp", true, "Restorable", "");
        snapshot.spec.backup = serde_json::from_value(json!({"repository": {"volumeClaim": "vault"}})).unwrap();
        snapshot
    }

    fn kinds(findings: impl IntoIterator<Item = Finding>) -> String {
        listed(findings.into_iter().map(|finding| format!("{:?} {:?}", finding.severity, finding.check)))
    }

    #[test]
    fn each_bad_condition_is_one_finding() {
        let cases = [
            (backed_up(), ""),
            (healthy(), "Critical Backups"),
            (backed_up().paused(), "Warning Health"),
            (backed_up().saying("BackedUp", false, "NoBackup", ""), "Critical Backups"),
            (backed_up().saying("Archiving", false, "Failing", ""), "Critical Backups"),
            (backed_up().saying("Healthy", false, "", ""), "Warning Health"),
            (backed_up().saying("Healthy", false, "", "").saying("Ready", false, "", ""), "Critical Health"),
            (backed_up().saying("DiskLow", true, "NearlyFull", ""), "Warning Disk"),
            (backed_up().saying("DiskLow", true, "Full", ""), "Critical Disk"),
        ];
        cases.into_iter().for_each(|(snapshot, expected)| assert_eq!(kinds(conditions(&snapshot)), expected));
    }

    #[test]
    fn volumes_that_would_vanish_matter_less_if_the_backups_would_not() {
        let volume =
            |claim, policy| json!({"spec": {"claimRef": {"name": claim}, "persistentVolumeReclaimPolicy": policy}});
        let found = |data, backups| {
            kinds(vanishing(&backed_up(), Some("vault"), &[volume("shop-1", data), volume("vault", backups)]))
        };
        assert_eq!(found("Retain", "Retain"), "");
        assert_eq!(found("Delete", "Retain"), "Advice Volumes");
        assert_eq!(found("Delete", "Delete"), "Warning Volumes, Warning Volumes");
    }

    #[test]
    fn a_key_is_safe_if_it_comes_from_outside_or_has_a_copy() {
        let marks = ["", "key /", "key Deployment/false", "key ExternalSecret/", "key /in the safe"];
        let expected = ["Critical BackupKey", "Warning BackupKey", "Warning BackupKey", "", ""];
        assert_eq!(marks.map(|marks| kinds(lonely_key("key", marks))), expected);
    }
}
