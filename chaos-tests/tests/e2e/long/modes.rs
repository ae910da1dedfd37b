//! The operator for named namespaces, and the one that runs once, each with the manifest that `howdah-operator` prints.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use howdah_chaos::backups::Repository;
use howdah_chaos::cluster::{Cluster, PATIENCE_SECONDS};
use howdah_lab::api::{Api, Kind, Object};
use howdah_lab::machine::audit::OPERATOR_ACCOUNT;
use howdah_lab::machine::{Lab, LoneApi, OPERATOR_LABELS, OPERATOR_NAMESPACE};
use howdah_lab::process::Run;
use howdah_lab::wait::until;
use serde_json::{Value, json};

use super::controller::see_a_repair;
use crate::harness::{alone, beside_others, built, spec};

fn program() -> PathBuf {
    built("howdah-operator")
}

async fn manifest(options: &[&str]) -> Result<String> {
    Run::new(program()).arg("manifest").args(options).output().await
}

async fn claims(cluster: &Cluster) -> Result<Vec<String>> {
    let claims = cluster.objects(Kind::CLAIM).await?;
    Ok(claims.iter().map(|it| format!("{} {}", it.name(), it.text("/status/capacity/storage"))).collect())
}

async fn wait_for_claims(cluster: &Cluster, wanted: &[&str]) -> Result<()> {
    until(&format!("the claims {wanted:?}"), PATIENCE_SECONDS, || async {
        let claims = claims(cluster).await?;
        ensure!(claims == wanted, "they are {claims:?}");
        Ok(())
    })
    .await
}

#[test]
fn with_roles_alone_the_named_namespaces_are_served_and_no_other() {
    alone(async |test| {
        let (lab, first, second, unnamed) =
            (&test.lab, test.namespace().await?, test.namespace().await?, test.namespace().await?);
        lab.installed_with(&["--namespaces", &format!("{},{}", first.name, second.name)], async || {
            let operator = lab.api_as(OPERATOR_NAMESPACE, "howdah").await?;
            assert!(operator.within(&unnamed.name).list(Kind::SECRET, "").await.is_err());
            assert!(operator.everywhere().list(Kind::NODE, "").await.is_err());

            let ignored = unnamed.apply_minimal().await?;
            let backup = json!({"repository": Repository::plain(&first)?.install(&first).await?});
            let fields = json!({"storage": {"size": "512Mi", "className": "xfs"}, "backup": backup});
            let shop = first.apply_cluster("shop", fields).await?;
            let fields = json!({"instances": 1, "storage": {"size": "512Mi"}, "onDelete": {"volumes": "Delete"}});
            let small = second.apply_cluster("shop", fields).await?;
            tokio::try_join!(shop.wait_healthy(), shop.first_backup(), small.wait_healthy())?;
            assert_eq!(shop.wait_for("FaultTolerant", true).await?, "Any one node can be lost.");

            // Volumes grow in place where their class allows it, and are replaced where it does not.
            for cluster in [&shop, &small] {
                cluster.edit(json!({"storage": {"size": "1Gi"}})).await?;
            }
            wait_for_claims(&shop, &["shop-1 1Gi", "shop-2 1Gi", "shop-3 1Gi"]).await?;
            wait_for_claims(&small, &["shop-11 1Gi"]).await?;
            let standby = shop.wait_healthy().await?.standbys()[0].instance.clone();
            shop.replace_pod(&standby).await?;
            shop.wait_healthy().await?;
            small.api().delete(Kind::CLUSTER, "shop").await?;
            wait_for_claims(&small, &[]).await?;

            let logs = lab.kubectl().words("logs --tail -1 --namespace").args([
                OPERATOR_NAMESPACE,
                "--selector",
                OPERATOR_LABELS,
            ]);
            let log = logs.output().await?;
            let refusals: Vec<&str> = log.lines().filter(|line| line.contains("forbidden")).collect();
            assert!(log.contains("created StatefulSet") && refusals.is_empty(), "{refusals:#?}");
            assert!(shop.api().list(Kind::EVENT, "").await?.iter().all(|event| event["reason"] != "NodeLost"));
            assert!(ignored.resource().await?["status"].is_null());
            ignored.api().delete(Kind::CLUSTER, "shop").await?;

            // A namespace that it can no longer read holds up no other.
            second.kubectl().args(["delete", "rolebindings", "--selector", OPERATOR_LABELS]).done().await?;
            lab.restart_operator().await?;
            see_a_repair(&shop).await?;
            assert!(lab.leaders_metrics().await?.get("unlisted_watches") > Some(0.0));
            Ok(())
        })
        .await
    });
}

