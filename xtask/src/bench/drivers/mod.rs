//! How long applications with pooled connections stop writing when the primary's node is lost.

mod applications;

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};
use howdah_chaos::namespace::Namespace;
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
use super::subject::Subject;
use super::verdict::{Findings, Target, Unit};
use super::{in_namespace, log_folder, trial};

/// An application that is not back by then counts with this time.
const WATCH: Duration = Duration::from_secs(60);
/// Reading the logs takes CPU from the applications.
const POLL: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Case {
    /// With the resetter
    Lost,
    /// The same, with failover.after: 1s
    #[value(name = "lost-1s")]
    LostQuickly,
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
            Self::Unaided => ("Node lost, without the resetter", None),
            Self::Patroni => ("Node lost, with Patroni", None),
        }
    }
}

/// Times are in seconds from the last commit before the fault.
struct Outage {
    new_connection: f64,
    /// In the order of [`DRIVERS`].
    drivers: Vec<f64>,
    lost: usize,
}

pub async fn run(lab: &Lab, cases: &[Case], runs: usize) -> Result<Findings> {
    lab.provide(Image::Drivers).await?;
    let mut findings = Findings::default();
    findings.notes.push(format!("An application that is not back after {} s counts with that time.", WATCH.as_secs()));
    for case in cases {
        let measure = async || {
            let namespace = Namespace::create(lab, "bench").await?;
            in_namespace(&namespace, measure(&namespace, *case, runs)).await
        };
        let outages = match case {
            Case::Lost | Case::LostQuickly => lab.installed_with(&["--resetter"], measure).await?,
            Case::Unaided | Case::Patroni => measure().await?,
        };
        let (name, target) = case.row();
        let column = |of: &dyn Fn(&Outage) -> f64| outages.iter().map(of).collect();
        findings.add(format!("{name}: a new connection"), Unit::Seconds, column(&|run| run.new_connection), None);
        for (index, driver) in DRIVERS.iter().enumerate() {
            let seconds = column(&|run| run.drivers[index]);
            findings.add(format!("  {}", driver.title), Unit::Seconds, seconds, target.map(Target::Typical));
        }
        findings.add(
            "  Acknowledged commits lost",
            Unit::Count,
            column(&|run| run.lost as f64),
            Some(Target::Always(0.0)),
        );
    }
    Ok(findings)
}

async fn measure(namespace: &Namespace, case: Case, runs: usize) -> Result<Vec<Outage>> {
    applications::install_sources(namespace).await?;
    if case == Case::Patroni {
        namespace.lab.provide(Image::Patroni).await?;
        let patroni = step("Create a cluster of Patroni's", Patroni::create(namespace, Timers::Default)).await?;
        make_secret(namespace, patroni.database().await?.login).await?;
        series(&patroni, case, runs).await
    } else {
        let after = (case == Case::LostQuickly).then_some("1s");
        series(&step("Create a cluster", Howdah::create(namespace, "shop", after)).await?, case, runs).await
    }
}

/// With the keys that Howdah's has.
async fn make_secret(namespace: &Namespace, login: workload::Login) -> Result<()> {
    let workload::Login { host, user, password, database, .. } = login;
    let uri = format!("postgresql://{user}:{password}@{host}/{database}");
    let jdbc = format!("jdbc:postgresql://{host}/{database}?user={user}&password={password}");
    let keys = json!({"node-uri": format!("{uri}?sslmode=no-verify"), "uri": uri, "jdbc-uri": jdbc});
    namespace.api.create(Kind::SECRET, json!({"metadata": {"name": SECRET}, "stringData": keys})).await.map(drop)
}

async fn series(subject: &impl Subject, case: Case, runs: usize) -> Result<Vec<Outage>> {
    subject.database().await?.query_patiently("CREATE TABLE IF NOT EXISTS orders (key text PRIMARY KEY)").await?;
    let mut outages = Vec::new();
    for (run, phase) in (1..=runs).zip(trial::phases(rand::random())) {
        let (title, logs) = (format!("{}, {run} of {runs}", case.row().0), format!("{case:?}-{run}"));
        let outage = step(&title, cut_power(subject, phase, &logs)).await?;
        note(&format!(
            "     a new connection took {:.2} s, and the drivers {:.2?}",
            outage.new_connection, outage.drivers
        ));
        outages.push(outage);
    }
    Ok(outages)
}

/// The applications' output is kept in `target/bench`, under `name`.
async fn cut_power(subject: &impl Subject, phase: f64, name: &str) -> Result<Outage> {
    let (namespace, roles, database) = (subject.namespace(), subject.whole().await?, subject.database().await?);
    let applications = Applications::start(namespace, roles.standby()?.node).await?;
    let writer = database.start_writing(Style::Reconnecting).await?;
    sleep(POLL + subject.period().mul_f64(phase)).await;
    let struck = Moment::now();
    namespace.lab.power_off(&[roles.primary.node]).await?;
    writer.wait_for_writes().await?;
    let ledger = writer.stop().await?;
    let gap = trial::longest_gap(&ledger.history, struck)?;
    // A commit may be reported a moment after the fault, and none can be made in the middle of the gap.
    let middle = gap.start.after(gap.end.since(gap.start) / 2);
    let logs = loop {
        sleep(POLL).await;
        let logs = applications.logs().await?;
        if logs.iter().all(|log| log.all_commit_after(middle).is_some()) || Moment::now().since(gap.start) > WATCH {
            break logs;
        }
    };
    let folder = log_folder();
    fs::create_dir_all(&folder)?;
    let text: String = logs.iter().map(|log| format!("{}\n", log.0)).collect();
    fs::write(folder.join(format!("drivers-{name}.log")), text).context("cannot keep the applications' output")?;
    applications.stop().await?;
    namespace.lab.power_on(&[roles.primary.node]).await?;
    subject.whole().await?;
    let stored = database.query_patiently("SELECT key FROM orders").await?;
    let stored: BTreeSet<&str> = stored.lines().collect();
    let seconds = |back: Option<Moment>| back.map_or(WATCH, |back| back.since(gap.start).min(WATCH)).as_secs_f64();
    Ok(Outage {
        new_connection: seconds(Some(gap.end)),
        drivers: logs.iter().map(|log| seconds(log.all_commit_after(middle))).collect(),
        lost: logs.iter().map(|log| log.lost(&stored)).sum::<usize>() + ledger.lost().await?.len(),
    })
}
