//! The event loop, and what a run must end in.

use std::collections::BTreeMap;
use std::time::Duration;

use howdah_quorum::{
    Action, Address, Call, DesiredRole, Disk, Durability, Durable, Epoch, Event, Instance, Latency, Member, MemberId,
    Node, Outcome, Phase, Policy, Record, Repair, Report, Request, Requests, Verb, Zone,
};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::faults::{Cure, Fault, Weather};
use crate::ledger::{Ledger, Violation};
use crate::postgres::{Directory, Postgres};
use crate::rule::Rule;

pub const MOST_HOSTS: usize = 5;
/// The API's index in [`World::links`].
pub const API: usize = MOST_HOSTS;

const ZONES: [&str; 7] = ["", "", "", "12312", "11223", "12121", "11123"];

// All times are in milliseconds.
pub const AFTER: u64 = 1000;
const STORM: u64 = 12_000;
/// Enough for every rung of the repair ladder, several times over.
pub const RECOVERY: u64 = 300_000;
/// Time passes in steps no finer than this. A late tick is always allowed.
const GRAIN: u64 = 40;

pub fn host_at(address: &Address) -> usize {
    address.0.parse().unwrap_or(0)
}

pub fn instance(host: usize) -> Instance {
    Instance(host.to_string())
}

#[derive(Default)]
pub struct Host {
    pub agent: Option<Agent>,
    pub durable: Durable,
    pub postgres: Postgres,
    pub powered: bool,
    pub stopping: bool,
    pub restarting: bool,
    pub disk: Disk,
    pub latency: Latency,
    pub paused_until: u64,
    /// Without [`Rule::StopOldPrimary`]: the agent believes that it has stopped postgres.
    pub left_running: bool,
    pub snapshot: Option<(Durable, Option<Directory>)>,
}

impl Host {
    pub fn whole_data(&self) -> Option<&Directory> {
        self.postgres.directory.as_ref().filter(|_| self.durable.repair != Some(Repair::Clone))
    }
}

pub struct Agent {
    pub node: Node,
    /// Tells this agent's answers from those owed to a dead one.
    pub life: u64,
    pub action: Option<(u64, Action)>,
    pub stepped_at: u64,
    pub told: Option<(Report, u64)>,
}

pub enum Happening {
    Grain,
    Deliver {
        host: usize,
        life: u64,
        event: Box<Event>,
    },
    Finish {
        host: usize,
        token: u64,
    },
    /// A call reaches the API. With no `life`, its caller has given up on it.
    Request {
        host: usize,
        life: Option<u64>,
        call: Call,
    },
    Configure(usize),
    Strike,
    Cure(Cure),
}

pub struct World {
    pub rng: SmallRng,
    pub now: u64,
    pub hosts: Vec<Host>,
    /// How many of the hosts are instances.
    pub size: usize,
    pub links: [[bool; API + 1]; API + 1],
    /// A digit for each host, or none where agents are told of no zones.
    pub zones: &'static str,
    pub weather: Weather,
    pub ledger: Ledger,
    pub without: Option<Rule>,
    pub durability: Durability,
    pub desired_role: DesiredRole,
    /// Some agent may still act on `Async`.
    pub has_been_async: bool,
    /// The last instance is about to be removed.
    pub shrinking: bool,
    pub record: Record,
    pub requests: Requests,
    pub force_asked_in: Option<Epoch>,
    /// The force is the remedy for a cluster that has long been stuck, with every instance up.
    pub remedy_asked_in: Option<Epoch>,
    /// A volume that had come back was lost, and its agent's last swap may still land.
    pub lost_return_in: Option<Epoch>,
    pub record_snapshot: Option<Record>,
    pub queue: BTreeMap<(u64, u64), Happening>,
    pub scheduled: u64,
    verbose: bool,
}

pub fn any_durability(rng: &mut impl Rng, size: usize, without: Option<Rule>) -> Durability {
    match rng.random_range(0..5) {
        0 if without.is_none() => Durability::Async { max_lag_bytes: [0, 4 << 20, 1 << 30][rng.random_range(0..3)] },
        1 | 2 if size > 1 => Durability::Strict,
        _ => Durability::Available,
    }
}

impl World {
    pub fn new(seed: u64, without: Option<Rule>, verbose: bool) -> Self {
        let mut rng = SmallRng::seed_from_u64(seed);
        let size = without.map_or([1, 2, 2, 3, 3, 3, 3, 4, 5, 5][rng.random_range(0..10)], Rule::instances);
        let durability = any_durability(&mut rng, size, without);
        Self {
            durability,
            has_been_async: matches!(durability, Durability::Async { .. }),
            shrinking: false,
            desired_role: DesiredRole::Unsaid,
            rng,
            now: 0,
            hosts: (0..MOST_HOSTS).map(|_| Host::default()).collect(),
            size,
            links: [[true; API + 1]; API + 1],
            zones: if without.is_none() { ZONES[seed as usize % ZONES.len()] } else { "" },
            weather: Weather::CALM,
            ledger: Ledger::default(),
            without,
            record: Record::new("first".into(), instance(0)),
            requests: Requests::new(),
            force_asked_in: None,
            remedy_asked_in: None,
            lost_return_in: None,
            record_snapshot: None,
            queue: BTreeMap::new(),
            scheduled: 0,
            verbose,
        }
    }

