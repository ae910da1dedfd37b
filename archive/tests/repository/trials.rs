//! Each store passes the trial that users can run, and takes a repository through its life.

use std::sync::atomic::Ordering;
use std::time::Duration;

use howdah_archive::*;

use crate::harness::made_up::*;
use crate::harness::minio::minio;
use crate::harness::mock::{Conditions, Mock};
use crate::harness::moto::Moto;
use crate::harness::weed::weed;
use crate::harness::{distance, files, folder, open};

/// What was not simply passed. How long a write takes depends on the machine.
async fn remarks(access: &Access) -> Vec<String> {
    let remark = |(check, outcome)| match outcome {
        Outcome::Passed(detail) => detail.contains("keeps versions").then(|| "versions".to_owned()),
        Outcome::Limited(_) if check == "Small objects" => None,
        Outcome::Limited(_) => Some(format!("{check} is limited")),
        Outcome::Failed(why) => Some(format!("{check} fails: {why}")),
    };
    open(access).try_out().await.into_iter().filter_map(remark).collect()
}

async fn lives(access: &Access) {
    let repository = Repository::open(access.clone()).unwrap();
    let (line, data) = (line(&repository, "a", 1, None).await, noise(1, 9 << 20));
    archive(&line, 1, [1, 2]).await;
    backup(&line, 1, 1, None).await;
    let stream = tar(&contents(name(1, 2), None, &[("large", data.clone())]));
    let newest = line.commit(draft(&line, 2, &stream).await.unwrap(), facts(2, None)).await.unwrap();
    for (start, end) in [(0, 40), (0, 56), (56, 80)] {
        line.put_piece(Piece { name: name(1, 3), start, end }, segment(name(1, 3), &[]).path()).await.unwrap();
    }
    sweep(&line, &Lineage::root(Timeline(1)), 3..4).await;
    assert_eq!(line.get_tail(name(1, 3), 48, Lsn(0)).await.unwrap().end(), Segment(3).at(80));
    assert_eq!(
        repository.prune(&id("a"), Duration::ZERO, &Keep::default(), at(4)).await.unwrap().kept,
        std::slice::from_ref(&newest.id)
    );

    let (plan, (restored, _)) = (repository.plan(&Goal::default(), None).await.unwrap(), folder());
    assert_eq!((plan.backup(), plan.tail.as_ref().unwrap().end()), (&newest, Segment(3).at(80)));
    line.extract(&newest, restored.path(), |_| {}).await.unwrap();
    assert!(files(restored.path())[std::path::Path::new("large")] == data);
    repository.purge(&id("a")).await.unwrap();
    assert_eq!(repository.incarnations().await, Ok(vec![]));
}

async fn serves(access: &Access, expected: &[&str]) {
    assert_eq!(remarks(access).await, expected);
    lives(access).await;
}

#[tokio::test]
async fn a_folder() {
    let (root, access) = folder();
    serves(&access, &[]).await;
    assert_eq!(files(root.path()).len(), 0);
}

#[tokio::test]
#[ignore = "needs SeaweedFS, age and zstd: run ./dev test unit"]
async fn seaweedfs_from_afar_and_under_a_limit_of_requests() {
    let weed = weed().await;
    let (endpoint, throttled) = distance::before(weed.http.clone()).await;
    serves(&Access { endpoint: Some(endpoint), ..weed.access("afar") }, &[]).await;
    assert!(throttled.load(Ordering::Relaxed) > 20);
}

#[tokio::test]
#[ignore = "needs MinIO: run ./dev test unit"]
async fn minio_with_versions_and_with_too_few_rights_or_too_little_room() {
    let minio = minio().await;
    minio.mc("mb --with-versioning minio/tried");
    serves(&minio.access("tried"), &["versions"]).await;
    assert_eq!(minio.versions("tried"), Vec::<serde_json::Value>::new());

    minio.mc("mb minio/cramped");
    minio.mc("quota set minio/cramped --size 10MiB");
    let remarks = remarks(&minio.user("trier", "cramped", &[])).await;
    assert!(remarks.len() == 2 && remarks[1] == "Deleting is limited", "{remarks:?}");
    assert!(remarks[0].starts_with("Large objects fails") && remarks[0].contains("the store is full"), "{remarks:?}");
}

#[tokio::test]
#[ignore = "needs moto: run ./dev test unit"]
async fn moto() {
    serves(&Moto::start().await.access, &["versions"]).await;
}

#[tokio::test]
async fn a_store_that_is_odd_is_told_from_one_that_is_wrong() {
    let mock = Mock::start().await;
    serves(&mock.google(), &["Conflicts is limited"]).await;
    mock.state().conditions = Conditions::Rejected;
    mock.state().is_write_once = true;
    assert_eq!(
        remarks(&mock.access()).await,
        ["Conflicts is limited", "Overwriting is limited", "Deleting is limited"]
    );

    let mock = Mock::start().await;
    mock.state().longest_listing = Some(1000);
    let cut_short = remarks(&mock.access()).await;
    assert!(cut_short[0].starts_with("Listing fails: a long listing does not have each object"), "{cut_short:?}");
    mock.state().refusal = Some((403, "InvalidAccessKeyId"));
    let refused = remarks(&mock.access()).await;
    assert!(refused.len() == 1 && refused[0].contains("the credentials are not accepted"), "{refused:?}");
}
