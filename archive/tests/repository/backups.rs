//! Writing and extracting backups.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};

use howdah_archive::*;
use tempfile::TempDir;

use crate::harness::made_up::*;
use crate::harness::mock::Mock;
use crate::harness::weed::weed;
use crate::harness::{entries, fails, files, folder, new_key, open};

const PART: usize = 8 << 20;

/// Its parts begin in a file, at a header, in `backup_manifest`, and between the two blocks that end the tar.
fn awkward() -> Vec<(String, Vec<u8>)> {
    let large = noise(1, 1 << 16).repeat((2 * PART) >> 16)[..2 * PART - 5 * 512 - 7].to_vec();
    let data =
        [("base/", vec![]), ("base/1", large), ("base/5/é x", noise(2, 513)), ("./empty/", vec![]), ("0", vec![])];
    let mut contents = contents(name(1, 3), None, &data);
    let room = 4 * PART + 512 - tar(&contents).len();
    contents.last_mut().unwrap().1.splice(1..1, vec![b' '; room]);
    contents
}

#[tokio::test]
#[ignore = "needs SeaweedFS, age and zstd: run ./dev test unit"]
async fn a_backup_comes_back_as_it_went_in() {
    let (contents, (_root, folder)) = (awkward(), folder());
    let stream = tar(&contents);
    let expected: BTreeMap<PathBuf, _> = contents
        .iter()
        .filter(|(path, _)| !path.ends_with('/'))
        .map(|(path, bytes)| (path.into(), bytes.clone()))
        .collect();
    for access in [folder, Access { keys: entries(&[("key", new_key())]), ..weed().await.access("backups") }] {
        let line = line(&open(&access), "a", 1, None).await;
        let manifest = line.commit(draft(&line, 3, &stream).await.unwrap(), facts(3, None)).await.unwrap();
        assert_eq!((manifest.parts, manifest.backup_manifest_part, manifest.data_bytes), (5, 2, stream.len() as u64));
        assert_eq!((manifest.start.lsn, manifest.end.lsn), (Lsn(0x300_0028), Lsn(0x300_0050)));
        line.discard(&manifest.id).await.unwrap();

        let (target, done) = (TempDir::new().unwrap(), AtomicU64::new(0));
        line.extract(&manifest, target.path(), |bytes| done.store(bytes, Ordering::Relaxed)).await.unwrap();
        assert!(files(target.path()) == expected && target.path().join("empty").is_dir());
        assert_eq!(done.into_inner(), manifest.data_bytes);
        fails(line.extract(&manifest, target.path(), |_| {}).await, "it is not empty");

        line.get_backup_manifest(&manifest, &target.path().join("alone")).await.unwrap();
        assert!(fs::read(target.path().join("alone")).unwrap() == contents.last().unwrap().1);
    }
}

#[tokio::test]
async fn a_part_that_is_damaged_missing_or_of_another_backup_is_an_error() {
    let (root, access) = folder();
    let line = line(&open(&access), "a", 1, None).await;
    let stream = |byte| tar(&contents(name(1, 3), None, &[("large", vec![byte; PART])]));
    let part = |id: &BackupId, index| root.path().join(format!("a/backups/{id}/000000000{index}.zst"));
    let attempt = draft(&line, 3, &stream(1)).await.unwrap();
    let of_earlier_attempt = fs::read(part(&attempt.id, 1)).unwrap();
    let manifest = line.commit(draft(&line, 3, &stream(2)).await.unwrap(), facts(3, None)).await.unwrap();
    fails(draft(&line, 3, &stream(1)).await, "already in the repository");

    let (path, good) = (part(&manifest.id, 1), fs::read(part(&manifest.id, 1)).unwrap());
    let extract = async || line.extract(&manifest, TempDir::new().unwrap().path(), |_| {}).await;
    for (bad, why) in [
        (good[..good.len() - 1].to_vec(), "its digest does not match"),
        (fs::read(part(&manifest.id, 0)).unwrap(), "it was written as"),
        (of_earlier_attempt, "its parts are not those of its manifest"),
    ] {
        fs::write(&path, bad).unwrap();
        fails(extract().await, why);
    }
    fs::remove_file(&path).unwrap();
    fails(extract().await, "0000000001.zst is missing");
    fs::write(&path, good).unwrap();
    extract().await.unwrap();
}

#[tokio::test]
async fn what_is_not_a_whole_backup_is_refused() {
    let (root, access) = folder();
    let line = line(&open(&access), "a", 1, None).await;
    let with = |path| tar(&contents(name(1, 3), None, &[(path, Vec::new())]));
    let changed = |path: &str, bytes: &[u8]| {
        let mut contents = contents(name(1, 3), None, &[]);
        contents.iter_mut().find(|entry| entry.0 == path).unwrap().1 = bytes.to_vec();
        tar(&contents)
    };
    let whole = with("file");
    for length in (0..=whole.len() - 512).step_by(256) {
        assert!(fails(draft(&line, 3, &whole[..length]).await, "ended early").is_transient());
    }
    for (stream, why) in [
        (with("../outside"), "outside the data directory"),
        (with("/outside"), "outside the data directory"),
        (with("pg_tblspc/16384/"), "has a tablespace"),
        (changed("backup_label", b""), "no readable backup_label"),
        (changed("backup_manifest", b"{}"), "no readable backup_manifest"),
        (changed("global/pg_control", &[1; 8]), "another database system"),
        (noise(1, 1024), "not a tar"),
        (whole.repeat(2), "goes on after the end"),
    ] {
        fails(draft(&line, 3, &stream).await, why);
    }

    let lost = draft(&line, 3, &whole).await.unwrap();
    line.discard(&lost.id).await.unwrap();
    assert_eq!(files(root.path()).len(), 1);
    fails(line.commit(lost, facts(3, None)).await, "parts were removed");

    let (older, parent) = (backup(&line, 1, 1, None).await, backup(&line, 1, 2, None).await);
    let child = draft(&line, 3, &tar(&contents(name(1, 3), Some(&parent), &[]))).await.unwrap();
    for wrong in [None, Some(&older)] {
        fails(line.commit(child.clone(), facts(3, wrong)).await, "not taken against the parent");
    }
    fs::remove_file(root.path().join(format!("a/backups/{}.json", parent.id))).unwrap();
    fails(line.commit(child, facts(3, Some(&parent))).await, "has been removed");
}

#[tokio::test]
async fn a_part_is_retried_alone_and_one_that_fails_ends_a_silent_stream() {
    let mock = Mock::start().await;
    let line = line(&open(&mock.access()), "a", 1, None).await;
    let stream = tar(&contents(name(1, 3), None, &[("large", vec![1; 2 * PART])]));
    mock.state().lost_answers = ("1.zst", 3);
    draft(&line, 3, &stream).await.unwrap();
    let puts = |part| mock.state().requests.iter().filter(|it| it.method == "PUT" && it.uri.ends_with(part)).count();
    assert_eq!(["0.zst", "1.zst", "2.zst"].map(puts), [1, 4, 1]);

    mock.state().lost_answers = ("0.zst", u32::MAX);
    let (silent, _open) = tokio::io::duplex(1);
    let stalled = tokio::io::AsyncReadExt::chain(&stream[..PART], silent);
    assert!(fails(line.write_backup(&BackupId::new(at(4)), stalled, |_| {}).await, "overloaded").is_transient());
}
