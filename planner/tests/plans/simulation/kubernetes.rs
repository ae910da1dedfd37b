//! The controllers, the kubelets and the Jobs.

use howdah_contract::job::Task;
use howdah_planner::model::kind::Kind::*;
use howdah_planner::model::snapshot::Deletion;
use serde_json::{Value, json};

use super::{Agent, Simulation};
use crate::stage::job_config;

impl Simulation {
    pub(super) fn act_as_kubernetes(&mut self) {
        self.collect_garbage();
        let objects = &self.world.snapshot.objects;
        let is_wanted = |n: &u64| {
            objects.get(&StatefulSet.named(format!("shop-{n}"))).is_some_and(|it| it["spec"]["replicas"] == 1)
        };
        let wanted: Vec<u64> = self.ordinals(StatefulSet).into_iter().filter(is_wanted).collect();
        for n in self.ordinals(Pod) {
            if !wanted.contains(&n) && self.chance(0.7) {
                self.end_pod(n);
            }
        }
        let pods = self.ordinals(Pod);
        for n in self.ordinals(PersistentVolumeClaim).into_iter().filter(|n| !pods.contains(n)) {
            let name = format!("shop-{n}");
            if !self.world.get(PersistentVolumeClaim, &name)["metadata"]["deletionTimestamp"].is_null() {
                self.world.remove(PersistentVolumeClaim, &name);
                self.volumes.remove(&n);
                self.forgive();
            } else if wanted.contains(&n) && self.chance(0.7) {
                self.tell(format!("{name} starts"));
                self.world.start(n);
                self.world.edit(Pod, &format!("{name}-0"), json!({"status": {"podIP": "192.0.2.1"}}));
                self.volumes.entry(n).or_default();
                self.agents.insert(n, Agent::default());
            }
        }
        self.world.names(Job).into_iter().for_each(|job| self.run_job(&job));
    }

    pub(super) fn end_pod(&mut self, n: u64) {
        self.tell(format!("shop-{n} stops"));
        self.world.remove(Pod, &format!("shop-{n}-0"));
        self.agents.remove(&n);
    }

    /// A cluster that is gone is applied again at once.
    fn collect_garbage(&mut self) {
        let snapshot = &mut self.world.snapshot;
        let is_kept = |object: &Value| object["metadata"]["ownerReferences"].is_null();
        match snapshot.deletion {
            Some(_) if !snapshot.has_finalizer => {
                self.tell("the cluster is gone, and is created again");
                self.world.recreate();
                self.agents.clear();
                (self.world.snapshot.deletion, self.world.snapshot.uid) = (None, self.unique().to_string());
            }
            Some(Deletion::Foreground) if snapshot.objects.iter().any(|(key, it)| key.kind == Pod || !is_kept(it)) => {
                snapshot.objects.retain(|_, object| is_kept(object));
            }
            Some(Deletion::Foreground) => snapshot.deletion = Some(Deletion::Alone),
            _ => {}
        }
    }

    fn run_job(&mut self, name: &str) {
        let job = self.world.get(Job, name);
        if !job["status"].is_null() {
            return;
        }
        match job_config(job).task {
            Task::PlanRestore { restore, incarnation, .. } if self.world.names(PostgresRestore).contains(&restore) => {
                self.flush();
                let plan = json!({"incarnation": incarnation, "backup": "b1", "postgresVersion": 18, "neededBytes": 1});
                self.world.edit(PostgresRestore, &restore, json!({"status": {"plan": plan}}));
            }
            Task::Purge { .. } if self.bucket_is_up => {
                self.tell("the backups are purged");
                self.archive.clear();
                self.owed.clear();
            }
            _ => return,
        }
        self.world.end_job(name, "Complete");
    }
}
