//! Data comes back: by a restore, a clone, a drill, and by hand. Making a source takes long, so each serves many checks.

mod copies;
mod disaster;
mod drills;
mod faults;
mod harmless;
mod import;
mod stock;

use std::fs;

use futures::StreamExt;
use howdah_archive::{Lineage, Origin, Timeline};
use howdah_contract::job::Task;
use howdah_contract::pod::secret;
use howdah_contract::report::ProblemKind;
use howdah_contract::repository::{Bootstrap, CloneConfig, Goal, Target};
use howdah_crds::backup::BackupType;
use howdah_crds::restore::{PostgresRestoreStatus, RestorePhase};
use howdah_quorum::Record;
use jiff::Timestamp;

use self::copies::{KEY_SECRET, assert_holds, founder, goal, new_key, rows};
use crate::harness::backups::archived;
use crate::harness::{Cluster, Instance, old_postgres_bin, postgres_bin};

const POINT: &str = "it's \"a\" \\ point\n1 0/0 %p";

/// A transaction, and the rows on either side of its commit.
struct Commit {
    xid: u64,
    before: String,
    after: String,
}

async fn commit(primary: &Instance, value: i64) -> Commit {
    let before = rows(primary).await;
    let xid = primary.sql(&format!("INSERT INTO t VALUES ({value}) RETURNING pg_current_xact_id()")).await.unwrap();
    Commit { xid: xid.parse().unwrap(), before, after: rows(primary).await }
}

async fn fail_over(cluster: &mut Cluster, from: usize) -> usize {
    cluster[from].crash();
    let primary = cluster.write().await;
    cluster[from].start();
    assert_eq!(cluster.healthy().await, primary);
    primary
}

