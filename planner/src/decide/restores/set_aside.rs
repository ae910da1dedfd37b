//! The PVCs that a restore in place or a forced election has left behind.

use howdah_crds::backup_status::{InPlaceStatus, Stage};
use kube_core::ResourceExt;

use crate::decide::reclaim::{self, Reclaim};
use crate::model::instance::Instance;
use crate::model::instances;
use crate::model::kind::Key;
use crate::model::labels::{DELETE_AT_ANNOTATION, SET_ASIDE_LABEL};
use crate::model::snapshot::Snapshot;
use crate::model::view::View;

pub struct SetAside<'v> {
    pub instance: Instance<'v>,
    pub step: SetAsideStep,
}

pub enum SetAsideStep {
    /// With this value. Only the label tells a cluster that is created again.
    Label(String),
    /// Its PVC for WAL gets the same label, so that one selector finds both.
    LabelWal(String),
    Delete(Reclaim),
}

fn label_of<'a>(instance: &'a Instance) -> Option<&'a String> {
    instance.pvc.as_ref()?.labels().get(SET_ASIDE_LABEL)
}

pub fn decide<'v>(view: &View<'v>) -> Vec<SetAside<'v>> {
    let opening = view.snapshot.status.restore.as_ref().filter(|restore| restore.stage == Stage::Opening);
    let decide = |instance: Instance<'v>| {
        let step = match (label_of(&instance), reclaim::expired(view, &instance)) {
            (None, _) => SetAsideStep::Label(opening.map_or("true", |restore| &restore.old_incarnation).to_owned()),
            (Some(_), Some(reclaim)) => SetAsideStep::Delete(reclaim),
            (Some(label), None) => instance.wal_pvc.as_ref().map(|_| SetAsideStep::LabelWal(label.clone()))?,
        };
        Some(SetAside { instance, step })
    };
    instances::replaced(view.snapshot).into_iter().filter_map(decide).collect()
}

/// The PVCs that this restore has replaced, and whose time has not been set.
pub fn left_by(snapshot: &Snapshot, restore: &InPlaceStatus) -> Vec<Key> {
    let has_expiry =
        |instance: &Instance| instance.pvc.iter().any(|pvc| pvc.annotations().contains_key(DELETE_AT_ANNOTATION));
    let is_due = |instance: &&Instance| {
        label_of(instance).is_none_or(|label| *label == restore.old_incarnation && !has_expiry(instance))
    };
    instances::replaced(snapshot).iter().filter(is_due).map(Instance::pvc_key).collect()
}
