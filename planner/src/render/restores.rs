//! The writes and the words for a PostgresRestore, but for the stages of [one in place](super::in_place).

use std::collections::BTreeMap;

use howdah_crds::restore::RestorePhase;
use howdah_crds::status::ConditionType;
use howdah_crds::{PostgresCluster, PostgresClusterSpec};
use jiff::Timestamp;
use serde_json::Value;

use super::object::Object;
use super::plan::{Event, Plan, Step, Write};
use super::words::with_last_error;
use super::{jobs, patch};
use crate::decide::restores::repeats::{ORIGINAL_ANNOTATION, OUTCOME_ANNOTATION, Repeat};
use crate::decide::restores::requests::{Action, RestoreStep};
use crate::model::kind::{Key, Kind};
use crate::model::labels::RESTORE_ANNOTATION;
use crate::model::request::{Request, Restore};
use crate::model::snapshot::Snapshot;
use crate::model::view::View;

const CLUSTER_DELETED: &str = "The cluster was deleted before the restore was finished.";

pub fn render(view: &View, Action { restore, step }: Action, plan: &mut Plan) {
    let (snapshot, cluster, request) = (view.snapshot, view.name(), &restore.request);
    let refuse = |why: String| fail(&restore, &format!("{why} Nothing was changed."), snapshot.now);
    let checking =
        || request.enter(RestorePhase::Checking, &format!("The Job {} looks for the target.", request.job_key().name));
    let is_pending = restore.status.phase == RestorePhase::Pending;
    let step = match step {
        RestoreStep::Wait(why) if is_pending => request.enter(RestorePhase::Pending, &why),
        RestoreStep::Wait(why) => request.say(&why),
        RestoreStep::Refuse(why) => refuse(why),
        RestoreStep::Check(task) => {
            return plan.push_for(request, jobs::job_for(view, request, task).into_iter().chain(checking()));
        }
        RestoreStep::Checking(Some(holdup)) => request.enter(RestorePhase::Checking, &holdup.to_string()),
        RestoreStep::Checking(None) if is_pending => checking(),
        RestoreStep::Checking(None) => None,
        RestoreStep::CheckEnded(ending) => refuse(with_last_error(ending, restore.status.last_error.as_ref())),
        RestoreStep::Create { name, spec } => return plan.push_for(request, [create(request, &name, *spec)]),
        RestoreStep::Restoring => {
            let message = format!("Restoring into the cluster {cluster}. {}", progress(snapshot));
            request.enter(RestorePhase::Restoring, message.trim_end())
        }
        RestoreStep::Restored => {
            succeed(&restore, &format!("The cluster {cluster} is Ready.{}", caveat(&restore)), snapshot.now)
        }
        RestoreStep::CannotFound(why) => {
            let message =
                format!("{}. The cluster {cluster} is left for you to correct or delete.", why.trim_end_matches('.'));
            fail(&restore, &message, snapshot.now)
        }
        RestoreStep::ClusterDeleted => fail(&restore, CLUSTER_DELETED, snapshot.now),
        RestoreStep::Repeated(repeat) => end_repeat(request, repeat, snapshot.now),
        RestoreStep::Mark => mark(&restore, plan),
    };
    plan.push_background(step);
}

fn create(request: &Request, name: &str, spec: PostgresClusterSpec) -> Step {
    let cluster = Object::plain(Kind::PostgresCluster.named(name), PostgresCluster::new(name, spec));
    let note = format!("Created the cluster {name} for the restore {}.", request.name());
    Step::create(cluster.annotated(RESTORE_ANNOTATION, request.uid())).announced(Event::normal("Restoring", note))
}

fn end_repeat(request: &Request, repeat: Repeat, now: Timestamp) -> Option<Step> {
    let (phase, what) = match repeat {
        Repeat::Succeeded => (RestorePhase::Succeeded, "has succeeded"),
        Repeat::Failed => (RestorePhase::Failed, "has failed"),
        Repeat::Unfinished => (RestorePhase::Failed, "was asked for"),
    };
    let advice = "To restore again, create a PostgresRestore of another name.";
    request.finish(
        phase,
        &format!("This restore {what} before, and was applied anew. Nothing was changed. {advice}"),
        now,
    )
}

/// It waits while the plan has another write to the same object, since one of the two would find it changed.
fn mark(restore: &Restore, plan: &Plan) -> Option<Step> {
    let request = &restore.request;
    if plan.background.iter().flat_map(|writes| &writes.steps).any(|step| step.key == request.key) {
        return None;
    }
    let marks = Object::edit(request.key.clone())
        .annotated(ORIGINAL_ANNOTATION, format!("{}/{}", request.name(), request.uid()))
        .annotated(OUTCOME_ANNOTATION, restore.is_finished().then_some(restore.status.phase));
    Some(Step::new(request.key.clone(), Write::Patch(patch::conditional(&marks, request.stored())?)))
}

pub fn fail(restore: &Restore, message: &str, now: Timestamp) -> Option<Step> {
    let event = Event::warning("RestoreFailed", format!("The restore {} failed. {message}", restore.request.key.name));
    Some(restore.request.finish(RestorePhase::Failed, message, now)?.announced(event))
}

pub fn succeed(restore: &Restore, message: &str, now: Timestamp) -> Option<Step> {
    let event = Event::normal("Restored", format!("The restore {} succeeded. {message}", restore.request.key.name));
    Some(restore.request.finish(RestorePhase::Succeeded, message, now)?.announced(event))
}

/// What the cluster's own status says of its way to a primary.
pub fn progress(snapshot: &Snapshot) -> String {
    let status = &snapshot.status;
    let stalled = if status.is(ConditionType::Stalled) { status.condition(ConditionType::Stalled) } else { None };
    let ready = if status.is(ConditionType::Ready) { None } else { status.condition(ConditionType::Ready) };
    ready.into_iter().chain(stalled).map(|condition| condition.message.as_str()).collect::<Vec<_>>().join(" ")
}

/// A sentence to append, if the check could not have the source archive.
pub fn caveat(restore: &Restore) -> String {
    restore.caveat().map(|caveat| format!(" {caveat}.")).unwrap_or_default()
}

pub fn without_cluster(objects: &BTreeMap<Key, Value>, name: &str, absence: &str, now: Timestamp, plan: &mut Plan) {
    for restore in Restore::all(objects).iter().filter(|restore| !restore.is_finished()) {
        let spec = &restore.spec;
        if restore.is_early() && spec.cluster == name {
            let advice = "To restore from a repository alone, create a cluster with spec.bootstrap.restore.";
            plan.push_background(restore.request.enter(RestorePhase::Pending, &format!("{absence} {advice}")));
        } else if !restore.is_early() && spec.into.as_ref().unwrap_or(&spec.cluster) == name {
            plan.push_background(fail(restore, CLUSTER_DELETED, now));
        }
    }
}
