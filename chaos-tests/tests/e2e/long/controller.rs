//! The operator as a service: its replicas, its dead letters, and an outage of the API server.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use howdah_chaos::backups::Repository;
use howdah_chaos::cluster::{Cluster, PATIENCE_SECONDS};
use howdah_lab::api::{Kind, Object};
use howdah_lab::machine::audit::OPERATOR_ACCOUNT;
use howdah_lab::machine::{Lab, OPERATOR_NAMESPACE, Process};
use howdah_lab::wait::until;
use serde_json::json;

use crate::harness::{alone, beside_others, spec};

/// Deletes a Service, and waits for an operator to make it again.
pub async fn see_a_repair(cluster: &Cluster) -> Result<()> {
    let name = cluster.named("r");
    let old = cluster.api().get(Kind::SERVICE, &name).await?;
    cluster.api().delete(Kind::SERVICE, &name).await?;
    until(&format!("a new {name}"), PATIENCE_SECONDS, || async {
        ensure!(cluster.api().get(Kind::SERVICE, &name).await?.uid() != old.uid());
        Ok(())
    })
    .await
}

async fn wait_for_metric(lab: &Lab, pod: &str, series: &str, wanted: Option<f64>) -> Result<()> {
    until(&format!("{series} of {pod} to be {wanted:?}"), PATIENCE_SECONDS, || async {
        let value = lab.metrics_of_operator(pod).await?.get(series);
        ensure!(value == wanted, "it is {value:?}");
        Ok(())
    })
    .await
}

#[test]
fn one_replica_works_and_another_takes_over_when_it_stops_or_hangs() {
    alone(async |test| {
        let (lab, shop) = (&test.lab, test.cluster(json!({"instances": 1})).await?);
        let system = lab.api.within(OPERATOR_NAMESPACE);
        let other_than = async |pod: &str| {
            lab.scale_operator(2).await?;
            lab.operator_pods().await?.into_iter().find(|other| other != pod).context("there is no other")
        };
        let story = async {
            let first = lab.wait_for_leader().await?;
            let second = other_than(&first).await?;
            see_a_repair(&shop).await?;
            let idle = lab.metrics_of_operator(&second).await?;
            let requests = ["read", "write", "watch"].map(|kind| format!("api_requests_total{{kind=\"{kind}\"}}"));
            assert_eq!((idle.get("leader"), requests.map(|it| idle.get(&it))), (Some(0.0), [Some(0.0); 3]));

            // A frozen leader can neither renew its Lease nor give it up.
            let (node, pid) = lab.find_process(OPERATOR_NAMESPACE, &first, "operator", Process::First).await?;
            lab.exec(node, &format!("kill -STOP {pid}")).done().await?;
            let repaired = see_a_repair(&shop).await;
            lab.exec(node, &format!("kill -CONT {pid}")).done().await?;
            repaired?;
            assert_eq!(lab.leading_operator().await?, second);
            wait_for_metric(lab, &first, "leader", Some(0.0)).await?;

            system.delete(Kind::POD, &second).await?;
            other_than(&first).await?;
            see_a_repair(&shop).await?;
            assert_ne!(lab.leading_operator().await?, second);

            lab.scale_operator(0).await?;
            let lease = system.get(Kind::LEASE, "howdah").await?;
            ensure!(lease["spec"]["holderIdentity"].is_null(), "the last leader kept its Lease: {}", lease["spec"]);
            Ok(())
        };
        story.await.and(lab.start_operator().await)
    });
}

fn dead_letter(cluster: &Cluster) -> String {
    format!("dead_letter{{namespace=\"{}\",pg_cluster=\"{}\"}}", cluster.namespace.name, cluster.name)
}

/// `trial` follows `kubectl create`.
async fn await_refusal(cluster: &Cluster, trial: &str) -> Result<()> {
    until(&format!("`{trial}` to be refused"), 60, || async {
        ensure!(!cluster.namespace.kubectl().words(&format!("create {trial} --dry-run=server")).succeeds().await);
        Ok(())
    })
    .await
}

/// Creating these fails with an error, from a webhook whose Service does not exist. It has the namespace's name.
async fn obstruct(cluster: &Cluster, resources: &[&str], trial: &str) -> Result<()> {
    let api = &cluster.lab().api;
    let home = api.get(Kind::NAMESPACE, &cluster.namespace.name).await?;
    let owner = json!({"apiVersion": "v1", "kind": "Namespace", "name": home.name(), "uid": home.uid()});
    let webhook = json!({
        "name": "absent.lab.howdah.dev", "sideEffects": "None", "admissionReviewVersions": ["v1"],
        "clientConfig": {"service": {"namespace": home.name(), "name": "absent"}},
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": home.name()}},
        "rules": [{"apiGroups": ["*"], "apiVersions": ["v1"], "resources": resources, "operations": ["CREATE"]}],
    });
    let metadata = json!({"name": home.name(), "ownerReferences": [owner]});
    api.create(Kind::WEBHOOK, json!({"metadata": metadata, "webhooks": [webhook]})).await?;
    await_refusal(cluster, trial).await
}

