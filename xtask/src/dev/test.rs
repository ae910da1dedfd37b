//! `./dev test`.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use howdah_chaos::namespace::Namespace;
use howdah_lab::machine::images::Image;
use howdah_lab::machine::{self, Build, Cache, Lab, checkout, packages};
use howdah_lab::process::Run;
use howdah_lab::progress::{self, note};
use serde_json::Value;

const SHELL_SCRIPTS: [&str; 7] =
    ["dev", "demo", ".ci/run", "deploy/release", "lab/guest/run", "lab/guest/inside", "lab/arm64/run"];
/// A thread for every test. Their harness decides which run when, and a thread that waits its turn must hold up no other.
const E2E_THREADS: usize = 200;
/// The tests against PostgreSQL mostly wait, so more run at once than a small machine has cores.
const UNIT_THREADS: usize = 5;
/// The module of the end-to-end tests that are left to `./dev chaos tests`.
const LONG: &str = "long::";
const VERSIONS: &str = "long::versions::";
const COMPILING: Duration = Duration::from_secs(3600);

#[derive(clap::Subcommand)]
pub enum Suite {
    /// rustfmt, circles of modules, clippy, cargo-deny, shellcheck, actionlint, helm lint, the linters of Lua, Python, JavaScript and Java, and the manual's links
    Lint,
    /// Every test that needs no lab, among them the agent against real PostgreSQL
    Unit,
    /// The end-to-end tests, on the lab, but for those of ./dev chaos tests
    E2e {
        /// Run the tests whose names contain one of these, long ones too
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
        Some(Suite::Lint) => lint(&cache, Run::line).await,
        Some(Suite::Unit) => unit(&cache).await,
        Some(Suite::E2e { filters, keep }) => EndToEnd::prepare().await?.run(&filters, keep).await,
        None => {
            progress::use_plain_lines();
            // The downloads hide behind the compiler.
            let images = async {
                tokio::try_join!(
                    machine::prepare(&cache),
                    Image::EarlierMinor.provide(&cache),
                    Image::Pgbouncer.provide(&cache),
                    packages::OLD_POSTGRES.provide(&cache),
                    packages::PROMETHEUS.provide(&cache),
                    packages::DEPLOY_TOOLS.provide(&cache),
                    packages::MINIO.provide(&cache),
                    packages::MOTO.provide(&cache),
                    packages::BACKUP_TOOLS.provide(&cache)
                )
            };
            tokio::try_join!(images, Run::line("cargo test --locked --workspace --no-run").in_view())?;
            unit(&cache).await?;
            let e2e = EndToEnd::prepare().await?;
            // The tests that break the lab spend minutes waiting, which is enough for clippy.
            let (tested, linted) = tokio::join!(e2e.run(&[], false), lint(&cache, in_spare_time));
            tested.and(linted)
        }
    }
}

/// `./dev chaos tests`.
pub async fn long(keep: bool) -> Result<()> {
    run(Some(Suite::E2e { filters: vec![LONG.to_owned()], keep })).await
}

/// `./dev chaos versions`. The version of Kubernetes is fixed for a process, so each has its own.
pub async fn versions() -> Result<()> {
    let [oldest, usual] = packages::KUBERNETES_VERSIONS;
    for (kubernetes, filter) in [(oldest, ""), (oldest, VERSIONS), (usual, VERSIONS)] {
        note(&format!("==== Kubernetes {kubernetes}"));
        let tests = Run::new(std::env::current_exe()?).words("test e2e").words(filter);
        tests.env(packages::KUBERNETES_VARIABLE, kubernetes).in_view().await?;
    }
    Ok(())
}

/// Linux shares the CPU between sessions first, so `nice` alone would still take half of it from the lab.
fn in_spare_time(line: &str) -> Run {
    let script = r#"{ echo 19 >/proc/self/autogroup; } 2>/dev/null; exec nice -n 19 "$@""#;
    Run::line("setsid --wait sh -c").args([script, "sh"]).words(line)
}

async fn lint(cache: &Cache, run: fn(&str) -> Run) -> Result<()> {
    note("==== lint");
    Run::line("cargo fmt --all --check").in_view().await?;
    check_modules()?;
    // The end-to-end tests are not among cargo's default targets.
    for targets in ["--all-targets", "--test e2e"] {
        run(&format!("cargo clippy --quiet --locked --workspace {targets} -- -D warnings")).in_view().await?;
    }
    packages::TOOLS.provide(cache).await?;
    Run::new(cache.tool("shellcheck")).args(SHELL_SCRIPTS).in_view().await?;
    lint_with_deploy_tools(cache).await?;
    lint_drivers(cache).await?;
    note("lint: nothing was found");
    Ok(())
}

async fn lint_with_deploy_tools(cache: &Cache) -> Result<()> {
    let (tools, scratch) = (packages::DEPLOY_TOOLS.provide(cache).await?.join("bin"), cache.scratch()?);
    let tool = |name| Run::new(tools.join(name));
    tool("cargo-deny").words("--locked check --hide-inclusion-graph bans licenses sources").in_view().await?;
    tool("lychee").words("--offline --include-fragments --no-progress *.md docs").in_view().await?;
    tool("actionlint").arg("-shellcheck").arg(cache.tool("shellcheck")).in_view().await?;
    tool("helm").words("lint --strict --quiet --kube-version 1.33.0 deploy/chart").in_view().await?;
    let lua = tool("lua-language-server").words("--check deploy/argocd --checklevel Hint --configpath");
    let lua = lua.arg(checkout().join("deploy/argocd/lint/luarc.json"));
    lua.arg("--logpath").arg(scratch.path()).arg("--metapath").arg(scratch.path()).done().await
}

