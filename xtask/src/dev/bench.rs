//! `./dev bench`: times what the tests only wait for.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;
use howdah_chaos::namespace::Namespace;
use howdah_lab::machine::{self, Build, Cache};

use super::{numbers, or_all};
use crate::bench::{backup, create, disaster, drivers, failover, fleet, load, loading, major, scrape, tuning, upgrade};

#[derive(clap::Args)]
pub struct Args {
    /// Measure the development build, which compiles sooner than a release and is slower and larger
    #[arg(long, global = true)]
    dev_build: bool,
    #[command(subcommand)]
    suite: Suite,
}

#[derive(clap::Subcommand)]
enum Suite {
    /// How long writes stop when a primary is lost, and memory and CPU at rest, beside Patroni's
    Failover {
        /// Measure only these
        #[arg(value_name = "CASE", value_delimiter = ',', ignore_case = true)]
        cases: Vec<failover::Case>,
        /// How often to cause each fault
        #[arg(long, default_value_t = 10, value_parser = numbers::whole(1_u8..=100))]
        runs: u8,
        /// Leave Patroni out
        #[arg(long)]
        alone: bool,
        /// How often to cause each fault for Patroni, whose runs are long [default: as --runs]
        #[arg(long, conflicts_with = "alone", value_parser = numbers::whole(1_u8..=100))]
        patroni_runs: Option<u8>,
        /// For how long to count CPU at rest
        #[arg(long, default_value_t = 30, value_parser = numbers::seconds(5..=3600))]
        rest_seconds: u64,
    },
    /// How long applications with pooled connections stop writing when the primary's node is lost
    Drivers {
        /// Measure only these
        #[arg(value_name = "CASE", value_delimiter = ',', ignore_case = true)]
        cases: Vec<drivers::Case>,
        /// How often to cut the power in each case
        #[arg(long, default_value_t = 5, value_parser = numbers::whole(1_u8..=100))]
        runs: u8,
        /// The same for the cases in which applications hang, whose runs are long [default: as --runs]
        #[arg(long, value_parser = numbers::whole(1_u8..=100))]
        hanging_runs: Option<u8>,
    },
    /// That pgbench causes no failover, what Howdah costs it, and how long a planned change stops it
    Load {
        /// Measure only these
        #[arg(value_name = "CASE", value_delimiter = ',', ignore_case = true)]
        cases: Vec<load::Case>,
        /// For how long to saturate the cores
        #[arg(long, default_value_t = 30, value_parser = numbers::minutes(1..=120))]
        minutes: u64,
        /// How often to stop the agents, which takes 10 s each time
        #[arg(long, default_value_t = 30, value_parser = numbers::whole(1_u32..=500))]
        runs: u32,
        /// How often to make each planned change
        #[arg(long, default_value_t = 5, value_parser = numbers::whole(1_u8..=50))]
        changes: u8,
    },
    /// Backups, restores and WAL archiving beside pgBackRest's, at one size of data and at ten times that
    Backup {
        /// The smaller size, in MiB
        #[arg(long, value_name = "MIB", default_value_t = 512, value_parser = numbers::whole(64_u64..=16_384))]
        size: u64,
        /// Leave the larger size out
        #[arg(long)]
        quick: bool,
        /// How many full backups and restores to time at each size
        #[arg(long, default_value_t = 3, value_parser = numbers::whole(1_u8..=20))]
        runs: u8,
        /// Leave pgBackRest out
        #[arg(long)]
        alone: bool,
    },
    /// How many seconds of commits are lost when every node loses power under load, and only the bucket is left
    Disaster {
        /// How often that happens
        #[arg(long, default_value_t = 10, value_parser = numbers::whole(1_u8..=50))]
        runs: u8,
    },
    /// `kubectl howdah load` and `dump`, beside PostgreSQL's own programs in the pod
    Loading {
        /// The sizes of the database, in MiB
        #[arg(long, value_name = "MIB,MIB", value_delimiter = ',', default_value = "10,1024")]
        #[arg(value_parser = numbers::whole(1_u64..=4096))]
        sizes: Vec<u64>,
        /// How often to time each
        #[arg(long, default_value_t = 3, value_parser = numbers::whole(1_u8..=20))]
        runs: u8,
    },
    /// How long writes stop, or whether a connection drops, while a cluster is changed
    Upgrade {
        /// Measure only these
        #[arg(value_name = "CASE", value_delimiter = ',', ignore_case = true)]
        cases: Vec<upgrade::Case>,
        /// How often to make each change
        #[arg(long, default_value_t = 6, value_parser = numbers::whole(1_u8..=50))]
        runs: u8,
        /// How often to make a major upgrade at each size, which takes a new cluster each time
        #[arg(long, default_value_t = 2, value_parser = numbers::whole(1_u8..=20))]
        major_runs: u8,
        /// Leave the major upgrade's larger size out
        #[arg(long)]
        quick: bool,
    },
    /// What tuning gains over PostgreSQL's defaults, under pgbench
    Tuning {
        /// How often to measure each
        #[arg(long, default_value_t = 3, value_parser = numbers::whole(1_u8..=20))]
        runs: u8,
        /// For how long to write each time
        #[arg(long, default_value_t = 120, value_parser = numbers::seconds(10..=3600))]
        seconds: u64,
    },
    /// How long a scrape of the metrics takes with 10,000 tables
    Scrape {
        /// How often to scrape each of two instances, once a second
        #[arg(long, default_value_t = 70, value_parser = numbers::whole(2_u32..=3600))]
        runs: u32,
    },
    /// What the operator costs at rest, and how soon it acts, with one cluster and with a thousand
    Fleet {
        /// Measure only these
        #[arg(value_name = "CASE", value_delimiter = ',', ignore_case = true)]
        cases: Vec<fleet::Case>,
        /// The sizes of the fleet
        #[arg(long, value_name = "N,N", value_delimiter = ',', default_value = "100,1000")]
        #[arg(value_parser = numbers::whole(1_u16..=5000))]
        clusters: Vec<u16>,
        /// For how long to count CPU and requests at rest
        #[arg(long, default_value_t = 120, value_parser = numbers::seconds(5..=7200))]
        rest_seconds: u64,
        /// How often to restart the operator at each size
        #[arg(long, default_value_t = 3, value_parser = numbers::whole(1_u8..=20))]
        runs: u8,
    },
    /// How soon a new cluster is Ready and Healthy
    Create {
        /// How many clusters to time, one after another
        #[arg(long, default_value_t = 10, value_parser = numbers::whole(1_u32..=100))]
        runs: u32,
    },
}

