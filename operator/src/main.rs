use std::io::Write;

use anyhow::{Context, Result};
use clap::{Parser, Subcommand};
use howdah_operator::environment::Environment;
use howdah_operator::{install, shell};
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;

/// Howdah's Kubernetes operator.
///
/// With no command it runs, and reads HOWDAH_AGENT_IMAGE, HOWDAH_POSTGRES_IMAGE and, if set, HOWDAH_CLUSTER_DOMAIN.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Print the manifest that installs Howdah.
    Manifest,
    /// Print the CustomResourceDefinitions alone.
    Crd,
}

fn main() -> Result<()> {
    howdah_proto::use_builtin_resolvers();
    howdah_proto::install_crypto();
    let text = match Arguments::parse().command {
        Some(Command::Manifest) => install::manifest()?,
        Some(Command::Crd) => install::crd()?,
        None => run(),
    };
    Ok(std::io::stdout().write_all(text.as_bytes())?)
}

/// Exits without waiting for passes under way: each write stands alone, and the next operator carries on.
fn run() -> ! {
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new("info,kube_runtime=warn"));
    tracing_subscriber::fmt().json().flatten_event(true).with_span_list(false).with_env_filter(filter).init();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let outcome = match &runtime {
        Ok(runtime) => runtime.block_on(until_stopped()),
        Err(error) => Err(anyhow::anyhow!("cannot start the runtime: {error}")),
    };
    if let Err(error) = &outcome {
        tracing::error!("{error:#}");
    }
    std::process::exit(outcome.is_err().into())
}

async fn until_stopped() -> Result<()> {
    let mut terminate = signal(SignalKind::terminate()).context("cannot listen for SIGTERM")?;
    tokio::select! {
        outcome = shell::run(Environment::of_process()?) => outcome,
        _ = terminate.recv() => Ok(()),
        _ = tokio::signal::ctrl_c() => Ok(()),
    }
}
