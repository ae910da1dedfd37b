//! Keeps a restore from running a second time when it is applied anew, with no status.
//!
//! A copy of the object, as Velero makes one, is known by its annotations. One from Git has none: if it succeeded in
//! place it names an incarnation that is over, and if it failed the cluster's status remembers it. So do the PVCs, which
//! outlive the cluster.

use howdah_crds::restore::RestorePhase;
use kube_core::ResourceExt;
use serde_json::json;

use crate::model::labels::FAILED_RESTORES_ANNOTATION;
use crate::model::naming::fingerprint;
use crate::model::request::Restore;
use crate::model::view::View;

/// `NAME/UID` of the object that the operator first saw. With another name, a copy is a new restore.
pub const ORIGINAL_ANNOTATION: &str = "howdah.dev/original";
/// The phase in which that one ended.
pub const OUTCOME_ANNOTATION: &str = "howdah.dev/outcome";

/// What became of the original.
pub enum Repeat {
    Succeeded,
    Failed,
    Unfinished,
}

fn digest(restore: &Restore) -> String {
    fingerprint((restore.request.name(), &restore.spec))
}

/// The digests of the restores in place that are known to have failed.
pub fn failed(view: &View) -> Vec<String> {
    let in_status = &view.snapshot.status.failed_restores;
    let noted = view
        .instances
        .all()
        .filter_map(|instance| instance.pvc.as_ref()?.annotations().get(FAILED_RESTORES_ANNOTATION));
    match noted.max_by_key(|text| text.len()) {
        Some(text) if in_status.is_empty() => text.split(',').map(str::to_owned).collect(),
        _ => in_status.clone(),
    }
}

/// Its digest, if it is a restore in place that has failed.
pub fn failure(restore: &Restore) -> Option<String> {
    (restore.status.phase == RestorePhase::Failed && restore.spec.in_place.is_some()).then(|| digest(restore))
}

pub fn is_copy(restore: &Restore) -> bool {
    let original = restore.request.stored().annotation(ORIGINAL_ANNOTATION).and_then(|text| text.split_once('/'));
    original.is_some_and(|(name, uid)| name == restore.request.name() && uid != restore.request.uid())
}

pub fn recognise(restore: &Restore, failed: &[String]) -> Option<Repeat> {
    if !is_copy(restore) {
        return failed.contains(&digest(restore)).then_some(Repeat::Failed);
    }
    Some(match restore.request.stored().annotation(OUTCOME_ANNOTATION) {
        Some(outcome) if json!(RestorePhase::Succeeded) == outcome => Repeat::Succeeded,
        Some(_) => Repeat::Failed,
        None => Repeat::Unfinished,
    })
}
