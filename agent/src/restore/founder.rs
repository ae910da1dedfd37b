//! How a cluster's founder gets its data, and when it tries again.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use howdah_archive::{Access, IncarnationId, Origin, Repository, RestoredFrom};
use howdah_contract::config::AgentConfig;
use howdah_contract::report::ProblemKind;
use howdah_contract::repository::{Bootstrap, RestoreConfig};
use tokio::time::sleep;

use super::progress::{Progress, Stage};
use super::{Bootstrapper, Site, explain_full, goal};
use crate::clients::repository;
use crate::config::Configuration;
use crate::postgres::datadir;
use crate::problem::{self, BadSpec, Lasting, is_lasting};
use crate::provision::seed;
use crate::{Layout, files};

/// The wait after a failed attempt, which an edit of the spec cuts short. Even a lasting failure may be cured with no
/// edit: a Secret is fixed, an object put back, a volume expanded.
fn pause(kind: ProblemKind, reached: Stage, took: Duration, failures: u32) -> Duration {
    let doubling = |first: u64, longest: u64| Duration::from_secs((first << failures.min(16)).min(longest));
    match (kind, reached) {
        (ProblemKind::BadSpec, Stage::Preparing) => doubling(5, 120).max(took * 10),
        (ProblemKind::BadSpec, _) => doubling(3600, 86_400).max(took * 10),
        (_, Stage::Preparing) => doubling(1, 15),
        _ => doubling(1, 300),
    }
}

/// Whether an attempt that began under `old` may go on. A restore of hours must outlast an edit of something else.
fn still_wanted(old: &AgentConfig, new: &AgentConfig) -> bool {
    let copies = matches!(old.bootstrap, Bootstrap::Clone(_) | Bootstrap::Replica);
    let source =
        |config: &AgentConfig| config.replica.clone().map(|replica| (replica.connection_secret, replica.repository));
    let asks_own_repository = old.bootstrap == Bootstrap::InitdbIfNew;
    old.bootstrap == new.bootstrap
        && (old.bootstrap != Bootstrap::Replica || source(old) == source(new))
        && (copies || old.initdb == new.initdb)
        && (!asks_own_repository || old.archive == new.archive)
}

pub(super) struct ResetOnDrop<'a>(pub &'a Progress);

impl Drop for ResetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.reset();
    }
}

impl Bootstrapper {
    /// Tries until the volume has its first data. What holds it up meanwhile is the problem of [`Self::progress`].
    pub(crate) async fn found(&self) -> Result<()> {
        let _reset = ResetOnDrop(&self.progress);
        let mut configuration = self.postgres.configuration.clone();
        let mut failures = 0;
        loop {
            let (config, version) = self.postgres.config()?;
            let site = self.site(&config, version.major);
            let began = tokio::time::Instant::now();
            let outdated = |now: &Configuration| now.good.as_ref().is_ok_and(|(new, _)| !still_wanted(&config, new));
            let failure = tokio::select! {
                result = self.fill_draft(&site, &config) => match result {
                    Ok(()) => return self.postgres.volume.with(datadir::adopt_draft).await,
                    Err(error) => Some(problem::of_error(&error)),
                },
                Ok(()) = async { configuration.wait_for(outdated).await.map(drop) } => None,
            };
            let took = began.elapsed();
            let wait = match failure {
                Some(problem) => pause(problem.kind(), self.progress.fail(problem), took, failures),
                None => Duration::ZERO,
            };
            self.postgres.quiesce().await;
            if let Err(error) = site.clear().await {
                tracing::warn!("{error:#}");
            }
            let edited = |now: &Configuration| now.good.as_ref().is_ok_and(|(new, _)| *new != config);
            tokio::select! {
                biased;
                changed = async { configuration.wait_for(edited).await.map(drop) } => {
                    changed?;
                    failures = 0;
                    self.progress.reset();
                }
                () = sleep(wait) => failures += 1,
            }
        }
    }

    pub(super) fn site(&self, config: &AgentConfig, major: u32) -> Site {
        Site {
            layout: self.postgres.layout.clone(),
            volume: self.postgres.volume.clone(),
            runner: self.postgres.runner.clone(),
            major,
            libraries: howdah_contract::job::library_parameters(&config.tuning.parameters),
            progress: self.progress.clone(),
        }
    }

    async fn fill_draft(&self, site: &Site, config: &AgentConfig) -> Result<()> {
        if let Some(version) = config.version.filter(|version| *version != site.major) {
            bail!(BadSpec(format!(
                "spec.image: the image has PostgreSQL {}, and spec.postgres.version is {version}. Make them agree",
                site.major
            )));
        }
        site.begin().await?;
        match &config.bootstrap {
            Bootstrap::Initdb => self.postgres.initdb().await?,
            Bootstrap::InitdbIfNew => self.initdb_if_new(config).await?,
            Bootstrap::Restore(restore) => {
                let restored = self.restore(site, restore, config).await;
                if restored.map_err(|error| blame("spec.bootstrap.restore", error))? {
                    seed::forgo_all(&self.postgres).await?;
                } else {
                    // The cluster's own repository may be another.
                    self.initdb_if_new(config).await?;
                }
            }
            Bootstrap::Clone(source) => {
                let cloned = site.clone_cluster(source, &config.provision, &*self.postgres.control).await;
                cloned.map_err(|error| blame("spec.bootstrap.clone", error))?;
                seed::forgo_all(&self.postgres).await?;
            }
            Bootstrap::Replica => {
                // It has been promoted in an earlier life, and its own backups are newer than its source.
                if config.replica.as_ref().is_some_and(|replica| replica.promote) && self.has_backups(config).await? {
                    bail!(BadSpec(
                        "spec.bootstrap: spec.backup.repository already holds backups, so the cluster is not promoted \
                         from a copy of its source. Set spec.bootstrap to `restore: {}` to get that data back"
                            .to_owned()
                    ));
                }
                self.copy_source(site, None).await.map_err(|error| blame("spec.replicaOf", error))?;
                seed::forgo_all(&self.postgres).await?;
            }
            Bootstrap::Import(import) => {
                let imported = async {
                    let origin = site.examine(import, &*self.postgres.control).await?;
                    self.postgres.initdb().await?;
                    site.import(
                        origin,
                        self.postgres.pod.allowance.millicores.map_or(2, |millicores| (millicores / 1000).clamp(2, 8)),
                    )
                    .await
                };
                imported.await.map_err(|error| blame("spec.bootstrap.import", error))?;
                seed::forgo_all(&self.postgres).await?;
            }
        }
        site.clear_scratch().await
    }

