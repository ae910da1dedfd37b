//! Commits, streaming, crashes, and volumes that are lost or rewound.

use crate::cluster::{Cluster, Step};
use crate::product;
use crate::rule::Rule;
use crate::state::{Host, Id, Run, State};
use crate::wal::{Entry, Wal};

impl Cluster {
    pub fn replication_steps(&self, state: &State, steps: &mut Vec<Step>) {
        let may_discard =
            |host: &Host| state.new_ids() < self.bounds.new_ids && !host.discarded && !host.wal.is_empty();
        steps.extend(self.hosts(state).iter().filter(|host| may_discard(host)).map(|host| Step::LoseVolume(host.id)));
        for (source, term, run) in state.primaries() {
            let primary = source.id;
            // A deposed primary can do nothing after a restart that it could not do before.
            steps.extend(state.is_current(term).then_some(Step::Restart(primary)));
            if run.access_open && state.writes < self.bounds.writes {
                steps.push(Step::Write(primary));
            }
            for host in self.hosts(state).iter().filter(|host| host.id != primary) {
                let standby = host.id;
                if run.receivers.has(standby) {
                    steps.extend((host.wal.len() < source.wal.len()).then_some(Step::Receive { standby, primary }));
                } else if host.promise > term.epoch {
                    continue;
                } else if host.wal.is_empty() || product::can_follow(host.wal, source.wal) {
                    steps.push(Step::Follow { standby, primary });
                } else if may_discard(host) && !state.record.voter_set.of.has(standby) {
                    steps.push(Step::Rewind { standby, primary });
                }
            }
        }
    }

    /// Empties a volume, promise and all, and returns its next id.
    pub fn discard(&self, state: &mut State, id: Id) -> Id {
        state.stop_receiving(id);
        let next = if self.keeps(Rule::NewIdentity) { id.twin() } else { id };
        let host = state.host_mut(id);
        *host = Host { discarded: true, former: host.wal, answer: host.answer, ..Host::empty(next) };
        next
    }
}

impl Host {
    pub fn restart(&mut self) -> Option<()> {
        self.term.as_mut().map(|term| term.run = Some(Run::start(term.sync)))
    }
}

impl State {
    pub fn write(&mut self, primary: Id) -> Option<()> {
        self.writes += 1;
        let host = self.host_mut(primary);
        host.wal.push(Entry { epoch: host.term?.epoch, timeline: host.wal.end().timeline, commit: true });
        Some(())
    }

    pub fn follow(&mut self, standby: Id, primary: Id) -> Option<()> {
        let (term, source) = (self.host(primary).term?, self.host(primary).wal);
        self.stop_receiving(standby);
        let host = self.host_mut(standby);
        (host.promise, host.term) = (term.epoch, None);
        if host.wal.is_empty() {
            host.wal = source;
        }
        let run = self.host_mut(primary).run_mut()?;
        run.senders.set(standby, true);
        run.receivers.set(standby, true);
        run.counted.set(standby, term.sync.of.has(standby));
        self.reply(standby, primary)
    }

    pub fn receive(&mut self, standby: Id, primary: Id) -> Option<()> {
        let entry = self.host(primary).wal.entry(self.host(standby).wal.len());
        self.host_mut(standby).wal.push(entry);
        self.reply(standby, primary)
    }

    fn reply(&mut self, standby: Id, primary: Id) -> Option<()> {
        let flushed = self.host(standby).wal.len();
        self.host_mut(primary).run_mut().map(|run| run.flushed[usize::from(standby.0)] = flushed)
    }

    pub fn stop_receiving(&mut self, standby: Id) {
        self.hosts.iter_mut().filter_map(Host::run_mut).for_each(|run| run.receivers.set(standby, false));
    }

    /// Admits clients wherever that is allowed, and acknowledges every commit that may be.
    pub fn serve_clients(&mut self) {
        for index in 0..self.hosts.len() {
            let Host { wal, term: Some(term), .. } = &mut self.hosts[index] else { continue };
            let Some(run) = &mut term.run else { continue };
            let end = wal.len();
            let safe = if run.access_open && run.commits_wait {
                run.counted.iter().map(|standby| run.flushed(standby)).max().unwrap_or(0)
            } else {
                // The product also waits for the voter set's copies. The model shows that the setting's are enough.
                run.access_open |= run.passed(term.sync.of, end) >= term.sync.count;
                // Clients that come in can read all that is here.
                if run.access_open { end } else { 0 }
            };
            let commits = wal.prefix(safe).through_last_commit();
            self.acknowledge(commits);
        }
    }

    fn acknowledge(&mut self, commits: Wal) {
        if commits.starts_with(self.acknowledged) {
            self.acknowledged = commits;
        } else {
            self.forked |= !self.acknowledged.starts_with(commits);
        }
    }
}
