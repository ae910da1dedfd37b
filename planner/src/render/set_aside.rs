//! Marks the PVCs that a restore in place or a forced election has left behind, and deletes those whose time has come.

use jiff::{SignedDuration, Timestamp};

use super::object::Object;
use super::patch;
use super::plan::{Event, Plan, Step};
use crate::decide::restores::set_aside::{SetAside, SetAsideStep};
use crate::model::instance::Instance;
use crate::model::kind::Key;
use crate::model::labels::{DELETE_AT_ANNOTATION, PASSED_OVER_ANNOTATION, SET_ASIDE_LABEL};
use crate::model::view::View;

const PASSED_OVER_KEPT: SignedDuration = SignedDuration::from_hours(30 * 24);

/// With no `expiry`, one that it bears from an earlier restore is removed.
pub fn marked(pvc: Key, label: &str, expiry: Option<Timestamp>) -> Object {
    Object::edit(pvc)
        .labelled(SET_ASIDE_LABEL, label)
        .annotated(DELETE_AT_ANNOTATION, expiry.map(|time| format!("{time:.0}")))
}

/// For the PVC of an instance that is removed before it could copy aside what a forced election gave up.
pub fn passed_over(view: &View, instance: &Instance) -> Option<Step> {
    let expiry = view.snapshot.now.saturating_add(PASSED_OVER_KEPT).unwrap_or(Timestamp::MAX);
    let note = format!(
        "{} is removed. Its claim may hold commits that a forced election gave up, and is kept until {expiry:.0}.",
        instance.name
    );
    let pvc = marked(instance.pvc_key(), view.leadership.incarnation.as_ref()?, Some(expiry));
    patch::ensure_with(view.snapshot, &pvc.annotated(PASSED_OVER_ANNOTATION, "true"), Event::warning("SetAside", note))
}

pub fn render(view: &View, all: &[SetAside], plan: &mut Plan) {
    let snapshot = view.snapshot;
    for SetAside { instance, step } in all {
        match step {
            SetAsideStep::Label(_) if plan.touches(&instance.pvc_key()) => {}
            SetAsideStep::Label(label) => {
                plan.push(patch::ensure_quietly(snapshot, &marked(instance.pvc_key(), label, None)))
            }
            SetAsideStep::LabelWal(label) => {
                plan.push(patch::ensure_quietly(
                    snapshot,
                    &Object::edit(instance.wal_pvc_key()).labelled(SET_ASIDE_LABEL, label),
                ));
            }
            SetAsideStep::Delete(reclaim) => {
                let note = format!("Deleted the claim {}, which had been set aside.", instance.name);
                plan.push(Step::reclaim(snapshot, reclaim, Some(Event::normal("OldVolumeDeleted", note))));
            }
        }
    }
}