    async fn has_backups(&self, config: &AgentConfig) -> Result<bool> {
        let Some(archive) = &config.archive else { return Ok(false) };
        let ask = async {
            let repository =
                repository::open(&archive.repository, &self.postgres.layout, &*self.postgres.control).await?;
            anyhow::Ok(repository.holds_backups().await?)
        };
        let holds = ask.await.context("cannot tell whether the repository holds backups, so no empty database is made");
        holds.map_err(|error| blame("spec.backup.repository", error))
    }

    async fn initdb_if_new(&self, config: &AgentConfig) -> Result<()> {
        if self.has_backups(config).await? {
            bail!(BadSpec(
                "spec.bootstrap: spec.backup.repository already holds backups, so the cluster does not start empty. \
                 Set spec.bootstrap to `restore: {}` to get that data back, or to `initdb: {}` to do without it"
                    .to_owned()
            ));
        }
        self.postgres.initdb().await
    }

    /// Returns false if there is nothing to restore, and initdb is to run instead.
    async fn restore(&self, site: &Site, restore: &RestoreConfig, config: &AgentConfig) -> Result<bool> {
        let access = repository::access(&restore.repository, &self.postgres.layout, &*self.postgres.control).await?;
        let repository = Repository::open(Access { as_of: restore.as_of, ..access })?;
        self.await_vacancy(&repository, restore, config).await?;
        if !repository.holds_backups().await? {
            if restore.initialize_if_empty {
                return Ok(false);
            } else if let Some(as_of) = restore.as_of {
                bail!(Lasting(format!(
                    "the repository held no backup at {as_of}. Set asOf to a time before its objects were deleted, and \
                     check its url, and that the bucket keeps versions"
                )));
            } else if let Some(claim) = restore.repository.claim()
                && restore.succeeds.is_none()
            {
                bail!(Lasting(format!(
                    "the claim {claim} holds no backup. If it has come back empty, bind it to its former volume. \
                     ifEmpty: Initialize trusts only a claim that names its volume in volumeName, since any other \
                     is as empty after a disaster as on the first day. To start with no data, remove spec.bootstrap"
                )));
            }
        }
        let cluster = config.archive.as_ref().map(|archive| archive.cluster.clone());
        let replaced: Option<IncarnationId> = restore.succeeds.as_deref().map(str::parse).transpose()?;
        let goal = goal(&restore.goal, cluster)?;
        let plan = repository.plan(&goal, replaced.as_ref()).await?;
        let source = plan.incarnation.id.clone();
        let succession = self.succession(&repository, restore, config, &plan.incarnation).await?;
        let copy = succession.is_copy.then_some(&config.provision);
        let lsn = tokio::select! {
            lsn = site.restore_somehow(&repository, &goal, plan, config.volume_bytes, copy) => lsn?,
            never = succession.announce(&repository, config) => match never {},
        };
        let restored_from = Some(RestoredFrom { incarnation: source, lsn });
        let origin = Origin { restored_from, ..succession.origin };
        let origin = serde_json::to_vec(&origin)?;
        self.postgres
            .volume
            .with(|layout| files::replace(&datadir::draft(layout).join(Layout::ORIGIN_FILE), origin))
            .await?;
        Ok(true)
    }
}

/// Makes a lasting failure a [`BadSpec`] of this field, unless it names another.
fn blame(field: &str, error: anyhow::Error) -> anyhow::Error {
    let error = explain_full(error);
    if is_lasting(&error) && !error.is::<BadSpec>() { BadSpec(format!("{field}: {error:#}")).into() } else { error }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_cheap_or_a_passing_failure_is_tried_again_soon() {
        let (lasting, passing) = (ProblemKind::BadSpec, ProblemKind::Retrying);
        let cases = [
            (lasting, Stage::Preparing, 0, 0, 5),
            (lasting, Stage::Preparing, 0, 99, 120),
            (lasting, Stage::Preparing, 60, 0, 600),
            (lasting, Stage::Fetching(0), 0, 0, 3600),
            (passing, Stage::Preparing, 60, 99, 15),
            (passing, Stage::Replaying(50), 60, 2, 4),
        ];
        for (kind, reached, took, failures, expected) in cases {
            let wait = pause(kind, reached, Duration::from_secs(took), failures);
            assert_eq!(wait, Duration::from_secs(expected), "{kind:?} at {reached:?}");
        }
    }
}
