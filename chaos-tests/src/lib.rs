//! The lab: real Kubernetes in Docker, and what it takes to test Howdah on it from outside.
//!
//! The binary `howdah-lab` runs on the machine, behind `./dev`. The binary `lab-host` runs in the lab's
//! containers, where it boots Kubernetes, provisions volumes and plays the database client.

pub mod api;
pub mod audit;
pub mod backups;
pub mod bench;
pub mod changes;
pub mod chaos;
pub mod cluster;
pub mod dev;
pub mod diagnostics;
pub mod host;
pub mod lab;
pub mod laptop;
pub mod namespace;
pub mod operator;
pub mod peer;
pub mod pgbench;
pub mod process;
pub mod progress;
pub mod scenario;
pub mod topology;
pub mod wait;
pub mod workload;
