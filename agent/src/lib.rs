//! The two programs of an instance's pod.
//!
//! The [`runner`] is the first process of the PostgreSQL container, and decides nothing. The agent is its sidecar:
//! [`run`] drives a [`howdah_quorum::Node`] against the runner, the server, its peers and a [`ControlPlane`].
//! The agent's program is also what runs a [`job`], and runs a [`pool`].

mod archiving;
mod channel;
mod clients;
mod config;
mod control;
mod copies;
mod disk;
mod failover;
mod files;
mod grpc;
pub mod install;
pub mod job;
pub mod kubernetes;
mod layout;
mod local;
mod metrics;
pub mod pool;
mod postgres;
mod problem;
mod provision;
mod replica;
mod restore;
pub mod runner;
mod scram;
mod secrets;
mod server;
mod startup;
mod state;
mod storage;
mod supervision;
mod tasks;
mod tcp;
mod token;
pub mod trial;
mod upgrade;
mod wiring;

pub use control::{Claim, ControlPlane, Endpoints, SecretData, SecretSource};
pub use layout::{Layout, Pod};
pub use startup::run;

/// Writes JSON lines to standard output. `RUST_LOG` sets the level.
pub fn init_logging() {
    use tracing_subscriber::filter::{LevelFilter, Targets};
    use tracing_subscriber::prelude::*;
    // `EnvFilter` would bring a megabyte of regular expressions into every pod.
    let asked = std::env::var("RUST_LOG").ok().filter(|text| !text.is_empty()).and_then(|text| text.parse().ok());
    let filter = asked.unwrap_or_else(|| Targets::new().with_default(LevelFilter::INFO));
    let json = tracing_subscriber::fmt::layer().json().flatten_event(true).with_span_list(false);
    tracing_subscriber::registry().with(filter).with(json).init();
}

/// Runs a program's main task on one thread, and logs why it failed.
pub fn main_with(task: impl Future<Output = anyhow::Result<()>>) -> std::process::ExitCode {
    let result =
        tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Into::into).and_then(|runtime| {
            let result = runtime.block_on(task);
            // A thread may be stuck on a hung disk.
            runtime.shutdown_background();
            result
        });
    match result {
        Ok(()) => std::process::ExitCode::SUCCESS,
        Err(error) => {
            tracing::error!("{error:#}");
            std::process::ExitCode::FAILURE
        }
    }
}

/// Returns a future that ends when the process is told to stop.
pub(crate) fn stop_signal() -> std::io::Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}
