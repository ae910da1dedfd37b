//! How long writes stop when a primary is lost, and what it costs to be ready for that.

use std::time::Duration;

use anyhow::{Result, ensure};
use howdah_chaos::namespace::Namespace;
use howdah_lab::machine::Lab;
use howdah_lab::machine::images::Image;
use howdah_lab::progress::{note, step};
use serde_json::{Value, json};

use super::footprint::{self, Cost};
use super::howdah::Howdah;
use super::patroni::{Patroni, Timers};
use super::subject::Subject;
use super::trial::{self, Fault, Outage};
use super::verdict::{Findings, Target, Unit};
use super::{in_namespace, log_folder, steps};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Case {
    /// The primary's node loses power
    Lost,
    /// The same, with failover.after: 1s
    #[value(name = "lost-1s")]
    LostQuickly,
    /// The primary's postgres is killed
    Killed,
    /// A switchover is requested
    Switchover,
    /// The primary's pod is deleted
    Deleted,
    /// The primary's volume takes no writes
    Hung,
    /// Each of its writes takes a second
    Crawling,
    /// Its node loses 30% of the packets each way
    Lossy,
    /// Its node receives nothing
    Deaf,
    /// Nothing that its node sends arrives
    Mute,
    /// Of five instances in three zones, the primary and a standby lose power
    Zone,
    /// A switchover while neither the operator nor Kubernetes' controllers run
    Uncontrolled,
    /// Memory and CPU while nothing happens
    Rest,
}

pub struct Plan {
    pub cases: Vec<Case>,
    pub runs: usize,
    /// None leaves Patroni out.
    pub patroni_runs: Option<usize>,
    /// How long CPU at rest is counted.
    pub window: Duration,
}

/// The outages' names, and Howdah's targets in seconds.
const OUTAGES: [(Case, &str, f64); 12] = [
    (Case::Lost, "Node lost", 3.8),
    (Case::LostQuickly, "Node lost, with after: 1s", 1.8),
    (Case::Killed, "postgres killed", 0.8),
    (Case::Switchover, "Switchover on request", 0.6),
    (Case::Deleted, "Pod deleted", 1.5),
    (Case::Hung, "Disk hung", 8.0),
    (Case::Crawling, "Disk crawling", 8.0),
    (Case::Lossy, "30% of packets lost", 8.0),
    (Case::Deaf, "Nothing received", 4.0),
    (Case::Mute, "Nothing sent arrives", 4.0),
    (Case::Zone, "Zone lost", 4.0),
    (Case::Uncontrolled, "Switchover, no controllers", 1.0),
];
/// The cases that are measured for Patroni too.
const COMPARED: [Case; 4] = [Case::Lost, Case::Killed, Case::Switchover, Case::Rest];
const PATRONI_ROWS: [&str; 2] = ["  Patroni, default timers", "  Patroni, fastest timers"];
pub(super) const MEBIBYTES_AT_REST: f64 = 16.0;
const MILLICORES_AT_REST: f64 = 3.0;

/// What was measured of one manager.
#[derive(Default)]
struct Results {
    outages: Vec<(Case, Outage)>,
    /// In the primary's pod, and in a standby's.
    rest: Option<[Vec<Cost>; 2]>,
}

impl Plan {
    fn has(&self, case: Case) -> bool {
        self.cases.contains(&case)
    }
}

impl Results {
    fn of(&self, case: Case) -> impl Iterator<Item = &Outage> {
        self.outages.iter().filter(move |(of, _)| *of == case).map(|(_, outage)| outage)
    }

    fn add(&mut self, case: Case, outages: Vec<Outage>) {
        self.outages.extend(outages.into_iter().map(|outage| (case, outage)));
    }
}

pub async fn run(lab: &Lab, plan: &Plan) -> Result<Findings> {
    let patroni_runs = plan.patroni_runs.filter(|_| COMPARED.into_iter().any(|case| plan.has(case)));
    if patroni_runs.is_some() {
        lab.provide(Image::Patroni).await?;
    }
    let namespace = Namespace::create(lab, "bench").await?;
    let mut howdah = in_namespace(&namespace, measure_howdah(&namespace, plan)).await?;
    if plan.has(Case::Zone) {
        let namespace = Namespace::create(lab, "bench").await?;
        howdah.add(Case::Zone, in_namespace(&namespace, lose_zones(&namespace, plan.runs)).await?);
    }
    let patroni = match patroni_runs {
        Some(runs) => {
            let namespace = Namespace::create(lab, "bench").await?;
            in_namespace(&namespace, measure_patroni(&namespace, plan, runs)).await
        }
        None => Ok(Default::default()),
    };
    // Howdah's figures took minutes, and are worth seeing even so.
    let patroni = patroni.inspect_err(|_| note(&tabulate(plan, &howdah, &Default::default()).render()))?;
    let mut findings = tabulate(plan, &howdah, &patroni);
    if !howdah.outages.is_empty() {
        findings.notes.insert(0, format!("Each run's logs, merged by time, are in {}", log_folder().display()));
    }
    Ok(findings)
}

