//! Clusters that are founded on another's data.

use std::path::PathBuf;
use std::process::Command;

use howdah_agent::SecretData;
use howdah_contract::repository::{Bootstrap, Goal, Location, RepositoryConfig, RestoreConfig, Target};

use crate::harness::{Cluster, Instance};

pub const KEY_SECRET: &str = "key";
pub const ROWS: &str = "SELECT string_agg(v::text, ',' ORDER BY v) FROM t";

pub fn tools_bin() -> PathBuf {
    std::env::var_os("HOWDAH_TEST_TOOLS_BIN").expect("set HOWDAH_TEST_TOOLS_BIN, or run ./dev test unit").into()
}

pub fn new_key() -> SecretData {
    [("key.txt".to_owned(), Command::new(tools_bin().join("age-keygen")).output().unwrap().stdout)].into()
}

pub async fn rows(instance: &Instance) -> String {
    instance.sql(ROWS).await.unwrap()
}

pub fn goal(target: Target) -> Goal {
    Goal { target, ..Goal::default() }
}

pub fn restore_config(repository: RepositoryConfig, goal: Goal) -> Box<RestoreConfig> {
    RestoreConfig { repository, goal, as_of: None, initialize_if_empty: false, succeeds: None }.into()
}

/// The source's repository, as the clusters of [`founder`] reach it.
pub fn repository_of(source: &Cluster) -> RepositoryConfig {
    let own = source.register.config.borrow().archive.clone().unwrap().repository;
    RepositoryConfig { location: Location::VolumeClaim("source".to_owned()), ..own }
}

/// A cluster that is not started, has the source's Secrets and none of its parameters, and is to restore from it.
pub fn founder(source: &Cluster, size: usize, goal: Goal) -> Cluster {
    let restore = restore_config(repository_of(source), goal);
    let mut cluster = Cluster::new(size, |config| {
        config.bootstrap = Bootstrap::Restore(restore);
        config.volume_bytes = 1 << 30;
    });
    std::os::unix::fs::symlink(source.repository_folder(), cluster[0].layout.claims.join("source")).unwrap();
    cluster.register.secrets.lock().unwrap().clone_from(&source.register.secrets.lock().unwrap());
    (0..size).for_each(|n| cluster[n].bin.clone_from(&source[0].bin));
    cluster
}

/// Starts the founder, and compares what it comes to serve.
pub async fn assert_holds(cluster: &mut Cluster, expected: &str) {
    cluster[0].start();
    assert_serves(cluster, expected).await;
}

pub async fn assert_serves(cluster: &Cluster, expected: &str) {
    cluster.healthy().await;
    let (bootstrap, layout) = (cluster.register.config.borrow().bootstrap.clone(), &cluster[0].layout);
    assert_eq!(rows(&cluster[0]).await, expected, "{bootstrap:?}");
    let status = cluster[0].status().await.unwrap();
    assert_eq!((status.problem, status.progress.as_str()), (None, ""));
    for left_over in [layout.run.join("restore"), layout.volume.join("restore"), layout.volume.join("pgdata.new")] {
        assert!(!left_over.exists(), "{}", left_over.display());
    }
}
