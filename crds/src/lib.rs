//! Howdah's Kubernetes resources, their validation and the names derived from them.

pub mod backup;
pub mod cluster;
pub mod job;
pub mod names;
pub mod pod;
mod postgres;
pub mod repository;
pub mod restore;
mod schema;
pub mod settings;
pub mod status;
pub mod text;
pub mod units;

pub use cluster::{PostgresCluster, PostgresClusterSpec};
pub use schema::cluster_crd;
