//! How soon a new cluster works.

use std::time::Instant;

use anyhow::Result;
use howdah_chaos::namespace::Namespace;
use howdah_lab::machine::Lab;
use howdah_lab::progress::step;

use super::in_namespace;
use super::verdict::{Findings, Target, Unit};

pub async fn run(lab: &Lab, runs: u32) -> Result<Findings> {
    let mut timings = Vec::new();
    for run in 1..=runs {
        let namespace = Namespace::create(lab, "bench").await?;
        timings.push(in_namespace(&namespace, step(&format!("Run {run} of {runs}"), measure(&namespace))).await?);
    }
    let (ready, healthy) = timings.into_iter().unzip();
    let mut findings = Findings::default();
    findings.add("From apply to Ready", Unit::Seconds, ready, Some(Target::Always(20.0)));
    findings.add("From apply to Healthy", Unit::Seconds, healthy, Some(Target::Always(40.0)));
    Ok(findings)
}

async fn measure(namespace: &Namespace) -> Result<(f64, f64)> {
    let applied = Instant::now();
    let cluster = namespace.apply_minimal().await?;
    cluster.wait_for("Ready", true).await?;
    let ready = applied.elapsed();
    cluster.wait_for("Healthy", true).await?;
    Ok((ready.as_secs_f64(), applied.elapsed().as_secs_f64()))
}
