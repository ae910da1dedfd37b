//! Marks the claims that a restore in place or a forced election has left behind, and deletes them when their time has come.

use howdah_crds::backup_status::{InPlaceStatus, Stage};
use howdah_crds::status::Phase;
use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::objects::Object;
pub use crate::objects::workload::SET_ASIDE_LABEL as LABEL;
use crate::plan::{Event, Plan, Step, drift};
use crate::seat;
use crate::snapshot::{Instance, Snapshot};
use crate::view::View;

const DELETE_AT_ANNOTATION: &str = "howdah.dev/delete-at";
const PASSED_OVER_ANNOTATION: &str = "howdah.dev/passed-over";
const PASSED_OVER_KEPT: SignedDuration = SignedDuration::from_hours(30 * 24);

fn label<'a>(instance: &'a Instance) -> Option<&'a String> {
    instance.claim.as_ref()?.labels().get(LABEL)
}

fn expiry<'a>(instance: &'a Instance) -> Option<&'a String> {
    instance.claim.as_ref()?.annotations().get(DELETE_AT_ANNOTATION)
}

fn expiry_after(snapshot: &Snapshot, kept: SignedDuration) -> String {
    format!("{:.0}", snapshot.now.saturating_add(kept).unwrap_or(Timestamp::MAX))
}

/// The instances that a founded incarnation has replaced, and that still have a claim.
fn replaced(snapshot: &Snapshot) -> impl Iterator<Item = Instance<'_>> {
    let has_claim = |instance: &Instance| instance.claim.is_some() && !instance.claim_is_deleted();
    seat::everyone_ever(snapshot).into_iter().filter(move |it| has_claim(it) && seat::is_replaced(snapshot, it.ordinal))
}

fn mark(snapshot: &Snapshot, instance: &Instance, metadata: Value) -> Option<Step> {
    let step = drift::ensure(snapshot, &Object { key: instance.claim_key(), json: json!({"metadata": metadata}) })?;
    Some(Step { event: None, ..step })
}

/// It is set aside with commits that no backup has.
pub fn is_kept(snapshot: &Snapshot, ordinal: usize) -> bool {
    let was_passed_over =
        |it: &Instance| it.claim.as_ref().is_some_and(|claim| claim.annotations().contains_key(PASSED_OVER_ANNOTATION));
    replaced(snapshot).any(|it| it.ordinal == ordinal && (expiry(&it).is_none() || was_passed_over(&it)))
}

/// Labels the claims that this restore has replaced, and starts their clock if the repository has all their commits.
/// There are no steps once that is done for all.
pub(super) fn set_expiry(snapshot: &Snapshot, restore: &InPlaceStatus) -> Vec<Step> {
    let kept = SignedDuration::from_secs(restore.keep_seconds);
    let time = restore.may_delete_old_volumes().then(|| expiry_after(snapshot, kept));
    let metadata = json!({"labels": {LABEL: restore.old_incarnation}, "annotations": {DELETE_AT_ANNOTATION: time}});
    let is_due =
        |it: &Instance| label(it).is_none_or(|label| *label == restore.old_incarnation && expiry(it).is_none());
    replaced(snapshot).filter(is_due).filter_map(|instance| mark(snapshot, &instance, metadata.clone())).collect()
}

/// For the claim of an instance that is removed before it could copy aside what a forced election gave up.
pub fn passed_over(view: &View, instance: &Instance) -> Option<Step> {
    let time = expiry_after(view.snapshot, PASSED_OVER_KEPT);
    let note = format!(
        "{} is removed. Its claim may hold commits that a forced election gave up, and is kept until {time}.",
        instance.name
    );
    let annotations = json!({DELETE_AT_ANNOTATION: time, PASSED_OVER_ANNOTATION: "true"});
    let metadata = json!({"labels": {LABEL: view.incarnation()?}, "annotations": annotations});
    Some(mark(view.snapshot, instance, metadata)?.announced(Event::warning("SetAside", note)))
}

pub fn plan(view: &View, plan: &mut Plan) {
    let snapshot = view.snapshot;
    let restore = snapshot.status.restore.as_ref();
    for instance in replaced(snapshot) {
        let is_due =
            expiry(&instance).and_then(|text| text.parse().ok()).is_some_and(|at: Timestamp| at <= snapshot.now);
        if label(&instance).is_none() {
            // Only the label tells a cluster that is created again.
            let incarnation = restore.filter(|it| it.stage == Stage::Opening).map_or("true", |it| &it.old_incarnation);
            if !plan.touches(&instance.claim_key()) {
                // A claim that was taken back into use may still bear the time of an earlier restore.
                let metadata = json!({"labels": {LABEL: incarnation}, "annotations": {DELETE_AT_ANNOTATION: null}});
                plan.push(mark(snapshot, &instance, metadata));
            }
        } else if is_due && restore.is_none() && view.primary_phase() == Some(Phase::Serving) {
            let note = format!("Deleted the claim {}, which had been set aside.", instance.name);
            let step = Step::delete(snapshot, instance.claim_key());
            let step = step.map(|step| step.announced(Event::normal("OldVolumeDeleted", note)));
            plan.push(Step::delete(snapshot, instance.wal_claim_key()).into_iter().chain(step));
        } else if instance.wal_claim.is_some() {
            // So that one selector finds both.
            let json = json!({"metadata": {"labels": {LABEL: label(&instance)}}});
            plan.push(
                drift::ensure(snapshot, &Object { key: instance.wal_claim_key(), json })
                    .map(|step| Step { event: None, ..step }),
            );
        }
    }
}
