//! What the reconciles share.

use std::cell::RefCell;
use std::collections::BTreeMap;

use howdah_planner::model::environment::Environment;
use kube::Client;
use kube::runtime::events::Recorder;
use tokio::sync::Mutex;

use super::agents::Sighting;
use super::cache::Cache;
use crate::options::Scope;
use crate::queue::{ClusterId, WorkQueue};

/// What lasts for one term as the leader.
pub struct Context {
    pub client: Client,
    pub cache: Cache,
    pub recorder: Recorder,
    pub environment: Environment,
    pub scope: Scope,
    pub queue: RefCell<WorkQueue>,
    /// What the primary of each cluster at rest last said.
    pub sightings: RefCell<BTreeMap<ClusterId, Sighting>>,
    /// Held from counting the permits that are taken to taking one.
    pub permits: Mutex<()>,
}
