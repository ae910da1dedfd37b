//! The writes and the words for a cluster that is being deleted.

use howdah_contract::job::Task;
use howdah_crds::names::CLUSTER_LABEL;
use howdah_crds::text::in_words;

use super::object::Object;
use super::plan::{Event, Plan, Step};
use super::words::holding_up_flush;
use super::{access, jobs, patch};
use crate::decide::cleanup::{Cleanup, FailedPurge, Finalizer, Finishing, Purging};
use crate::model::view::View;

pub fn render(view: &View, cleanup: Cleanup, plan: &mut Plan) {
    match cleanup {
        Cleanup::Flush { obstacle, .. } => {
            plan.waits.push("The last commits are archived, and then the volumes are deleted.".to_owned());
            plan.waits.extend(obstacle.map(holding_up_flush).map(|obstacle| {
                format!("{obstacle} To finish now and keep the volumes, set spec.onDelete.volumes to Retain.")
            }));
        }
        Cleanup::Purge(purging) => purge(view, purging, plan),
        Cleanup::Finish(finishing) => finish(view, finishing, plan),
    }
}

fn purge(view: &View, Purging { purge, job_key, job, writers, may_start }: Purging, plan: &mut Plan) {
    let snapshot = view.snapshot;
    plan.waits.push("The backups are being deleted, as spec.onDelete asks.".to_owned());
    plan.waits.extend(job.and_then(|job| job.holdup()).map(|holdup| holdup.to_string()));
    if !snapshot.sees_backups {
        return;
    }
    writers.into_iter().for_each(|key| plan.push_background(Step::delete(snapshot, key)));
    let task = Task::Purge { incarnation: purge.incarnation().to_owned() };
    let start = if may_start { jobs::job(view, job_key, task, None) } else { None };
    plan.push_background(rights(view).iter().filter_map(|object| patch::ensure_quietly(snapshot, object)).chain(start));
}

fn finish(view: &View, Finishing { leftovers, reclaim, kept, failed_purge, is_overdue }: Finishing, plan: &mut Plan) {
    let snapshot = view.snapshot;
    let keys = rights(view).into_iter().map(|object| object.key).chain(leftovers);
    let mut steps: Vec<Step> = keys.filter_map(|key| Step::delete(snapshot, key)).collect();
    steps.extend(Step::reclaim(snapshot, &reclaim, None));
    let mut left = Vec::new();
    if !kept.is_empty() {
        left.push(format!(
            "The claims {} are kept, because they may hold commits that the backups lack. To give those up: \
             `kubectl -n {} delete pvc,secret -l {CLUSTER_LABEL}={}`.",
            in_words(kept.iter().map(|key| &key.name)),
            snapshot.namespace,
            view.name()
        ));
    }
    left.extend(failed_purge.map(|failure| match failure {
        FailedPurge::Ended(ending) => format!("Backups may be left in the repository. {ending}"),
        FailedPurge::TooSlow => "Backups may be left in the repository. The purge did not finish in time.".to_owned(),
    }));
    if !steps.is_empty() {
        left.push(format!("{} may be left.", in_words(steps.iter().map(|step| &step.key))));
    }
    if steps.is_empty() || is_overdue {
        plan.finalizer = Some(Finalizer::Remove);
        plan.last_warning = (!left.is_empty()).then(|| Event::warning("CleanupIncomplete", left.join(" ")));
    }
    steps.into_iter().for_each(|step| plan.push_background([step]));
}

/// The Jobs' account and Role, without an owner: a deletion in the foreground takes whatever the cluster owns.
fn rights(view: &View) -> Vec<Object> {
    let all = view.settings.backup.iter().flat_map(|backup| access::for_jobs(view, backup));
    all.filter(|object| !view.snapshot.is_foreign(&object.key)).map(|object| object.owned_by(None)).collect()
}
