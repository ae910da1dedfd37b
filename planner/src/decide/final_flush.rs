//! Whether the repository has every commit of volumes that a restore in place or a deletion is to give up.
//!
//! Only the agents can show that: `NAME-config` asks them to keep clients out and to archive the rest. The request has
//! the UID of the restore or of the cluster as its id, and stands until that has ended, so an answer is never outdated.

use howdah_contract::report::{Archive, FinalFlush};
use howdah_crds::backup_spec::{Fate, OnDelete};
use howdah_crds::backup_status::{InPlaceStatus, LastCommits, Stage};

use crate::model::instance::Instance;
use crate::model::snapshot::Deletion;
use crate::model::view::View;

/// What a final flush waits for, if that is more than the upload.
#[derive(Clone, Copy)]
pub enum FlushObstacle {
    NoPrimary,
    NotArchiving,
    NoBackup,
}

/// A Retain counts even as part of an edit that was refused.
fn deletes(view: &View, what: fn(&OnDelete) -> Fate) -> bool {
    [&view.settings.on_delete, &view.snapshot.spec.on_delete].into_iter().all(|policy| what(policy) == Fate::Delete)
}

pub fn deletes_volumes(view: &View) -> bool {
    deletes(view, |policy| policy.volumes)
}

/// A hold counts as a Retain.
pub fn deletes_backups(view: &View) -> bool {
    let accepted = view.settings.backup.as_ref().and_then(|backup| backup.keep.as_ref());
    let edited = view.snapshot.spec.backup.as_ref().and_then(|backup| backup.keep.as_ref());
    deletes(view, |policy| policy.backups) && accepted.into_iter().chain(edited).all(|keep| keep.held.is_empty())
}

pub fn keeps_backups(view: &View) -> bool {
    view.settings.backup.is_some() && !deletes_backups(view)
}

/// A deletion would take the volumes of a cluster that archives, and keep its backups.
pub fn leaves_only_backups(view: &View) -> bool {
    keeps_backups(view) && !view.takes_no_writes() && deletes_volumes(view)
}

/// The id, while the cluster is on its way to a final flush.
fn due<'a>(view: &View<'a>) -> Option<&'a str> {
    let snapshot = view.snapshot;
    match (snapshot.deletion, &snapshot.status.restore) {
        (Some(Deletion::Alone | Deletion::Foreground), _) => leaves_only_backups(view).then_some(&*snapshot.uid),
        (None, Some(restore)) => (restore.stage == Stage::Stopping).then_some(&*restore.uid),
        (Some(Deletion::Wholesale | Deletion::Orphaning), _) | (None, None) => None,
    }
}

/// The instances are not stopped while a final flush needs them, or while a pod is all that keeps its data.
pub fn hibernates(view: &View) -> bool {
    view.settings.hibernate && view.instances.held_by_pod().is_none() && due(view).is_none()
}

/// The id for `NAME-config`. A restore lets clients be served until it has seen that archiving works.
pub fn asked<'a>(view: &View<'a>) -> Option<&'a str> {
    let snapshot = view.snapshot;
    let awaits = snapshot.status.restore.as_ref().is_some_and(InPlaceStatus::awaits_last_commits);
    let may_serve = awaits && snapshot.deletion.is_none() && !view.settings.hibernate;
    let stands = |id: &str| snapshot.config().is_some_and(|config| config.final_flush.as_deref() == Some(id));
    due(view).filter(|id| !may_serve || stands(id))
}

/// The address of a primary that could finish a final flush, if WAL reaches the repository.
pub fn ready_primary<'v>(view: &'v View) -> Option<&'v str> {
    view.archive()?.backups.as_ref()?.restorable_from_micros?;
    view.instances.primary().filter(|primary| primary.serves())?.address()
}

/// Some once no volume holds a commit that the repository lacks, and none can come to.
pub fn outcome(view: &View) -> Option<LastCommits> {
    let instances = &view.instances;
    // Until there has been data, a founder may be about to admit clients.
    let is_empty = |instance: &Instance| match instance.answer {
        Some(answer) => !answer.has_data && (view.leadership.has_been_founded || answer_of(view, instance).is_some()),
        None => !instance.is_provisioned() || instance.pvc_is_deleted(),
    };
    let has_flushed = instances.primary().and_then(|primary| answer_of(view, primary)).is_some_and(|flush| flush.done);
    let has_heard = |voter| instances.of(voter).is_some_and(|instance| answer_of(view, instance).is_some());
    // Once their PVCs are deleted, nothing can save the volumes of a cluster that is going.
    let is_past_saving = |instance: &Instance| view.snapshot.deletion.is_some() && instance.pvc_is_deleted();
    if has_flushed && instances.primary_admits_clients() && view.leadership.voters().all(has_heard) {
        Some(LastCommits::Archived)
    } else {
        instances.all().all(|instance| is_empty(instance) || is_past_saving(instance)).then_some(LastCommits::Lost)
    }
}

fn answer_of<'a>(view: &View, instance: &Instance<'a>) -> Option<&'a FinalFlush> {
    instance.answer?.final_flush.as_ref().filter(|flush| Some(&*flush.id) == due(view))
}

pub fn flush_obstacle(view: &View) -> Option<FlushObstacle> {
    match view.archive() {
        _ if !view.instances.primary_serves() => Some(FlushObstacle::NoPrimary),
        Some(archive) if !archive.failure.is_empty() => Some(FlushObstacle::NotArchiving),
        Some(Archive { backups: Some(backups), .. }) if backups.restorable_from_micros.is_none() => {
            Some(FlushObstacle::NoBackup)
        }
        _ => None,
    }
}
