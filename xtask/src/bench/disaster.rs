//! How many seconds of commits are lost with everything but the bucket.

use anyhow::{Context, Result};
use howdah_chaos::backups::{BackupType, Repository};
use howdah_chaos::cluster::{Cluster, PATIENCE_SECONDS};
use howdah_chaos::namespace::Namespace;
use howdah_chaos::pgbench::Pgbench;
use howdah_chaos::workload::Style;
use howdah_lab::api::{Kind, Object};
use howdah_lab::machine::Lab;
use howdah_lab::progress::{note, step};
use howdah_lab::topology::Host;
use serde_json::{Value, json};

use super::in_namespace;
use super::pressure::Pressure;
use super::trial::phases;
use super::verdict::{Findings, Target, Unit};

const SCALE: u32 = 10;
/// The source's own Secret, which is taken away so that it stores nothing once its nodes are back.
const KEYS: &str = "keys-of-the-source";

pub async fn run(lab: &Lab, runs: usize) -> Result<Findings> {
    let namespace = Namespace::create(lab, "bench").await?;
    let measure = async {
        let repository = Repository::over_tls(&namespace)?.install(&namespace).await?;
        let keys = namespace.api.get(Kind::SECRET, repository.text("/credentialsSecret")).await?["data"].take();
        let keys = json!({"metadata": {"name": KEYS}, "data": keys});
        let mut own = repository.clone();
        own["credentialsSecret"] = KEYS.into();
        namespace.api.create(Kind::SECRET, keys.clone()).await?;
        let shop =
            namespace.apply_cluster("shop", json!({"storage": {"size": "8Gi"}, "backup": {"repository": own}})).await?;
        shop.first_backup().await?;
        Pgbench::prepare(&shop, "rw", SCALE).await?;
        let mut losses = Vec::new();
        for (run, phase) in (1..=runs).zip(phases(rand::random())) {
            losses.push(step(&format!("Disaster {run} of {runs}"), strike(&shop, &repository, run, phase)).await?);
            note(&format!("the commits of the last {:.2} s were lost", losses[run - 1]));
            namespace.api.create(Kind::SECRET, keys.clone()).await?;
        }
        Ok(losses)
    };
    let mut findings = Findings::default();
    let losses = in_namespace(&namespace, measure).await?;
    findings.add("Age of the oldest commit that is lost", Unit::Seconds, losses, Some(Target::Always(2.0)));
    Ok(findings)
}

async fn strike(shop: &Cluster, repository: &Value, run: usize, phase: f64) -> Result<f64> {
    let (lab, namespace) = (shop.lab(), &shop.namespace);
    let primary = shop.node_of(shop.wait_healthy().await?.leader()?).await?;
    shop.back_up(&format!("before-{run}"), BackupType::Full, PATIENCE_SECONDS).await?;
    let writer = shop.database("rw").await?.start_writing(Style::OneSession).await?;
    let pressure = Pressure::start(shop, "rw", primary).await?;
    tokio::time::sleep(std::time::Duration::from_secs_f64(2.0 * phase)).await;

    // Commits and uploads must end at the same instant.
    lab.cut(primary).await?;
    lab.power_off(&Host::NODES).await?;
    let ledger = writer.so_far();
    namespace.api.delete(Kind::SECRET, KEYS).await?;
    lab.heal().await?;
    lab.power_on(&Host::NODES).await?;
    pressure.stop().await?;

    let spec =
        json!({"instances": 1, "storage": {"size": "8Gi"}, "bootstrap": {"restore": {"repository": repository}}});
    let copy = namespace.apply_cluster(&format!("copy{run}"), spec).await?;
    copy.settle(PATIENCE_SECONDS).await?.success()?;
    let restored = ledger.found_in(&copy).await?;
    copy.discard().await?;
    let history = &ledger.history;
    let end = history.last_acknowledged_at().context("nothing was acknowledged")?;
    let oldest = history.missing_from(&restored).into_iter().filter_map(|value| history.acknowledged_at(value)).min();
    Ok(oldest.map_or(0.0, |oldest| end.since(oldest).as_secs_f64()))
}
