//! `./dev test`.

use anyhow::Result;

use crate::lab::images::Image;
use crate::lab::{self, Build, Cache, checkout, packages};
use crate::namespace::Namespace;
use crate::process::Run;
use crate::progress::{self, note};

const SHELL_SCRIPTS: [&str; 2] = ["dev", ".ci/run"];
/// A thread for every test. Their harness decides which run when, and a thread that waits its turn must hold up no other.
const E2E_THREADS: usize = 200;
/// The tests against PostgreSQL mostly wait, so more run at once than a small machine has cores.
const UNIT_THREADS: usize = 4;

#[derive(clap::Subcommand)]
pub enum Suite {
    /// rustfmt, clippy and shellcheck
    Lint,
    /// Every test that needs no lab, among them the agent against real PostgreSQL
    Unit,
    /// The end-to-end tests, on the lab
    E2e {
        /// Run only the tests whose names contain one of these
        filters: Vec<String>,
        /// Leave a failed test's namespace on the lab, until the next run
        #[arg(long)]
        keep: bool,
    },
}

pub async fn run(only: Option<Suite>) -> Result<()> {
    std::env::set_current_dir(checkout())?;
    let cache = Cache::locate()?;
    match only {
        Some(Suite::Lint) => lint(&cache).await,
        Some(Suite::Unit) => unit(&cache).await,
        Some(Suite::E2e { filters, keep }) => e2e(&filters, keep).await,
        None => {
            lab::check_machine(&cache).await?;
            progress::use_plain_lines();
            // The downloads hide behind the compiler.
            let images = async {
                tokio::try_join!(
                    lab::prepare(&cache),
                    Image::PostgresDebian.provide(&cache),
                    packages::OLD_POSTGRES.provide(&cache)
                )
            };
            tokio::try_join!(images, lint(&cache))?;
            unit(&cache).await?;
            e2e(&[], false).await
        }
    }
}

async fn lint(cache: &Cache) -> Result<()> {
    note("==== lint");
    Run::line("cargo fmt --all --check").in_view().await?;
    // The end-to-end tests are not among cargo's default targets.
    for targets in ["--all-targets", "--test e2e"] {
        Run::line(&format!("cargo clippy --locked --workspace {targets} -- -D warnings")).in_view().await?;
    }
    packages::TOOLS.provide(cache).await?;
    Run::new(cache.tool("shellcheck")).args(SHELL_SCRIPTS).in_view().await?;
    note("lint: rustfmt, clippy and shellcheck found nothing");
    Ok(())
}

async fn unit(cache: &Cache) -> Result<()> {
    note("==== unit tests");
    Run::line("cargo test --locked --workspace --no-fail-fast")
        .env("RUST_TEST_THREADS", UNIT_THREADS.to_string())
        .env("HOWDAH_TEST_PG_BIN", packages::POSTGRES.provide(cache).await?.join("bin"))
        .env("HOWDAH_TEST_OLD_PG_BIN", packages::OLD_POSTGRES.provide(cache).await?.join("bin"))
        .env("HOWDAH_TEST_TOOLS_BIN", packages::BACKUP_TOOLS.provide(cache).await?.join("bin"))
        .in_view()
        .await
}

async fn e2e(filters: &[String], keep: bool) -> Result<()> {
    note("==== end-to-end tests");
    progress::use_plain_lines();
    // The lab's start is mostly waiting, and hides behind the compiler.
    let compile = Run::line("cargo test --quiet --workspace --test e2e --no-run").in_view();
    let (lab, ()) = tokio::try_join!(super::up(Build::OnMachine), compile)?;
    Namespace::remove_all(&lab).await?;
    let outcome = Run::line(&format!("cargo test --workspace --test e2e -- --test-threads {E2E_THREADS}"))
        .args(filters)
        .env("HOWDAH_E2E_KEEP", keep.to_string())
        .in_view()
        .await;
    if keep { outcome } else { outcome.and(Namespace::remove_all(&lab).await) }
}
