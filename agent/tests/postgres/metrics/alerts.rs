//! Every alert is quiet on a healthy cluster, and fires when its cause is brought about. Every panel has data.

use std::collections::BTreeSet;
use std::fs;

use anyhow::Context;
use howdah_contract::job::DrillOutcome;
use howdah_contract::replica::ReplicaConfig;
use jiff::Timestamp;
use rustix::process::Signal;
use serde_json::Value;
use tokio_postgres::Client;

use super::prometheus::Prometheus;
use super::shipped::{self, text};
use super::{make_restorable, pages, record_drill, record_good_drill};
use crate::harness::backups::archived;
use crate::harness::{Cluster, DRILLS, eventually, major, postgres_bin};

/// The thresholds that a test cannot wait for, and those that take their place.
const LOWERED: [(&str, &str, &str); 8] = [
    ("HowdahStandbyLagging", "> 60", "> 2"),
    ("HowdahFrequentElections", "> 3", "> 0"),
    ("HowdahSlotHoldsWal", "> 0.5", "> 0.05"),
    ("HowdahArchiveLate", "> 900", "> 2"),
    ("HowdahBackupTooOld", "> 50 * 3600", "> 2"),
    ("HowdahDrillTooOld", "> 15 * 86400", "> 2"),
    ("HowdahLongTransaction", "> 3600", "> 2"),
    ("HowdahWraparound", "> 1e9", "> 2000"),
];
/// The volumes here are folders on a disk that may be nearly full.
const RAISED: (&str, &str, &str) = ("HowdahVolumeFillingUp", "> 0.85", "> 0.995");
const CONNECTIONS: usize = 30;

/// Each alert twice, with no `for`: with the thresholds that ship, and with those lowered.
fn rules() -> Vec<Value> {
    let rule = |mut alert: Value, thresholds: &str, edits: &[(&str, &str, &str)]| {
        for (name, from, to) in edits.iter().chain([&RAISED]) {
            if alert["alert"] == *name {
                alert["expr"] = format!("{}{to}", text(&alert, "expr").trim().strip_suffix(from).unwrap()).into();
            }
        }
        (alert["for"], alert["labels"]["thresholds"]) = ("0s".into(), thresholds.into());
        alert
    };
    let both = |alert: Value| [rule(alert.clone(), "shipped", &[]), rule(alert, "lowered", &LOWERED)];
    shipped::alerts().into_iter().flat_map(both).collect()
}

struct Watch {
    prometheus: Prometheus,
    fired: BTreeSet<String>,
}

impl Watch {
    /// Waits for an alert with the lowered thresholds whose summary has these words.
    async fn fires(&mut self, name: &str, words: &str) {
        eventually(name, async || {
            let alerts = self.prometheus.api("alerts", &[]).await?["alerts"].take();
            let is_it = |alert: &&Value| {
                let (labels, summary) = (&alert["labels"], text(&alert["annotations"], "summary"));
                [
                    &labels["alertname"],
                    &labels["thresholds"],
                    &labels["namespace"],
                    &labels["pg_cluster"],
                    &alert["state"],
                ] == [name, "lowered", "test", "db", "firing"]
                    && summary.contains(words)
                    && !summary.contains("<error")
            };
            alerts.as_array().into_iter().flatten().find(is_it).map(drop).context(format!("there are {alerts}"))
        })
        .await;
        self.fired.insert(name.to_owned());
    }

