//! Buckets as their owners set them up: versioned, write-once, limited, and with as few rights as can be.

use std::time::Duration;

use howdah_archive::*;
use jiff::Timestamp;

use crate::harness::made_up::*;
use crate::harness::minio::{minio, self_signed};
use crate::harness::mock::Mock;
use crate::harness::{fails, open};

/// Backups at `hour` and two hours later, and the WAL of four hours. It lies ahead, so that what the store is given
/// now is older than all of it.
struct Filled {
    repository: Repository,
    line: Line,
    hour: u64,
    old: Manifest,
}

impl Filled {
    async fn new(access: &Access) -> Self {
        let (repository, hour) = (open(access), Timestamp::now().duration_since(at(0)).as_hours() as u64 + 2);
        repository.check().await.unwrap();
        let line = line(&repository, "a", hour, None).await;
        archive(&line, 1, hour..hour + 2).await;
        let old = backup(&line, 1, hour, None).await;
        backup(&line, 1, hour + 2, None).await;
        archive(&line, 1, hour + 2..hour + 4).await;
        Self { repository, line, hour, old }
    }

    async fn prune(&self) -> Result<Pruned> {
        self.repository.prune(&id("a"), Duration::ZERO, &Keep::default(), at(self.hour + 4)).await
    }

    /// Returns how many backups there are.
    async fn restores_to_the_end(&self) -> usize {
        let plan = self.repository.plan(&Goal::default(), None).await.unwrap();
        let summary = self.repository.window(&id("a"), &Keep::default()).await.unwrap();
        assert_eq!((plan.last_segment.0, summary.window.unwrap().until), (self.hour + 3, Some(at(self.hour + 3))));
        summary.count
    }
}

#[tokio::test]
#[ignore = "needs MinIO: run ./dev test unit"]
async fn a_self_signed_certificate_is_trusted_once_it_is_supplied() {
    let minio = minio().await;
    minio.mc("mb minio/plain");
    let good = minio.access("plain");
    assert_eq!(open(&good).check().await, Ok(Checked { conditional_puts: true }));
    let other = Access { ca: Some(self_signed().0.into()), ..good.clone() };
    fails(open(&other).check().await, "its certificate is not trusted");
    let renamed = Access { endpoint: Some(format!("https://localhost:{}", minio.port)), ..good };
    fails(open(&renamed).check().await, "its certificate is for another name");
}

#[tokio::test]
#[ignore = "needs MinIO: run ./dev test unit"]
async fn retention_frees_a_versioned_bucket_and_spares_what_someone_else_deleted() {
    let minio = minio().await;
    minio.mc("mb --with-versioning minio/versioned");
    let filled = Filled::new(&minio.access("versioned")).await;
    // With their delete markers, these fill more than a page.
    let more = tempfile::TempDir::new().unwrap();
    let folder = more.path().join(format!("a b/a/backups/{}", filled.old.id));
    std::fs::create_dir_all(&folder).unwrap();
    (0..520).for_each(|number| std::fs::write(folder.join(format!("more-{number}")), "x").unwrap());
    minio.mc(&format!("mirror --quiet {} minio/versioned", more.path().display()));
    let lost = name(1, filled.hour + 9);
    filled.line.put_segment(lost, segment(lost, &[]).path()).await.unwrap();
    minio.mc(&format!("rm minio/versioned/a%20b/a/wal/{lost}.zst"));

    let pruned = filled.prune().await.unwrap();
    assert_eq!((pruned.removed, pruned.left), (vec![filled.old.id.clone()], Left::default()));
    // A key that a page's end has cut keeps its marker until the next time.
    filled.prune().await.unwrap();
    let versions = minio.versions("versioned");
    let (accidents, rest): (Vec<_>, Vec<_>) =
        versions.iter().partition(|it| it.to_string().contains(&lost.to_string()));
    // The description, the progress, two segments, and a backup of three objects.
    assert_eq!((accidents.len(), rest.len(), filled.restores_to_the_end().await), (2, 7, 1), "{versions:#?}");

    filled.repository.purge(&id("a")).await.unwrap();
    assert_eq!(minio.versions("versioned"), Vec::<serde_json::Value>::new());
}

#[tokio::test]
#[ignore = "needs MinIO: run ./dev test unit"]
async fn what_object_lock_protects_is_removed_once_it_no_longer_does() {
    let minio = minio().await;
    minio.mc("mb --with-lock minio/locked");
    minio.mc("retention set --default governance 1d minio/locked");
    let filled = Filled::new(&minio.access("locked")).await;
    let is_stored = || minio.versions("locked").iter().any(|it| it.to_string().contains(filled.old.id.as_str()));
    let locked = Left { locked: true, hindrance: None };
    assert_eq!(filled.prune().await.unwrap().left, locked);
    // Now only the refusals tell of the lock. No delete marker may go before its version, which would come back.
    minio.mc("retention clear --default minio/locked");
    assert_eq!(filled.prune().await.unwrap().left, locked);
    assert_eq!((filled.restores_to_the_end().await, is_stored()), (1, true));

    minio.mc("retention clear --recursive --versions minio/locked");
    assert_eq!(filled.prune().await.unwrap().left, Left::default());
    assert_eq!((filled.restores_to_the_end().await, is_stored()), (1, false));
}

