//! The handles that any job of a running agent may use.

use std::sync::Arc;

use anyhow::Result;
use howdah_contract::config::AgentConfig;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::config::{Configuration, usable};
use crate::postgres::check::Version;
use crate::postgres::{DEADLINE, sql};
use crate::runner::client::Runner;
use crate::secrets::Secrets;
use crate::storage::volume::Volume;
use crate::{ControlPlane, Layout, Pod};

/// This pod's PostgreSQL. A channel that a job writes does not belong here: `startup` gives it to that job alone.
pub struct Postgres {
    pub pod: Pod,
    pub layout: Arc<Layout>,
    pub volume: Volume,
    pub runner: Runner,
    pub shared_session: Arc<sql::SharedSession>,
    pub configuration: watch::Receiver<Configuration>,
    pub secrets: watch::Receiver<Arc<Secrets>>,
    pub control: Arc<dyn ControlPlane>,
}

impl Postgres {
    pub fn config(&self) -> Result<(Arc<AgentConfig>, Version)> {
        usable(&self.configuration)
    }

    /// Waits until the programs of an action that failed or was given up have ended.
    pub async fn quiesce(&self) {
        // They have been killed, so one that lingers is stuck in the kernel and writes nothing more.
        let _stuck = timeout(DEADLINE, self.runner.until(|state| state.programs == 0)).await;
    }
}