    /// A storm, and then a calm in which the cluster must recover. Returns the last record and the count of steps.
    pub fn run(mut self) -> Result<(Record, u64), Violation> {
        self.trace(API, || format!("{} instances, {:?}", self.size, self.durability));
        self.start();
        if self.rng.random_bool(0.7) {
            self.recover_within(RECOVERY)?;
        }
        self.weather = Weather::stormy(&mut self.rng);
        if self.without.is_none() && self.rng.random_bool(0.35) {
            self.weather.faults.push(Fault::Recall);
        }
        if self.without.is_none() && self.rng.random_bool(0.3) {
            let put_back = if self.rng.random() { Fault::PutBack } else { Fault::PutAllBack };
            self.weather.faults.extend([Fault::Snapshot, Fault::Snapshot, put_back]);
        }
        if self.without.is_none() && self.rng.random_bool(0.3) {
            self.weather.faults.extend([Fault::StallVolume, Fault::LosePackets]);
        }
        self.run_until(self.now + STORM)?;
        self.weather = Weather::CALM;
        self.shrinking = false;
        self.desired_role = DesiredRole::Lead;
        self.reconfigure();
        if self.without.is_none() {
            self.recover_within(RECOVERY)?;
        }
        Ok((self.record, self.scheduled))
    }

    pub fn start(&mut self) {
        (0..self.size).for_each(|host| self.start_agent(host));
        self.schedule(0, Happening::Grain);
    }

    /// Runs until the cluster is healthy and has taken a commit.
    pub fn recover_within(&mut self, limit: u64) -> Result<(), Violation> {
        let (start, mut commits_when_healthy) = (self.now, None);
        while self.now < start + limit {
            self.run_until(self.now + 5 * GRAIN)?;
            commits_when_healthy = self.is_healthy().then(|| commits_when_healthy.unwrap_or(self.ledger.commits()));
            let mut hopeless = false;
            if self.is_beyond_recovery() && !self.all_voters_are_back() && self.now > start + STORM {
                match self.hosts[..self.size].iter().position(|host| host.whole_data().is_some()) {
                    Some(survivor) => {
                        self.ask(Verb::Force, survivor);
                        self.remedy_asked_in = Some(self.record.epoch);
                    }
                    None => hopeless = true,
                }
            }
            if hopeless || commits_when_healthy.is_some_and(|commits| self.ledger.commits() > commits) {
                return Ok(());
            }
        }
        Err(Violation::Stuck(self.record.to_json()))
    }

    pub fn run_until(&mut self, end: u64) -> Result<(), Violation> {
        while let Some(entry) = self.queue.first_entry().filter(|entry| entry.key().0 <= end) {
            self.now = entry.key().0;
            let happening = entry.remove();
            self.handle(happening);
            let hosts = &self.hosts;
            let wal_of = |id| {
                let directory = hosts.iter().find(|host| host.durable.id == Some(id))?.postgres.directory.as_ref();
                Some(directory.filter(|it| !it.torn).map_or(&[][..], |it| &it.wal))
            };
            self.ledger.check(&self.record, wal_of);
            if let Some(violation) = self.ledger.violation.take() {
                return Err(violation);
            }
        }
        Ok(())
    }

    fn exists(&self, id: MemberId) -> bool {
        self.hosts[..self.size].iter().any(|host| host.durable.id == Some(id))
    }

    /// Too many volumes are gone for a safe election, so a person must force one.
    fn is_beyond_recovery(&self) -> bool {
        let Record { primary, voter_set, system_id, .. } = &self.record;
        let left = voter_set.voters.iter().filter(|voter| self.exists(voter.id)).count();
        system_id.is_some() && left < voter_set.read_quorum() && !primary.as_ref().is_some_and(|it| self.exists(it.id))
    }

    pub fn is_healthy(&self) -> bool {
        let well = |(host, this): (usize, &Host)| {
            let phase = if self.primary() == Some(host) { Phase::Serving } else { Phase::Streaming };
            this.agent
                .as_ref()
                .map(|agent| agent.node.health())
                .is_some_and(|health| health.ready && health.phase == phase)
                && this.durable.id.is_some_and(|id| self.record.voter_set.lists(id))
        };
        let voter_set = &self.record.voter_set;
        let policy = self.policy();
        let zone = |member: &Member| policy.zones.get(&member.instance);
        let is_near = |voter: &&Member| self.record.primary.as_ref().map(zone) == Some(zone(voter));
        let spans_zones = voter_set.counted().filter(is_near).count() < voter_set.copies.max(2);
        (voter_set.voters.len(), voter_set.copies) == (self.size, policy.copies())
            && (spans_zones || voter_set.copies == 1 || voter_set.voters.iter().all(|voter| is_near(&voter)))
            && self.hosts[..self.size].iter().enumerate().all(well)
    }

