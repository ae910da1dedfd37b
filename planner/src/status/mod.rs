//! The status and its conditions, the events that their changes call for, and when to look again.
//!
//! The sentences are for people. Code that must know what a condition means reads its [reason](crate::model::reason).

mod backup;
mod connections;
mod detached;
mod disks;
pub mod events;
mod finding;
mod health;
mod holdings;
mod instance;
pub mod left_alone;
mod ready;
mod replica;
pub mod requeue;
mod slots;
mod stalls;
mod tolerance;

use howdah_crds::backup_status::Stage;
use howdah_crds::status::{ConditionType, InstanceStatus, PostgresClusterStatus};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use self::finding::Finding;
use crate::decide::accept::Verdict;
use crate::decide::memory::Memory;
use crate::decide::stall::StallReason;
use crate::model::index::Index;
use crate::model::instance::Instance;
use crate::model::labels;
use crate::model::obstacle::last_oom_kill;
use crate::model::reason::Reason;
use crate::model::snapshot::Snapshot;
use crate::model::view::View;
use crate::render::plan::Plan;

pub fn status(snapshot: &Snapshot, verdict: &Verdict, plan: &Plan) -> PostgresClusterStatus {
    let view = verdict.view.as_ref();
    let mut status = remembering(snapshot.status.clone(), plan.memory.clone());
    status.observed_generation = snapshot.generation;
    status.selector = Some(labels::select_instances_as_text(&snapshot.name));
    status.accepted_spec = verdict.spec.clone();
    status.dead_letter = plan.stalls.iter().any(|stall| stall.reason == StallReason::KeepsFailing);
    let (backups, [archiving, backed_up]) = backup::report(view, plan);
    status.backup = backups;

    let [ready, healthy, tolerant] = match view.zip(plan.readiness.as_ref()) {
        Some((view, readiness)) => {
            describe(view, &plan.memory, &mut status);
            let ready = ready::finding(view, readiness);
            let healthy = health::healthy(view, &ready, verdict.refusal.as_ref(), plan);
            [ready, healthy, tolerance::fault_tolerant(view, readiness)]
        }
        None => [(); 3].map(|()| Finding::no(Reason::NotStarted, "The spec was refused: see the condition Stalled.")),
    };
    let stalled = stalls::finding(verdict, plan);
    let reconciling = health::reconciling(snapshot, verdict, plan, &healthy, &stalled);
    let findings = [
        (ConditionType::Ready, Some(ready)),
        (ConditionType::Healthy, Some(healthy)),
        (ConditionType::FaultTolerant, Some(tolerant)),
        (ConditionType::SlotsAtRisk, Some(view.map_or(Finding::no(Reason::NoneAtRisk, ""), slots::at_risk))),
        (ConditionType::SizeIgnored, Some(disks::size_ignored(view))),
        (ConditionType::DiskLow, Some(disks::low(view))),
        (ConditionType::ConnectionsExhausted, Some(connections::exhausted(view))),
        (ConditionType::Archiving, Some(archiving)),
        (ConditionType::BackedUp, Some(backed_up)),
        (ConditionType::Reconciling, Some(reconciling)),
        (ConditionType::Stalled, Some(stalled)),
        (ConditionType::Replica, view.and_then(replica::condition)),
        (ConditionType::Detached, view.and_then(detached::condition)),
    ];
    let condition = |(kind, finding): (_, Option<Finding>)| {
        Some(finding?.condition(kind, &snapshot.status, snapshot.generation, snapshot.now))
    };
    status.conditions = findings.into_iter().filter_map(condition).collect();
    status
}

fn remembering(status: PostgresClusterStatus, memory: Memory) -> PostgresClusterStatus {
    PostgresClusterStatus {
        established: memory.established,
        image: memory.image,
        agent_image: memory.agent_image,
        former_images: memory.former_images,
        former_parameters: memory.former_parameters,
        run_as_user: memory.run_as_user,
        logical_wal: memory.logical_wal,
        provisioned: memory.provisioned,
        switchover_epoch: memory.switchover_epoch,
        switchover_since: memory.switchover_since,
        hibernating_since: memory.hibernating_since,
        spread_retry_at: memory.spread_retry_at,
        pull_retry_at: memory.pull_retry_at,
        restore: memory.restore,
        failed_restores: memory.failed_restores,
        retired_below: memory.retired_below,
        cleanup_started: memory.cleanup_started,
        ..status
    }
}

fn describe(view: &View, memory: &Memory, status: &mut PostgresClusterStatus) {
    status.durability = Some(view.settings.durability);
    status.postgres_version = view.leadership.major_version.and_then(|version| version.try_into().ok());
    if let Some(restore) = view.snapshot.status.restore.as_ref().filter(|restore| restore.stage != Stage::Opening) {
        (status.primary, status.incarnation) = (None, Some(restore.old_incarnation.clone()));
    }
    if let Some(record) = &view.leadership.record {
        status.primary = view.instances.primary().map(|primary| primary.name.clone());
        status.epoch = record.epoch.0.try_into().ok();
        status.forced_epoch = record.forced.and_then(|epoch| epoch.0.try_into().ok());
        status.incarnation = view.leadership.incarnation.clone();
        status.system_id = record.system_id.as_ref().map(ToString::to_string).or(status.system_id.take());
    }
    let current = || view.instances.current.iter();
    status.replicas = current().map(|instance| i32::from(instance.pod.is_some())).sum();
    status.ready_instances =
        current().map(|instance| i32::from(instance.answer.is_some_and(|answer| answer.ready))).sum();
    let mut all: Vec<_> = view.instances.all().collect();
    all.sort_by_key(|instance| (Index::of(instance.ordinal), instance.ordinal));
    let entry = |instance: &&Instance| {
        let precedes = |other: &&&Instance| {
            Index::of(other.ordinal) == Index::of(instance.ordinal) && other.ordinal < instance.ordinal
        };
        InstanceStatus {
            name: instance.name.clone(),
            role: instance.role,
            phase: instance.phase(),
            voter: instance.is_voter,
            node: instance.last_node.clone(),
            lost_since: instance.lost_since.map(Time),
            passed_over: memory.passed_over.contains(&instance.name),
            disk_full: instance.is_full(),
            oom_killed_at: last_oom_kill(instance).map(|(time, _)| time.clone()),
            replaces: all.iter().find(precedes).map(|old| old.name.clone()),
            postgres_version: instance.answer.and_then(|answer| answer.postgres_version.clone()),
            pending_restart: instance.pending_restart().to_vec(),
            progress: instance.answer.and_then(|answer| answer.progress.clone()),
        }
    };
    status.instances = all.iter().map(entry).collect();
}
