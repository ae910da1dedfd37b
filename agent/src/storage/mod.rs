//! The agent's own files on the volume.

pub mod marker;
pub mod stops;
pub mod volume;
