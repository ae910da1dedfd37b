//! How long applications with pooled connections stop writing when the primary's node is lost.

pub mod applications;

use std::collections::BTreeSet;
use std::fs;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result};
use howdah_chaos::cluster::Cluster;
use howdah_chaos::namespace::Namespace;
use howdah_chaos::pgbench::Pgbench;
use howdah_chaos::workload::{self, Style};
use howdah_lab::api::Kind;
use howdah_lab::machine::Lab;
use howdah_lab::machine::images::Image;
use howdah_lab::moment::Moment;
use howdah_lab::progress::{note, step};
use serde_json::json;
use tokio::time::sleep;

use self::applications::{Applications, DRIVERS, SECRET};
use super::howdah::Howdah;
use super::patroni::{Patroni, Timers};
use super::pressure::{self, Pressure};
use super::subject::Subject;
use super::verdict::{Findings, Target, Unit};
use super::{in_namespace, log_folder, trial};

/// An application that is not back by then counts with this time.
const WATCH: Duration = Duration::from_secs(60);
/// For kube-proxy to be at rest, and for a checkpoint to be under way.
const LEAD_IN: Duration = Duration::from_millis(1500);
const RECOVERY_SECONDS: f64 = 15.0;
const CHECKPOINTS: &str = "for n in $(seq 100); do psql --quiet --command CHECKPOINT --command CHECKPOINT; done";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Case {
    /// With default settings. A pooler is lost with the primary.
    Lost,
    /// The same, with failover.after: 1s
    #[value(name = "lost-1s")]
    LostQuickly,
    /// While pgbench saturates the primary
    Loaded,
    /// The same, in the middle of a checkpoint
    Checkpoint,
    /// The same, while a standby can replay for only a fiftieth of the time
    Behind,
    /// Without the resetter
    Unaided,
    /// Patroni, with its default timers
    Patroni,
}

impl Case {
    /// Its name, and its target in seconds.
    fn row(self) -> (&'static str, Option<f64>) {
        match self {
            Self::Lost => ("Node lost", Some(4.0)),
            Self::LostQuickly => ("Node lost, with after: 1s", Some(2.0)),
            Self::Loaded => ("Node lost under load", Some(5.0)),
            Self::Checkpoint => ("Node lost in a checkpoint", Some(5.0)),
            Self::Behind => ("Node lost with a slow standby", Some(5.0)),
            Self::Unaided => ("Node lost, without the resetter", None),
            Self::Patroni => ("Node lost, with Patroni", None),
        }
    }

    fn is_loaded(self) -> bool {
        matches!(self, Self::Loaded | Self::Checkpoint | Self::Behind)
    }

    /// What comes before a key of the Secret.
    fn prefixes(self) -> &'static [&'static str] {
        if self == Self::Patroni { &[""] } else { &["", "pooler-"] }
    }
}

/// Times are in seconds from the last commit before the fault.
struct Outage {
    new_connection: f64,
    /// In the order of [`Applications::logs`].
    drivers: Vec<f64>,
    /// Until pgbench has most of its pace again, and that pace.
    recovery: Option<(f64, f64)>,
    lost: usize,
}

pub async fn run(lab: &Lab, cases: &[Case], runs: usize, hanging_runs: usize) -> Result<Findings> {
    lab.provide(Image::Drivers).await?;
    let mut findings = Findings::default();
    findings.notes.push(format!("An application that is not back after {} s counts with that time.", WATCH.as_secs()));
    for cases in cases.chunk_by(|one, next| one.is_loaded() && next.is_loaded()) {
        let runs = if cases[0].row().1.is_some() { runs } else { hanging_runs };
        let measure = async || {
            let namespace = Namespace::create(lab, "bench").await?;
            in_namespace(&namespace, measure(&namespace, cases, runs)).await
        };
        let all = match cases {
            [Case::Unaided] => lab.installed_with(&["--without-resetter"], measure).await?,
            _ => measure().await?,
        };
        cases.iter().zip(all).for_each(|(case, outages)| tabulate(*case, &outages, &mut findings));
    }
    Ok(findings)
}

fn tabulate(case: Case, outages: &[Outage], findings: &mut Findings) {
    let (name, target) = case.row();
    let column = |of: &dyn Fn(&Outage) -> Option<f64>| outages.iter().filter_map(of).collect();
    findings.add(format!("{name}: a new connection"), Unit::Seconds, column(&|run| Some(run.new_connection)), None);
    let routes = case.prefixes().iter().map(|prefix| if prefix.is_empty() { "" } else { ", through the pooler" });
    let titles = routes.flat_map(|route| DRIVERS.map(|driver| format!("  {}{route}", driver.title)));
    for (index, title) in titles.enumerate() {
        findings.add(title, Unit::Seconds, column(&|run| Some(run.drivers[index])), target.map(Target::Typical));
    }
    if case.is_loaded() {
        let target = Some(Target::Typical(RECOVERY_SECONDS));
        findings.add("  pgbench is at 80% again", Unit::Seconds, column(&|run| Some(run.recovery?.0)), target);
        findings.add("  Its transactions a second before", Unit::Count, column(&|run| Some(run.recovery?.1)), None);
    }
    let lost = column(&|run| Some(run.lost as f64));
    findings.add("  Acknowledged commits lost", Unit::Count, lost, Some(Target::Always(0.0)));
}

