//! Small jobs that run beside the protocol, for as long as the agent does.

pub mod before_stop;
pub mod horizon;
pub mod logical_slots;
pub mod pending_restart;
pub mod pooler_access;
pub mod restraint;
pub mod role_label;
pub mod withdrawal;
