//! A pass as the shell makes it: on a snapshot that goes stale, with answers lost, and cut short at any write.

use std::collections::BTreeMap;

use howdah_crds::backup_status::Stage;
use howdah_planner::decide::cleanup::Finalizer;
use howdah_planner::model::instances;
use howdah_planner::model::kind::{Key, Kind};
use howdah_planner::render::plan::{Step, Write};
use howdah_planner::{accept, plan, status};
use serde_json::{Value, json};

use super::{Actor, Milestone, Simulation, Violation};

impl Simulation {
    pub(super) fn act_as_operator(&mut self) {
        let mut snapshot = self.world.snapshot.clone();
        let asked: Vec<u64> = instances::candidates(&snapshot).iter().map(|instance| instance.ordinal as u64).collect();
        let heard: Vec<u64> = asked.into_iter().filter(|_| self.chance(0.95)).collect();
        snapshot.answers = heard.into_iter().filter_map(|n| Some((format!("shop-{n}"), self.answer(n)?))).collect();
        let environment = self.world.environment.clone();
        let verdict = accept(&snapshot, &environment);
        let plan = plan(&snapshot, verdict.view.as_ref());
        let status = status::status(&snapshot, &verdict, &plan);

        let mut writes_left = if self.chance(0.1) { self.pick(&[0, 1, 2, 3]) } else { None };
        let background = plan.background.into_iter().map(|writes| (writes.flush.is_some(), writes.steps));
        for (flushes, steps) in
            plan.chains.into_iter().chain([plan.with_permit]).map(|it| (false, it)).chain(background)
        {
            if steps.is_empty() || flushes && !self.flush() && !self.agents_lie {
                continue;
            }
            if self.chance(0.1) || flushes {
                self.act_as_agents();
            }
            for step in steps {
                if writes_left == Some(0) || !self.write(&snapshot.objects, step) {
                    break;
                }
                writes_left = writes_left.map(|left| left - 1);
            }
        }
        if writes_left.is_some() {
            return self.tell("the operator restarts");
        }
        let (before, after) = (snapshot.status.restore.as_ref(), status.restore.as_ref());
        if let Some(restore) = after.filter(|it| before.is_none_or(|before| before.stage != it.stage)) {
            self.tell(format!("{} is at {:?}", restore.name, restore.stage));
            if restore.stage == Stage::Stopping && self.finished_restores.contains(&restore.name) {
                self.violate(Violation::RestoreRanAgain);
            }
        }
        let restores = snapshot.objects.iter().filter(|(key, _)| key.kind == Kind::PostgresRestore);
        let finished = restores.filter(|(_, restore)| restore["status"]["finished"].is_string());
        self.finished_restores.extend(finished.map(|(key, _)| key.name.clone()));
        if let Some(warning) = &plan.last_warning {
            self.tell(&warning.note);
            self.reached.insert(Milestone::KeptVolumesAtDeletion);
        }
        self.world.snapshot.status = status;
        self.world.snapshot.has_finalizer = plan.finalizer.map_or(snapshot.has_finalizer, |it| it == Finalizer::Add);
    }

    /// Returns false if the write's precondition no longer holds.
    fn write(&mut self, seen: &BTreeMap<Key, Value>, Step { key, write, event }: Step) -> bool {
        let live = self.world.snapshot.objects.get(&key).cloned();
        let is_deletion = matches!(write, Write::Delete { .. });
        let needs_version = !is_deletion || key.kind == Kind::PersistentVolumeClaim;
        if if needs_version { live.as_ref() != seen.get(&key) } else { live.is_none() } {
            return false;
        }
        let verb = self.world.apply(&key, write);
        if is_deletion || key.kind == Kind::ConfigMap {
            self.tell(format!("operator: {verb} {key}"));
        }
        let ordinal = key.name.split('-').nth(1).and_then(|text| text.parse().ok()).filter(|_| is_deletion);
        match (key.kind, ordinal.and_then(|n| self.volumes.get_mut(&n)), live) {
            (Kind::PersistentVolumeClaim, Some(volume), Some(mut claim)) => {
                volume.claim_deleted_by = Some(Actor::Operator);
                claim["metadata"]["deletionTimestamp"] = json!(self.world.snapshot.now);
                self.world.snapshot.objects.insert(key, claim);
                self.reached.insert(match event.as_ref().map(|event| event.reason.as_str()) {
                    _ if self.world.snapshot.deletion.is_some() => Milestone::DeletedWithVolumes,
                    Some("OldVolumeDeleted") => Milestone::OldVolumeExpired,
                    Some(_) => Milestone::InstanceRemoved,
                    None => Milestone::WentBack,
                });
            }
            (Kind::Pod, Some(volume), _) => {
                // The pod was all that kept it.
                volume.claim_deleted_by = volume.claim_deleted_by.map(|_| Actor::Operator);
                self.agents.retain(|n, _| Some(*n) != ordinal);
            }
            _ => {}
        }
        self.check();
        true
    }
}
