//! Makes each instance's claims, and grows them.

use std::collections::BTreeSet;

use howdah_contract::settings::Volume;
use howdah_crds::names::CLUSTER_LABEL;
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::ResourceExt;
use serde_json::json;

use super::restore::repeats;
use super::{Event, Plan, Progress, Step, drift};
use crate::change::moves;
use crate::claim::Claim;
use crate::kind::{Key, Kind};
use crate::objects::Object;
use crate::objects::workload::{self, STORAGE_ANNOTATION, WAL_ANNOTATION, size, storage_request};
use crate::snapshot::Instance;
use crate::view::View;

struct Slot<'a> {
    key: Key,
    live: Option<&'a PersistentVolumeClaim>,
    wanted: Volume,
}

/// The data's comes first, since it says whether there is another.
fn slots<'a>(view: &View, instance: &'a Instance) -> Vec<Slot<'a>> {
    let data = Slot { key: instance.claim_key(), live: instance.claim.as_ref(), wanted: view.settings.data_volume() };
    // One that the spec no longer has may still have to be made again.
    let wanted = view.settings.wal.clone().unwrap_or_else(|| view.settings.data_volume());
    let wal = Slot { key: instance.wal_claim_key(), live: instance.wal_claim.as_ref(), wanted };
    [data].into_iter().chain(view.has_wal_volume(instance).then_some(wal)).collect()
}

fn can_grow(view: &View, instance: &Instance, slot: &Slot) -> bool {
    let is_wanted = slot.key == instance.claim_key() || view.settings.wal.is_some();
    let is_small = |live: &PersistentVolumeClaim| {
        live.capacity().is_some_and(|held| held < slot.wanted.bytes)
            && moves::claim_misfit(view, live, &slot.wanted).is_none()
    };
    is_wanted && !instance.claim_is_deleted() && slot.live.is_some_and(is_small)
}

/// The remedy for claims that are in the way. Only a person knows whose data they have, so none is to be deleted.
pub fn adoption(view: &View, taken: &[Key]) -> Option<String> {
    let claims = taken.iter().filter(|key| key.kind == Kind::PersistentVolumeClaim);
    let claims: BTreeSet<&str> = claims.map(|key| key.name.as_str()).collect();
    (!claims.is_empty()).then(|| {
        format!(
            "To start from the data in the claims, run `kubectl -n {} label --overwrite pvc {} {CLUSTER_LABEL}={}`. \
             If it is not this cluster's, give the cluster another name.",
            view.snapshot.namespace,
            Vec::from_iter(claims).join(" "),
            view.name()
        )
    })
}

pub fn report_growth(view: &View, instance: &Instance, plan: &mut Plan) {
    for slot in slots(view, instance).iter().filter(|slot| can_grow(view, instance, slot)) {
        let (name, wanted) = (&slot.key.name, size(slot.wanted.bytes));
        plan.waits.push(format!("The volume of {name} grows to {wanted}: see `kubectl describe pvc {name}`."));
        plan.progress = plan.progress.max(Progress::Changing);
    }
}

pub fn steps(view: &View, instance: &Instance) -> Vec<Step> {
    slots(view, instance).iter().filter_map(|slot| step(view, instance, slot)).collect()
}

fn step(view: &View, instance: &Instance, slot: &Slot) -> Option<Step> {
    let Slot { key, live, wanted } = slot;
    let (name, request, is_data) = (&key.name, storage_request(&view.settings), *key == instance.claim_key());
    let bytes = if is_data { view.volume_bytes() } else { wanted.bytes };
    let object = workload::claim(view, instance, key.clone(), &Volume { bytes, ..wanted.clone() });
    let failed = Some(repeats::failed(view).join(",")).filter(|it| is_data && !it.is_empty());
    let object = object.annotated(repeats::FAILED_ANNOTATION, failed);
    let Some(live) = live else {
        let has_wal = (is_data && view.has_wal_volume(instance)).then_some("true");
        let object = object.annotated(STORAGE_ANNOTATION, request).annotated(WAL_ANNOTATION, has_wal);
        return drift::ensure(view.snapshot, &object);
    };
    let is_outdated = live.annotations().get(STORAGE_ANNOTATION).is_some_and(|old| *old != request);
    if live.is_deleted() {
        None
    } else if !live.is_provisioned() && is_outdated {
        let note = format!("Replacing the unbound claim {name}, which was made for an earlier spec.storage.");
        Some(Step::delete(view.snapshot, key.clone())?.announced(Event::normal("ReplacingClaim", note)))
    } else if can_grow(view, instance, slot) && live.claimed_bytes() != Some(wanted.bytes) {
        // It may also be less than an expansion that has failed.
        let json = json!({"spec": {"resources": {"requests": {"storage": size(wanted.bytes)}}}});
        let event = Event::normal("Growing", format!("The volume of {name} grows to {}.", size(wanted.bytes)));
        Some(drift::ensure(view.snapshot, &Object { key: key.clone(), json })?.announced(event))
    } else {
        drift::ensure(view.snapshot, &object.metadata_only())
    }
}
