//! Holds a snapshot, applies plans to it, and lets a test play Kubernetes and the agents.

use howdah_crds::status::{ConditionType, Phase, PostgresClusterStatus};
use howdah_planner::decide::cleanup::Finalizer;
use howdah_planner::model::answer::Answer;
use howdah_planner::model::environment::Environment;
use howdah_planner::model::kind::{Key, Kind};
use howdah_planner::model::labels::STAMP_ANNOTATION;
use howdah_planner::model::random::Random;
use howdah_planner::model::snapshot::Snapshot;
use howdah_planner::render::patch::stamp;
use howdah_planner::render::plan::{Step, Write};
use howdah_planner::template::merge::merge;
use howdah_planner::{accept, plan, status};
use howdah_quorum::{Member, MemberId, Record, VoterSet};
use serde_json::{Value, json};

pub use howdah_planner::template::merge::patch as merge_patch;

#[derive(Clone)]
pub struct World {
    pub snapshot: Snapshot,
    pub environment: Environment,
    /// The operator dies after this many writes of a pass, and so does not write the cluster's status.
    pub writes_left: Option<usize>,
    pub flushes: usize,
    /// No flush works.
    pub bucket_is_down: bool,
    /// A quota allows no more of these.
    pub refused: Option<Kind>,
}

pub fn member(ordinal: u64) -> Member {
    Member { instance: format!("shop-{ordinal}").as_str().into(), id: MemberId(ordinal) }
}

pub fn empty_answer() -> Answer {
    Answer {
        source_trouble: None,
        member: None,
        has_data: false,
        returned: None,
        final_flush: None,
        record: None,
        record_is_newer: false,
        phase: Phase::Waiting,
        ready: false,
        exhausted_connections: None,
        problem: None,
        postgres_version: None,
        logical_slots: vec![],
        archive: None,
        detached: None,
        progress: None,
        loaded: None,
        data_version: None,
        upgrade_task: None,
        provisioned: None,
        volumes: vec![],
    }
}

impl World {
    /// The five-line cluster with these fields added, just created.
    pub fn new(fields: Value) -> Self {
        howdah_proto::install_crypto();
        let snapshot = Snapshot {
            now: "2030-01-01T00:00:00Z".parse().unwrap(),
            random: &Dice,
            name: "shop".into(),
            namespace: "sales".into(),
            uid: "uid".into(),
            generation: Some(1),
            spec: serde_json::from_value(json!({"storage": {"size": "10Gi"}})).unwrap(),
            status: PostgresClusterStatus::default(),
            objects: [].into(),
            answers: [].into(),
            warnings: [].into(),
            zones: [].into(),
            lost_nodes: [].into(),
            replacement_permits_taken: 0,
            agent_permits_taken: 0,
            cordoned_nodes: [].into(),
            expandable_classes: [].into(),
            platform: Default::default(),
            sees_backups: true,
            names_with_volumes: [].into(),
            endpoints: None,
            slices: [].into(),
            named_addresses: None,
            made_by: None,
            has_finalizer: false,
            deletion: None,
        };
        let environment = Environment {
            agent_image: "howdah:1".into(),
            postgres_image: "postgres:18".into(),
            major_images: [(16, "postgres:16".into()), (17, "postgres:17".into())].into(),
            pooler_image: "pgbouncer:1".into(),
            namespace: Some("howdah-system".into()),
            cluster_domain: Some("corp.example".into()),
        };
        let mut world =
            Self { snapshot, environment, writes_left: None, flushes: 0, bucket_is_down: false, refused: None };
        world.edit_spec(fields);
        world
    }

    /// Every pod runs, and no volume has data.
    pub fn started(instances: u64) -> Self {
        Self::started_with(instances, json!({}))
    }

    fn started_with(instances: u64, fields: Value) -> Self {
        let mut world = Self::new(json!({"instances": instances}));
        world.edit_spec(fields);
        world.settle();
        (1..=instances).for_each(|ordinal| world.start(ordinal));
        world
    }

    /// Led by shop-1.
    pub fn healthy(instances: u64) -> Self {
        Self::healthy_with(instances, json!({}))
    }

    pub fn healthy_with(instances: u64, fields: Value) -> Self {
        let mut world = Self::started_with(instances, fields);
        world.settle();
        let copies = if instances == 1 { 1 } else { instances.div_ceil(2).max(2) as usize };
        let voter_set = VoterSet::new((1..=instances).map(member).collect(), copies);
        let record = world.record().unwrap().founded(member(1), "7001".into()).with_voter_set(voter_set);
        for ordinal in 1..=instances {
            let answer = world.answer(ordinal);
            (answer.member, answer.has_data, answer.ready) = (Some(MemberId(ordinal)), true, true);
            answer.phase = if ordinal == 1 { Phase::Serving } else { Phase::Streaming };
        }
        world.publish(&record);
        world.settle();
        assert!(world.snapshot.status.is(ConditionType::Healthy), "{:?}", world.snapshot.status);
        world
    }

