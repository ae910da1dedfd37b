//! The default cluster under faults, while a client writes.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use howdah_chaos::api::{Kind, Object};
use howdah_chaos::cluster::{Cluster, PATIENCE_SECONDS, Record, pod_of};
use howdah_chaos::lab::Process;
use howdah_chaos::scenario::{PrimaryFault, lose_primary};
use howdah_chaos::topology::Host;
use howdah_chaos::wait::until;
use howdah_chaos::workload::{Style, Writer};

use crate::harness::alone;

fn survives(fault: PrimaryFault, operators: usize) {
    alone(async |test| {
        let shop = test.shop().await?;
        test.lab.scale_operator(operators).await?;
        let outcome = lose_primary(&shop, fault).await;
        // A failure may have left a node off, and the operator needs one to run on.
        let restored = test.lab.end_faults().await.and(test.lab.scale_operator(1).await);
        println!("{}", outcome?);
        restored?;
        shop.wait_healthy().await.map(drop)
    });
}

#[test]
fn postgres_killed() {
    survives(PrimaryFault::PostgresKilled, 1);
}

#[test]
fn postgres_killed_without_the_operator() {
    survives(PrimaryFault::PostgresKilled, 0);
}

#[test]
fn primarys_pod_deleted() {
    survives(PrimaryFault::PodDeleted, 1);
}

#[test]
fn primarys_pod_deleted_without_the_operator() {
    survives(PrimaryFault::PodDeleted, 0);
}

#[test]
fn primarys_node_powered_off() {
    survives(PrimaryFault::NodePoweredOff, 1);
}

#[test]
fn primarys_node_powered_off_without_the_operator() {
    survives(PrimaryFault::NodePoweredOff, 0);
}

#[test]
fn primarys_node_cut_off() {
    survives(PrimaryFault::NodeCut, 1);
}

#[test]
fn primarys_node_cut_off_without_the_operator() {
    survives(PrimaryFault::NodeCut, 0);
}

/// Waits for the cluster to heal, and checks that every instance has every acknowledged commit.
async fn ensure_recovery(shop: &Cluster, writer: Writer) -> Result<()> {
    writer.wait_for_writes().await?;
    shop.wait_healthy().await?;
    let ledger = writer.stop().await?;
    ledger.ensure_nothing_lost().await?;
    shop.ensure_instances_agree(&ledger.query()).await
}

#[test]
fn standbys_volume_deleted() {
    alone(async |test| {
        let shop = test.shop().await?;
        let writer = shop.database("rw").await?.start_writing(Style::Reconnecting).await?;
        let standby = shop.record().await?.standbys()[0].clone();
        let claim = shop.api().get(Kind::CLAIM, &standby.instance).await?;
        shop.api().delete(Kind::CLAIM, claim.name()).await?;
        shop.replace_pod(&standby.instance).await?;
        until("the instance to vote under a new id", PATIENCE_SECONDS, || async {
            let voters = shop.record().await?.voters;
            let ids: Vec<_> = voters.iter().filter(|voter| voter.instance == standby.instance).collect();
            ensure!(matches!(ids[..], [only] if only.id != standby.id), "the voters are {voters:?}");
            Ok(())
        })
        .await?;
        assert_ne!(shop.api().get(Kind::CLAIM, claim.name()).await?.uid(), claim.uid());
        ensure_recovery(&shop, writer).await
    });
}

#[test]
fn every_node_powered_off_at_once() {
    alone(async |test| {
        let shop = test.shop().await?;
        let writer = shop.database("rw").await?.start_writing(Style::Reconnecting).await?;
        test.lab.power_off(&Host::NODES).await?;
        test.lab.power_on(&Host::NODES).await?;
        ensure_recovery(&shop, writer).await
    });
}

/// Checks that a writer's one session was never disturbed, and that there was no election.
async fn ensure_undisturbed(shop: &Cluster, before: &Record, writer: Writer) -> Result<()> {
    writer.wait_for_writes().await?;
    let after = shop.wait_healthy().await?;
    assert_eq!((after.epoch, &after.primary), (before.epoch, &before.primary));
    let ledger = writer.stop().await?;
    assert_eq!(ledger.history.errors().next(), None);
    ledger.ensure_nothing_lost().await
}

#[test]
fn killing_any_agent_interrupts_no_client() {
    alone(async |test| {
        let shop = test.shop().await?;
        let (before, database) = (shop.record().await?, shop.database("rw").await?);
        let writer = database.start_writing(Style::OneSession).await?;
        // Killing the supervisor takes the whole sidecar down, until the kubelet starts it again.
        for process in [Process::Child, Process::First] {
            for voter in &before.voters {
                let pod = pod_of(&voter.instance);
                let agent = || test.lab.find_process(&shop.namespace.name, &pod, "agent", Process::Child);
                let killed = agent().await?;
                shop.kill(&voter.instance, "agent", process).await?;
                let deadline = Instant::now() + Duration::from_secs(PATIENCE_SECONDS);
                loop {
                    database.query("INSERT INTO ledger SELECT 0, txid_current()").await?;
                    if agent().await.is_ok_and(|running| running != killed) {
                        break;
                    }
                    ensure!(Instant::now() < deadline, "the agent of {pod} did not come back");
                    writer.wait_for_writes().await?;
                }
                writer.wait_for_writes().await?;
            }
        }
        ensure_undisturbed(&shop, &before, writer).await
    });
}

#[test]
fn stopping_the_api_server_for_a_minute_interrupts_no_client() {
    alone(async |test| {
        let shop = test.shop().await?;
        let (before, database) = (shop.record().await?, shop.database("rw").await?);
        let writer = database.start_writing(Style::OneSession).await?;
        test.lab.stop_api().await?;
        let stopped = Instant::now();
        assert!(shop.record().await.is_err(), "the API server still answers");
        while stopped.elapsed() < Duration::from_secs(60) {
            writer.wait_for_writes().await?;
            database.query("INSERT INTO ledger SELECT 0, txid_current()").await?;
        }
        test.lab.end_faults().await?;
        ensure_undisturbed(&shop, &before, writer).await
    });
}
