//! A cluster under pgbench: that load alone causes no failover, what Howdah costs in throughput, and how long a
//! planned change stops writes.

use std::fs;
use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use howdah_chaos::changes::Change;
use howdah_chaos::cluster::PATIENCE_SECONDS;
use howdah_chaos::namespace::Namespace;
use howdah_chaos::pgbench::Pgbench;
use howdah_chaos::workload::Style;
use howdah_lab::machine::images::Image;
use howdah_lab::machine::{Lab, Process};
use howdah_lab::moment::Moment;
use howdah_lab::progress::{note, step};
use howdah_lab::topology::Host;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep_until};

use super::howdah::Howdah;
use super::pressure::{self, Pressure, Report};
use super::subject::Subject;
use super::verdict::{Findings, Target, Unit, median, quantile};
use super::{footprint, in_namespace, trial};

/// For how long the agents run, or are stopped. Any longer, and three readiness probes in a row could fail.
const TURN: Duration = Duration::from_secs(5);
/// For pgbench to connect and reach its pace.
const WARM_UP: Duration = Duration::from_secs(5);
const SCALE: u32 = 20;
/// With more idle CPU than this, the cores were not saturated, and the run shows nothing.
const IDLE_PERCENT: f64 = 5.0;
/// Writes to the primary's volume as fast as it takes them.
const FLOOD: &str =
    "while dd if=/dev/zero of=/var/lib/howdah/flood bs=1M count=1024 conv=notrunc,fsync status=none; do :; done";
const OVERHEAD_PERCENT: f64 = 3.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Case {
    /// No failover while pgbench saturates every core, and another writer the primary's disk
    Saturation,
    /// Throughput with the agents running, against that with them stopped
    Overhead,
    /// A switchover, with pgbench going through the pooler
    Switchover,
    /// The same for a minor upgrade
    Minor,
}

pub struct Plan {
    pub cases: Vec<Case>,
    pub saturation: Duration,
    pub rounds: u32,
    pub changes: usize,
}

#[derive(Clone, Copy)]
pub(super) enum Clients {
    Writers,
    Readers,
}

/// The transactions per second in one of pgbench's progress reports.
pub(super) struct Pace {
    during: Range<Moment>,
    pub tps: f64,
}

pub async fn run(lab: &Lab, plan: &Plan) -> Result<Findings> {
    let mut findings = Findings::default();
    let (changes, steady): (Vec<Case>, Vec<Case>) =
        plan.cases.iter().partition(|case| matches!(case, Case::Switchover | Case::Minor));
    if !steady.is_empty() {
        findings = measure_steady(lab, plan).await?;
    }
    if !changes.is_empty() {
        let namespace = Namespace::create(lab, "bench").await?;
        in_namespace(&namespace, measure_changes(&namespace, &changes, plan.changes, &mut findings)).await?;
    }
    Ok(findings)
}

async fn measure_changes(namespace: &Namespace, cases: &[Case], runs: usize, findings: &mut Findings) -> Result<()> {
    if cases.contains(&Case::Minor) {
        namespace.lab.provide(Image::EarlierMinor).await?;
    }
    let fields = json!({"image": Image::Postgres.name(), "pooler": {"instances": 2}});
    let shop = step("Create a cluster", Howdah::create(namespace, "shop", fields)).await?;
    step("Fill pgbench's tables", Pgbench::prepare(&shop.0, "rw", pressure::SCALE)).await?;
    let pressure = step("Start pgbench", Pressure::start(&shop.0, "pooler", Host::NODES[0])).await?;
    for case in cases {
        let (mut gaps, mut lost, errors) = (Vec::new(), Vec::new(), pressure.report().await?.errors());
        for run in 1..=runs {
            let (gap, commits) = step(&format!("{case:?}, {run} of {runs}"), change(&shop, *case, run)).await?;
            note(&format!("     writes stopped for {gap:.2} s"));
            gaps.push(gap);
            lost.push(commits as f64);
        }
        let errors = pressure.report().await?.errors() - errors;
        findings.add(format!("{case:?} under load"), Unit::Seconds, gaps, Some(Target::Typical(1.0)));
        findings.add("  Errors through the pooler", Unit::Count, vec![errors as f64], Some(Target::Always(0.0)));
        findings.add("  Acknowledged commits lost", Unit::Count, lost, Some(Target::Always(0.0)));
    }
    let pace = pressure.report().await?.pace_before(Moment::now())?;
    findings.notes.push(format!("During the changes, pgbench made about {pace:.0} transactions a second."));
    pressure.stop().await
}