    pub fn primary(&self) -> Option<usize> {
        self.record.primary.as_ref()?.instance.0.parse().ok()
    }

    /// Makes a request, as a person would.
    pub fn ask(&mut self, verb: Verb, host: usize) {
        self.requests.insert(verb, Request { instance: instance(host), epoch: self.record.epoch });
        if verb == Verb::Force {
            self.force_asked_in = Some(self.record.epoch);
        }
    }

    pub fn least_size(&self) -> usize {
        1 + usize::from(self.durability == Durability::Strict)
    }

    pub fn policy(&self) -> Policy {
        let policy = Policy::new((0..self.size).map(instance).collect(), self.durability, Duration::from_millis(AFTER));
        let leaving = self.shrinking.then(|| instance(self.size - 1)).into_iter().collect();
        let zones = self.zones.chars().enumerate().map(|(host, zone)| (instance(host), Zone(zone.into()))).collect();
        let size = self.size - usize::from(self.shrinking);
        Policy { size, leaving, zones, desired_role: self.desired_role, ..policy }
    }

    pub fn lacks(&self, rule: Rule) -> bool {
        self.without == Some(rule)
    }

    pub fn is_awake(&mut self) -> bool {
        !self.rng.random_bool(self.weather.drowsy)
    }

    pub fn can_talk(&self, a: usize, b: usize) -> bool {
        self.links[a][b] && self.links[b][a]
    }

    pub fn delay(&mut self) -> u64 {
        let longest = if self.rng.random_bool(self.weather.slow) { 2 * AFTER } else { 20 };
        self.rng.random_range(1..longest)
    }

    pub fn gets_through(&mut self, from: usize, to: usize) -> bool {
        self.links[from][to] && !self.rng.random_bool(self.weather.loss)
    }

    pub fn trace(&self, host: usize, text: impl FnOnce() -> String) {
        if self.verbose {
            println!("{:6} {} {}", self.now, if host == API { "api".to_owned() } else { format!("  {host}") }, text());
        }
    }

    pub fn schedule(&mut self, after: u64, happening: Happening) {
        self.scheduled += 1;
        self.queue.insert((self.now + after, self.scheduled), happening);
    }

    /// Sends an event to the host's present agent.
    pub fn tell(&mut self, host: usize, event: Event) {
        let delay = self.delay();
        self.tell_after(delay, host, event);
    }

    pub fn tell_after(&mut self, delay: u64, host: usize, event: Event) {
        if let Some(life) = self.hosts[host].agent.as_ref().map(|agent| agent.life) {
            self.schedule(delay, Happening::Deliver { host, life, event: event.into() });
        }
    }

    fn handle(&mut self, happening: Happening) {
        match happening {
            Happening::Grain => self.pass_grain(),
            Happening::Deliver { host, .. } | Happening::Configure(host)
                if self.now < self.hosts[host].paused_until =>
            {
                self.schedule(self.hosts[host].paused_until - self.now, happening);
            }
            Happening::Deliver { host, life, event } => {
                if self.hosts[host].agent.as_ref().is_some_and(|agent| agent.life == life) {
                    self.step(host, *event);
                }
            }
            Happening::Finish { host, token } => {
                let agent = self.hosts[host].agent.as_mut();
                if let Some((_, action)) = agent.and_then(|agent| agent.action.take_if(|(own, _)| *own == token)) {
                    let outcome = self.finish(host, action);
                    // An action that timed out may have been carried out.
                    let lost = self.rng.random_bool(self.weather.loss / 4.0);
                    self.tell(host, Event::Acted(if lost { Outcome::Failed } else { outcome }));
                }
            }
            Happening::Request { host, life, call } => self.serve(host, life, call),
            Happening::Configure(host) => self.step(host, Event::Configured(self.policy())),
            Happening::Strike => self.strike(),
            Happening::Cure(cure) => self.cure(cure),
        }
    }

    fn pass_grain(&mut self) {
        self.schedule(GRAIN, Happening::Grain);
        self.run_servers();
        self.rebuild_record();
        if self.rng.random_bool(self.weather.fault_rate) {
            self.strike();
        }
        for host in 0..MOST_HOSTS {
            let due = |agent: &Agent| Duration::from_millis(self.now - agent.stepped_at) >= agent.node.pace();
            if self.now >= self.hosts[host].paused_until && self.hosts[host].agent.as_ref().is_some_and(due) {
                self.step(host, Event::Tick);
            }
            // A watch that broke lists the record again.
            if self.now.is_multiple_of(50 * GRAIN) && self.links[API][host] {
                self.tell(host, Event::Watched(self.record.clone(), self.requests.clone()));
            }
        }
    }
}
