//! A cluster that follows another. Its leader is a standby too, which passes the source's WAL on to the other members.
//!
//! The voter set is kept as it is under a primary, so what the cluster has acknowledged in an earlier life stays safe.

use serde::{Deserialize, Serialize};

use crate::{Lsn, Member, Record, Repair, Timeline};

/// In the record of such a cluster. The record's timeline is then the one that the leader is on, and is not reserved.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Replica {
    /// The last timeline that the cluster reserved for itself, or 0 if it has never had a primary.
    pub own: Timeline,
    /// The open election is to choose a primary.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub ending: bool,
}

/// What the user wants the cluster to be.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DesiredRole {
    /// Whatever it is.
    #[default]
    Unsaid,
    Follow,
    Lead,
}

/// How a standby leader stands with its source.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Feed {
    /// It follows, or may yet.
    #[default]
    Open,
    /// It cannot follow with the data that it has, and may replace that.
    Lost(Repair),
    /// It has the WAL up to here, and a promotion need wait for no more.
    Drained(Lsn),
}

impl Record {
    /// The primary has stopped, and an election is open for a standby leader.
    pub fn demoted(&self) -> Self {
        Self { replica: Some(Replica { own: self.timeline, ending: false }), ..self.opened() }
    }

    pub fn on_timeline(&self, timeline: Timeline) -> Self {
        Self { timeline, ..self.with_voter_set(self.voter_set.clone()) }
    }

    pub(crate) fn led_as_replica_by(&self, replica: Replica, winner: Member, on: Timeline) -> Self {
        Self { replica: Some(Replica { ending: false, ..replica }), timeline: on, ..self.won_by(winner) }
    }

    /// `highest` is the highest timeline that any voter is on.
    ///
    /// The source, or another of its replicas, may branch at the same LSN. Under the same id, no history would show that
    /// fork. So this leaves out more ids than an election does, and a number that differs from cluster to cluster.
    /// Two that draw the same number are told apart by what their agents write into the history.
    pub(crate) fn branched_by(&self, replica: Replica, winner: Member, highest: Timeline) -> Self {
        let leap = 8 + (winner.id.0 % 32) as u32;
        let timeline = Timeline(highest.max(self.timeline).max(replica.own).0.saturating_add(leap));
        Self { replica: None, timeline, branched: Some(timeline), ..self.won_by(winner) }
    }
}