/// The longest gap of a client that connects directly, and the commits that it lost.
async fn change(shop: &Howdah, case: Case, run: usize) -> Result<(f64, usize)> {
    let roles = shop.whole().await?;
    let (writer, began) = (shop.database().await?.start_writing(Style::Reconnecting).await?, Moment::now());
    if case == Case::Minor {
        shop.0.begin(Change::Minor).await?;
    } else {
        shop.switch_over(&roles.primary, roles.standby()?).await?;
    }
    writer.wait_for_successor(began).await?;
    if case == Case::Minor {
        shop.0.wait_changed().await?;
    }
    shop.whole().await?;
    let ledger = writer.stop().await?;
    let gap = trial::longest_gap(&ledger.history, began)?;
    trial::keep_log(&format!("loaded-{case:?}-{run}"), &gap, &trial::logs(shop, began).await?)?;
    Ok((gap.end.since(gap.start).as_secs_f64(), ledger.lost().await?.len()))
}

async fn measure_steady(lab: &Lab, plan: &Plan) -> Result<Findings> {
    let namespace = Namespace::create(lab, "bench").await?;
    in_namespace(&namespace, async {
        let shop = step("Create a cluster", Howdah::create(&namespace, "shop", Value::Null)).await?;
        let epoch = shop.0.record().await?.epoch;
        let pgbench = step("Fill pgbench's tables", Pgbench::prepare(&shop.0, "rw", SCALE)).await?;
        let mut findings = Findings::default();
        let measured = async {
            if plan.cases.contains(&Case::Overhead) {
                let title = format!("Stop and start the agents under pgbench, {} times", plan.rounds);
                step(&title, overhead(&shop, &pgbench, plan.rounds, &mut findings)).await?;
            }
            if plan.cases.contains(&Case::Saturation) {
                let title = format!("Saturate every core for {} min", plan.saturation.as_secs() / 60);
                step(&title, saturation(&shop, &pgbench, plan.saturation, &mut findings)).await?;
            }
            anyhow::Ok(())
        }
        .await;
        let failovers = shop.0.record().await?.epoch.saturating_sub(epoch);
        // A failover ends pgbench with an error, and the evidence is then worth saving.
        measured.with_context(|| format!("pgbench did not finish, and there were {failovers} failovers"))?;
        findings.add("Failovers", Unit::Count, vec![failovers as f64], Some(Target::Always(0.0)));
        Ok(findings)
    })
    .await
}

