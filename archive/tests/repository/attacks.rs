//! What is left when someone has had the bucket's key, or its disks.

use howdah_archive::*;
use jiff::Timestamp;

use crate::harness::made_up::*;
use crate::harness::minio::{KMS_KEY, minio};
use crate::harness::{fails, files, folder, open};

#[tokio::test]
#[ignore = "needs MinIO: run ./dev test unit"]
async fn a_versioned_bucket_is_read_as_it_was_before_all_in_it_was_overwritten_and_deleted() {
    let minio = minio().await;
    minio.mc("mb --with-versioning minio/attacked");
    let (access, born) = (minio.access("attacked"), Timestamp::now() - jiff::SignedDuration::from_secs(2));
    let line = line(&open(&access), "a", 1, None).await;
    archive(&line, 1, [2]).await;
    let contents = contents(name(1, 2), None, &[("large", noise(1, 9 << 20))]);
    let backup = line.commit(draft(&line, 2, &tar(&contents)).await.unwrap(), facts(2, None)).await.unwrap();
    archive(&line, 1, [3]).await;
    line.put_piece(Piece { name: name(1, 4), start: 0, end: 80 }, segment(name(1, 4), &[]).path()).await.unwrap();
    let (expected, before) = (open(&access).plan(&Goal::default(), None).await.unwrap(), Timestamp::now());

    let (junk, _) = folder();
    minio.mc(&format!("mirror --quiet minio/attacked {}", junk.path().display()));
    files(junk.path()).keys().for_each(|path| std::fs::write(junk.path().join(path), "pay up").unwrap());
    // With these, the versions of the WAL fill more than a page.
    (0..520).for_each(|n| std::fs::write(junk.path().join(format!("a b/a/wal/{n:03}")), "x").unwrap());
    minio.mc(&format!("mirror --quiet --overwrite {} minio/attacked", junk.path().display()));
    fails(open(&access).plan(&Goal::default(), None).await, "is damaged");
    minio.mc("rm --recursive --force minio/attacked");
    fails(open(&access).plan(&Goal::default(), None).await, "holds no backup");

    let as_of = |at, access: &Access| open(&Access { as_of: Some(at), ..access.clone() });
    let past = as_of(before, &access);
    assert_eq!(past.plan(&Goal::default(), None).await.unwrap(), expected);
    let (restored, _) = folder();
    past.line(&id("a")).extract(&backup, restored.path(), |_| {}).await.unwrap();
    assert!(files(restored.path())[std::path::Path::new("large")] == noise(1, 9 << 20));
    fails(past.purge(&id("a")).await, "past cannot be changed");
    for at in [born, Timestamp::now()] {
        fails(as_of(at, &access).plan(&Goal::default(), None).await, "holds no backup");
    }
    let stranger =
        Access { location: Location::Url("s3://attacked/b".into()), ..minio.user("reader", "attacked", &[]) };
    fails(as_of(before, &stranger).holds_backups().await, "cannot use s3:ListBucketVersions on");
}

#[tokio::test]
#[ignore = "needs MinIO: run ./dev test unit"]
async fn every_object_is_encrypted_with_the_kms_key_and_a_wrong_one_is_named() {
    let minio = minio().await;
    minio.mc("mb minio/sealed");
    let with = |key: &str| open(&Access { kms_key: Some(key.to_owned()), ..minio.access("sealed") });
    let line = line(&with(KMS_KEY), "a", 1, None).await;
    archive(&line, 1, [2]).await;
    backup(&line, 1, 2, None).await;
    let objects = minio.mc("stat --json --recursive minio/sealed/");
    assert!(objects.lines().count() > 5 && objects.lines().all(|object| object.contains("aws:kms")), "{objects}");
    open(&minio.access("sealed")).plan(&Goal::default(), None).await.unwrap();
    fails(with("other").check().await, "Check kmsKey");
}
