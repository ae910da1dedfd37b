//! A world whose Kubernetes and agents go along with the operator, one round at a time.

use std::collections::BTreeMap;

use howdah_contract::config::{AgentConfig, Tuning};
use howdah_contract::report::{Loaded, Problem, ProblemKind, UpgradeTask, UpgradeTaskStage};
use howdah_crds::status::ConditionType::Reconciling;
use howdah_crds::status::Phase;
use howdah_planner::model::kind::Kind::*;
use howdah_quorum::{MemberId, Record, VoterSet, quorum_copies};
use serde_json::{Value, json};

use crate::world::{World, member};

/// An image that a container cannot get, whatever was pulled beforehand, and a value with which postgres does not start.
pub const BAD: &str = "bad";

pub struct Live {
    pub world: World,
    /// What has happened to the instances, such as "pod 3" or "switchover 2".
    pub story: Vec<String>,
    servers: BTreeMap<u64, Server>,
    containers: u32,
    /// What the primary has against a major upgrade.
    pub objection: Option<Problem>,
    /// How many more attempts at one are abandoned.
    pub mishaps: u32,
    /// What an agent reports while its postgres has no container.
    pub stranded_phase: Phase,
    /// Where the scheduler puts an instance, if not on a node of its own.
    pub nodes: BTreeMap<u64, &'static str>,
    version: u32,
}

#[derive(Clone)]
struct Server {
    tuning: Tuning,
    connections: u32,
    /// The revision that it could not start with.
    refused: Option<String>,
    rounds_down: u32,
}

fn connections(tuning: &Tuning) -> u32 {
    tuning.parameters.get("max_connections").map_or(100, |text| text.parse().unwrap())
}

impl Live {
    /// Led by shop-1, on volumes of the class `plain`, which cannot grow.
    pub fn new(instances: u64) -> Self {
        Self::of(World::healthy(instances), 18)
    }

    pub fn of(world: World, version: u32) -> Self {
        let instances = world.snapshot.spec.instances.unsigned_abs().into();
        let mut live = Self {
            world,
            story: vec![],
            servers: [].into(),
            containers: 0,
            objection: None,
            mishaps: 0,
            nodes: [].into(),
            stranded_phase: Phase::Stopping,
            version,
        };
        live.world.snapshot.expandable_classes = ["elastic".to_owned()].into();
        (1..=instances).for_each(|n| live.furnish(n));
        live.settle();
        live.story.clear();
        live
    }

    pub fn primary(&self) -> u64 {
        self.world.record().unwrap().primary.unwrap().id.0
    }

    pub fn ordinals(&self, kind: howdah_planner::model::kind::Kind) -> Vec<u64> {
        let names = self.world.names(kind);
        let mut all: Vec<u64> = names.iter().map(|name| name.split('-').nth(1).unwrap().parse().unwrap()).collect();
        all.sort_unstable();
        all
    }

    /// Edits the spec, lets all settle, and returns what happened.
    pub fn edit(&mut self, patch: Value) -> String {
        self.world.edit_spec(patch);
        self.settle()
    }

    pub fn settle(&mut self) -> String {
        let mut quiet = 0;
        for _ in 0..400 {
            quiet = if self.round() { 0 } else { quiet + 1 };
            if quiet > 4 {
                return std::mem::take(&mut self.story).join(", ");
            }
        }
        panic!("it never rests: {:?}, {:?}", self.story, self.world.snapshot.status.condition(Reconciling))
    }

    /// Returns whether anything happened.
    pub fn round(&mut self) -> bool {
        let (told, up) = (self.story.len(), self.up());
        let wrote = !self.world.pass().is_empty();
        let config = self.world.config();
        self.kubelet();
        self.restart(&config);
        let stopped: Vec<&u64> = up
            .iter()
            .filter(|n| !self.up().contains(n) && config.instances.contains_key(&format!("shop-{n}")))
            .collect();
        assert!(stopped.len() <= 1 || self.world.snapshot.spec.hibernate, "{stopped:?} stop at once: {:?}", self.story);
        self.servers.values_mut().for_each(|server| server.rounds_down = server.rounds_down.saturating_sub(1));
        self.upgrade();
        self.vote(&config);
        self.report(&config);
        self.world.wait(1);
        wrote || self.story.len() > told
    }

    fn pod(&self, n: u64) -> &Value {
        self.world.get(Pod, &format!("shop-{n}-0"))
    }

    fn is_bad(&self, n: u64, list: &str) -> bool {
        self.pod(n)["spec"][list].as_array().unwrap().iter().any(|container| container["image"] == BAD)
    }

    /// Another container may be bad all the same.
    fn can_serve(&self, n: u64) -> bool {
        self.pod(n)["spec"]["containers"][usize::from(self.has_both_versions(n))]["image"] != BAD
    }

