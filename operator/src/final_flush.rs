//! Whether the repository has every commit of volumes that a restore in place or a deletion is to give up.
//!
//! Only the agents can show that: `NAME-config` asks them to keep clients out and to archive the rest. The request has
//! the UID of the restore or of the cluster as its id, and stands until that has ended, so an answer is never outdated.

use howdah_contract::report::FinalFlush;
use howdah_crds::backup_status::{InPlaceStatus, LastCommits, Stage};
use howdah_crds::status::{ConditionType, Phase};

use crate::plan::departure::{deletes, keeps_backups};
use crate::snapshot::{Deletion, Instance};
use crate::view::View;

/// The id, while the cluster is on its way to a final flush. It does not hibernate meanwhile.
pub fn due<'a>(view: &View<'a>) -> Option<&'a str> {
    let snapshot = view.snapshot;
    match snapshot.deletion {
        Some(Deletion::Wholesale | Deletion::Orphaning) => None,
        Some(Deletion::Alone | Deletion::Foreground) => leaves_only_backups(view).then_some(&*snapshot.uid),
        None => snapshot.status.restore.as_ref().filter(|it| it.stage == Stage::Stopping).map(|it| &*it.uid),
    }
}

/// A deletion would take the volumes of a cluster that archives, and keep its backups.
pub fn leaves_only_backups(view: &View) -> bool {
    keeps_backups(view) && !view.takes_no_writes() && deletes(view, |it| it.volumes)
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
    view.primary().filter(|_| view.primary_phase() == Some(Phase::Serving))?.address()
}

/// Some once no volume holds a commit that the repository lacks, and none can come to.
pub fn outcome(view: &View) -> Option<LastCommits> {
    // Until there has been data, a founder may be about to admit clients.
    let is_empty = |it: &Instance| match it.answer {
        Some(answer) => !answer.has_data && (view.has_been_founded() || answer_of(view, it).is_some()),
        None => !it.is_provisioned() || it.claim_is_deleted(),
    };
    let has_flushed = view.primary().and_then(|primary| answer_of(view, primary)).is_some_and(|it| it.done);
    let mut voters = view.record.iter().flat_map(|record| &record.claim.voters);
    let all_have_heard = voters.all(|voter| view.instance_of(voter).is_some_and(|it| answer_of(view, it).is_some()));
    // Once their claims are deleted, nothing can save the volumes of a cluster that is going.
    let is_past_saving = |it: &Instance| view.snapshot.deletion.is_some() && it.claim_is_deleted();
    if has_flushed && view.primary_admits_clients() && all_have_heard {
        Some(LastCommits::Archived)
    } else {
        view.everyone().all(|it| is_empty(it) || is_past_saving(it)).then_some(LastCommits::Lost)
    }
}

fn answer_of<'a>(view: &View, instance: &Instance<'a>) -> Option<&'a FinalFlush> {
    instance.answer?.final_flush.as_ref().filter(|it| Some(&*it.id) == due(view))
}

/// A sentence on what it waits for, if that is more than the upload.
pub fn obstacle(view: &View) -> Option<String> {
    let see = |kind: ConditionType| format!("see the cluster's condition {}.", kind.as_str());
    match view.archive() {
        _ if view.primary_phase() != Some(Phase::Serving) => {
            Some(format!("That takes a primary that can commit: {}", see(ConditionType::Ready)))
        }
        Some(archive) if !archive.failure.is_empty() => {
            Some(format!("WAL does not reach the repository: {}", see(ConditionType::Archiving)))
        }
        Some(archive) if archive.backups.as_ref().is_some_and(|it| it.restorable_from_micros.is_none()) => {
            Some(format!("No backup reaches the end of the archive: {}", see(ConditionType::BackedUp)))
        }
        _ => None,
    }
}