#[test]
fn a_backup_whose_job_cannot_be_made_says_why_and_goes_on_once_it_can() {
    beside_others(async |test| {
        let shop = test.cluster(json!({"instances": 1})).await?;
        obstruct(&shop, &["jobs", "cronjobs"], "job trial --image none").await?;
        let repository = Repository::plain(&shop.namespace)?.install(&shop.namespace).await?;
        shop.edit(json!({"backup": {"repository": repository}})).await?;
        shop.wait_for_words("BackedUp", "failed calling webhook").await?;
        until("the first backup to say why it waits", PATIENCE_SECONDS, || async {
            let backups = shop.api().list(Kind::BACKUP, "").await?;
            ensure!(
                backups.iter().any(|it| it.text("/status/message").contains("failed calling webhook")),
                "{backups:?}"
            );
            Ok(())
        })
        .await?;
        test.lab.api.delete(Kind::WEBHOOK, &shop.namespace.name).await?;
        shop.wait_for("BackedUp", true).await?;
        Ok(())
    });
}

#[test]
fn a_cluster_that_keeps_failing_is_left_alone_until_a_person_asks() {
    beside_others(async |test| {
        let (lab, single) = (&test.lab, || json!({"instances": 1}));
        let (neighbour, refused, broken) =
            (test.cluster(single()).await?, test.cluster(single()).await?, test.cluster(single()).await?);

        // One has a write refused. The other's fails with an error.
        let quota = json!({"metadata": {"name": "none"}, "spec": {"hard": {"services": "0"}}});
        refused.api().create(Kind::QUOTA, quota).await?;
        let trial = "service clusterip trial --tcp 1";
        obstruct(&broken, &["services"], trial).await?;
        await_refusal(&refused, trial).await?;
        for cluster in [&refused, &broken] {
            cluster.api().delete(Kind::SERVICE, "shop-r").await?;
        }
        let leader = lab.leading_operator().await?;
        for (cluster, cause) in [(&refused, "exceeded quota"), (&broken, "failed calling webhook")] {
            assert!(cluster.wait_for_event("KeepsFailing").await?.contains(cause));
            cluster.wait_for_words("Stalled", "howdah.dev/retry").await?;
            cluster.wait_for_words("Stalled", "Service shop-r").await?;
            wait_for_metric(lab, &leader, &dead_letter(cluster), Some(1.0)).await?;
        }

        let (mark, began) = (lab.audit_mark().await?, Instant::now());
        refused.api().delete(Kind::QUOTA, "none").await?;
        lab.api.delete(Kind::WEBHOOK, &broken.namespace.name).await?;
        for cluster in [&refused, &broken] {
            cluster.api().delete(Kind::SERVICE, "shop-ro").await?;
        }
        // Longer than any wait before a cluster is given up on.
        while began.elapsed() < Duration::from_secs(35) {
            see_a_repair(&neighbour).await?;
        }
        let writes = lab.writes_since(mark).await?;
        let count = |cluster: &Cluster| {
            let place = format!("/namespaces/{}/", cluster.namespace.name);
            writes.iter().filter(|it| it.account == OPERATOR_ACCOUNT && it.path.contains(&place)).count()
        };
        assert!(count(&neighbour) > 0);
        assert_eq!([&refused, &broken].map(count), [0, 0]);

        refused
            .api()
            .patch(Kind::CLUSTER, "shop", json!({"metadata": {"annotations": {"howdah.dev/retry": "1"}}}))
            .await?;
        broken.edit(json!({"services": {"r": {"annotations": {"a": "b"}}}})).await?;
        for cluster in [&refused, &broken] {
            cluster.wait_for("Stalled", false).await?;
            cluster.api().get(Kind::SERVICE, "shop-r").await?;
            wait_for_metric(lab, &leader, &dead_letter(cluster), None).await?;
        }
        Ok(())
    });
}

#[test]
fn an_outage_of_the_api_server_makes_no_dead_letter_and_restarts_no_operator() {
    alone(async |test| {
        let lab = &test.lab;
        // It never gets a volume, and so is looked at every few seconds.
        let stuck = spec(json!({"instances": 1, "storage": {"size": "1Gi", "className": "absent"}}));
        let stuck = test.namespace().await?.apply_cluster("shop", stuck).await?;
        stuck.wait_for("Healthy", false).await?;
        let leader = lab.wait_for_leader().await?;
        let restarts = async || {
            let pod = lab.api.within(OPERATOR_NAMESPACE).get(Kind::POD, &leader).await?;
            pod["status"]["containerStatuses"][0]["restartCount"].as_u64().context("it has no container")
        };
        let before = restarts().await?;

        lab.stop_api().await?;
        // The length of the fault, which is more than a cluster may fail for.
        tokio::time::sleep(Duration::from_secs(75)).await;
        lab.end_faults().await?;
        // The Lease has run out, and either replica may take it.
        see_a_repair(&stuck).await?;
        let metrics = lab.metrics_of_operator(&leader).await?;
        assert!(metrics.get("passes_total{outcome=\"postponed\"}") > Some(0.0));
        let dead_letters = lab.metrics_of_operator(&lab.wait_for_leader().await?).await?.get("dead_letters");
        assert_eq!((dead_letters, restarts().await?), (Some(0.0), before));
        assert!(stuck.api().list(Kind::EVENT, "").await?.iter().all(|event| event["reason"] != "KeepsFailing"));
        Ok(())
    });
}
