//! Holds what clients were told against what the cluster has.

use anyhow::Result;

use crate::cluster::{Cluster, pod_of};
use crate::workload::{History, Ledger};

/// Returns the violations.
pub async fn check(cluster: &Cluster, ledgers: &[Ledger]) -> Result<Vec<String>> {
    let mut violations = Vec::new();
    for ledger in ledgers {
        let stored = ledger.stored().await?;
        for (what, values) in [
            ("acknowledged commits are lost", ledger.history.missing_from(&stored)),
            ("writes were refused and are stored", ledger.history.refused_among(&stored)),
        ] {
            violations.extend(values.first().map(|first| format!("{} {what}; the first is {first}.", values.len())));
        }
    }
    if let Some((old, new)) = History::rival_timelines(ledgers.iter().map(|ledger| &ledger.history)) {
        violations.push(format!("Two primaries acknowledged at once: timeline {old} took a write after {new} had."));
    }
    let digest = "SELECT count(*), md5(string_agg(writer || ' ' || value, ',' ORDER BY writer, value)) FROM ledger";
    violations.extend(cluster.ensure_instances_agree(digest).await.err().map(|error| format!("{error:#}")));

    let record = cluster.record().await?;
    cluster.psql(record.leader()?, "\\connect app\nCREATE EXTENSION IF NOT EXISTS amcheck").await?;
    cluster.ensure_instances_agree("SELECT count(*) FROM pg_extension").await?;
    for voter in &record.voters {
        let amcheck =
            format!("exec {} --container postgres -- pg_amcheck --heapallindexed app", pod_of(&voter.instance));
        let outcome = cluster.namespace.kubectl().words(&amcheck).done().await;
        violations.extend(outcome.err().map(|error| format!("pg_amcheck on {}: {error:#}", voter.instance)));
    }
    Ok(violations)
}