async fn measure_howdah(namespace: &Namespace, plan: &Plan) -> Result<Results> {
    let mut results = Results::default();
    let mut power_cut = Vec::new();
    if plan.cases.iter().any(|case| ![Case::LostQuickly, Case::Zone].contains(case)) {
        let shop = step("Create a cluster", Howdah::create(namespace, "shop", Value::Null)).await?;
        if plan.has(Case::Rest) {
            results.rest = Some(step("Watch it at rest", footprint::measure(&shop, plan.window)).await?);
        }
        let faults = [
            (Case::Killed, Fault::PostgresKilled),
            (Case::Switchover, Fault::Switchover),
            (Case::Deleted, Fault::PodDeleted),
            (Case::Hung, Fault::DiskHung),
            (Case::Crawling, Fault::DiskCrawling),
            (Case::Lossy, Fault::PacketsLost(30, 30)),
            (Case::Deaf, Fault::PacketsLost(0, 100)),
            (Case::Mute, Fault::PacketsLost(100, 0)),
        ];
        for (case, fault) in faults.into_iter().filter(|(case, _)| plan.has(*case)) {
            results.add(case, series(&[&shop], fault, plan.runs).await?.concat());
        }
        if plan.has(Case::Uncontrolled) {
            let (lab, group) = (&namespace.lab, [&shop]);
            lab.scale_operator(0).await?;
            let outages =
                lab.while_frozen("kube-controller-manager", series(&group, Fault::Switchover, plan.runs)).await;
            lab.start_operator().await?;
            results.add(Case::Uncontrolled, outages??.concat());
        }
        power_cut.extend(plan.has(Case::Lost).then_some((Case::Lost, shop)));
    }
    if plan.has(Case::LostQuickly) {
        let quick = step(
            "Create a cluster with after: 1s",
            Howdah::create(namespace, "quick", json!({"failover": {"after": "1s"}})),
        )
        .await?;
        power_cut.push((Case::LostQuickly, quick));
    }
    if !power_cut.is_empty() {
        let group: Vec<_> = power_cut.iter().map(|(_, cluster)| cluster).collect();
        for ((case, _), outages) in power_cut.iter().zip(series(&group, Fault::NodeLost, plan.runs).await?) {
            results.add(*case, outages);
        }
    }
    Ok(results)
}

/// Each of the lab's nodes is a zone.
async fn lose_zones(namespace: &Namespace, runs: usize) -> Result<Vec<Outage>> {
    let fields = json!({"instances": 5, "placement": {"nodes": "Off", "zones": "Required"}});
    let five = step("Create a cluster of five", Howdah::create(namespace, "five", fields)).await?;
    Ok(series(&[&five], Fault::ZoneLost, runs).await?.concat())
}

/// The variants share a power cut, which they mostly spend waiting. In the short outages they would compete for CPU.
async fn measure_patroni(namespace: &Namespace, plan: &Plan, runs: usize) -> Result<[Results; 2]> {
    let create = |timers| Patroni::create(namespace, timers);
    let both = async { tokio::try_join!(create(Timers::Default), create(Timers::Fastest)) };
    let (default, fastest) = step("Create two clusters of Patroni's", both).await?;
    let mut results: [Results; 2] = Default::default();
    if plan.has(Case::Rest) {
        let watch = |patroni| footprint::measure(patroni, plan.window);
        let costs = step("Watch them at rest", async { tokio::try_join!(watch(&default), watch(&fastest)) }).await?;
        (results[0].rest, results[1].rest) = (Some(costs.0), Some(costs.1));
    }
    for (patroni, results) in [&default, &fastest].into_iter().zip(&mut results) {
        let faults = [(Case::Killed, Fault::PostgresKilled), (Case::Switchover, Fault::Switchover)];
        for (case, fault) in faults.into_iter().filter(|(case, _)| plan.has(*case)) {
            results.add(case, series(&[patroni], fault, runs).await?.concat());
        }
    }
    if plan.has(Case::Lost) {
        for (results, outages) in results.iter_mut().zip(series(&[&default, &fastest], Fault::NodeLost, runs).await?) {
            results.add(Case::Lost, outages);
        }
    }
    Ok(results)
}

/// Strikes some clusters again and again, and returns the outages of each. A run that does not count is made up for.
async fn series<S: Subject>(group: &[&S], fault: Fault, runs: usize) -> Result<Vec<Vec<Outage>>> {
    let mut all = vec![Vec::new(); group.len()];
    let names = group.iter().map(|subject| subject.name()).collect::<Vec<_>>().join(" and ");
    let has_enough = |outages: &Vec<Outage>| outages.iter().filter(|outage| !outage.api_was_out).count() >= runs;
    for (run, phase) in (1..).zip(trial::phases(rand::random())) {
        if all.iter().all(has_enough) {
            break;
        }
        ensure!(run <= 2 * runs, "the API was out in more than half of the runs: is the machine busy?");
        let outages = step(&format!("{fault:?} on {names}, {run} of {runs}"), trial::run(group, fault, phase)).await?;
        for ((subject, outage), all) in group.iter().zip(outages).zip(&mut all) {
            note(&format!("     {} took no writes for {:.2} s", subject.name(), outage.seconds()));
            trial::keep_log(&format!("{}-{fault:?}-{run}", subject.name()), &outage.gap, &outage.log)?;
            all.push(outage);
        }
    }
    Ok(all)
}

