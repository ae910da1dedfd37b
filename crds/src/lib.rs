//! Howdah's Kubernetes resources as people write them, their schemas, and the names that follow from them.
//!
//! A new field of a spec starts here. It is then checked, and given its default, in `howdah-contract`.

pub mod advice;
pub mod backup;
pub mod backup_spec;
pub mod backup_status;
pub mod cluster;
mod definitions;
pub mod durability;
pub mod image;
pub mod instant;
pub mod names;
pub mod network_spec;
pub mod provision_spec;
pub mod replica;
pub mod restore;
pub mod schedule;
mod schema;
pub mod status;
pub mod text;
pub mod units;

pub use cluster::{PostgresCluster, PostgresClusterSpec};
pub use definitions::{backup_crd, cluster_crd, restore_crd, unknown_spec_fields};
