//! A pod's runners, and which of them has the version of the data.

use anyhow::Result;
use howdah_quorum::Shutdown;
use tokio::time::timeout;

use super::read_record;
use crate::postgres::{DEADLINE, datadir};
use crate::runner::RunnerKind;
use crate::runner::client::Runner;
use crate::storage::volume::Volume;
use crate::{ControlPlane, Layout, Pod};

pub struct Runners {
    /// That of the container `postgres`.
    main: Runner,
    old: Option<Runner>,
}

impl Runners {
    /// Waits for either, since the image that is not needed now may be one that does not start.
    pub async fn connect(pod: &Pod, layout: &Layout) -> Result<Self> {
        let main = Runner::connect(RunnerKind::Sole.socket(layout));
        let runners = Self { main, old: pod.upgrade_to.map(|_| Runner::connect(RunnerKind::Old.socket(layout))) };
        futures::future::select_all(runners.all().map(|runner| Box::pin(runner.until(|_| true)))).await.0?;
        Ok(runners)
    }

    fn all(&self) -> impl Iterator<Item = &Runner> {
        [&self.main].into_iter().chain(&self.old)
    }

    pub(super) async fn stop_everything(&self) -> Result<()> {
        futures::future::try_join_all(self.all().map(empty)).await.map(drop)
    }

    /// The runner for the data, and the one that it is to be upgraded to.
    pub async fn choose(
        self,
        pod: &Pod,
        volume: &Volume,
        control: &dyn ControlPlane,
    ) -> Result<(Runner, Option<Runner>)> {
        let Some(old) = self.old else { return Ok((self.main, None)) };
        let version = match volume.with(|layout| Ok(datadir::major(layout))).await? {
            None => read_record(control).await.upgraded_to(),
            known => known,
        };
        Ok(if version < pod.upgrade_to { (old, Some(self.main)) } else { (self.main, None) })
    }
}

/// Returns once nothing runs in its container. If the runner is gone, so is all that it ran.
pub(super) async fn empty(runner: &Runner) -> Result<()> {
    match runner.current().await {
        Err(_) if runner.state().is_none() => return Ok(()),
        state => state?,
    };
    timeout(DEADLINE, runner.until(|state| state.programs == 0)).await??;
    runner.stop(Shutdown::Clean).await
}