/// The cases share a cluster.
async fn measure(namespace: &Namespace, cases: &[Case], runs: usize) -> Result<Vec<Vec<Outage>>> {
    applications::install_sources(namespace).await?;
    if cases == [Case::Patroni] {
        namespace.lab.provide(Image::Patroni).await?;
        let patroni = step("Create a cluster of Patroni's", Patroni::create(namespace, Timers::Default)).await?;
        make_secret(namespace, patroni.database().await?.login).await?;
        return Ok(vec![series(&patroni, None, Case::Patroni, runs).await?]);
    }
    // With a pooler on each node, one is always lost.
    let mut fields = json!({"pooler": {"instances": 3}});
    if cases == [Case::LostQuickly] {
        fields["failover"] = json!({"after": "1s"});
    }
    let shop = step("Create a cluster", Howdah::create(namespace, "shop", fields)).await?;
    let loaded = cases.iter().any(|case| case.is_loaded()).then_some(&shop.0);
    if let Some(cluster) = loaded {
        step("Fill pgbench's tables", Pgbench::prepare(cluster, "rw", pressure::SCALE)).await?;
    }
    let mut all = Vec::new();
    for case in cases {
        all.push(series(&shop, loaded, *case, runs).await?);
    }
    Ok(all)
}

/// With the keys that Howdah's has.
async fn make_secret(namespace: &Namespace, login: workload::Login) -> Result<()> {
    let workload::Login { host, user, password, database, .. } = login;
    let uri = format!("postgresql://{user}:{password}@{host}/{database}");
    let jdbc = format!("jdbc:postgresql://{host}/{database}?user={user}&password={password}");
    let keys = json!({"node-uri": format!("{uri}?sslmode=no-verify"), "uri": uri, "jdbc-uri": jdbc});
    namespace.api.create(Kind::SECRET, json!({"metadata": {"name": SECRET}, "stringData": keys})).await.map(drop)
}

async fn series(subject: &impl Subject, loaded: Option<&Cluster>, case: Case, runs: usize) -> Result<Vec<Outage>> {
    subject.database().await?.query_patiently(applications::TABLE).await?;
    let mut outages = Vec::new();
    for (run, phase) in (1..=runs).zip(trial::phases(rand::random())) {
        let (title, logs) = (format!("{}, {run} of {runs}", case.row().0), format!("drivers-{case:?}-{run}"));
        let outage = step(&title, cut_power(subject, loaded, case, phase, &logs)).await?;
        let Outage { new_connection, drivers, .. } = &outage;
        note(&format!("     a new connection took {new_connection:.2} s, and the drivers {drivers:.2?}"));
        outages.push(outage);
    }
    Ok(outages)
}

/// The pods' and the applications' output is kept in `target/bench`, under `name`.
async fn cut_power(
    subject: &impl Subject,
    loaded: Option<&Cluster>,
    case: Case,
    phase: f64,
    name: &str,
) -> Result<Outage> {
    let (namespace, roles, database) = (subject.namespace(), subject.whole().await?, subject.database().await?);
    let (lab, beside) = (&namespace.lab, roles.standby()?);
    let applications = Applications::start(namespace, beside.node, &DRIVERS, case.prefixes()).await?;
    if case == Case::Behind {
        lab.slow_replay(&namespace.name, &beside.pod).await?;
    }
    let pressure = match loaded {
        Some(cluster) => Some(Pressure::start(cluster, "rw", beside.node).await?),
        None => None,
    };
    let writer = database.start_writing(Style::Reconnecting).await?;
    let checkpoints = namespace.kubectl().args(["exec", &roles.primary.pod]).words("--container postgres -- sh -c");
    let spawn = || checkpoints.arg(CHECKPOINTS).spawn(Stdio::null(), Stdio::null(), Stdio::null());
    let _killed_when_dropped = (case == Case::Checkpoint).then(spawn).transpose()?;
    sleep(LEAD_IN + subject.period().mul_f64(phase)).await;

    let (struck, lost) = (Moment::now(), [roles.primary.node]);
    lab.power_off(&lost).await?;
    writer.wait_for_writes().await?;
    let ledger = writer.stop().await?;
    let gap = trial::longest_gap(&ledger.history, struck)?;
    // A commit may be reported a moment after the fault, and none can be made in the middle of the gap.
    let (middle, end) = (gap.start.after(gap.end.since(gap.start) / 2), gap.start.after(WATCH));
    let logs = applications.logs_once_back(middle, end).await?;
    let seconds = |back: Option<Moment>| back.map_or(WATCH, |back| back.since(gap.start).min(WATCH)).as_secs_f64();
    let mut recovery = None;
    if let Some(pressure) = pressure {
        let report = pressure.report_once_back(struck, gap.end, end).await?;
        recovery = Some((seconds(report.recovered_at(struck, gap.end)), report.pace_before(struck)?));
        pressure.stop().await?;
    }
    tokio::try_join!(applications.stop(), lab.thaw(beside.node), lab.power_on(&lost))?;
    subject.whole().await?;

    trial::keep_log(name, &gap, &trial::logs(subject, struck).await?)?;
    let text: String = logs.iter().map(|log| format!("{}\n", log.0)).collect();
    fs::write(log_folder().join(format!("{name}-applications.log")), text).context("cannot keep their output")?;
    let stored = database.query_patiently("SELECT key FROM orders").await?;
    let stored: BTreeSet<&str> = stored.lines().collect();
    Ok(Outage {
        new_connection: seconds(Some(gap.end)),
        drivers: logs.iter().map(|log| seconds(log.all_commit_after(middle))).collect(),
        recovery,
        lost: logs.iter().map(|log| log.lost(&stored)).sum::<usize>() + ledger.lost().await?.len(),
    })
}
