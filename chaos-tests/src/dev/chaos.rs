//! `./dev chaos`: runs that are too long for the tests.

use anyhow::Result;

use crate::lab::checkout;
use crate::process::Run;

#[derive(clap::Subcommand)]
pub enum Scenario {
    /// Run the failover protocol through a million simulated storms; needs no lab
    #[command(disable_help_flag = true)]
    Sim {
        /// Passed to the simulator: see ./dev chaos sim --help
        #[arg(allow_hyphen_values = true)]
        options: Vec<String>,
    },
}

pub async fn run(scenario: Scenario) -> Result<()> {
    std::env::set_current_dir(checkout())?;
    let Scenario::Sim { options } = scenario;
    Run::line("cargo run --quiet --release --package howdah-quorum --example sim --").args(options).in_view().await
}
