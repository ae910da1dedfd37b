//! What Howdah knows of PostgreSQL: its files, its settings, its programs and its SQL. Nothing here runs by itself.

pub mod check;
pub mod conf;
pub mod conflicts;
pub mod connections;
pub mod datadir;
pub mod given_up;
pub mod history;
pub mod hot_pages;
pub mod identify;
pub mod launch;
pub mod libraries;
pub mod matched;
pub mod memory;
pub mod names;
pub mod plugins;
pub mod pooled;
pub mod probe;
pub mod samples;
pub mod slots;
pub mod source_address;
pub mod sql;
pub mod tablespaces;
pub mod wal_volume;

use std::time::Duration;

/// For an action whose length does not grow with the database.
pub const DEADLINE: Duration = Duration::from_secs(15);
/// How long background work keeps out of the way of a failover.
pub const AFTERMATH: Duration = Duration::from_secs(1);
pub const CHECKPOINT_DEADLINE: Duration = Duration::from_secs(3600);

/// A program's arguments.
macro_rules! args {
    ($($arg:expr),* $(,)?) => { vec![$($arg.to_string()),*] };
}
pub(crate) use args;
