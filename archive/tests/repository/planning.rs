//! Which incarnation, backup and WAL a goal leads to, and what is said when there are none.

use std::fs;

use howdah_archive::*;
use jiff::SignedDuration;

use crate::harness::made_up::*;
use crate::harness::{entries, fails, folder, new_key, open};

fn goal(target: Target) -> Goal {
    Goal { target, ..Goal::default() }
}

fn time(hour: u64, minutes: i64) -> Target {
    Target::Time(at(hour) + SignedDuration::from_mins(minutes))
}

/// Such as `a: at-2 at-4 to 6`: the incarnation, the chain and the last segment.
async fn route(repository: &Repository, goal: Goal, head: Option<&str>) -> Result<String> {
    let plan = repository.plan(&goal, head.map(id).as_ref()).await?;
    let chain: Vec<_> = plan.chain.iter().map(|manifest| manifest.name.as_str()).collect();
    Ok(format!("{}: {} to {}", plan.incarnation.id, chain.join(" "), plan.last_segment.0))
}

#[tokio::test]
async fn a_target_is_reached_across_a_failover_or_refused_with_the_remedy() {
    let (root, access) = folder();
    let repository = open(&access);
    let line = line(&repository, "a", 1, None).await;
    assert_eq!(line.catalog().await.unwrap().want().unwrap().reason, "there is no backup yet");
    archive(&line, 1, 1..=4).await;
    let full = backup(&line, 1, 2, None).await;
    let incremental = backup(&line, 1, 4, Some(&full)).await;
    // Timeline 2 is abandoned, with a backup.
    for timeline in [2, 3] {
        line.put_history(Timeline(timeline), b"1\t0/5000000\n").await.unwrap();
        archive(&line, timeline, 5..=6).await;
    }
    backup(&line, 2, 5, None).await;
    let route = async |goal| route(&repository, goal, Some("a")).await;
    for (target, expected) in [
        (Target::Latest, "a: at-2 at-4 to 6"),
        (time(3, 59), "a: at-2 to 6"),
        (time(6, 29), "a: at-2 at-4 to 6"),
        (Target::Lsn(Lsn(0x300_0100)), "a: at-2 to 4"),
        (Target::Xid(1003), "a: at-2 to 3"),
        (Target::Xid(1005), "a: at-2 at-4 to 5"),
        (Target::Backup("at-2".into()), "a: at-2 to 2"),
        (Target::Backup(incremental.id.to_string()), "a: at-2 at-4 to 4"),
    ] {
        assert_eq!(route(goal(target)).await.as_deref(), Ok(expected));
    }
    for (target, stop) in [
        (Target::Latest, Stop::End(None)),
        (Target::Backup("at-4".into()), Stop::Lsn { at: incremental.end.lsn, inclusive: false }),
    ] {
        let plan = repository.plan(&goal(target), None).await.unwrap();
        let uncombined = plan.uncombined.unwrap();
        assert_eq!((uncombined.backup(), uncombined.stop), (&full, stop));
        assert!(uncombined.needed_bytes < plan.needed_bytes && uncombined.last_segment >= plan.last_segment);
    }
    assert_eq!(route(Goal { backup: Some(full.id.clone()), ..Goal::default() }).await.unwrap(), "a: at-2 to 6");
    for (target, remedy) in [
        (time(1, 59), "before the oldest backup, which ends at 2026-01-01T02:00:00Z"),
        (time(6, 30), "after the end of the archive, which reaches 2026-01-01T06:30:00Z"),
        (Target::Lsn(Lsn(0x200_0028)), "before the oldest backup, which ends at 0/2000050"),
        (Target::Lsn(Lsn(0x600_0100)), "after the end of the archive"),
        (Target::Lsn(Lsn(u64::MAX)), "after the end of the archive"),
        (Target::Xid(1001), "transaction 1001 is not in the WAL"),
        (Target::RestorePoint("x".into()), "Check its spelling"),
        (Target::Backup("at-3".into()), "there is no backup \"at-3\""),
        (Target::Backup("at-5".into()), "a failover abandoned"),
    ] {
        assert!(matches!(fails(route(goal(target)).await, remedy), Error::Impossible(_)));
    }
    let catalog = line.catalog().await.unwrap();
    assert_eq!((catalog.window(), catalog.want()), (Some(Window { from: at(2), until: Some(at(6)) }), None));
    assert_eq!(catalog.parent(at(7)), Ok(&incremental));
    assert!(catalog.parent(at(900)).unwrap_err().contains("35 days"));

    // A segment that is stored ahead of its neighbour makes no gap until the progress passes it.
    line.put_segment(name(3, 8), segment(name(3, 8), &[]).path()).await.unwrap();
    assert_eq!(route(Goal::default()).await.unwrap(), "a: at-2 at-4 to 6");
    archive(&line, 3, [9]).await;
    let want = repository.window(&id("a"), &Keep::default()).await.unwrap().want.unwrap();
    assert!(want.reason.contains("gap") && line.catalog().await.unwrap().parent(at(9)).is_err());
    fails(
        route(Goal::default()).await,
        "000000030000000000000007 is missing. Set the target to a time before 2026-01-01T06:30",
    );
    archive(&line, 3, [10]).await;
    assert_eq!(line.catalog().await.unwrap().want(), Some(want));
    let fixing = backup(&line, 3, 9, None).await;
    assert_eq!(route(Goal::default()).await.unwrap(), "a: at-9 to 10");
    assert_eq!(route(goal(time(6, 29))).await.unwrap(), "a: at-2 at-4 to 6");
    fails(route(goal(time(8, 0))).await, "or a time from 2026-01-01T09:00:00Z on");
    assert_eq!(repository.window(&id("a"), &Keep::default()).await.unwrap().window.unwrap().from, at(9));

    // With its progress lost, the newest timeline is still the latest.
    for timeline in [2, 3] {
        fs::write(root.path().join(format!("a/progress/0000000{timeline}.json")), "{").unwrap();
    }
    assert_eq!(route(Goal::default()).await.unwrap(), "a: at-9 to 10");

    // A backup that has lost a part or its manifest is passed over, even if it is asked for.
    fs::remove_file(root.path().join(format!("a/backups/{}/0000000000.zst", incremental.id))).unwrap();
    assert_eq!(route(goal(time(6, 0))).await.unwrap(), "a: at-2 to 6");
    assert_eq!(route(goal(Target::Backup("at-4".into()))).await.unwrap(), "a: at-2 to 5");
    fs::write(root.path().join(format!("a/backups/{}.json", fixing.id)), "").unwrap();
    fails(route(Goal { backup: Some(fixing.id), ..Goal::default() }).await, "is damaged");
    assert_eq!(line.catalog().await.unwrap().want().unwrap().reason, "the newest backup is damaged");
}

