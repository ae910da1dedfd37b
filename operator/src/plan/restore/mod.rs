//! Takes each PostgresRestore through its check. Nothing is changed until a Job has found the target in the repository.

pub mod in_place;
mod into;
pub mod repeats;
pub mod set_aside;

use std::collections::BTreeMap;

use howdah_contract::job::Task;
use howdah_contract::repository::{Goal, Target};
use howdah_contract::restore::Destination;
use howdah_crds::backup::BackupPhase;
use howdah_crds::restore::{RestorePhase, RestorePlan};
use howdah_crds::status::ConditionType;
use howdah_crds::text;
use jiff::Timestamp;
use serde_json::Value;

use super::jobs::Job;
use super::request::{Backup, Restore};
use super::{Event, Plan, Step};
use crate::kind::{Key, Kind};
use crate::objects::job;
use crate::snapshot::Snapshot;
use crate::view::View;

const CLUSTER_DELETED: &str = "The cluster was deleted before the restore was finished.";

/// Why a restore does not go on.
enum Halt {
    Wait(String),
    /// For good, and before anything has been changed.
    Refuse(String),
}

pub fn plan(view: &View, plan: &mut Plan) {
    let snapshot = view.snapshot;
    let (restores, failed) = (Restore::all(&snapshot.objects), &repeats::failed(view));
    plan.failed_restores.extend(failed.iter().filter(|it| !snapshot.status.failed_restores.contains(it)).cloned());
    for restore in restores.iter().filter(|restore| !restore.is_finished()) {
        let spec = &restore.object.spec;
        if snapshot.status.restore.iter().chain(&plan.restore).any(|current| current.uid == restore.request.uid()) {
            continue;
        }
        if spec.cluster != view.name() {
            plan.run(into::follow(view, restore));
        } else if let Some(step) = repeats::end(restore, failed, snapshot.now) {
            plan.run([step]);
        } else if restore.is_early() {
            let step = match advance(view, restore, plan) {
                Ok(()) => None,
                Err(Halt::Wait(why)) if restore.status.phase == RestorePhase::Checking => restore.request.say(&why),
                Err(Halt::Wait(why)) => restore.request.enter(RestorePhase::Pending, &why),
                Err(Halt::Refuse(why)) => fail(restore, &format!("{why} Nothing was changed."), snapshot.now),
            };
            plan.run(step);
        } else if spec.in_place.is_some() {
            plan.run(fail(restore, CLUSTER_DELETED, snapshot.now));
        }
    }
    for restore in restores.iter().filter(|restore| restore.object.spec.cluster == view.name()) {
        repeats::remember(restore, failed, plan);
    }
}

/// What the plan must not take for absent on the cache's word, and the clusters that restores are to make.
pub fn lookups(view: &View) -> Vec<Key> {
    let early = Restore::all(&view.snapshot.objects).into_iter().filter(Restore::is_early);
    let targets = early.filter(|it| it.object.spec.cluster == view.name()).filter_map(|it| it.object.spec.into);
    let current = view.snapshot.status.restore.as_ref().map(|current| Kind::PostgresRestore.named(&current.name));
    targets.map(|name| Kind::PostgresCluster.named(name)).chain(current).collect()
}

fn advance(view: &View, restore: &Restore, plan: &mut Plan) -> Result<(), Halt> {
    let (goal, destination) =
        howdah_contract::restore::check(&restore.object.spec).map_err(|flaws| Halt::Refuse(flaws.to_string()))?;
    let name = view.name();
    if let Destination::Into(target) = &destination
        && into::is_made(view.snapshot, restore, target)?
    {
        return Ok(());
    }
    if let Some(other) = view.snapshot.status.restore.as_ref().or(plan.restore.as_ref()) {
        return Err(Halt::Wait(format!("Waiting for the restore {} to finish.", other.name)));
    }
    if view.is_upgrading() {
        return Err(Halt::Wait("Waiting for the major upgrade to end.".to_owned()));
    }
    let Some(backup) = &view.settings.backup else {
        return Err(Halt::Wait(format!("The cluster {name} has no repository: set its spec.backup.repository.")));
    };
    let Some(incarnation) = view.incarnation() else {
        return Err(Halt::Wait(format!("Waiting for the cluster {name} to start: see its condition Ready.")));
    };
    match &destination {
        Destination::Into(_) => drop(into::spec(view, restore, &goal, None)?),
        Destination::InPlace { incarnation: named, .. } => in_place::admit(view, named, &incarnation)?,
    }
    let Some(found) = &restore.status.plan else {
        return check(view, restore, by_id(view.snapshot, goal)?, incarnation, plan);
    };
    let goal = Goal { incarnation: Some(found.incarnation.clone()), backup: Some(found.backup.clone()), ..goal };
    match destination {
        Destination::Into(target) => {
            let step = into::create(view, restore, &target, into::spec(view, restore, &goal, Some(found))?);
            plan.errands.push(restore.request.errand([step]));
        }
        Destination::InPlace { keep, .. } => {
            fits(found, view.volume_bytes(), "Expand one of the cluster's claims, or restore into a new cluster")?;
            has_version(view, found)?;
            plan.restore = Some(in_place::begin(view, restore, &backup.repository, goal, incarnation, keep)?);
        }
    }
    Ok(())
}

