//! Backups that outlast the window.

use std::time::Duration;

use howdah_archive::*;

use crate::harness::made_up::*;
use crate::harness::{files, folder, open};

/// Hour 0 is the first of 1 January 2026, a Thursday.
const DAY: u64 = 24;

async fn kept(repository: &Repository, head: &str, keep: &Keep) -> Vec<String> {
    let holdings = repository.window(&id(head), keep).await.unwrap().holdings;
    holdings.backups.iter().map(|(manifest, tiers)| format!("{} {tiers:?}", manifest.started.strftime("%F"))).collect()
}

#[tokio::test]
async fn the_first_full_backup_of_each_period_and_a_held_one_outlast_the_window_and_their_incarnation() {
    let (root, access) = folder();
    let repository = open(&access);
    let mut last = None;
    let lives =
        [("a", None, &[0, 20, 31, 33, 40][..]), ("b", Some("a"), &[45]), ("c", Some("b"), &[59, 60, 61, 62, 63])];
    for (name, succeeds, days) in lives {
        let line = line(&repository, name, days[0] * DAY, succeeds).await;
        for day in days {
            archive(&line, 1, [day * DAY + 1, day * DAY + 2]).await;
            last = Some(backup(&line, 1, day * DAY + 1, last.as_ref().filter(|_| [31, 62].contains(day))).await);
        }
    }
    let periods = [(Period::Day, 2), (Period::Week, 1), (Period::Month, 2), (Period::Year, 3)].into();
    let mut keep = Keep { periods, held: ["at-0961".to_owned()].into() };
    let prune = async |keep: &Keep| repository.prune(&id("c"), Duration::ZERO, keep, at(64 * DAY)).await;
    let before = files(root.path());
    assert_eq!(prune(&keep).await.unwrap().kept.len(), 11);
    assert_eq!(repository.window(&id("c"), &keep).await.unwrap().holdings.unmatched_holds, ["at-0961"]);
    assert!(files(root.path()) == before);

    keep.held = ["at-961".to_owned()].into();
    assert_eq!(prune(&keep).await.unwrap().removed.len(), 3);
    let expected = [
        "2026-03-05 {FirstOf(Day)}",
        "2026-03-04 {FirstOf(Day)}",
        // The one before builds on this.
        "2026-03-03 {}",
        "2026-03-02 {FirstOf(Week)}",
        "2026-03-01 {FirstOf(Month)}",
        "2026-02-10 {Held}",
        "2026-02-03 {FirstOf(Month)}",
        "2026-01-01 {FirstOf(Year)}",
    ];
    assert_eq!(kept(&repository, "c", &keep).await, expected);
    let wal = repository.line(&id("a")).catalog().await.unwrap().wal;
    assert_eq!(Vec::from_iter(wal.iter().map(|segment| segment.0)), [1, 33 * DAY + 1, 40 * DAY + 1]);
    let goal = Goal { target: Target::Backup("at-1".to_owned()), ..Goal::default() };
    assert_eq!(repository.plan(&goal, Some(&id("c"))).await.unwrap().backup().started, at(1));

    assert_eq!(prune(&Keep::default()).await.unwrap().incarnations, [id("a"), id("b")]);
    assert_eq!(kept(&repository, "c", &Keep::default()).await, ["2026-03-05 {}"]);
}

#[tokio::test]
async fn a_kept_backup_whose_manifest_is_put_back_restores_again() {
    let (root, access) = folder();
    let repository = open(&access);
    let line = line(&repository, "a", 0, None).await;
    let mut backups: Vec<Manifest> = Vec::new();
    for day in 0..5 {
        archive(&line, 1, [day * DAY + 1]).await;
        backups.push(backup(&line, 1, day * DAY + 1, backups.last().filter(|_| day == 2)).await);
    }
    let path = |day: usize| root.path().join(format!("a/backups/{}.json", backups[day].id));
    let sound = [0, 1].map(|day| std::fs::read(path(day)).unwrap());
    std::fs::write(path(0), "rot").unwrap();
    std::fs::remove_file(path(1)).unwrap();
    let keep = Keep { periods: [(Period::Year, 1)].into(), held: [backups[2].id.to_string()].into() };
    // By then parts with no manifest pass for abandoned.
    let later = jiff::Timestamp::now() + jiff::SignedDuration::from_hours(48);
    assert_eq!(repository.prune(&id("a"), Duration::ZERO, &keep, later).await.unwrap().removed, []);

    (0..2).for_each(|day| std::fs::write(path(day), &sound[day]).unwrap());
    assert_eq!(repository.window(&id("a"), &keep).await.unwrap().count, 5);
}
