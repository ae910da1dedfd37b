//! What is to happen to a cluster. It is decided once for each reconcile, and the result is a value.
//!
//! Everything follows from what exists, and from nothing that was planned before. So any operator can carry on, and
//! the spec may change again at any point. Only [`reclaim`] gives data up.

pub mod accept;
pub mod annotations;
pub mod backups;
pub mod change;
pub mod cleanup;
pub mod final_flush;
pub mod lookups;
pub mod membership;
pub mod memory;
pub mod readiness;
pub mod reclaim;
pub mod record;
pub mod replacement;
pub mod restores;
pub mod shared;
pub mod stall;
pub mod workload;

use self::backups::Backups;
use self::change::next::Next;
use self::change::rollout::{Progress, Rollout};
use self::cleanup::{Cleanup, Finalizer};
use self::memory::Memory;
use self::readiness::Readiness;
use self::reclaim::DeletedPvc;
use self::restores::in_place::{self, Scope};
use self::restores::set_aside::SetAside;
use self::shared::Shared;
use self::workload::{Hibernation, Workload};
use crate::model::kind::Key;
use crate::model::view::View;

pub struct Decisions<'v> {
    pub cleanup: Option<Cleanup<'v>>,
    pub in_place: Option<in_place::Action<'v>>,
    pub upkeep: Upkeep<'v>,
    /// What the instances share. A restore in place writes some of it even while there is no upkeep.
    pub shared: Shared<'v>,
    /// None while nothing is decided about them.
    pub backups: Option<Backups>,
    pub restores: Vec<restores::requests::Action>,
    pub finalizer: Option<Finalizer>,
    pub progress: Progress,
    pub readiness: Readiness,
    pub memory: Memory,
}

/// What is done for the instances.
pub enum Upkeep<'v> {
    None,
    /// Someone else's objects have names that the cluster needs, so nothing is changed.
    NamesTaken(Vec<Key>),
    /// They are kept running for their final flush. None is added, removed or changed.
    AsItIs(Vec<Workload<'v>>),
    Hibernating(Hibernation<'v>, Vec<SetAside<'v>>),
    Full(Box<FullUpkeep<'v>>),
}

pub struct FullUpkeep<'v> {
    pub rollout: Rollout<'v>,
    pub workloads: Vec<Workload<'v>>,
    pub deleted_pvcs: Vec<DeletedPvc<'v>>,
    pub replacements: Vec<replacement::Action<'v>>,
    pub set_aside: Vec<SetAside<'v>>,
}

pub fn decide<'v>(view: &'v View<'v>) -> Decisions<'v> {
    let (snapshot, next) = (view.snapshot, change::next::next(view));
    let shared = shared::decide(view, &next);
    let (mut restore, mut failed_restores) = (snapshot.status.restore.clone(), Vec::new());
    let mut finalizer = cleanup::finalizer(snapshot, Some(view));
    let cleanup = cleanup::decide(view);
    let (in_place, scope) = match &cleanup {
        _ if snapshot.deletion.is_none() => in_place::decide(view, &mut restore),
        Some(cleanup) => {
            // A restore that has changed nothing yet is dropped. Any other has volumes of two incarnations.
            restore.take_if(|restore| restore.awaits_last_commits());
            finalizer = None;
            (
                None,
                if matches!(cleanup, Cleanup::Flush { runs_instances: true, .. }) {
                    Scope::AsItIs
                } else {
                    Scope::None
                },
            )
        }
        None => (None, Scope::None),
    };
    let upkeep = upkeep(view, scope, next);
    let sees_to_backups = match upkeep {
        Upkeep::NamesTaken(_) => false,
        Upkeep::None => snapshot.sees_backups && snapshot.deletion.is_none(),
        Upkeep::AsItIs(_) | Upkeep::Hibernating(..) | Upkeep::Full(_) => snapshot.sees_backups,
    };
    let restores = match sees_to_backups && snapshot.deletion.is_none() {
        true => restores::requests::decide(view, &mut restore, &mut failed_restores),
        false => Vec::new(),
    };
    let (progress, readiness) = (progress(&upkeep), readiness::decide(view));
    let memory = Memory::next(view, restore, failed_restores, progress, &readiness);
    let backups = sees_to_backups.then(|| backups::decide(view));
    Decisions { cleanup, in_place, upkeep, shared, backups, restores, finalizer, progress, readiness, memory }
}

fn upkeep<'v>(view: &'v View<'v>, scope: Scope, next: Next<'v>) -> Upkeep<'v> {
    let taken = lookups::taken_names(view);
    match scope {
        Scope::None => Upkeep::None,
        _ if !taken.is_empty() => Upkeep::NamesTaken(taken),
        Scope::AsItIs => {
            Upkeep::AsItIs(view.instances.all().map(|instance| workload::decide(view, instance, &Next::Done)).collect())
        }
        Scope::Full if final_flush::hibernates(view) => {
            Upkeep::Hibernating(workload::hibernation(view), restores::set_aside::decide(view))
        }
        Scope::Full => Upkeep::Full(Box::new(FullUpkeep {
            workloads: view.instances.current.iter().map(|instance| workload::decide(view, instance, &next)).collect(),
            deleted_pvcs: reclaim::deleted_pvcs(view),
            replacements: replacement::decide(view, &next),
            set_aside: restores::set_aside::decide(view),
            rollout: Rollout::new(view, next),
        })),
    }
}

fn progress(upkeep: &Upkeep) -> Progress {
    let Upkeep::Full(full) = upkeep else { return Progress::Done };
    let grows = full.workloads.iter().flat_map(|workload| &workload.pvcs).any(|pvc| pvc.grows_to.is_some());
    full.rollout.progress.max(if grows { Progress::Changing } else { Progress::Done })
}
