//! How full the volumes are, and the size that `storage.growTo` gives them.

use howdah_contract::report::VolumeUse;
use howdah_contract::settings::Settings;

use crate::claim::Claim;
use crate::snapshot::{Instance, Snapshot};

/// From here on a volume grows, and the condition `DiskLow` is true.
pub const LOW_PERCENT: u32 = 80;

/// The claims remember how far they have grown, so the spec is never written.
pub fn grown_size<'a>(
    snapshot: &Snapshot,
    settings: &Settings,
    instances: impl Iterator<Item = &'a Instance<'a>>,
) -> u64 {
    let wanted = instances.filter(|it| it.is_provisioned() && !it.claim_is_deleted());
    let wanted = wanted.filter_map(|it| next_size(it).max(it.claim.as_ref()?.claimed_bytes())).max();
    let wanted = wanted.max(snapshot.status.restore.as_ref().map(|restore| restore.volume_bytes.unsigned_abs()));
    wanted.zip(settings.grow_to).map_or(0, |(wanted, most)| wanted.min(most)).max(settings.volume_bytes)
}

/// The file system is larger than the volume, and others may have filled it.
pub fn is_shared(capacity: u64, usage: &VolumeUse) -> bool {
    usage.size_bytes > capacity / 10 * 11
}

/// It follows from what the volume has, and so stays the same until that has grown.
fn next_size(instance: &Instance) -> Option<u64> {
    let (usage, capacity) = (instance.answer?.volumes.first()?, instance.claim.as_ref()?.capacity()?);
    // A smaller file system has yet to follow its volume.
    let is_the_volumes = usage.size_bytes >= capacity / 10 * 7 && !is_shared(capacity, usage);
    let grain = if capacity < 4 << 30 { 128 << 20 } else { 1 << 30 };
    (is_the_volumes && (usage.full || usage.used_percent >= LOW_PERCENT))
        .then(|| (capacity / 2 * 3).next_multiple_of(grain))
}