async fn saturation(shop: &Howdah, pgbench: &Pgbench, length: Duration, findings: &mut Findings) -> Result<()> {
    let started = Instant::now();
    let idle = async {
        let mut readings = Vec::new();
        for at in [started + WARM_UP, started + WARM_UP + length] {
            sleep_until(at).await;
            readings.push(fs::read_to_string("/proc/stat")?);
        }
        idle_percent(&readings[0], &readings[1]).context("cannot read /proc/stat")
    };
    // Writers alone leave the cores idle whenever they all wait for the disk.
    let primary = shop.whole().await?.primary;
    let flood = shop.0.namespace.kubectl().args(["exec", &primary.pod]).words("--container postgres -- sh -c");
    let flood = flood.arg(format!("timeout {} sh -c '{FLOOD}'; test $? = 124", (WARM_UP + length).as_secs()));
    let on_node = |line: &str| shop.0.lab().exec(primary.node, line);
    let resetter = on_node("pgrep --full howdah-operator.resetter").output().await?.parse()?;
    let (writes, reads, idle, costs, resetter, ()) = tokio::try_join!(
        run_pgbench(pgbench, Clients::Writers, WARM_UP + length),
        run_pgbench(pgbench, Clients::Readers, WARM_UP + length),
        idle,
        footprint::measure(shop, length / 2),
        footprint::watch(on_node, "resetter", resetter, length / 2),
        flood.deadline(length + Duration::from_secs(PATIENCE_SECONDS)).done(),
    )?;
    let typical = |paces: Vec<Pace>| median(&paces.iter().map(|pace| pace.tps).collect::<Vec<_>>());
    let [writes, reads] = [writes, reads].map(|paces| typical(paces).unwrap_or_default());
    let [primary, standby] = costs.map(|costs| costs.iter().map(|cost| cost.millicores).sum::<f64>());
    findings.notes.push(format!(
        "Saturated, the median second had {writes:.0} transactions that write and {reads:.0} that read.\n\
         Howdah's processes took {primary:.1} millicores in the primary's pod, and {standby:.1} in a standby's."
    ));
    // It is not on the data path, so it costs only its CPU. A core has 1000 millicores.
    let share = resetter.millicores / (10.0 * std::thread::available_parallelism()?.get() as f64);
    findings.add("The resetter's share of the CPU", Unit::Percent, vec![share], Some(Target::Always(1.0)));
    findings.add("The resetter's memory", Unit::Mebibytes, vec![resetter.mebibytes], Some(Target::Always(8.0)));
    findings.add("Idle CPU while saturated", Unit::Percent, vec![idle], Some(Target::Always(IDLE_PERCENT)));
    Ok(())
}

/// One run of pgbench, in which the agents are stopped for every other turn.
async fn overhead(shop: &Howdah, pgbench: &Pgbench, rounds: u32, findings: &mut Findings) -> Result<()> {
    let (lab, roles) = (shop.0.lab(), shop.whole().await?);
    let mut agents = Vec::new();
    for instance in roles.standbys.iter().chain([&roles.primary]) {
        agents.push((instance.node, shop.pid(instance, "agent", Process::Child).await?));
    }
    let (count, start) = (2 * rounds + 1, Instant::now() + WARM_UP);
    let alternate = async {
        let mut turns = Vec::new();
        sleep_until(start).await;
        for turn in 0..count {
            signal(lab, &agents, if turn % 2 == 0 { "CONT" } else { "STOP" }).await?;
            let began = Moment::now();
            sleep_until(start + TURN * (turn + 1)).await;
            turns.push(began..Moment::now());
        }
        Ok(turns)
    };
    let measured = tokio::try_join!(run_pgbench(pgbench, Clients::Writers, WARM_UP + TURN * count), alternate);
    signal(lab, &agents, "CONT").await?;
    let (paces, turns) = measured?;

    let tps: Option<Vec<_>> = turns.iter().map(|turn| mean_within(&paces, turn)).collect();
    let tps = tps.context("pgbench reported no progress within a turn")?;
    let losses = losses(&tps);
    let of_turns = |first: usize| median(&tps.iter().copied().skip(first).step_by(2).collect::<Vec<_>>());
    let [running, stopped] = [0, 1].map(|first| of_turns(first).unwrap_or_default());
    // The number of rounds below the true median is binomial.
    let doubt = (0.98 / f64::from(rounds).sqrt()).min(0.5);
    let [least, low, high, most] =
        [0.0, 0.5 - doubt, 0.5 + doubt, 1.0].map(|share| quantile(&losses, share).unwrap_or_default());
    findings.notes.push(format!(
        "The median turn had {running:.0} transactions a second with the agents running, and {stopped:.0} with them \
         stopped.\nThe rounds' losses range from {least:.1} to {most:.1} %.\n\
         With about 95 % confidence, their true median lies between {low:.1} and {high:.1} %."
    ));
    findings.add("Throughput lost to the agents", Unit::Percent, losses, Some(Target::Median(OVERHEAD_PERCENT)));
    Ok(())
}

async fn signal(lab: &Lab, processes: &[(Host, u32)], name: &str) -> Result<()> {
    let send = |(node, pid): &(Host, u32)| lab.exec(*node, &format!("kill -{name} {pid}")).done();
    try_join_all(processes.iter().map(send)).await.map(drop)
}

