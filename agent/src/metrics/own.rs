//! The metrics that come from the agent itself.

use howdah_contract::config::AgentConfig;
use howdah_contract::job::{Drill, DrillOutcome, LAST_DRILL_KEY, LAST_GOOD_DRILL_KEY};
use howdah_proto::Phase;

use super::page::{Kind, Page};
use crate::SecretData;
use crate::state::status::AgentStatus;

pub fn of_instance(AgentStatus { status, report, .. }: &AgentStatus, config: &AgentConfig, page: &mut Page) {
    page.gauge("howdah_primary", matches!(status.phase(), Phase::Serving | Phase::Blocked));
    page.gauge("howdah_ready", status.ready);
    page.add("howdah_phase", Kind::Gauge, &[("phase", &format!("{:?}", status.phase()))], 1.0);
    page.gauge("howdah_instances", config.quorum_size.unwrap_or(config.instances.len()) as f64);
    if let Some(record) = &report.record {
        page.add("howdah_elections_total", Kind::Counter, &[], record.epoch.0.saturating_sub(1) as f64);
        page.gauge("howdah_voters", record.voter_set.voters.len() as f64);
        page.gauge("howdah_copies", record.voter_set.copies as f64);
    }
    if report.record.as_ref().is_some_and(|record| record.replica.is_some()) {
        page.gauge("howdah_source_failing", !status.source_trouble.is_empty());
    }
    let volumes = || ["data", "wal"].map(|name| [("volume", name)]).into_iter().zip(&status.volumes);
    volumes().for_each(|(label, volume)| {
        page.add("howdah_volume_size_bytes", Kind::Gauge, &label, volume.size_bytes as f64)
    });
    volumes().for_each(|(label, volume)| {
        page.add("howdah_volume_used_ratio", Kind::Gauge, &label, f64::from(volume.used_percent) / 100.0)
    });
    volumes().for_each(|(label, volume)| page.add("howdah_volume_full", Kind::Gauge, &label, volume.full.into()));
    let Some(archive) = &status.archive else {
        return;
    };
    page.gauge("howdah_archive_failing", !archive.failure.is_empty());
    if let Some(backups) = &archive.backups {
        page.gauge("howdah_backups", backups.count);
        page.gauge("howdah_backups_size_bytes", backups.stored_bytes as f64);
        page.gauge("howdah_restorable", backups.restorable_from_micros.is_some());
        let instants = [
            ("howdah_restorable_from_timestamp_seconds", backups.restorable_from_micros),
            ("howdah_last_backup_timestamp_seconds", backups.newest_micros),
        ];
        for (name, micros) in instants {
            micros.inspect(|micros| page.gauge(name, (micros / 1_000_000) as f64));
        }
    }
}

pub fn of_drills(drills: &SecretData) -> Page {
    let mut page = Page::default();
    let outcome = |key| Some(serde_json::from_slice::<Drill>(drills.get(key)?).ok()?.outcome);
    page.gauge("howdah_last_drill_failed", matches!(outcome(LAST_DRILL_KEY), Some(DrillOutcome::Failed { .. })));
    if let Some(DrillOutcome::Passed { finished, restore_millis, .. }) = outcome(LAST_GOOD_DRILL_KEY) {
        page.gauge("howdah_last_good_drill_timestamp_seconds", finished.as_second() as f64);
        page.gauge("howdah_last_good_drill_restore_seconds", restore_millis as f64 / 1000.0);
    }
    page
}
