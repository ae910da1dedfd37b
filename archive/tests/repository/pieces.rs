//! A segment that is not finished is stored in pieces.

use std::fs;
use std::path::Path;

use howdah_archive::*;

use crate::harness::made_up::*;
use crate::harness::{entries, fails, files, folder, new_key, open};

/// The commit of a made-up segment ends here.
const COMMITTED: u64 = 80;

async fn put(line: &Line, name: SegmentName, ranges: &[(u64, u64)]) {
    let file = segment(name, &[]);
    for &(start, end) in ranges {
        line.put_piece(Piece { name, start, end }, file.path()).await.unwrap();
    }
}

fn stored(root: &Path) -> Vec<String> {
    let names = files(&root.join("a/pieces")).into_keys();
    names.map(|name| name.file_stem().unwrap().to_str().unwrap().parse::<Piece>().unwrap()).map(in_short).collect()
}

fn in_short(Piece { name, start, end }: Piece) -> String {
    format!("{}/{}:{start}-{end}", name.timeline, name.segment.0)
}

fn half_past(hour: u64) -> jiff::Timestamp {
    at(hour) + jiff::SignedDuration::from_mins(30)
}

async fn plan(repository: &Repository, target: Target) -> Result<Plan> {
    repository.plan(&Goal { target, ..Goal::default() }, None).await
}

#[tokio::test]
#[ignore = "needs SeaweedFS, age and zstd: run ./dev test unit"]
async fn every_target_reaches_into_the_pieces_and_a_fault_in_them_never_passes_for_the_end() {
    let (root, access) = folder();
    let repository = open(&Access { keys: entries(&[("key", new_key())]), ..access.clone() });
    let line = line(&open(&access), "a", 1, None).await;
    archive(&line, 1, [2, 3]).await;
    backup(&line, 1, 2, None).await;
    put(&repository.line(&id("a")), name(1, 4), &[(0, 40), (24, 56), (56, COMMITTED)]).await;

    let latest = plan(&repository, Target::Latest).await.unwrap();
    assert_eq!((latest.last_segment, latest.stop), (Segment(4), Stop::End(Some(Segment(4).at(40)))));
    latest.tail.unwrap().write_new(&root.path().join("file")).unwrap();
    assert!(fs::read(root.path().join("file")).unwrap() == fs::read(segment(name(1, 4), &[])).unwrap());
    for target in [Target::Time(at(4)), Target::Xid(1004), Target::Lsn(Segment(4).start())] {
        let plan = plan(&repository, target).await.unwrap();
        assert_eq!((plan.last_segment, plan.tail.unwrap().end()), (Segment(4), Segment(4).at(COMMITTED)));
    }
    assert_eq!(plan(&repository, Target::Xid(1003)).await.unwrap().tail, None);
    fails(plan(&repository, Target::Time(at(5))).await, &format!("which reaches {}", half_past(4)));
    fails(plan(&repository, Target::Lsn(Segment(4).at(COMMITTED))).await, "after the end of the archive");
    fails(plan(&open(&access), Target::Latest).await, "no key at hand opens it");

    let path = |start, end| root.path().join(format!("a/pieces/{}.zst", Piece { name: name(1, 4), start, end }));
    let refused = async |fate: &str| {
        let advice = format!("{} is {fate}. Set the target to a time before {}", name(1, 4), half_past(3));
        fails(plan(&repository, Target::Latest).await, &advice);
        fails(plan(&repository, Target::Time(at(4))).await, &advice);
        plan(&repository, Target::Time(at(3))).await.unwrap();
    };
    fs::write(path(0, 40), "rot").unwrap();
    refused("damaged").await;
    fs::remove_file(path(0, 40)).unwrap();
    refused("missing").await;
    // Only the progress shows that the last piece is gone.
    put(&line, name(1, 4), &[(0, 40)]).await;
    [path(24, 56), path(56, COMMITTED)].iter().for_each(|path| fs::remove_file(path).unwrap());
    let through = Segment(4).at(COMMITTED);
    line.put_progress(Progress { timeline: Timeline(1), through, time: Some(at(4)) }).await.unwrap();
    refused("incomplete").await;
    assert_eq!([line.reaches(name(1, 4), 40).await, line.reaches(name(1, 4), COMMITTED).await], [Ok(true), Ok(false)]);
}

#[tokio::test]
async fn pieces_go_once_they_are_stored_otherwise_and_those_before_a_gap_with_the_retention() {
    let (root, access) = folder();
    let repository = open(&access);
    let line = line(&repository, "a", 1, None).await;
    let history = b"1\t0/5000050\tpromoted\n";
    let lineage = Lineage::parse(Timeline(2), history).unwrap();
    archive(&line, 1, [2]).await;
    backup(&line, 1, 2, None).await;
    put(&line, name(1, 2), &[(0, 40)]).await;
    put(&line, name(1, 3), &[(0, COMMITTED)]).await;
    archive(&line, 1, [4]).await;
    backup(&line, 1, 4, None).await;
    put(&line, name(1, 5), &[(0, COMMITTED)]).await;

    // The new primary's progress is not stored yet, or has been lost.
    line.put_history(Timeline(2), history).await.unwrap();
    assert_eq!(plan(&repository, Target::Latest).await.unwrap().tail.unwrap().name, name(1, 5));
    put(&line, name(2, 5), &[(0, 40), (40, 56), (0, COMMITTED), (COMMITTED, 96)]).await;
    assert_eq!(plan(&repository, Target::Latest).await.unwrap().tail.unwrap().name, name(2, 5));

    sweep(&line, &lineage, 2..6).await;
    assert_eq!(stored(root.path()), ["1/3:0-80", "1/5:0-80", "2/5:0-80", "2/5:80-96"]);
    archive(&line, 2, [5]).await;
    sweep(&line, &lineage, 2..6).await;
    assert_eq!(stored(root.path()), ["1/3:0-80"]);

    assert_eq!(plan(&repository, Target::Time(at(3))).await.unwrap().last_segment, Segment(3));
    repository.prune(&id("a"), std::time::Duration::ZERO, &Keep::default(), at(9)).await.unwrap();
    assert_eq!(stored(root.path()), [""; 0]);
}

#[tokio::test]
async fn a_file_that_is_not_the_segment_gives_no_piece() {
    let (root, access) = folder();
    let line = line(&open(&access), "a", 1, None).await;
    let recycled = segment(name(1, 2), &[]);
    fails(
        line.put_piece(Piece { name: name(1, 7), start: 56, end: 64 }, recycled.path()).await,
        "is that of 0/2000000",
    );
    assert!(!root.path().join("a/pieces").exists());
}
