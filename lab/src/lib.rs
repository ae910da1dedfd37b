//! The lab: real Kubernetes in Docker, and faults to strike it with.
//!
//! [`machine`] runs outside the containers, and starts them. [`host`] runs inside, where it boots Kubernetes and
//! provisions volumes.

pub mod api;
pub mod bucket;
pub mod host;
pub mod machine;
pub mod moment;
pub mod process;
pub mod progress;
pub mod topology;
pub mod wait;
