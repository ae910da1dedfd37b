//! Keeps `pg_wal` on a volume of its own, where the instance has one. Everything here blocks.
//!
//! Each data directory has a folder of its own there, so the old one's WAL stays whole until a new one is adopted.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::storage::volume::sync;
use crate::{Layout, files};

const PREFIX: &str = "pg_wal-";

/// A name that is not in use. None without such a volume.
pub fn new_folder(layout: &Layout) -> Option<PathBuf> {
    Some(layout.wal_volume.as_ref()?.join(format!("{PREFIX}{:016x}", rand::random::<u64>())))
}

/// For data that no server uses. initdb, a restore and an upgrade all leave `pg_wal` inside it.
pub fn move_in(layout: &Layout) -> Result<()> {
    let Some(folder) = new_folder(layout) else { return Ok(()) };
    let (wal, link, moved) = (layout.wal(), layout.data().join("pg_wal.link"), layout.data().join("pg_wal.moved"));
    if wal.is_dir() && !wal.is_symlink() {
        files::remove(&link)?;
        sweep(layout)?;
        copy(&wal, &folder).context("cannot move the WAL to its volume")?;
        symlink(&folder, &link)?;
        sync(layout)?;
        files::rename(&wal, &moved)?;
    }
    if link.is_symlink() {
        files::rename(&link, &wal)?;
    }
    files::remove(&moved)
}

/// Removes the WAL of every data directory but the one in use. No draft may exist.
pub fn sweep(layout: &Layout) -> Result<()> {
    let Some(volume) = &layout.wal_volume else { return Ok(()) };
    let links = [layout.wal(), layout.data().join("pg_wal.link")].into_iter().filter(|link| link.is_symlink());
    let used: Vec<_> = links.map(fs::read_link).collect::<Result<_, _>>()?;
    for entry in fs::read_dir(volume)? {
        let name = entry?.file_name();
        if name.to_string_lossy().starts_with(PREFIX) && used.iter().all(|folder| folder.file_name() != Some(&name)) {
            files::remove(&volume.join(name))?;
        }
    }
    Ok(())
}

fn copy(from: &Path, to: &Path) -> std::io::Result<()> {
    fs::create_dir(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let (from, to) = (entry.path(), to.join(entry.file_name()));
        if entry.file_type()?.is_dir() { copy(&from, &to)? } else { fs::copy(from, to).map(drop)? }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wal_arrives_whole_from_wherever_a_kill_left_it() {
        for killed_between_renames in [false, true] {
            let dir = tempfile::tempdir().unwrap();
            let (volume, other) = (dir.path().join("data"), dir.path().join("wal"));
            let layout = Layout { volume, wal_volume: Some(other.clone()), ..Layout::default() };
            for folder in [layout.wal().join("archive_status"), other.join("pg_wal-half"), other.join("lost+found")] {
                fs::create_dir_all(folder).unwrap();
            }
            fs::write(layout.wal().join("segment"), "commits").unwrap();
            symlink(other.join("pg_wal-half"), layout.data().join("pg_wal.link")).unwrap();
            move_in(&layout).unwrap();
            if killed_between_renames {
                fs::rename(layout.wal(), layout.data().join("pg_wal.link")).unwrap();
                fs::create_dir(layout.data().join("pg_wal.moved")).unwrap();
                sweep(&layout).unwrap();
            }
            move_in(&layout).unwrap();
            sweep(&layout).unwrap();
            assert_eq!(fs::read_to_string(layout.wal().join("segment")).unwrap(), "commits");
            assert!(
                layout.wal().join("archive_status").canonicalize().unwrap().starts_with(other.canonicalize().unwrap())
            );
            assert_eq!((fs::read_dir(&other).unwrap().count(), fs::read_dir(layout.data()).unwrap().count()), (2, 1));
        }
    }
}
