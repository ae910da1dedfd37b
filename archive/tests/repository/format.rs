//! What is stored, which later versions and stock tools must be able to read.

use std::fmt::Write;
use std::fs;

use howdah_archive::*;

use crate::harness::made_up::*;
use crate::harness::{entries, fails, files, folder, new_key, open, output, tool};

#[tokio::test]
async fn the_layout_stays_as_it_is() {
    let (root, access) = folder();
    let line = line(&open(&access), "5f3a9c0d41e8b276", 1, Some("0b7e44c19a3d5f02")).await;
    line.put_history(Timeline(2), b"1\t0/1000000\tno recovery target specified\n").await.unwrap();
    archive(&line, 2, [2]).await;
    line.put_piece(Piece { name: name(2, 3), start: 0, end: 80 }, segment(name(2, 3), &[]).path()).await.unwrap();
    let manifest = backup(&line, 2, 2, None).await;
    let mut listing = String::new();
    for (path, bytes) in files(root.path()) {
        let label = bytes.strip_prefix(b"\x50\x2A\x4D\x18").map(|rest| &rest[4..][..usize::from(rest[0])]);
        let text = String::from_utf8(label.unwrap_or(&bytes).to_vec()).unwrap();
        writeln!(listing, "== {}\n{}", path.display(), text.trim_end()).unwrap();
    }
    // These vary with zstd's version.
    let seal = listing.split_once("backupManifestPart").unwrap().1.split('"').nth(4).unwrap();
    let listing = listing.replace(seal, "[digest]").replace(&manifest.parts_digest, "[digest]");
    insta::assert_snapshot!(
        listing.replace(&format!("storedBytes\": {}", manifest.stored_bytes), "storedBytes\": [size]")
    );
}

#[tokio::test]
#[ignore = "needs SeaweedFS, age and zstd: run ./dev test unit"]
async fn stock_tools_read_it_with_any_one_key() {
    let ((root, access), keys) = (folder(), [new_key(), new_key()]);
    let line =
        line(&open(&Access { keys: entries(&[("a", &keys[0]), ("b", &keys[1])]), ..access }), "a", 1, None).await;
    let stream = tar(&contents(name(1, 3), None, &[("large", b"secret!!".repeat(1 << 20))]));
    let id = draft(&line, 3, &stream).await.unwrap().id;
    archive(&line, 1, [3]).await;
    for key in keys {
        fs::write(root.path().join("key"), key).unwrap();
        let read = |object: String| {
            output(tool("age").current_dir(&root).args(["-d", "-i", "key", "-o", "plain", &object]));
            output(tool("zstd").current_dir(&root).args(["-dc", "plain"]))
        };
        assert!([0, 1].map(|index| read(format!("a/backups/{id}/000000000{index}.zst"))).concat() == stream);
        assert!(read(format!("a/wal/{}.zst", name(1, 3))) == fs::read(segment(name(1, 3), &[])).unwrap());
    }
}

#[tokio::test]
async fn an_altered_or_newer_document_is_an_error() {
    let (root, access) = folder();
    let repository = open(&access);
    let line = line(&repository, "a", 1, None).await;
    line.put_history(Timeline(2), b"1\t0/1000000\n").await.unwrap();
    let edit = |object: &str, change: &dyn Fn(String) -> String| {
        let path = root.path().join(object);
        fs::write(&path, change(fs::read_to_string(&path).unwrap())).unwrap();
    };
    edit("a/wal/00000002.history", &|text| text.replace("0/1", "0/2"));
    fails(line.get_history(Timeline(2)).await, "its digest does not match");

    edit("a/incarnation.json", &|text| text.replace("\"format\": 1", "\"format\": 2"));
    fails(repository.incarnations().await, "its digest does not match");
    edit("a/incarnation.json", &|text| {
        let head = text.split_once("  \"sha256\"").unwrap().0;
        let digest = ring::digest::digest(&ring::digest::SHA256, format!("a/incarnation.json\n{head}").as_bytes());
        let hex: String = digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        format!("{head}  \"sha256\": \"{hex}\"\n}}\n")
    });
    fails(repository.incarnations().await, "has format 2, which this version of Howdah cannot read");
}
