//! A member's own volume and server: what it stores, what it sets, and what it sees.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::{Address, Epoch, Feed, Lsn, Member, MemberId, Position, Record, Returned, SystemId, Timeline};

/// What a member keeps, fsynced, on its volume.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Durable {
    pub id: Option<MemberId>,
    /// The newest record seen. Its epoch is the member's promise: it helps no primary of an earlier one.
    pub record: Option<Record>,
    /// Present from before this member is promoted until its postgres has been stopped for a later epoch.
    pub term: Option<Term>,
    /// The data is known to be in the history of this epoch's primary.
    pub follows: Option<Epoch>,
    /// The data is being replaced, and must not be started. The write that sets this also changes `id`.
    pub repair: Option<Repair>,
    /// The data may be on a source's timeline. It is [`crate::Replica::own`] as of then.
    #[serde(default, rename = "relayed", skip_serializing_if = "Option::is_none")]
    pub followed_source_after: Option<Timeline>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub returned: Option<Returned>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Term {
    pub epoch: Epoch,
    pub timeline: Timeline,
    /// The server was seen out of recovery on `timeline`, so it may be started as a primary again.
    pub promoted: bool,
    pub sync: SyncSetting,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Repair {
    /// The data is still whole. Before `pg_rewind` runs this becomes `Clone`, because nothing fixes half a rewind.
    Rewind,
    Clone,
}

/// A commit waits for `count` of `standbys`. With fewer standbys than that, it waits for ever.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SyncSetting {
    pub standbys: BTreeSet<Member>,
    pub count: usize,
}

/// The part of PostgreSQL's configuration that the protocol decides.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Settings {
    // A running server has these names in its configuration.
    #[serde(rename = "door")]
    pub access: Access,
    #[serde(rename = "duty")]
    pub replication_mode: ReplicationMode,
    /// A failover may be waiting for this standby, so what only pays in the long run is left out.
    pub hasty: bool,
}

/// Whether `pg_hba.conf` admits clients.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Access {
    Closed,
    Open,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum ReplicationMode {
    /// Receive nothing, and replay what is here without waiting for queries.
    #[serde(rename = "Fenced")]
    Disconnected,
    Follow(Upstream),
    /// Receive nothing, and count only standbys that follow this epoch.
    Lead {
        epoch: Epoch,
        sync: SyncSetting,
    },
    /// Receive from the cluster's source, and serve the standbys that follow this epoch.
    #[serde(rename = "Relay")]
    StandbyLeader(Epoch),
}

impl ReplicationMode {
    pub fn receives(&self) -> bool {
        matches!(self, Self::Follow(_) | Self::StandbyLeader(_))
    }
}

/// A replication connection from `standby` to the primary of `epoch`, through the standby's own slot.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Upstream {
    pub epoch: Epoch,
    pub address: Address,
    pub standby: Member,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Observation {
    pub data: Data,
    pub server: Server,
    /// The pod has been told to stop, or postgres to restart.
    pub stopping: bool,
    /// It is only postgres that stops, to start again in the same role once [`crate::Action::Exit`] is done.
    pub restarting: bool,
    /// The image or the spec keeps postgres from running, which no repair of the data would cure.
    pub barred: bool,
    pub disk: Disk,
    pub latency: Latency,
    /// How many logical slots a standby has a usable copy of.
    pub slot_copies: u32,
    /// The data is stopped, and set to start as a standby.
    pub is_copy: bool,
}

/// How the volume takes writes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Disk {
    /// It has room enough to relieve a primary whose volume is full.
    #[default]
    Roomy,
    Tight,
    /// Files can be overwritten, and have been unable to grow for some seconds.
    Full,
    /// Writes fail, or have hung for far longer than any load explains.
    Failed,
}

/// How soon the volume finishes a write.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Latency {
    #[default]
    Low,
    /// It may be merely busy.
    High,
    /// Writes have been slow for some seconds, in which the device has done next to nothing.
    Stalled,
}

/// The data directory.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Data {
    Absent,
    /// There may be one, and it does not say whose it is.
    Unreadable,
    Present(SystemId),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Server {
    /// No process can acknowledge anything. After a primary's clean stop, `end` lies just inside its last record.
    Stopped {
        end: Option<Position>,
    },
    /// It runs and refuses connections: it is recovering or shutting down.
    Starting,
    /// It may be running, and gave no answer.
    Silent,
    Standby(Standby),
    Primary(Primary),
}

impl Server {
    pub fn is_stopped(&self) -> bool {
        matches!(self, Self::Stopped { .. })
    }

    pub fn is_standby_leader(&self) -> bool {
        matches!(self, Self::Primary(Primary { feed: Some(_), .. }))
    }

    /// The settings that the server has loaded.
    pub fn settings(&self) -> Option<&Settings> {
        match self {
            Self::Standby(Standby { settings, .. }) | Self::Primary(Primary { settings, .. }) => settings.as_ref(),
            Self::Stopped { .. } | Self::Starting | Self::Silent => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Standby {
    /// None if something has overridden them.
    pub settings: Option<Settings>,
    pub streaming: bool,
    pub received: Lsn,
    pub replayed: Lsn,
    /// Replay has run out of WAL, and no receiver runs.
    pub starved: bool,
    /// Present only if no receiver can start, and no record that the member holds lies beyond it.
    pub end: Option<Position>,
    /// The newest timeline that has a history file here.
    pub newest_history: Timeline,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Primary {
    /// None if something has overridden them.
    pub settings: Option<Settings>,
    pub timeline: Timeline,
    pub flushed: Lsn,
    /// Where each earlier timeline ended, oldest first.
    pub history: Vec<Position>,
    pub slots: BTreeSet<MemberId>,
    pub senders: Vec<Sender>,
    /// Present if it is in recovery, and has loaded [`ReplicationMode::StandbyLeader`].
    pub feed: Option<Feed>,
}

/// A walsender that serves a member through that member's slot.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Sender {
    pub id: MemberId,
    /// The epoch that the standby believes it follows.
    pub epoch: Epoch,
    /// It has caught up at least once.
    pub streaming: bool,
    pub flushed: Lsn,
    pub replayed: Lsn,
    /// By the configuration that this walsender has loaded, its standby can release commits.
    pub counted: bool,
    /// Changes whenever the standby replies.
    pub reply: i64,
}
