//! The lab as the machine sees it: four containers, the images that they run, and faults.

mod annex;
pub mod audit;
mod bucket;
mod cache;
mod credentials;
pub mod daemon;
mod docker;
mod faults;
pub mod images;
mod install;
mod lifecycle;
mod lone_api;
pub mod operator;
pub mod packages;
pub mod registry;
mod release;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

pub use self::bucket::Stored;
pub use self::cache::Cache;
pub use self::faults::Process;
pub use self::install::{Build, OPERATOR_LABELS, OPERATOR_NAMESPACE, build_howdah};
pub use self::lifecycle::{down, prepare, purge};
pub use self::lone_api::{LoneApi, LoneOperator};
use crate::api::{self, Api};
use crate::process::Run;
use crate::topology::{Host, Site};

/// A running lab.
#[derive(Clone)]
pub struct Lab {
    pub api: Api,
    pub cache: Cache,
}

impl Lab {
    /// Connects to the lab that `./dev up` started.
    pub async fn attach() -> Result<Self> {
        let cache = Cache::locate()?;
        ensure!(lifecycle::exists(&cache).await?, "the lab is not up. Start it with `./dev up`.");
        Self::connect(cache).await
    }

    async fn connect(cache: Cache) -> Result<Self> {
        Ok(Self { api: Api::new(api::client(&cache.kubeconfig()).await?), cache })
    }

    /// A namespace's objects, with the rights of one of its ServiceAccounts.
    pub async fn api_as(&self, namespace: &str, account: &str) -> Result<Api> {
        let user = format!("system:serviceaccount:{namespace}:{account}");
        Ok(Api::new(api::client_as(&self.cache.kubeconfig(), Some(user)).await?).within(namespace))
    }

    pub fn site(&self) -> Site {
        self.cache.site
    }

    pub fn kubeconfig(&self) -> PathBuf {
        self.cache.kubeconfig()
    }

    pub fn kubectl(&self) -> Run {
        Run::new(self.cache.tool("kubectl"))
            .env("KUBECONFIG", self.cache.kubeconfig())
            .env("KUBECACHEDIR", self.cache.state().join("kubectl"))
    }

    /// A command in a host's container, split at spaces.
    pub fn exec(&self, host: Host, line: &str) -> Run {
        Run::line(&format!("docker exec --interactive {host} {line}"))
    }
}

/// The top of the checkout that this program was built from.
pub fn checkout() -> &'static Path {
    let package = Path::new(env!("CARGO_MANIFEST_DIR"));
    package.parent().unwrap_or(package)
}

/// Where cargo put a binary of the workspace: beside the running one.
fn built(binary: &str) -> Result<PathBuf> {
    Ok(std::env::current_exe().context("cannot find the running program")?.with_file_name(binary))
}

/// Where [`build_howdah`] leaves the programs and the plugin, when it compiles on the machine.
pub fn programs(build: Build) -> Result<PathBuf> {
    Ok(built("..")?.join(if build == Build::Release { "release" } else { "debug" }))
}

/// Compiles `kubectl howdah`, and returns its folder.
pub async fn build_plugin() -> Result<PathBuf> {
    let compile = Run::line("cargo build --quiet --workspace --bin=kubectl-howdah --bin=kubectl_complete-howdah");
    compile.arg("--manifest-path").arg(checkout().join("Cargo.toml")).deadline(docker::PATIENCE).done().await?;
    built("")
}

/// A short name for some content.
fn digest(parts: &[&[u8]]) -> String {
    let mut hash = ring::digest::Context::new(&ring::digest::SHA256);
    parts.iter().for_each(|part| hash.update(part));
    hash.finish().as_ref()[..6].iter().map(|byte| format!("{byte:02x}")).collect()
}
