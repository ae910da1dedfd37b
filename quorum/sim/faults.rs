//! What goes wrong, and how it ends.

use clap::ValueEnum;
use howdah_quorum::{DesiredRole, Disk, Durability, Event, Latency, Verb};
use rand::Rng;
use rand::seq::IndexedRandom;

use crate::rule::Rule;
use crate::world::{API, Happening, MOST_HOSTS, World, any_durability, instance};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Fault {
    KillAgent,
    PauseAgent,
    KillPostgres,
    FreezePostgres,
    PowerCut,
    StopPod,
    /// For a changed parameter.
    Restart,
    Isolate,
    CutOneWay,
    CutBothWays,
    StopApi,
    LoseVolume,
    /// The agent sees a full or a failed volume. Its own small writes still succeed.
    SpoilVolume,
    RecycleWal,
    Scale,
    ChangeDurability,
    Switchover,
    /// A person asks for a forced promotion, needed or not.
    Force,
    /// Whatever was away comes back just as the primary goes, so stale members meet an election.
    Turnabout,
    /// The cluster is told to become a replica, or to be promoted.
    #[value(skip)]
    Recall,
    /// A copy of the volume and of the record is taken, for one of the next two.
    #[value(skip)]
    Snapshot,
    /// One volume comes back under a new PVC, as it is or as it was.
    #[value(skip)]
    PutBack,
    /// All do, and the record may be an old one.
    #[value(skip)]
    PutAllBack,
    /// The agent sees a volume that is slow or stalled.
    #[value(skip)]
    StallVolume,
    /// Some agents, rightly or not, find their link to the host lossy.
    #[value(skip)]
    LosePackets,
}

/// What differs between runs, so that each dwells on a few kinds of trouble.
pub struct Weather {
    pub faults: Vec<Fault>,
    /// The chance of a fault in each grain of time.
    pub fault_rate: f64,
    /// The chance of a fault right after each swap.
    pub aftershock: f64,
    /// The chance that a delay is long.
    pub slow: f64,
    /// The chance that a message is lost.
    pub loss: f64,
    /// The chance that one of PostgreSQL's processes misses its turn.
    pub drowsy: f64,
    /// The chance of a commit in each grain of time.
    pub load: f64,
    /// The chance, at each turn, that a walsender notices that its standby has gone.
    pub reset: f64,
}

impl Weather {
    pub const CALM: Self = Self {
        faults: vec![],
        fault_rate: 0.0,
        aftershock: 0.0,
        slow: 0.0,
        loss: 0.0,
        drowsy: 0.0,
        load: 0.3,
        reset: 0.3,
    };

    pub fn stormy(rng: &mut impl Rng) -> Self {
        let faults = Fault::value_variants().iter().copied().filter(|_| rng.random_bool(0.35)).collect();
        let mut pick = |choices: &[f64]| choices[rng.random_range(0..choices.len())];
        Self {
            faults,
            fault_rate: pick(&[0.01, 0.03, 0.08]),
            aftershock: pick(&[0.0, 0.2, 0.6]),
            slow: pick(&[0.0, 0.01, 0.05]),
            loss: pick(&[0.0, 0.02, 0.2]),
            drowsy: pick(&[0.0, 0.3, 0.8]),
            load: pick(&[0.05, 0.5, 1.0]),
            reset: pick(&[0.0, 0.3]),
        }
    }
}

#[derive(Clone, Debug)]
pub enum Cure {
    /// Starts whatever of the host is not running, if it is still an instance.
    Revive(usize),
    Thaw(usize),
    MendVolume(usize),
    StopLosingPackets(usize),
    Link(usize, usize),
    /// The kubelet's grace period is over.
    EndPod(usize),
}