    fn up(&self) -> Vec<u64> {
        let runs = |(n, server): (&u64, &Server)| {
            let has_pod = self.world.snapshot.objects.contains_key(&Pod.named(format!("shop-{n}-0")));
            (has_pod && server.rounds_down == 0 && self.can_serve(*n)).then_some(*n)
        };
        self.servers.iter().filter_map(runs).collect()
    }

    /// Gives a new pod its volume, its containers and its postgres.
    fn furnish(&mut self, n: u64) {
        let name = format!("shop-{n}");
        let class =
            self.world.get(PersistentVolumeClaim, &name)["spec"]["storageClassName"].as_str().unwrap_or("plain");
        let bound = json!({"spec": {"storageClassName": class, "volumeName": "pv"}});
        self.claims(n).iter().for_each(|claim| self.world.edit(PersistentVolumeClaim, claim, bound.clone()));
        self.run_container(n, "initContainerStatuses", "agent");
        self.run_container(n, "containerStatuses", "postgres");
        self.launch(n);
    }

    fn claims(&self, n: u64) -> Vec<String> {
        let volumes = self.pod(n)["spec"]["volumes"].as_array().unwrap();
        volumes.iter().filter_map(|it| Some(it["persistentVolumeClaim"]["claimName"].as_str()?.to_owned())).collect()
    }

    fn run_container(&mut self, n: u64, list: &str, name: &str) {
        self.containers += 1;
        let is_bad = self.is_bad(n, if name == "agent" { "initContainers" } else { "containers" });
        let state = if is_bad { json!({"waiting": {"reason": "ImagePullBackOff"}}) } else { json!({"running": {}}) };
        let status =
            json!({"name": name, "image": "earlier", "containerID": self.containers.to_string(), "state": state});
        let old = (name == "postgres" && self.has_both_versions(n))
            .then(|| json!({"name": "old-postgres", "state": {"running": {}}}));
        let all: Vec<Value> = [status].into_iter().chain(old).collect();
        self.world.edit(Pod, &format!("shop-{n}-0"), json!({"status": {list: all}}));
    }

    fn launch(&mut self, n: u64) {
        let config = self.world.config();
        let fails = |tuning: &Tuning| tuning.parameters.values().any(|value| value == BAD);
        let tuning = [&config.tuning].into_iter().chain(&config.fallbacks).find(|it| !fails(it)).unwrap().clone();
        let refused = fails(&config.tuning).then_some(config.tuning.revision);
        let connections = connections(&tuning).max(self.floor(n));
        self.servers.insert(n, Server { tuning, connections, refused, rounds_down: 3 });
    }

    fn floor(&self, n: u64) -> u32 {
        self.servers.get(&self.primary()).filter(|_| n != self.primary()).map_or(0, |primary| primary.connections)
    }

    fn kubelet(&mut self) {
        self.world.finish_pulls();
        for n in self.ordinals(Pod) {
            let set = self.world.snapshot.objects.get(&StatefulSet.named(format!("shop-{n}")));
            let replaced = self.pod(n)["metadata"]["annotations"]["howdah.dev/replaced-container"].clone();
            if set.is_none_or(|set| set["spec"]["replicas"] == 0) {
                assert!(set.is_some() || !self.world.record().unwrap().voter_set.lists(MemberId(n)), "{n} still votes");
                self.story.push(format!("stop {n}"));
                self.world.remove(Pod, &format!("shop-{n}-0"));
                self.world.snapshot.answers.remove(&format!("shop-{n}"));
            } else if self.pod(n)["status"]["containerStatuses"][0]["containerID"] == replaced {
                self.story.push(format!("image {n}"));
                self.run_container(n, "containerStatuses", "postgres");
                self.launch(n);
            } else if self.pod(n)["status"]["initContainerStatuses"][0]["containerID"] == replaced {
                self.story.push(format!("agent {n}"));
                self.run_container(n, "initContainerStatuses", "agent");
            }
        }
        for n in self.ordinals(StatefulSet) {
            let name = format!("shop-{n}");
            if self.world.get(StatefulSet, &name)["spec"]["replicas"] == 1 && !self.ordinals(Pod).contains(&n) {
                self.story.push(format!("pod {n}"));
                self.world.start(n);
                if let Some(node) = self.nodes.get(&n) {
                    self.world.edit(Pod, &format!("{name}-0"), json!({"spec": {"nodeName": node}}));
                }
                self.furnish(n);
            }
        }
        for name in self.world.names(PersistentVolumeClaim).into_iter().map(|name| name.to_string()).collect::<Vec<_>>()
        {
            let size = &self.world.get(PersistentVolumeClaim, &name)["spec"]["resources"]["requests"];
            self.world.edit(PersistentVolumeClaim, &name, json!({"status": {"capacity": size}}));
        }
    }

    fn restart(&mut self, config: &AgentConfig) {
        let epoch = self.world.record().unwrap().epoch;
        for n in self.up() {
            if config.restart == Some(format!("shop-{n}@{epoch}")) && !self.loaded(n, config).pending.is_empty() {
                self.story.push(format!("restart {n}"));
                self.launch(n);
            }
        }
    }

