//! The API server and the agents: reading a snapshot from them, and making a plan's writes.

pub mod agents;
pub mod api;
pub mod backups;
pub mod cache;
pub mod context;
pub mod drill_volumes;
pub mod execute;
pub mod failure;
pub mod lease;
pub mod observe;
pub mod store;
pub mod tokens;
mod trials;
