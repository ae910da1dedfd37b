//! What it takes to test Howdah from outside, as a user would: clusters, a workload, faults and a checker.
//!
//! [`chaos`] strikes a cluster on the lab, or on any Kubernetes. The end-to-end tests are in `tests/e2e`.

pub mod argocd;
pub mod backups;
pub mod changes;
pub mod chaos;
pub mod cluster;
pub mod diagnostics;
pub mod laptop;
pub mod namespace;
pub mod peer;
pub mod pgbench;
pub mod scenario;
pub mod workload;
