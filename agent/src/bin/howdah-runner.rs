use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use howdah_agent::Layout;
use howdah_agent::runner::fetch;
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
    #[command(subcommand)]
    errand: Option<Errand>,
}

#[derive(Subcommand)]
enum Errand {
    /// Gets one WAL file from the agent. PostgreSQL runs this during a restore.
    FetchWal {
        #[arg(long, env = fetch::SOCKET_VARIABLE)]
        socket: PathBuf,
        name: String,
        destination: PathBuf,
    },
}

fn main() -> ExitCode {
    let Args { volume, run, errand } = Args::parse();
    if let Some(Errand::FetchWal { socket, name, destination }) = errand {
        return fetch::fetch(&socket, &name, &destination);
    }
    howdah_agent::init_logging();
    howdah_agent::main_with(howdah_agent::runner::serve(Layout { volume, run, ..Layout::default() }))
}
