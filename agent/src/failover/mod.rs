//! The I/O around the protocol: [`observe`] feeds it, the [`driver`] steps it, and [`actions`] carries out what it says.

mod actions;
pub mod driver;
mod observe;

use std::collections::BTreeSet;
use std::sync::Arc;

use howdah_contract::report::{Loaded, LogicalSlot, Provisioned, UpgradeTask};
use howdah_quorum::Instance;
use tokio::sync::watch;

use crate::local::Postgres;
use crate::restore::Bootstrapper;
use crate::server::Server;
use crate::state::contacts::Contacts;
use crate::storage::volume::MemberFile;

/// What the driver acts on, and the other jobs' news, which it passes on in the agent's status.
pub struct Controls {
    pub postgres: Arc<Postgres>,
    pub server: Arc<Server>,
    pub bootstrap: Bootstrapper,
    /// As it was when the agent started.
    pub member: MemberFile,
    /// The major version of the data, as it was last seen.
    pub data_version: watch::Sender<Option<u32>>,
    pub loaded: watch::Receiver<Option<Loaded>>,
    pub upgrade_task: watch::Receiver<Option<UpgradeTask>>,
    pub provisioned: watch::Receiver<Option<Provisioned>>,
    /// The pod has been told to stop, and archiving no longer holds that up.
    pub may_stop: watch::Receiver<bool>,
    pub contacts: Contacts,
    pub lossy: watch::Receiver<BTreeSet<Instance>>,
    pub logical_slots: watch::Receiver<Vec<LogicalSlot>>,
}
