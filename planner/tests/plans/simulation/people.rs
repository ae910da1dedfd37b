//! What people do to a cluster, and what befalls it.

use howdah_crds::status::PostgresClusterStatus;
use howdah_planner::model::kind::Kind::*;
use howdah_planner::model::snapshot::Deletion;
use rand::Rng;
use serde_json::{Value, json};

use super::{Actor, Simulation, Volume};
use crate::restores::{ask, in_place};

pub(super) const ACCEPT_LOSS: &str = "howdah.dev/accept-loss";

impl Simulation {
    pub(super) fn act_as_people(&mut self) {
        let is_deleted = self.world.snapshot.deletion.is_some();
        let is_restoring = self.world.snapshot.status.restore.is_some();
        let pod = self.pick(&self.ordinals(Pod));
        let restores = self.world.names(PostgresRestore);
        let restore = self.world.snapshot.status.restore.as_ref().map(|it| it.name.clone());
        let restore = restore.filter(|name| restores.contains(name)).or_else(|| self.pick(&restores));
        match (self.rng.random_range(0..32), pod, restore) {
            (0..=3, ..) => {
                self.bucket_is_up ^= true;
                self.tell(format!("the bucket is up: {}", self.bucket_is_up));
            }
            (4..=7, Some(n), _) => self.end_pod(n),
            (8..=11, ..) => {
                let seconds = self.pick(&[90, 1000, 100_000]).unwrap();
                self.tell(format!("{seconds} s pass"));
                self.world.wait(seconds);
            }
            (12, Some(n), _) => {
                self.tell(format!("shop-{n} loses its disk"));
                self.end_pod(n);
                self.volumes
                    .entry(n)
                    .and_modify(|it| *it = Volume { claim_deleted_by: it.claim_deleted_by, ..Volume::default() });
                self.forgive();
            }
            (13, Some(n), _) => {
                self.tell(format!("the claim shop-{n} is deleted"));
                let deleted = json!({"metadata": {"deletionTimestamp": self.world.snapshot.now}});
                self.world.edit(PersistentVolumeClaim, &format!("shop-{n}"), deleted);
                self.volumes.entry(n).and_modify(|it| _ = it.claim_deleted_by.get_or_insert(Actor::Person));
            }
            (14 | 15, ..) => {
                self.tell("the record's ConfigMap is deleted");
                self.world.snapshot.objects.remove(&ConfigMap.named("shop-leadership"));
            }
            _ if is_deleted => {}
            (16, ..) => self.apply_anew(),
            (17 | 18, ..) => {
                let deletion = self.pick(&[Deletion::Alone, Deletion::Alone, Deletion::Foreground]);
                self.tell(format!("the cluster is deleted: {deletion:?}"));
                self.world.snapshot.deletion = deletion;
            }
            (19..=21, ..) => {
                let (instances, class) = (self.rng.random_range(1..=3), self.pick(&["fast", "slow"]));
                let edits = [
                    json!({"instances": instances}),
                    json!({"instances": instances, "storage": {"className": class}}),
                    json!({"hibernate": !self.world.snapshot.spec.hibernate}),
                    json!({"hibernate": false}),
                ];
                let edit = self.pick(&edits).unwrap();
                self.tell(format!("the spec gets {edit}"));
                self.world.edit_spec(edit);
            }
            (22 | 23, _, Some(name)) => {
                self.tell(format!("{name} is deleted"));
                self.world.remove(PostgresRestore, &name);
            }
            (24, _, Some(name)) => {
                self.tell(format!("{name} may do without commits"));
                self.world.edit(PostgresRestore, &name, json!({"metadata": {"annotations": {ACCEPT_LOSS: "true"}}}));
            }
            (25, _, Some(name)) => {
                self.tell(format!("{name} is applied anew from Git"));
                let spec = self.world.get(PostgresRestore, &name)["spec"].clone();
                self.world.add(PostgresRestore, &name, json!({"spec": spec}));
            }
            _ if is_restoring || self.world.snapshot.status.incarnation.is_none() => {}
            _ => {
                let (name, mut fields) = (format!("restore-{}", self.unique()), in_place(&self.world));
                fields["inPlace"]["keepOldVolumes"] = self.pick(&["0s", "10m"]).into();
                if self.chance(0.6) {
                    fields["target"] = Value::Null;
                }
                self.tell(format!("{name} is asked for: {fields}"));
                ask(&mut self.world, &name, fields);
            }
        }
    }

    /// As Velero does it: the resources keep their annotations, and lose their UIDs and their status.
    fn apply_anew(&mut self) {
        self.tell("the resources are applied anew");
        self.world.snapshot.status = PostgresClusterStatus::default();
        // Of one that has lost its annotations too, as by coming from Git, no trace is left.
        let objects = &self.world.snapshot.objects;
        let is_marked = |restore: &Value| restore["metadata"]["annotations"]["howdah.dev/original"].is_string();
        self.finished_restores.retain(|name| objects.get(&PostgresRestore.named(name)).is_some_and(is_marked));
        for name in self.world.names(PostgresRestore) {
            let mut restore = self.world.get(PostgresRestore, &name).clone();
            restore["status"] = Value::Null;
            self.world.add(PostgresRestore, &name, restore);
        }
    }
}
