//! Faults that the default cluster must repair, or not even notice.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use howdah_chaos::cluster::{Cluster, PATIENCE_SECONDS, Record, pod_of};
use howdah_chaos::scenario::PrimaryFault;
use howdah_chaos::workload::{Style, Writer};
use howdah_lab::api::{Kind, Object};
use howdah_lab::machine::Process;
use howdah_lab::wait::until;
use serde_json::json;

use crate::faults::{ensure_recovery, starts, survives};
use crate::harness::{alone, beside_others};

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

        let (answer, written) =
            test.lab.while_frozen("kube-apiserver", async { tokio::join!(shop.record(), write_for(15)) }).await?;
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

#[test]
fn the_service_follows_a_switchover_with_neither_the_operator_nor_the_controllers() {
    alone(async |test| {
        let shop = test.shop().await?;
        let (candidate, database) = (shop.record().await?.standbys()[0].instance.clone(), shop.database("rw").await?);
        test.lab.scale_operator(0).await?;
        let followed = async {
            shop.switch_over(&candidate).await?;
            database.query_patiently("CREATE TEMPORARY TABLE writable (); SHOW cluster_name").await
        };
        let reached = test.lab.while_frozen("kube-controller-manager", followed).await;
        test.lab.start_operator().await?;
        assert_eq!(reached??, candidate);
        shop.wait_healthy().await.map(drop)
    });
}

#[test]
fn primarys_node_powered_off() {
    survives(PrimaryFault::NodePoweredOff, 1);
}

#[test]
fn primarys_node_cut_off_without_the_operator() {
    survives(PrimaryFault::NodeCut, 0);
}
