//! `kubectl howdah load` and `dump`, beside PostgreSQL's own programs in the pod.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use howdah_chaos::cluster::{Cluster, pod_of};
use howdah_chaos::laptop::Laptop;
use howdah_chaos::namespace::Namespace;
use howdah_lab::machine::{self, Build, Lab};
use howdah_lab::process::Run;
use howdah_lab::progress::step;
use serde_json::json;

use super::in_namespace;
use super::verdict::{Findings, Target, Unit};

const TABLES: u64 = 8;
/// With its share of two indexes.
const ROW_BYTES: u64 = 225;
const PATIENCE: Duration = Duration::from_mins(30);
const FOLDER: &str = "/var/lib/howdah/bench";

pub struct Plan {
    pub sizes_in_mebibytes: Vec<u64>,
    pub runs: usize,
    pub build: Build,
}

struct Case {
    name: &'static str,
    plugin: &'static str,
    beside: &'static str,
    /// It holds from a size of 1 GiB.
    target: Option<Target>,
}

/// The dumps come first, since the loads read them. Both sides load into the database `copy`.
const CASES: [Case; 4] = [
    Case { name: "dump, custom", plugin: "dump -f dump --overwrite", beside: "pg_dump -Fc -f dump app", target: None },
    Case {
        name: "dump, plain",
        plugin: "dump -f dump.sql --overwrite",
        beside: "pg_dump -f dump.sql app",
        target: None,
    },
    Case {
        name: "load, custom",
        plugin: "load -f dump -d copy --jobs 2",
        beside: "createdb copy && pg_restore --jobs 2 -d copy dump",
        target: Some(Target::Median(110.0)),
    },
    Case {
        name: "load, plain",
        plugin: "load -f dump.sql -d copy",
        beside: "createdb copy && psql -q -v ON_ERROR_STOP=1 -f dump.sql copy",
        target: None,
    },
];

pub async fn run(lab: &Lab, plan: &Plan) -> Result<Findings> {
    let mut findings = Findings::default();
    for &size in &plan.sizes_in_mebibytes {
        let namespace = Namespace::create(lab, "bench").await?;
        in_namespace(&namespace, measure(&namespace, plan, size, &mut findings)).await?;
    }
    Ok(findings)
}

async fn measure(namespace: &Namespace, plan: &Plan, size: u64, findings: &mut Findings) -> Result<()> {
    let spec = json!({"instances": 1, "storage": {"size": format!("{}Mi", 4096 + 12 * size)}});
    let shop = namespace.apply_cluster("shop", spec).await?;
    step("Create a cluster", shop.wait_changed()).await?;
    let rows = (size << 20) / ROW_BYTES / TABLES;
    let filled = step("Fill its tables", fill(&shop, rows)).await?;
    findings.notes.push(format!("The database of {size} MiB has {filled}."));
    let laptop = Laptop::with_plugin(namespace, &machine::programs(plan.build)?).await?;
    let pod = pod_of(shop.record().await?.leader()?);
    for case in CASES {
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        for run in 1..=plan.runs {
            let plugin = laptop.script(&format!("kubectl howdah {}", case.plugin));
            let exec = namespace.kubectl().args(["exec", &pod]).words("--container postgres -- sh -c");
            let beside = exec.arg(format!("mkdir -p {FOLDER} && cd {FOLDER} && {}", case.beside));
            let mut sides = [("Howdah", plugin, &mut ours), ("in the pod", beside, &mut theirs)];
            // So that neither always goes first.
            sides.rotate_left(run % 2);
            for (side, command, seconds) in sides {
                shop.app_psql("DROP DATABASE IF EXISTS copy WITH (FORCE); CHECKPOINT").await?;
                seconds.push(step(&format!("{}, run {run}: {side}", case.name), time(command)).await?);
                if case.name.starts_with("load") {
                    let found = shop.app_psql(&format!("\\connect copy\nSELECT count(*) FROM orders_{TABLES}")).await?;
                    ensure!(found == rows.to_string(), "{found} rows of {rows} were loaded");
                }
            }
        }
        let shares = ours.iter().zip(&theirs).map(|(ours, theirs)| 100.0 * ours / theirs).collect();
        findings.add(format!("{size} MiB: {}", case.name), Unit::Seconds, ours, None);
        findings.add("  in the pod", Unit::Seconds, theirs, None);
        findings.add(
            format!("  {} against that", case.name),
            Unit::Percent,
            shares,
            case.target.filter(|_| size >= 1024),
        );
    }
    Ok(())
}

async fn time(command: Run) -> Result<f64> {
    let began = Instant::now();
    command.deadline(PATIENCE).done().await?;
    Ok(began.elapsed().as_secs_f64())
}

/// Returns the size of the database.
async fn fill(shop: &Cluster, rows: u64) -> Result<String> {
    for table in 1..=TABLES {
        let sql = format!(
            "SET ROLE app;
             CREATE TABLE orders_{table} AS
                 SELECT n AS id, n * 7919 % 100003 AS customer, timestamptz '2026-01-01Z' + n * interval '1s' AS placed,
                        format('order %s, paid by card, to be left with a neighbour: %s%s', n, md5(n::text), md5((-n)::text)) AS note
                 FROM generate_series(1::bigint, {rows}) n;
             ALTER TABLE orders_{table} ADD PRIMARY KEY (id);
             CREATE INDEX ON orders_{table} (customer, placed);
             VACUUM ANALYZE orders_{table}"
        );
        shop.app_psql(&sql).await?;
    }
    shop.app_psql("SELECT pg_size_pretty(pg_database_size('app'))").await
}
