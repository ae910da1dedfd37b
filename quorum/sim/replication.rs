//! What PostgreSQL does by itself: recovery, reloads, streaming, promotion and clients' commits.

use howdah_quorum::{Access, ReplicationMode, StartAs, Timeline};
use rand::Rng;

use crate::ledger::Violation;
use crate::postgres::{Receiver, State, Walsender, sync_count};
use crate::rule::Rule;
use crate::world::{World, host_at};

/// Both ends of a replication connection give up after this many milliseconds of silence.
const TIMEOUT: u64 = 4000;

impl World {
    /// Gives each process of each server a chance to take one step.
    pub fn run_servers(&mut self) {
        for host in 0..self.hosts.len() {
            if self.hosts[host].postgres.process.as_ref().is_some_and(|process| !process.frozen) {
                self.reload(host);
                self.recover(host);
                self.connect(host);
                self.stream(host);
                self.commit(host);
            }
        }
    }

    fn reload(&mut self, host: usize) {
        let (postmaster, checkpointer) = (self.is_awake(), self.is_awake());
        let Some((process, directory)) = self.hosts[host].postgres.running() else { return };
        if postmaster && process.loaded != process.signalled {
            if process.state == State::Primary
                && (process.loaded.access, process.signalled.access) == (Access::Closed, Access::Open)
            {
                // Clients may now read all that is here.
                self.ledger.acknowledge(&directory.wal[..process.replayed]);
            }
            process.loaded = process.signalled.clone();
        }
        if checkpointer {
            process.commits_wait = sync_count(&process.signalled.replication_mode) > 0;
        }
        if !process.commits_wait
            && let Some(last) = process.waiting.drain(..).next_back()
        {
            self.ledger.acknowledge(&directory.wal[..last]);
        }
    }

    /// The startup process.
    fn recover(&mut self, host: usize) {
        if !self.is_awake() {
            return;
        }
        let (stays_connected, strays) =
            (self.lacks(Rule::Disconnect), self.lacks(Rule::ReservedTimeline) && self.rng.random_bool(0.3));
        let postgres = &mut self.hosts[host].postgres;
        let Some((process, directory)) = postgres.running() else { return };
        let obsolete = |receiver: &mut Receiver| {
            let deaf = stays_connected && process.loaded.replication_mode == ReplicationMode::Disconnected;
            (receiver.replication_mode != process.loaded.replication_mode && !deaf)
                || self.now > receiver.heard_at + TIMEOUT
        };
        process.receiver.take_if(obsolete);
        match process.state {
            State::Recovering(_) if directory.torn => {
                self.ledger.fail(Violation::Damaged("a half-rewound server started"))
            }
            State::Recovering(StartAs::Standby) if !directory.can_reach(directory.newest_history()) => {
                postgres.process = None
            }
            State::Recovering(role) => {
                process.state = if role == StartAs::Primary { State::Primary } else { State::Standby };
                process.replayed = directory.wal.len();
            }
            State::Standby if process.held => {}
            State::Standby if process.replayed < directory.wal.len() => process.replayed = directory.wal.len(),
            State::Standby => {
                let Some(onto) = process.promote_onto.take() else { return };
                let (onto, end) = (if strays { Timeline(onto.0 + 2) } else { onto }, directory.end());
                if directory.newest_history() != end.timeline || !self.ledger.begin_timeline(onto) {
                    self.ledger.fail(Violation::Damaged("a timeline is reused, or has the wrong parent"));
                }
                directory.histories.insert(onto, [directory.history(end.timeline), vec![end]].concat());
                directory.wal.push(self.ledger.entry(onto));
                (process.state, process.receiver) = (State::Primary, None);
                process.senders.clear();
            }
            State::ShuttingDown { .. } if self.rng.random_bool(0.05) => self.stop(host),
            State::Primary | State::ShuttingDown { .. } => {}
        }
    }