async fn plan(source: &Cluster, goal: Goal) -> PostgresRestoreStatus {
    let job =
        source.job(Task::PlanRestore { restore: "undo".to_owned(), goal, incarnation: source.record().incarnation.0 });
    let result = job.run().await;
    let status = source.results.lock().unwrap().restores["undo"].clone();
    assert_eq!(result.is_ok(), status.plan.is_some(), "{result:?} with {status:?}");
    status
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn every_kind_of_target_is_reached_across_failovers() {
    let mut source = Cluster::new(3, |config| {
        archived(config);
        config.archive.as_mut().unwrap().repository.encryption_secret = Some(KEY_SECRET.to_owned());
        config.tuning.parameters.insert("track_commit_timestamp".to_owned(), "on".to_owned());
        config.tuning.parameters.insert("shared_preload_libraries".to_owned(), "pg_stat_statements".to_owned());
    });
    source.register.secrets.lock().unwrap().insert(KEY_SECRET.to_owned(), new_key());
    (0..3).for_each(|n| source[n].start());
    source.healthy().await;
    source[0].sql("CREATE TABLE t (v bigint); GRANT ALL ON t TO app; CREATE EXTENSION pg_walinspect").await.unwrap();
    source.write().await;
    let full = source.backup(BackupType::Full).await.id.unwrap();
    let at_full = rows(&source[0]).await;
    source.write().await;
    let (early, at_early) = (Timestamp::now(), rows(&source[0]).await);
    source.write().await;

    // The backup knows nothing of these limits, which the next primary has.
    source.register.config.send_modify(|config| {
        config.tuning.parameters.insert("max_connections".to_owned(), "150".to_owned());
        config.tuning.parameters.insert("max_prepared_transactions".to_owned(), "3".to_owned());
    });
    for n in [1, 2] {
        source[n].crash();
        fs::remove_file(source[n].layout.volume.join("config.json")).unwrap();
        source[n].start();
    }
    source.healthy().await;
    source.write().await;
    fs::remove_file(source[0].layout.volume.join("config.json")).unwrap();
    let n = fail_over(&mut source, 0).await;
    source[n].sql("BEGIN; INSERT INTO t VALUES (-1); PREPARE TRANSACTION 'held'").await.unwrap();
    source[n].sql(&format!("SELECT pg_create_restore_point($${POINT}$$)")).await.unwrap();
    let at_point = rows(&source[n]).await;
    source[n].sql("COMMIT PREPARED 'held'").await.unwrap();

    let from = source[n].sql("SELECT pg_current_wal_lsn()").await.unwrap();
    let Commit { xid, before, after } = commit(&source[n], -2).await;
    let record = format!("pg_get_wal_records_info('{from}', 'FF/0') WHERE xid = '{xid}' AND record_type = 'COMMIT'");
    let lsn = source[n].sql(&format!("SELECT start_lsn - '0/0' FROM {record}")).await.unwrap().parse().unwrap();
    let commit_time = format!("SELECT to_json(pg_xact_commit_timestamp('{xid}')) #>> '{{}}'");
    let time: Timestamp = source[n].sql(&commit_time).await.unwrap().parse().unwrap();
    source.write().await;

    let n = fail_over(&mut source, n).await;
    let first_incremental = source.backup(BackupType::Incremental).await.id.unwrap();
    let at_incremental = rows(&source[n]).await;
    source.write().await;
    let newest = source.backup(BackupType::Incremental).await.id.unwrap();
    source.write().await;
    let last = rows(&source[n]).await;
    assert_eq!(last.split(',').count(), source.acknowledged().len() + 2);

    // Nothing commits after this time, and until the Job asks, the last rows are not in the repository.
    let idle = goal(Target::Time(Timestamp::now()));
    assert_eq!(plan(&source, idle.clone()).await.plan.unwrap().backup, newest);
    let refused = plan(&source, goal(Target::RestorePoint("never made".to_owned()))).await;
    assert!(refused.phase == RestorePhase::Failed && refused.finished.is_some(), "{refused:?}");
    a_clone_of_a_standby_is_a_cluster_of_its_own(&source, (n + 1) % 3, &last).await;
    assert_eq!(drills::passes(&source).await, newest);
    (0..3).for_each(|n| source[n].crash());
    let unflushed = plan(&source, Goal::default()).await;
    assert!(unflushed.plan.is_some() && unflushed.message.unwrap().contains("none of its instances answers"));

    let from_full = Goal { backup: Some(full.clone()), ..Goal::default() };
    let mut cases = vec![
        (goal(Target::Backup(full.clone())), &at_full),
        (goal(Target::Backup(first_incremental.clone())), &at_incremental),
        (from_full.clone(), &last),
        (idle, &last),
    ];
    for target in [Target::Time(time), Target::Lsn(lsn), Target::Xid(xid)] {
        cases.extend([(goal(target.clone()), &before), (Goal { inclusive: true, ..goal(target) }, &after)]);
    }
    let restore =
        async |(goal, expected): (Goal, &String)| assert_holds(&mut founder(&source, 1, goal), expected).await;
    futures::stream::iter(cases).for_each_concurrent(3, restore).await;

    // A volume that has no room to combine the chain gets the same rows from its full backup.
    let mut cramped = founder(&source, 1, goal(Target::Backup(first_incremental)));
    cramped.register.config.send_modify(|config| config.volume_bytes = 64 << 20);
    assert_holds(&mut cramped, &at_incremental).await;
    assert_eq!(cramped[0].logged(&format!("backup={full}")), 1);
    drop(cramped);

    a_prepared_transaction_is_kept(&source, &at_point).await;
    a_cluster_of_the_same_name_takes_the_sources_place(&source, early, &at_early).await;
    faults::are_named_and_never_give_a_database(&source, &full, &last).await;
    stock::assert_restores(&source, "", &last);
}

async fn a_clone_of_a_standby_is_a_cluster_of_its_own(source: &Cluster, standby: usize, expected: &str) {
    let from = CloneConfig { host: source[standby].ip.to_string(), certificate_secret: "theirs".to_owned() };
    let mut clone = Cluster::new(1, |config| config.bootstrap = Bootstrap::Clone(from));
    clone[0].start();
    assert_eq!(clone.problem(0, "no Secret theirs").await.kind(), ProblemKind::BadSpec);
    clone[0].crash();
    let read = |name: &str| (name.to_owned(), fs::read(source[0].layout.secrets.join(name)).unwrap());
    let certificates = [secret::CA_CERT, secret::PEER_CERT, secret::PEER_KEY].map(read).into();
    clone.register.secrets.lock().unwrap().insert("theirs".to_owned(), certificates);
    assert_holds(&mut clone, expected).await;
    clone.write().await;
    assert_eq!(rows(&source[standby]).await, expected);
}

async fn a_prepared_transaction_is_kept(source: &Cluster, expected: &str) {
    let mut copy = founder(source, 1, goal(Target::RestorePoint(POINT.to_owned())));
    copy[0].start();
    assert_eq!(copy.problem(0, "raise max_prepared_transactions").await.kind(), ProblemKind::BadSpec);
    copy.register.config.send_modify(|config| {
        config.tuning.parameters.insert("max_prepared_transactions".to_owned(), "1".to_owned());
    });
    copy.healthy().await;
    assert_eq!(rows(&copy[0]).await, expected);
    assert_eq!(copy[0].sql("SELECT gid FROM pg_prepared_xacts").await.unwrap(), "held");
}

/// Its target is on the first timeline, though the source's history goes on.
async fn a_cluster_of_the_same_name_takes_the_sources_place(source: &Cluster, time: Timestamp, expected: &str) {
    let mut successor = founder(source, 2, goal(Target::Time(time)));
    successor.register.record.send_replace(Record::new("second".into(), "db-0".into()));
    successor.register.config.send_modify(|config| config.archive = source.register.config.borrow().archive.clone());
    successor[1].start();
    assert_holds(&mut successor, expected).await;
    let data = successor[0].layout.data();
    let origin: Origin = serde_json::from_slice(&fs::read(data.join("howdah-origin.json")).unwrap()).unwrap();
    assert_eq!((origin.succeeds.unwrap().as_str(), origin.presumed), ("first", true));
    let timeline = Timeline(source.record().timeline.0 + 1);
    let history = fs::read(data.join("pg_wal").join(timeline.history_name())).unwrap();
    let timelines: Vec<_> = Lineage::parse(timeline, &history).unwrap().timelines().skip(1).collect();
    assert_eq!(timelines, [(timeline, origin.restored_from.unwrap().lsn)]);

    successor.backup(BackupType::Full).await;
    successor.write().await;
    successor.flush().await;
    assert_holds(&mut founder(&successor, 1, Goal::default()), &rows(&successor[0]).await).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn the_oldest_major_version_restores_and_a_drill_passes_only_sound_data() {
    let source = Cluster::running_from(&old_postgres_bin(), 1, archived).await;
    drills::fails(&source, "there is no backup").await;
    let backup = source.backup(BackupType::Full).await.id.unwrap();
    let Commit { xid, before, .. } = commit(&source[0], -1).await;
    source.flush().await;

    let mut copy = founder(&source, 1, goal(Target::Xid(xid)));
    copy[0].bin = postgres_bin();
    copy[0].start();
    assert_eq!(copy.problem(0, "spec.image: the backup is of PostgreSQL 14").await.kind(), ProblemKind::BadSpec);
    copy[0].crash();
    copy[0].bin = old_postgres_bin();
    assert_holds(&mut copy, &before).await;
    stock::assert_restores(&source, &format!("recovery_target_xid = {xid}\nrecovery_target_inclusive = off"), &before);

    assert_eq!(drills::passes(&source).await, backup);
    an_empty_repository_elsewhere_is_no_reason_to_start_empty(&source).await;
    drills::finds_damage(&source).await;
}

async fn an_empty_repository_elsewhere_is_no_reason_to_start_empty(source: &Cluster) {
    let mut again = founder(source, 1, Goal::default());
    again.register.config.send_modify(|config| {
        archived(config);
        let own = std::mem::replace(&mut config.archive.as_mut().unwrap().repository, copies::repository_of(source));
        let mut restore = copies::restore_config(own, Goal::default());
        restore.initialize_if_empty = true;
        config.bootstrap = Bootstrap::Restore(restore);
    });
    again[0].start();
    assert_eq!(again.problem(0, "already holds backups").await.kind(), ProblemKind::BadSpec);
    assert!(!again[0].layout.data().exists());
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn no_empty_database_is_made_until_the_repository_is_known_to_be_empty() {
    let mut cluster = Cluster::new(1, archived);
    let (claims, away) = (cluster[0].layout.claims.clone(), cluster.dir.path().join("away"));
    fs::rename(&claims, &away).unwrap();
    cluster[0].start();
    cluster.problem(0, "cannot tell whether the repository holds backups").await;
    let restore = |if_empty| {
        let mut restore = copies::restore_config(crate::harness::backups::repository(), Goal::default());
        restore.initialize_if_empty = if_empty;
        cluster.register.config.send_modify(|config| config.bootstrap = Bootstrap::Restore(restore));
    };
    restore(false);
    cluster.problem(0, "spec.bootstrap.restore: cannot list").await;
    fs::rename(&away, &claims).unwrap();
    cluster.register.config.send_modify(|config| config.max_lag_bytes += 1);
    assert_eq!(cluster.problem(0, "holds no backup").await.kind(), ProblemKind::BadSpec);

    fs::rename(&claims, &away).unwrap();
    restore(true);
    cluster.problem(0, "spec.bootstrap.restore: cannot list").await;
    assert!(!cluster[0].layout.data().exists());
    fs::rename(&away, &claims).unwrap();
    cluster.healthy().await;
    assert_eq!(cluster[0].status().await.unwrap().problem, None);
}
