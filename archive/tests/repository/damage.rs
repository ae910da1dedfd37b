//! What follows when a backup or a segment is found damaged.

use std::fs;
use std::time::Duration;

use howdah_archive::*;
use jiff::SignedDuration;

use crate::harness::made_up::*;
use crate::harness::{fails, files, folder, open};

#[tokio::test]
async fn a_damaged_backup_is_replaced_gone_round_and_no_reason_to_remove_another() {
    let (root, access) = folder();
    let repository = open(&access);
    let line = line(&repository, "a", 1, None).await;
    archive(&line, 1, 1..=6).await;
    let (oldest, full) = (backup(&line, 1, 1, None).await, backup(&line, 1, 2, None).await);
    let newest = backup(&line, 1, 3, Some(&full)).await;
    let part = root.path().join(format!("a/backups/{}/0000000000.zst", full.id));
    let good = fs::read(&part).unwrap();

    // A listing shows this much, and the primary looks every hour.
    fs::write(&part, &good[1..]).unwrap();
    let summary = repository.window(&id("a"), &Keep::default()).await.unwrap();
    assert_eq!((summary.want.unwrap().reason.as_str(), summary.count), ("the newest backup is damaged", 1));

    fs::write(&part, vec![0; good.len()]).unwrap();
    let error = line.extract(&full, tempfile::TempDir::new().unwrap().path(), |_| {}).await.unwrap_err();
    let found = [Damage::of(&error).unwrap()];
    let by_name = Goal { target: Target::Backup(newest.name.clone()), ..Goal::default() };
    let pinned = |goal: &Goal| Goal { backup: Some(newest.id.clone()), ..goal.clone() };
    let its_end = Stop::Lsn { at: newest.end.lsn, inclusive: false };
    let goals = [(Goal::default(), Stop::End(None)), (by_name, its_end)];
    for (goal, stop) in goals.iter().flat_map(|(goal, stop)| [(goal.clone(), *stop), (pinned(goal), *stop)]) {
        let first = repository.plan(&goal, None).await.unwrap();
        let second = repository.plan_round(&first, &goal, &found).await.unwrap();
        assert_eq!((first.backup(), second.backup(), second.stop), (&newest, &oldest, stop));
    }

    line.note_damage(&found[0], &error.to_string()).await.unwrap();
    assert_eq!(repository.plan(&Goal::default(), None).await.unwrap().backup(), &oldest);
    assert_eq!(line.catalog().await.unwrap().parent(at(7)), Ok(&oldest));
    assert!(
        repository.prune(&id("a"), Duration::ZERO, &Keep::default(), at(7)).await.unwrap().kept.contains(&oldest.id)
    );

    let sound = backup(&line, 1, 5, None).await;
    line.note_damage(&Damage::Segment(name(1, 2)), "").await.unwrap();
    repository.prune(&id("a"), Duration::ZERO, &Keep::default(), at(7)).await.unwrap();
    assert!(files(root.path()).keys().all(|path| path.extension().unwrap() != "damaged"));
    // With nothing else to try, a note stops no restore: a good copy may have been put back.
    line.note_damage(&Damage::Backup(sound.id.clone()), "").await.unwrap();
    assert_eq!(repository.plan(&Goal::default(), None).await.unwrap().backup(), &sound);
}

#[tokio::test]
async fn a_damaged_segment_ends_the_window_and_spoils_no_earlier_target() {
    let (root, access) = folder();
    let repository = open(&access);
    let line = line(&repository, "a", 1, None).await;
    archive(&line, 1, 1..=4).await;
    backup(&line, 1, 1, None).await;
    let object = root.path().join(format!("a/wal/{}.zst", name(1, 4)));
    let good = fs::read(&object).unwrap();
    fs::write(&object, "rot").unwrap();
    let earlier = Goal { target: Target::Time(at(2)), ..Goal::default() };
    assert_eq!(repository.plan(&earlier, None).await.unwrap().last_segment, Segment(3));
    let advice = "04 is damaged. Set the target to a time before 2026-01-01T03:30";
    fails(repository.plan(&Goal::default(), None).await, advice);
    // Nor does the segment before it pass for the latest when nothing says how far the archive goes.
    fs::remove_file(root.path().join("a/progress/00000001.json")).unwrap();
    fails(repository.plan(&Goal::default(), None).await, advice);

    line.note_damage(&Damage::Segment(name(1, 4)), "").await.unwrap();
    let summary = repository.window(&id("a"), &Keep::default()).await.unwrap();
    let severed = Window { from: at(1), until: Some(at(3) + SignedDuration::from_mins(30)) };
    assert_eq!((summary.window, summary.severed, summary.want.is_some()), (None, Some(severed), true));
    fs::write(&object, good).unwrap();
    assert_eq!(repository.plan(&Goal::default(), None).await.unwrap().last_segment, Segment(4));
}
