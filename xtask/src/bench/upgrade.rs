//! What a change costs the clients.

use std::time::Instant;

use anyhow::Result;
use howdah_chaos::changes::{self, Change};
use howdah_chaos::cluster::Cluster;
use howdah_chaos::namespace::Namespace;
use howdah_chaos::workload::Style;
use howdah_lab::machine::Lab;
use howdah_lab::machine::images::Image;
use howdah_lab::progress::step;

use super::verdict::{Findings, Target, Unit};
use super::{GAP, in_namespace, major};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Case {
    Minor,
    Restart,
    Lower,
    Resources,
    Move,
    Reload,
    Scale,
    Grow,
    /// Howdah is replaced by its other build, and back
    Howdah,
    /// From 17 to 18 with 500 tables, at one size of data and at ten times that
    Major,
}

impl Case {
    fn change(self) -> Option<Change> {
        Some(match self {
            Self::Minor => Change::Minor,
            Self::Restart => Change::Restart,
            Self::Lower => Change::Lower,
            Self::Resources => Change::Resources,
            Self::Move => Change::Move,
            Self::Reload => Change::Reload,
            Self::Scale => Change::Scale,
            Self::Grow => Change::Grow,
            Self::Major => Change::Major,
            Self::Howdah => return None,
        })
    }

    fn interrupts(self) -> bool {
        matches!(self, Self::Minor | Self::Restart | Self::Lower | Self::Resources | Self::Move)
    }
}

#[derive(Default)]
struct Runs {
    longest_gaps: Vec<f64>,
    gaps: Vec<f64>,
    errors: Vec<f64>,
    lengths: Vec<f64>,
}

/// `builds` are two images of Howdah, the first of which is installed.
pub async fn run(lab: &Lab, cases: &[Case], runs: usize, major: &major::Plan, builds: [&str; 2]) -> Result<Findings> {
    lab.provide(Image::EarlierMinor).await?;
    let mut findings = Findings::default();
    for case in cases {
        if *case == Case::Major {
            major::run(lab, major, &mut findings).await?;
            continue;
        }
        let namespace = Namespace::create(lab, "bench").await?;
        let measured = in_namespace(&namespace, measure(&namespace, *case, runs, builds)).await?;
        if *case == Case::Howdah {
            lab.install(builds[0]).await?;
        }
        let mut add = |what: &str, unit, runs, target| findings.add(format!("{case:?}: {what}"), unit, runs, target);
        add("longest gap", Unit::Seconds, measured.longest_gaps, case.interrupts().then_some(Target::Typical(1.0)));
        match case.interrupts() {
            true => add("gaps", Unit::Count, measured.gaps, Some(Target::Median(1.0))),
            false => add("dropped connections", Unit::Count, measured.errors, Some(Target::Always(0.0))),
        }
        add("from edit to Healthy", Unit::Seconds, measured.lengths, None);
    }
    Ok(findings)
}

async fn measure(namespace: &Namespace, case: Case, runs: usize, builds: [&str; 2]) -> Result<Runs> {
    let cluster = namespace.apply_cluster("shop", changes::spec()).await?;
    cluster.wait_changed().await?;
    let mut measured = Runs::default();
    for run in 1..=runs {
        let style = if case.interrupts() { Style::Reconnecting } else { Style::OneSession };
        let (writer, began) = (cluster.database("rw").await?.start_writing(style).await?, Instant::now());
        step(&format!("{case:?}, run {run} of {runs}"), make(&cluster, case, builds[run % 2])).await?;
        measured.lengths.push(began.elapsed().as_secs_f64());
        let ledger = if writer.is_running() { writer.stop().await? } else { writer.abandon().await };
        ledger.ensure_nothing_lost().await?;
        cluster.ensure_as_specified().await?;
        measured.longest_gaps.push(ledger.history.outage().as_secs_f64());
        measured.gaps.push(ledger.history.gaps(GAP).len() as f64);
        measured.errors.push(ledger.history.errors().count() as f64);
    }
    Ok(measured)
}

async fn make(cluster: &Cluster, case: Case, build: &str) -> Result<()> {
    if let Some(change) = case.change() {
        cluster.begin(change).await?;
        return cluster.wait_changed().await.map(drop);
    }
    cluster.lab().install(build).await?;
    cluster.wait_for_agents(build).await.map(drop)
}