impl World {
    /// Strikes with one of this run's kinds of fault, most often at the primary.
    pub fn strike(&mut self) {
        let Some(&fault) = self.weather.faults.choose(&mut self.rng) else { return };
        if fault == Fault::Turnabout {
            self.links = [[true; API + 1]; API + 1];
            (0..self.size).for_each(|host| self.cure(Cure::Revive(host)));
        }
        let primary = self.primary().filter(|_| fault == Fault::Turnabout || self.rng.random_bool(0.4));
        let host = primary.unwrap_or_else(|| self.rng.random_range(0..self.size));
        let other = *[API, self.rng.random_range(0..self.size)].choose(&mut self.rng).unwrap_or(&API);
        let lasts = if self.rng.random() { self.rng.random_range(0..500) } else { self.rng.random_range(500..6000) };
        self.trace(host, || format!("FAULT {fault:?} for {lasts} ms (other end {other})"));
        let mut cut = |pairs: &mut dyn Iterator<Item = (usize, usize)>| {
            for (from, to) in pairs {
                self.links[from][to] = false;
                self.schedule(lasts, Happening::Cure(Cure::Link(from, to)));
            }
        };
        let around = |end| (0..=API).flat_map(move |peer| [(end, peer), (peer, end)]);
        match fault {
            Fault::Isolate | Fault::Turnabout => cut(&mut around(host)),
            Fault::StopApi => cut(&mut around(API)),
            Fault::CutOneWay => cut(&mut [(host, other)].into_iter()),
            Fault::CutBothWays => cut(&mut [(host, other), (other, host)].into_iter()),
            Fault::KillAgent => self.kill_agent(host),
            Fault::PauseAgent => self.hosts[host].paused_until = self.now + lasts,
            Fault::KillPostgres => {
                self.end_postgres(host, true);
                self.tell(host, Event::Changed);
            }
            Fault::FreezePostgres => {
                self.hosts[host].postgres.process.iter_mut().for_each(|process| process.frozen = true);
                self.schedule(lasts, Happening::Cure(Cure::Thaw(host)));
            }
            Fault::PowerCut => self.power_off(host),
            Fault::StopPod => self.stop_pod(host),
            Fault::Restart => {
                self.hosts[host].restarting = true;
                self.tell(host, Event::Changed);
            }
            Fault::LoseVolume => self.lose_volume(host),
            Fault::SpoilVolume => {
                self.hosts[host].disk = if self.rng.random() { Disk::Full } else { Disk::Failed };
                self.schedule(lasts, Happening::Cure(Cure::MendVolume(host)));
            }
            Fault::StallVolume => {
                self.hosts[host].latency = if self.rng.random() { Latency::High } else { Latency::Stalled };
                self.schedule(lasts, Happening::Cure(Cure::MendVolume(host)));
            }
            Fault::LosePackets => {
                for witness in (0..self.size).filter(|witness| ![host, other].contains(witness)) {
                    self.tell_after(0, witness, Event::Lossy([instance(host)].into()));
                    self.schedule(lasts, Happening::Cure(Cure::StopLosingPackets(witness)));
                }
            }
            Fault::RecycleWal => self.recycle(host),
            Fault::Switchover => self.ask(Verb::Switchover, host),
            Fault::Force if self.without.is_none() => self.ask(Verb::Force, host),
            Fault::Force => {}
            Fault::Recall => {
                self.desired_role =
                    if self.desired_role == DesiredRole::Follow { DesiredRole::Lead } else { DesiredRole::Follow };
                self.reconfigure();
            }
            Fault::Snapshot => self.take_snapshot(host),
            Fault::PutBack => self.put_back(host),
            Fault::PutAllBack => self.put_all_back(),
            Fault::Scale => self.scale(),
            Fault::ChangeDurability => {
                self.durability = any_durability(&mut self.rng, self.size - usize::from(self.shrinking), self.without);
                self.has_been_async |= matches!(self.durability, Durability::Async { .. });
                self.reconfigure();
            }
        }
        self.schedule(lasts, Happening::Cure(Cure::Revive(host)));
    }

    pub fn cure(&mut self, cure: Cure) {
        match cure {
            Cure::Revive(host) if host < self.size && self.hosts[host].agent.is_none() => self.start_agent(host),
            Cure::Revive(_) => {}
            Cure::Thaw(host) => self.hosts[host].postgres.process.iter_mut().for_each(|process| process.frozen = false),
            Cure::MendVolume(host) => (self.hosts[host].disk, self.hosts[host].latency) = Default::default(),
            Cure::StopLosingPackets(host) => self.tell_after(0, host, Event::Lossy([].into())),
            Cure::Link(from, to) => self.links[from][to] = true,
            Cure::EndPod(host) => self.end_pod(host),
        }
    }

    /// The action that it had begun may have taken effect.
    fn kill_agent(&mut self, host: usize) {
        if let Some((_, action)) = self.hosts[host].agent.take().and_then(|agent| agent.action)
            && self.rng.random()
        {
            self.finish(host, action);
        }
    }

    pub fn power_off(&mut self, host: usize) {
        self.kill_agent(host);
        self.end_postgres(host, false);
        (self.hosts[host].powered, self.hosts[host].stopping) = (false, false);
    }

    fn stop_pod(&mut self, host: usize) {
        self.hosts[host].stopping = true;
        self.tell(host, Event::Changed);
        self.schedule(20_000, Happening::Cure(Cure::EndPod(host)));
    }

    pub fn end_pod(&mut self, host: usize) {
        if std::mem::take(&mut self.hosts[host].stopping) {
            self.end_postgres(host, true);
            self.power_off(host);
            let pause = self.rng.random_range(100..3000);
            self.schedule(pause, Happening::Cure(Cure::Revive(host)));
        }
    }

    pub fn lose_volume(&mut self, host: usize) {
        self.power_off(host);
        let this = &mut self.hosts[host];
        let Some(directory) = &mut this.postgres.directory else { return };
        if self.without == Some(Rule::NewIdentity) {
            directory.clean = false;
            return directory.wal.truncate(1);
        }
        if this.durable.returned.is_some() {
            self.lost_return_in = Some(self.record.epoch);
        }
        if let Some(id) = std::mem::take(&mut this.durable).id {
            self.ledger.depart(id, std::mem::take(&mut directory.wal));
        }
        this.postgres.directory = None;
    }

    /// Drops the WAL that no connected standby needs.
    fn recycle(&mut self, host: usize) {
        if let Some((process, directory)) = self.hosts[host].postgres.serving() {
            let needed = process.senders.iter().map(|sender| sender.flushed).min();
            directory.recycled = directory.recycled.max(needed.unwrap_or(directory.wal.len()));
        }
    }

    /// Adds or removes the last instance, with or without warning.
    fn scale(&mut self) {
        let was_shrinking = std::mem::take(&mut self.shrinking);
        if !was_shrinking && self.rng.random() && self.size < MOST_HOSTS {
            self.size += 1;
            self.cure(Cure::Revive(self.size - 1));
        } else if self.size > self.least_size() && self.primary().is_some_and(|primary| primary + 1 < self.size) {
            self.shrinking = !was_shrinking && self.rng.random();
            if !self.shrinking {
                self.size -= 1;
                self.stop_pod(self.size);
            }
        }
        self.reconfigure();
    }

    /// Each agent hears of a change in its own time.
    pub fn reconfigure(&mut self) {
        for host in 0..self.size {
            let lag = self.delay();
            self.schedule(lag, Happening::Configure(host));
        }
    }
}
