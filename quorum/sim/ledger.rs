//! Remembers what clients were told, apart from every member's own state.

use std::collections::{BTreeMap, BTreeSet};

use howdah_quorum::{MemberId, Record, Timeline};

use crate::postgres::Entry;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Violation {
    #[error("an acknowledged commit is lost: {0}")]
    Lost(String),
    /// One more fault, of a kind that the voter set allows, would lose it.
    #[error("a read quorum lacks an acknowledged commit: it is on {holders} voters of {record}")]
    Exposed { holders: usize, record: String },
    #[error("the data is damaged: {0}")]
    Damaged(&'static str),
    #[error("the cluster did not recover once the faults had stopped: {0}")]
    Stuck(String),
}

impl Violation {
    pub fn risks_a_commit(&self) -> bool {
        matches!(self, Self::Lost(_) | Self::Exposed { .. })
    }
}

#[derive(Default)]
pub struct Ledger {
    /// The WAL up to the last commit that was acknowledged, shown to a client of a restarted primary, or fit to archive.
    acknowledged: Vec<Entry>,
    /// The WAL of members that a fault took away. The voter set goes on counting them, as it would a node that is off.
    departed: BTreeMap<MemberId, Vec<Entry>>,
    timelines: BTreeSet<Timeline>,
    entries: u32,
    /// An election has been forced, and has no winner yet.
    loss_accepted: bool,
    /// What a primary of an earlier timeline acknowledges was given up by a forced election.
    first_timeline: Timeline,
    commits: usize,
    /// Every volume has been put back, and the record may be an old one. It says nothing until an election is forced.
    pub rolled_back: bool,
    pub violation: Option<Violation>,
}

impl Ledger {
    pub fn entry(&mut self, timeline: Timeline) -> Entry {
        self.entries += 1;
        Entry { timeline, id: self.entries }
    }

    pub fn fail(&mut self, violation: Violation) {
        if !(self.loss_accepted && violation.risks_a_commit()) {
            self.violation.get_or_insert(violation);
        }
    }

    pub fn accept_loss(&mut self, allowed: bool) {
        if allowed {
            self.loss_accepted = true;
        } else {
            self.fail(Violation::Lost("an election was forced, and nobody had asked for that".to_owned()));
        }
    }

    /// An election has gone past the voter set with all of these volumes at hand, and must keep whatever one of them holds.
    pub fn keep_what_is_held(&mut self, volumes: &[&[Entry]]) {
        let held = |wal: &[Entry]| wal.iter().zip(&self.acknowledged).take_while(|(a, b)| a == b).count();
        let timeline = |wal: &[Entry]| wal.last().map(|entry| entry.timeline);
        let (most, on) = volumes.iter().map(|wal| (held(wal), timeline(wal))).max().unwrap_or_default();
        // A snapshot may be all that is left of a timeline which was abandoned later. Nothing on the volumes says so.
        self.loss_accepted |= volumes.iter().any(|wal| timeline(wal) > on);
        self.acknowledged.truncate(most);
    }

    /// What happened after the snapshots is forgotten, but for these timelines.
    pub fn roll_back(&mut self, timelines: BTreeSet<Timeline>) {
        (self.rolled_back, self.timelines, self.first_timeline) = (true, timelines, Timeline::default());
    }

    pub fn commits(&self) -> usize {
        self.commits
    }

    pub fn acknowledge(&mut self, wal: &[Entry]) {
        self.commits += 1;
        self.promise(wal);
    }

    /// From now on this WAL must survive.
    pub fn promise(&mut self, wal: &[Entry]) {
        if wal.last().is_some_and(|entry| entry.timeline < self.first_timeline) {
            return;
        }
        let common = wal.len().min(self.acknowledged.len());
        if wal[..common].last() == self.acknowledged[..common].last() {
            self.acknowledged.extend(&wal[common..]);
        } else {
            self.fail(Violation::Lost("a commit was acknowledged on a history that lacks an earlier one".to_owned()));
        }
    }

    pub fn depart(&mut self, id: MemberId, wal: Vec<Entry>) {
        self.departed.insert(id, wal);
    }

    pub fn begin_timeline(&mut self, timeline: Timeline) -> bool {
        self.timelines.insert(timeline)
    }

    /// Entries are unique, so WAL that has the last acknowledged one has them all.
    pub fn is_within(&self, wal: &[Entry]) -> bool {
        wal.get(..self.acknowledged.len()).is_some_and(|wal| wal.last() == self.acknowledged.last())
    }

    /// `wal_of` gives the WAL of a member that still exists.
    pub fn check<'a>(&mut self, record: &Record, wal_of: impl Fn(MemberId) -> Option<&'a [Entry]>) {
        if self.rolled_back {
            return;
        }
        if record.primary.is_some() && std::mem::take(&mut self.loss_accepted) {
            (self.acknowledged, self.first_timeline) = (vec![], record.timeline);
        }
        let holds = |id| match wal_of(id) {
            Some(wal) => self.is_within(wal),
            None => self.is_within(self.departed.get(&id).map_or(&[], Vec::as_slice)),
        };
        let holders = record.voter_set.counted().filter(|voter| holds(voter.id)).count();
        if record.primary.as_ref().is_some_and(|primary| !holds(primary.id)) {
            self.fail(Violation::Lost(format!("the primary of {} lacks it", record.to_json())));
        } else if holders < record.voter_set.copies {
            self.fail(Violation::Exposed { holders, record: record.to_json() });
        }
    }
}
