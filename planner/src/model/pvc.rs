//! What a PersistentVolumeClaim says of its volume.

use howdah_crds::units::Amount;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, PersistentVolumeClaimSpec};
use kube_core::ResourceExt;

pub trait Pvc {
    /// It is bound, or asks for a particular volume or a copy of one, so there may be data behind it.
    fn is_provisioned(&self) -> bool;
    fn is_deleted(&self) -> bool;
    fn claimed_bytes(&self) -> Option<u64>;
    /// None until it is bound.
    fn capacity(&self) -> Option<u64>;
    fn class(&self) -> Option<&str>;
    /// Its author chose its volume, so it gets the same one whenever it is applied. Any other PVC is as empty after a
    /// disaster as on the first day.
    fn names_its_volume(&self) -> bool;

    /// What its volume is sure to hold. None unless it has one, and keeps it.
    fn size(&self) -> Option<u64> {
        if !self.is_provisioned() || self.is_deleted() {
            return None;
        }
        Some(self.claimed_bytes()?.min(self.capacity().unwrap_or(u64::MAX)))
    }
}

impl Pvc for PersistentVolumeClaim {
    fn is_provisioned(&self) -> bool {
        self.spec.as_ref().is_some_and(|spec| {
            has_volume_name(spec)
                || spec.data_source.is_some()
                || spec.data_source_ref.is_some()
                || spec.selector.is_some()
        })
    }

    fn is_deleted(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }

    fn claimed_bytes(&self) -> Option<u64> {
        let requests = self.spec.as_ref()?.resources.as_ref()?.requests.as_ref()?;
        Some(Amount::parse(&requests.get("storage")?.0)?.whole())
    }

    fn capacity(&self) -> Option<u64> {
        Some(Amount::parse(&self.status.as_ref()?.capacity.as_ref()?.get("storage")?.0)?.whole())
    }

    fn class(&self) -> Option<&str> {
        self.spec.as_ref()?.storage_class_name.as_deref()
    }

    fn names_its_volume(&self) -> bool {
        let was_matched = self.annotations().contains_key("pv.kubernetes.io/bound-by-controller");
        !was_matched && self.spec.as_ref().is_some_and(has_volume_name)
    }
}

fn has_volume_name(spec: &PersistentVolumeClaimSpec) -> bool {
    spec.volume_name.as_ref().is_some_and(|name| !name.is_empty())
}

/// A quantity, in the largest unit that loses nothing.
pub fn quantity(bytes: u64) -> String {
    let units = [
        ("Ti", 1 << 40),
        ("T", 10u64.pow(12)),
        ("Gi", 1 << 30),
        ("G", 10u64.pow(9)),
        ("Mi", 1 << 20),
        ("M", 1_000_000),
    ];
    let (unit, scale) = units.into_iter().find(|(_, scale)| bytes.is_multiple_of(*scale)).unwrap_or(("", 1));
    format!("{}{unit}", bytes / scale)
}