#[tokio::test]
#[ignore = "needs MinIO: run ./dev test unit"]
async fn a_key_that_cannot_delete_archives_and_retention_says_what_it_lacks() {
    let minio = minio().await;
    minio.mc("mb --with-versioning minio/limited");
    let mut filled = Filled::new(&minio.user("writer", "limited", &[])).await;
    fails(filled.prune().await, "may not delete, so nothing expires. Allow it, on S3 with s3:DeleteObject");
    assert_eq!(filled.restores_to_the_end().await, 2);
    for _ in 0..20 {
        filled.repository.check().await.unwrap();
    }
    assert_eq!(minio.versions("limited").iter().filter(|it| it.to_string().contains(".checks")).count(), 16);

    filled.repository = open(&minio.user("hider", "limited", &["s3:DeleteObject", "s3:GetLifecycleConfiguration"]));
    let hindrance = filled.prune().await.unwrap().left.hindrance.unwrap();
    assert!(hindrance.contains("s3:DeleteObjectVersion") && hindrance.contains("NoncurrentVersionExpiration"));
    // The owner's rule says how long versions stay, even to one who could remove them.
    minio.mc("ilm rule add --noncurrent-expire-days 7 minio/limited");
    assert_eq!(filled.prune().await.unwrap().left, Left::default());
    filled.repository = open(&minio.access("limited"));
    filled.prune().await.unwrap();
    assert!(minio.versions("limited").iter().any(|it| it.to_string().contains(filled.old.id.as_str())));
    assert_eq!(filled.restores_to_the_end().await, 1);
}

#[tokio::test]
async fn a_bucket_that_lets_nothing_be_overwritten_archives_and_expires_in_its_own_time() {
    let mock = Mock::start().await;
    (mock.state().is_write_once, mock.state().lost_answers) = (true, ("0000000000.zst", 1));
    let filled = Filled::new(&mock.google()).await;
    let pruned = filled.prune().await.unwrap();
    assert_eq!((pruned.removed.len(), pruned.left.locked, filled.restores_to_the_end().await), (0, true, 2));

    // A new primary on the same timeline goes on from the furthest.
    let line = filled.repository.line(&id("a"));
    archive(&line, 1, [filled.hour + 4]).await;
    let newest = backup(&line, 1, filled.hour + 4, None).await;
    assert_eq!(line.get_progress(Timeline(1)).await.unwrap().unwrap().through, Segment(filled.hour + 4).end());

    // Others must go on seeing that the cluster is alive.
    for second in 0..3 {
        let (cluster, uid, since) = ("shop/orders".to_owned(), "uid".to_owned(), at(filled.hour));
        let at = since + jiff::SignedDuration::from_secs(second);
        let writer = Writer { cluster, uid, state: WriterState::Running, since, at };
        line.put_writer(&writer).await.unwrap();
        assert_eq!(filled.repository.writers().await, Ok(vec![writer]));
    }

    // The oldest backup's time is up, and the next is still protected.
    let is_old = |key: &String| key.contains(filled.old.id.as_str()) || key.contains("/wal/");
    let old = mock.state().objects.keys().filter(|key| is_old(key)).cloned().collect();
    mock.state().unlocked = old;
    let pruned = filled.prune().await.unwrap();
    assert_eq!((pruned.removed, pruned.segments, pruned.left.locked), (vec![filled.old.id.clone()], 2, true));
    assert_eq!(line.catalog().await.unwrap().usable().count(), 2);
    mock.state().is_write_once = false;
    let pruned = filled.prune().await.unwrap();
    assert_eq!((pruned.kept, pruned.left), (vec![newest.id], Left::default()));
    assert_eq!(mock.state().objects.keys().filter(|key| key.starts_with("a/writer/")).count(), 1);
    filled.repository.purge(&id("a")).await.unwrap();
    assert!(mock.state().objects.keys().all(|key| !key.starts_with("a/")));
}

#[tokio::test]
async fn the_lifecycle_rule_that_a_versioned_google_bucket_needs_is_named() {
    let mock = Mock::start().await;
    mock.state().keeps_generations = true;
    let pruned = Filled::new(&mock.google()).await.prune().await.unwrap();
    assert!(pruned.left.hindrance.unwrap().contains("a lifecycle rule that deletes noncurrent versions"));
}

#[tokio::test]
async fn limits_on_requests_are_kept_or_waited_out() {
    let mock = Mock::start().await;
    let filled = Filled::new(&mock.access()).await;
    for _ in 0..2 {
        archive(&filled.line, 1, [filled.hour + 3]).await;
    }
    assert_eq!(mock.state().hasty_overwrites, 0);

    let part = |number| (format!("a/backups/{}/more-{number}", filled.old.id), "x".into());
    mock.state().objects.extend((0..200).map(part));
    mock.state().burst = Some(120);
    assert_eq!(filled.prune().await.unwrap().removed.len(), 1);
    assert!(mock.state().throttled > 0 && mock.state().objects.len() == 7);
}

#[tokio::test]
async fn a_demand_for_checksums_is_met_and_a_denial_is_told_from_absence_and_from_glacier() {
    let mock = Mock::start().await;
    (mock.state().demands_checksum, mock.state().denies_missing) = (true, true);
    let filled = Filled::new(&mock.access()).await;
    assert_eq!(filled.line.get_history(Timeline(2)).await, Ok(None));
    assert_eq!(filled.restores_to_the_end().await, 2);
    for (refusal, remedy) in [("AccessDenied", "access is denied"), ("InvalidObjectState", "such as Glacier")] {
        mock.state().unreadable = Some((".zst", refusal));
        fails(filled.repository.plan(&Goal::default(), None).await, remedy);
    }
}
