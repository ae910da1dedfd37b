//! Whether a restored cluster takes its source's place, or is a copy beside it.

use std::convert::Infallible;
use std::future::pending;

use anyhow::Result;
use howdah_archive::{Incarnation, IncarnationId, Origin, Repository, WriterState};
use howdah_contract::config::AgentConfig;
use howdah_contract::repository::RestoreConfig;
use tokio::time::sleep;

use super::Bootstrapper;
use crate::archiving::tenancy;

pub(super) struct Succession {
    pub origin: Origin,
    /// It is to be detached from its source.
    pub is_copy: bool,
}

fn is_own_repository(restore: &RestoreConfig, config: &AgentConfig) -> bool {
    config.archive.as_ref().is_some_and(|archive| archive.repository.is_same_place(&restore.repository))
}

/// The newest of those that took the place of `first`, or of one another. `incarnations` has the oldest first.
fn last_of_line(first: &IncarnationId, incarnations: &[Incarnation]) -> IncarnationId {
    let mut line = vec![first];
    for incarnation in incarnations {
        if incarnation.origin.succeeds.as_ref().is_some_and(|earlier| line.contains(&earlier)) {
            line.push(&incarnation.id);
        }
    }
    line.pop().unwrap_or(first).clone()
}

impl Bootstrapper {
    /// Fails while the cluster would go on to archive to the repository that it restores from, and that is another's.
    pub(super) async fn await_vacancy(
        &self,
        repository: &Repository,
        restore: &RestoreConfig,
        config: &AgentConfig,
    ) -> Result<()> {
        match config.identity.as_ref() {
            Some(own) if restore.succeeds.is_none() && is_own_repository(restore, config) => {
                self.copies.lookout.admit(repository, own).await
            }
            _ => Ok(()),
        }
    }

    /// It fails while it is too early to say.
    pub(super) async fn succession(
        &self,
        repository: &Repository,
        restore: &RestoreConfig,
        config: &AgentConfig,
        source: &Incarnation,
    ) -> Result<Succession> {
        // The bucket's past cannot show whether the source is alive now.
        if restore.as_of.is_some() {
            return Ok(Succession { origin: Origin::default(), is_copy: true });
        }
        let replaced: Option<IncarnationId> = restore.succeeds.as_deref().map(str::parse).transpose()?;
        let own = config.identity.as_ref();
        let find_last = async || anyhow::Ok(last_of_line(&source.id, &repository.incarnations().await?));
        if let Some(replaced) = &replaced {
            // Copied volumes that have never served still go by their original's incarnation.
            let writer = repository.line(replaced).writer().await?;
            if writer.zip(own).is_none_or(|(writer, own)| writer.uid == own.uid) {
                // The data may be another's that has written to the same repository.
                let is_copy = match own {
                    Some(own) if source.id != *replaced => {
                        let last = find_last().await?;
                        last != *replaced && !self.copies.lookout.is_free(&repository.line(&last), own).await?
                    }
                    _ => false,
                };
                let origin = Origin { succeeds: Some(replaced.clone()), ..Origin::default() };
                return Ok(Succession { origin, is_copy });
            }
        }
        let name = own.map(|own| &own.name).or(config.archive.as_ref().map(|archive| &archive.cluster));
        let is_namesake = name == Some(&source.cluster);
        // A claim may be a copy, in which the source falls silent however well it is.
        let moves_in = is_own_repository(restore, config) && restore.repository.claim().is_none();
        let takes_place = match own {
            Some(own) if is_namesake || moves_in => {
                self.copies.lookout.is_gone(repository, &source.cluster, own).await?
            }
            Some(_) | None => is_namesake,
        };
        let succeeds = if takes_place && is_namesake { Some(replaced.unwrap_or(find_last().await?)) } else { None };
        let origin = Origin { presumed: succeeds.is_some(), succeeds, restored_from: None };
        Ok(Succession { origin, is_copy: !takes_place })
    }
}

impl Succession {
    /// A restore in place may take hours, and must not pass for the cluster's end meanwhile.
    pub(super) async fn announce(&self, repository: &Repository, config: &AgentConfig) -> Infallible {
        let replaced = if self.origin.presumed { None } else { self.origin.succeeds.as_ref() };
        let Some((replaced, own)) = replaced.zip(config.identity.as_ref()) else { return pending().await };
        let line = repository.line(replaced);
        loop {
            sleep(tenancy::say(&line, own.clone(), WriterState::Running).await).await;
        }
    }
}