    /// Waits until the rules have seen all three instances, and only these alerts fire.
    async fn only(&self, thresholds: &str, expected: &[&str]) {
        self.prometheus.finds("count(count_over_time(howdah_ready[1m]) > 2 and howdah_ready == 1) == 3").await;
        eventually("alerts to end", async || {
            let firing = self.prometheus.query(&format!("ALERTS{{thresholds='{thresholds}'}}")).await?;
            let names: BTreeSet<_> = firing.iter().map(|alert| text(&alert["metric"], "alertname")).collect();
            names.iter().eq(expected).then_some(()).context(format!("{names:?} fire"))
        })
        .await;
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn prometheus_fills_the_dashboard_and_fires_each_alert_for_its_cause() {
    let mut cluster = Cluster::new(3, |config| {
        archived(config);
        config.tuning.parameters.insert("max_connections".to_owned(), CONNECTIONS.to_string());
    });
    record_good_drill(&cluster);
    let mut watch = Watch { prometheus: Prometheus::start(&cluster, &rules()), fired: BTreeSet::new() };
    (0..3).for_each(|n| cluster[n].start());
    cluster.healthy().await;
    cluster[0].connect("app").await.unwrap().batch_execute("CREATE TABLE t (v bigint)").await.unwrap();
    watch.fires("HowdahNotRestorable", "test/db ").await;
    make_restorable(&cluster).await;

    watch.fires("HowdahBackupTooOld", "test/db ").await;
    watch.fires("HowdahDrillTooOld", "test/db ").await;
    watch.only("shipped", &[]).await;
    watch.only("lowered", &["HowdahBackupTooOld", "HowdahDrillTooOld"]).await;
    every_panel_has_data(&watch.prometheus).await;
    pages::have_the_listed_series(&cluster, major(&postgres_bin())).await;

    trouble_that_leaves_it_serving(&cluster, &mut watch).await;
    let ((), as_replica) = tokio::join!(instances_are_lost_one_by_one(&mut cluster, &mut watch), a_source_is_missing());
    watch.fired.extend(as_replica);

    assert_eq!(watch.fired, shipped::alerts().iter().map(|alert| text(alert, "alert").to_owned()).collect());
}

async fn a_source_is_missing() -> BTreeSet<String> {
    let cluster = Cluster::running(1, |_| {}).await;
    let mut watch = Watch { prometheus: Prometheus::start(&cluster, &rules()), fired: BTreeSet::new() };
    let replica = ReplicaConfig { connection_secret: Some("absent".to_owned()), ..ReplicaConfig::default() };
    cluster.register.config.send_modify(|config| config.replica = Some(replica));
    watch.fires("HowdahSourceFailing", "test/db ").await;
    watch.fired
}

/// Also checks that each label in a legend is there.
async fn every_panel_has_data(prometheus: &Prometheus) {
    let mut values = vec![("$__rate_interval".to_owned(), "1m".to_owned())];
    let filled = |query: &str, values: &[(String, String)]| {
        values.iter().fold(query.to_owned(), |query, (variable, value)| query.replace(variable, value))
    };
    for [name, selector, label] in shipped::variables() {
        let labels = prometheus.finds(&filled(&selector, &values)).await;
        values.push((format!("${name}"), text(&labels, &label).to_owned()));
    }
    let targets = shipped::targets();
    assert!(!targets.is_empty());
    for target in targets {
        let labels = prometheus.finds(&filled(text(&target, "expr"), &values)).await;
        for (label, _) in text(&target, "legendFormat").split("{{").filter_map(|part| part.split_once("}}")) {
            assert!(labels[label].is_string(), "{target} gives {labels}");
        }
    }
}

async fn trouble_that_leaves_it_serving(cluster: &Cluster, watch: &mut Watch) {
    let (claims, probe) = (&cluster[0].layout.claims, cluster[2].layout.volume.join("probe"));
    // The agent's next write to this volume finds no room.
    std::os::unix::fs::symlink("/dev/full", probe.with_extension("new")).unwrap();
    fs::rename(probe.with_extension("new"), &probe).unwrap();
    fs::rename(claims, claims.with_extension("away")).unwrap();
    cluster[1].sql("SELECT pg_wal_replay_pause()").await.unwrap();

    let burn = "DO $$ BEGIN FOR n IN 1..2000 LOOP PERFORM pg_current_xact_id(); COMMIT; END LOOP; END $$";
    let client = cluster[0].connect("postgres").await.unwrap();
    for sql in [
        "SET synchronous_commit = off",
        burn,
        "SELECT pg_create_physical_replication_slot('forgotten', true)",
        "CREATE TABLE damaged (v int)",
        "SELECT pg_switch_wal()",
    ] {
        client.batch_execute(sql).await.unwrap();
    }
    cluster.write().await;
    cluster[0].sql("SELECT pg_switch_wal()").await.unwrap();
    let file = cluster[0].sql("SELECT pg_relation_filepath('damaged')").await.unwrap();
    fs::write(cluster[0].layout.data().join(file), [1; 8192]).unwrap();
    assert!(cluster[0].sql("SELECT * FROM damaged").await.is_err());
    client.batch_execute("BEGIN").await.unwrap();
    let mut crowd: Vec<Client> = Vec::new();
    while let Ok(client) = cluster[0].connect("app").await {
        crowd.push(client);
        assert!(crowd.len() < CONNECTIONS);
    }

    for (name, words) in [
        ("HowdahConnectionsRunningOut", "test/db-0 uses"),
        ("HowdahLongTransaction", "in app on test/db-0"),
        ("HowdahWraparound", "app in test/db "),
        ("HowdahSlotHoldsWal", "forgotten on test/db-0"),
        ("HowdahChecksumFailures", "test/db-0"),
        ("HowdahStandbyLagging", "test/db-1"),
        ("HowdahArchivingFails", "test/db "),
        ("HowdahArchiveLate", "test/db "),
        ("HowdahVolumeFillingUp", "data volume of test/db-2 is 100% full"),
        ("HowdahVolumeFull", "data volume of test/db-2"),
    ] {
        watch.fires(name, words).await;
    }
    cluster[1].sql("SELECT pg_wal_replay_resume()").await.unwrap();
    fs::rename(claims.with_extension("away"), claims).unwrap();
    fs::remove_file(probe).unwrap();
}

async fn instances_are_lost_one_by_one(cluster: &mut Cluster, watch: &mut Watch) {
    // For the next primary, no drill has ever passed.
    cluster.register.secrets.lock().unwrap().remove(DRILLS);
    record_drill(
        cluster,
        DrillOutcome::Failed { finished: Timestamp::now(), message: "damaged".to_owned(), damaged: None },
    );
    cluster[0].terminate().await;
    watch.fires("HowdahInstanceUnreachable", "test/db-0").await;
    watch.fires("HowdahFrequentElections", "test/db has had ").await;
    watch.fires("HowdahTooFewVoters", "test/db is short of 1 ").await;
    watch.fires("HowdahDrillFailed", "test/db.").await;
    watch.prometheus.finds("ALERTS{alertname='HowdahDrillTooOld', instance!='test/db-0'}").await;

    let primary = if cluster.record().primary.unwrap().instance == "db-1".into() { 1 } else { 2 };
    cluster[3 - primary].crash();
    watch.fires("HowdahWritesBlocked", &format!("test/db-{primary}")).await;

    watch.prometheus.finds("absent(ALERTS{alertname=~'HowdahNoPrimary|HowdahPostgresDown'})").await;
    // It must not come back.
    fs::remove_file(cluster[primary].layout.data().join("global/pg_filenode.map")).unwrap();
    cluster[primary].signal_postgres(Signal::KILL);
    watch.fires("HowdahPostgresDown", &format!("test/db-{primary}")).await;
    watch.fires("HowdahNoPrimary", "test/db ").await;
}
