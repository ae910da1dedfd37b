//! Retention and purging, as they act on a store.

use std::fs;
use std::time::Duration;

use howdah_archive::*;
use jiff::{SignedDuration, Timestamp};

use crate::harness::made_up::*;
use crate::harness::mock::Mock;
use crate::harness::weed::weed;
use crate::harness::{files, folder, open};

/// The retention that reaches from `now` back to an hour.
fn since(hour: u64, now: Timestamp) -> Duration {
    now.duration_since(at(hour)).unsigned_abs()
}

fn in_two_days() -> Timestamp {
    Timestamp::now() + SignedDuration::from_hours(48)
}

/// `b` took the place of `a`, and `z` is a stranger.
async fn populate(repository: &Repository) {
    for (name, born, succeeds) in [("a", 1, None), ("z", 1, None), ("b", 3, Some("a"))] {
        let line = line(repository, name, born, succeeds).await;
        archive(&line, 1, [born]).await;
        backup(&line, 1, born, None).await;
    }
    let b = repository.line(&id("b"));
    b.put_history(Timeline(2), b"1\t0/4000000\n").await.unwrap();
    archive(&b, 2, 4..=7).await;
    backup(&b, 2, 4, b.catalog().await.unwrap().manifests.first()).await;
    let full = backup(&b, 2, 5, None).await;
    backup(&b, 2, 6, Some(&full)).await;
}

#[tokio::test]
#[ignore = "needs SeaweedFS, age and zstd: run ./dev test unit"]
async fn retention_and_purge_keep_to_the_line_of_descent() {
    let (root, folder) = folder();
    for access in [folder, weed().await.access("pruning")] {
        let (repository, b, now) = (open(&access), id("b"), Timestamp::now());
        populate(&repository).await;
        let holdings = repository.window(&b, &Keep::default()).await.unwrap().holdings;
        let names: Vec<_> = holdings.backups.iter().map(|it| it.0.name.as_str()).collect();
        assert_eq!(names, ["at-6", "at-5", "at-4", "at-3", "at-1"]);
        assert_eq!(Vec::from_iter(holdings.earlier.into_iter().map(|(id, ..)| id)), [id("a")]);
        let prune = async |hour, now| repository.prune(&b, since(hour, now), &Keep::default(), now).await.unwrap();
        let counts = |it: Pruned| (it.removed.len(), it.kept.len(), it.segments, it.incarnations.len());
        assert_eq!(counts(prune(2, now).await), (0, 5, 0, 0));

        // A backup that began at hour 4 still runs, and holds back all but the earlier incarnation.
        let stream = tar(&contents(name(2, 4), None, &[]));
        let running = repository.line(&b).write_backup(&BackupId::new(at(4)), &stream[..], |_| {}).await.unwrap();
        assert_eq!(counts(prune(100, now).await), (1, 4, 0, 1));
        assert_eq!(counts(prune(100, in_two_days()).await), (2, 2, 2, 0));
        assert!(repository.line(&b).commit(running, facts(4, None)).await.is_err());
        let plan = repository.plan(&Goal::default(), Some(&b)).await.unwrap();
        assert_eq!((plan.chain.len(), plan.last_segment), (2, Segment(7)));

        line(&repository, "c", 9, Some("b")).await;
        assert_eq!(
            repository.prune(&id("c"), Duration::ZERO, &Keep::default(), now).await.map(counts),
            Ok((0, 2, 0, 0))
        );
        assert_eq!(repository.purge(&id("c")).await, Ok(vec![b, id("c")]));
        repository.purge(&id("c")).await.unwrap();
        let left: Vec<_> = repository.incarnations().await.unwrap().into_iter().map(|it| it.id).collect();
        assert_eq!((left, repository.window(&id("z"), &Keep::default()).await.unwrap().count), (vec![id("z")], 1));
    }
    assert_eq!(fs::read_dir(&root).unwrap().count(), 1);
}

#[tokio::test]
async fn a_fork_is_left_alone_and_nothing_goes_for_the_sake_of_a_broken_backup() {
    let (root, access) = folder();
    let (repository, now) = (open(&access), Timestamp::now());
    populate(&repository).await;
    archive(&repository.line(&id("a")), 1, [4]).await;
    let full = repository.line(&id("b")).catalog().await.unwrap().manifests.remove(2);
    fs::write(root.path().join(format!("b/backups/{}/0000000000.zst", full.id)), "cut").unwrap();
    let fork = files(&root.path().join("a"));

    repository.prune(&id("b"), Duration::ZERO, &Keep::default(), now).await.unwrap();
    assert_eq!(repository.plan(&Goal::default(), Some(&id("b"))).await.unwrap().backup().name, "at-4");
    assert_eq!(repository.purge(&id("b")).await, Ok(vec![id("b")]));
    assert!(files(&root.path().join("a")) == fork);
}

#[tokio::test]
async fn a_purge_spares_what_may_be_an_idle_cluster_of_the_same_name() {
    let (root, access) = folder();
    let repository = open(&access);
    populate(&repository).await;
    let (before, original) = (files(root.path()), repository.line(&id("b")).incarnation().await.unwrap());
    let origin = Origin { succeeds: Some(id("b")), presumed: true, restored_from: None };
    let rehearsal = Incarnation { id: id("c"), created: at(9), origin, ..original };
    repository.line(&id("c")).describe(rehearsal).await.unwrap();
    line(&repository, "d", 10, Some("c")).await;
    assert_eq!(repository.purge(&id("d")).await, Ok(vec![id("c"), id("d")]));
    assert!(files(root.path()) == before);
}

#[tokio::test]
async fn retention_that_is_stopped_at_any_deletion_harms_nothing_and_is_finished_later() {
    let mock = Mock::start().await;
    let (repository, now) = (open(&mock.access()), in_two_days());
    populate(&repository).await;
    let prune = async || repository.prune(&id("b"), since(7, now), &Keep::default(), now).await;
    let before = mock.state().objects.clone();
    prune().await.unwrap();
    let after = mock.state().objects.clone();
    assert_eq!(before.len() - after.len(), 14);
    for deletions in 0..14 {
        mock.state().objects = before.clone();
        mock.state().deletions_left = Some(deletions);
        prune().await.unwrap_err();
        for incarnation in repository.incarnations().await.unwrap() {
            let line = repository.line(&incarnation.id);
            let mut catalog = line.catalog().await.unwrap();
            for manifest in catalog.manifests.clone() {
                assert!(line.audit(&mut catalog, &manifest.id).await.unwrap(), "after {deletions}");
                assert_eq!(catalog.flaw(&manifest), None, "after {deletions}");
            }
        }
        mock.state().deletions_left = None;
        prune().await.unwrap();
        assert!(mock.state().objects == after, "after {deletions}");
    }
}

/// Checked by the compiler.
fn _all_of_it_can_be_spawned(repository: &'static Repository, id: &'static IncarnationId, keep: &'static Keep) {
    tokio::spawn(repository.prune(id, Duration::ZERO, keep, Timestamp::now()));
    tokio::spawn(repository.purge(id));
    tokio::spawn(repository.window(id, keep));
    tokio::spawn(repository.check());
}
