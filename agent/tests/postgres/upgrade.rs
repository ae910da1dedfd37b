//! Major upgrades. `./dev test` goes from the oldest version that Howdah supports to the newest. The first test takes
//! any other pair too.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use howdah_contract::config::AgentConfig;
use howdah_contract::report::UpgradeTaskStage;
use howdah_quorum::{Upgrade, UpgradeStage};
use serde_json::json;

use crate::harness::{Cluster, eventually, major, old_postgres_bin, postgres_bin, provision};

const VERSION: &str = "SELECT current_setting('server_version_num')::int / 10000";
const FIXTURES: &str = "
    CREATE EXTENSION citext VERSION '1.4';
    CREATE EXTENSION pg_trgm VERSION '1.5';
    CREATE UNLOGGED TABLE scratch AS SELECT 1 AS v;
    CREATE TABLE wide AS SELECT n, repeat(md5(n::text), 200) AS body FROM generate_series(1, 2000) n;
    CREATE INDEX ON wide (n);
    SELECT lo_from_bytea(77, 'large');
    CREATE TABLE ddl_log (tag text);
    CREATE TABLE unanalyzable AS SELECT 0 AS n;
    CREATE FUNCTION fickle(n int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT 1 / n';
    CREATE STATISTICS fails ON (fickle(n)) FROM unanalyzable;
    VACUUM wide";
/// It fails under any search path but the usual one.
const EVENT_TRIGGER: &str = "
    CREATE FUNCTION log_ddl() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO ddl_log VALUES (tg_tag); END';
    CREATE EVENT TRIGGER \"Log DDL\" ON ddl_command_end EXECUTE FUNCTION log_ddl();
    ALTER EVENT TRIGGER \"Log DDL\" ENABLE ALWAYS";

/// A cluster that serves from the old version, in pods that have the new one too.
async fn prepared(size: usize, adjust: impl FnOnce(&mut AgentConfig), wal_volumes: bool) -> Cluster {
    let mut cluster = Cluster::new(size, adjust);
    for n in 0..size {
        (cluster[n].bin, cluster[n].next) = (old_postgres_bin(), Some((major(&postgres_bin()), postgres_bin())));
        cluster[n].layout.wal_volume = wal_volumes.then(|| cluster[n].layout.volume.with_file_name("wal"));
        cluster[n].layout.wal_volume.iter().for_each(|volume| std::fs::create_dir(volume).unwrap());
        cluster[n].start();
    }
    cluster.healthy().await;
    cluster[0].connect("app").await.unwrap().batch_execute("CREATE TABLE t (v bigint)").await.unwrap();
    cluster.write().await;
    cluster
}

/// Returns the primary's objection, or nothing once it has none.
async fn verdict(cluster: &Cluster, mentioning: Option<&str>) -> Option<String> {
    let primary = cluster.healthy().await;
    eventually("the check", async || {
        let task = cluster[primary].status().await?.upgrade_task.context("there is no task")?;
        let objection = task.problem.as_ref().map(|problem| problem.message.clone());
        let is_awaited = |words| objection.as_ref().is_some_and(|it| it.contains(words));
        ensure!(mentioning.map_or(task.stage() == UpgradeTaskStage::Checked, is_awaited), "{task:?}");
        Ok(objection)
    })
    .await
}

fn begin(cluster: &Cluster) {
    let stage = UpgradeStage::UnderWay { next: "second".into() };
    let upgrade = Upgrade { version: major(&postgres_bin()), order: "test".to_owned(), attempt: 1, stage };
    cluster.register.record.send_modify(|record| *record = record.upgrading(upgrade));
}

async fn outcome(cluster: &Cluster) -> UpgradeStage {
    cluster.record_where(|record| record.upgrading_into().is_none()).await.upgrade.unwrap().stage
}

async fn assert_all_run(cluster: &Cluster, size: usize, bin: PathBuf) -> usize {
    // An agent that has yet to hear of the outcome still looks healthy.
    eventually("the journals to go", async || {
        ensure!((0..size).all(|n| !cluster[n].layout.volume.join("upgrade.json").exists()));
        Ok(())
    })
    .await;
    let primary = cluster.assert_nothing_lost().await;
    for n in 0..size {
        cluster.answers(n, VERSION, &major(&bin).to_string()).await;
    }
    primary
}

async fn inode_of_wide(cluster: &Cluster, n: usize) -> u64 {
    let path = eventually("the table", async || cluster[n].sql("SELECT pg_relation_filepath('wide')").await).await;
    std::fs::metadata(cluster[n].layout.data().join(path)).unwrap().ino()
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn all_instances_keep_their_own_files_and_any_can_lead_afterwards() {
    let mut cluster = prepared(3, |_| {}, true).await;
    for statement in FIXTURES.split(';').chain([EVENT_TRIGGER]) {
        cluster[0].sql(statement).await.unwrap();
    }
    let pinned = json!({"databases": [{"name": "app", "extensions": [{"name": "pg_trgm", "version": "1.5"}]}]});
    cluster.register.config.send_modify(|config| config.provision = provision(pinned));
    cluster
        .register
        .config
        .send_modify(|config| _ = config.tuning.parameters.insert("work_mem".to_owned(), "5MB".to_owned()));
    cluster.answers(0, "SHOW work_mem", "5MB").await;
    verdict(&cluster, None).await;
    let inodes = [inode_of_wide(&cluster, 0).await, inode_of_wide(&cluster, 1).await, inode_of_wide(&cluster, 2).await];
    let (before, clones) = (cluster.record(), cluster[1].logged("action=\"clone"));
    begin(&cluster);
    assert_eq!(outcome(&cluster).await, UpgradeStage::Done);
    let primary = assert_all_run(&cluster, 3, postgres_bin()).await;
    assert_eq!((cluster.record().incarnation.0.as_str(), cluster.record().voter_set), ("second", before.voter_set));
    for (n, inode) in inodes.into_iter().enumerate() {
        assert_eq!(inode_of_wide(&cluster, n).await, inode);
        let wal = cluster[n].layout.data().join("pg_wal").read_link().unwrap();
        assert_eq!(wal.parent(), cluster[n].layout.wal_volume.as_deref());
    }
    assert_eq!(cluster[1].logged("action=\"clone"), clones);
    let current = "SELECT installed_version = default_version FROM pg_available_extensions WHERE name = 'citext'";
    cluster.answers(primary, current, "t").await;
    let triggers = "SELECT evtenabled::text || (SELECT count(*) FROM ddl_log) FROM pg_event_trigger";
    cluster.answers(primary, triggers, "A0").await;
    cluster
        .answers(primary, "SELECT last_analyze IS NOT NULL FROM pg_stat_user_tables WHERE relname = 'wide'", "t")
        .await;
    cluster
        .answers(primary, "SELECT count(*) FROM pg_shdescription WHERE description = 'second is upgraded'", "1")
        .await;
    cluster.answers(primary, "SELECT extversion FROM pg_extension WHERE extname = 'pg_trgm'", "1.5").await;
    cluster.answers(primary, "SELECT count(*) FROM scratch", "1").await;

    cluster[primary].crash();
    let candidate = cluster.write().await;
    let sound = "CREATE EXTENSION amcheck; SELECT count(*) || encode(lo_get(77), 'escape') || (SELECT count(*) FROM scratch) \
        || bt_index_parent_check('wide_n_idx', true)::text || (SELECT count(*) FROM verify_heapam('wide')) FROM wide";
    assert_eq!(cluster[candidate].sql(sound).await.unwrap(), "2000large00");
    (cluster[primary].bin, cluster[primary].next) = (postgres_bin(), None);
    cluster[primary].start();
    assert_all_run(&cluster, 3, postgres_bin()).await;
    let entries = |n: usize| std::fs::read_dir(cluster[n].layout.wal_volume.as_ref().unwrap()).unwrap();
    let left = |n: usize| entries(n).filter(|entry| entry.as_ref().unwrap().path().is_dir()).count();
    assert_eq!(([0, 1, 2].map(left), cluster[candidate].layout.volume.join("upgrade").exists()), ([1; 3], false));
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn what_the_new_version_cannot_take_is_named_while_the_old_one_serves() {
    let cluster = prepared(
        1,
        |config| {
            config.tuning.parameters.insert("wal_level".to_owned(), "logical".to_owned());
            config.initdb = vec!["--encoding=LATIN1".to_owned(), "--locale=C".to_owned()];
        },
        false,
    )
    .await;
    let started = cluster[0].sql("SELECT pg_postmaster_start_time()").await.unwrap();
    // Any edit of the parameters has the primary check again at once.
    let edit = |name: &str, value: Option<&str>| {
        cluster.register.config.send_modify(|config| {
            config.tuning.parameters.remove(name);
            config.tuning.parameters.extend(value.map(|value| (name.to_owned(), value.to_owned())));
        });
    };
    for (n, (cause, words, cure)) in [
        ("CREATE TABLE r (c regproc)", "public.r.c", "DROP TABLE r"),
        ("CREATE VIEW v AS SELECT pg_is_in_backup()", "function pg_is_in_backup() does not exist", "DROP VIEW v"),
        ("CREATE EXTENSION adminpack", "lacks the extension \"adminpack\"", "DROP EXTENSION adminpack"),
        (
            "SELECT pg_create_logical_replication_slot('s', 'pgoutput')",
            "slots [\"s\"]",
            "SELECT pg_drop_replication_slot('s')",
        ),
    ]
    .into_iter()
    .enumerate()
    {
        cluster[0].sql(cause).await.unwrap();
        edit("work_mem", Some(&format!("{}MB", n + 1)));
        assert!(verdict(&cluster, Some(words)).await.unwrap().starts_with("spec."));
        cluster[0].sql(cure).await.unwrap();
    }
    edit("force_parallel_mode", Some("off"));
    verdict(&cluster, Some("force_parallel_mode")).await;
    edit("force_parallel_mode", None);
    verdict(&cluster, None).await;
    assert_eq!(cluster[0].sql("SELECT pg_postmaster_start_time()").await.unwrap(), started);

    begin(&cluster);
    assert_eq!(outcome(&cluster).await, UpgradeStage::Done);
    assert_all_run(&cluster, 1, postgres_bin()).await;
    cluster
        .answers(0, "SELECT current_setting('server_encoding') || current_setting('data_checksums')", "LATIN1on")
        .await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn a_failure_after_the_files_are_linked_goes_back_and_so_does_a_lost_primary() {
    let mut cluster = prepared(2, |_| {}, false).await;
    let is_linking = |cluster: &Cluster| cluster[0].layout.data().join("global/pg_control.old").exists();
    let linked = async |cluster: &Cluster| {
        let soon = async {
            while !is_linking(cluster) {
                tokio::time::sleep(std::time::Duration::from_millis(5)).await;
            }
        };
        tokio::time::timeout(std::time::Duration::from_secs(150), soon).await.unwrap();
    };
    for lose_primary in [false, true] {
        begin(&cluster);
        // Without the API nothing can be decided, so the fault is sure to come first.
        cluster.phase(0, howdah_proto::Phase::Upgrading).await;
        cluster.set_api_down(true);
        linked(&cluster).await;
        let victim = usize::from(!lose_primary);
        cluster[victim].crash();
        cluster.set_api_down(false);
        assert!(matches!(outcome(&cluster).await, UpgradeStage::Abandoned { lasting: false, .. }));
        if !lose_primary {
            cluster.phase(0, howdah_proto::Phase::Opening).await;
        }
        cluster[victim].start();
        if assert_all_run(&cluster, 2, old_postgres_bin()).await != 0 {
            cluster.ask(howdah_quorum::Verb::Switchover, 0);
            cluster.record_where(|record| record.primary.as_ref().is_some_and(|it| it.instance.0 == "db-0")).await;
            cluster.healthy().await;
        }
    }
    begin(&cluster);
    assert_eq!(outcome(&cluster).await, UpgradeStage::Done);
    // One that dies between the decision and its own part of it finishes when it is back.
    cluster[1].crash();
    cluster[1].start();
    assert_all_run(&cluster, 2, postgres_bin()).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn a_schema_that_has_gone_bad_since_the_check_leaves_a_single_instance_as_it_was() {
    let cluster = prepared(1, |_| {}, false).await;
    cluster[0].sql("CREATE VIEW v AS SELECT pg_is_in_backup()").await.unwrap();
    begin(&cluster);
    let UpgradeStage::Abandoned { why, lasting: true } = outcome(&cluster).await else {
        panic!("{:?}", cluster.record())
    };
    assert!(why.contains("pg_is_in_backup"), "{why}");
    assert_all_run(&cluster, 1, old_postgres_bin()).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn data_without_checksums_stays_without() {
    let mut cluster = prepared(1, |_| {}, false).await;
    cluster.terminate().await;
    let mut disable = std::process::Command::new(old_postgres_bin().join("pg_checksums"));
    assert!(disable.args(["--disable", "--no-sync"]).arg(cluster[0].layout.data()).status().unwrap().success());
    cluster[0].start();
    cluster.healthy().await;
    begin(&cluster);
    assert_eq!(outcome(&cluster).await, UpgradeStage::Done);
    assert_all_run(&cluster, 1, postgres_bin()).await;
    cluster.answers(0, "SHOW data_checksums", "off").await;
}
