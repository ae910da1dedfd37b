//! What a scrape returns, and what it may cost.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use futures::future::join_all;
use howdah_contract::pod::METRICS_PORT;

use super::shipped::MANUAL;
use super::{get, make_restorable, record_good_drill};
use crate::harness::backups::archived;
use crate::harness::{Cluster, Instance, eventually, old_postgres_bin};

/// The name, type and labels of each metric but the settings. Those under `pg_` are postgres_exporter 0.20's.
/// A star marks what only a primary has.
const SERIES: &str = include_str!("series.txt");

struct Scrape(String);

impl Scrape {
    async fn of(instance: &Instance) -> Result<Self> {
        get(format!("http://{}:{METRICS_PORT}/metrics", instance.ip)).await.map(Self)
    }

    fn samples(&self) -> impl Iterator<Item = (&str, f64)> {
        let samples = self.0.lines().filter(|line| !line.starts_with('#')).map(|line| line.rsplit_once(' ').unwrap());
        samples.map(|(series, value)| (series, value.parse().unwrap()))
    }

    fn value(&self, series: &str) -> Option<f64> {
        self.samples().find(|(name, _)| *name == series).map(|(_, value)| value)
    }

    /// As lines of [`SERIES`]. Neither a type nor a series may come twice.
    fn listed(&self) -> BTreeSet<String> {
        let (mut types, mut seen) = (BTreeMap::new(), BTreeSet::new());
        for (name, kind) in self.0.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split_once(' ')) {
            assert_eq!(types.insert(name, kind), None, "{name} comes twice");
        }
        let describe = |(series, _)| {
            assert!(seen.insert(series), "{series} comes twice");
            let (name, labels) = str::split_once(series, '{').unwrap_or((series, ""));
            let labels = labels.split("\",").filter_map(|label| Some(label.split_once('=')?.0));
            [name, types[name]].into_iter().chain(labels).collect::<Vec<_>>().join(" ")
        };
        self.samples().map(describe).filter(|line| !line.starts_with("pg_settings_")).collect()
    }
}

/// For a restorable cluster that has had a drill. Instance 0 leads.
pub async fn have_the_listed_series(cluster: &Cluster, major: u32) {
    let listed = || SERIES.lines().filter(|line| major >= 17 || !line.starts_with("pg_stat_checkpointer_"));
    for (n, is_primary) in [(0, 1.0), (1, 0.0)] {
        let expected = listed().filter(|line| n == 0 || !line.ends_with('*'));
        let expected: BTreeSet<_> = expected.map(|line| line.trim_end_matches(" *").to_owned()).collect();
        let scrape = eventually("the listed series", async || {
            let scrape = Scrape::of(&cluster[n]).await?;
            let odd: Vec<_> = scrape.listed().symmetric_difference(&expected).cloned().collect();
            ensure!(odd.is_empty(), "db-{n} differs in {odd:#?}");
            Ok(scrape)
        })
        .await;
        for (series, value) in [
            ("pg_up", 1.0),
            ("pg_exporter_last_scrape_error", 0.0),
            ("pg_replication_is_replica", 1.0 - is_primary),
            ("howdah_primary", is_primary),
            ("howdah_elections_total", 0.0),
            ("pg_settings_shared_buffers_bytes", f64::from(16 << 20)),
            ("pg_settings_checkpoint_warning_seconds", 30.0),
            ("pg_settings_deadlock_timeout_seconds", 1.0),
            ("pg_settings_log_temp_files_bytes", -1.0),
            ("pg_settings_fsync", 1.0),
        ] {
            assert_eq!(scrape.value(series), Some(value), "{series} of db-{n}");
        }
        assert_eq!(scrape.value("pg_settings_statement_timeout_seconds"), None, "that is the scrape's own");
        assert!(scrape.0.contains(&format!("short_version=\"{major}.")));
    }
}

