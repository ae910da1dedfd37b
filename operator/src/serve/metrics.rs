//! The operator's own metrics.

use std::time::Instant;

use prometheus::core::Collector;
use prometheus::proto::MetricFamily;
use prometheus::{Gauge, GaugeVec, TextEncoder};

use crate::clients::context::Context;
use crate::counters::{COUNTERS, options};

/// Only the leader has a context, and knows of clusters.
pub fn page(leading: Option<&Context>) -> prometheus::Result<String> {
    let build = options("build_info", "The operator's version.").const_label("version", env!("CARGO_PKG_VERSION"));
    let mut families = gauge(build, 1)?;
    families.extend(gauge(options("leader", "Whether this replica leads."), leading.is_some().into())?);
    families.extend(COUNTERS.all().into_iter().flat_map(Collector::collect));
    if let Some(context) = leading {
        families.extend(of_leader(context)?);
    }
    families.retain(|family| !family.get_metric().is_empty());
    TextEncoder::new().encode_to_string(&families)
}

fn gauge(options: prometheus::Opts, value: usize) -> prometheus::Result<Vec<MetricFamily>> {
    let gauge = Gauge::with_opts(options)?;
    gauge.set(value as f64);
    Ok(gauge.collect())
}

fn of_leader(context: &Context) -> prometheus::Result<Vec<MetricFamily>> {
    let (census, (objects, bytes)) = (context.queue.borrow().census(Instant::now()), context.cache.size());
    let mut families = Vec::new();
    for (name, help, value) in [
        ("clusters", "Clusters that the operator knows of.", census.clusters),
        ("unchecked_clusters", "Clusters not checked since this replica began to lead.", census.unchecked),
        ("paused_clusters", "Clusters that are paused.", census.paused),
        ("failing_clusters", "Clusters whose last reconcile failed.", census.failing),
        ("dead_letters", "Clusters that keep failing, and are tried only rarely.", census.dead_letters.len()),
        ("due_passes", "Reconciles that are due and wait for a place.", census.due),
        ("running_passes", "Reconciles under way.", census.running),
        ("unlisted_watches", "Watches that have yet to list their kind.", context.cache.unlisted()),
        ("cached_objects", "Objects in the cache.", objects),
        ("cached_bytes", "Their size.", bytes),
    ] {
        families.extend(gauge(options(name, help), value)?);
    }
    let dead = GaugeVec::new(options("dead_letter", "A cluster that keeps failing."), &["namespace", "pg_cluster"])?;
    census
        .dead_letters
        .iter()
        .for_each(|cluster| dead.with_label_values(&[&cluster.namespace, &cluster.name]).set(1.0));
    families.extend(dead.collect());
    Ok(families)
}
