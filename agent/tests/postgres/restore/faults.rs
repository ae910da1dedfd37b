//! What a founder does with a repository that is not as it should be.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use howdah_archive::{Access, Location, Repository};
use howdah_contract::report::ProblemKind;
use howdah_contract::repository::{ArchiveConfig, Bootstrap, Goal};

use super::copies::{KEY_SECRET, assert_serves, founder, new_key, repository_of};
use crate::harness::Cluster;

/// Changes an object for as long as this lives.
pub struct Tampered(PathBuf, Vec<u8>);

impl Tampered {
    pub fn removed(path: &Path) -> Self {
        let original = Self(path.to_owned(), fs::read(path).unwrap());
        fs::remove_file(path).unwrap();
        original
    }

    pub fn flipped(path: &Path) -> Self {
        let original = Self::removed(path);
        let mut bytes = original.1.clone();
        bytes[original.1.len() / 2] ^= 1;
        fs::write(path, bytes).unwrap();
        original
    }
}

impl Drop for Tampered {
    fn drop(&mut self) {
        fs::write(&self.0, &self.1).unwrap();
    }
}

pub fn first_part(source: &Cluster, backup: &str) -> PathBuf {
    source.repository_folder().join(source.record().incarnation.0).join("backups").join(backup).join("0000000000.zst")
}

/// Any edit has a founder try again at once.
async fn refuses(copy: &Cluster, mentioning: &str) {
    copy.register.config.send_modify(|config| config.max_lag_bytes += 1);
    assert_eq!(copy.problem(0, mentioning).await.kind(), ProblemKind::BadSpec, "{mentioning}");
    assert!(!copy[0].layout.data().exists(), "{mentioning}");
}

/// One founder meets each fault in turn, and in the end is killed while it restores.
pub async fn are_named_and_never_give_a_database(source: &Cluster, full: &str, expected: &str) {
    let mut copy = founder(source, 1, Goal { backup: Some(full.to_owned()), ..Goal::default() });
    let restoring = copy.register.config.borrow().clone();
    copy.register.config.send_modify(|config| {
        config.bootstrap = Bootstrap::InitdbIfNew;
        config.archive = Some(ArchiveConfig::new(repository_of(source), "test/db".to_owned()));
    });
    copy[0].start();
    refuses(&copy, "Set spec.bootstrap to `restore: {}` to get that data back, or to `initdb: {}`").await;

    let key = copy.register.secrets.lock().unwrap().insert(KEY_SECRET.to_owned(), new_key()).unwrap();
    copy.register.config.send_replace(restoring);
    refuses(&copy, "encryptionSecret").await;
    let fault = Tampered::flipped(&first_part(source, full));
    copy.register.secrets.lock().unwrap().insert(KEY_SECRET.to_owned(), key.clone());
    refuses(&copy, "0000000000.zst in the repository is damaged").await;
    assert_eq!(copy[0].logged("0000000000.zst in the repository is damaged"), 1);

    let catalog = source.catalog().await;
    let name = catalog.lineage.name_of(catalog.manifest(&full.parse().unwrap()).unwrap().end.lsn.segment().next());
    let object = source.repository_folder().join("first/wal").join(format!("{name}.zst"));
    let access = Access { keys: Some(key), ..Access::at(Location::Folder(source.repository_folder())) };
    let line = Repository::open(access).unwrap().line(&catalog.incarnation.id);
    let segment = copy.dir.path().join("segment");
    assert!(line.get_segment(name, &segment).await.unwrap());

    let fault = (Tampered::flipped(&object), drop(fault)).0;
    refuses(&copy, &format!("{name}.zst in the repository is damaged")).await;
    drop(fault);
    let fault = Tampered::removed(&object);
    refuses(&copy, &format!("WAL segment {name} is missing")).await;

    // The segment was damaged before it was archived, so its digest is right, and PostgreSQL sees an end of WAL.
    let mut bytes = fs::read(&segment).unwrap();
    bytes[40..400].fill(0);
    fs::write(&segment, bytes).unwrap();
    line.put_segment(name, &segment).await.unwrap();
    refuses(&copy, &format!("{name}, before the end of the archive")).await;

    drop(fault);
    let (lock, data) = (copy[0].layout.volume.join("pgdata.new/postmaster.pid"), copy[0].layout.data());
    copy[0].kill_agent();
    let _of_the_last_attempt = fs::remove_file(&lock);
    copy[0].start_agent();
    let replaying = async {
        while !lock.exists() && !data.exists() {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(150), replaying).await.unwrap();
    copy[0].kill_agent();
    copy[0].start_agent();
    assert_serves(&copy, expected).await;
}
