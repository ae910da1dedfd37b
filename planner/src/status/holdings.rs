//! The part of `status.backup` that lists what the repository holds.

use howdah_contract::report::{self, Holdings};
use howdah_crds::backup::BackupType;
use howdah_crds::backup_status::{BackupStatus, EarlierWindow, StoredBackup, Tier};
use howdah_crds::text;
use jiff::Timestamp;

use crate::model::snapshot::seconds;

pub fn report(holdings: Option<&Holdings>, status: &mut BackupStatus) {
    let Holdings { earlier, backups, .. } = holdings.cloned().unwrap_or_default();
    let time = |micros: i64| Timestamp::from_microsecond(micros).ok().map(seconds);
    let window = |earlier: report::EarlierWindow| {
        // Rounded inwards, so that both times as they are shown can be restored.
        let (from, until) = (time(earlier.from_micros.saturating_add(999_999))?, time(earlier.until_micros)?);
        (from.0 <= until.0).then_some(EarlierWindow { incarnation: earlier.incarnation, from, until })
    };
    let backup = |stored: report::StoredBackup| {
        let kind = if stored.incremental { BackupType::Incremental } else { BackupType::Full };
        Some(StoredBackup {
            kept_as: stored.tiers().filter_map(tier).collect(),
            id: stored.id,
            name: stored.name,
            kind,
            finished: time(stored.finished_micros)?,
            size: text::size(stored.stored_bytes),
        })
    };
    status.earlier = earlier.into_iter().filter_map(window).collect();
    status.stored = backups.into_iter().filter_map(backup).collect();
}

fn tier(tier: report::Tier) -> Option<Tier> {
    match tier {
        report::Tier::Unspecified => None,
        report::Tier::Held => Some(Tier::Held),
        report::Tier::Yearly => Some(Tier::Yearly),
        report::Tier::Monthly => Some(Tier::Monthly),
        report::Tier::Weekly => Some(Tier::Weekly),
        report::Tier::Daily => Some(Tier::Daily),
    }
}
