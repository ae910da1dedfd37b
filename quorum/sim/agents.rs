//! Drives each node as an agent would, and plays the API that they call.

use std::time::Duration;

use howdah_quorum::{Address, Answer, Call, Effect, Event, Node, Outcome, ReplicationMode, Report};
use rand::Rng;

use crate::postgres::entries_before;
use crate::rule::Rule;
use crate::world::{AFTER, API, Agent, Happening, World, host_at, instance};

impl World {
    pub fn start_agent(&mut self, host: usize) {
        let (stored, now) = (self.hosts[host].durable.clone(), Duration::from_millis(self.now));
        let node = Node::new(instance(host), Address(host.to_string()), self.policy(), stored, self.rng.random(), now);
        self.trace(host, || "starts".to_owned());
        self.hosts[host].agent =
            Some(Agent { node, life: self.rng.random(), action: None, stepped_at: self.now, told: None });
        self.hosts[host].powered = true;
    }

    pub fn step(&mut self, host: usize, event: Event) {
        if matches!(event, Event::Acted(_) | Event::Answered(Answer::Unknown)) {
            self.trace(host, || format!("  {event:?}"));
        }
        let Some(agent) = &mut self.hosts[host].agent else { return };
        agent.stepped_at = self.now;
        let effects = agent.node.step(Duration::from_millis(self.now), event);
        let (report, secured) = (agent.node.report(), agent.node.secured());
        if agent.told.as_ref().is_none_or(|(told, at)| *told != report || self.now - at >= AFTER / 6) {
            agent.told = Some((report.clone(), self.now));
            self.broadcast(host, &report);
        }
        if let (Some(secured), Some(directory)) = (secured, &self.hosts[host].postgres.directory) {
            self.ledger.promise(directory.wal.get(..entries_before(secured.lsn)).unwrap_or_default());
        }
        effects.into_iter().for_each(|effect| self.launch(host, effect));
    }

    fn broadcast(&mut self, host: usize, report: &Report) {
        for peer in (0..self.size).filter(|peer| *peer != host) {
            if self.gets_through(host, peer) {
                let mut report = report.clone();
                if let (true, Some(end), Some(theirs)) =
                    (self.lacks(Rule::TimelineFirst), &mut report.disconnected_at, &self.hosts[peer].postgres.directory)
                {
                    end.timeline = theirs.end().timeline;
                }
                self.tell(peer, Event::Heard(report));
            }
        }
    }

    fn launch(&mut self, host: usize, effect: Effect) {
        if !matches!(effect, Effect::Observe | Effect::Probe(_) | Effect::Call(Call::Read)) {
            self.trace(host, || format!("{effect:?}"));
        }
        match effect {
            Effect::Observe => self.tell(host, Event::Observed(self.observe(host))),
            Effect::Act(action) => {
                let (takes, token) = (self.begin(host, &action), self.scheduled);
                self.schedule(takes, Happening::Finish { host, token });
                if let Some(agent) = &mut self.hosts[host].agent {
                    agent.action = Some((token, action));
                }
            }
            Effect::Abort => {
                if self.hosts[host].agent.as_mut().and_then(|agent| agent.action.take()).is_some() {
                    self.tell(host, Event::Acted(Outcome::Aborted));
                }
            }
            Effect::Call(call) => self.call(host, call),
            Effect::Probe(address) => {
                let target = host_at(&address);
                let answers = self.can_talk(host, target) && self.hosts[target].postgres.serving().is_some();
                let takes = if answers { self.delay() } else { AFTER };
                self.tell_after(takes, host, Event::Probed(answers));
            }
            Effect::Dismiss(verb, ..) => drop(self.requests.remove(&verb)),
            Effect::Route(_) => {
                self.tell(host, Event::Routed(if self.can_talk(host, API) { Outcome::Done } else { Outcome::Failed }))
            }
        }
    }

    fn call(&mut self, host: usize, call: Call) {
        if let (Call::Swap { to, .. }, Some(known)) = (&call, &self.hosts[host].durable.record) {
            if self.without == Some(Rule::ConfirmSwap) && **to == known.with_voter_set(known.voter_set.clone()) {
                return self.tell(host, Event::Answered(Answer::Swapped));
            }
            if self.without == Some(Rule::RecordFirst)
                && let Some((process, _)) = self.hosts[host].postgres.serving()
                && let ReplicationMode::Lead { sync, .. } = &mut process.signalled.replication_mode
            {
                sync.standbys
                    .extend(to.voter_set.voters.iter().filter(|voter| Some(*voter) != to.primary.as_ref()).cloned());
            }
        }
        let life = self.hosts[host].agent.as_ref().map(|agent| agent.life);
        if self.gets_through(host, API) {
            let delay = self.delay();
            return self.schedule(delay, Happening::Request { host, life, call });
        }
        self.tell_after(AFTER / 2, host, Event::Answered(Answer::Unknown));
        if self.rng.random() {
            let late = self.rng.random_range(0..4 * AFTER);
            self.schedule(late, Happening::Request { host, life: None, call });
        }
    }

    pub fn serve(&mut self, host: usize, life: Option<u64>, call: Call) {
        let answer = match call {
            Call::Swap { from, to } if from == self.record.serial => {
                if to.forced != self.record.forced {
                    self.judge_force(&to);
                }
                self.record = *to;
                self.trace(API, || self.record.to_json());
                for watcher in 0..self.size {
                    if self.gets_through(API, watcher) {
                        self.tell(watcher, Event::Watched(self.record.clone(), self.requests.clone()));
                    }
                }
                if self.rng.random_bool(self.weather.aftershock) {
                    let soon = self.rng.random_range(0..200);
                    self.schedule(soon, Happening::Strike);
                }
                Answer::Swapped
            }
            Call::Swap { .. } | Call::Read => Answer::Current(self.record.clone()),
        };
        if let Some(life) = life {
            let (delay, answer) =
                if self.gets_through(API, host) { (self.delay(), answer) } else { (AFTER / 2, Answer::Unknown) };
            self.schedule(delay, Happening::Deliver { host, life, event: Event::Answered(answer).into() });
        }
    }
}
