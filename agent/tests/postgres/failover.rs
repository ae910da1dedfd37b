//! Elections, switchovers, and the faults that must cause neither.

use anyhow::Context;
use howdah_crds::durability::Durability;
use howdah_crds::status::Role;
use howdah_proto::Phase;
use howdah_quorum::{Epoch, Timeline, Verb};
use rustix::process::Signal;

use crate::harness::{Cluster, eventually};

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn postgres_killed_again_and_again_loses_nothing() {
    let cluster = Cluster::running(3, |_| {}).await;
    let mut primary = 0;
    for _ in 0..3 {
        let epoch = cluster.record().epoch;
        let kill = async {
            cluster.write().await;
            cluster[primary].signal_postgres(Signal::KILL);
        };
        tokio::join!(kill, async { (cluster.write().await, cluster.write().await) });
        cluster.record_where(|record| record.epoch > epoch).await;
        primary = cluster.assert_nothing_lost().await;
    }
    // No operator runs here.
    eventually("the pods' labels to follow the roles", async || {
        let (roles, wanted) = (cluster.register.roles.lock().unwrap().clone(), [Role::Standby, Role::Primary]);
        anyhow::ensure!(roles == (0..3).map(|n| (n, wanted[usize::from(n == primary)])).collect(), "{roles:?}");
        Ok(())
    })
    .await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn five_instances_survive_the_loss_of_the_primary_and_a_standby() {
    let mut cluster = Cluster::running(5, |_| {}).await;
    cluster[0].crash();
    cluster[1].crash();
    assert!(cluster.write().await > 1);
    cluster[0].start();
    cluster[1].start();
    cluster.assert_nothing_lost().await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn a_frozen_primary_is_replaced() {
    let cluster = Cluster::running(3, |_| {}).await;
    cluster[0].signal_postgres(Signal::STOP);
    cluster.record_where(|record| record.epoch > Epoch(1)).await;
    cluster.assert_nothing_lost().await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn a_primary_that_is_too_busy_to_answer_is_kept() {
    let cluster = Cluster::running(3, |_| {}).await;
    let client = cluster[0].connect("postgres").await.unwrap();
    let pid: i32 = client.query_one("SELECT pg_backend_pid()", &[]).await.unwrap().get(0);
    let hog = rustix::process::Pid::from_raw(pid).unwrap();
    tokio::spawn(async move { client.batch_execute("DO 'BEGIN LOOP END LOOP; END'").await });
    cluster.answers(0, &format!("SELECT query LIKE 'DO%' FROM pg_stat_activity WHERE pid = {pid}"), "t").await;
    // One process has all of the container's CPU.
    cluster[0].signal_postgres(Signal::STOP);
    rustix::process::kill_process(hog, Signal::CONT).unwrap();
    eventually("the standbys to miss the primary for three times failover.after", async || {
        anyhow::ensure!(cluster[1].logged("terminating walreceiver due to timeout") > 0, "not yet");
        Ok(())
    })
    .await;
    cluster[0].signal_postgres(Signal::CONT);
    cluster[0].sql(&format!("SELECT pg_cancel_backend({pid})")).await.unwrap();
    assert_eq!((cluster.assert_nothing_lost().await, cluster.record().epoch), (0, Epoch(1)));
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn a_primary_whose_volume_takes_no_writes_is_replaced() {
    let replaced = async |durability| {
        let cluster = Cluster::running(3, |config| config.durability = durability).await;
        let probe = cluster[0].layout.volume.join("probe");
        // The agent can store nothing either, so it cannot answer an election.
        for path in [&probe, &probe.with_file_name("member.json.spare")] {
            std::fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(0o000)).unwrap();
        }
        cluster.problem(0, "takes no writes").await;
        cluster.record_where(|record| record.primary.as_ref().is_some_and(|it| it.instance.0 != "db-0")).await;
        assert_ne!(cluster.write().await, 0);
    };
    tokio::join!(replaced(Durability::Strict), replaced(Durability::Async));
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn a_stopping_primary_hands_over_and_returns_without_a_rewind() {
    for size in [2, 3] {
        let mut cluster = Cluster::running(size, |_| {}).await;
        let id = cluster.id(0).await;
        cluster[0].terminate().await;
        assert!(cluster.record().epoch > Epoch(1), "it stopped before an election was open");
        assert_ne!(cluster.write().await, 0);
        cluster[0].start();
        cluster.assert_nothing_lost().await;
        assert_eq!(cluster.id(0).await, id);
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn a_requested_switchover_goes_to_the_named_standby_once() {
    let cluster = Cluster::running(3, |_| {}).await;
    for (epoch, candidate) in [(2, 2), (3, 1), (4, 0)] {
        cluster.ask(Verb::Switchover, candidate);
        cluster.record_where(|record| record.epoch >= Epoch(epoch)).await;
        assert_eq!((cluster.assert_nothing_lost().await, cluster.record().epoch), (candidate, Epoch(epoch)));
    }
    assert_eq!([0, 1, 2].map(|n| cluster[n].logged(r#"action="rewind"#)), [0; 3]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn a_stale_standby_is_never_promoted() {
    let mut cluster = Cluster::running(3, |_| {}).await;
    // With the API down, the primary cannot take the absent standby out of the claim.
    cluster.set_api_down(true);
    cluster[2].crash();
    cluster.write().await;
    cluster[0].crash();
    cluster[1].crash();
    cluster.set_api_down(false);

    cluster[2].start();
    cluster.phase(2, Phase::Detached).await;
    // Even an open election must wait for a second voter.
    cluster.register.record.send_modify(|record| *record = record.opened());
    let open = cluster.record().to_json();
    eventually("the promise", async || (cluster[2].status().await?.record == open).then_some(()).context("unseen"))
        .await;
    cluster[1].start();
    assert_eq!(cluster.write().await, 1);
    cluster[0].start();
    cluster.assert_nothing_lost().await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn a_standby_whose_replay_is_paused_still_answers_for_all_that_it_received() {
    let mut cluster = Cluster::running(3, |_| {}).await;
    cluster[1].sql("SELECT pg_wal_replay_pause()").await.unwrap();
    cluster.set_api_down(true);
    cluster[2].crash();
    cluster.write().await;
    cluster[0].crash();
    cluster.set_api_down(false);
    cluster[2].start();
    assert_eq!(cluster.write().await, 1);
    cluster[0].start();
    cluster.assert_nothing_lost().await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn a_winner_takes_exactly_the_reserved_timeline_and_the_others_follow_across_the_gap() {
    let mut cluster = Cluster::running(3, |_| {}).await;
    cluster[0].crash();
    // As if two winners had died before they were promoted.
    cluster.register.record.send_modify(|record| {
        *record = record.opened();
        record.timeline = Timeline(3);
    });
    let primary = cluster.write().await;
    let timeline = cluster[primary].sql("SELECT substr(pg_walfile_name(pg_current_wal_lsn()), 1, 8)").await.unwrap();
    assert_eq!(timeline, "00000004");
    cluster[0].start();
    cluster.assert_nothing_lost().await;
    assert_eq!(cluster[0].logged(r#"action="clone"#), 0);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn dead_agents_and_a_dead_api_disturb_nothing() {
    let mut cluster = Cluster::running(3, |_| {}).await;
    let (record, session) = (cluster.record(), cluster[0].connect("app").await.unwrap());
    cluster[0].kill_agent();
    // Each probe is a connection. Ten take the two standbys longer than `failover.after`.
    let sessions = "SELECT sessions FROM pg_stat_database WHERE datname = 'postgres'";
    let before = cluster[0].sql(sessions).await.unwrap();
    cluster.answers(0, &format!("SELECT ({sessions}) >= {before} + 10"), "t").await;
    cluster.set_api_down(true);
    for n in 0..3 {
        cluster[n].kill_agent();
        cluster.write().await;
        cluster[n].start_agent();
    }
    cluster.assert_nothing_lost().await;
    session.batch_execute("INSERT INTO t VALUES (-1)").await.unwrap();
    assert_eq!(cluster.record(), record);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn a_primary_that_reaches_nobody_ends_its_sessions_and_resumes_later() {
    let mut cluster = Cluster::running(3, |_| {}).await;
    cluster[1].crash();
    cluster[2].crash();
    let commit = cluster.begin_doomed_commit(0).await;
    cluster.set_api_down(true);
    assert!(!commit.await.unwrap());

    // The commit is on this server alone, so nobody may read it until a standby has it too.
    cluster.set_api_down(false);
    cluster.phase(0, Phase::Opening).await;
    assert!(cluster[0].connect("app").await.is_err());
    // Clients are then sent to nobody, and back once they are admitted.
    eventually("no route", async || cluster.register.route.borrow().is_none().then_some(()).context("routed")).await;
    cluster[1].start();
    cluster[2].start();
    cluster.assert_nothing_lost().await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn available_goes_on_with_one_copy_and_takes_the_second_back() {
    let mut cluster = Cluster::running(2, |_| {}).await;
    cluster[1].crash();
    cluster.record_where(|record| record.voter_set.copies == 1).await;
    cluster.write().await;
    cluster[1].start();
    cluster.assert_nothing_lost().await;

    cluster[0].crash();
    assert_eq!(cluster.write().await, 1);
    cluster[0].start();
    cluster.assert_nothing_lost().await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn a_single_instance_resumes_without_an_election() {
    let mut cluster = Cluster::running(1, |_| {}).await;
    cluster[0].signal_postgres(Signal::KILL);
    cluster.write().await;
    cluster[0].terminate().await;
    cluster.set_api_down(true);
    cluster[0].start();
    cluster.assert_nothing_lost().await;
    assert_eq!(cluster.record().epoch, Epoch(1));
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn a_switchover_whose_primary_hangs_still_goes_to_the_named_standby() {
    let mut cluster = Cluster::running(3, |_| {}).await;
    let end = cluster[0].sql("SELECT pg_current_wal_lsn()").await.unwrap();
    cluster[0].kill_agent();
    cluster.answers(2, &format!("SELECT pg_last_wal_receive_lsn() >= '{end}'"), "t").await;
    cluster.ask(Verb::Switchover, 2);
    cluster[0].signal_postgres(Signal::STOP);
    let record = cluster.record_where(|record| record.epoch > Epoch(1) && record.primary.is_some()).await;
    assert_eq!(record.primary.unwrap().instance, "db-2".into());
}
