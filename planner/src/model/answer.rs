//! What an agent says of itself.

use howdah_contract::report::{Archive, FinalFlush, Loaded, LogicalSlot, Problem, Provisioned, UpgradeTask, VolumeUse};
use howdah_crds::status::Phase;
use howdah_quorum::{MemberId, Record, Returned};

/// What an agent says of itself.
#[derive(Clone, Debug, PartialEq)]
pub struct Answer {
    pub member: Option<MemberId>,
    pub has_data: bool,
    pub returned: Option<Returned>,
    pub final_flush: Option<FinalFlush>,
    pub record: Option<Record>,
    /// Its record is in a format that this release cannot read.
    pub record_is_newer: bool,
    pub phase: Phase,
    pub ready: bool,
    /// How many connections clients may have, while they have them all.
    pub exhausted_connections: Option<u32>,
    pub problem: Option<Problem>,
    pub postgres_version: Option<String>,
    pub logical_slots: Vec<LogicalSlot>,
    pub archive: Option<Archive>,
    pub detached: Option<Vec<String>>,
    /// Of the founder's restore or clone.
    pub progress: Option<String>,
    pub loaded: Option<Loaded>,
    pub data_version: Option<u32>,
    pub upgrade_task: Option<UpgradeTask>,
    pub provisioned: Option<Provisioned>,
    pub volumes: Vec<VolumeUse>,
    pub source_trouble: Option<String>,
}

impl Answer {
    /// That of its image.
    pub fn major_version(&self) -> Option<u32> {
        self.postgres_version.as_ref()?.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
    }
}
