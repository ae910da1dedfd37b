//! Howdah's Kubernetes resources, their validation and the names derived from them.

pub mod backup;
pub mod backup_settings;
pub mod backup_spec;
pub mod backup_status;
pub mod cluster;
pub mod image;
pub mod instant;
pub mod job;
pub mod names;
pub mod network;
pub mod network_spec;
pub mod pod;
mod postgres;
pub mod provision;
pub mod provision_spec;
pub mod replica;
pub mod repository;
pub mod restore;
pub mod schedule;
mod schema;
pub mod settings;
pub mod status;
pub mod text;
pub mod tuning;
pub mod units;
pub mod uri;
pub mod window;

pub use cluster::{PostgresCluster, PostgresClusterSpec};
pub use schema::{backup_crd, cluster_crd, restore_crd, unknown_spec_fields};
