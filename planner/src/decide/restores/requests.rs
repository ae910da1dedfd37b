//! Takes each PostgresRestore through its check.

use howdah_contract::job::Task;
use howdah_contract::repository::{Goal, Target};
use howdah_contract::restore::{self, Destination};
use howdah_crds::PostgresClusterSpec;
use howdah_crds::backup::BackupPhase;
use howdah_crds::backup_status::InPlaceStatus;
use howdah_crds::restore::RestorePlan;
use howdah_crds::status::ConditionType;

use super::halt::{Halt, fits};
use super::repeats::{self, Repeat};
use super::{in_place, into};
use crate::model::bootstrap;
use crate::model::job::{Ending, Holdup, Job};
use crate::model::request::{Backup, Restore};
use crate::model::snapshot::Snapshot;
use crate::model::view::View;

pub struct Action {
    pub restore: Restore,
    pub step: RestoreStep,
}

pub enum RestoreStep {
    Wait(String),
    Refuse(String),
    /// Starts the Job that looks for the target. That changes nothing, so one that was deleted is simply made again.
    Check(Task),
    Checking(Option<Holdup>),
    CheckEnded(Ending),
    Create {
        name: String,
        spec: Box<PostgresClusterSpec>,
    },
    /// The next three are for the cluster that `spec.into` names.
    Restoring,
    Restored,
    CannotFound(String),
    ClusterDeleted,
    Repeated(Repeat),
    /// Leaves the marks by which a copy of it is known.
    Mark,
}

/// `in_place` is the next `status.restore`, which a restore may begin. `failed` gets what `status.failedRestores` lacks.
pub fn decide(view: &View, in_place: &mut Option<InPlaceStatus>, failed: &mut Vec<String>) -> Vec<Action> {
    let snapshot = view.snapshot;
    let (restores, known, mut actions) = (Restore::all(&snapshot.objects), repeats::failed(view), Vec::new());
    failed.extend(known.iter().filter(|digest| !snapshot.status.failed_restores.contains(digest)).cloned());
    for restore in restores.iter().filter(|restore| !restore.is_finished()) {
        let step =
            if snapshot.status.restore.iter().chain(&*in_place).any(|current| current.uid == restore.request.uid()) {
                None
            } else if restore.spec.cluster != view.name() {
                follow(view, restore)
            } else if !restore.is_early() {
                restore.spec.in_place.is_some().then_some(RestoreStep::ClusterDeleted)
            } else if let Some(repeat) = repeats::recognise(restore, &known) {
                Some(RestoreStep::Repeated(repeat))
            } else {
                advance(view, restore, in_place).unwrap_or_else(|halt| match halt {
                    Halt::Wait(why) => Some(RestoreStep::Wait(why)),
                    Halt::Refuse(why) => Some(RestoreStep::Refuse(why)),
                })
            };
        actions.extend(step.map(|step| Action { restore: restore.clone(), step }));
    }
    for restore in restores.into_iter().filter(|restore| restore.spec.cluster == view.name()) {
        failed.extend(repeats::failure(&restore).filter(|digest| !known.contains(digest)));
        actions.extend((!repeats::is_copy(&restore)).then_some(Action { restore, step: RestoreStep::Mark }));
    }
    actions
}

/// `view` is of the cluster that `spec.into` names.
fn follow(view: &View, restore: &Restore) -> Option<RestoreStep> {
    let snapshot = view.snapshot;
    if snapshot.made_by.as_deref() != Some(restore.request.uid()) {
        (!restore.is_early()).then_some(RestoreStep::ClusterDeleted)
    } else if snapshot.status.established || snapshot.status.is(ConditionType::Ready) {
        Some(RestoreStep::Restored)
    } else {
        Some(
            bootstrap::failure(view)
                .map_or(RestoreStep::Restoring, |problem| RestoreStep::CannotFound(problem.message.clone())),
        )
    }
}

fn advance(view: &View, restore: &Restore, in_place: &mut Option<InPlaceStatus>) -> Result<Option<RestoreStep>, Halt> {
    let (goal, destination) = restore::check(&restore.spec).map_err(|flaws| Halt::Refuse(flaws.to_string()))?;
    let name = view.name();
    if let Destination::Into(target) = &destination
        && into::is_made(view.snapshot, restore, target)?
    {
        return Ok(None);
    }
    if let Some(other) = view.snapshot.status.restore.as_ref().or(in_place.as_ref()) {
        return Err(Halt::Wait(format!("Waiting for the restore {} to finish.", other.name)));
    }
    if view.leadership.is_upgrading() {
        return Err(Halt::Wait("Waiting for the major upgrade to end.".to_owned()));
    }
    let Some(backup) = &view.settings.backup else {
        return Err(Halt::Wait(format!("The cluster {name} has no repository: set its spec.backup.repository.")));
    };
    let Some(incarnation) = view.leadership.incarnation.clone() else {
        return Err(Halt::Wait(format!("Waiting for the cluster {name} to start: see its condition Ready.")));
    };
    match &destination {
        Destination::Into(_) => drop(into::spec(view, restore, &goal, None)?),
        Destination::InPlace { incarnation: named, .. } => in_place::admit(view, named, &incarnation)?,
    }
    let Some(found) = &restore.status.plan else {
        let goal = by_id(view.snapshot, goal)?;
        return Ok(Some(match Job::find(view.snapshot, &restore.request.job_key()) {
            None => {
                RestoreStep::Check(Task::PlanRestore { restore: restore.request.name().to_owned(), goal, incarnation })
            }
            Some(job) => job.ending().map_or_else(|| RestoreStep::Checking(job.holdup()), RestoreStep::CheckEnded),
        }));
    };
    let goal = Goal { incarnation: Some(found.incarnation.clone()), backup: Some(found.backup.clone()), ..goal };
    match destination {
        Destination::Into(name) => {
            Ok(Some(RestoreStep::Create { name, spec: into::spec(view, restore, &goal, Some(found))?.into() }))
        }
        Destination::InPlace { keep, .. } => {
            fits(
                found,
                view.storage.new_volume_bytes,
                "Expand one of the cluster's claims, or restore into a new cluster",
            )?;
            has_version(view, found)?;
            *in_place = Some(in_place::begin(view, restore, &backup.repository, goal, incarnation, keep)?);
            Ok(None)
        }
    }
}

/// The repository may hold the backup of an earlier PostgresBackup of the same name.
fn by_id(snapshot: &Snapshot, mut goal: Goal) -> Result<Goal, Halt> {
    let target = if let Target::Backup(name) = &mut goal.target { Some(name) } else { None };
    for (field, name) in [("target.backup", target), ("fromBackup", goal.backup.as_mut())] {
        let Some(name) = name else { continue };
        let Some(backup) = Backup::all(&snapshot.objects).into_iter().find(|backup| backup.name() == name) else {
            continue;
        };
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

fn has_version(view: &View, found: &RestorePlan) -> Result<(), Halt> {
    match view.leadership.major_version.filter(|version| *version != found.postgres_version.unsigned_abs()) {
        Some(version) => Err(Halt::Refuse(format!(
            "The backup is of PostgreSQL {}, and the cluster runs {version}. Restore into a new cluster, which gets \
             the version of the backup.",
            found.postgres_version
        ))),
        None => Ok(()),
    }
}
