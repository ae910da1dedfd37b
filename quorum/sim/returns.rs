//! Volumes that come back under new PVCs, and what an election past the voter set may then lose.

use howdah_quorum::{Event, Member, Rebuild, Record, VolumeReport, rebuild};
use rand::Rng;

use crate::faults::Cure;
use crate::world::{Happening, Host, MOST_HOSTS, World, instance};

impl World {
    pub fn take_snapshot(&mut self, host: usize) {
        let this = &mut self.hosts[host];
        if this.durable.record.as_ref().is_some_and(|record| record.system_id.is_some()) {
            this.snapshot = Some((this.durable.clone(), this.postgres.directory.clone()));
            self.record_snapshot = Some(self.record.clone());
        }
    }

    pub fn put_back(&mut self, host: usize) {
        self.power_off(host);
        let this = &mut self.hosts[host];
        if let (Some(id), Some(directory)) = (this.durable.id, &this.postgres.directory) {
            self.ledger.depart(id, directory.wal.clone());
        }
        if let Some(snapshot) = this.snapshot.take() {
            (this.durable, this.postgres.directory) = snapshot;
        }
        this.durable = std::mem::take(&mut this.durable).come_back();
    }

    pub fn put_all_back(&mut self) {
        if self.record.system_id.is_none() {
            return;
        }
        (0..MOST_HOSTS).for_each(|host| self.put_back(host));
        self.hosts[self.size..].fill_with(Host::default);
        // These calls were meant for another ConfigMap.
        self.queue.retain(|_, happening| !matches!(happening, Happening::Request { .. }));
        self.requests.clear();
        (self.force_asked_in, self.remedy_asked_in) = (None, None);
        if let Some(old) = self.record_snapshot.take()
            && self.rng.random()
        {
            self.record = old;
        }
        let directories = self.hosts.iter().filter_map(|host| host.postgres.directory.as_ref());
        self.ledger.roll_back(directories.flat_map(|it| it.histories.keys().copied()).collect());
        for host in 0..self.size {
            let pause = self.rng.random_range(0..6000);
            self.schedule(pause, Happening::Cure(Cure::Revive(host)));
        }
    }

    /// The operator's part.
    pub fn rebuild_record(&mut self) {
        if !self.ledger.rolled_back {
            return;
        }
        let report = |host: &Host| match &host.agent {
            Some(agent) => VolumeReport::Answered {
                has_data: host.postgres.directory.is_some(),
                returned: host.durable.returned.is_some(),
                record: agent.node.report().record.map(Box::new),
            },
            None => VolumeReport::Silent,
        };
        let volumes = (0..self.size).map(|host| (instance(host), report(&self.hosts[host]))).collect();
        if let Rebuild::Write(record) = rebuild(Some(&self.record), &volumes, "unused".into()) {
            self.record = record;
            (0..self.size).for_each(|host| self.tell(host, Event::Watched(self.record.clone(), self.requests.clone())));
        }
    }

    /// Then no person may be needed.
    pub fn all_voters_are_back(&self) -> bool {
        let is_back = |voter: &Member| {
            self.hosts[..self.size].iter().enumerate().any(|(index, host)| {
                let is_it = host.durable.id == Some(voter.id) || host.durable.returned.is_some();
                instance(index) == voter.instance && is_it && host.whole_data().is_some()
            })
        };
        self.record.voter_set.voters.iter().all(is_back)
    }

    /// `to` is about to open an election past the voter set.
    pub fn judge_force(&mut self, to: &Record) {
        let epoch = Some(self.record.epoch);
        let has_returns = self.hosts.iter().any(|host| host.durable.returned.is_some()) || self.lost_return_in == epoch;
        // Such a standby acts on what it has heard, and waits for nobody.
        let is_async =
            self.has_been_async && self.record.voter_set.copies == 1 && to.serial == self.record.serial.next();
        let is_asked = self.force_asked_in == epoch;
        self.ledger.rolled_back = false;
        if !is_async && (self.remedy_asked_in == epoch || has_returns && !is_asked) {
            let volumes = self.hosts[..self.size].iter().filter_map(Host::whole_data);
            self.ledger.keep_what_is_held(&volumes.map(|it| it.wal.as_slice()).collect::<Vec<_>>());
        } else {
            self.ledger.accept_loss(is_asked || is_async);
        }
    }
}
