//! Observes a cluster, calls the planner, and writes.

mod cluster;
pub mod controller;
