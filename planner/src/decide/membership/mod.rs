//! Which instances belong in the cluster, and where.

pub mod moves;
pub mod spread;
