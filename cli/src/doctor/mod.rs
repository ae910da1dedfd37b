//! `doctor`.

mod databases;
mod finding;
mod kubernetes;
mod resetter;
mod servers;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use futures::future::join_all;
use futures::{StreamExt, stream};
use howdah_crds::text;

use crate::kubectl::{Kubectl, period};
use crate::output::Format;
use crate::snapshot::Snapshot;
use crate::sql::Server;
use crate::subject;

pub use self::finding::{Check, Finding, Severity};

const DATABASES_AT_ONCE: usize = 3;
/// The exit status for a critical finding. An error gives 1, and bad usage 2.
const CRITICAL: u8 = 3;

#[derive(clap::Args)]
pub struct Doctor {
    #[command(flatten)]
    subject: subject::Cluster,
    /// A transaction counts as long after this [default: 5m]
    #[arg(long, value_name = "PERIOD", value_parser = period)]
    long: Option<Duration>,
    /// A wait for a lock counts after this [default: 10s]
    #[arg(long, value_name = "PERIOD", value_parser = period)]
    blocked: Option<Duration>,
    /// A query counts as slow if it takes this long on average [default: 100ms]
    #[arg(long, value_name = "PERIOD", value_parser = period)]
    slow: Option<Duration>,
    /// An index counts as unused after this [default: 7d]
    #[arg(long, value_name = "PERIOD", value_parser = period)]
    unused: Option<Duration>,
}

#[derive(Clone, Copy)]
pub struct Limits {
    pub long: Duration,
    pub blocked: Duration,
    pub slow: Duration,
    pub unused: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            long: Duration::from_mins(5),
            blocked: Duration::from_secs(10),
            slow: Duration::from_millis(100),
            unused: Duration::from_hours(7 * 24),
        }
    }
}

impl Doctor {
    pub async fn run(&self, kubectl: &Kubectl, format: Format) -> Result<ExitCode> {
        let (snapshot, usual) = (self.subject.find(kubectl).await?, Limits::default());
        let limits = Limits {
            long: self.long.unwrap_or(usual.long),
            blocked: self.blocked.unwrap_or(usual.blocked),
            slow: self.slow.unwrap_or(usual.slow),
            unused: self.unused.unwrap_or(usual.unused),
        };
        let mut findings = examine(kubectl, &snapshot, limits).await;
        for Finding { problem, remedy, .. } in &mut findings {
            (*problem, *remedy) = (kubectl.aim(&problem), kubectl.aim(&remedy));
        }
        let data = serde_json::json!({"cluster": snapshot.name, "findings": findings});
        format.show(&data, finding::text(&snapshot.name, &findings))?;
        let is_critical = findings.iter().any(|finding| finding.severity == Severity::Critical);
        Ok(if is_critical { CRITICAL.into() } else { ExitCode::SUCCESS })
    }
}

/// The gravest comes first.
pub(crate) async fn examine(kubectl: &Kubectl, snapshot: &Snapshot, limits: Limits) -> Vec<Finding> {
    let inside = async {
        let Some(primary) = snapshot.primary().filter(|primary| snapshot.runs(primary)) else {
            return vec![Finding::unchecked("PostgreSQL", "no primary runs")];
        };
        let standbys: Vec<Server> =
            snapshot.working_standbys().iter().map(|standby| Server::in_pod(kubectl, standby)).collect();
        // An index may serve only the instance that cannot be asked.
        let sees_all = standbys.len() + 1 >= snapshot.instances().len();
        let limits = Limits { unused: if sees_all { limits.unused } else { Duration::MAX }, ..limits };
        examine_postgres(&Server::in_pod(kubectl, primary), &standbys, limits).await
    };
    let (outside, inside) = tokio::join!(kubernetes::examine(kubectl, snapshot), inside);
    let mut findings = [outside, inside].concat();
    findings.sort_by_key(|finding| (finding.severity, finding.check));
    findings
}

pub async fn examine_postgres(primary: &Server, standbys: &[Server], limits: Limits) -> Vec<Finding> {
    let all = [primary].into_iter().chain(standbys);
    let answers = join_all(all.map(async |server| (server, servers::Facts::read(server).await))).await;
    let (mut findings, mut names) = (Vec::new(), Vec::new());
    for (server, answer) in answers {
        match answer {
            Ok(facts) => {
                findings.extend(facts.findings(&server.instance, limits));
                if server.instance == primary.instance {
                    names = facts.databases();
                }
            }
            Err(error) => findings.push(Finding::unchecked(&server.instance, error)),
        }
    }
    let examined = stream::iter(&names).map(|name| databases::examine(primary, standbys, name, limits));
    findings.extend(examined.buffered(DATABASES_AT_ONCE).concat().await);
    findings
}

fn seconds(count: f64) -> String {
    text::duration(Duration::try_from_secs_f64(count).unwrap_or_default())
}
