//! Reading and preparing the files of a data directory. Everything here blocks.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use howdah_quorum::{Lsn, Position, StartAs, SystemId, Timeline};

use super::{names, slots, tablespaces, wal_volume};
use crate::problem::BadSpec;
use crate::storage::volume::sync;
use crate::{Layout, files};

/// The start of `pg_control`, which holds all of its fields. None if there is no data directory.
pub fn control(layout: &Layout) -> Result<Option<Vec<u8>>> {
    let Some(mut control) = files::read(&layout.data().join("global/pg_control"))? else {
        // A directory that has lost this file still holds data, which must not be taken for an empty volume.
        return Ok(layout.data().try_exists()?.then(Vec::new));
    };
    control.truncate(512);
    Ok(Some(control))
}

/// The major version of PostgreSQL that made the data.
pub fn major(layout: &Layout) -> Option<u32> {
    fs::read_to_string(layout.data().join("PG_VERSION")).ok()?.trim().parse().ok()
}

/// From the output of `pg_controldata`.
pub fn control_field<'a>(controldata: &'a str, name: &str) -> Option<&'a str> {
    controldata.lines().find_map(|line| line.strip_prefix(name)).map(str::trim)
}

/// None if the file is too damaged to say.
pub fn system_id(control: &[u8]) -> Option<SystemId> {
    let id = u64::from_ne_bytes(*control.first_chunk()?);
    (id != 0).then(|| SystemId(id.to_string()))
}

/// From the output of `pg_controldata`: a position inside the shutdown record of a primary that stopped cleanly.
/// Whoever is beyond it holds every commit.
pub fn clean_end(controldata: &str) -> Option<Position> {
    let field = |name| control_field(controldata, name);
    let start: Lsn = field("Latest checkpoint location:")?.parse().ok()?;
    let timeline = Timeline(field("Latest checkpoint's TimeLineID:")?.parse().ok()?);
    let clean = field("Database cluster state:")? == "shut down" && !controldata.contains("WARNING");
    clean.then_some(Position { timeline, lsn: Lsn(start.0.saturating_add(1)) })
}

/// Whether the postmaster says that it takes connections. Trying one would log an error at every attempt.
pub fn is_accepting(layout: &Layout) -> bool {
    says_ready(&fs::read_to_string(layout.data().join("postmaster.pid")).unwrap_or_default())
}

/// `lock` is the text of `postmaster.pid`.
pub fn says_ready(lock: &str) -> bool {
    lock.lines().nth(7).is_some_and(|status| status.trim() == "ready")
}

fn history_file(layout: &Layout, timeline: Timeline) -> PathBuf {
    layout.wal().join(format!("{:08X}.history", timeline.0))
}

/// Each timeline that has a history file, and whether that is real rather than an empty placeholder.
fn history_files(layout: &Layout) -> Result<Vec<(Timeline, bool)>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(layout.wal()).context("cannot list pg_wal")? {
        let entry = entry?;
        let name = entry.file_name();
        if let Some(id) = name.to_str().and_then(|name| u32::from_str_radix(name.strip_suffix(".history")?, 16).ok()) {
            found.push((Timeline(id), entry.metadata()?.len() > 0));
        }
    }
    Ok(found)
}

pub fn newest_history(layout: &Layout) -> Result<Timeline> {
    Ok(history_files(layout)?.into_iter().filter(|(_, real)| *real).map(|(id, _)| id).max().unwrap_or(Timeline(1)))
}

/// Where each ancestor of `timeline` ended.
pub fn history(layout: &Layout, timeline: Timeline) -> Result<Vec<Position>> {
    let text = files::read(&history_file(layout, timeline))?.unwrap_or_default();
    let entry = |line: &str| {
        let mut words = line.split_whitespace();
        Some(Position { timeline: Timeline(words.next()?.parse().ok()?), lsn: words.next()?.parse().ok()? })
    };
    Ok(String::from_utf8_lossy(&text).lines().filter_map(entry).collect())
}

