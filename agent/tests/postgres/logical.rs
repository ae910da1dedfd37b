//! Logical replication slots across failovers.

use std::collections::BTreeSet;
use std::process::{Command, Stdio};
use std::sync::Mutex;

use anyhow::{Result, ensure};
use howdah_contract::report::SlotState;
use howdah_quorum::{Epoch, Verb};
use rustix::process::{Pid, Signal, kill_process};

use crate::harness::{Cluster, Instance, eventually, postgres_bin};

const CONSUME: &str = "SELECT data FROM pg_logical_slot_get_changes('feed', NULL, NULL)";

/// Every value that has come through the slot `feed`.
#[derive(Default)]
struct Consumer(Mutex<BTreeSet<i64>>);

impl Consumer {
    async fn read(&self, primary: &Instance) -> Result<()> {
        let rows = primary.connect("postgres").await?.query(CONSUME, &[]).await?;
        let values =
            rows.iter().filter_map(|row| row.get::<_, &str>(0).split_once("v[bigint]:")?.1.parse::<i64>().ok());
        self.0.lock().unwrap().extend(values);
        Ok(())
    }

    /// Writes, and reads until it has seen every acknowledged commit. Returns the primary.
    async fn catch_up(&self, cluster: &Cluster) -> usize {
        let primary = cluster.write().await;
        // A read that is given up on would still move the slot.
        self.read(&cluster[primary]).await.unwrap();
        let missed: Vec<i64> = cluster.acknowledged().difference(&self.0.lock().unwrap()).copied().collect();
        assert_eq!(missed, [0; 0]);
        primary
    }

    /// A standby's copy of a slot becomes usable once the slot has moved past the point where copying began.
    async fn wait_for_copies(&self, cluster: &Cluster) {
        let primary = cluster.healthy().await;
        eventually("a copy of the slot on each standby", async || {
            cluster[primary].sql("SELECT pg_current_xact_id(), pg_log_standby_snapshot()").await?;
            self.read(&cluster[primary]).await?;
            for n in (0..3).filter(|n| *n != primary) {
                let slots = cluster[n].status().await?.logical_slots;
                let slots: Vec<_> = slots.iter().map(|it| (it.name.as_str(), it.failover, it.state())).collect();
                ensure!(slots == [("feed", true, SlotState::Sound)], "{slots:?}");
            }
            Ok(())
        })
        .await;
    }
}

async fn cluster_with_a_slot() -> (Cluster, Consumer) {
    let cluster =
        Cluster::running(3, |config| drop(config.tuning.parameters.insert("wal_level".into(), "logical".into()))).await;
    cluster[0]
        .sql("SELECT pg_create_logical_replication_slot('feed', 'test_decoding', failover => true)")
        .await
        .unwrap();
    cluster.accept_loss();
    let consumer = Consumer::default();
    consumer.wait_for_copies(&cluster).await;
    (cluster, consumer)
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn a_consumer_sees_every_acknowledged_commit_and_none_that_a_failover_discards() {
    let (mut cluster, consumer) = cluster_with_a_slot().await;
    // These are still unread when the primary dies.
    cluster.write().await;
    cluster[1].crash();
    cluster[2].crash();
    cluster.begin_doomed_commit(0).await;
    let session = cluster[0].connect("postgres").await.unwrap();
    let read = tokio::spawn(async move { session.query(CONSUME, &[]).await });
    let waiting = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'WaitForStandbyConfirmation'";
    cluster.answers(0, waiting, "1").await;
    cluster[0].crash();
    assert!(read.await.unwrap().is_err());

    // The old primary stays down, and the consumer carries on without it.
    cluster[1].start();
    cluster[2].start();
    assert_ne!(consumer.catch_up(&cluster).await, 0);
    cluster[0].start();
    consumer.wait_for_copies(&cluster).await;
    assert!(!consumer.0.lock().unwrap().contains(&-1));
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn a_slot_goes_there_and_back_and_a_stuck_consumer_holds_up_no_switchover() {
    let (cluster, consumer) = cluster_with_a_slot().await;
    let mut stuck = Command::new(postgres_bin().join("pg_recvlogical"));
    stuck.args("--username=postgres --dbname=app --slot=plain --create-slot --start --no-loop --file=-".split(' '));
    let mut stuck = stuck.arg("--host").arg(&cluster[0].layout.run).stdout(Stdio::null()).spawn().unwrap();
    cluster
        .answers(0, "SELECT state FROM pg_stat_replication WHERE application_name = 'pg_recvlogical'", "streaming")
        .await;
    kill_process(Pid::from_child(&stuck), Signal::STOP).unwrap();
    eventually("the primary to report both slots", async || {
        let slots = cluster[0].status().await?.logical_slots;
        ensure!(slots.iter().map(|it| (it.name.as_str(), it.failover)).eq([("feed", true), ("plain", false)]));
        Ok(())
    })
    .await;

    for (epoch, candidate) in [(2, 1), (3, 0)] {
        cluster.write().await;
        cluster.ask(Verb::Switchover, candidate);
        cluster.record_where(|record| record.epoch >= Epoch(epoch)).await;
        assert_eq!(consumer.catch_up(&cluster).await, candidate);
        if candidate == 1 {
            consumer.wait_for_copies(&cluster).await;
        }
    }
    stuck.kill().unwrap();
    stuck.wait().unwrap();
    assert_eq!(cluster[0].logged("immediate shutdown request"), 0);
    assert_eq!(
        cluster[0]
            .sql("SELECT string_agg(slot_name, ' ') FROM pg_replication_slots WHERE slot_type = 'logical'")
            .await
            .unwrap(),
        "feed"
    );
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn among_equals_the_standby_with_a_copy_of_the_slot_wins() {
    let (mut cluster, consumer) = cluster_with_a_slot().await;
    // The consumer rests, so the first primary gets no usable copy. By its name it would win a tie.
    cluster.write().await;
    cluster.ask(Verb::Switchover, 1);
    cluster.record_where(|record| record.epoch > Epoch(1)).await;
    assert_eq!(cluster.healthy().await, 1);
    assert_eq!(cluster[0].status().await.unwrap().logical_slots, []);
    cluster[1].terminate().await;
    assert_eq!(consumer.catch_up(&cluster).await, 2);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn a_new_slot_is_copied_although_its_consumer_rests() {
    let mut cluster =
        Cluster::running(3, |config| drop(config.tuning.parameters.insert("wal_level".into(), "logical".into()))).await;
    let admin = cluster[0].connect("postgres").await.unwrap();
    // The standbys first hear of the slot when it is already behind them.
    admin.batch_execute("SELECT pg_create_logical_replication_slot('early', 'test_decoding')").await.unwrap();
    cluster.accept_loss();
    cluster.assert_nothing_lost().await;
    let mut alter = Command::new(postgres_bin().join("psql"));
    admin.batch_execute("SELECT pg_copy_logical_replication_slot('early', 'feed')").await.unwrap();
    alter.args(["-Xqc", "ALTER_REPLICATION_SLOT feed (FAILOVER)", "user=postgres dbname=app replication=database"]);
    assert!(alter.env("PGHOST", &cluster[0].layout.run).status().unwrap().success());

    let copies = "SELECT count(*) FROM pg_replication_slots WHERE synced AND NOT temporary";
    for n in [1, 2] {
        cluster.answers(n, copies, "1").await;
        cluster.answers(n, "SELECT count(*) FROM pg_replication_slots WHERE temporary", "0").await;
    }
    cluster[0].crash();
    assert_ne!(Consumer::default().catch_up(&cluster).await, 0);
}
