//! Reaching a store, and what is said when that fails.

use std::os::unix::fs::PermissionsExt;

use howdah_archive::*;

use crate::harness::made_up::{archive, backup, line};
use crate::harness::mock::Mock;
use crate::harness::weed::{KEY_ID, weed};
use crate::harness::{entries, fails, files, folder, open};

#[tokio::test]
#[ignore = "needs SeaweedFS, age and zstd: run ./dev test unit"]
async fn s3_works_over_tls_and_plain_http_with_each_checksum() {
    let weed = weed().await;
    for checksum in [Checksum::None, Checksum::Sha256, Checksum::Crc64Nvme] {
        for endpoint in [&weed.https, &weed.http] {
            let access = Access { checksum, endpoint: Some(endpoint.clone()), ..weed.access("a b/ü+/") };
            assert_eq!(open(&access).check().await, Ok(Checked { conditional_puts: true }), "{checksum:?} {endpoint}");
        }
    }
}

#[tokio::test]
#[ignore = "needs SeaweedFS, age and zstd: run ./dev test unit"]
async fn a_wrong_setting_is_named_in_words_that_do_not_vary() {
    let weed = weed().await;
    let good = weed.access("wrong");
    let wrong_key = entries(&[("ACCESS_KEY_ID", KEY_ID), ("ACCESS_SECRET_KEY", "hunter2")]);
    let endpoint = |endpoint: String| Access { endpoint: Some(endpoint), ..good.clone() };
    for (access, advice) in [
        (Access { ca: Some(crate::harness::certificates().ca.into()), ..good.clone() }, "caSecret"),
        (Access { credentials: wrong_key, ..good.clone() }, "(403 SignatureDoesNotMatch): the credentials"),
        (Access { location: Location::Url("s3://absent/x".into()), ..good.clone() }, "the bucket"),
        (endpoint(weed.http.replace("http://", "")), "Begin endpoint with http://"),
        (endpoint(weed.https.replace("https", "http")), "Begin endpoint with https://"),
    ] {
        let repository = open(&access);
        let error = fails(repository.check().await, advice);
        assert!(!error.is_transient() && !error.to_string().contains("hunter2"), "{error}");
        assert_eq!(repository.check().await, Err(error));
        // None of these may pass for an empty repository.
        fails(repository.holds_backups().await, advice);
        fails(repository.plan(&Goal::default(), None).await, advice);
    }
    for (access, advice) in [
        (Access { ca: Some(b"not PEM".to_vec()), ..good.clone() }, "caSecret"),
        (Access { path_style: Some(false), ..good.clone() }, "pathStyle"),
        (Access { region: Some("eu west".into()), ..good.clone() }, "region"),
        (Access { keys: entries(&[("key", "a passphrase")]), ..good.clone() }, "age-keygen"),
        (Access { keys: entries(&[("old", "AGE-SECRET-KEY-1CUT")]), ..good.clone() }, "the entry old"),
    ] {
        fails(Repository::open(access).map(|_| ()), advice);
    }
}

#[tokio::test]
async fn only_passing_trouble_is_retried_and_not_for_ever() {
    let mock = Mock::start().await;
    let repository = open(&mock.access());
    for (refusal, advice, requests) in [
        ((500, "InternalError"), "overloaded", 6),
        ((403, "AccessDenied"), "access is denied", 1),
        ((301, "PermanentRedirect"), "Set region", 1),
        ((400, "MissingChecksum"), "Set checksum", 1),
    ] {
        mock.state().refusal = Some(refusal);
        let error = fails(repository.check().await, advice);
        assert_eq!((error.is_transient(), mock.state().requests.drain(..).count()), (requests > 1, requests));
    }

    // Bound and not listening, so that the port stays ours and refuses.
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let down = Access { endpoint: Some(format!("http://{}", closed.local_addr().unwrap())), ..mock.access() };
    assert!(fails(open(&down).check().await, "it cannot be reached").is_transient());
}

#[tokio::test]
async fn a_folder_is_shared_with_the_group_and_is_not_empty_when_absent() {
    let (root, access) = folder();
    std::fs::create_dir(root.path().join("lost+found")).unwrap();
    std::fs::create_dir(root.path().join("other")).unwrap();
    let repository = open(&access);
    assert_eq!(repository.check().await, Ok(Checked { conditional_puts: true }));
    assert_eq!(repository.plan(&Goal::default(), None).await, Err(Error::Empty));
    let line = line(&repository, "a", 1, None).await;
    archive(&line, 1, [1]).await;
    assert_eq!(repository.holds_backups().await, Ok(false));
    backup(&line, 1, 1, None).await;
    assert_eq!(repository.holds_backups().await, Ok(true));
    for path in files(root.path()).into_keys().map(|path| root.path().join(path)) {
        let mode = |path: &std::path::Path| path.metadata().unwrap().permissions().mode() & 0o7777;
        assert_eq!((mode(&path), mode(path.parent().unwrap())), (0o660, 0o2770), "{path:?}");
    }

    let absent = open(&Access::at(Location::Folder(root.path().join("absent"))));
    fails(absent.holds_backups().await, "is mounted");
    fails(absent.check().await, "is mounted");
}
