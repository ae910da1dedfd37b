//! The metrics that come from the agent itself.

use howdah_contract::config::AgentConfig;
use howdah_contract::job::{Drill, DrillOutcome, LAST_DRILL_KEY, LAST_GOOD_DRILL_KEY};
use howdah_proto::Phase;

use super::text::{Kind, Page};
use crate::SecretData;
use crate::state::status::AgentStatus;

pub fn of_instance(AgentStatus { status, report, .. }: &AgentStatus, config: &AgentConfig, page: &mut Page) {
    page.gauge("howdah_primary", u8::from(matches!(status.phase(), Phase::Serving | Phase::Blocked)));
    page.gauge("howdah_ready", u8::from(status.ready));
    page.add("howdah_phase", Kind::Gauge, &[("phase", &format!("{:?}", status.phase()))], 1);
    page.gauge("howdah_instances", config.quorum_size.unwrap_or(config.instances.len()));
    if let Some(record) = &report.record {
        page.add("howdah_elections_total", Kind::Counter, &[], record.epoch.0.saturating_sub(1));
        page.gauge("howdah_voters", record.voter_set.voters.len());
        page.gauge("howdah_copies", record.voter_set.copies);
    }
    if report.record.as_ref().is_some_and(|record| record.replica.is_some()) {
        page.gauge("howdah_source_failing", u8::from(!status.source_trouble.is_empty()));
    }
    let volumes = || ["data", "wal"].map(|name| [("volume", name)]).into_iter().zip(&status.volumes);
    volumes().for_each(|(label, it)| page.add("howdah_volume_size_bytes", Kind::Gauge, &label, it.size_bytes));
    volumes().for_each(|(label, it)| {
        page.add("howdah_volume_used_ratio", Kind::Gauge, &label, f64::from(it.used_percent) / 100.0)
    });
    volumes().for_each(|(label, it)| page.add("howdah_volume_full", Kind::Gauge, &label, u8::from(it.full)));
    let Some(archive) = &status.archive else {
        return;
    };
    page.gauge("howdah_archive_failing", u8::from(!archive.failure.is_empty()));
    if let Some(backups) = &archive.backups {
        page.gauge("howdah_backups", backups.count);
        page.gauge("howdah_backups_size_bytes", backups.stored_bytes);
        page.gauge("howdah_restorable", u8::from(backups.restorable_from_micros.is_some()));
        let instants = [
            ("howdah_restorable_from_timestamp_seconds", backups.restorable_from_micros),
            ("howdah_last_backup_timestamp_seconds", backups.newest_micros),
        ];
        for (name, micros) in instants {
            micros.inspect(|micros| page.gauge(name, micros / 1_000_000));
        }
    }
}

pub fn of_drills(drills: &SecretData) -> Page {
    let mut page = Page::default();
    let outcome = |key| Some(serde_json::from_slice::<Drill>(drills.get(key)?).ok()?.outcome);
    page.gauge(
        "howdah_last_drill_failed",
        u8::from(matches!(outcome(LAST_DRILL_KEY), Some(DrillOutcome::Failed { .. }))),
    );
    if let Some(DrillOutcome::Passed { finished, restore_millis, .. }) = outcome(LAST_GOOD_DRILL_KEY) {
        page.gauge("howdah_last_good_drill_timestamp_seconds", finished.as_second());
        page.gauge("howdah_last_good_drill_restore_seconds", restore_millis as f64 / 1000.0);
    }
    page
}
