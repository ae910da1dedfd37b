//! What the rooms of a running agent tell each other. Nothing here does I/O.

pub mod contacts;
pub mod poolers;
pub mod source;
pub mod status;
