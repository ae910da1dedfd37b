//! What each durability and number of instances does when nodes are lost.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use howdah_chaos::cluster::{Cluster, PATIENCE_SECONDS};
use howdah_chaos::scenario::{PrimaryFault, lose_primary};
use howdah_chaos::workload::{Style, Writer};
use howdah_lab::api::{Kind, Object};
use howdah_lab::machine::Process;
use howdah_lab::moment::Moment;
use howdah_lab::topology::Host;
use howdah_lab::wait::until;
use serde_json::json;

use crate::harness::{Test, alone};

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

#[test]
fn a_primary_that_keeps_clients_out_refuses_their_connections() {
    alone(async |test| {
        let cluster = test.cluster(json!({"instances": 2, "durability": "Strict"})).await?;
        let (record, database) = (cluster.record().await?, cluster.database("rw").await?);
        let (primary, standby) = (record.leader()?, &record.standbys()[0].instance);
        let fence = async |value: Option<&str>| {
            let patch = json!({"metadata": {"annotations": {format!("fence.howdah.dev/{standby}"): value}}});
            cluster.api().patch(Kind::CONFIG_MAP, &cluster.named("leadership"), patch).await
        };
        fence(Some("true")).await?;
        cluster.wait_for_words("Ready", "too few standbys").await?;
        cluster.kill(primary, "postgres", Process::Child).await?;
        until("the Service to lead to nobody", PATIENCE_SECONDS, || async {
            let service = cluster.api().get(Kind::SERVICE, &cluster.named("rw")).await?;
            ensure!(service["spec"]["selector"]["howdah.dev/instance"] == "none", "{}", service["spec"]);
            let refusal = format!("{:#}", database.query("SELECT").await.err().context("it admits clients")?);
            ensure!(refusal.contains("refused"), "{refusal}");
            Ok(())
        })
        .await?;
        fence(None).await?;
        database.query_patiently("SELECT").await.map(drop)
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

#[test]
fn a_refused_failover_names_the_command_that_forces_it() {
    alone(async |test| {
        let cluster = test.cluster(json!({"instances": 2, "placement": {"nodes": "Required"}})).await?;
        let before = cluster.record().await?;
        let standby = &before.standbys()[0].instance;
        let (primarys_node, standbys_node) =
            (cluster.node_of(before.leader()?).await?, cluster.node_of(standby).await?);
        let writer = cluster.database("rw").await?.start_writing(Style::Reconnecting).await?;
        test.lab.cut(standbys_node).await?;
        writer.wait_for_writes().await?;
        test.lab.power_off(&[primarys_node]).await?;
        test.lab.heal().await?;
        // The operator may have been on the node that is now off.
        test.lab.kubectl().args(["cordon", &primarys_node.to_string()]).done().await?;

        let moved = test.lab.kubectl().words("delete pods --namespace howdah-system --all --force").done().await;
        let command = until("the status to offer a forced promotion", PATIENCE_SECONDS, || async {
            let resource = cluster.resource().await?;
            let ready = resource.condition("Ready").context("there is no condition")?;
            ensure!(ready["reason"] == "NoReadQuorum", "{ready}");
            Ok(ready.text("/message").split('`').nth(1).context("it has no command")?.to_owned())
        })
        .await;
        test.lab.kubectl().args(["uncordon", &primarys_node.to_string()]).done().await?;
        let command = moved.and(command)?;
        assert_eq!(cluster.record().await?.epoch, before.epoch);

        test.lab.kubectl().words(command.trim_start_matches("kubectl")).done().await?;
        writer.wait_for_writes().await?;
        test.lab.end_faults().await?;
        assert_eq!(cluster.wait_healthy().await?.leader()?, standby);
        assert_eq!(cluster.resource().await?["status"]["forcedEpoch"], before.epoch + 1);
        assert!(!writer.stop().await?.lost().await?.is_empty(), "the standby had been cut off while commits went on");
        Ok(())
    });
}

#[test]
fn no_standby_takes_over_before_failover_after() {
    alone(async |test| {
        let cluster = test.cluster(json!({"failover": {"after": "12s"}})).await?;
        let outage = lose_primary(&cluster, PrimaryFault::NodeCut).await?.outage();
        // A lower bound, which a slow machine cannot break. The default would give about 4 s.
        assert!(outage > Duration::from_secs(10), "writes were back after {outage:?}");
        Ok(())
    });
}
