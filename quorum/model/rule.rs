//! The safety rules that the model can switch off.

use clap::ValueEnum;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Rule {
    /// A volume that loses WAL gets a new id
    NewIdentity,
    /// A voter stores its promise before it reports its position
    StorePromise,
    /// A standby stops receiving before it reports its position
    Disconnect,
    /// An old primary stops before it reports its position
    StopOldPrimary,
    /// An old primary that has reported its position never resumes
    EndTerm,
    /// Positions compare by timeline first
    TimelineFirst,
    /// A winner is promoted onto exactly the reserved timeline
    ReservedTimeline,
    /// A primary resumes only if it is already on the record's timeline
    ResumeOnTimeline,
    /// A weaker voter set enters the record before the sync setting
    RecordFirst,
    /// A stronger voter set enters the sync setting before the record
    SettingFirst,
    /// A voter set is strengthened only once every walsender has reloaded
    WalsendersReload,
    /// A voter set is strengthened only once the checkpointer has reloaded
    CheckpointerReloads,
    /// A voter set is strengthened only once its voters have flushed past the reload
    Barrier,
    /// Only WAL of the primary's own timeline passes the barrier
    BarrierOnTimeline,
    /// The sync setting changes only after a swap of the primary's own
    ConfirmSwap,
}
