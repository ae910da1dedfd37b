//! The conditions about the volumes' size.

use howdah_contract::report::VolumeUse;
use howdah_crds::status::ConditionType;
use howdah_crds::text::in_words;
use k8s_openapi::api::core::v1::PersistentVolumeClaim;

use super::finding::Finding;
use crate::model::pvc::{Pvc, quantity};
use crate::model::reason::Reason;
use crate::model::storage::{LOW_PERCENT, is_shared};
use crate::model::view::View;

/// So that a volume at the line does not make the condition flap.
const RELIEF_PERCENT: u32 = LOW_PERCENT - 5;

pub fn low(view: Option<&View>) -> Finding {
    view.and_then(|view| shortage(view).or_else(|| unrefuted(view)))
        .unwrap_or_else(|| Finding::no(Reason::EnoughRoom, ""))
}

/// The last warning stands while an instance has not said how full it is.
fn unrefuted(view: &View) -> Option<Finding> {
    let status = &view.snapshot.status;
    let last = Finding::last(status, ConditionType::DiskLow).filter(Finding::is_true)?;
    let is_unknown =
        view.instances.current.iter().any(|instance| instance.answer.is_none_or(|answer| answer.volumes.is_empty()));
    is_unknown.then_some(last)
}

fn shortage(view: &View) -> Option<Finding> {
    let line = if view.snapshot.status.is(ConditionType::DiskLow) { RELIEF_PERCENT } else { LOW_PERCENT };
    let all = view.instances.all().filter_map(|instance| Some((instance, &instance.answer?.volumes)));
    let all = all
        .flat_map(|(it, volumes)| [(it.pvc_key(), &it.pvc), (it.wal_pvc_key(), &it.wal_pvc)].into_iter().zip(volumes));
    let mut low: Vec<_> = all.filter(|(_, usage)| usage.full || usage.used_percent >= line).collect();
    let is_full = low.iter().any(|(_, usage)| usage.full);
    low.retain(|(_, usage)| usage.full == is_full);
    let ((key, pvc), usage) = low.first()?;
    let remedy = remedy(view, key.name.ends_with("-wal"), pvc.as_ref(), usage);
    let pvcs = in_words(low.iter().map(|((key, _), _)| &key.name));
    Some(if is_full {
        let free = "To free room, run `SET default_transaction_read_only = off`, and then TRUNCATE or DROP a table.";
        let free = if key.name.ends_with("-wal") { "" } else { free };
        let message = format!("No room is left on {pvcs}, where transactions are read-only. {remedy} {free}");
        Finding::yes(Reason::Full, message.trim_end())
    } else {
        Finding::yes(Reason::NearlyFull, format!("Less than a quarter is free on {pvcs}. {remedy}"))
    })
}

/// What gets this volume more room, on its class.
fn remedy(view: &View, is_wal: bool, pvc: Option<&PersistentVolumeClaim>, usage: &VolumeUse) -> String {
    let (class, field) = (pvc.and_then(Pvc::class), if is_wal { "spec.storage.wal" } else { "spec.storage" });
    if pvc.and_then(Pvc::capacity).is_some_and(|capacity| is_shared(capacity, usage)) {
        return format!(
            "The file system is shared, and larger than the claim, so a larger claim would not help. Free room on it, \
             or set {field}.className to move the instances."
        );
    }
    let raise = match (is_wal, view.settings.grow_to) {
        (true, _) => "Raise spec.storage.wal.size",
        (false, None) => "Raise spec.storage.size, or set spec.storage.growTo",
        (false, Some(most)) if most > view.settings.volume_bytes => "The volumes grow by themselves",
        (false, Some(_)) => "Raise spec.storage.growTo",
    };
    match class.filter(|class| !view.snapshot.expandable_classes.contains(*class)) {
        Some(class) => format!(
            "{raise}. The class {class} cannot expand a volume, so each instance is then copied to a new one in turn, \
             which needs room for one more instance."
        ),
        None => format!("{raise}."),
    }
}

pub fn size_ignored(view: Option<&View>) -> Finding {
    let ignored = |view: &View| {
        let data = ("size", view.settings.volume_bytes, view.storage.new_volume_bytes);
        let kept = view.instances.all().filter_map(|instance| instance.wal_pvc.as_ref()?.size()).max();
        let wal = view.settings.wal.as_ref().zip(if view.settings.allow_shrink { None } else { kept });
        let wal = wal.map(|(wal, kept)| ("wal.size", wal.bytes, kept));
        [data].into_iter().chain(wal).find(|(_, wanted, kept)| wanted < kept)
    };
    match view.and_then(ignored) {
        Some((field, wanted, kept)) => Finding::yes(
            Reason::VolumesAreLarger,
            format!(
                "spec.storage.{field} is {}, and the volumes keep their {}. Set it to that, or set \
                 spec.storage.allowShrink to have the instances replaced one at a time.",
                quantity(wanted),
                quantity(kept)
            ),
        ),
        None => Finding::no(Reason::NotIgnored, ""),
    }
}
