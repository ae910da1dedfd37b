//! What Howdah's tuning gains over PostgreSQL's defaults, under pgbench.

use std::time::Duration;

use anyhow::{Result, ensure};
use howdah_chaos::cluster::Cluster;
use howdah_chaos::namespace::Namespace;
use howdah_chaos::pgbench::Pgbench;
use howdah_lab::machine::Lab;
use howdah_lab::progress::step;
use serde_json::{Value, json};

use super::in_namespace;
use super::load::{Clients, run_pgbench};
use super::verdict::{Findings, Unit, median};

/// 1.5 GiB: more than PostgreSQL's default buffers hold, and less than the pod's memory.
const SCALE: u32 = 100;
/// Each line of Howdah's configuration that it has derived from the pod ends in such a comment.
const DEFAULTS: &str = "
    SELECT json_object_agg(name, boot_val) FROM pg_settings
    WHERE name IN (SELECT (regexp_matches(pg_read_file(current_setting('config_file')),
                                          '^(\\w+) = .* # (?:tuned from|Howdah)', 'gn'))[1])";

pub async fn run(lab: &Lab, rounds: usize, length: Duration) -> Result<Findings> {
    let namespace = Namespace::create(lab, "bench").await?;
    let spec = json!({
        "instances": 1,
        "storage": {"size": "32Gi"},
        "resources": {"requests": {"cpu": "1", "memory": "8Gi"}, "limits": {"memory": "8Gi"}},
    });
    in_namespace(&namespace, async {
        let shop = namespace.apply_cluster("shop", spec).await?;
        step("Create a cluster", shop.wait_changed()).await?;
        let defaults: Value = serde_json::from_str(&shop.app_psql(DEFAULTS).await?)?;
        ensure!(defaults["shared_buffers"] == "16384", "these are not PostgreSQL's defaults: {defaults}");
        let pgbench = step("Fill pgbench's tables", Pgbench::prepare(&shop, "rw", SCALE)).await?;
        let mut sides = [("defaults", defaults, Vec::new()), ("tuned", Value::Null, Vec::new())];
        for round in 1..=rounds {
            for (name, parameters, runs) in &mut sides {
                let title = format!("Round {round} of {rounds}: {name}");
                runs.push(step(&title, measure(&shop, &pgbench, parameters, length)).await?);
            }
            // So that neither always goes first.
            sides.reverse();
        }
        sides.sort_by_key(|(name, ..)| *name);
        let [(_, _, defaults), (_, _, tuned)] = sides;
        let mut findings = Findings::default();
        for (index, what) in ["Writes", "Reads", "WAL"].into_iter().enumerate() {
            let [defaults, tuned] =
                [&defaults, &tuned].map(|runs| runs.iter().map(|run| run[index]).collect::<Vec<_>>());
            let [before, after] = [&defaults, &tuned].map(|runs| median(runs).unwrap_or_default());
            let unit = if what == "WAL" { "bytes a transaction" } else { "transactions a second" };
            findings.notes.push(format!("{what}: {before:.0} {unit} with the defaults, and {after:.0} tuned."));
            let share =
                |(default, tuned): (&f64, &f64)| 100.0 * if what == "WAL" { tuned / default } else { default / tuned };
            let shares = defaults.iter().zip(&tuned).map(share).collect();
            findings.add(format!("{what}: tuned cost, of the defaults'"), Unit::Percent, shares, None);
        }
        Ok(findings)
    })
    .await
}

/// The paces of writers and of readers, and the WAL that a transaction takes.
async fn measure(shop: &Cluster, pgbench: &Pgbench, parameters: &Value, length: Duration) -> Result<[f64; 3]> {
    shop.edit(json!({"postgres": {"parameters": parameters}})).await?;
    shop.wait_changed().await?;
    shop.app_psql("VACUUM; CHECKPOINT").await?;
    pgbench.wait_for_server().await?;
    let pace = async |clients, length| {
        let paces = run_pgbench(pgbench, clients, length).await?;
        anyhow::Ok(paces.iter().map(|pace| pace.tps).sum::<f64>() / paces.len() as f64)
    };
    let count = async || {
        let both = shop.app_psql("SELECT pg_current_wal_lsn() - '0/0'; SELECT count(*) FROM pgbench_history").await?;
        anyhow::Ok(both.lines().map(str::parse).collect::<Result<Vec<f64>, _>>()?)
    };
    let (before, writes, after) = (count().await?, pace(Clients::Writers, length).await?, count().await?);
    let reads = pace(Clients::Readers, length / 4).await?;
    Ok([writes, reads, (after[0] - before[0]) / (after[1] - before[1])])
}
