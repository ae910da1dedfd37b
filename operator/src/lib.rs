//! Howdah's operator: the I/O around `howdah-planner`. It is never on the failover path.
//!
//! The work `queue` says which cluster is next. `reconcile` has the `clients` take a snapshot of it, asks the planner
//! what to write, and has them write that.

mod clients;
mod counters;
mod election;
pub mod environment;
pub mod options;
mod queue;
mod random;
mod reconcile;
mod run;
mod serve;
mod stop;

pub use run::run;
pub use serve::webhook::run as run_webhook;
