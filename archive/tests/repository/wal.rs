//! Segments and history files.

use std::fs;
use std::os::unix::fs::FileExt;

use howdah_archive::*;
use tempfile::TempDir;

use crate::harness::made_up::{archive, line, name, noise, segment};
use crate::harness::mock::{Conditions, Mock};
use crate::harness::weed::weed;
use crate::harness::{entries, fails, files, folder, new_key, open, output, tool};

async fn fetch(line: &Line, name: SegmentName) -> Result<Option<Vec<u8>>> {
    let folder = TempDir::new().unwrap();
    let found = line.get_segment(name, &folder.path().join("segment")).await;
    let mut left = files(folder.path());
    assert_eq!(left.len(), usize::from(found == Ok(true)), "{found:?}");
    found.map(|_| left.remove(std::path::Path::new("segment")))
}

async fn nothing_is_overwritten(repository: &Repository) {
    let line = line(repository, "a", 1, None).await;
    let (ours, theirs) = (segment(name(1, 5), b"ours"), segment(name(1, 5), b"theirs"));
    assert_eq!(fetch(&line, name(1, 5)).await, Ok(None));
    tokio::try_join!(line.put_segment(name(1, 5), ours.path()), line.put_segment(name(1, 5), ours.path())).unwrap();
    fails(line.put_segment(name(1, 5), theirs.path()).await, "with other contents");
    assert!(fetch(&line, name(1, 5)).await == Ok(fs::read(&ours).ok()));

    for history in ["", "1\t0/5000100\n", "", "1\t0/5000100\n"] {
        line.put_history(Timeline(2), history.as_bytes()).await.unwrap();
    }
    fails(line.put_history(Timeline(2), b"1\t0/6000000\n").await, "with other contents");
    assert_eq!(line.get_history(Timeline(2)).await, Ok(Some(b"1\t0/5000100\n".to_vec())));

    let first = line.incarnation().await.unwrap();
    assert_eq!(
        line.describe(Incarnation { created: jiff::Timestamp::now(), ..first.clone() }).await,
        Ok(first.clone())
    );
    fails(line.describe(Incarnation { system_id: 2, ..first }).await, "with other contents");
}

#[tokio::test]
#[ignore = "needs SeaweedFS, age and zstd: run ./dev test unit"]
async fn the_same_twice_is_success_and_something_else_is_an_error() {
    let (_root, folder) = folder();
    for access in [folder, Access { keys: entries(&[("key", new_key())]), ..weed().await.access("wal") }] {
        let repository = open(&access);
        repository.check().await.unwrap();
        nothing_is_overwritten(&repository).await;
    }
}

#[tokio::test]
async fn so_it_is_where_conditions_do_not_work_or_answers_are_lost() {
    use Conditions::*;
    for (conditions, checked) in
        [(Honoured, true), (Ignored, true), (Ignored, false), (Rejected, true), (Rejected, false)]
    {
        let mock = Mock::start().await;
        mock.state().conditions = conditions;
        mock.state().lost_answers = (".zst", 2);
        let repository = open(&mock.access());
        if checked {
            assert_eq!(repository.check().await, Ok(Checked { conditional_puts: conditions == Honoured }));
        }
        nothing_is_overwritten(&repository).await;
    }
}

#[tokio::test]
async fn a_file_that_is_not_the_segment_is_never_stored() {
    let (root, access) = folder();
    let line = line(&open(&access), "a", 1, None).await;
    let address = |segment: u64, offset: u64| Segment(segment).start().0 + offset;
    for (offset, value, why) in [
        (8, address(2, 0), "its page at 0/5000000 is that of 0/2000000"),
        (8192 + 8, address(2, 8192), "is that of 0/2002000"),
        (16384 + 8, address(5, 16384), "empty pages"),
        (24, 1, "another database system"),
        (0, 0, "no header"),
        (SEGMENT_BYTES, 0, "its size"),
    ] {
        let file = segment(name(1, 5), &[]);
        file.as_file().write_all_at(&value.to_ne_bytes(), offset).unwrap();
        assert!(matches!(fails(line.put_segment(name(1, 5), file.path()).await, why), Error::NotTheSegment { .. }));
    }
    assert_eq!(files(root.path()).len(), 1);
}

#[tokio::test]
#[ignore = "needs SeaweedFS, age and zstd: run ./dev test unit"]
async fn every_kind_of_damage_is_an_error_and_a_good_copy_fixes_it() {
    for keys in [None, entries(&[("key", new_key())])] {
        let (root, access) = folder();
        let line = line(&open(&Access { keys, ..access }), "a", 1, None).await;
        let file = segment(name(1, 5), &noise(1, 4000));
        line.put_segment(name(1, 5), file.path()).await.unwrap();
        archive(&line, 1, [6]).await;
        let path = |number| root.path().join(format!("a/wal/{}.zst", name(1, number)));
        let good = fs::read(path(5)).unwrap();
        let flipped = |index: usize| [&good[..index], &[good[index] ^ 1], &good[index + 1..]].concat();
        let length = good.len();
        for bad in [0, 12, length / 2, length - 42, length - 1].map(flipped).into_iter().chain([
            Vec::new(),
            good[..length / 2].to_vec(),
            good[..length - 40].to_vec(),
            [&good[..], b"x"].concat(),
            fs::read(path(6)).unwrap(),
        ]) {
            fs::write(path(5), bad).unwrap();
            fails(fetch(&line, name(1, 5)).await.map(|_| ()), "is damaged");
        }
        line.put_segment(name(1, 5), file.path()).await.unwrap();
        assert!(fetch(&line, name(1, 5)).await == Ok(fs::read(&file).ok()));
    }
}

#[tokio::test]
#[ignore = "needs SeaweedFS, age and zstd: run ./dev test unit"]
async fn keys_rotate() {
    let (_root, access) = folder();
    let (old, new, quantum) = (new_key(), new_key(), output(tool("age-keygen").arg("-pq")));
    let with = async |keys| line(&open(&Access { keys, ..access.clone() }), "a", 1, None).await;
    let lines = [
        with(None).await,
        with(entries(&[("old.txt", &old), ("README", &b"Made with age-keygen".to_vec())])).await,
        with(entries(&[("keys", [&old[..], &new].concat())])).await,
        with(entries(&[("new", &new)])).await,
        with(entries(&[("new", &new), ("quantum", &quantum)])).await,
    ];
    for (number, line) in (1..).zip(&lines) {
        archive(line, 1, [number]).await;
    }
    for (line, readable) in lines.iter().zip(["1", "123", "1234", "134", "1345"]) {
        for number in 1..=5 {
            match fetch(line, name(1, number)).await {
                Ok(found) => assert!(found.is_some() && readable.contains(&number.to_string())),
                Err(error) => {
                    assert!(matches!(error, Error::WrongKey { .. }) && !readable.contains(&number.to_string()))
                }
            }
        }
    }
    // An archiver that repeats a segment from before its key neither fails nor overwrites.
    archive(&lines[3], 1, [2]).await;
    assert!(fetch(&lines[1], name(1, 2)).await.is_ok());
}
