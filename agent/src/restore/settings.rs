//! The configuration of the private postgres that recovers a copy. It takes nothing from the source's.

use std::collections::BTreeMap;
use std::path::Path;

use howdah_archive::{Stop, Timeline};

use crate::postgres::conf::line;
use crate::runner::fetch;

/// The source's limits, as far as prepared transactions need them. Nothing else does while `hot_standby` is off.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Limits {
    prepared: u32,
    connections: u32,
    locks: u32,
}

impl Limits {
    /// Raises each to what `pg_controldata` shows. Replay updates those values as it meets changes.
    pub fn raised_to(self, controldata: &str) -> Self {
        let field = |name| {
            let value = controldata.lines().find_map(|line| line.strip_prefix(name));
            value.and_then(|value| value.trim().parse().ok()).unwrap_or(0)
        };
        match self.prepared.max(field("max_prepared_xacts setting:")) {
            0 => self,
            prepared => Self {
                prepared,
                connections: self.connections.max(field("max_connections setting:")),
                locks: self.locks.max(field("max_locks_per_xact setting:")),
            },
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    pub major: u32,
    /// None if the copy holds all the WAL that it needs.
    pub replay: Option<(Timeline, Stop)>,
    pub limits: Limits,
    /// The parameters that load libraries, and theirs. With no workers, none of them can act by itself.
    pub libraries: BTreeMap<String, String>,
    /// Whether replay may read WAL ahead, and so beyond its target.
    pub reads_ahead: bool,
    /// It is given data by SQL, and needs to write little WAL for that.
    pub loads: bool,
}

impl Settings {
    pub fn new(major: u32, replay: Option<(Timeline, Stop)>) -> Self {
        Self {
            major,
            replay,
            limits: Limits::default(),
            libraries: BTreeMap::new(),
            reads_ahead: major >= 15,
            loads: false,
        }
    }

    /// `folder` holds the socket, `pg_hba.conf` and `pg_ident.conf`.
    pub fn render(&self, folder: &Path) -> String {
        let Limits { prepared, connections, locks } = self.limits;
        let mut lines = vec![
            line("listen_addresses", ""),
            line("port", howdah_contract::pod::POSTGRES_PORT),
            line("unix_socket_directories", folder.display()),
            line("unix_socket_permissions", "0700"),
            line("hba_file", folder.join("pg_hba.conf").display()),
            line("ident_file", folder.join("pg_ident.conf").display()),
            line("log_line_prefix", ""),
            line("log_checkpoints", "off"),
            line("restart_after_crash", "off"),
            // Nothing of the source's may act: a subscription would consume its publisher's slot.
            line("max_worker_processes", 0),
            line("max_logical_replication_workers", 0),
            line("max_wal_senders", 0),
            line("autovacuum", "off"),
            line("hot_standby", "off"),
            line("huge_pages", "off"),
            line("shared_buffers", "64MB"),
            // A killed server would leave its segments in /dev/shm.
            line("dynamic_shared_memory_type", "mmap"),
            // The lock table is sized by every kind of process that the source had.
            line("max_connections", connections.saturating_add(48).min(262_000)),
            line("max_prepared_transactions", prepared),
            line("max_locks_per_transaction", locks.max(64)),
            // Each replication origin needs a place.
            line(if self.major >= 18 { "max_active_replication_origins" } else { "max_replication_slots" }, 4096),
            // With this off, promotion would erase the commit times of a source that tracked them.
            line("track_commit_timestamp", "on"),
            line("wal_log_hints", "on"),
            // A copy is discarded after any crash, and the volume is synced before one is adopted.
            line("fsync", "off"),
            // Each of the source's checkpoints becomes a restartpoint at once, which frees the WAL before it.
            line("min_wal_size", "32MB"),
            line("max_wal_size", "32MB"),
            line("checkpoint_completion_target", 0),
            line("checkpoint_flush_after", 0),
            line("checkpoint_warning", 0),
            line("wal_recycle", "off"),
        ];
        lines.extend(self.libraries.iter().map(|(name, value)| line(name, value)));
        if self.loads {
            lines.extend([line("wal_level", "minimal"), line("full_page_writes", "off")]);
        }
        if self.major >= 15 && !self.reads_ahead {
            lines.push(line("recovery_prefetch", "off"));
        }
        if let Some((timeline, stop)) = self.replay {
            lines.push(line("restore_command", fetch::COMMAND));
            // "latest" would stop at the first id that was skipped.
            lines.push(line("recovery_target_timeline", timeline.0));
            lines.push(line("recovery_target_action", "promote"));
            lines.push(target(stop));
        }
        lines.concat()
    }
}

fn target(stop: Stop) -> String {
    let side = |inclusive| line("recovery_target_inclusive", inclusive);
    match stop {
        Stop::End(_) => String::new(),
        Stop::Consistent => line("recovery_target", "immediate"),
        Stop::Time { at, inclusive } => {
            line("recovery_target_time", at.strftime("%Y-%m-%d %H:%M:%S%.6f+00")) + &side(inclusive)
        }
        Stop::Lsn { at, inclusive } => line("recovery_target_lsn", at) + &side(inclusive),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limits_count_only_with_prepared_transactions_and_never_fall() {
        let control = |connections: u32, prepared: u32| {
            format!(
                "max_connections setting:  {connections}\nmax_prepared_xacts setting:  {prepared}\n\
                 max_locks_per_xact setting:  128\n"
            )
        };
        assert_eq!(Limits::default().raised_to(&control(5000, 0)), Limits::default());
        let limits = Limits::default().raised_to(&control(300, 4)).raised_to(&control(100, 0));
        assert_eq!(limits, Limits { prepared: 4, connections: 300, locks: 128 });
    }
}
