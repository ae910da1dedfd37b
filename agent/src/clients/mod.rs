//! Calls to other agents, to a repository, and to a PostgreSQL that is not of this cluster.

pub mod peers;
pub mod remote;
pub mod repository;
pub mod wire;
