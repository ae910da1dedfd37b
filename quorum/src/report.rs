//! What members tell each other, and the operator.

use std::collections::BTreeSet;

use crate::{Address, Instance, Latency, Lsn, MemberId, Position, Record, Repair, Returned, Timeline};

/// A member's whole public state. Reports may be lost, repeated or late.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Report {
    pub instance: Instance,
    pub address: Address,
    pub id: Option<MemberId>,
    /// The fields below speak of this record's epoch.
    pub record: Option<Record>,
    pub condition: Condition,
    /// A voter that needs a repair is asking to be removed from the voter set.
    pub need: Option<Repair>,
    pub stopping: bool,
    /// Its volume is [`crate::Disk::Roomy`].
    pub has_room: bool,
    /// That of its volume, if it says.
    pub latency: Option<Latency>,
    /// As in [`crate::Observation`].
    pub slot_copies: u32,
    pub sees_primary: bool,
    /// How far a running standby has received WAL.
    pub received: Option<Lsn>,
    pub disconnected_at: Option<Position>,
    pub source: Option<Source>,
    pub returned: Option<Returned>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Condition {
    Down,
    Hung,
    Up,
    Streaming,
    Failed,
}

/// What a standby must know of its primary.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Source {
    pub history: Vec<Position>,
    pub flushed: Lsn,
    pub slots: BTreeSet<MemberId>,
    /// Before PostgreSQL 16, `pg_rewind` misreads the timeline of a source that has not checkpointed.
    pub checkpointed: bool,
}

impl Source {
    /// Whether WAL that ends at `position` is a prefix of this source's, which is on `timeline`.
    pub fn extends(&self, timeline: Timeline, position: Position) -> bool {
        let ancestor = |end: &Position| end.timeline == position.timeline && position.lsn <= end.lsn;
        position.timeline == timeline || self.history.iter().any(ancestor)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Phase {
    Waiting,
    Initializing,
    Cloning,
    Rewinding,
    Detached,
    Streaming,
    Opening,
    Serving,
    Blocked,
    Stopping,
}

/// How a member is doing, for people and probes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Health {
    pub phase: Phase,
    /// A primary that admits clients, or a standby that streams within the lag limit.
    pub ready: bool,
    /// The volume holds another cluster's data.
    pub foreign: bool,
    pub has_data: bool,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_standby_can_follow_only_from_within_the_primarys_history() {
        let at = |timeline, lsn| Position { timeline: Timeline(timeline), lsn: Lsn(lsn) };
        let history = vec![at(1, 100), at(3, 200)];
        let source = Source { history, flushed: Lsn(300), slots: BTreeSet::new(), checkpointed: false };
        let cases =
            [(at(1, 100), true), (at(1, 101), false), (at(2, 50), false), (at(3, 150), true), (at(4, 250), true)];
        for (position, follows) in cases {
            assert_eq!(source.extends(Timeline(4), position), follows, "{position:?}");
        }
    }
}
