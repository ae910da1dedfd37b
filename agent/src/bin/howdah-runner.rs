use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use howdah_agent::Layout;
use howdah_crds::pod;

/// The first process of a Howdah instance's PostgreSQL container. It starts and stops postgres for the agent.
#[derive(Parser)]
#[command(version)]
struct Args {
    /// The instance's volume.
    #[arg(long, default_value = pod::VOLUME_DIR)]
    volume: PathBuf,
    /// Where sockets go.
    #[arg(long, default_value = pod::RUN_DIR)]
    run: PathBuf,
}

fn main() -> ExitCode {
    let Args { volume, run } = Args::parse();
    howdah_agent::init_logging();
    howdah_agent::main_with(howdah_agent::runner::serve(Layout { volume, run, ..Layout::default() }))
}
