//! What the operator costs: with one real cluster on the lab, and with many whose pods and agents are played.

mod agents;
mod many;
mod one;
mod stage;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use howdah_lab::machine::Lab;
use howdah_lab::machine::audit::Request;

use super::verdict::{Findings, Target, Unit};

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Case {
    /// One real cluster, and the size of the image
    One,
    /// Many clusters, with no pods running
    Many,
}

pub struct Plan {
    pub cases: Vec<Case>,
    /// In rising order.
    pub sizes: Vec<u16>,
    pub window: Duration,
    pub restarts: u8,
    /// The operator's program, of the build that is on the lab.
    pub program: PathBuf,
}

pub async fn run(lab: &Lab, plan: &Plan) -> Result<Findings> {
    let mut findings = Findings::default();
    if plan.cases.contains(&Case::One) {
        one::measure(lab, plan.window, &mut findings).await?;
    }
    if plan.cases.contains(&Case::Many) {
        many::measure(plan, &mut findings).await?;
    }
    Ok(findings)
}

/// There should be none. The first few are named.
fn count(findings: &mut Findings, name: String, requests: &[Request], test: impl Fn(&Request) -> bool) {
    let found: Vec<&Request> = requests.iter().filter(|request| test(request)).collect();
    if !found.is_empty() {
        findings.notes.push(format!("{name}: {:#?}", &found[..found.len().min(5)]));
    }
    findings.add(name, Unit::Count, vec![found.len() as f64], Some(Target::Always(0.0)));
}
