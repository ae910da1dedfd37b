use std::io::Write;

use anyhow::{Context, Result};
use clap::{Parser, Subcommand};
use howdah_operator::environment;
use howdah_operator::options::{Options, Scope};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::task::LocalSet;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

/// Howdah's Kubernetes operator.
///
/// With no command it runs, and reads HOWDAH_AGENT_IMAGE, HOWDAH_POSTGRES_IMAGE and, if set, HOWDAH_CLUSTER_DOMAIN.
#[derive(Parser)]
#[command(version, args_conflicts_with_subcommands = true)]
struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    options: Options,
}

#[derive(Subcommand)]
enum Command {
    /// Print the manifest that installs Howdah.
    Manifest(howdah_packaging::Manifest),
    /// Print the CustomResourceDefinitions alone.
    Crd,
    /// Write the CRDs, the manifest, the Helm chart, the OLM bundle, the health checks and the API reference.
    Generate(howdah_packaging::Generate),
    /// Serve the admission webhook.
    Webhook,
    /// End this node's connections to pods that are gone.
    Resetter {
        /// Only for the clusters in these
        #[arg(long, value_name = "A,B", env = "HOWDAH_NAMESPACES", default_value = "", value_parser = Scope::parse)]
        namespaces: Scope,
    },
}

type Stopping = watch::Receiver<bool>;

fn main() -> Result<()> {
    howdah_proto::use_builtin_resolvers();
    install_crypto();
    let Arguments { command, options } = Arguments::parse();
    let text = match command {
        Some(Command::Manifest(manifest)) => manifest.text()?,
        Some(Command::Generate(files)) => files.write()?,
        Some(Command::Crd) => howdah_packaging::crd()?,
        Some(Command::Webhook) => run(async |mut stopping| {
            tokio::select! { outcome = howdah_operator::run_webhook() => outcome, _ = stopping.changed() => Ok(()) }
        }),
        Some(Command::Resetter { namespaces }) => run(async |mut stopping| {
            tokio::select! { never = howdah_resetter::run(namespaces.parts()) => match never? {}, _ = stopping.changed() => Ok(()) }
        }),
        None => run(async |stopping| howdah_operator::run(environment::of_process()?, options, stopping).await),
    };
    Ok(std::io::stdout().write_all(text.as_bytes())?)
}

/// An agent chooses P-384 whenever it is offered, and that takes a third of the CPU of asking it. The API server needs none.
fn install_crypto() {
    let mut provider = howdah_proto::crypto();
    provider.kx_groups.retain(|group| group.name() != rustls::NamedGroup::secp384r1);
    let _already_installed = provider.install_default();
}

fn run(work: impl AsyncFnOnce(Stopping) -> Result<()>) -> ! {
    let asked = std::env::var("RUST_LOG").ok().filter(|text| !text.is_empty()).and_then(|text| text.parse().ok());
    let usual = || Targets::new().with_default(LevelFilter::INFO).with_target("kube_runtime", LevelFilter::ERROR);
    let json = tracing_subscriber::fmt::layer().json().flatten_event(true).with_span_list(false);
    tracing_subscriber::registry().with(asked.unwrap_or_else(usual)).with(json).init();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let outcome = match &runtime {
        Ok(runtime) => LocalSet::new().block_on(runtime, until_stopped(work)),
        Err(error) => Err(anyhow::anyhow!("cannot start the runtime: {error}")),
    };
    if let Err(error) = &outcome {
        tracing::error!("{error:#}");
    }
    std::process::exit(outcome.is_err().into())
}

/// The first signal lets the reconciles under way finish, and hands the Lease on. A second waits for neither.
async fn until_stopped(work: impl AsyncFnOnce(Stopping) -> Result<()>) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate()).context("cannot listen for SIGTERM")?;
    let mut interrupt = signal(SignalKind::interrupt()).context("cannot listen for SIGINT")?;
    let mut next_signal = async || {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
    };
    let (stop, stopping) = watch::channel(false);
    let signals = async {
        next_signal().await;
        tracing::info!("stopping");
        stop.send_replace(true);
        next_signal().await;
    };
    tokio::select! {
        outcome = work(stopping) => outcome,
        () = signals => Ok(()),
    }
}
