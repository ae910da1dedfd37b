//! A cluster on copies of another's volumes. It inherits that one's record, and must not share its backups.

use serde::{Deserialize, Serialize};

use crate::{Incarnation, Record};

/// The protocol takes no notice of it: members know each other by [`Record::incarnation`], which stays.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Fork {
    pub incarnation: Incarnation,
    /// The one that the volumes were copied from, if that is gone and this has taken its place.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub succeeds: Option<Incarnation>,
}

impl Record {
    /// The incarnation by which users and the backup repository know the data.
    pub fn archived_as(&self) -> &Incarnation {
        self.fork.as_ref().map_or(&self.incarnation, |fork| &fork.incarnation)
    }

    pub fn forked(&self, fork: Fork) -> Self {
        Self { fork: Some(fork.into()), ..self.with_voter_set(self.voter_set.clone()) }
    }
}

impl Incarnation {
    pub fn numbered(random: u64) -> Self {
        // With a letter first, YAML never takes it for a number.
        Self(format!("{:016x}", random | 0xa000_0000_0000_0000))
    }
}