pub async fn run(Args { dev_build, suite }: Args) -> Result<()> {
    let build = if dev_build { Build::OnMachine } else { Build::Release };
    let lab = super::up(build).await?;
    Namespace::remove_all(&lab).await?;
    let findings = match suite {
        Suite::Failover { cases, runs, alone, patroni_runs, rest_seconds } => {
            let plan = failover::Plan {
                cases: or_all(cases),
                runs: runs.into(),
                patroni_runs: (!alone).then(|| patroni_runs.unwrap_or(runs).into()),
                window: Duration::from_secs(rest_seconds),
            };
            failover::run(&lab, &plan).await?
        }
        Suite::Drivers { cases, runs, hanging_runs } => {
            drivers::run(&lab, &or_all(cases), runs.into(), hanging_runs.unwrap_or(runs).into()).await?
        }
        Suite::Load { cases, minutes, runs, changes } => {
            let saturation = Duration::from_secs(minutes * 60);
            load::run(&lab, &load::Plan { cases: or_all(cases), saturation, rounds: runs, changes: changes.into() })
                .await?
        }
        Suite::Backup { size, quick, runs, alone } => {
            let sizes = [size << 20].into_iter().chain((!quick).then_some((10 * size) << 20)).collect();
            backup::run(&lab, &backup::Plan { sizes, runs: runs.into(), alone }).await?
        }
        Suite::Disaster { runs } => disaster::run(&lab, runs.into()).await?,
        Suite::Loading { sizes, runs } => {
            loading::run(&lab, &loading::Plan { sizes_in_mebibytes: sizes, runs: runs.into(), build }).await?
        }
        Suite::Upgrade { cases, runs, major_runs, quick } => {
            let major = major::Plan {
                sizes: [512].into_iter().chain((!quick).then_some(5120)).collect(),
                runs: major_runs.into(),
            };
            let (cases, installed) = (or_all(cases), lab.installed_image().await?);
            let mut other = installed.clone();
            if cases.contains(&upgrade::Case::Howdah) {
                let build = if dev_build { Build::Release } else { Build::OnMachine };
                other = machine::build_howdah(&Cache::locate()?, build).await?;
            }
            upgrade::run(&lab, &cases, runs.into(), &major, [&installed, &other]).await?
        }
        Suite::Tuning { runs, seconds } => tuning::run(&lab, runs.into(), Duration::from_secs(seconds)).await?,
        Suite::Scrape { runs } => scrape::run(&lab, runs).await?,
        Suite::Fleet { cases, clusters, rest_seconds, runs } => {
            let plan = fleet::Plan {
                cases: or_all(cases),
                sizes: BTreeSet::from_iter(clusters).into_iter().collect(),
                window: Duration::from_secs(rest_seconds),
                restarts: runs,
                program: machine::programs(build)?.join("howdah-operator"),
            };
            fleet::run(&lab, &plan).await?
        }
        Suite::Create { runs } => create::run(&lab, runs).await?,
    };
    print!("{}", findings.render());
    findings.judge()
}