    /// Returns the writes, such as "create Secret shop-ca".
    pub fn pass(&mut self) -> Vec<String> {
        let verdict = accept(&self.snapshot, &self.environment);
        let mut plan = plan(&self.snapshot, verdict.view.as_ref());
        let (mut chains, mut with_permit) = (std::mem::take(&mut plan.chains), std::mem::take(&mut plan.with_permit));
        for chain in chains.iter_mut().chain([&mut with_permit]) {
            let is_refused = |it: &Step| Some(it.key.kind) == self.refused && matches!(it.write, Write::Create(_));
            if let Some(index) = chain.iter().position(is_refused) {
                assert!(plan.forgo(&chain[index].key, self.snapshot.now), "{} is refused", chain[index].key);
                chain.truncate(index);
            }
        }
        let status = status::status(&self.snapshot, &verdict, &plan);
        self.flushes += plan.background.iter().filter(|writes| writes.flush.is_some()).count();
        let background = plan.background.into_iter().filter(|writes| writes.flush.is_none() || !self.bucket_is_down);
        let background: Vec<_> = background.flat_map(|writes| writes.steps).collect();
        let steps = chains.into_iter().flatten().chain(with_permit).chain(background);
        let steps = steps.take(self.writes_left.unwrap_or(usize::MAX));
        let writes: Vec<String> =
            steps.map(|step| format!("{} {}", self.apply(&step.key, step.write), step.key)).collect();
        if self.writes_left.is_none() {
            self.snapshot.status = status;
            self.snapshot.has_finalizer = plan.finalizer.map_or(self.snapshot.has_finalizer, |it| it == Finalizer::Add);
        }
        writes
    }