/// Returns whether its claim is deleted too.
async fn delete_a_cluster(api: &Api, name: &str, deletion: Run) -> Result<bool> {
    let fields = spec(json!({"instances": 1, "onDelete": {"volumes": "Delete"}}));
    api.create(Kind::CLUSTER, json!({"metadata": {"name": name}, "spec": fields})).await?;
    let claim = format!("{name}-1");
    until("a claim and a finalizer", PATIENCE_SECONDS, || async {
        ensure!(!api.get(Kind::CLUSTER, name).await?.items("/metadata/finalizers").is_empty());
        api.get(Kind::CLAIM, &claim).await
    })
    .await?;
    deletion.done().await?;
    Ok(!api.get(Kind::CLAIM, &claim).await?.text("/metadata/deletionTimestamp").is_empty())
}

#[test]
fn with_roles_alone_the_deletion_of_a_namespace_or_the_crd_is_not_taken_for_that_of_a_cluster() {
    beside_others(async |_| {
        let lone = LoneApi::start().await?;
        for name in ["a", "b"] {
            lone.api.create(Kind::NAMESPACE, json!({"metadata": {"name": name}})).await?;
        }
        lone.install(&manifest(&["--namespaces", "a,b"]).await?).await?;
        let _operator = lone.run_operator(&program()).await?;
        let (a, b, delete) =
            (lone.api.within("a"), lone.api.within("b"), |what| lone.kubectl().arg("delete").words(what));
        assert!(delete_a_cluster(&a, "alone", delete("pgc alone --namespace a")).await?);
        // No controller empties the namespace here, so the test goes on as that would.
        assert!(!delete_a_cluster(&b, "tenant", delete("namespace/b pgc/tenant --namespace b --wait=false")).await?);
        until("the cluster to go", PATIENCE_SECONDS, || b.ensure_absent(Kind::CLUSTER, "tenant")).await?;
        assert_eq!(b.get(Kind::CLAIM, "tenant-1").await?.text("/metadata/deletionTimestamp"), "");
        lone.kubectl().words("label crd postgresclusters.howdah.dev howdah.dev/protected-").done().await?;
        assert!(!delete_a_cluster(&a, "last", delete("crd postgresclusters.howdah.dev")).await?);
        Ok(())
    });
}

/// Starts the CronJob's Job, and returns whether it succeeds.
async fn run_once(lab: &Lab, name: &str) -> Result<bool> {
    lab.kubectl().words("create job --from cronjob/howdah --namespace").args([OPERATOR_NAMESPACE, name]).done().await?;
    until(&format!("the run {name} to end"), 2 * PATIENCE_SECONDS, || async {
        let job: Value = lab.api.within(OPERATOR_NAMESPACE).get(Kind::JOB, name).await?;
        ensure!(job.is("Complete") || job.is("Failed"), "{}", job["status"]);
        Ok(job.is("Complete"))
    })
    .await
}

#[test]
fn one_run_brings_a_cluster_to_its_spec_and_the_next_writes_nothing() {
    alone(async |test| {
        let (lab, namespace) = (&test.lab, test.namespace().await?);
        lab.installed_with(&["--once", "--schedule", "0 0 29 2 *"], async || {
            let shop = namespace.apply_cluster("shop", spec(json!({"instances": 2}))).await?;
            let invalid = spec(json!({"postgres": {"parameters": {"port": 1}}}));
            let stalled = namespace.apply_cluster("stalled", invalid).await?;
            assert!(run_once(lab, "create").await?);
            assert!(shop.resource().await?.is("Healthy") && stalled.resource().await?.is("Stalled"));

            let mark = lab.audit_mark().await?;
            assert!(run_once(lab, "rest").await?);
            let mut writes = lab.writes_since(mark).await?;
            writes.retain(|it| it.account == OPERATOR_ACCOUNT && it.path.contains(&format!("/{}/", namespace.name)));
            assert!(writes.is_empty(), "{writes:#?}");

            // The agents need no operator for this, and the next run catches up with them.
            let candidate = shop.record().await?.standbys()[0].instance.clone();
            shop.switch_over(&candidate).await?;
            shop.wait_replicating().await?;
            assert_ne!(shop.resource().await?.text("/status/primary"), candidate);
            shop.edit(json!({"postgres": {"parameters": {"max_connections": 120}}})).await?;
            assert!(run_once(lab, "edit").await?);
            let cluster = shop.resource().await?;
            assert!(cluster.is("Healthy") && cluster.text("/status/primary") == shop.record().await?.leader()?);
            assert_eq!(shop.ask_all("SHOW max_connections").await?, ["120", "120"]);
            Ok(())
        })
        .await
    });
}