pub fn forget_timelines_after(layout: &Layout, kept: Timeline) -> Result<()> {
    let newer = history_files(layout)?.into_iter().filter(|(id, _)| *id > kept);
    newer.into_iter().try_for_each(|(id, _)| files::remove(&history_file(layout, id)))
}

/// PostgreSQL takes the first timeline that has no history file, so those before the reserved one each get one.
pub fn reserve_timeline(layout: &Layout, from: Timeline, onto: Timeline) -> Result<()> {
    let skipped = (from.next().0..onto.0).map(|id| history_file(layout, Timeline(id)));
    skipped.filter(|path| !path.exists()).try_for_each(|path| files::replace(&path, ""))
}

/// Undoes `ALTER SYSTEM`, which would override the settings that failover depends on.
pub fn clear_overrides(layout: &Layout) -> Result<()> {
    let path = layout.data().join("postgresql.auto.conf");
    let text = files::read(&path)?.unwrap_or_default();
    if text.split(|byte| *byte == b'\n').any(|line| !line.trim_ascii().is_empty() && !line.starts_with(b"#")) {
        tracing::warn!("undoing ALTER SYSTEM: set parameters in spec.postgres.parameters");
        files::replace(&path, "")?;
    }
    Ok(())
}

/// What any program needs before it opens the data directory of a stopped server.
pub fn tidy(layout: &Layout) -> Result<()> {
    // The kubelet widens the mode for `fsGroup`, and postgres refuses that.
    fs::set_permissions(layout.data(), Permissions::from_mode(0o700))
        .context("cannot set the data directory's mode")?;
    // In a container, the process id in an old lock file is usually in use again.
    files::remove(&layout.data().join("postmaster.pid"))?;
    files::remove(&layout.postgres_socket().with_added_extension("lock"))?;
    wal_volume::move_in(layout)?;
    tablespaces::allow(layout)?;
    clear_overrides(layout)
}

pub fn standby_signal(layout: &Layout) -> PathBuf {
    layout.data().join("standby.signal")
}

pub fn set_role(layout: &Layout, role: StartAs) -> Result<()> {
    let signal = standby_signal(layout);
    match role {
        StartAs::Primary => files::remove(&signal),
        StartAs::Standby => files::replace(&signal, ""),
    }
}

/// Kept volumes may meet a spec that their data cannot run under.
fn check_fit(layout: &Layout, major: u32) -> Result<()> {
    let owner = fs::metadata(layout.data())?.uid();
    ensure!(
        owner == rustix::process::geteuid().as_raw(),
        BadSpec(format!(
            "spec.podTemplate.spec.securityContext.runAsUser: the data belongs to UID {owner}. Set it to {owner}"
        ))
    );
    match self::major(layout).filter(|made_by| *made_by != major) {
        Some(made_by) => bail!(BadSpec(format!(
            "spec.image: the data is of PostgreSQL {made_by}, and the image has {major}. Use an image of PostgreSQL {made_by}"
        ))),
        None => Ok(()),
    }
}

pub fn prepare_start(layout: &Layout, role: StartAs, major: u32) -> Result<()> {
    check_fit(layout, major)?;
    tidy(layout)?;
    if role == StartAs::Standby {
        retire_slots(layout)?;
    }
    set_role(layout, role)?;
    // A server whose newest history file is a placeholder never finishes starting.
    forget_timelines_after(layout, newest_history(layout)?)
}

/// The slots of a member's time as the primary would keep WAL for ever.
fn retire_slots(layout: &Layout) -> Result<()> {
    let was_primary = !standby_signal(layout).try_exists()?;
    for slot in fs::read_dir(layout.data().join("pg_replslot"))? {
        let slot = slot?;
        if slot.file_name().to_str().and_then(names::parse_slot).is_some() {
            // PostgreSQL ignores a slot with this suffix, but not one that is half removed.
            let doomed = slot.path().with_added_extension("tmp");
            files::rename(&slot.path(), &doomed)?;
            files::remove(&doomed)?;
        } else if was_primary && slot.file_type()?.is_dir() {
            slots::mark_left_over(&slot.path())?;
        }
    }
    Ok(())
}

