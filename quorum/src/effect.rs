//! The boundary between the protocol and whatever drives it.
//!
//! Each effect that has an answer gets exactly one, and at most one of each kind is outstanding.

use std::collections::BTreeSet;

use crate::{
    Address, Durable, Epoch, Instance, MemberId, Observation, Policy, Position, Record, Refusal, Repair, Report,
    Request, Requests, Serial, Settings, SystemId, Timeline, Upstream, Verb,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// Due after [`crate::Node::pace`].
    Tick,
    /// The last observation may be out of date.
    Changed,
    /// The spec or the certificates changed, so the settings must be written again.
    Configured(Policy),
    /// A watch delivered a record and the requests beside it. They may be old ones.
    Watched(Record, Requests),
    Heard(Report),
    Observed(Observation),
    /// The observation is slow to come, and the primary's processes are at work or waiting for a CPU.
    Busy,
    /// The instances to which many packets are now lost, while those to another get through.
    Lossy(BTreeSet<Instance>),
    Acted(Outcome),
    Answered(Answer),
    /// Whether the primary's PostgreSQL answered, out of recovery.
    Probed(bool),
    Routed(Outcome),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Done,
    /// The action may have happened in part.
    Failed,
    /// As `Failed`, after [`Effect::Abort`].
    Aborted,
}

#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(clippy::large_enum_variant, reason = "it is moved once, and never stored")]
pub enum Answer {
    Swapped,
    /// A consistent read: the answer to [`Call::Read`], or to a swap that was refused.
    Current(Record),
    /// A swap may have happened, or may yet.
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Effect {
    /// Answered by [`Event::Observed`].
    Observe,
    /// Answered by [`Event::Acted`].
    Act(Action),
    /// Ends the outstanding action early. Its own answer still comes, once nothing of it runs.
    Abort,
    /// Answered by [`Event::Answered`].
    Call(Call),
    /// Answered by [`Event::Probed`].
    Probe(Address),
    /// Points `NAME-rw` at this instance, unless it carries a later epoch. Answered by [`Event::Routed`].
    Route(Epoch),
    /// Removes a request that the primary refuses, so that it cannot act by surprise later. It has no answer.
    Dismiss(Verb, Request, Refusal),
}

/// A request to the register that holds the record.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Call {
    Read,
    Swap { from: Serial, to: Box<Record> },
}

/// Something done to the member's own volume or server.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Action {
    Store(Box<Durable>),
    /// Gives the founder its first data, which may be a restore or a clone of another cluster.
    Initdb,
    Clone(Upstream),
    Rewind(Upstream),
    /// Copies aside the WAL that the election which was `forced` gave up: what is not on the way to `timeline`.
    KeepWal {
        forced: Epoch,
        timeline: Timeline,
        history: Vec<Position>,
    },
    /// Replaces a standby leader's data from its source, if that has this id.
    Resync(Repair, SystemId),
    Start(StartAs, Settings),
    Stop(Shutdown),
    /// Writes the settings and signals a reload. An observation shows when they are loaded.
    Apply(Settings),
    /// Stops the server and removes the history files above this timeline, of which it holds no record.
    Forget(Timeline),
    /// Asks for promotion from timeline `from` onto exactly `onto`, and makes slots while that goes on.
    Promote {
        from: Timeline,
        onto: Timeline,
        slots: BTreeSet<MemberId>,
    },
    /// Leaves exactly these members with a replication slot.
    Slots(BTreeSet<MemberId>),
    /// Writes and flushes some WAL, from a process that started after every reload so far was signalled.
    Mark,
    /// Ends with a checkpoint that began after the checkpointer had loaded the current settings.
    Checkpoint,
    /// Lets the stopping pod end, or the restarting postgres start again.
    Exit,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum StartAs {
    Primary,
    Standby,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Shutdown {
    /// Ends sessions, checkpoints, and sends all WAL to the standbys.
    Clean,
    Immediate,
}
