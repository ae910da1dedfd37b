//! `./dev chaos`: runs that are too long for the tests.

use std::time::Duration;

use anyhow::Result;
use clap::ValueEnum;

use crate::chaos::fault::Fault;
use crate::chaos::{self, Plan};
use crate::lab::{self, Build, checkout};
use crate::namespace::Namespace;
use crate::process::Run;

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Args {
    /// Draw only from these faults
    #[arg(value_name = "FAULT")]
    faults: Vec<Fault>,
    /// Fixes the order, targets and lengths of the faults [default: a random one]
    #[arg(long)]
    seed: Option<u64>,
    /// Begin no fault after this many minutes; 0 causes one
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u64).range(..=600))]
    minutes: u64,
    /// Under Async, expect lost commits
    #[arg(long, default_value = "Strict", value_parser = ["Strict", "Available", "Async"])]
    durability: String,
    #[command(subcommand)]
    simulator: Option<Simulator>,
}

#[derive(clap::Subcommand)]
enum Simulator {
    /// Run the failover protocol through a million simulated storms; needs no lab
    #[command(disable_help_flag = true)]
    Sim {
        /// Passed to the simulator: see ./dev chaos sim --help
        #[arg(allow_hyphen_values = true)]
        options: Vec<String>,
    },
}

pub async fn run(Args { faults, seed, minutes, durability, simulator }: Args) -> Result<()> {
    if let Some(Simulator::Sim { options }) = simulator {
        std::env::set_current_dir(checkout())?;
        let simulate = Run::line("cargo run --quiet --release --package howdah-quorum --example sim --");
        return simulate.args(options).in_view().await;
    }
    lab::check_docker().await?;
    let lab = super::up(Build::OnMachine).await?;
    Namespace::remove_all(&lab).await?;
    let faults = if faults.is_empty() { Fault::value_variants().to_vec() } else { faults };
    let seed = seed.unwrap_or_else(|| rand::random::<u32>().into());
    chaos::run(&lab, &Plan { seed, faults, duration: Duration::from_secs(minutes * 60), durability }).await
}
