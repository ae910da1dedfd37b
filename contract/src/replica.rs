//! `spec.replicaOf`, checked.

use howdah_crds::advice::SOURCE_ADVICE;
use howdah_crds::replica::ReplicaOf;
use serde::{Deserialize, Serialize};

use crate::backup_settings::{BackupSettings, repository};
use crate::flaws::{Flaws, name};
use crate::repository::RepositoryConfig;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ReplicaConfig {
    pub connection_secret: Option<String>,
    pub repository: Option<RepositoryConfig>,
    pub promote: bool,
    pub allow_rewind: bool,
}

impl ReplicaConfig {
    pub(crate) fn check(spec: &ReplicaOf, backup: Option<&BackupSettings>, flaws: &mut Flaws) -> Self {
        let config = Self {
            connection_secret: name(&spec.connection_secret, "spec.replicaOf.connectionSecret", "Secret", flaws),
            repository: spec.repository.as_ref().map(|entry| repository(entry, "spec.replicaOf.repository", flaws)),
            promote: spec.promote,
            allow_rewind: spec.allow_rewind,
        };
        if !config.promote && !config.has_source() {
            flaws.add("spec.replicaOf", SOURCE_ADVICE);
        }
        if backup.zip(config.repository.as_ref()).is_some_and(|(own, source)| own.repository.is_same_place(source)) {
            flaws.add("spec.backup.repository", "is the source's: give this cluster a prefix or a claim of its own");
        }
        config
    }

    pub fn has_source(&self) -> bool {
        self.connection_secret.is_some() || self.repository.is_some()
    }

    pub fn secrets(&self) -> impl Iterator<Item = &String> {
        self.repository.iter().flat_map(RepositoryConfig::secrets).chain(&self.connection_secret)
    }
}