#[tokio::test]
async fn the_incarnation_is_the_one_that_was_live_and_a_fork_must_be_named() {
    let (_root, access) = folder();
    let repository = open(&access);
    let a = line(&repository, "a", 1, None).await;
    archive(&a, 1, 1..=3).await;
    backup(&a, 1, 1, None).await;
    let b = line(&repository, "b", 5, Some("a")).await;
    archive(&b, 1, 5..=6).await;
    let route = async |goal, head| route(&repository, goal, head).await;
    for head in [None, Some("b")] {
        fails(
            route(Goal::default(), head).await,
            "incarnation b has no backup. Wait for its first, or set incarnation to a",
        );
        assert_eq!(route(goal(time(2, 0)), head).await.unwrap(), "a: at-1 to 3");
        fails(route(goal(Target::Xid(9)), head).await, "transaction 9 is not in the WAL");
    }
    backup(&b, 1, 5, None).await;
    let old = a.catalog().await.unwrap().manifests[0].id.clone();
    let from = |backup: &howdah_archive::BackupId, goal: Goal| Goal { backup: Some(backup.clone()), ..goal };
    for head in [None, Some("b")] {
        fails(route(from(&old, Goal::default()), head).await, "is of the incarnation a, and the target is in another");
        assert_eq!(route(from(&old, goal(time(2, 0))), head).await.unwrap(), "a: at-1 to 3");
        fails(route(from(&old, goal(time(0, 0))), head).await, "does not lead to the target");

        assert_eq!(route(Goal::default(), head).await.unwrap(), "b: at-5 to 6");
        assert_eq!(route(goal(time(6, 0)), head).await.unwrap(), "b: at-5 to 6");
        assert_eq!(route(goal(Target::Xid(1002)), head).await.unwrap(), "a: at-1 to 2");
        assert_eq!(route(goal(Target::Backup("at-1".into())), head).await.unwrap(), "a: at-1 to 1");
        fails(route(goal(time(0, 0)), head).await, "which ends at 2026-01-01T01:00:00Z");
    }
    assert_eq!(repository.window(&id("b"), &Keep::default()).await.unwrap().count, 2);

    archive(&a, 1, 4..=6).await;
    fails(route(Goal::default(), None).await, "neither took the other's place. Set incarnation");
    fails(route(goal(time(2, 0)), Some("b")).await, "Incarnation a went on beside its successor");
    assert_eq!(route(Goal { incarnation: Some(id("a")), ..Goal::default() }, None).await.unwrap(), "a: at-1 to 6");
    fails(route(Goal { incarnation: Some(id("c")), ..Goal::default() }, None).await, "one of b (shop/orders), a (");
}

