//! WAL reaches the repository whole, and backups are taken of it.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use anyhow::{Context, ensure};
use howdah_archive::{Lsn, Segment};
use howdah_contract::job::{Drill, DrillOutcome};
use howdah_contract::report::Archive;
use howdah_crds::backup::{BackupPhase, BackupType};
use howdah_quorum::Verb;

use crate::harness::backups::archived;
use crate::harness::{Cluster, eventually};

const SLOTS: &str = "SELECT count(*) FROM pg_replication_slots WHERE slot_name = 'howdah_archive'";

/// Ends segments, each with a commit in it, and returns the last.
async fn fill_segments(cluster: &Cluster, count: usize) -> Segment {
    let mut end = String::new();
    for _ in 0..count {
        end = cluster[cluster.write().await].sql("SELECT pg_switch_wal()").await.unwrap();
    }
    end.parse::<Lsn>().unwrap().last_segment()
}

/// Takes the shared volume away, or gives it back.
fn set_reachable(cluster: &Cluster, reachable: bool) {
    let (here, away) = (cluster[0].layout.claims.clone(), cluster.dir.path().join("away"));
    if reachable { fs::rename(away, here) } else { fs::rename(here, away) }.unwrap();
}

fn wants_backup(archive: &Archive) -> Option<&str> {
    Some(&archive.backups.as_ref()?.want.as_ref()?.token)
}

fn is_restorable(archive: &Archive) -> bool {
    let has_window = archive.backups.as_ref().is_some_and(|it| it.restorable_from_micros.is_some());
    has_window && archive.failure.is_empty() && wants_backup(archive).is_none()
}