fn tabulate(plan: &Plan, howdah: &Results, patroni: &[Results; 2]) -> Findings {
    let rivals = || PATRONI_ROWS.into_iter().zip(patroni);
    let mut findings = Findings::default();
    let mut breakdown = Vec::new();
    for (case, name, target) in OUTAGES.into_iter().filter(|(case, ..)| plan.has(*case)) {
        add_outages(&mut findings, name, howdah.of(case), Some(Target::Typical(target)));
        for (name, rival) in rivals().filter(|(_, rival)| rival.of(case).next().is_some()) {
            add_outages(&mut findings, name, rival.of(case), None);
        }
        let counted = howdah.of(case).filter(|outage| !outage.api_was_out);
        breakdown.push((name, counted.map(|outage| steps::split(&outage.gap, &outage.log)).collect()));
    }
    if !breakdown.is_empty() {
        findings.notes.push(steps::table(&breakdown));
        let all = [("Acknowledged commits lost", howdah)].into_iter().chain(rivals());
        for (name, results) in all.filter(|(_, results)| !results.outages.is_empty()) {
            let lost = results.outages.iter().map(|(_, outage)| outage.lost as f64).collect();
            findings.add(name, Unit::Count, lost, Some(Target::Always(0.0)));
        }
    }
    for (pod, role) in ["primary", "standby"].into_iter().enumerate() {
        let Some(costs) = howdah.rest.as_ref().map(|rest| &rest[pod]) else { break };
        let part = |cost: &Cost| format!("{} {:.1} MiB and {:.1} m", cost.process, cost.mebibytes, cost.millicores);
        findings.notes.push(format!("At rest, {role}: {}", costs.iter().map(part).collect::<Vec<_>>().join(", ")));
        let mut add = |what: &str, unit, target, amount: fn(&Cost) -> f64| {
            let sum = |costs: &[Cost]| vec![costs.iter().map(amount).sum()];
            findings.add(format!("{what} at rest, {role}"), unit, sum(costs), Some(Target::Always(target)));
            for (name, rest) in rivals().filter_map(|(name, rival)| Some((name, rival.rest.as_ref()?))) {
                findings.add(name, unit, sum(&rest[pod]), None);
            }
        };
        add("Memory", Unit::Mebibytes, MEBIBYTES_AT_REST, |cost| cost.mebibytes);
        add("CPU", Unit::Millicores, MILLICORES_AT_REST, |cost| cost.millicores);
    }
    findings
}

/// Outages that overlap one of the API get a row of their own, with no target.
fn add_outages<'a>(
    findings: &mut Findings,
    name: &str,
    outages: impl Iterator<Item = &'a Outage>,
    target: Option<Target>,
) {
    let (apart, counted): (Vec<_>, Vec<_>) = outages.partition(|outage| outage.api_was_out);
    let seconds = |outages: Vec<&Outage>| outages.into_iter().map(Outage::seconds).collect();
    findings.add(name, Unit::Seconds, seconds(counted), target);
    if !apart.is_empty() {
        findings.add("    while the API was out", Unit::Seconds, seconds(apart), None);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::moment;

    /// Judges runs of a killed postgres: their milliseconds, whether the API was out, and the commits lost.
    fn judge(runs: &[(u64, bool, usize)]) -> Result<(), String> {
        let mut results = Results::default();
        let outage = |&(millis, api_was_out, lost): &(u64, bool, usize)| {
            let gap = moment(0).unwrap()..moment(millis * 1000).unwrap();
            Outage { gap, api_was_out, lost, log: Vec::new() }
        };
        results.add(Case::Killed, runs.iter().map(outage).collect());
        let plan = Plan { cases: vec![Case::Killed], runs: runs.len(), patroni_runs: None, window: Duration::ZERO };
        tabulate(&plan, &results, &Default::default()).judge().map_err(|error| error.to_string())
    }

    #[test]
    fn an_outage_of_the_api_excuses_time_and_no_loss() {
        let missed = |name: &str| Err(format!("missed the target for: {name}"));
        assert_eq!(judge(&[(700, false, 0), (9000, true, 0)]), Ok(()));
        assert_eq!(judge(&[(700, false, 0), (9000, false, 0)]), missed("postgres killed"));
        assert_eq!(judge(&[(700, true, 0)]), missed("postgres killed"));
        assert_eq!(judge(&[(700, false, 0), (9000, true, 1)]), missed("Acknowledged commits lost"));
    }
}
