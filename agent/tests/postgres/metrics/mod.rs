//! What agents tell Prometheus, and what `deploy/monitoring` makes of it.

mod alerts;
mod pages;
mod prometheus;
mod shipped;

use std::time::Duration;

use anyhow::Result;
use howdah_contract::job::{DRILL_FORMAT, Drill, DrillOutcome, LAST_DRILL_KEY, LAST_GOOD_DRILL_KEY};
use howdah_crds::backup::BackupType;
use jiff::Timestamp;

use crate::harness::{Cluster, DRILLS};

async fn get(url: impl reqwest::IntoUrl) -> Result<String> {
    let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).timeout(Duration::from_secs(60)).build()?;
    Ok(client.get(url).send().await?.text().await?)
}

/// As a drill's Job does. An agent that has just been scraped takes minutes to look again.
fn record_drill(cluster: &Cluster, outcome: DrillOutcome) {
    let has_passed = matches!(outcome, DrillOutcome::Passed { .. });
    let drill = Drill { format: DRILL_FORMAT, job: "drill".to_owned(), started: Timestamp::now(), outcome };
    let keys = [LAST_DRILL_KEY].into_iter().chain(has_passed.then_some(LAST_GOOD_DRILL_KEY));
    let entries = keys.map(|key| (key.to_owned(), serde_json::to_vec(&drill).unwrap()));
    cluster.register.secrets.lock().unwrap().entry(DRILLS.to_owned()).or_default().extend(entries);
}

fn record_good_drill(cluster: &Cluster) {
    let (backup, finished) = ("any".to_owned(), Timestamp::now());
    record_drill(cluster, DrillOutcome::Passed { backup, finished, restore_millis: 1500 });
}

async fn make_restorable(cluster: &Cluster) {
    cluster.archive_where(|archive| archive.backups.is_some()).await;
    cluster.backup(BackupType::Full).await;
    cluster.archive_where(|it| it.backups.as_ref().is_some_and(|it| it.restorable_from_micros.is_some())).await;
}
