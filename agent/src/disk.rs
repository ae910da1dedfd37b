//! Whether the volume takes writes and has room.

use std::fs::OpenOptions;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use howdah_quorum::Disk;

use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use crate::Layout;

const PROBE_PERIOD: Duration = Duration::from_secs(3);
/// A busy disk must never be mistaken for a dead one.
const PROBE_PATIENCE: Duration = Duration::from_secs(20);
/// A file system refuses to extend a table somewhat before its last block is taken.
const EXHAUSTED_BYTES: u64 = 2 << 20;

#[derive(Clone, Copy)]
struct Space {
    free: u64,
    size: u64,
}

impl Space {
    fn is_exhausted(self) -> bool {
        self.free < EXHAUSTED_BYTES
    }

    /// A query whose temporary files fill the volume fails and frees them, so one sighting proves nothing.
    fn judge(self, before: Option<Self>) -> Disk {
        if self.is_exhausted() && before.is_some_and(Self::is_exhausted) {
            Disk::Full
        } else if self.free < (self.size / 20).max(48 << 20) {
            Disk::Tight
        } else {
            Disk::Roomy
        }
    }
}

/// Keeps writing to the volume, since a query that only reads would not show that it has failed.
pub fn watch(layout: Arc<Layout>) -> watch::Receiver<Disk> {
    let (publish, receiver) = watch::channel(Disk::Tight);
    tokio::spawn(async move {
        let mut before = None;
        while !publish.is_closed() {
            let layout = layout.clone();
            let mut write = spawn_blocking(move || probe(&layout));
            let result = timeout(PROBE_PATIENCE, &mut write).await;
            let hung = result.is_err();
            let space = result.context("a write hangs").and_then(|joined| Ok(joined??));
            let disk = space.as_ref().map_or(Disk::Failed, |space| space.judge(before));
            before = space.as_ref().ok().copied();
            if publish.send_replace(disk) != disk {
                tracing::info!(state = ?disk, error = space.err().map(|it| it.to_string()), "the volume's state changed");
            }
            if hung {
                let _judged_by_the_next = write.await;
            }
            sleep(PROBE_PERIOD).await;
        }
    });
    receiver
}

/// The volume that is nearest to having no room.
fn probe(layout: &Layout) -> io::Result<Space> {
    let (data, wal) = (probe_one(&layout.volume)?, layout.wal_volume.as_deref().map(probe_one).transpose()?);
    let room = |space: &Space| (!space.is_exhausted(), space.judge(None) == Disk::Roomy);
    Ok(wal.filter(|wal| room(wal) < room(&data)).unwrap_or(data))
}

fn probe_one(volume: &Path) -> io::Result<Space> {
    let stats = rustix::fs::statvfs(volume)?;
    let bytes = |blocks: u64| blocks.saturating_mul(stats.f_frsize);
    let space = Space { free: bytes(stats.f_bavail), size: bytes(stats.f_blocks) };
    let file = OpenOptions::new().write(true).create(true).truncate(false).open(volume.join("probe"));
    match file.and_then(|file| file.write_all_at(b"howdah\n", 0).and_then(|()| file.sync_data())) {
        Err(error) if matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) => {
            Ok(Space { free: 0, ..space })
        }
        written => written.map(|()| space),
    }
}

#[cfg(test)]
mod tests {

    use super::*;

    #[test]
    fn a_volume_is_full_at_the_second_sighting_and_roomy_only_with_a_margin() {
        let space = |free_mib: u64| Space { free: free_mib << 20, size: 10 << 30 };
        let cases = [
            (None, 0, Disk::Tight),
            (Some(900), 0, Disk::Tight),
            (Some(1), 0, Disk::Full),
            (Some(0), 500, Disk::Tight),
            (Some(0), 520, Disk::Roomy),
        ];
        for (before, now, expected) in cases {
            assert_eq!(space(now).judge(before.map(space)), expected, "{before:?} then {now}");
        }
    }
}
