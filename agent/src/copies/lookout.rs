//! Asks a repository whether another cluster is alive in it. It only reads.

use std::sync::{Mutex, PoisonError};

use anyhow::{Result, anyhow, bail};
use howdah_archive::{Line, Repository};
use howdah_contract::config::Identity;
use jiff::Timestamp;

use super::presence::{Presence, Sightings, concerning};
use crate::problem::BadSpec;

const RELEASE: &str = ". If that cluster was deleted in its sleep, delete writer.json, and any folder writer, from its \
                       incarnation in the repository";

/// An error that is no [`BadSpec`] means that it is too early to say.
#[derive(Default)]
pub struct Lookout(Mutex<Sightings>);

impl Lookout {
    /// Notes a failure to reach the repository, which excuses the silence of its writers.
    pub fn note<T>(&self, result: howdah_archive::Result<T>) -> Result<T> {
        if matches!(result, Err(howdah_archive::Error::Unavailable(_))) {
            self.0.lock().unwrap_or_else(PoisonError::into_inner).note_unreachable(Timestamp::now());
        }
        Ok(result?)
    }

    /// Each cluster that may be `name` or have taken its place, the most alive last.
    async fn look(&self, repository: &Repository, name: &str, own: &Identity) -> Result<Vec<(Presence, String)>> {
        let writers = self.note(repository.writers().await)?;
        let mut sightings = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let judged = concerning(&writers, name).map(|writer| (sightings.judge(writer, own, Timestamp::now()), writer));
        let mut all: Vec<_> = judged.map(|(presence, writer)| (presence, writer.cluster.clone())).collect();
        all.sort();
        Ok(all)
    }

    /// Whether the cluster `name` is gone, with no successor, so that a copy of its data may take its place.
    pub async fn is_gone(&self, repository: &Repository, name: &str, own: &Identity) -> Result<bool> {
        self.look(repository, name, own).await?.pop().map_or(Ok(true), |(presence, other)| has_gone(presence, &other))
    }

    /// Whether an incarnation is this cluster's own, or that of one which is gone.
    pub async fn is_free(&self, line: &Line, own: &Identity) -> Result<bool> {
        let Some(writer) = self.note(line.last_writer().await)?.filter(|writer| writer.uid != own.uid) else {
            return Ok(true);
        };
        let presence = self.0.lock().unwrap_or_else(PoisonError::into_inner).judge(&writer, own, Timestamp::now());
        has_gone(presence, &writer.cluster)
    }

    /// Fails unless the cluster may begin to archive to this repository.
    pub async fn admit(&self, repository: &Repository, own: &Identity) -> Result<()> {
        let remedy = "Give this cluster a url of its own. To restore from the other's, name that in \
                      spec.bootstrap.restore.repository";
        for (presence, other) in self.look(repository, &own.name, own).await?.into_iter().rev() {
            let is_namesake = other == own.name;
            let does = match presence {
                Presence::Gone | Presence::Outlived => continue,
                Presence::Unsure => return Err(unsure(&other)),
                Presence::Hibernating => "hibernates",
                Presence::Alive if is_namesake => "runs in another Kubernetes cluster",
                Presence::Alive => "is running",
            };
            let release = if presence == Presence::Hibernating { RELEASE } else { "" };
            bail!(BadSpec(format!(
                "spec.backup.repository belongs to the cluster {other}, which {does}, so nothing is written there. \
                 {remedy}{release}"
            )));
        }
        Ok(())
    }
}

fn has_gone(presence: Presence, other: &str) -> Result<bool> {
    match presence {
        Presence::Gone => Ok(true),
        Presence::Unsure => Err(unsure(other)),
        Presence::Outlived | Presence::Hibernating | Presence::Alive => Ok(false),
    }
}

fn unsure(other: &str) -> anyhow::Error {
    anyhow!(
        "waiting for up to two minutes to learn whether the cluster {other}, which wrote to the repository, is gone"
    )
}