    pub fn apply(&mut self, key: &Key, write: Write) -> &'static str {
        let objects = &mut self.snapshot.objects;
        match write {
            Write::Create(mut object) => {
                let mut metadata = json!({"generation": 1, "resourceVersion": "1", "uid": key.to_string()});
                if Kind::FOR_BACKUPS.contains(&key.kind) {
                    metadata["creationTimestamp"] = json!(self.snapshot.now);
                }
                merge_patch(&mut object, &json!({"metadata": metadata}));
                assert!(objects.insert(key.clone(), object).is_none());
                "create"
            }
            Write::Patch(patch) => {
                assert!(patch["metadata"]["resourceVersion"].is_string() || key.kind == Kind::Pod);
                merge_patch(objects.get_mut(key).unwrap(), &patch);
                "patch"
            }
            Write::Strategic(mut patch) => {
                let (pod, spec) = (objects.get_mut(key).unwrap(), patch["spec"].take());
                assert_eq!(patch["metadata"]["resourceVersion"], pod["metadata"]["resourceVersion"]);
                merge(pod, &json!({"spec": spec}));
                merge_patch(&mut pod["metadata"], &patch["metadata"]);
                "swap"
            }
            Write::Status(patch) => {
                assert!(patch["metadata"]["resourceVersion"].is_string());
                merge_patch(objects.get_mut(key).unwrap(), &patch);
                "status"
            }
            Write::Reset { mut object, digest } => {
                let generation = object["metadata"]["generation"].as_i64().unwrap() + 1;
                object["metadata"]["generation"] = generation.into();
                object["metadata"]["annotations"][STAMP_ANNOTATION] = stamp(&digest, generation).into();
                object["status"] = json!({"observedGeneration": generation, "updateRevision": digest});
                objects.insert(key.clone(), object);
                "reset"
            }
            Write::Delete { .. } => {
                objects.remove(key).unwrap();
                if key.kind == Kind::Pod {
                    self.snapshot.answers.remove(key.name.trim_end_matches("-0"));
                }
                "delete"
            }
        }
    }

    /// All the writes until a pass makes none.
    pub fn settle(&mut self) -> Vec<String> {
        let mut writes = Vec::new();
        for _ in 0..6 {
            match self.pass() {
                more if more.is_empty() => return writes,
                more => writes.extend(more),
            }
        }
        panic!("the operator never rests: {writes:?}")
    }

    /// Binds the claim and runs the pod, whose agent finds an empty volume.
    pub fn start(&mut self, ordinal: u64) {
        let name = format!("shop-{ordinal}");
        self.edit(Kind::PersistentVolumeClaim, &name, json!({"spec": {"volumeName": "pv"}}));
        let set = self.get(Kind::StatefulSet, &name).clone();
        let revision = set["metadata"]["annotations"][STAMP_ANNOTATION].as_str().unwrap().split('/').next();
        let observed = json!({"observedGeneration": set["metadata"]["generation"], "updateRevision": revision});
        self.edit(Kind::StatefulSet, &name, json!({"status": observed}));
        let running = |name| json!([{"name": name, "state": {"running": {}}}]);
        let mut pod = set["spec"]["template"].clone();
        let scheduled = json!({
            "metadata": {"name": format!("{name}-0"), "resourceVersion": "1", "labels": {"controller-revision-hash": revision}},
            "spec": {"nodeName": format!("node-{ordinal}")},
            "status": {
                "conditions": [{"type": "Ready", "status": "True"}],
                "initContainerStatuses": running("agent"), "containerStatuses": running("postgres"),
            },
        });
        merge_patch(&mut pod, &scheduled);
        self.snapshot.objects.insert(Kind::Pod.named(format!("{name}-0")), pod);
        self.snapshot.answers.insert(name, empty_answer());
    }

    /// Gives the instance a new pod, for which the scheduler finds no node.
    pub fn unschedule(&mut self, ordinal: u64) {
        let (name, now) = (format!("shop-{ordinal}"), self.snapshot.now);
        let mut pod = self.get(Kind::StatefulSet, &name)["spec"]["template"].clone();
        let message = "0/3 nodes are available: 3 Insufficient cpu.";
        let refused = json!({"type": "PodScheduled", "status": "False", "message": message, "lastTransitionTime": now});
        let revision = &self.get(Kind::StatefulSet, &name)["status"]["updateRevision"];
        let metadata = json!({"creationTimestamp": now, "labels": {"controller-revision-hash": revision}});
        merge_patch(&mut pod, &json!({"metadata": metadata, "status": {"conditions": [refused]}}));
        self.snapshot.objects.insert(Kind::Pod.named(format!("{name}-0")), pod);
        self.snapshot.answers.remove(&name);
    }

    /// Stores the record, and lets every agent see it.
    pub fn publish(&mut self, record: &Record) {
        self.edit(Kind::ConfigMap, "shop-leadership", json!({"data": {"record": record.to_json()}}));
        self.snapshot.answers.values_mut().for_each(|answer| answer.record = Some(record.clone()));
    }

    pub fn record(&self) -> Option<Record> {
        self.snapshot.record()?.ok()
    }

    pub fn answer(&mut self, ordinal: u64) -> &mut Answer {
        self.snapshot.answers.get_mut(&format!("shop-{ordinal}")).unwrap()
    }

    pub fn silence(&mut self, ordinal: u64) -> Answer {
        self.snapshot.answers.remove(&format!("shop-{ordinal}")).unwrap()
    }

    pub fn get(&self, kind: Kind, name: &str) -> &Value {
        &self.snapshot.objects[&kind.named(name)]
    }

    pub fn edit(&mut self, kind: Kind, name: &str, patch: Value) {
        merge_patch(self.snapshot.objects.get_mut(&kind.named(name)).unwrap(), &patch);
    }

    pub fn remove(&mut self, kind: Kind, name: &str) {
        self.snapshot.objects.remove(&kind.named(name)).unwrap();
    }

    pub fn edit_spec(&mut self, patch: Value) {
        let mut spec = json!(self.snapshot.spec);
        merge_patch(&mut spec, &patch);
        self.snapshot.generation = self.snapshot.generation.map(|generation| generation + 1);
        self.snapshot.spec = serde_json::from_value(spec).unwrap();
    }

    /// Deletes the cluster, with all that it owns, and creates it again.
    pub fn recreate(&mut self) {
        self.snapshot.objects.retain(|key, it| key.kind != Kind::Pod && it["metadata"]["ownerReferences"].is_null());
        self.snapshot.answers.clear();
        self.snapshot.status = PostgresClusterStatus::default();
        self.snapshot.uid = "second".into();
    }

    /// `expected` is the status and the reason, such as "True Serving".
    #[track_caller]
    pub fn expect(&self, kind: ConditionType, expected: &str, words: &str) {
        let condition = self.snapshot.status.condition(kind).unwrap();
        assert_eq!(format!("{} {}", condition.status, condition.reason), expected, "{}", condition.message);
        assert!(condition.message.contains(words), "{}", condition.message);
    }
}

pub const NOTHING: [&str; 0] = [];

struct Dice;

impl Random for Dice {
    fn number(&self) -> u64 {
        rand::random()
    }

    fn password(&self) -> String {
        format!("{:032x}", rand::random::<u128>())
    }

    fn key(&self) -> Result<rcgen::KeyPair, rcgen::Error> {
        rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
    }
}
