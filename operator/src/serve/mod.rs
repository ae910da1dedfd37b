//! The ports that the operator listens on. Nothing here writes a cluster's objects.

mod metrics;
pub mod vitals;
pub mod webhook;