/// Where initdb and a clone build a data directory, so that the real one is always whole or absent.
pub fn draft(layout: &Layout) -> PathBuf {
    layout.data().with_extension("new")
}

fn discard(layout: &Layout, directory: &Path) -> Result<()> {
    let trash = layout.data().with_extension("old");
    files::remove(&trash)?;
    if directory.exists() {
        files::rename(directory, &trash)?;
    }
    files::remove(&trash)
}

/// Clears the way for a draft. The data that it replaces stays until it is whole, if there is room for both.
pub fn begin_draft(layout: &Layout) -> Result<()> {
    discard_draft(layout)?;
    let space = rustix::fs::statvfs(&layout.volume)?;
    let used = space.f_blocks.saturating_sub(space.f_bfree);
    if space.f_bavail < used.saturating_mul(2) { discard_data(layout) } else { Ok(()) }
}

pub fn discard_draft(layout: &Layout) -> Result<()> {
    discard(layout, &draft(layout))?;
    wal_volume::sweep(layout)
}

/// No draft may exist.
pub fn discard_data(layout: &Layout) -> Result<()> {
    discard(layout, &layout.data())?;
    wal_volume::sweep(layout)
}

/// Whether a copy as large as the data would fit beside it, on the file system and within the claim.
pub fn has_room_for_both(layout: &Layout, volume_bytes: u64) -> Result<bool> {
    if !layout.data().try_exists()? {
        return Ok(true);
    }
    let (space, size) = (rustix::fs::statvfs(&layout.volume)?, size(&layout.data())?);
    Ok(size < space.f_bavail.saturating_mul(space.f_frsize).min(volume_bytes / 2))
}

/// Links are not followed.
fn size(folder: &Path) -> std::io::Result<u64> {
    let one = |entry: fs::DirEntry| {
        if entry.file_type()?.is_dir() { size(&entry.path()) } else { Ok(entry.metadata()?.len()) }
    };
    fs::read_dir(folder)?.map(|entry| one(entry?)).sum()
}

pub fn adopt_draft(layout: &Layout) -> Result<()> {
    sync(layout)?;
    discard(layout, &layout.data())?;
    files::rename(&draft(layout), &layout.data())?;
    wal_volume::move_in(layout)?;
    wal_volume::sweep(layout)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_primarys_clean_stop_gives_a_position() {
        let output = |state| {
            format!(
                "Database cluster state:   {state}\nLatest checkpoint location:   1/28\nLatest checkpoint's TimeLineID:  3\n"
            )
        };
        assert_eq!(clean_end(&output("shut down")), Some(Position { timeline: Timeline(3), lsn: Lsn(0x1_0000_0029) }));
        for state in ["shut down in recovery", "in production", "shutting down", "shut down\nWARNING: bad CRC"] {
            assert_eq!(clean_end(&output(state)), None, "{state}");
        }
    }

    #[test]
    fn placeholders_fill_a_gap_and_never_count_as_history() {
        let dir = tempfile::tempdir().unwrap();
        let layout = Layout { volume: dir.path().to_owned(), ..Layout::default() };
        fs::create_dir_all(layout.wal()).unwrap();
        fs::write(history_file(&layout, Timeline(9)), "1\t0/30\treason\n\n4\t0/50\treason\n").unwrap();
        reserve_timeline(&layout, Timeline(9), Timeline(12)).unwrap();
        let listed = || {
            history_files(&layout).unwrap().into_iter().map(|(id, _)| id.0).collect::<std::collections::BTreeSet<_>>()
        };
        assert_eq!(listed(), [9, 10, 11].into());
        assert_eq!(newest_history(&layout).unwrap(), Timeline(9));
        assert_eq!(history(&layout, Timeline(9)).unwrap()[1], Position { timeline: Timeline(4), lsn: Lsn(0x50) });
        forget_timelines_after(&layout, Timeline(9)).unwrap();
        assert_eq!(listed(), [9].into());
    }
}
