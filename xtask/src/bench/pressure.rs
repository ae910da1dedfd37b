//! pgbench as the load under which faults strike: it saturates the primary, and starts anew when it loses its server.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use howdah_chaos::cluster::{Cluster, PATIENCE_SECONDS};
use howdah_chaos::pgbench::Pgbench;
use howdah_lab::api::{Kind, Object};
use howdah_lab::moment::Moment;
use howdah_lab::topology::Host;
use howdah_lab::wait::until;

use super::moment;
use super::verdict::median;

/// 750 MB, against 128 MB of `shared_buffers`.
pub const SCALE: u32 = 50;
const SCRIPT: &str = "for run in $(seq 9999); do
    PGCONNECT_TIMEOUT=2 pgbench --no-vacuum --client 16 --jobs 2 --time 3600 --progress 1 --progress-timestamp 2>&1
    echo ended; sleep 0.1
done";
/// The seconds before a fault whose median is the earlier pace.
const BASELINE: usize = 8;
/// Reading the log takes CPU from pgbench.
const POLL: Duration = Duration::from_secs(2);
const RECOVERED: f64 = 0.8;
/// So many seconds in a row must reach that share together.
const STEADY: usize = 3;

pub struct Pressure<'a> {
    cluster: &'a Cluster,
    pod: String,
}

/// pgbench's output.
pub struct Report(pub String);

impl<'a> Pressure<'a> {
    /// Returns once it has a pace to compare with.
    pub async fn start(cluster: &'a Cluster, service: &str, node: Host) -> Result<Self> {
        let mut pod = Pgbench::pod(cluster, service, SCRIPT);
        pod["spec"]["nodeName"] = node.to_string().into();
        let pressure = Self { cluster, pod: cluster.api().create(Kind::POD, pod).await?.name().to_owned() };
        until("pgbench to reach its pace", PATIENCE_SECONDS, || async {
            tokio::time::sleep(POLL).await;
            let report = pressure.report().await?;
            ensure!(report.paces().len() > BASELINE, "it says: {}", report.0);
            Ok(())
        })
        .await?;
        Ok(pressure)
    }

    pub async fn report(&self) -> Result<Report> {
        self.cluster.namespace.kubectl().args(["logs", &self.pod]).output().await.map(Report)
    }

    /// Waits until its pace has [recovered](Report::recovered_at), or until `end`.
    pub async fn report_once_back(&self, fault: Moment, back: Moment, end: Moment) -> Result<Report> {
        loop {
            tokio::time::sleep(POLL).await;
            let report = self.report().await?;
            if report.recovered_at(fault, back).is_some() || Moment::now() > end {
                return Ok(report);
            }
        }
    }

    pub async fn stop(self) -> Result<()> {
        let api = self.cluster.api();
        api.delete(Kind::POD, &self.pod).await?;
        until("pgbench to end", PATIENCE_SECONDS, || api.ensure_absent(Kind::POD, &self.pod)).await
    }
}

impl Report {
    /// The end of each second, and its transactions.
    pub fn paces(&self) -> Vec<(Moment, f64)> {
        let pace = |line: &str| {
            let (seconds, rest) = line.strip_prefix("progress: ")?.split_once(" s, ")?;
            let at = moment((seconds.parse::<f64>().ok()? * 1e6) as u64).ok()?;
            Some((at, rest.split_once(" tps")?.0.parse().ok()?))
        };
        self.0.lines().filter_map(pace).collect()
    }

    pub fn errors(&self) -> usize {
        self.0.lines().filter(|line| line.contains("error") || *line == "ended").count()
    }

    pub fn pace_before(&self, fault: Moment) -> Result<f64> {
        let before = self.paces().into_iter().rev().filter(|(at, _)| *at < fault).take(BASELINE);
        median(&before.map(|(_, tps)| tps).collect::<Vec<_>>()).context("pgbench reported nothing before the fault")
    }

    /// The end of the first second after `back` that begins a steady stretch at most of the earlier pace.
    pub fn recovered_at(&self, fault: Moment, back: Moment) -> Option<Moment> {
        let (enough, paces) = (RECOVERED * self.pace_before(fault).ok()?, self.paces());
        let is_enough =
            |seconds: &[(Moment, f64)]| seconds.iter().map(|(_, tps)| tps).sum::<f64>() >= enough * STEADY as f64;
        paces.windows(STEADY).find(|it| it[0].0 > back && it[0].1 >= enough && is_enough(it)).map(|it| it[0].0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pace_is_back_once_it_holds() {
        let paces = [100, 100, 100, 0, 0, 90, 20, 50, 85, 80, 90];
        let line = |(second, tps): (usize, &u32)| format!("progress: {second}.000 s, {tps}.0 tps, lat 3.1 ms\n");
        let report = Report(paces.iter().enumerate().map(line).collect::<String>() + "pgbench: error: gone\nended");
        assert_eq!(report.recovered_at(Moment(2_500_000), Moment(4_500_000)), Some(Moment(8_000_000)));
        assert_eq!(report.errors(), 2);
    }
}