    fn upgrade(&mut self) {
        let Some(record) = self.world.record().filter(|record| record.upgrading_into().is_some()) else { return };
        let version = record.upgrade.as_ref().unwrap().version;
        assert!(self.ordinals(Pod).into_iter().all(|n| self.has_both_versions(n)), "{:?}", self.story);
        if self.mishaps > 0 {
            self.mishaps -= 1;
            self.story.push("mishap".to_owned());
            return self.world.publish(&record.abandoned("shop-2: it restarted", false));
        }
        self.story.push(format!("upgrade {version}"));
        self.version = version;
        self.world.publish(&record.upgraded("7002".into()).unwrap());
    }

    fn has_both_versions(&self, n: u64) -> bool {
        self.pod(n)["spec"]["containers"][1]["name"] == "old-postgres"
    }

    fn vote(&mut self, config: &AgentConfig) {
        let (mut record, up): (Record, _) = (self.world.record().unwrap(), self.up());
        let request = &self.world.get(ConfigMap, "shop-leadership")["metadata"]["annotations"]["howdah.dev/switchover"];
        let candidate =
            request.as_str().and_then(|it| it.strip_suffix(&format!("@{}", record.epoch))?.strip_prefix("shop-"));
        if let Some(candidate) =
            candidate.map(|candidate| candidate.parse().unwrap()).filter(|candidate| up.contains(candidate))
        {
            let old = self.primary();
            self.story.push(format!("switchover {candidate}"));
            self.world.publish(&record.opened().won_by(member(candidate)));
            return self.launch(old);
        }
        let stays = |name: String| config.instances.contains_key(&name) && !config.leaving.contains(&name);
        let voters = up.iter().copied().filter(|n| stays(format!("shop-{n}"))).chain([self.primary()]).map(member);
        let mut claim = VoterSet::new(voters.collect(), 0);
        claim.copies = quorum_copies(config.quorum_size.unwrap()).min(claim.voters.len());
        if claim != record.voter_set && up.contains(&self.primary()) {
            record = record.with_voter_set(claim);
        }
        self.world.publish(&record);
    }

    fn loaded(&self, n: u64, config: &AgentConfig) -> Loaded {
        let server = &self.servers[&n];
        let tuning =
            if server.refused.as_ref() == Some(&config.tuning.revision) { &server.tuning } else { &config.tuning };
        let (wanted, buffers) = (connections(tuning), |it: &Tuning| it.parameters.get("shared_buffers").cloned());
        let mut pending = Vec::new();
        pending.extend((wanted.max(self.floor(n)) != server.connections).then(|| "max_connections".to_owned()));
        pending.extend((buffers(tuning) != buffers(&server.tuning)).then(|| "shared_buffers".to_owned()));
        let held = if n == self.primary() { server.connections } else { self.floor(n) };
        Loaded { revision: tuning.revision.clone(), pending, primary_first: wanted < held }
    }

    fn report(&mut self, config: &AgentConfig) {
        let (up, record, now) = (self.up(), self.world.record(), self.world.snapshot.now);
        for n in self.ordinals(Pod) {
            let (name, is_up, has_agent) = (format!("shop-{n}"), up.contains(&n), !self.is_bad(n, "initContainers"));
            let phase = if n == self.primary() { Phase::Serving } else { Phase::Streaming };
            let idle = if self.can_serve(n) { Phase::Waiting } else { self.stranded_phase };
            let refuses = self.servers[&n].refused.as_ref() == Some(&config.tuning.revision);
            let message = "spec.postgres.parameters: it does not start".to_owned();
            let problem = Problem { kind: ProblemKind::BadSpec.into(), message };
            let mut answer = crate::world::empty_answer();
            (answer.member, answer.has_data, answer.record) = (Some(MemberId(n)), true, record.clone());
            (answer.ready, answer.phase) = (is_up, if is_up { phase } else { idle });
            (answer.loaded, answer.problem) = (is_up.then(|| self.loaded(n, config)), refuses.then_some(problem));
            answer.postgres_version = Some(format!("{}.1", self.version));
            let task = UpgradeTask { stage: UpgradeTaskStage::Checked.into(), problem: self.objection.clone() };
            answer.upgrade_task = self.has_both_versions(n).then_some(task);
            self.world.snapshot.answers.remove(&name);
            self.world.snapshot.answers.extend(has_agent.then_some((name, answer)));
            let status = if is_up && has_agent && !self.is_bad(n, "containers") { "True" } else { "False" };
            if self.pod(n)["status"]["conditions"][0]["status"] != status {
                let ready = json!({"type": "Ready", "status": status, "lastTransitionTime": now});
                self.world.edit(Pod, &format!("shop-{n}-0"), json!({"status": {"conditions": [ready]}}));
            }
        }
    }
}
