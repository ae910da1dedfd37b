//! The work that runs in a Job of its own, in the cluster's PostgreSQL image. Each records its own result, so none
//! needs the operator.

mod agents;
mod backup;
mod base;
mod plan;
mod plane;
mod purge;
mod upkeep;
mod verify;

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use howdah_archive::Repository;
use howdah_contract::job::{GAVE_UP, JobConfig, Task};
use tokio::time::{Instant, sleep};

use self::agents::Agents;
use crate::clients::repository;
use crate::secrets::Secrets;
use crate::{Layout, runner};

pub use self::plane::{JobPlane, Kubernetes};

pub struct Job {
    pub name: String,
    pub namespace: String,
    pub cluster: String,
    pub config: JobConfig,
    pub layout: Arc<Layout>,
    pub plane: Arc<dyn JobPlane>,
    /// Unset, the programs are those of the image and of the init container.
    pub programs: Option<Programs>,
}

pub struct Programs {
    /// The folder that holds `postgres`.
    pub postgres: PathBuf,
    pub runner: PathBuf,
}

/// A failure that has been recorded, and that another attempt would not cure.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct GaveUp(pub String);

impl Job {
    pub async fn run(&self) -> Result<()> {
        match &self.config.task {
            Task::Backup { origin, kind, retention_seconds } => {
                backup::run(self, origin, *kind, Duration::from_secs(*retention_seconds)).await
            }
            Task::Verify => verify::run(self).await,
            Task::PlanRestore { restore, goal, incarnation } => plan::run(self, restore, goal, incarnation).await,
            Task::Purge { incarnation } => purge::run(self, &incarnation.parse()?).await,
        }
    }

    async fn repository(&self) -> Result<Repository> {
        repository::open(&self.config.repository, &self.layout, &*self.plane).await
    }

    /// Also puts the certificates where [`crate::postgres::conf::conninfo`] expects them.
    fn secrets(&self) -> Result<Secrets> {
        Secrets::once(&self.layout)
    }

    async fn agents(&self) -> Result<Agents> {
        Ok(Agents::find(&self.config.agents, &self.secrets()?).await)
    }

    /// Has the primary archive all that it has committed. For as long as `patience`, this waits out a failover.
    async fn flush(&self, patience: Duration) -> Result<()> {
        let deadline = Instant::now() + patience;
        loop {
            match async { self.agents().await?.serving()?.flush().await }.await {
                Err(error) if Instant::now() < deadline => tracing::warn!("waiting for WAL: {error:#}"),
                outcome => return outcome,
            }
            sleep(Duration::from_secs(2)).await;
        }
    }

    fn postgres_program(&self, name: &str) -> Result<PathBuf> {
        match &self.programs {
            Some(programs) => Ok(programs.postgres.join(name)),
            None => runner::program(name).map_err(|status| anyhow!("{}", status.message())),
        }
    }
}

/// Runs a Job on every core. As its container's first process, it must itself end when it is told to.
pub fn main_with(job: impl Future<Output = Result<()>>) -> ExitCode {
    let result = tokio::runtime::Runtime::new().context("cannot start").and_then(|runtime| {
        let result = runtime.block_on(async {
            tokio::select! {
                result = job => result,
                () = crate::stop_signal()? => bail!("told to stop"),
            }
        });
        runtime.shutdown_background();
        result
    });
    result.map_or_else(
        |error| {
            tracing::error!("{error:#}");
            if error.is::<GaveUp>() { GAVE_UP.into() } else { ExitCode::FAILURE }
        },
        |()| ExitCode::SUCCESS,
    )
}