#[test]
fn the_manual_has_each_of_howdahs_own_metrics() {
    let served = SERIES.lines().filter_map(|line| line.split(' ').next()).filter(|name| name.starts_with("howdah_"));
    let rows = MANUAL.lines().filter(|line| line.starts_with("| `howdah_")).filter_map(|row| row.split('|').nth(1));
    let described = rows.flat_map(|names| names.split('`')).filter(|name| name.starts_with("howdah_"));
    // Only a replica has it, and the test of the alerts makes one.
    assert_eq!(described.collect::<BTreeSet<_>>(), served.chain(["howdah_source_failing"]).collect());
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn the_oldest_version_has_the_same_series_and_scrapes_share_one_session() {
    let cluster = Cluster::running_from(&old_postgres_bin(), 2, |config| {
        archived(config);
        // A primary that lets nobody in would be replaced.
        config.failover_after_millis = 30_000;
    })
    .await;
    record_good_drill(&cluster);
    make_restorable(&cluster).await;
    have_the_listed_series(&cluster, 14).await;
    a_name_stays_text(&cluster[0]).await;
    a_lock_costs_only_the_metrics_behind_it(&cluster[0]).await;
    a_server_that_lets_nobody_in_gets_one_caller(&cluster[0]).await;
}

async fn a_name_stays_text(primary: &Instance) {
    primary.sql("CREATE ROLE \"ü\"\"} 1\npg_up 0 \\\" CONNECTION LIMIT 7").await.unwrap();
    primary.sql("CREATE DATABASE latin TEMPLATE template0 ENCODING 'LATIN1' LOCALE 'C'").await.unwrap();
    let latin = primary.connect_to("latin", "postgres").await.unwrap();
    latin.batch_execute("CREATE ROLE ä; CREATE ROLE ö").await.unwrap();
    let scrape = Scrape::of(primary).await.unwrap();
    assert_eq!(scrape.value(r#"pg_roles_connection_limit{rolname="ü\"} 1\npg_up 0 \\"}"#), Some(7.0));
    assert_eq!(["pg_up", "pg_exporter_last_scrape_error"].map(|name| scrape.value(name)), [Some(1.0), Some(0.0)]);
    assert!(scrape.listed().contains("pg_roles_connection_limit gauge rolname"));
}

async fn a_lock_costs_only_the_metrics_behind_it(primary: &Instance) {
    let locker = primary.connect_to("postgres", "postgres").await.unwrap();
    locker.batch_execute("BEGIN; LOCK pg_stat_bgwriter").await.unwrap();
    let scrape = Scrape::of(primary).await.unwrap();
    let names = ["pg_up", "pg_exporter_last_scrape_error", "pg_settings_fsync", "pg_stat_bgwriter_buffers_alloc_total"];
    assert_eq!(names.map(|name| scrape.value(name)), [Some(1.0), Some(1.0), Some(1.0), None]);
}

async fn a_server_that_lets_nobody_in_gets_one_caller(primary: &Instance) {
    let locker = primary.connect("postgres").await.unwrap();
    // Every new session reads this catalog before its own timeouts apply.
    locker.batch_execute("BEGIN; LOCK pg_database").await.unwrap();
    for scrape in join_all((0..8).map(|_| Scrape::of(primary))).await {
        let scrape = scrape.unwrap();
        assert_eq!(["pg_up", "howdah_voters"].map(|name| scrape.value(name)), [Some(0.0), Some(2.0)]);
    }
    let newcomers =
        "SELECT count(*) FROM pg_locks WHERE NOT granted AND pid NOT IN (SELECT pid FROM pg_stat_get_activity(NULL))";
    let waiting: i64 = locker.query_one(newcomers, &[]).await.unwrap().get(0);
    assert!((1..=4).contains(&waiting), "one scrape should wait, and at most three other tasks, but {waiting} do");
    drop(locker);
    let is_up = async || Scrape::of(primary).await?.value("pg_up").filter(|up| *up == 1.0).context("it is down");
    eventually("a good scrape", is_up).await;
}
