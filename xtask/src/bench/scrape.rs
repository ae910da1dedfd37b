//! How long a scrape takes when there are many tables, and what scrapes leave in the agent's memory.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use howdah_chaos::namespace::Namespace;
use howdah_lab::api;
use howdah_lab::machine::{Cache, Lab};
use howdah_lab::progress::step;
use serde_json::Value;
use tokio::time::interval;

use super::failover::MEBIBYTES_AT_REST;
use super::howdah::Howdah;
use super::subject::Subject;
use super::verdict::{Findings, Target, Unit};
use super::{footprint, in_namespace};

const TABLES: usize = 10_000;
/// One transaction has locks for no more.
const TABLES_AT_ONCE: usize = 250;
const PACE: Duration = Duration::from_millis(500);

pub async fn run(lab: &Lab, runs: u32) -> Result<Findings> {
    let namespace = Namespace::create(lab, "bench").await?;
    in_namespace(&namespace, measure(&namespace, runs)).await
}

async fn measure(namespace: &Namespace, runs: u32) -> Result<Findings> {
    let shop = step("Create a cluster", Howdah::create(namespace, "shop", Value::Null)).await?;
    step(&format!("Create {TABLES} tables"), fill(&shop)).await?;
    let roles = shop.whole().await?;
    let memory = async || {
        let costs = footprint::measure(&shop, Duration::from_secs(1)).await?;
        anyhow::Ok(costs.iter().map(|pod| pod.iter().map(|cost| cost.mebibytes).sum()).collect::<Vec<f64>>())
    };
    let before = memory().await?;
    let timed = scrape_in_turn(namespace, [&roles.primary.pod, &roles.standby()?.pod], runs);
    let millis = step(&format!("Scrape the primary and a standby {runs} times"), timed).await?;

    let mut findings = Findings::default();
    for (name, millis) in ["Scrape of the primary", "Scrape of a standby"].into_iter().zip(millis) {
        findings.add(name, Unit::Milliseconds, millis, Some(Target::Always(100.0)));
    }
    findings.add("Memory at rest, before", Unit::Mebibytes, before, None);
    findings.add("Memory at rest, after", Unit::Mebibytes, memory().await?, Some(Target::Always(MEBIBYTES_AT_REST)));
    Ok(findings)
}

/// With its index and TOAST, each table is four files.
async fn fill(Howdah(cluster): &Howdah) -> Result<()> {
    for first in (0..TABLES).step_by(TABLES_AT_ONCE) {
        let table = |n| format!("CREATE TABLE t{n} (id bigint PRIMARY KEY, body text); INSERT INTO t{n} VALUES (1);");
        let tables: String = (first..first + TABLES_AT_ONCE).map(table).collect();
        cluster.app_psql(&format!("BEGIN; {tables} COMMIT")).await?;
    }
    // Otherwise autovacuum, and the standbys' flushing of all those files, would still be at it during the scrapes.
    let catalogs = "pg_class, pg_attribute, pg_type, pg_index, pg_depend, pg_shdepend, pg_constraint";
    cluster.app_psql(&format!("VACUUM ANALYZE {catalogs}; CHECKPOINT; CREATE TABLE past_the_checkpoint ()")).await?;
    cluster.ensure_instances_agree("SELECT count(*) FROM pg_tables").await?;
    for standby in cluster.record().await?.standbys() {
        cluster.psql(&standby.instance, "CHECKPOINT").await?;
    }
    Ok(())
}

async fn scrape_in_turn(namespace: &Namespace, pods: [&str; 2], runs: u32) -> Result<[Vec<f64>; 2]> {
    let client = api::client(&Cache::locate()?.kubeconfig()).await?;
    // The handshake with the API server is no part of a scrape.
    api::call(client.apiserver_version()).await?;
    let path = kube::core::Request::new(format!("/api/v1/namespaces/{}/pods", namespace.name));
    let (mut pace, mut millis, mut has_sizes) = (interval(PACE), [vec![], vec![]], [false; 2]);
    for (index, pod) in (0..runs).flat_map(|_| pods.into_iter().enumerate()) {
        pace.tick().await;
        let began = Instant::now();
        let page =
            api::call(client.request_text(path.get_subresource("proxy/metrics", &format!("{pod}:9187"))?)).await?;
        millis[index].push(began.elapsed().as_secs_f64() * 1000.0);
        ensure!(page.contains("\npg_exporter_last_scrape_error 0\n"), "a scrape of {pod} was not whole");
        has_sizes[index] |= page.contains("\npg_database_size_bytes{datname=\"app\"}");
    }
    ensure!(has_sizes == [true; 2], "the size of the database was never among the metrics");
    Ok(millis)
}
