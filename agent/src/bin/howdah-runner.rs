use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use howdah_agent::Layout;
use howdah_agent::runner::forward::Forward;
use howdah_agent::runner::{RunnerKind, fetch};
use howdah_contract::pod;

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
    /// Which of a pod's runners this is.
    #[arg(long = "post", value_enum, default_value_t)]
    kind: RunnerKind,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Gets one WAL file from the agent. PostgreSQL runs this during a restore.
    FetchWal {
        #[arg(long, env = fetch::SOCKET_VARIABLE)]
        socket: PathBuf,
        name: String,
        destination: PathBuf,
    },
    /// Has another runner run a program. pg_upgrade runs this in place of the old version's programs.
    Forward(Forward),
}

fn main() -> ExitCode {
    let Args { volume, run, kind, command } = Args::parse();
    match command {
        Some(Command::FetchWal { socket, name, destination }) => return fetch::fetch(&socket, &name, &destination),
        Some(Command::Forward(forward)) => return forward.run(),
        None => {}
    }
    howdah_agent::init_logging();
    howdah_agent::main_with(howdah_agent::runner::serve(Layout { volume, run, ..Layout::default() }, kind))
}
