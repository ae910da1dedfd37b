//! The part of `status.backup` that lists what the repository holds.

use howdah_contract::report::{self, Holdings};
use howdah_crds::backup::BackupType;
use howdah_crds::backup_status::{BackupStatus, EarlierWindow, StoredBackup};
use howdah_crds::text;
use jiff::Timestamp;

use crate::model::snapshot::seconds;

pub fn report(holdings: Option<&Holdings>, status: &mut BackupStatus) {
    let Holdings { earlier, backups } = holdings.cloned().unwrap_or_default();
    let time = |micros: i64| Timestamp::from_microsecond(micros).ok().map(seconds);
    let window = |it: report::EarlierWindow| {
        // Rounded inwards, so that both times as they are shown can be restored.
        let (from, until) = (time(it.from_micros.saturating_add(999_999))?, time(it.until_micros)?);
        (from.0 <= until.0).then_some(EarlierWindow { incarnation: it.incarnation, from, until })
    };
    let backup = |it: report::StoredBackup| {
        let kind = if it.incremental { BackupType::Incremental } else { BackupType::Full };
        Some(StoredBackup {
            id: it.id,
            name: it.name,
            kind,
            finished: time(it.finished_micros)?,
            size: text::size(it.stored_bytes),
        })
    };
    status.earlier = earlier.into_iter().filter_map(window).collect();
    status.stored = backups.into_iter().filter_map(backup).collect();
}
