//! Other numbers of instances than three, and what each durability does when standbys are lost.

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use howdah_chaos::api::{Kind, Object};
use howdah_chaos::cluster::{Cluster, PATIENCE_SECONDS};
use howdah_chaos::scenario::{PrimaryFault, lose_primary};
use howdah_chaos::topology::Host;
use howdah_chaos::wait::until;
use howdah_chaos::workload::{Moment, Style, Writer};
use serde_json::json;

use crate::harness::{Test, alone, beside_others};

async fn standby_nodes(cluster: &Cluster) -> Result<Vec<Host>> {
    let record = cluster.record().await?;
    try_join_all(record.standbys().iter().map(|standby| cluster.node_of(&standby.instance))).await
}

async fn wait_for_copies(cluster: &Cluster, copies: usize) -> Result<()> {
    until(&format!("the record to claim {copies} copies"), PATIENCE_SECONDS, || async {
        let record = cluster.record().await?;
        ensure!(record.copies == copies, "{record:?}");
        Ok(())
    })
    .await
}

/// A healthy cluster whose primary is on the first node, and whose standbys are on the next ones.
async fn led_from_first_node(test: &Test, instances: usize, durability: Option<&str>) -> Result<Cluster> {
    let nodes: Vec<_> = Host::NODES[..instances].iter().map(Host::to_string).collect();
    let term = json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": nodes}]});
    let affinity =
        json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}});
    let fields = json!({
        "instances": instances,
        "durability": durability,
        "placement": {"nodes": "Required"},
        "podTemplate": {"spec": {"affinity": affinity}},
    });
    let cluster = test.cluster(fields).await?;
    for standby in cluster.record().await?.standbys() {
        if cluster.node_of(&standby.instance).await? == Host::NODES[0] {
            cluster.switch_over(&standby.instance).await?;
            cluster.wait_healthy().await?;
        }
    }
    wait_for_copies(&cluster, 2).await?;
    Ok(cluster)
}

#[test]
fn one_instance_resumes_after_a_kill_and_a_deleted_pod() {
    beside_others(async |test| {
        let cluster = test.cluster(json!({"instances": 1})).await?;
        assert_eq!(cluster.resource().await?.text("/status/durability"), "Available");
        assert_eq!(cluster.api().find(Kind::BUDGET, "shop").await?, None);
        cluster.wait_for("FaultTolerant", false).await?;
        // The volume is a fresh ext4. A kubelet that applies fsGroup again leaves a mode that postgres refuses.
        let remount = "cd /var/lib/howdah && test -d lost+found && chmod g+rwxs pgdata";
        cluster.shell("shop-1", remount).await?;
        for fault in [PrimaryFault::PostgresKilled, PrimaryFault::PodDeleted] {
            lose_primary(&cluster, fault).await?;
        }
        cluster.wait_healthy().await?;

        // The check for lost commits must be able to fail.
        let database = cluster.database("rw").await?;
        let ledger = database.start_writing(Style::OneSession).await?.stop().await?;
        database.query("DELETE FROM ledger WHERE value = 7").await?;
        assert_eq!(ledger.lost().await?, [7]);
        Ok(())
    });
}

#[test]
fn without_standbys_available_writes_on_and_strict_acknowledges_nothing() {
    alone(async |test| {
        let (pair, three, strict) = tokio::try_join!(
            led_from_first_node(test, 2, None),
            led_from_first_node(test, 3, Some("Available")),
            led_from_first_node(test, 2, Some("Strict")),
        )?;
        assert_eq!(pair.resource().await?.text("/status/durability"), "Available");
        let clusters = [&pair, &three, &strict];
        let write = async |cluster: &Cluster| cluster.database("rw").await?.start_writing(Style::Reconnecting).await;
        let writers = try_join_all(clusters.map(write)).await?;
        test.lab.power_off(&Host::NODES[1..]).await?;
        let lost = Moment::now();

        for (cluster, writer) in [&pair, &three].into_iter().zip(&writers) {
            writer.wait_for_writes().await?;
            assert_eq!(
                cluster.record().await?.copies,
                1,
                "commits were acknowledged on fewer copies than the record claims"
            );
        }
        cancel_a_waiting_commit(&strict, &writers[2]).await?;
        assert_eq!(writers[2].history().acknowledged_since(lost), 0);

        test.lab.power_on(&Host::NODES[1..]).await?;
        try_join_all(clusters.into_iter().zip(writers).map(async |(cluster, writer)| {
            writer.wait_for_writes().await?;
            cluster.wait_healthy().await?;
            wait_for_copies(cluster, 2).await?;
            writer.stop().await?.ensure_nothing_lost().await
        }))
        .await?;

        // Two `Available` instances outlive the other node too.
        tokio::try_join!(three.discard(), strict.discard())?;
        lose_primary(&pair, PrimaryFault::NodePoweredOff).await?;
        pair.wait_healthy().await.map(drop)
    });
}

async fn cancel_a_waiting_commit(cluster: &Cluster, writer: &Writer) -> Result<()> {
    // Twice as long as `Available` would have waited.
    let cancel = "SELECT count(pg_cancel_backend(pid)) FROM pg_stat_activity WHERE application_name = 'lab-client' \
                  AND wait_event = 'SyncRep' AND now() - query_start > '12s'";
    until("a commit to have waited for 12 s", PATIENCE_SECONDS, || async {
        ensure!(cluster.app_psql(cancel).await? != "0", "none has: {}", writer.history());
        Ok(())
    })
    .await?;
    until("the cancelled commit to return with a warning", PATIENCE_SECONDS, || async {
        ensure!(writer.history().errors().any(|error| error.starts_with("warning")), "{}", writer.history());
        Ok(())
    })
    .await
}

#[test]
fn async_loses_what_its_standby_never_got_and_says_so() {
    alone(async |test| {
        let spec = json!({"instances": 2, "durability": "Async", "failover": {"after": "1s"}, "placement": {"nodes": "Required"}});
        let cluster = test.cluster(spec).await?;
        assert!(cluster.wait_for("Healthy", true).await?.contains("can lose commits"));
        let (primary, standby) =
            (cluster.node_of(cluster.record().await?.leader()?).await?, standby_nodes(&cluster).await?[0]);
        let writer = cluster.database("rw").await?.start_writing(Style::Reconnecting).await?;
        // Without the API the primary cannot take the standby out of the record.
        test.lab.stop_api().await?;
        test.lab.drop_packets(primary, standby).await?;
        writer.wait_for_writes().await?;
        test.lab.power_off(&[primary]).await?;
        test.lab.start_api().await?;
        writer.wait_for_writes().await?;
        test.lab.end_faults().await?;
        let record = cluster.wait_healthy().await?;
        assert_eq!(cluster.resource().await?["status"]["forcedEpoch"], record.epoch);
        assert!(!writer.stop().await?.lost().await?.is_empty());
        Ok(())
    });
}

#[test]
fn five_instances_commit_on_three_and_outlive_the_primarys_node() {
    alone(async |test| {
        let cluster = test.cluster(json!({"instances": 5})).await?;
        assert_eq!(cluster.resource().await?.text("/status/durability"), "Strict");
        wait_for_copies(&cluster, 3).await?;
        cluster.wait_for("FaultTolerant", true).await?;
        lose_primary(&cluster, PrimaryFault::NodePoweredOff).await?;
        cluster.wait_healthy().await.map(drop)
    });
}
