//! Every instance is lost with no warning, and only the repository is left.

use std::fs;

use anyhow::Context;
use howdah_contract::repository::{Goal, Target};
use howdah_crds::backup::BackupType;
use jiff::Timestamp;

use super::copies::{KEY_SECRET, assert_holds, founder, goal, new_key, rows};
use super::{Commit, commit, fail_over, stock};
use crate::harness::backups::archived;
use crate::harness::{Cluster, eventually, old_postgres_bin, postgres_bin};

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn the_commits_of_an_unfinished_segment_are_restored_across_a_failover() {
    let mut source = Cluster::new(3, |config| {
        archived(config);
        config.archive.as_mut().unwrap().repository.encryption_secret = Some(KEY_SECRET.to_owned());
    });
    source.register.secrets.lock().unwrap().insert(KEY_SECRET.to_owned(), new_key());
    (0..3).for_each(|n| source[n].start());
    source.healthy().await;
    source[0].sql("CREATE TABLE t (v bigint); GRANT ALL ON t TO app").await.unwrap();
    source.backup(BackupType::Full).await;
    let first = source.shipped(source.write().await).await;
    let (early, at_early) = (Timestamp::now(), rows(&source[0]).await);
    let n = fail_over(&mut source, 0).await;
    let Commit { xid, before, .. } = commit(&source[n], -1).await;
    source.shipped(n).await;
    let last = rows(&source[source.write().await]).await;
    let name = source.shipped(n).await;
    (0..3).for_each(|n| source[n].crash());
    assert!(name.timeline > first.timeline && !source.line().has_segment(name).await.unwrap());

    for (goal, expected) in
        [(Goal::default(), &last), (goal(Target::Xid(xid)), &before), (goal(Target::Time(early)), &at_early)]
    {
        assert_holds(&mut founder(&source, 1, goal), expected).await;
    }
    stock::assert_restores(&source, "", &last);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn a_lost_piece_is_named_and_stored_again_and_all_go_when_their_segment_is_whole() {
    for bin in [postgres_bin(), old_postgres_bin()] {
        let mut source = Cluster::running_from(&bin, 1, archived).await;
        source.backup(BackupType::Full).await;
        let name = source.shipped(source.write().await).await;
        // Its pieces end within a record, and begin within one.
        source[0].sql("SELECT pg_logical_emit_message(false, '', repeat('x', 8 << 20))").await.unwrap();
        let last = rows(&source[source.write().await]).await;
        assert_eq!(source.shipped(0).await, name);
        source[0].kill_agent();

        let folder = source.repository_folder().join("first/pieces");
        let pieces = || fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path());
        let is_first = |path: &std::path::PathBuf| {
            path.to_str().is_some_and(|path| path.contains(&name.to_string()) && path.ends_with("-00000000.zst"))
        };
        pieces().filter(is_first).for_each(|path| fs::remove_file(path).unwrap());
        let mut copy = founder(&source, 1, Goal::default());
        copy[0].start();
        copy.problem(0, &format!("WAL segment {name} is missing. Set the target to")).await;
        copy[0].crash();

        source[0].start_agent();
        eventually("a first piece", async || pieces().find(is_first).context("there is none")).await;
        assert_holds(&mut copy, &last).await;
        source.flush().await;
        let is_spent = |path: std::path::PathBuf| path.to_str().unwrap().contains(&name.to_string());
        eventually("a sweep", async || (!pieces().any(is_spent)).then_some(()).context("pieces are left")).await;
    }
}
