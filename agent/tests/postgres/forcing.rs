//! Elections that can lose commits: forced by a person, or by `Async`.

use std::process::Command;

use anyhow::ensure;
use howdah_crds::durability::Durability;
use howdah_proto::Phase;
use howdah_quorum::{Epoch, Verb};

use crate::harness::{Cluster, eventually, postgres_bin};

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn a_live_primary_refuses_to_be_forced_out_or_to_hand_over_to_nobody() {
    let cluster = Cluster::running(2, |_| {}).await;
    cluster.ask(Verb::Force, 1);
    cluster.ask(Verb::Switchover, 7);
    eventually("both requests to be removed", async || {
        ensure!(cluster.register.requests.lock().unwrap().is_empty(), "one is left");
        Ok(())
    })
    .await;
    assert_eq!((cluster.assert_nothing_lost().await, cluster.record().epoch), (0, Epoch(1)));
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn a_forced_promotion_takes_the_furthest_survivor_and_the_old_primary_follows() {
    let mut cluster = Cluster::running(3, |config| config.durability = Durability::Available).await;
    cluster[1].terminate().await;
    cluster.write().await;
    cluster[2].terminate().await;
    cluster.record_where(|record| record.voter_set.copies == 1).await;
    let xid = cluster[0].sql("INSERT INTO t VALUES (-1) RETURNING xmin").await.unwrap();
    cluster[0].crash();
    for n in [1, 2] {
        cluster[n].start();
        cluster.phase(n, Phase::Detached).await;
    }

    cluster.ask(Verb::Force, 1);
    assert_eq!(cluster.write().await, 2);
    assert_eq!(cluster.record().forced, Some(Epoch(2)));
    cluster[0].start();
    cluster.assert_nothing_lost().await;
    assert_eq!(cluster[0].sql("SELECT count(*) FROM t WHERE v = -1").await.unwrap(), "0");

    let kept = std::fs::read_dir(cluster[0].layout.volume.join("given-up/epoch-2")).unwrap();
    let dump = |segment| Command::new(postgres_bin().join("pg_waldump")).args(["--xid", &xid]).arg(segment).output();
    let records: Vec<u8> = kept.flat_map(|segment| dump(segment.unwrap().path()).unwrap().stdout).collect();
    let records = String::from_utf8_lossy(&records);
    assert!(records.contains("INSERT") && records.contains("COMMIT"), "{records}");
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn the_last_of_three_under_strict_serves_once_another_has_copied_it() {
    let mut cluster = Cluster::running(3, |_| {}).await;
    cluster.assert_nothing_lost().await;
    for n in [0, 1] {
        cluster[n].crash();
    }
    cluster.ask(Verb::Force, 2);
    cluster.phase(2, Phase::Opening).await;
    std::fs::remove_dir_all(cluster[1].layout.data()).unwrap();
    cluster[1].start();
    assert_eq!(cluster.write().await, 2);
    cluster[0].start();
    cluster.assert_nothing_lost().await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn async_fails_over_by_itself_and_switches_over_without_force() {
    let mut cluster = Cluster::running(3, |config| config.durability = Durability::Async).await;
    assert_eq!(cluster[0].sql("SHOW synchronous_standby_names").await.unwrap(), "");
    cluster.ask(Verb::Switchover, 1);
    cluster.record_where(|record| record.epoch > Epoch(1)).await;
    assert_eq!((cluster.assert_nothing_lost().await, cluster.record().forced), (1, None));

    cluster[1].crash();
    cluster.accept_loss();
    assert_ne!(cluster.write().await, 1);
    assert_eq!(cluster.record().forced, Some(Epoch(3)));
    cluster[1].start();
    cluster.assert_nothing_lost().await;
}
