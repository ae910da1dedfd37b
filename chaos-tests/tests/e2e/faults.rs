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

fn survives(fault: PrimaryFault, operators: usize) {
    alone(async |test| {
        let shop = test.shop().await?;
        test.lab.scale_operator(operators).await?;
        let outcome = lose_primary(&shop, fault).await;
        // A failure may have left a node off, and the operator needs one to run on.
        let mended = if outcome.is_ok() { Ok(()) } else { test.lab.end_faults().await };
        let restored = mended.and(test.lab.scale_operator(1).await);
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
fn a_standbys_volume_deleted_and_then_the_primarys() {
    beside_others(async |test| {
        let shop = test.shop().await?;
        let writer = shop.database("rw").await?.start_writing(Style::Reconnecting).await?;
        let before = shop.record().await?;
        for member in [before.standbys()[0]].into_iter().chain(&before.primary) {
            let claim = shop.api().get(Kind::CLAIM, &member.instance).await?;
            shop.api().delete(Kind::CLAIM, claim.name()).await?;
            until("the instance to vote under a new id", PATIENCE_SECONDS, || async {
                let voters = shop.record().await?.voters;
                let ids: Vec<_> = voters.iter().filter(|voter| voter.instance == member.instance).collect();
                ensure!(matches!(ids[..], [only] if only.id != member.id), "the voters are {voters:?}");
                Ok(())
            })
            .await?;
            assert_ne!(shop.api().get(Kind::CLAIM, claim.name()).await?.uid(), claim.uid());
        }
        assert_eq!(shop.record().await?.system_id, before.system_id);
        ensure_recovery(&shop, writer).await
    });
}

#[test]
fn a_standby_that_cannot_stream_leaves_the_read_services_and_is_repaired() {
    beside_others(async |test| {
        let shop = test.cluster(json!({})).await?;
        let writer = shop.database("rw").await?.start_writing(Style::Reconnecting).await?;
        let standby = shop.record().await?.standbys()[0].instance.clone();
        let started = shop.psql(&standby, "SELECT pg_postmaster_start_time()").await?;
        // It goes on answering queries, and every new WAL receiver fails at its first write.
        let block = "chmod u-w $PGDATA/pg_wal/0* $PGDATA/pg_wal";
        shop.shell(&standby, block).await?;
        let hang_up =
            format!("SELECT pg_terminate_backend(pid) FROM pg_stat_replication WHERE application_name ~ '^{standby}:'");
        assert_eq!(shop.psql(shop.record().await?.leader()?, &hang_up).await?, "t");
        until("the standby to be reported, and to get no more readers", 60, || async {
            let message = shop.wait_for("Healthy", false).await?;
            ensure!(message.contains(&standby), "{message}");
            for service in ["ro", "r"] {
                let selector = format!("kubernetes.io/service-name=shop-{service}");
                let slices = shop.api().list(Kind::ENDPOINT_SLICE, &selector).await?;
                let mut endpoints = slices.iter().flat_map(|slice| slice.items("/endpoints"));
                let endpoint = endpoints.find(|it| it.text("/targetRef/name") == pod_of(&standby));
                ensure!(endpoint.is_some_and(|it| it["conditions"]["ready"] == false), "shop-{service}: {endpoint:?}");
            }
            Ok(())
        })
        .await?;
        until("the first repair, which is a restart", 60, || async {
            let now = shop.psql(&standby, "SELECT pg_postmaster_start_time()").await?;
            ensure!(now != started, "the same postgres still runs");
            Ok(())
        })
        .await?;
        shop.shell(&standby, &block.replace("u-w", "u+w")).await?;
        ensure_recovery(&shop, writer).await
    });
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
    beside_others(async |test| {
        let shop = test.cluster(json!({})).await?;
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
fn an_api_server_that_hangs_and_then_stops_interrupts_no_client() {
    alone(async |test| {
        let shop = test.shop().await?;
        let (before, started, database) = (shop.record().await?, starts(&shop).await?, shop.database("rw").await?);
        let writer = database.start_writing(Style::OneSession).await?;
        let write_for = async |seconds| {
            let began = Instant::now();
            while began.elapsed() < Duration::from_secs(seconds) {
                writer.wait_for_writes().await?;
                database.query("INSERT INTO ledger SELECT 0, txid_current()").await?;
            }
            anyhow::Ok(())
        };

        let server = test.lab.exec(Host::CONTROL_PLANE, "pgrep --exact kube-apiserver").output().await?;
        let signal = |name: &str| test.lab.exec(Host::CONTROL_PLANE, &format!("kill -{name} {server}")).done();
        signal("STOP").await?;
        let (answer, written) = tokio::join!(shop.record(), write_for(15));
        signal("CONT").await?;
        written?;
        assert_eq!(answer.expect_err("the API server still answers").to_string(), "the API server did not answer");

        test.lab.stop_api().await?;
        assert!(shop.record().await.is_err(), "the API server still answers");
        write_for(40).await?;
        test.lab.end_faults().await?;
        ensure_undisturbed(&shop, &before, writer).await?;
        assert_eq!(starts(&shop).await?, started);
        Ok(())
    });
}
