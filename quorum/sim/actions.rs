//! The agent's side of an observation and of each action.

use howdah_quorum::{
    Access, Action, Observation, Outcome, ReplicationMode, Server, Shutdown, StartAs, Timeline, Upstream,
};
use rand::Rng;

use crate::postgres::{Directory, Process, State, lsn, sync_count};
use crate::rule::Rule;
use crate::world::{World, host_at};

impl World {
    pub fn observe(&self, host: usize) -> Observation {
        let this = &self.hosts[host];
        let mut server = this.postgres.observe();
        let end = this.postgres.directory.as_ref().map(Directory::end);
        match (self.without, &mut server) {
            (Some(Rule::Disconnect), Server::Standby(standby))
                if standby.settings.as_ref().is_some_and(|it| it.replication_mode == ReplicationMode::Disconnected) =>
            {
                standby.end = end;
            }
            (Some(Rule::StopOldPrimary), Server::Primary(_)) if this.left_running => server = Server::Stopped { end },
            (Some(Rule::ReservedTimeline | Rule::ResumeOnTimeline), Server::Primary(primary)) => {
                primary.history.extend(end);
                primary.timeline = this.durable.term.as_ref().map_or(primary.timeline, |term| term.timeline);
            }
            (Some(Rule::Barrier), Server::Primary(primary))
                if primary.settings.as_ref().is_some_and(|it| it.access == Access::Open) =>
            {
                primary.senders.iter_mut().for_each(|sender| sender.flushed = primary.flushed);
            }
            (None, Server::Primary(primary)) => {
                for sender in &mut primary.senders {
                    let standby = self.hosts.iter().find(|host| host.durable.id == Some(sender.id));
                    let process = standby.and_then(|host| host.postgres.process.as_ref());
                    sender.replayed = process.map_or(sender.flushed, |it| lsn(it.replayed)).min(sender.flushed);
                }
            }
            _ => {}
        }
        Observation {
            data: this.postgres.data(),
            server,
            stopping: this.stopping || this.restarting,
            restarting: this.restarting && !this.stopping,
            barred: false,
            disk: this.disk,
            latency: this.latency,
            slot_copies: host as u32 % 2,
            is_copy: false,
        }
    }

    /// Does what an action does at once, and returns how long the rest takes.
    pub fn begin(&mut self, host: usize, action: &Action) -> u64 {
        let postgres = &mut self.hosts[host].postgres;
        match action {
            Action::Rewind(_) => postgres.directory.iter_mut().for_each(|directory| directory.torn = true),
            Action::Clone(_) if self.rng.random() => postgres.directory = None,
            Action::Stop(Shutdown::Clean) | Action::Forget(_) => {
                if let Some(process) =
                    postgres.process.as_mut().filter(|it| !matches!(it.state, State::ShuttingDown { .. }))
                {
                    process.state = State::ShuttingDown { was_primary: process.state == State::Primary };
                }
            }
            _ => {}
        }
        let slow = matches!(
            action,
            Action::Initdb | Action::Clone(_) | Action::Rewind(_) | Action::Checkpoint | Action::Stop(_)
        );
        self.delay() + if slow { self.rng.random_range(10..300) } else { 0 }
    }

    pub fn finish(&mut self, host: usize, action: Action) -> Outcome {
        self.carry_out(host, action).map_or(Outcome::Failed, |()| Outcome::Done)
    }

    fn carry_out(&mut self, host: usize, action: Action) -> Option<()> {
        let without = self.without;
        let this = &mut self.hosts[host];
        let postgres = &mut this.postgres;
        match action {
            Action::Store(durable) => this.durable = *durable,
            Action::Initdb => {
                let mut data =
                    Directory { wal: vec![self.ledger.entry(Timeline(1))], clean: true, ..Directory::default() };
                if self.rng.random_ratio(1, 4) {
                    // A restore ends on a later timeline.
                    data.histories.insert(Timeline(3), vec![data.end()]);
                    data.wal.push(self.ledger.entry(Timeline(3)));
                }
                postgres.directory = Some(data);
            }
            Action::Clone(upstream) | Action::Rewind(upstream) => {
                let copy = self.copy(host, &upstream)?;
                self.hosts[host].postgres.directory = Some(copy);
            }
            Action::KeepWal { .. } => {}
            Action::Resync(..) => return None,
            Action::Start(mut role, settings) => {
                let directory = postgres.directory.as_mut().filter(|_| postgres.process.is_none())?;
                if without == Some(Rule::ResumeOnTimeline)
                    && matches!(settings.replication_mode, ReplicationMode::Lead { .. })
                {
                    role = StartAs::Primary;
                }
                directory.slots.retain(|_| role == StartAs::Primary);
                directory.clean = false;
                postgres.process = Some(Process::start(role, settings));
            }
            Action::Stop(Shutdown::Immediate)
                if without == Some(Rule::StopOldPrimary) && postgres.serving().is_some() =>
            {
                this.left_running = true;
            }
            Action::Stop(_) => self.stop(host),
            Action::Apply(settings) => {
                postgres.process.iter_mut().for_each(|process| process.signalled = settings.clone())
            }
            Action::Forget(timeline) => {
                postgres.directory.as_mut()?.histories.retain(|id, _| *id <= timeline);
                self.stop(host);
            }
            Action::Promote { onto, slots, .. } => {
                postgres.process.as_mut().filter(|it| it.answers())?.promote_onto = Some(onto);
                postgres.directory.as_mut()?.slots = slots;
            }
            Action::Slots(members) => {
                let (process, directory) = postgres.serving()?;
                process.senders.retain(|sender| members.contains(&sender.standby.id));
                directory.slots = members;
            }
            Action::Mark | Action::Checkpoint => {
                let (process, directory) = postgres.serving()?;
                if action == Action::Checkpoint {
                    process.commits_wait = sync_count(&process.signalled.replication_mode) > 0;
                }
                if !process.is_standby_leader() {
                    directory.wal.push(self.ledger.entry(directory.end().timeline));
                }
            }
            Action::Exit => {
                self.hosts[host].restarting = false;
                self.end_pod(host);
            }
        }
        Some(())
    }

    fn copy(&mut self, host: usize, upstream: &Upstream) -> Option<Directory> {
        let source = host_at(&upstream.address);
        let reachable = self.can_talk(host, source);
        let (_, directory) = self.hosts[source].postgres.serving().filter(|_| reachable)?;
        Some(Directory { slots: [].into(), ..directory.clone() })
    }

    pub fn stop(&mut self, host: usize) {
        if let Some((process, directory)) = self.hosts[host].postgres.running()
            && process.state == (State::ShuttingDown { was_primary: true })
            && !process.frozen
        {
            process.waiting.clear();
            directory.wal.push(self.ledger.entry(directory.end().timeline));
            directory.clean = true;
            self.stream(host);
        }
        self.end_postgres(host, true);
    }

    /// Ends every process of a server. With `audibly`, its standbys' connections are reset.
    pub fn end_postgres(&mut self, host: usize, audibly: bool) {
        self.hosts[host].left_running = false;
        let Some(process) = self.hosts[host].postgres.process.take() else { return };
        for sender in process.senders.iter().filter(|sender| audibly && self.links[host][sender.host]) {
            if let Some(standby) = &mut self.hosts[sender.host].postgres.process {
                standby.receiver.take_if(|receiver| receiver.connection == sender.connection);
            }
        }
    }
}