/// The repository may hold the backup of an earlier PostgresBackup of the same name.
fn by_id(snapshot: &Snapshot, mut goal: Goal) -> Result<Goal, Halt> {
    let target = if let Target::Backup(name) = &mut goal.target { Some(name) } else { None };
    for (field, name) in [("target.backup", target), ("fromBackup", goal.backup.as_mut())] {
        let Some(name) = name else { continue };
        let Some(backup) = Backup::all(&snapshot.objects).into_iter().find(|it| it.name() == name) else { continue };
        *name = match (backup.status.phase, backup.status.id) {
            (BackupPhase::Succeeded, Some(id)) => id,
            (BackupPhase::Pending | BackupPhase::Running, _) => {
                return Err(Halt::Wait(format!("Waiting for the backup {name}.")));
            }
            (BackupPhase::Succeeded | BackupPhase::Failed, _) => {
                return Err(Halt::Refuse(format!("The backup {name} failed. Name another in spec.{field}.")));
            }
        };
    }
    Ok(goal)
}

/// The check changes nothing, so a Job that has been deleted is simply made again.
fn check(view: &View, restore: &Restore, goal: Goal, incarnation: String, plan: &mut Plan) -> Result<(), Halt> {
    let (request, key) = (&restore.request, restore.request.job_key());
    let checking = request.enter(RestorePhase::Checking, &format!("The Job {} looks for the target.", key.name));
    let Some(job) = Job::find(view.snapshot, &key) else {
        let task = Task::PlanRestore { restore: request.key.name.clone(), goal, incarnation };
        let job = job::job(view, key, task, Some((request.key.kind, &request.json))).map(Step::create);
        plan.errands.push(request.errand(job.into_iter().chain(checking)));
        return Ok(());
    };
    if let Some(end) = job.end() {
        let last = restore.status.message.iter().filter(|message| !message.starts_with("The Job "));
        return Err(Halt::Refuse(last.fold(end, |end, last| format!("{end} Its last word: {last}"))));
    }
    plan.run(match job.obstacle() {
        Some(obstacle) => request.enter(RestorePhase::Checking, &obstacle),
        None => checking.filter(|_| restore.status.phase == RestorePhase::Pending),
    });
    Ok(())
}

fn fits(found: &RestorePlan, volume_bytes: u64, remedy: &str) -> Result<(), Halt> {
    let needed = found.needed_bytes.unsigned_abs();
    if needed <= volume_bytes {
        return Ok(());
    }
    let (needed, size) = (text::size(needed), text::size(volume_bytes));
    Err(Halt::Refuse(format!("The restore needs {needed}, and a volume has {size}. {remedy}.")))
}

fn has_version(view: &View, found: &RestorePlan) -> Result<(), Halt> {
    match view.major_version().filter(|version| *version != found.postgres_version.unsigned_abs()) {
        Some(version) => Err(Halt::Refuse(format!(
            "The backup is of PostgreSQL {}, and the cluster runs {version}. Restore into a new cluster, which gets \
             the version of the backup.",
            found.postgres_version
        ))),
        None => Ok(()),
    }
}

fn fail(restore: &Restore, message: &str, now: Timestamp) -> Option<Step> {
    let event = Event::warning("RestoreFailed", format!("The restore {} failed. {message}", restore.request.key.name));
    Some(restore.request.finish(RestorePhase::Failed, message, now)?.announced(event))
}

/// A sentence to append, if the check could not have the source archive.
fn caveat(restore: &Restore) -> Option<String> {
    // Any other target was found in the repository, so nothing before it is missing.
    let is_latest =
        howdah_contract::restore::check(&restore.object.spec).is_ok_and(|(goal, _)| goal.target == Target::Latest);
    restore.status.plan.as_ref()?.caveat.as_ref().filter(|_| is_latest).map(|caveat| format!(" {caveat}."))
}

fn succeed(restore: &Restore, message: &str, now: Timestamp) -> Option<Step> {
    let event = Event::normal("Restored", format!("The restore {} succeeded. {message}", restore.request.key.name));
    Some(restore.request.finish(RestorePhase::Succeeded, message, now)?.announced(event))
}

/// What the cluster's own status says of its way to a primary.
fn progress(snapshot: &Snapshot) -> String {
    let status = &snapshot.status;
    let stalled = status.condition(ConditionType::Stalled).filter(|_| status.is(ConditionType::Stalled));
    let ready = status.condition(ConditionType::Ready).filter(|_| !status.is(ConditionType::Ready));
    ready.into_iter().chain(stalled).map(|condition| condition.message.as_str()).collect::<Vec<_>>().join(" ")
}

/// `absence` says why the cluster `name` is not there to restore from.
pub fn without_cluster(objects: &BTreeMap<Key, Value>, name: &str, absence: &str, now: Timestamp, plan: &mut Plan) {
    for restore in Restore::all(objects).iter().filter(|restore| !restore.is_finished()) {
        let spec = &restore.object.spec;
        if restore.is_early() && spec.cluster == name {
            let advice = "To restore from a repository alone, create a cluster with spec.bootstrap.restore.";
            plan.run(restore.request.enter(RestorePhase::Pending, &format!("{absence} {advice}")));
        } else if !restore.is_early() && spec.into.as_ref().unwrap_or(&spec.cluster) == name {
            plan.run(fail(restore, CLUSTER_DELETED, now));
        }
    }
}
