//! What a primary remembers. None of it outlives the agent, and it is safe to forget.

use std::collections::BTreeMap;
use std::time::Duration;

use super::backlog::Replay;
use crate::node::{Moment, Retry};
use crate::{Instance, Lsn, MemberId, Outcome, Sender, SyncSetting};

/// What a node remembers of one epoch.
#[derive(Clone, Debug)]
pub struct Lead {
    /// This node's own swap is the record's last write, and none of its swaps can still land.
    pub confirmed: bool,
    pub promoting: bool,
    /// This primary wants a successor.
    pub abdicated: bool,
    pub preferred: Option<Instance>,
    /// It cannot take the reserved timeline, so only a new election helps.
    pub(super) unfit: bool,
    pub(super) routing: bool,
    pub(super) routed: bool,
    pub(super) routes: Retry,
    pub(super) run: Option<Run>,
    /// When it last could commit, or last had reason to start counting again.
    pub(super) supported_at: Moment,
}

/// What it remembers of one run of postgres as the primary.
#[derive(Clone, Debug)]
pub(super) struct Run {
    pub(super) since: Moment,
    /// Each standby's last reply, and when it came.
    pub(super) heard: BTreeMap<MemberId, (i64, Moment)>,
    pub(super) replays: BTreeMap<MemberId, Replay>,
    pub(super) access: Mark,
    pub(super) barrier: Option<(SyncSetting, Barrier)>,
    pub(super) checkpointed: bool,
    pub(super) stop_checkpoint: StopCheckpoint,
    /// Since when a switchover has waited for the standbys to replay.
    pub(super) handover_wanted_at: Option<Moment>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mark {
    Unwritten,
    Written,
    At(Lsn),
}

/// The proof that a stronger voter set's guarantee holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Barrier {
    /// The checkpointer is who tells sessions that commits wait at all.
    Checkpointer,
    /// A walsender that has sent WAL written after the reload has reloaded.
    Walsenders(Mark),
    /// No commit is acknowledged under an older setting from here on. The mark covers all that were.
    Voters(Mark),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum StopCheckpoint {
    No,
    Checkpointing,
    Checkpointed,
}

impl Mark {
    pub(super) fn note(&mut self, flushed: Lsn) {
        if *self == Self::Written {
            *self = Self::At(flushed);
        }
    }

    pub(super) fn passed_by(self, sender: &Sender) -> bool {
        matches!(self, Self::At(mark) if sender.flushed >= mark)
    }
}

impl Lead {
    pub fn new(now: Moment) -> Self {
        Self {
            confirmed: false,
            promoting: false,
            abdicated: false,
            preferred: None,
            unfit: false,
            routing: false,
            routed: false,
            routes: Retry::default(),
            run: None,
            supported_at: now,
        }
    }

    pub fn is_unfit(&self) -> bool {
        self.unfit
    }

    pub fn is_checkpointed(&self) -> bool {
        self.run.as_ref().is_some_and(|run| run.checkpointed)
    }

    /// Takes time in which the node did not run off every standby's silence.
    pub fn forgive(&mut self, gap: Duration) {
        self.supported_at += gap;
        if let Some(run) = &mut self.run {
            run.since += gap;
            run.heard.values_mut().for_each(|(_, at)| *at += gap);
        }
    }

    pub fn note_crash(&mut self) {
        if self.run.is_some() {
            self.abdicated = true;
        }
    }

    pub fn note_stopped(&mut self) {
        self.run = None;
        self.promoting = false;
    }

    pub fn note_mark(&mut self) {
        let Some(run) = &mut self.run else { return };
        if run.access == Mark::Unwritten {
            run.access = Mark::Written;
        } else if let Some((_, Barrier::Walsenders(mark @ Mark::Unwritten))) = &mut run.barrier {
            *mark = Mark::Written;
        }
    }

    pub fn note_checkpoint(&mut self) {
        let Some(run) = &mut self.run else { return };
        run.checkpointed = true;
        if run.stop_checkpoint == StopCheckpoint::Checkpointing {
            run.stop_checkpoint = StopCheckpoint::Checkpointed;
        }
        if let Some((_, barrier @ Barrier::Checkpointer)) = &mut run.barrier {
            *barrier = Barrier::Walsenders(Mark::Unwritten);
        }
    }

    pub fn note_route(&mut self, outcome: Outcome, now: Moment) {
        // An answer to an earlier epoch's request finds `routing` unset.
        if std::mem::take(&mut self.routing) {
            self.routed = outcome == Outcome::Done;
            self.routes.failed(now, Duration::from_secs(1));
        }
    }

    pub(super) fn wants_stop_checkpoint(&mut self) -> bool {
        let Some(run) = self.run.as_mut().filter(|run| run.stop_checkpoint != StopCheckpoint::Checkpointed) else {
            return false;
        };
        run.stop_checkpoint = StopCheckpoint::Checkpointing;
        true
    }
}
