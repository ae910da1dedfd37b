//! Small jobs that run beside the protocol, for as long as the agent does.

pub mod before_stop;
pub mod conflict_delay;
pub mod endpoints;
pub mod horizon;
pub mod logical_slots;
pub mod pending_restart;
pub mod pooler_access;
pub mod reach;
pub mod restraint;
pub mod role_label;
pub mod warming;
pub mod withdrawal;
