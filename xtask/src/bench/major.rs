//! How long a major upgrade keeps clients out, and whether that grows with the data.

use std::time::Duration;

use anyhow::Result;
use howdah_chaos::changes::{self, Change};
use howdah_chaos::namespace::Namespace;
use howdah_chaos::workload::Style;
use howdah_lab::machine::Lab;
use howdah_lab::progress::step;
use serde_json::json;

use super::GAP;
use super::in_namespace;
use super::verdict::{Findings, Target, Unit, median};

const TABLES: u64 = 500;
const TABLES_AT_ONCE: usize = 25;
/// Seven rows fill a page.
const ROWS_PER_MEBIBYTE: u64 = 7 * 128;

pub struct Plan {
    /// In MiB, the smallest first.
    pub sizes: Vec<u64>,
    pub runs: usize,
}

pub async fn run(lab: &Lab, plan: &Plan, findings: &mut Findings) -> Result<()> {
    let mut first = None;
    for size in &plan.sizes {
        let (mut outages, mut others) = (Vec::new(), Vec::new());
        for _ in 0..plan.runs {
            let namespace = Namespace::create(lab, "bench").await?;
            let (longest, all) = in_namespace(&namespace, measure(&namespace, *size)).await?;
            outages.push(longest.as_secs_f64());
            others.push(all.saturating_sub(longest).as_secs_f64());
        }
        let name = |what: &str| format!("Major, {size} MiB: {what}");
        let growth = median(&outages).zip(first).map(|(now, first): (f64, f64)| 100.0 * now / first);
        let target = first.is_none().then_some(Target::Typical(12.0));
        first = first.or(median(&outages));
        findings.add(name("longest gap"), Unit::Seconds, outages, target);
        findings.add(name("the other gaps together"), Unit::Seconds, others, None);
        if let Some(growth) = growth {
            findings.add(name("against the smaller size"), Unit::Percent, vec![growth], Some(Target::Median(120.0)));
        }
    }
    Ok(())
}

/// Returns the longest gap, and the sum of all.
async fn measure(namespace: &Namespace, size: u64) -> Result<(Duration, Duration)> {
    let mut spec = changes::old_spec();
    (spec["instances"], spec["storage"]["size"]) = (json!(1), json!(format!("{}Gi", 2 + size * 3 / 2048)));
    let cluster = namespace.apply_cluster("shop", spec).await?;
    cluster.wait_changed().await?;
    let rows = size * ROWS_PER_MEBIBYTE / TABLES;
    // Otherwise autovacuum would still be at it during the upgrade.
    let table = |n: &u64| {
        format!(
            "CREATE TABLE t{n} (id bigint PRIMARY KEY, body text);
             INSERT INTO t{n} SELECT n, repeat('x', 1100) FROM generate_series(1, {rows}) n;
             VACUUM (FREEZE, ANALYZE) t{n};"
        )
    };
    let fill = async {
        for batch in (0..TABLES).collect::<Vec<_>>().chunks(TABLES_AT_ONCE) {
            cluster.app_psql(&batch.iter().map(table).collect::<String>()).await?;
        }
        cluster.app_psql("CHECKPOINT").await?;
        cluster.edit(json!({"instances": 3})).await?;
        cluster.wait_changed().await
    };
    step(&format!("Fill three instances with {size} MiB"), fill).await?;

    let writer = cluster.database("rw").await?.start_writing(Style::Reconnecting).await?;
    cluster.begin(Change::Major).await?;
    step("Upgrade", cluster.wait_changed()).await?;
    let ledger = writer.stop().await?;
    ledger.ensure_nothing_lost().await?;
    cluster.ensure_as_specified().await?;
    Ok((ledger.history.outage(), ledger.history.gaps(GAP).into_iter().map(|(from, to)| to.since(from)).sum()))
}