pub(super) async fn run_pgbench(pod: &Pgbench, clients: Clients, length: Duration) -> Result<Vec<Pace>> {
    let cores = std::thread::available_parallelism()?.get();
    // PostgreSQL's default allows 100 connections.
    let (script, clients) = match clients {
        Clients::Writers => ("tpcb-like", (16 * cores).min(56)),
        Clients::Readers => ("select-only", (2 * cores).min(32)),
    };
    let seconds = length.as_secs() + 1;
    let options = format!("--client {clients} --jobs {cores} --time {seconds} --progress 1 --progress-timestamp");
    let pgbench = pod.shell(&format!("pgbench --no-vacuum --builtin {script} {options}"));
    let paces = paces(&pgbench.deadline(length + Duration::from_secs(PATIENCE_SECONDS)).output().await?);
    ensure!(!paces.is_empty(), "pgbench reported no progress");
    Ok(paces)
}

/// Each of pgbench's progress lines covers the time since the one before.
fn paces(output: &str) -> Vec<Pace> {
    let reports = Report(output.to_owned()).paces();
    reports.windows(2).map(|pair| Pace { during: pair[0].0..pair[1].0, tps: pair[1].1 }).collect()
}

/// Leaves out the reports that reach into another turn.
fn mean_within(paces: &[Pace], turn: &Range<Moment>) -> Option<f64> {
    let within = |pace: &&Pace| turn.start <= pace.during.start && pace.during.end <= turn.end;
    let tps: Vec<_> = paces.iter().filter(within).map(|pace| pace.tps).collect();
    (!tps.is_empty()).then(|| tps.iter().sum::<f64>() / tps.len() as f64)
}

/// The percentage by which the turns around each stop fall short of it. Taking both cancels a steady drift.
fn losses(turns: &[f64]) -> Vec<f64> {
    turns.windows(3).step_by(2).map(|round| 100.0 * (1.0 - round[0].midpoint(round[2]) / round[1])).collect()
}

/// The share of the machine's CPU time between two readings of `/proc/stat` that was idle, or waiting for a disk.
fn idle_percent(before: &str, after: &str) -> Option<f64> {
    let ticks = |stat: &str| {
        let columns = stat.lines().next()?.split_whitespace().skip(1).take(8);
        let ticks: Vec<f64> = columns.map(|ticks| ticks.parse().ok()).collect::<Option<_>>()?;
        Some((ticks.get(3)? + ticks.get(4)?, ticks.iter().sum::<f64>()))
    };
    let (before, after) = (ticks(before)?, ticks(after)?);
    Some(100.0 * (after.0 - before.0) / (after.1 - before.1))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::moment;

    #[test]
    fn a_turn_counts_only_the_reports_that_lie_within_it() {
        let paces = paces(
            "pgbench (18.1)
progress: 1.000 s, 10.0 tps, lat 3.1 ms stddev 1.0, 0 failed
progress: 2.000 s, 20.0 tps, lat 3.1 ms stddev 1.0, 0 failed
progress: 3.000 s, 30.0 tps, lat 3.1 ms stddev 1.0, 0 failed
progress: 4.000 s, 50.0 tps, lat 3.1 ms stddev 1.0, 0 failed
progress: 5.000 s, 90.0 tps, lat 3.1 ms stddev 1.0, 0 failed",
        );
        let mean = |from, to| mean_within(&paces, &(moment(from).unwrap()..moment(to).unwrap()));
        assert_eq!(mean(1_500_000, 4_500_000), Some(40.0));
        assert_eq!(mean(1_500_000, 2_500_000), None);
    }

    #[test]
    fn a_drift_is_no_loss() {
        assert_eq!(losses(&[100.0, 110.0, 120.0, 130.0, 140.0]), [0.0, 0.0]);
        assert_eq!(losses(&[75.0, 100.0, 75.0]), [25.0]);
    }

    #[test]
    fn waiting_for_a_disk_is_idle() {
        assert_eq!(idle_percent("cpu  5 0 5 5 5 0 0 0 0 0\n", "cpu  65 0 25 10 20 0 0 0 7 0\n"), Some(20.0));
    }
}
