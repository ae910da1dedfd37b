//! `./dev chaos`: runs that are too long for the tests.

use std::time::Duration;

use anyhow::Result;
use howdah_chaos::changes::Change;
use howdah_chaos::chaos::backups::{self, Scenario};
use howdah_chaos::chaos::fault::Fault;
use howdah_chaos::chaos::{Durability, Interrupts, Plan, changes, on_lab, rehearsal};
use howdah_chaos::namespace::Namespace;
use howdah_lab::machine::{Build, checkout};
use howdah_lab::process::Run;

use super::{numbers, or_all};

const DEFAULT_MINUTES: u64 = 5;

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Args {
    /// Draw only from these faults
    #[arg(value_name = "FAULT", ignore_case = true, value_delimiter = ',')]
    named: Vec<Fault>,
    /// Fixes the order, targets and lengths of the faults [default: a random one]
    #[arg(long, value_parser = numbers::whole(0..=u64::MAX))]
    seed: Option<u64>,
    /// Cause this many faults [default with --cluster: each once]
    #[arg(long, value_name = "N", value_parser = numbers::faults)]
    faults: Option<u16>,
    /// Begin no fault after this many minutes; 0 causes one [default on the lab, without --faults: 5]
    #[arg(long, value_parser = numbers::minutes(0..=600))]
    minutes: Option<u64>,
    /// Of the lab's cluster. Under Async, expect lost commits
    #[arg(long, default_value = "Strict", ignore_case = true, conflicts_with = "cluster")]
    durability: Durability,
    #[command(flatten, next_help_heading = "Rehearsing on your own cluster")]
    own: rehearsal::Options,
    #[command(subcommand)]
    other: Option<Other>,
}

#[derive(clap::Subcommand)]
enum Other {
    /// Strike backups and their bucket, and restore whatever is called good
    Backups {
        /// Play only these, in this order
        #[arg(value_name = "SCENARIO", ignore_case = true, value_delimiter = ',')]
        scenarios: Vec<Scenario>,
        /// Fixes the faults' lengths, the objects that are harmed and the restores' targets [default: a random one]
        #[arg(long, value_parser = numbers::whole(0..=u64::MAX))]
        seed: Option<u64>,
    },
    /// Edit a cluster's spec, and strike it while that is carried out
    Changes {
        /// Make only these, in this order
        #[arg(value_name = "CHANGE", ignore_case = true, value_delimiter = ',')]
        changes: Vec<Change>,
        /// How often to make each
        #[arg(long, default_value_t = 2, value_parser = numbers::whole(1_u8..=50))]
        rounds: u8,
        /// Fixes the faults, their times and their targets [default: a random one]
        #[arg(long, value_parser = numbers::whole(0..=u64::MAX))]
        seed: Option<u64>,
    },
    /// Run the end-to-end tests that are too long for ./dev test
    Tests {
        /// Leave a failed test's namespace on the lab, until the next run
        #[arg(long)]
        keep: bool,
    },
    /// Take each version of PostgreSQL through a failover, a restore and an upgrade, on each version of Kubernetes
    Versions,
    /// Run the failover protocol through a million simulated storms; needs no lab
    #[command(disable_help_flag = true)]
    Sim {
        /// Passed to the simulator: see ./dev chaos sim --help
        #[arg(allow_hyphen_values = true)]
        options: Vec<String>,
    },
}

pub async fn run(Args { named, seed, faults, minutes, durability, own, other }: Args) -> Result<()> {
    let or_random = |seed: Option<u64>| seed.unwrap_or_else(|| rand::random::<u32>().into());
    match other {
        Some(Other::Sim { options }) => {
            std::env::set_current_dir(checkout())?;
            let simulate = Run::line("cargo run --quiet --release --package howdah-quorum --example sim --");
            return simulate.args(options).in_view().await;
        }
        Some(Other::Backups { scenarios, seed }) => {
            let namespace = namespace().await?;
            backups::run(&namespace, &or_all(scenarios), or_random(seed), &mut Interrupts::catch()?).await?;
            return Namespace::remove_all(&namespace.lab).await;
        }
        Some(Other::Changes { changes, rounds, seed }) => {
            let namespace = namespace().await?;
            changes::run(&namespace, &or_all(changes), rounds, or_random(seed), &mut Interrupts::catch()?).await?;
            return Namespace::remove_all(&namespace.lab).await;
        }
        Some(Other::Tests { keep }) => return super::test::long(keep).await,
        Some(Other::Versions) => return super::test::versions().await,
        None => {}
    }
    let seed = or_random(seed);
    let duration = |minutes| Duration::from_secs(minutes * 60);
    let mut plan = Plan { seed, faults: named, count: faults.map(usize::from), duration: minutes.map(duration) };
    let unbounded = faults.is_none() && minutes.is_none();
    if let Some(cluster) = &own.cluster {
        plan.faults = rehearsal::admit(plan.faults)?;
        if unbounded {
            plan.count = Some(plan.faults.len());
        }
        return rehearsal::run(cluster, &own, &plan).await;
    }
    plan.faults = or_all(plan.faults);
    if unbounded {
        plan.duration = Some(duration(DEFAULT_MINUTES));
    }
    let cluster = on_lab::create(&namespace().await?, durability).await?;
    let verdict = on_lab::run(&cluster, &plan, &mut Interrupts::catch()?).await;
    verdict.and(cluster.namespace.remove().await)
}

/// On a lab that runs this checkout's Howdah, and nothing of earlier runs.
async fn namespace() -> Result<Namespace> {
    let lab = super::up(Build::OnMachine).await?;
    Namespace::remove_all(&lab).await?;
    Namespace::create(&lab, "chaos").await
}
