//! The order in which a running cluster is brought to its spec.

pub mod needs;
pub mod next;
pub mod pull;
pub mod rollout;
pub mod tuning;
pub mod upgrade;
