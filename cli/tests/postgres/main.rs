//! The plugin against real PostgreSQL, with no Kubernetes.

#![allow(clippy::unwrap_used, reason = "these are tests")]

mod doctor;
mod dump;
mod laptop;
mod load;
mod server;
