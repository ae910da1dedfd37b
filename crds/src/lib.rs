//! Howdah's Kubernetes resources, their validation and the names derived from them.

pub mod cluster;
pub mod names;
pub mod pod;
mod postgres;
mod schema;
pub mod settings;
pub mod status;
pub mod units;

pub use cluster::{PostgresCluster, PostgresClusterSpec};
pub use schema::cluster_crd;