async fn lint_drivers(cache: &Cache) -> Result<()> {
    let prefix = packages::DRIVER_LINTERS.provide(cache).await?;
    let path = format!("{}/bin:{}", prefix.display(), std::env::var("PATH")?);
    for line in [
        "ruff check --quiet --no-cache lab/drivers",
        "mypy --strict --ignore-missing-imports --no-error-summary --cache-dir /dev/null lab/drivers",
        "biome lint --error-on-warnings lab/drivers",
        "tsc --noEmit --strict --checkJs --target es2022 --module node16 lab/drivers/orders.js lab/drivers/lint/modules.d.ts",
    ] {
        Run::line(line).env("PATH", &path).env("CONDA_PREFIX", &prefix).in_view().await?;
    }
    // Only the image has HikariCP.
    Image::Drivers.provide(cache).await?;
    let docker = Run::line("docker run --rm --network none --volume");
    let docker = docker.arg(format!("{}:/app:ro", checkout().join("lab/drivers").display())).arg(Image::Drivers.name());
    docker.words("javac -Xlint:all -Werror -d /tmp /app/Orders.java").in_view().await
}

async fn unit(cache: &Cache) -> Result<()> {
    note("==== unit tests");
    Run::line("cargo test --locked --workspace --no-fail-fast -- --include-ignored")
        .env("RUST_TEST_THREADS", UNIT_THREADS.to_string())
        .env("HOWDAH_TEST_PG_BIN", packages::POSTGRES.provide(cache).await?.join("bin"))
        .env("HOWDAH_TEST_OLD_PG_BIN", packages::OLD_POSTGRES.provide(cache).await?.join("bin"))
        .env("HOWDAH_TEST_PROMETHEUS_BIN", packages::PROMETHEUS.provide(cache).await?.join("bin"))
        .env("HOWDAH_TEST_DEPLOY_BIN", packages::DEPLOY_TOOLS.provide(cache).await?.join("bin"))
        .env("HOWDAH_TEST_MINIO_BIN", packages::MINIO.provide(cache).await?.join("bin"))
        .env("HOWDAH_TEST_MOTO_BIN", packages::MOTO.provide(cache).await?.join("bin"))
        .env("HOWDAH_TEST_TOOLS_BIN", packages::BACKUP_TOOLS.provide(cache).await?.join("bin"))
        .env("HOWDAH_TEST_POOLER_BIN", machine::images::pgbouncer(cache).await?)
        .in_view()
        .await
}

struct EndToEnd {
    lab: Lab,
    /// It is run without cargo, which would wait for clippy's lock.
    program: String,
}

impl EndToEnd {
    async fn prepare() -> Result<Self> {
        note("==== end-to-end tests");
        progress::use_plain_lines();
        // The lab's start is mostly waiting, and hides behind the compiler.
        let compile = Run::line("cargo test --workspace --test e2e --no-run --message-format json-render-diagnostics");
        let (lab, built) =
            tokio::try_join!(super::up_for_short_tests(Build::OnMachine), compile.deadline(COMPILING).output())?;
        let mut artifacts = built.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        let tests = artifacts.find(|artifact| artifact["target"]["name"] == "e2e").unwrap_or_default();
        Ok(Self { lab, program: tests["executable"].as_str().context("cargo built no tests")?.to_owned() })
    }

    async fn count(&self, filter: &str) -> Result<usize> {
        Ok(Run::new(&self.program).words("--list --format terse").arg(filter).output().await?.lines().count())
    }

    async fn run(self, filters: &[String], keep: bool) -> Result<()> {
        for filter in filters {
            ensure!(self.count(filter).await? > 0, "no end-to-end test has {filter:?} in its name");
        }
        Namespace::remove_all(&self.lab).await?;
        let mut tests = Run::new(&self.program).words(&format!("--test-threads {E2E_THREADS}")).args(filters);
        if filters.is_empty() {
            note(&format!("{} long tests are not among these: ./dev chaos tests runs them.", self.count(LONG).await?));
            tests = tests.args(["--skip", LONG]);
        } else {
            self.lab.provide(Image::EarlierMajor).await?;
        }
        let outcome = tests.env("HOWDAH_E2E_KEEP", keep.to_string()).in_view().await;
        if keep { outcome } else { outcome.and(Namespace::remove_all(&self.lab).await) }
    }
}

fn check_modules() -> Result<()> {
    let mut found = Vec::new();
    for entry in std::fs::read_dir(checkout())? {
        let src = entry?.path().join("src");
        if src.is_dir() {
            found.extend(crate::circles::find(&src)?.into_iter().map(|circle| format!("{}: {circle}", src.display())));
        }
    }
    ensure!(
        found.is_empty(),
        "these modules import each other. Move what they share into one of its own:\n{}",
        found.join("\n")
    );
    Ok(())
}
