//! `kubectl howdah`.

use std::process::ExitCode;

use clap::Parser;
use howdah_cli::command::CommandLine;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    CommandLine::parse().run().await.unwrap_or_else(|error| {
        howdah_cli::output::note(format!("error: {error:#}"));
        ExitCode::FAILURE
    })
}
