//! The reasons of a cluster's conditions. People and scripts match on their names.

use std::fmt;

use howdah_crds::status::{ConditionType, PostgresClusterStatus};
use serde::Deserialize;
use serde::de::IntoDeserializer as _;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub enum Reason {
    // Ready
    Serving,
    Replica,
    AgentSilent,
    AgentsUnreachable,
    Starting,
    NotStarted,
    Electing,
    Routing,
    PrimaryNotServing,
    TooFewStandbys,
    NoReadQuorum,
    NoRecord,
    VolumesReturned,
    DiskFull,
    Hibernated,
    Upgrading,
    Restoring,
    Deleting,
    // Healthy
    AllInstancesReady,
    InstancesNotReady,
    NotReady,
    NotFollowing,
    TooFewCopies,
    Provisioning,
    EditRefused,
    // FaultTolerant
    Spread,
    SingleInstance,
    TooFewVoters,
    SharedNode,
    SharedZone,
    // SlotsAtRisk
    NoneAtRisk,
    Invalidated,
    Lagging,
    NoFailover,
    Async,
    NotCopied,
    // SizeIgnored, DiskLow and ConnectionsExhausted
    NotIgnored,
    VolumesAreLarger,
    EnoughRoom,
    NearlyFull,
    Full,
    ConnectionsFree,
    TooManyClients,
    // Archiving and BackedUp
    NotConfigured,
    Waiting,
    Archiving,
    Failing,
    Restorable,
    CannotRun,
    NoBackup,
    BackupFailed,
    DrillFailed,
    Overdue,
    // Replica and Detached
    Following,
    Demoting,
    Promoted,
    Copy,
    // Reconciling
    Settled,
    Creating,
    Changing,
    Deferred,
    Repairing,
    Paused,
    Stalled,
    // Stalled, beside those of a stall
    NotStalled,
}

impl Reason {
    /// None also for one that another release wrote, and this one does not know.
    pub fn of(status: &PostgresClusterStatus, kind: ConditionType) -> Option<Self> {
        let name: serde::de::value::StrDeserializer<serde::de::value::Error> =
            status.condition(kind)?.reason.as_str().into_deserializer();
        Self::deserialize(name).ok()
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}
