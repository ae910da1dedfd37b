//! Howdah's failover protocol, with no I/O, clock or async.
//!
//! PostgreSQL's quorum commit replicates, and one [`Record`] in the Kubernetes API, changed by compare-and-swap,
//! says who leads. Each agent drives a [`Node`]: it feeds in [`Event`]s, carries out [`Effect`]s, and passes the
//! node's [`Report`] to its peers. `docs/architecture.md` explains the rules.

mod claim;
mod effect;
mod fork;
mod ids;
mod local;
mod node;
mod policy;
mod rebuild;
mod record;
mod replica;
mod report;
mod request;
mod returned;
mod upgrade;

pub use effect::*;
pub use fork::Fork;
pub use ids::*;
pub use local::*;
pub use node::{Moment, Node};
pub use policy::{Durability, Policy, quorum_copies};
pub use rebuild::{Rebuild, VolumeReport, rebuild};
pub use record::{Claim, Record, RecordError};
pub use replica::{Calling, Feed, Replica};
pub use report::*;
pub use request::*;
pub use returned::{Holder, Returned};
pub use upgrade::{Upgrade, UpgradeStage};
