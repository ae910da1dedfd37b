//! What users do inside PostgreSQL, none of which may cause a failover, delay one, or cost a standby.

use anyhow::Context;
use howdah_quorum::Epoch;
use serde_json::json;

use crate::harness::{Cluster, eventually, old_postgres_bin, postgres_bin};
use crate::provision::apply;

/// No election and no repair.
async fn assert_undisturbed(cluster: &Cluster) {
    assert_eq!((cluster.assert_nothing_lost().await, cluster.record().epoch), (0, Epoch(1)));
    assert_eq!([0, 1, 2].map(|n| cluster[n].logged(r#"action="stop"#)), [0; 3]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn a_lock_on_a_catalog_causes_no_failover_and_holds_up_none() {
    let mut cluster = Cluster::running(3, |_| {}).await;
    let holder = cluster[0].connect("postgres").await.unwrap();
    // Each lock outlasts `failover.after`, and reaches the standbys.
    let work = "SELECT pg_switch_wal(), pg_sleep(5); COMMIT";
    holder.batch_execute(&format!("BEGIN; LOCK pg_database, pg_authid; {work}")).await.unwrap();
    assert_undisturbed(&cluster).await;

    holder.batch_execute("BEGIN; LOCK pg_database").await.unwrap();
    cluster[0].kill_agent();
    cluster[0].start_agent();
    holder.batch_execute(work).await.unwrap();
    assert_undisturbed(&cluster).await;

    // The standbys keep a dead primary's locks until one of them is promoted.
    let readers = [cluster[1].connect("postgres").await.unwrap(), cluster[2].connect("postgres").await.unwrap()];
    holder.batch_execute("BEGIN; LOCK pg_database, pg_authid; SELECT pg_switch_wal()").await.unwrap();
    let replayed = "SELECT FROM pg_lock_status() WHERE relation = 'pg_authid'::regclass AND mode ~ 'Exclusive'";
    for reader in &readers {
        eventually("the lock to be replayed", async || Ok(reader.query_one(replayed, &[]).await?)).await;
    }
    cluster[0].crash();
    assert_ne!(cluster.write().await, 0);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn a_tablespace_and_an_endless_spill_are_refused_and_a_full_connection_table_is_reported() {
    let cluster =
        Cluster::running(1, |it| drop(it.tuning.parameters.insert("max_connections".into(), "20".into()))).await;
    let folder = cluster.dir.path().join("elsewhere");
    std::fs::create_dir(&folder).unwrap();
    let refusal = cluster[0].sql(&format!("CREATE TABLESPACE fast LOCATION '{}'", folder.display())).await.unwrap_err();
    assert!(format!("{refusal:#}").contains("pg_tblspc"), "{refusal:#}");

    let spill = "SELECT count(*) FROM generate_series(1, 10000000)";
    let refusal = cluster[0].sql(spill).await.unwrap_err();
    assert!(format!("{refusal:#}").contains("temp_file_limit"), "{refusal:#}");

    let reports = async |expected| {
        let told = async || (cluster[0].status().await?.exhausted_connections == expected).then_some(()).context("no");
        eventually("a report on the connections", told).await
    };
    let mut clients = Vec::new();
    while let Ok(client) = cluster[0].connect("app").await {
        clients.push(client);
    }
    reports(Some(17)).await;
    clients.clear();
    reports(None).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn what_howdah_logs_in_with_is_put_back() {
    let cluster = Cluster::running(3, |_| {}).await;
    assert_eq!(apply(&cluster, json!({})).await, []);
    let admin = cluster[0].connect("postgres").await.unwrap();
    let state = "SELECT concat_ws(' ', current_database(), current_setting('statement_timeout'), \
                 (pg_stat_file('PG_VERSION', false)).size)";
    for statements in [
        &["DROP DATABASE postgres WITH (FORCE)"][..],
        &[
            "ALTER DATABASE postgres ALLOW_CONNECTIONS false CONNECTION LIMIT 0",
            "REVOKE ALL ON DATABASE postgres FROM howdah_replication",
            "ALTER DATABASE postgres SET statement_timeout = 1",
            "ALTER ROLE howdah_replication NOLOGIN NOREPLICATION CONNECTION LIMIT 0",
            "ALTER ROLE howdah_replication RESET ALL",
        ],
        &[
            "ALTER DATABASE postgres SET session_preload_libraries = absent",
            "ALTER DATABASE postgres SET transaction_timeout = 20",
            "ALTER ROLE howdah_replication RESET ALL",
        ],
        &["ALTER ROLE postgres NOLOGIN"],
    ] {
        for statement in statements {
            admin.batch_execute(statement).await.unwrap();
        }
        assert_eq!(apply(&cluster, json!({})).await, [], "{statements:?}");
        let peer = cluster[0].connect_to("postgres", "howdah_replication").await.unwrap();
        assert_eq!(peer.query_one(state, &[]).await.unwrap().get::<_, &str>(0), "postgres 0 3");
    }
    assert!(cluster[0].connect_to("postgres", "app").await.is_err());
    admin.batch_execute("ALTER DATABASE postgres RESET ALL").await.unwrap();
    let mut dump = std::process::Command::new(cluster[0].bin.join("pg_dumpall"));
    let dump = dump.args(["--roles-only", "-U", "postgres", "-h"]).arg(&cluster[0].layout.run).output().unwrap();
    let dump = String::from_utf8(dump.stdout).unwrap();
    let settings: String = dump.lines().filter(|it| it.starts_with("ALTER ROLE howdah_replication SET")).collect();
    assert!(settings.contains("session_preload_libraries"), "{dump}");
    admin.batch_execute(&settings).await.unwrap();
    assert_undisturbed(&cluster).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn an_election_ends_the_queries_that_hold_replay_up_and_no_others() {
    let elects = async |bin: std::path::PathBuf, conflict: &'static str| {
        let mut cluster = Cluster::running_from(&bin, 3, |config| {
            config.tuning.parameters.insert("max_standby_streaming_delay".into(), "-1".into());
        })
        .await;
        cluster[0].sql("CREATE TABLE report AS SELECT 1 n").await.unwrap();
        let (mut readers, mut idlers) = (Vec::new(), Vec::new());
        for n in [1, 2] {
            cluster.answers(n, "TABLE report", "1").await;
            readers.push(cluster[n].connect("postgres").await.unwrap());
            readers[n - 1].batch_execute("BEGIN ISOLATION LEVEL REPEATABLE READ; TABLE report").await.unwrap();
            idlers.push(cluster[n].connect("app").await.unwrap());
        }
        for statement in conflict.split(';') {
            cluster[0].sql(statement).await.unwrap();
        }
        cluster.write().await;
        let is_held = "SELECT wait_event ~ 'relation|Conflict|BufferPin' FROM pg_stat_activity \
                       WHERE backend_type = 'startup'";
        cluster.answers(1, is_held, "t").await;
        cluster.answers(2, is_held, "t").await;
        cluster[0].terminate().await;
        let primary = cluster.write().await;
        assert!(readers[primary - 1].batch_execute("SELECT").await.is_err());
        idlers[primary - 1].batch_execute("SELECT").await.unwrap();
    };
    tokio::join!(
        elects(postgres_bin(), "ALTER TABLE report ADD m int"),
        elects(old_postgres_bin(), "DELETE FROM report; VACUUM (TRUNCATE false) report")
    );
}