    fn connect(&mut self, host: usize) {
        let Some((process, directory)) = self.hosts[host].postgres.running() else { return };
        let ReplicationMode::Follow(upstream) = &process.loaded.replication_mode else { return };
        if process.state != State::Standby || process.receiver.is_some() || process.replayed < directory.wal.len() {
            return;
        }
        let (upstream, source) = (upstream.clone(), host_at(&upstream.address));
        let exclusive = !self.lacks(Rule::OneSlot);
        if !self.can_talk(host, source) {
            return;
        }
        let Ok([standby, primary]) = self.hosts.get_disjoint_mut([host, source]) else { return };
        let (Some((standby, ours)), Some((primary, theirs))) = (standby.postgres.running(), primary.postgres.serving())
        else {
            return;
        };
        let taken = exclusive && primary.senders.iter().any(|sender| sender.standby.id == upstream.standby.id);
        if taken || !theirs.slots.contains(&upstream.standby.id) {
            return;
        }
        let timeline = theirs.end().timeline;
        ours.histories.extend(theirs.histories.range(..=timeline).map(|(id, history)| (*id, history.clone())));
        if !ours.can_reach(timeline) || !(theirs.recycled..=theirs.wal.len()).contains(&ours.wal.len()) {
            return;
        }
        if !theirs.wal.starts_with(&ours.wal) {
            return self.ledger.fail(Violation::Damaged("a standby streams onto diverged data"));
        }
        let connection = self.rng.random();
        standby.receiver = Some(Receiver {
            connection,
            replication_mode: standby.loaded.replication_mode.clone(),
            heard_at: self.now,
        });
        primary.senders.push(Walsender {
            connection,
            host,
            standby: upstream.standby,
            epoch: upstream.epoch,
            replication_mode: primary.signalled.replication_mode.clone(),
            reply: Some(ours.wal.len()),
            flushed: 0,
            streaming: false,
            heard_at: self.now,
        });
    }

    pub fn stream(&mut self, host: usize) {
        let count = self.hosts[host].postgres.process.as_ref().map_or(0, |process| process.senders.len());
        for index in (0..count).rev() {
            if self.is_awake() {
                self.send(host, index);
            }
        }
    }

    /// One turn of a walsender's loop: replies, then WAL, then a reload.
    fn send(&mut self, host: usize, index: usize) {
        let Some((primary, _)) = self.hosts[host].postgres.running() else { return };
        let to = primary.senders[index].host;
        let (outward, back, batch) = (self.links[host][to], self.links[to][host], self.rng.random_range(1..40));
        let Ok([primary, standby]) = self.hosts.get_disjoint_mut([host, to]) else { return };
        let Some((process, directory)) = primary.postgres.running() else { return };

        let sender = &mut process.senders[index];
        if let Some(flushed) = sender.reply.take_if(|_| back) {
            (sender.flushed, sender.heard_at) = (flushed, self.now);
            let needed = sync_count(&sender.replication_mode).checked_sub(1).filter(|_| sender.is_counted());
            let mut positions: Vec<usize> =
                process.senders.iter().filter(|it| it.is_counted()).map(|it| it.flushed).collect();
            positions.sort_by(|a, b| b.cmp(a));
            let safe = needed.and_then(|nth| positions.get(nth)).copied().unwrap_or(0);
            if let Some(last) = process.waiting.extract_if(.., |commit| *commit <= safe).last() {
                self.ledger.acknowledge(&directory.wal[..last]);
            }
        }

        let sender = &mut process.senders[index];
        let ours = |receiver: &&mut Receiver| receiver.connection == sender.connection;
        let peer = standby
            .postgres
            .running()
            .and_then(|(it, theirs)| Some((it.frozen, it.receiver.as_mut().filter(ours)?, theirs)));
        // A closed socket is noticed only if the other end's kernel is there to say so.
        let reset = peer.is_none() && standby.powered && outward && back && self.rng.random_bool(self.weather.reset);
        if let Some((false, receiver, theirs)) = peer
            && outward
        {
            theirs.wal.extend(directory.wal.iter().skip(theirs.wal.len()).take(batch));
            sender.streaming |= theirs.wal.len() == directory.wal.len();
            (sender.reply, receiver.heard_at) = (Some(theirs.wal.len()), self.now);
        }
        if sender.replication_mode != process.signalled.replication_mode {
            sender.replication_mode = process.signalled.replication_mode.clone();
        }
        if reset || self.now > sender.heard_at + TIMEOUT {
            process.senders.remove(index);
        }
    }

    fn commit(&mut self, host: usize) {
        let writes = self.rng.random_bool(self.weather.load);
        let Some((process, directory)) = self.hosts[host].postgres.running() else { return };
        process.has_sessions |= process.answers() && process.loaded.access == Access::Open;
        if writes && process.has_sessions && process.state == State::Primary && process.waiting.len() < 20 {
            directory.wal.push(self.ledger.entry(directory.end().timeline));
            if process.commits_wait {
                process.waiting.push(directory.wal.len());
            } else {
                self.ledger.acknowledge(&directory.wal);
            }
        }
    }
}
