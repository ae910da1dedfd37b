//! Carries out `spec.onDelete`. Only a cluster that asks for a Delete has the finalizer, and it is let go in time
//! whatever fails. Where the backups stay, the volumes go only after their [final flush](super::final_flush).

use howdah_crds::backup::BackupPhase;
use howdah_crds::backup_status::Stage;
use jiff::SignedDuration;

use super::final_flush::{self, FlushObstacle, flush_obstacle};
use super::reclaim::{self, Purge, Reclaim};
use crate::model::job::{Ending, Job, pod_has_ended};
use crate::model::kind::{Key, Kind};
use crate::model::labels::{COMPONENT_LABEL, TASK_LABEL, is_pooler, task};
use crate::model::naming::fingerprint;
use crate::model::request::Backup;
use crate::model::snapshot::{Deletion, Snapshot};
use crate::model::view::View;

const DEADLINE: SignedDuration = SignedDuration::from_mins(15);
/// How long a purge waits for those who write to the repository to stop.
const STOPPING: SignedDuration = SignedDuration::from_mins(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finalizer {
    Add,
    Remove,
}

pub enum Cleanup<'v> {
    Flush {
        obstacle: Option<FlushObstacle>,
        /// They are started for it if need be, as when the cluster hibernates or Kubernetes has taken them first.
        runs_instances: bool,
    },
    Purge(Purging<'v>),
    Finish(Finishing),
}

pub struct Purging<'v> {
    pub purge: Purge,
    pub job_key: Key,
    pub job: Option<Box<Job<'v>>>,
    /// Those that write to the repository, and are to be deleted.
    pub writers: Vec<Key>,
    pub may_start: bool,
}

pub struct Finishing {
    /// What the purge leaves behind, beside its rights. None of it holds data.
    pub leftovers: Vec<Key>,
    pub reclaim: Reclaim,
    /// The PVCs that stay for the sake of their commits.
    pub kept: Vec<Key>,
    pub failed_purge: Option<FailedPurge>,
    /// The finalizer goes now, and otherwise once nothing is left to delete.
    pub is_overdue: bool,
}

pub enum FailedPurge {
    Ended(Ending),
    TooSlow,
}

/// The change for a cluster that stays, or that goes with nothing to wait for.
pub fn finalizer(snapshot: &Snapshot, view: Option<&View>) -> Option<Finalizer> {
    let asked = view.is_some_and(|view| final_flush::deletes_volumes(view) || final_flush::deletes_backups(view));
    match (asked && snapshot.deletion.is_none(), snapshot.has_finalizer) {
        (true, false) => Some(Finalizer::Add),
        (false, true) => Some(Finalizer::Remove),
        (true, true) | (false, false) => None,
    }
}

/// None unless the cluster is being deleted, and the operator has more to do than to let go.
pub fn decide<'v>(view: &'v View) -> Option<Cleanup<'v>> {
    let snapshot = view.snapshot;
    // Kubernetes takes its own finalizer off once it has orphaned them.
    let has_orphans = || snapshot.all_own(Kind::StatefulSet).any(|(_, set)| !set.has_owner(&snapshot.uid));
    if !matches!(snapshot.deletion, Some(Deletion::Alone | Deletion::Foreground))
        || !snapshot.has_finalizer
        || has_orphans()
    {
        return None;
    }
    let elapsed = snapshot.since(snapshot.status.cleanup_started.as_ref());
    let can_flush = snapshot.restoring().is_none_or(|restore| restore.stage == Stage::Opening);
    if reclaim::lacks_final_flush(view) && can_flush && elapsed < DEADLINE {
        // Whatever is made in the foreground is deleted again.
        let runs_instances = snapshot.deletion == Some(Deletion::Alone);
        return Some(Cleanup::Flush { obstacle: flush_obstacle(view), runs_instances });
    }
    let job_key = Kind::Job.named(format!("{}-purge-{:.8}", view.name(), fingerprint(&snapshot.uid)));
    let job = Job::find(snapshot, &job_key);
    Some(match reclaim::purge(view) {
        Some(purge) if !job.as_ref().is_some_and(Job::has_ended) && elapsed < DEADLINE => {
            let writers = writers(snapshot);
            let is_quiet = writers.is_empty() && !has_writing_pods(snapshot) || elapsed >= STOPPING;
            Cleanup::Purge(Purging {
                purge,
                job_key,
                may_start: is_quiet && job.is_none(),
                job: job.map(Box::new),
                writers,
            })
        }
        purge => Cleanup::Finish(finishing(view, job, purge.is_some(), elapsed >= DEADLINE)),
    })
}

fn finishing(view: &View, job: Option<Job>, was_to_purge: bool, is_overdue: bool) -> Finishing {
    let purged = job.as_ref().is_some_and(Job::succeeded);
    // Left running, it would delete the backups of a cluster that adopts the volumes.
    let running = job.iter().filter(|job| !job.has_ended() || job.stuck().is_some() && !purged);
    let mut leftovers: Vec<Key> = running.map(|job| job.key.clone()).collect();
    if purged {
        let backups = Backup::all(&view.snapshot.objects).into_iter();
        leftovers.extend(
            backups.filter(|backup| backup.status.phase == BackupPhase::Succeeded).map(|backup| backup.request.key),
        );
    }
    let failure = job.and_then(|job| job.ending()).map_or(FailedPurge::TooSlow, FailedPurge::Ended);
    let (reclaim, kept) = reclaim::deleted_cluster(view);
    Finishing { leftovers, reclaim, kept, failed_purge: (was_to_purge && !purged).then_some(failure), is_overdue }
}

fn writers(snapshot: &Snapshot) -> Vec<Key> {
    let workloads = [Kind::CronJob, Kind::StatefulSet].into_iter().flat_map(|kind| snapshot.all_own(kind));
    let workloads = workloads.filter(|(_, object)| object.has_owner(&snapshot.uid)).map(|(key, _)| key.clone());
    let jobs = Job::all(snapshot).filter(|job| job.label(TASK_LABEL) != Some(task::PURGE));
    workloads.chain(jobs.map(|job| job.key)).collect()
}

fn has_writing_pods(snapshot: &Snapshot) -> bool {
    snapshot.all_own(Kind::Pod).any(|(_, pod)| {
        let may_write = pod.label(TASK_LABEL) != Some(task::PURGE) && !is_pooler(pod.label(COMPONENT_LABEL));
        may_write && !pod.parse().as_ref().is_some_and(pod_has_ended)
    })
}
