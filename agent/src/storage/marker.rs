//! The file that marks a data directory as a copy of another cluster's, until it is known what that makes this one.
//!
//! It lies in the data directory, so a standby that is cloned meanwhile has it too.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use howdah_contract::config::AgentConfig;
use howdah_contract::repository::RepositoryConfig;
use howdah_quorum::{Incarnation, Record};
use serde::{Deserialize, Serialize};

use crate::{Layout, files};

pub const FILE: &str = "howdah-copied.json";
const FORMAT: u32 = 1;

/// What the volume remembers of the cluster that it came from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Marker {
    format: u32,
    pub incarnation: Incarnation,
    /// `NAMESPACE/NAME`, if the volume says.
    pub cluster: Option<String>,
    pub repository: Option<RepositoryConfig>,
    /// It is no copied volume, but a replica that is being promoted while its source may take writes.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_beside_source: bool,
}

impl Marker {
    fn path(layout: &Layout) -> PathBuf {
        layout.data().join(FILE)
    }

    pub fn load(layout: &Layout) -> Result<Option<Self>> {
        let marker = files::read(&Self::path(layout))?.and_then(|json| serde_json::from_slice::<Self>(&json).ok());
        ensure!(marker.as_ref().is_none_or(|marker| marker.format <= FORMAT), "{FILE} needs a newer release of Howdah");
        Ok(marker)
    }

    /// For a volume that has turned up under another claim, with the last record and configuration that it saw.
    pub fn leave(layout: &Layout, record: &Record, config: Option<AgentConfig>) -> Result<()> {
        let incarnation = record.archived_as().clone();
        // The first one knows the original, and the configuration may be a copy's by now.
        if !layout.data().try_exists()? || Self::load(layout)?.is_some_and(|marker| marker.incarnation == incarnation) {
            return Ok(());
        }
        let (identity, archive) = config.map(|config| (config.identity, config.archive)).unwrap_or_default();
        let (archived_by, repository) = archive.map(|archive| (archive.cluster, archive.repository)).unzip();
        let cluster = identity.map(|identity| identity.name).or(archived_by);
        Self { format: FORMAT, incarnation, cluster, repository, is_beside_source: false }.save(layout)
    }

    /// With its own name, the cluster takes the other's place if the publishers say that it may. With none it never does.
    pub fn beside_source(record: &Record, cluster: Option<String>) -> Self {
        let incarnation = record.archived_as().clone();
        Self { format: FORMAT, incarnation, cluster, repository: None, is_beside_source: true }
    }

    pub fn save(&self, layout: &Layout) -> Result<()> {
        files::replace(&Self::path(layout), serde_json::to_vec(self)?)
    }

    pub fn remove(layout: &Layout) -> Result<()> {
        files::remove(&Self::path(layout))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_form_is_fixed() {
        let stored = r#"{"format":1,"incarnation":"a1","cluster":"prod/shop","repository":{"location":{"url":"s3://b/shop"},"checksum":"None"}}"#;
        assert_eq!(serde_json::to_string(&serde_json::from_str::<Marker>(stored).unwrap()).unwrap(), stored);
    }
}
