//! A cluster under faults, while a client writes.

use anyhow::Result;
use howdah_chaos::cluster::Cluster;
use howdah_chaos::scenario::{PrimaryFault, lose_primary};
use howdah_chaos::workload::{Style, Writer};
use howdah_lab::api::{Kind, Object};
use howdah_lab::topology::Host;
use serde_json::json;

use crate::harness::{alone, beside_others};
use crate::lab::HalfSynced;

/// The faults that break no node are also met without the operator, in the test of backups without it.
fn survives_beside_others(fault: PrimaryFault) {
    beside_others(async |test| {
        let shop = test.shop().await?;
        println!("{}", lose_primary(&shop, fault).await?);
        shop.wait_healthy().await.map(drop)
    });
}

pub fn survives(fault: PrimaryFault, operators: usize) {
    alone(async |test| {
        let shop = test.shop().await?;
        test.lab.scale_operator(operators).await?;
        let outcome = lose_primary(&shop, fault).await;
        // A failure may have left a node off, and the operator needs one to run on.
        let fixed = if outcome.is_ok() { Ok(()) } else { test.lab.end_faults().await };
        let restored = fixed.and(test.lab.start_operator().await);
        println!("{}", outcome?);
        restored?;
        shop.wait_healthy().await.map(drop)
    });
}

#[test]
fn postgres_killed() {
    survives_beside_others(PrimaryFault::PostgresKilled);
}

#[test]
fn primarys_pod_deleted() {
    survives_beside_others(PrimaryFault::PodDeleted);
}

#[test]
fn primarys_node_powered_off_without_the_operator() {
    survives(PrimaryFault::NodePoweredOff, 0);
}

#[test]
fn primarys_node_cut_off() {
    survives(PrimaryFault::NodeCut, 1);
}

/// Waits for the cluster to heal, and checks that every instance has every acknowledged commit.
pub async fn ensure_recovery(shop: &Cluster, writer: Writer) -> Result<()> {
    writer.wait_for_writes().await?;
    shop.wait_healthy().await?;
    let ledger = writer.stop().await?;
    ledger.ensure_nothing_lost().await?;
    shop.ensure_instances_agree(&ledger.query()).await
}

#[test]
fn every_node_powered_off_at_once_loses_unsynced_writes_and_no_commit() {
    alone(async |test| {
        let shop = test.shop().await?;
        let writer = shop.database("rw").await?.start_writing(Style::Reconnecting).await?;
        let file = HalfSynced::write(test.namespace().await?).await?;
        test.lab.power_off(&Host::NODES).await?;
        test.lab.power_on(&Host::NODES).await?;
        tokio::try_join!(file.ensure_only_synced_is_left(), ensure_recovery(&shop, writer)).map(drop)
    });
}

/// When each postmaster started, and how often each of the instances' containers has.
pub async fn starts(shop: &Cluster) -> Result<Vec<String>> {
    let mut starts = Vec::new();
    for pod in shop.api().list(Kind::POD, &format!("howdah.dev/instance,howdah.dev/cluster={}", shop.name)).await? {
        let containers =
            pod.items("/status/containerStatuses").iter().chain(pod.items("/status/initContainerStatuses"));
        starts.extend(containers.map(|it| format!("{} {} {}", pod.uid(), it["name"], it["restartCount"])));
        let instance = pod.text("/metadata/labels/howdah.dev~1instance");
        starts.push(shop.psql(instance, "SELECT pg_postmaster_start_time()").await?);
    }
    Ok(starts)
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