async fn all_hold_wal(cluster: &Cluster, expected: &str) {
    for n in 0..3 {
        cluster.answers(n, SLOTS, expected).await;
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn a_failover_while_the_repository_is_away_leaves_no_gap() {
    let mut cluster = Cluster::running(3, archived).await;
    all_hold_wal(&cluster, "1").await;
    cluster.archive_where(|archive| wants_backup(archive).is_some()).await;
    let full = cluster.backup(BackupType::Full).await;
    assert_eq!((full.phase, full.instance.as_deref()), (BackupPhase::Succeeded, Some("db-1")));
    cluster.archive_where(is_restorable).await;

    set_reachable(&cluster, false);
    let last = fill_segments(&cluster, 7).await;
    let failing = cluster.archive_where(|archive| !archive.failure.is_empty()).await;
    assert!(failing.archived_until_micros.is_some());
    // Without their slots, the standbys would now remove what is beyond wal_keep_size.
    cluster[0].sql("CHECKPOINT").await.unwrap();
    let end = cluster[0].sql("SELECT pg_current_wal_lsn()").await.unwrap();
    for n in [1, 2] {
        cluster.answers(n, &format!("SELECT pg_last_wal_replay_lsn() >= '{end}'"), "t").await;
        cluster[n].sql("CHECKPOINT").await.unwrap();
    }
    cluster[0].crash();
    cluster.write().await;
    set_reachable(&cluster, true);
    cluster.flush().await;

    let catalog = cluster.catalog().await;
    assert!(catalog.wal.run_end(catalog.manifests[0].start.lsn.segment()) > Some(last));
    assert_eq!(catalog.lineage.head().0, cluster.record().timeline.0);
    cluster.archive_where(is_restorable).await;
    damaged_bookkeeping_is_written_anew(&mut cluster).await;
    let released =
        format!("SELECT restart_lsn >= '{}' FROM pg_replication_slots WHERE slot_name = 'howdah_archive'", last.end());
    for n in [1, 2] {
        cluster.answers(n, &released, "t").await;
    }
    let incremental = cluster.backup(BackupType::Incremental).await;
    assert!(incremental.data_bytes.unwrap() < full.data_bytes.unwrap() / 2, "{incremental:?} after {full:?}");

    let (started, message) = (jiff::Timestamp::now(), "a part is damaged".to_owned());
    let outcome = DrillOutcome::Failed { finished: started, message, damaged: None };
    cluster.results.lock().unwrap().drills.push(Drill { format: 1, job: "drill".to_owned(), started, outcome });
    assert_eq!(cluster.backup_keeping(BackupType::Incremental, 3600).await.kind, Some(BackupType::Full));
}

/// Has an instance cloned anew while the repository lacks some WAL, and returns the last segment of that.
async fn clone_during_an_outage(cluster: &mut Cluster, n: usize) -> Segment {
    set_reachable(cluster, false);
    let last = fill_segments(cluster, 2).await;
    cluster[n].crash();
    fs::remove_dir_all(cluster[n].layout.data()).unwrap();
    cluster[n].start();
    cluster.healthy().await;
    last
}

async fn assert_no_gap(cluster: &Cluster, last: Segment) {
    set_reachable(cluster, true);
    cluster.flush().await;
    let wal = cluster.catalog().await.wal;
    assert!(wal.run_end(wal.first().unwrap()) > Some(last), "{wal:?}");
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn a_standby_that_was_cloned_while_the_repository_was_away_leaves_no_gap() {
    let mut cluster = Cluster::running(2, archived).await;
    cluster.flush().await;
    let copies = |cluster: &Cluster, n: usize| cluster[n].layout.data().join("pg_wal/unarchived");

    // It has no copies, so it gets the segments from the former primary when their turn comes.
    let last = clone_during_an_outage(&mut cluster, 1).await;
    eventually("a file in place of the copies", async || {
        let _may_not_exist = fs::remove_dir_all(copies(&cluster, 1));
        Ok(fs::write(copies(&cluster, 1), "")?)
    })
    .await;
    cluster.ask(Verb::Switchover, 1);
    cluster.phase(1, howdah_proto::Phase::Serving).await;
    assert_no_gap(&cluster, last).await;

    // Here the only other instance is lost for good.
    cluster.healthy().await;
    let last = clone_during_an_outage(&mut cluster, 0).await;
    eventually("copies", async || (cluster[0].logged("copied WAL that is not").checked_sub(1)).context("none")).await;
    cluster[1].crash();
    assert_eq!(cluster.write().await, 0);
    assert_no_gap(&cluster, last).await;
    eventually("the copies to go", async || {
        ensure!(fs::read_dir(copies(&cluster, 0))?.next().is_none());
        Ok(())
    })
    .await;
}

async fn damaged_bookkeeping_is_written_anew(cluster: &mut Cluster) {
    let (primary, record) = (cluster.write().await, cluster.record());
    let (folder, timeline) = (cluster.repository_folder().join(&record.incarnation.0), record.timeline.0);
    cluster[primary].kill_agent();
    for object in [format!("progress/{timeline:08X}.json"), format!("wal/{timeline:08X}.history")] {
        fs::write(fs::canonicalize(folder.join(object)).unwrap(), "rot").unwrap();
    }
    cluster[primary].start_agent();
    cluster.flush().await;
    assert_eq!(cluster.catalog().await.progress.unwrap().timeline.0, timeline);
    cluster.archive_where(is_restorable).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn wal_that_no_standby_has_is_never_archived_and_a_standby_that_is_far_behind_is_fed_from_the_archive() {
    let mut cluster = Cluster::running(3, archived).await;
    cluster.flush().await;
    cluster[1].crash();
    cluster[2].crash();
    let commit = cluster.begin_doomed_commit(0).await;
    let stranded: Lsn = cluster[0].sql("SELECT pg_switch_wal()").await.unwrap().parse().unwrap();
    cluster.phase(0, howdah_proto::Phase::Blocked).await;
    assert!(cluster.catalog().await.wal.last() < Some(stranded.segment()));
    cluster[0].crash();
    assert!(!commit.await.unwrap());
    (0..3).rev().for_each(|n| cluster[n].start());
    let primary = cluster.assert_nothing_lost().await;

    let away = (primary + 1) % 3;
    let id = cluster.id(away).await;
    cluster[away].crash();
    let first = fill_segments(&cluster, 1).await;
    cluster.register.config.send_modify(|config| {
        config.tuning.parameters.extend(
            [("max_slot_wal_keep_size", "64MB"), ("wal_keep_size", "0")]
                .map(|(name, value)| (name.to_owned(), value.to_owned())),
        );
    });
    let needed =
        cluster[primary].layout.data().join("pg_wal").join(cluster.catalog().await.lineage.name_of(first).to_string());
    while needed.exists() {
        assert!(fill_segments(&cluster, 1).await.0 < first.0 + 30, "the primary keeps {}", needed.display());
        cluster.flush().await;
        cluster[primary].sql("CHECKPOINT").await.unwrap();
    }
    cluster[away].start();
    cluster.assert_nothing_lost().await;
    assert!(cluster[away].logged("fetched WAL from the repository") > 0);
    assert_eq!(cluster.id(away).await, id, "it was rewound or cloned");
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn archiving_starts_and_stops_with_no_restart_and_a_gap_calls_for_a_full_backup() {
    let cluster = Cluster::running(1, |_| {}).await;
    let started = cluster[0].sql("SELECT pg_postmaster_start_time()").await.unwrap();
    assert_eq!(cluster[0].sql(SLOTS).await.unwrap(), "0");
    cluster.register.config.send_modify(|config| {
        archived(config);
        config.volume_bytes = 256 << 20;
    });
    let first = cluster.archive_where(|archive| wants_backup(archive).is_some()).await;
    let only = cluster.backup_keeping(BackupType::Incremental, 3600).await;
    assert!(only.kind == Some(BackupType::Full) && only.message.is_some(), "{only:?}");
    cluster.archive_where(is_restorable).await;

    // The database goes on, and the volume does not fill, however long the repository is away.
    set_reachable(&cluster, false);
    let went_away = jiff::Timestamp::now();
    fill_segments(&cluster, 10).await;
    cluster[0].sql("CHECKPOINT").await.unwrap();
    cluster.archive_where(|archive| !archive.failure.is_empty()).await;
    cluster.set_api_down(true);
    set_reachable(&cluster, true);
    cluster.flush().await;
    cluster.set_api_down(false);
    let second = cluster.archive_where(|archive| archive.failure.is_empty() && wants_backup(archive).is_some()).await;
    assert_ne!(wants_backup(&first), wants_backup(&second));
    let severed = second.backups.unwrap().severed.unwrap();
    assert!(severed.from_micros <= severed.until_micros && severed.until_micros < went_away.as_microsecond());
    assert_eq!(cluster[0].logged("max_replication_slots"), 0);

    let newest = cluster.backup_keeping(BackupType::Incremental, 0).await;
    assert_eq!(newest.kind, Some(BackupType::Full));
    cluster.archive_where(is_restorable).await;
    let kept: Vec<_> = cluster.catalog().await.manifests.iter().map(|it| it.id.to_string()).collect();
    assert_eq!(kept, [newest.id.unwrap()]);
    assert!(cluster.results.lock().unwrap().scheduled.keys().eq(&newest.job));

    cluster.register.config.send_modify(|config| config.archive = None);
    cluster.answers(0, SLOTS, "0").await;
    assert_eq!(cluster[0].sql("SELECT pg_postmaster_start_time()").await.unwrap(), started);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn a_commit_is_archived_unasked_even_while_the_backups_cannot_be_read() {
    let mut cluster = Cluster::running(1, archived).await;
    let id = cluster.backup(BackupType::Full).await.id.unwrap();
    let manifest = cluster.repository_folder().join(format!("first/backups/{id}.json"));
    let set_mode = |mode| fs::set_permissions(&manifest, PermissionsExt::from_mode(mode)).unwrap();
    cluster[0].kill_agent();
    set_mode(0);
    cluster[0].start_agent();
    cluster.archive_where(|archive| archive.failure.contains("cannot read what the repository holds")).await;
    cluster.flush().await;
    let line = cluster.line();
    cluster.write().await;
    let committed = jiff::Timestamp::now();
    eventually("the commit to be archived", async || {
        let progress = line.progress().await?.pop().context("no progress")?;
        ensure!(progress.time > Some(committed), "{progress:?}");
        Ok(())
    })
    .await;
    // Each new start stores a piece.
    assert!(cluster[0].logged("archiving WAL") < 8);
    set_mode(0o660);
    cluster.archive_where(is_restorable).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn a_final_flush_ends_the_clients_and_is_done_only_once_their_last_commit_can_be_restored() {
    let cluster = Cluster::running(1, archived).await;
    let ask = |id: Option<&str>| cluster.register.config.send_modify(|config| config.final_flush = id.map(Into::into));
    let is_done = async || cluster[0].status().await.unwrap().final_flush.is_some_and(|it| it.done);
    let refuses = async |why: &str| {
        eventually(why, async || (cluster[0].logged(why) > 0).then_some(()).context("it is not logged")).await;
        assert!(!is_done().await);
    };
    let client = cluster[0].connect("app").await.unwrap();
    client.batch_execute("SET application_name = 'howdah-agent'").await.unwrap();
    ask(Some("first"));
    refuses("no backup reaches the end of the archive").await;
    assert!(client.batch_execute("INSERT INTO t VALUES (-1)").await.is_err());
    assert!(cluster[0].connect("app").await.is_err());
    cluster.backup(BackupType::Full).await;

    ask(None);
    set_reachable(&cluster, false);
    let end: Lsn = cluster[cluster.write().await].sql("SELECT pg_current_wal_lsn()").await.unwrap().parse().unwrap();
    ask(Some("second"));
    cluster.archive_where(|archive| !archive.failure.is_empty()).await;
    assert!(!is_done().await);
    set_reachable(&cluster, true);
    eventually("the final flush", async || is_done().await.then_some(()).context("it is not done")).await;
    assert!(cluster.catalog().await.wal.last() >= Some(end.segment()));
    assert!(cluster[0].sql("CREATE TABLE late ()").await.is_err());
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn the_last_commits_are_archived_when_all_pods_stop_at_once() {
    let mut cluster = Cluster::running(3, archived).await;
    cluster.flush().await;
    let end = cluster[cluster.write().await].sql("SELECT pg_current_wal_lsn()").await.unwrap();
    cluster.terminate().await;
    assert!(cluster.catalog().await.wal.last() >= Some(end.parse::<Lsn>().unwrap().segment()));
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn a_backup_that_had_to_try_again_ends_with_no_error() {
    let cluster = Cluster::running(1, archived).await;
    cluster.flush().await;
    set_reachable(&cluster, false);
    cluster.write().await;
    cluster.archive_where(|archive| !archive.failure.is_empty()).await;
    let recover = async {
        let has_failed = || cluster.results.lock().unwrap().backups.values().any(|status| status.last_error.is_some());
        eventually("a failed attempt", async || has_failed().then_some(()).context("there is none")).await;
        set_reachable(&cluster, true);
    };
    let (status, ()) = tokio::join!(cluster.backup(BackupType::Full), recover);
    assert_eq!((status.last_error, status.message), (None, None));
}
