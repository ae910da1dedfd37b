//! The repair ladder.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use howdah_agent::runner::RunnerKind;
use howdah_agent::runner::client::Runner;
use howdah_contract::report::ProblemKind;
use howdah_crds::durability::Durability;
use rustix::process::{Pid, Signal, kill_process};

use crate::harness::{Cluster, eventually, old_postgres_bin, postgres_bin};

/// Before version 16, `pg_rewind` does nothing if the new primary has not finished a checkpoint.
#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn a_diverged_primary_is_rewound_under_a_new_identity() {
    for bin in [postgres_bin(), old_postgres_bin()] {
        let mut cluster = Cluster::running_from(&bin, 3, |_| {}).await;
        let id = cluster.id(0).await;
        // With pages to write, the checkpoint that follows a promotion takes minutes.
        cluster[0].sql("CREATE TABLE dirty AS SELECT generate_series(1, 100000)").await.unwrap();
        cluster.write().await;
        cluster.strand_a_commit().await;
        cluster[0].start();
        cluster.assert_nothing_lost().await;
        assert_ne!(cluster.id(0).await, id);
        assert_eq!(cluster[0].sql("SELECT count(*) FROM t WHERE v = -1").await.unwrap(), "0");
        assert_eq!([r#"action="rewind"#, r#"action="clone"#].map(|text| cluster[0].logged(text)), [1, 0]);
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn half_a_rewind_is_never_started_and_is_cloned_from_the_next_primary() {
    let mut cluster = Cluster::running(3, |_| {}).await;
    let source = cluster.strand_a_commit().await;
    // `pg_rewind` fetches blocks with this function, once it has begun to change its target.
    let stall = "SET allow_system_table_mods = on;
                 ALTER FUNCTION pg_read_binary_file(text, bigint, bigint, boolean) RENAME TO pg_read_blocks;
                 CREATE FUNCTION pg_catalog.pg_read_binary_file(text, bigint, bigint, boolean) RETURNS bytea
                 LANGUAGE sql AS 'SELECT pg_sleep(3600); SELECT NULL::bytea'";
    cluster[source].connect_to("postgres", "postgres").await.unwrap().batch_execute(stall).await.unwrap();
    cluster[0].start();
    let stalled =
        "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'howdah-copy' AND wait_event = 'PgSleep'";
    cluster.answers(source, stalled, "1").await;
    let starts = cluster[0].logged(r#"action="start"#);
    cluster[source].crash();

    assert_eq!(cluster.write().await, 3 - source);
    assert_eq!([r#"action="start"#, r#"acted action="clone"#].map(|text| cluster[0].logged(text)), [starts + 1, 1]);
    let undo = "SET allow_system_table_mods = on;
                DROP FUNCTION pg_read_binary_file(text, bigint, bigint, boolean);
                ALTER FUNCTION pg_read_blocks RENAME TO pg_read_binary_file";
    cluster[3 - source].connect_to("postgres", "postgres").await.unwrap().batch_execute(undo).await.unwrap();
    cluster[source].start();
    cluster.assert_nothing_lost().await;
    assert_eq!(cluster[0].sql("SELECT count(*) FROM t WHERE v = -1").await.unwrap(), "0");
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn a_reload_at_the_instant_of_a_start_does_not_kill_postgres() {
    let mut cluster = Cluster::running(1, |_| {}).await;
    cluster[0].kill_agent();
    let layout = &cluster[0].layout;
    let runner = Runner::connect(RunnerKind::Sole.socket(layout));
    let config_file = format!("--config-file={}", layout.run.join("postgresql.conf").display());
    runner.until(|_| true).await.unwrap();
    for _ in 0..3 {
        runner.stop(howdah_quorum::Shutdown::Clean).await.unwrap();
        runner
            .start(vec!["-D".to_owned(), layout.data().display().to_string(), config_file.clone()], None)
            .await
            .unwrap();
        runner.signal(Signal::HUP).await.unwrap();
        cluster.answers(0, "SELECT 1", "1").await;
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn strict_with_two_instances_releases_its_diverged_voter_and_never_commits_alone() {
    let mut cluster = Cluster::running(2, |config| config.durability = Durability::Strict).await;
    cluster[1].crash();
    cluster.begin_doomed_commit(0).await;
    cluster[0].crash();
    cluster[1].start();
    cluster.phase(1, howdah_proto::Phase::Opening).await;
    cluster[0].start();
    assert_eq!(cluster.assert_nothing_lost().await, 1);
    assert_eq!(cluster[1].logged("lead with sync []"), 0);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn an_emptied_data_directory_is_cloned_under_a_new_identity() {
    let mut cluster = Cluster::running(3, |_| {}).await;
    let id = cluster.id(0).await;
    cluster[0].crash();
    fs::remove_dir_all(cluster[0].layout.data()).unwrap();
    cluster[0].start();
    assert_ne!(cluster.assert_nothing_lost().await, 0);
    assert_ne!(cluster.id(0).await, id);
    assert_eq!(cluster[0].logged(r#"action="initdb""#), 1);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn a_standby_whose_wal_is_gone_climbs_to_a_clone() {
    let mut cluster = Cluster::running(2, |_| {}).await;
    cluster[1].terminate().await;
    for _ in 0..10 {
        cluster.write().await;
        cluster[0].sql("SELECT pg_switch_wal()").await.unwrap();
        cluster[0].sql("CHECKPOINT").await.unwrap();
    }
    cluster[1].start();
    cluster.assert_nothing_lost().await;
    assert_eq!(cluster[1].logged(r#"action="clone"#), 2);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn a_standby_with_no_room_for_two_copies_keeps_its_own_while_the_primary_has_a_bad_page() {
    for bin in [postgres_bin(), old_postgres_bin()] {
        let mut cluster = Cluster::running_from(&bin, 2, |config| config.volume_bytes = 64 << 20).await;
        // Nothing reads or writes its page again.
        cluster[0].sql("CREATE TABLE cold WITH (autovacuum_enabled = off) AS SELECT 1").await.unwrap();
        let file = cluster[0].sql("CHECKPOINT; SELECT pg_relation_filepath('cold')").await.unwrap();
        cluster.assert_nothing_lost().await;
        cluster[1].terminate().await;
        let [theirs, ours] = [0, 1].map(|n| cluster[n].layout.data().join(&file));
        let (sound, good_copy) = (fs::read(&theirs).unwrap(), fs::read(&ours).unwrap());
        fs::write(&theirs, [&sound[..8000], &[0xFF; 192]].concat()).unwrap();

        // As the last rung of the ladder leaves it.
        let path = cluster[1].layout.volume.join("member.json");
        let mut member: serde_json::Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        (member["member"]["id"], member["member"]["repair"]) = ("00000000000000c1".into(), "Clone".into());
        fs::write(&path, member.to_string()).unwrap();
        cluster[1].start();
        cluster.problem(1, "the primary has a damaged page").await;
        assert_eq!(fs::read(&ours).unwrap(), good_copy);

        fs::write(&theirs, sound).unwrap();
        cluster.assert_nothing_lost().await;
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn the_primary_slows_its_wal_while_a_standby_that_streams_is_far_behind() {
    let cluster = Cluster::running(3, |_| {}).await;
    let receiver = cluster[1].sql("SELECT pid FROM pg_stat_wal_receiver").await.unwrap();
    let receiver = Pid::from_raw(receiver.parse().unwrap()).unwrap();
    kill_process(receiver, Signal::STOP).unwrap();
    let burst = "SELECT pg_logical_emit_message(true, 'burst', repeat('x', 1 << 20)) FROM generate_series(1, 16)";
    eventually("WAL to be slowed", async || {
        cluster[0].sql(burst).await?;
        anyhow::ensure!(cluster[0].logged("slowing WAL") > 0, "it is not");
        Ok(())
    })
    .await;
    let slow =
        "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'howdah-agent' AND query LIKE '%COMMIT;'";
    cluster.answers(0, slow, "1").await;
    kill_process(receiver, Signal::CONT).unwrap();
    cluster.answers(0, slow, "0").await;
    cluster.assert_nothing_lost().await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn a_start_fixes_the_mode_the_lock_file_and_overrides() {
    let mut cluster = Cluster::running(1, |_| {}).await;
    cluster[0].crash();
    let data = cluster[0].layout.data();
    fs::set_permissions(&data, Permissions::from_mode(0o2770)).unwrap();
    fs::write(data.join("postmaster.pid"), "\0\0\0").unwrap();
    fs::write(data.join("postgresql.auto.conf"), "synchronous_standby_names = 'absent'\n").unwrap();
    cluster[0].start();
    cluster.assert_nothing_lost().await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn data_that_the_spec_cannot_run_is_blamed_on_the_field() {
    let mut cluster = Cluster::running(1, |_| {}).await;
    cluster[0].terminate().await;
    let path = cluster[0].layout.data().join("PG_VERSION");
    let version = fs::read(&path).unwrap();
    fs::write(&path, "13\n").unwrap();
    cluster[0].start();
    assert_eq!(cluster.problem(0, "spec.image: the data is of PostgreSQL 13").await.kind(), ProblemKind::BadSpec);

    // A server that started before the edit arrived would keep the agent's session.
    cluster[0].terminate().await;
    cluster.register.config.send_modify(|config| {
        drop(config.tuning.parameters.insert("session_preload_libraries".into(), "absent".into()))
    });
    fs::remove_file(cluster[0].layout.volume.join("config.json")).unwrap();
    fs::write(&path, version).unwrap();
    cluster[0].start();
    let problem = cluster.problem(0, r#"refuses connections: could not access file "absent""#).await;
    assert_eq!(problem.kind(), ProblemKind::BadSpec);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn another_clusters_data_is_neither_started_nor_erased() {
    let mut other = Cluster::running(1, |_| {}).await;
    let mut cluster = Cluster::running(2, |_| {}).await;
    other[0].terminate().await;
    cluster[1].crash();
    let data = cluster[1].layout.data();
    fs::remove_dir_all(&data).unwrap();
    fs::rename(other[0].layout.data(), &data).unwrap();
    let control = fs::read(data.join("global/pg_control")).unwrap();
    cluster[1].start();
    assert_eq!(cluster.problem(1, "another cluster").await.kind(), ProblemKind::ForeignData);
    cluster.write().await;
    assert_eq!(fs::read(data.join("global/pg_control")).unwrap(), control);
}
