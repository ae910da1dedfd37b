//! How large the volumes are, how full, and the size that `storage.growTo` gives them.

use howdah_contract::report::VolumeUse;
use howdah_contract::settings::{Settings, Volume};
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube_core::ResourceExt;

use super::instance::Instance;
use super::instances::Instances;
use super::labels::{STORAGE_ANNOTATION, WAL_ANNOTATION};
use super::pvc::{Pvc, quantity};
use super::snapshot::Snapshot;

/// From here on a volume grows, and the condition `DiskLow` is true.
pub const LOW_PERCENT: u32 = 80;

pub struct Storage {
    /// The size of a new volume. It must have room for the data, unless the spec says that less will do.
    pub new_volume_bytes: u64,
    /// Settings that take a share of the volume must fit the smallest.
    pub smallest_volume_bytes: u64,
    /// What the limits on WAL are shares of, where some instance has a volume for it. That is twice its size, since
    /// the data takes none of it.
    pub wal_scale_bytes: Option<u64>,
    wants_wal_volume: bool,
}

impl Storage {
    pub fn new(snapshot: &Snapshot, settings: &Settings, instances: &Instances) -> Self {
        let sizes = || instances.all().filter_map(|instance| instance.pvc.as_ref()?.size());
        let former = snapshot.status.restore.as_ref().map(|restore| restore.volume_bytes.unsigned_abs());
        let new_volume_bytes = match settings.allow_shrink {
            true => settings.volume_bytes,
            false => sizes().chain(former).fold(settings.volume_bytes, u64::max),
        };
        let scale = |instance: &Instance| match &instance.wal_pvc {
            Some(pvc) => pvc.size().or(pvc.claimed_bytes()).map(|bytes| bytes.saturating_mul(2)),
            None => instance.pvc.as_ref()?.size(),
        };
        let any_has_wal_volume = instances.all().any(|instance| instance.wal_pvc.is_some());
        Self {
            new_volume_bytes,
            smallest_volume_bytes: sizes().fold(new_volume_bytes, u64::min),
            wal_scale_bytes: if any_has_wal_volume { instances.all().filter_map(scale).min() } else { None },
            wants_wal_volume: settings.wal.is_some(),
        }
    }

    /// An instance keeps what it was made with, whatever the spec says by now.
    pub fn has_wal_volume(&self, instance: &Instance) -> bool {
        // A PVC that a person has made says nothing of it.
        let was_given = |pvc: &PersistentVolumeClaim| {
            let says = |annotation| pvc.annotations().contains_key(annotation);
            says(WAL_ANNOTATION) || !says(STORAGE_ANNOTATION) && self.wants_wal_volume
        };
        instance.wal_pvc.is_some() || instance.pvc.as_ref().map_or(self.wants_wal_volume, was_given)
    }
}

/// The value of [`STORAGE_ANNOTATION`] for a PVC that is made now.
pub fn request(settings: &Settings) -> String {
    let text =
        |volume: &Volume| format!("{}/{}", quantity(volume.bytes), volume.class_name.as_deref().unwrap_or_default());
    [settings.data_volume()].iter().chain(&settings.wal).map(text).collect::<Vec<_>>().join("+")
}

/// The PVCs remember how far they have grown, so the spec is never written.
pub fn grown_size(snapshot: &Snapshot, settings: &Settings, instances: &Instances) -> u64 {
    let lasting = instances.all().filter(|instance| instance.is_provisioned() && !instance.pvc_is_deleted());
    let wanted = lasting.filter_map(|instance| next_size(instance).max(instance.pvc.as_ref()?.claimed_bytes())).max();
    let wanted = wanted.max(snapshot.status.restore.as_ref().map(|restore| restore.volume_bytes.unsigned_abs()));
    wanted.zip(settings.grow_to).map_or(0, |(wanted, most)| wanted.min(most)).max(settings.volume_bytes)
}

/// The file system is larger than the volume, and others may have filled it.
pub fn is_shared(capacity: u64, usage: &VolumeUse) -> bool {
    usage.size_bytes > capacity / 10 * 11
}

/// It follows from what the volume has, and so stays the same until that has grown.
fn next_size(instance: &Instance) -> Option<u64> {
    let (usage, capacity) = (instance.answer?.volumes.first()?, instance.pvc.as_ref()?.capacity()?);
    // A smaller file system has yet to follow its volume.
    let is_the_volumes = usage.size_bytes >= capacity / 10 * 7 && !is_shared(capacity, usage);
    let grain = if capacity < 4 << 30 { 128 << 20 } else { 1 << 30 };
    (is_the_volumes && (usage.full || usage.used_percent >= LOW_PERCENT))
        .then(|| (capacity / 2 * 3).next_multiple_of(grain))
}
