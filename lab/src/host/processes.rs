//! Stops and resumes PostgreSQL's programs on a node.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process};
use tokio::time::sleep;

use super::spell::Spell;

const REWIND_PATIENCE: Duration = Duration::from_secs(40);

/// Stops the next `pg_rewind` once it has opened a data file for writing, so that the directory is neither the old
/// one nor the new. Prints its process id, or nothing if none came.
pub async fn catch_rewind() -> Result<()> {
    let started = Instant::now();
    while started.elapsed() < REWIND_PATIENCE {
        let rewinds = named(&["pg_rewind"])?;
        if let Some(pid) = rewinds.iter().find(|pid| is_writing_data(**pid))
            && kill_process(*pid, Signal::STOP).is_ok()
        {
            println!("{}", pid.as_raw_nonzero());
            break;
        }
        sleep(Duration::from_millis(if rewinds.is_empty() { 20 } else { 1 })).await;
    }
    Ok(())
}

/// Lets one of PostgreSQL's processes run for a fiftieth of the time.
pub async fn slow(pid: i32) -> Result<()> {
    let pid = named(&["postgres"])?.into_iter().find(|it| it.as_raw_pid() == pid).context("that is no postgres")?;
    let spell = Spell::begin()?;
    while spell.lasts() && kill_process(pid, Signal::STOP).is_ok() {
        sleep(Duration::from_millis(98)).await;
        let _may_have_ended = kill_process(pid, Signal::CONT);
        sleep(Duration::from_millis(1)).await;
    }
    Ok(())
}

/// Undoes every stop.
pub fn resume() -> Result<()> {
    for pid in named(&["postgres", "pg_rewind"])? {
        let _may_have_ended = kill_process(pid, Signal::CONT);
    }
    Ok(())
}

/// `/proc` shows only this host's processes.
pub(super) fn all() -> Result<impl Iterator<Item = Pid>> {
    Ok(fs::read_dir("/proc")?.filter_map(|entry| Pid::from_raw(entry.ok()?.file_name().to_str()?.parse().ok()?)))
}

pub(super) fn named(names: &[&str]) -> Result<Vec<Pid>> {
    let name = |pid: &Pid| fs::read_to_string(format!("/proc/{}/comm", pid.as_raw_nonzero())).unwrap_or_default();
    Ok(all()?.filter(|pid| names.contains(&name(pid).trim_end())).collect())
}

fn is_writing_data(pid: Pid) -> bool {
    fs::read_dir(format!("/proc/{}/fd", pid.as_raw_nonzero())).into_iter().flatten().flatten().any(|link| {
        // The link's own mode says how the file was opened.
        link.metadata().is_ok_and(|link| link.permissions().mode() & 0o200 != 0)
            && fs::read_link(link.path()).is_ok_and(|file| file.iter().any(|part| part == "pgdata"))
    })
}
