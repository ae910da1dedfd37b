//! Howdah's failover protocol, with no I/O, clock or async.
//!
//! PostgreSQL's quorum commit replicates, and one [`Record`] in the Kubernetes API, changed by compare-and-swap,
//! says who leads. Each agent drives a [`Node`]: it feeds in [`Event`]s, carries out [`Effect`]s, and passes the
//! node's [`Report`] to its peers. `docs/architecture.md` explains the rules.

mod effect;
mod ids;
mod local;
mod node;
mod policy;
mod rebuild;
mod record;
mod report;
mod request;
mod returned;
mod voter_set;

pub use effect::*;
pub use ids::*;
pub use local::*;
pub use node::{Moment, Node};
pub use policy::{Durability, Policy, quorum_copies};
pub use rebuild::{Rebuild, VolumeReport, rebuild};
pub use record::fork::Fork;
pub use record::replica::{DesiredRole, Feed, Replica};
pub use record::upgrade::{Upgrade, UpgradeStage};
pub use record::{Record, RecordError, VoterSet};
pub use report::*;
pub use request::*;
pub use returned::{Holder, Returned};
