//! Where the leader of a replica streams from.

use crate::Layout;

pub fn conninfo_file(layout: &Layout) -> std::path::PathBuf {
    layout.run.join("source.conninfo")
}

/// It is kept in a file, so that streaming outlasts a restart of the agent while the API is down.
pub fn conninfo(layout: &Layout) -> String {
    std::fs::read_to_string(conninfo_file(layout)).unwrap_or_default()
}
