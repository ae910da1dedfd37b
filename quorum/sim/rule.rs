//! The safety rules that the simulator can switch off.
//!
//! It does so from outside, by disobeying an action or falsifying what the node sees, so the product has no such switch.

use std::fmt;

use clap::ValueEnum;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Rule {
    /// A volume that loses WAL gets a new id
    NewIdentity,
    /// A standby streams only through its own slot
    OneSlot,
    /// A standby stops receiving before it reports its position
    Disconnect,
    /// An old primary stops before it reports its position
    StopOldPrimary,
    /// Positions compare by timeline first
    TimelineFirst,
    /// A winner is promoted onto exactly the reserved timeline
    ReservedTimeline,
    /// A primary resumes only if it is already on the record's timeline
    ResumeOnTimeline,
    /// A voter enters the record before the sync setting
    RecordFirst,
    /// A voter set is strengthened only once its voters have flushed past the reload
    Barrier,
    /// The sync setting changes only after a swap of the primary's own
    ConfirmSwap,
}

impl Rule {
    /// The size of cluster in which its absence shows soonest.
    pub fn instances(self) -> usize {
        // Counting a standby twice matters only where a commit waits for two.
        if self == Self::OneSlot { 5 } else { 3 }
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().as_ref().map_or("", |value| value.get_name()))
    }
}
