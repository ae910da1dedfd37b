//! A model of one PostgreSQL: its data directory, its processes, and what an agent would see of them.
//!
//! Each process loads a new configuration in its own time, as real ones do.

use std::collections::{BTreeMap, BTreeSet};

use howdah_quorum::{
    Data, Epoch, Feed, Lsn, Member, MemberId, Position, Primary, ReplicationMode, Sender, Server, Settings, Standby,
    StartAs, Timeline,
};

/// Large enough that a standby a few records behind has not caught up.
const ENTRY_BYTES: u64 = 2 << 20;

/// A WAL record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    pub timeline: Timeline,
    pub id: u32,
}

pub fn lsn(entries: usize) -> Lsn {
    Lsn(entries as u64 * ENTRY_BYTES)
}

pub fn entries_before(lsn: Lsn) -> usize {
    (lsn.0 / ENTRY_BYTES) as usize
}

#[derive(Clone, Debug, Default)]
pub struct Directory {
    pub wal: Vec<Entry>,
    /// Standbys can no longer fetch the WAL before this.
    pub recycled: usize,
    pub histories: BTreeMap<Timeline, Vec<Position>>,
    pub slots: BTreeSet<MemberId>,
    /// It ends with a primary's shutdown record.
    pub clean: bool,
    /// A rewind began and did not end.
    pub torn: bool,
}

impl Directory {
    pub fn end(&self) -> Position {
        Position { timeline: self.wal.last().map_or(Timeline(1), |entry| entry.timeline), lsn: lsn(self.wal.len()) }
    }

    pub fn newest_history(&self) -> Timeline {
        self.histories.keys().next_back().copied().unwrap_or(Timeline(1))
    }

    pub fn history(&self, timeline: Timeline) -> Vec<Position> {
        self.histories.get(&timeline).cloned().unwrap_or_default()
    }

    /// PostgreSQL's own test of whether recovery can go on towards `target`. It trusts timeline ids.
    pub fn can_reach(&self, target: Timeline) -> bool {
        let end = self.end();
        end.timeline == target
            || self.history(target).iter().any(|fork| fork.timeline == end.timeline && fork.lsn >= end.lsn)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Recovering(StartAs),
    Standby,
    Primary,
    ShuttingDown { was_primary: bool },
}

#[derive(Clone, Debug)]
pub struct Process {
    pub state: State,
    pub frozen: bool,
    /// What every process has been told to load.
    pub signalled: Settings,
    /// What the postmaster, sessions and the startup process have loaded.
    pub loaded: Settings,
    /// The checkpointer's flag.
    pub commits_wait: bool,
    /// A client got in, and may still be connected.
    pub has_sessions: bool,
    /// The length of the WAL at each commit that waits for standbys.
    pub waiting: Vec<usize>,
    pub replayed: usize,
    pub receiver: Option<Receiver>,
    pub senders: Vec<Walsender>,
    pub promote_onto: Option<Timeline>,
    /// A standby receives WAL, and replays none.
    pub held: bool,
}

#[derive(Clone, Debug)]
pub struct Receiver {
    pub connection: u64,
    pub replication_mode: ReplicationMode,
    pub heard_at: u64,
}

#[derive(Clone, Debug)]
pub struct Walsender {
    pub connection: u64,
    pub host: usize,
    pub standby: Member,
    pub epoch: Epoch,
    pub replication_mode: ReplicationMode,
    /// A reply that is on its way.
    pub reply: Option<usize>,
    pub flushed: usize,
    pub streaming: bool,
    pub heard_at: u64,
}

/// How many standbys a commit waits for.
pub fn sync_count(replication_mode: &ReplicationMode) -> usize {
    match replication_mode {
        ReplicationMode::Lead { sync, .. } => sync.count,
        ReplicationMode::Disconnected | ReplicationMode::Follow(_) | ReplicationMode::StandbyLeader(_) => 1,
    }
}

impl Walsender {
    pub fn is_counted(&self) -> bool {
        matches!(&self.replication_mode, ReplicationMode::Lead { epoch, sync } if *epoch == self.epoch && sync.standbys.contains(&self.standby))
    }
}

impl Process {
    pub fn start(role: StartAs, settings: Settings) -> Self {
        Self {
            state: State::Recovering(role),
            frozen: false,
            commits_wait: sync_count(&settings.replication_mode) > 0,
            signalled: settings.clone(),
            loaded: settings,
            has_sessions: false,
            waiting: Vec::new(),
            replayed: 0,
            receiver: None,
            senders: Vec::new(),
            promote_onto: None,
            held: false,
        }
    }

    pub fn is_standby_leader(&self) -> bool {
        self.state == State::Standby && matches!(self.loaded.replication_mode, ReplicationMode::StandbyLeader(_))
    }

    pub fn answers(&self) -> bool {
        !self.frozen && matches!(self.state, State::Standby | State::Primary)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Postgres {
    pub directory: Option<Directory>,
    pub process: Option<Process>,
}

impl Postgres {
    pub fn running(&mut self) -> Option<(&mut Process, &mut Directory)> {
        self.process.as_mut().zip(self.directory.as_mut())
    }

    pub fn serving(&mut self) -> Option<(&mut Process, &mut Directory)> {
        self.running().filter(|(process, _)| {
            process.answers() && (process.state == State::Primary || process.is_standby_leader())
        })
    }

    pub fn data(&self) -> Data {
        self.directory.as_ref().map_or(Data::Absent, |_| Data::Present("system".into()))
    }

    pub fn observe(&self) -> Server {
        let Some(directory) = &self.directory else { return Server::Stopped { end: None } };
        let end = directory.end();
        let Some(process) = &self.process else {
            let inside_last_record = || Position { lsn: Lsn(end.lsn.0 - ENTRY_BYTES + 1), ..end };
            return Server::Stopped { end: directory.clean.then(inside_last_record) };
        };
        let settings = Some(process.loaded.clone());
        match process.state {
            _ if process.frozen => Server::Silent,
            State::Recovering(_) | State::ShuttingDown { .. } => Server::Starting,
            State::Standby if !process.is_standby_leader() => {
                let starved = process.receiver.is_none() && process.replayed == directory.wal.len();
                Server::Standby(Standby {
                    settings,
                    streaming: process.receiver.is_some(),
                    received: end.lsn,
                    replayed: lsn(process.replayed),
                    starved,
                    end: (starved && !matches!(process.loaded.replication_mode, ReplicationMode::Follow(_)))
                        .then_some(end),
                    newest_history: directory.newest_history(),
                })
            }
            State::Primary | State::Standby => {
                let sender = |sender: &Walsender| Sender {
                    id: sender.standby.id,
                    epoch: sender.epoch,
                    streaming: sender.streaming,
                    flushed: lsn(sender.flushed),
                    replayed: lsn(sender.flushed),
                    counted: sender.is_counted(),
                    reply: sender.heard_at as i64,
                };
                Server::Primary(Primary {
                    settings,
                    timeline: end.timeline,
                    flushed: end.lsn,
                    history: directory.history(end.timeline),
                    slots: directory.slots.clone(),
                    senders: process.senders.iter().map(sender).collect(),
                    // There is no source, and so nothing to wait for.
                    feed: process.is_standby_leader().then_some(Feed::Drained(end.lsn)),
                })
            }
        }
    }
}
