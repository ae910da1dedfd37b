//! When backups and drills run.

use std::fmt;

use howdah_contract::backup_settings::{BackupSchedule, BackupSettings};
use howdah_crds::backup::BackupType;
use howdah_crds::schedule::{Cron, Zone};

use crate::model::naming::fingerprint;
use crate::model::view::View;

const FIRST_INCREMENTAL_VERSION: u32 = 17;

pub struct Schedules {
    pub backups: Vec<BackupSchedule>,
    pub drills: Cron,
}

/// When a cluster's default schedules run: the same for good, and not all clusters at once.
struct Slot {
    minute: u64,
    hour: u64,
    weekday: u64,
}

impl Slot {
    fn of(view: &View) -> Self {
        let number = u64::from_str_radix(&fingerprint((&view.snapshot.namespace, view.name())), 16).unwrap_or_default();
        Self { minute: number % 60, hour: number / 60 % 6, weekday: number / 360 % 7 }
    }

    fn cron(&self, weekdays: impl fmt::Display) -> Option<Cron> {
        Cron::parse(&format!("{} {} * * {weekdays}", self.minute, self.hour)).ok()
    }
}

/// None until the cluster has data, and its version is known.
pub fn in_force(view: &View, backup: &BackupSettings) -> Option<Schedules> {
    let version = if view.leadership.has_been_founded { view.leadership.major_version? } else { return None };
    let slot = Slot::of(view);
    // Midway between two full backups, so that a chain of incremental ones is tried too.
    let midway = || Slot { hour: (slot.hour + 3) % 6, ..slot }.cron((slot.weekday + 4) % 7);
    let drills = backup.drills.cron.clone().or_else(midway)?;
    Some(Schedules { backups: backup.schedules.clone().or_else(|| defaults(&slot, version))?, drills })
}

fn defaults(slot: &Slot, version: u32) -> Option<Vec<BackupSchedule>> {
    let schedule = |name: &str, kind, weekdays: String| {
        let (name, cron) = (name.to_owned(), slot.cron(weekdays)?);
        Some(BackupSchedule { name, cron, zone: Zone::default(), kind, suspend: false })
    };
    if version < FIRST_INCREMENTAL_VERSION {
        return Some(vec![schedule("daily", BackupType::Full, "*".to_owned())?]);
    }
    let others: Vec<String> = (0..7).filter(|day| *day != slot.weekday).map(|day| day.to_string()).collect();
    Some(vec![
        schedule("weekly", BackupType::Full, slot.weekday.to_string())?,
        schedule("daily", BackupType::Incremental, others.join(","))?,
    ])
}
