//! Keeps a restore from running a second time when it is applied anew, with no status.
//!
//! A copy of the object, as Velero makes one, is known by its annotations. One from Git has none: if it succeeded in
//! place it names an incarnation that is over, and if it failed the cluster's status remembers it. So do the claims, which
//! outlive the cluster.

use howdah_crds::restore::RestorePhase;
use jiff::Timestamp;
use kube::ResourceExt;
use serde_json::json;

use crate::objects::fingerprint;
use crate::plan::request::Restore;
use crate::plan::{Plan, Step, Write, drift};
use crate::view::View;

/// `NAME/UID` of the object that the operator first saw. With another name, a copy is a new restore.
const ORIGINAL_ANNOTATION: &str = "howdah.dev/original";
/// The phase in which that one ended.
const OUTCOME_ANNOTATION: &str = "howdah.dev/outcome";
/// On the claims: `status.failedRestores`.
pub const FAILED_ANNOTATION: &str = "howdah.dev/failed-restores";
const ADVICE: &str = "To restore again, create a PostgresRestore of another name.";

fn digest(restore: &Restore) -> String {
    fingerprint(json!([restore.request.key.name, restore.object.spec]))
}

pub fn failed(view: &View) -> Vec<String> {
    let noted = view.everyone().filter_map(|it| it.claim.as_ref()?.annotations().get(FAILED_ANNOTATION));
    match noted.max_by_key(|text| text.len()).filter(|_| view.snapshot.status.failed_restores.is_empty()) {
        Some(text) => text.split(',').map(str::to_owned).collect(),
        None => view.snapshot.status.failed_restores.clone(),
    }
}

fn is_copy(restore: &Restore) -> bool {
    let original = restore.object.annotations().get(ORIGINAL_ANNOTATION).and_then(|text| text.split_once('/'));
    original.is_some_and(|(name, uid)| name == restore.request.key.name && uid != restore.request.uid())
}

/// Ends a restore that has been here before.
pub(super) fn end(restore: &Restore, failed: &[String], now: Timestamp) -> Option<Step> {
    let outcome = restore.object.annotations().get(OUTCOME_ANNOTATION).filter(|_| is_copy(restore));
    let (phase, what) = match outcome {
        _ if !restore.is_early() => return None,
        Some(outcome) if json!(RestorePhase::Succeeded) == *outcome => (RestorePhase::Succeeded, "has succeeded"),
        Some(_) => (RestorePhase::Failed, "has failed"),
        None if is_copy(restore) => (RestorePhase::Failed, "was asked for"),
        None if failed.contains(&digest(restore)) => (RestorePhase::Failed, "has failed"),
        None => return None,
    };
    let message = format!("This restore {what} before, and was applied anew. Nothing was changed. {ADVICE}");
    restore.request.finish(phase, &message, now)
}

/// Leaves the marks by which [`end`] knows it.
pub(super) fn remember(restore: &Restore, failed: &[String], plan: &mut Plan) {
    let request = &restore.request;
    let has_failed = restore.status.phase == RestorePhase::Failed && restore.object.spec.in_place.is_some();
    plan.failed_restores.extend(Some(digest(restore)).filter(|it| has_failed && !failed.contains(it)));
    let marks = json!({"metadata": {"annotations": {
        ORIGINAL_ANNOTATION: format!("{}/{}", request.key.name, request.uid()),
        OUTCOME_ANNOTATION: restore.is_finished().then_some(restore.status.phase),
    }}});
    let is_written = plan.errands.iter().flat_map(|errand| &errand.steps).any(|step| step.key == request.key);
    if let Some(mut patch) = drift::difference(&marks, &request.json).filter(|_| !is_copy(restore) && !is_written) {
        patch["metadata"]["resourceVersion"] = request.json["metadata"]["resourceVersion"].clone();
        plan.run([Step::new(request.key.clone(), Write::Patch(patch))]);
    }
}