#[tokio::test]
#[ignore = "needs SeaweedFS, age and zstd: run ./dev test unit"]
async fn a_wrong_key_is_found_by_planning() {
    let ((_root, access), old, new) = (folder(), new_key(), new_key());
    let with = |keys| open(&Access { keys, ..access.clone() });
    let (before, after) = (with(entries(&[("old", &old)])), with(entries(&[("new", &new)])));
    let both = with(entries(&[("old", &old), ("new", &new)]));
    let line = line(&before, "a", 1, None).await;
    archive(&line, 1, [1]).await;
    let recipient = backup(&line, 1, 1, None).await.recipients.remove(0);
    assert!(String::from_utf8(old).unwrap().contains(&recipient));
    for repository in [&after, &with(None)] {
        fails(route(repository, Goal::default(), None).await, &format!("(for {recipient}) is encrypted"));
        assert!(repository.window(&id("a"), &Keep::default()).await.unwrap().want.unwrap().reason.contains("no key"));
    }
    archive(&after.line(&id("a")), 1, [2]).await;
    fails(route(&before, Goal::default(), None).await, "02.zst is encrypted");
    assert_eq!(route(&both, Goal::default(), None).await.unwrap(), "a: at-1 to 2");
    assert!(both.line(&id("a")).catalog().await.unwrap().parent(at(3)).unwrap_err().contains("a key has been added"));
}

#[tokio::test]
#[ignore = "needs SeaweedFS, age and zstd: run ./dev test unit"]
async fn a_key_that_came_and_went_ends_the_window_of_earlier_backups() {
    let (_root, access) = folder();
    let (plain, keyed) = (open(&access), open(&Access { keys: entries(&[("key", new_key())]), ..access.clone() }));
    let (without, with) = (line(&plain, "a", 1, None).await, keyed.line(&id("a")));
    archive(&without, 1, [1]).await;
    backup(&without, 1, 1, None).await;
    archive(&with, 1, [2]).await;
    let catalog = with.catalog().await.unwrap();
    assert!(catalog.window().is_some() && catalog.want().unwrap().reason.contains("a key has been added"));
    backup(&with, 1, 2, None).await;
    assert_eq!(with.catalog().await.unwrap().want(), None);

    archive(&without, 1, [3]).await;
    let catalog = without.catalog().await.unwrap();
    assert!(catalog.window().is_none() && catalog.want().unwrap().reason.contains("no key"));
    fails(route(&plain, Goal::default(), None).await, "is encrypted");
    backup(&without, 1, 3, None).await;
    assert_eq!(without.catalog().await.unwrap().window().unwrap().from, at(3));
    assert_eq!(with.catalog().await.unwrap().window().unwrap().from, at(1));
}

#[tokio::test]
async fn a_number_that_a_restored_cluster_has_used_again_must_come_with_its_incarnation() {
    let (_root, access) = folder();
    let repository = open(&access);
    for (name, created, succeeds) in [("a", 1, None), ("b", 9, Some("a"))] {
        let line = line(&repository, name, created, succeeds).await;
        archive(&line, 1, 1..=3).await;
        backup(&line, 1, 1, None).await;
    }
    for target in [Target::Xid(1002), Target::Lsn(Lsn(0x200_0028))] {
        fails(route(&repository, goal(target.clone()), Some("b")).await, "both incarnation b and");
        let named = Goal { incarnation: Some(id("a")), ..goal(target) };
        assert!(route(&repository, named, Some("b")).await.unwrap().starts_with("a: "));
    }
}
