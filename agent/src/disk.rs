//! Whether the volumes take writes and have room, and the reserve that lets postgres run once they have none.

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use howdah_proto::VolumeUse;
use howdah_quorum::Disk;
use rustix::fs::FallocateFlags;
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use crate::Layout;
use crate::config::Configuration;

const PROBE_PERIOD: Duration = Duration::from_secs(3);
/// A busy disk must never be mistaken for a dead one.
const PROBE_PATIENCE: Duration = Duration::from_secs(20);
/// With less, postgres may fail to make a WAL segment, and then stops.
const EXHAUSTED_BYTES: u64 = 20 << 20;
/// It is empty once it is spent, so that the next agent knows without a write that needs room.
const RESERVE_FILE: &str = "reserve";

#[derive(Clone, Debug, PartialEq)]
pub struct Volumes {
    /// That of the worst.
    pub disk: Disk,
    pub uses: Vec<VolumeUse>,
}

impl Volumes {
    pub fn is_full(&self) -> bool {
        self.uses.iter().any(|it| it.full)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Reserve {
    /// Of this many bytes, which may be none.
    Held(u64),
    Spent,
}

#[derive(Clone, Copy)]
struct Space {
    free: u64,
    used: u64,
    size: u64,
    /// The size that the reserve is a share of. A file system that others share is larger than the claim.
    scale: u64,
    reserve: Reserve,
}

impl Space {
    fn is_exhausted(self) -> bool {
        self.free < EXHAUSTED_BYTES
    }

    fn wanted(self) -> u64 {
        (self.scale / 16).min(512 << 20)
    }

    /// What the reserve should now be. A query whose temporary files fill the volume fails and frees them, so one
    /// sighting proves nothing.
    fn next_reserve(self, before: Option<Self>, has_data: bool) -> Reserve {
        let fits = |held: u64| self.free + held >= self.wanted() + self.wanted() / 2 + EXHAUSTED_BYTES;
        match self.reserve {
            _ if self.is_exhausted() && before.is_some_and(Self::is_exhausted) => Reserve::Spent,
            Reserve::Spent if fits(0) => Reserve::Held(self.wanted()),
            Reserve::Held(held) if has_data && held < self.wanted() && fits(held) => Reserve::Held(self.wanted()),
            unchanged => unchanged,
        }
    }

    fn judge(self) -> Disk {
        match self.reserve {
            Reserve::Spent => Disk::Full,
            Reserve::Held(_) if self.free < (self.size / 20).max(48 << 20) => Disk::Tight,
            Reserve::Held(_) => Disk::Roomy,
        }
    }

    fn usage(self) -> VolumeUse {
        let full = self.reserve == Reserve::Spent;
        let used = self.used + if full { self.wanted() } else { 0 };
        let percent = (u128::from(used) * 100 / u128::from(self.used + self.free).max(1)).min(100);
        VolumeUse { size_bytes: self.size, used_percent: percent as u32, full }
    }
}

/// Keeps writing to the volumes, since a query that only reads would not show that one has failed.
pub fn watch(layout: Arc<Layout>, configuration: watch::Receiver<Configuration>) -> watch::Receiver<Volumes> {
    let (publish, receiver) = watch::channel(Volumes { disk: Disk::Tight, uses: Vec::new() });
    tokio::spawn(async move {
        let mut before = Vec::new();
        while !publish.is_closed() {
            let (layout, config) = (layout.clone(), configuration.borrow().latest.clone());
            let scale = config.volume_bytes.max(config.wal_scale_bytes.unwrap_or(0));
            let mut write = spawn_blocking(move || probe(&layout, scale, &before));
            let result = timeout(PROBE_PATIENCE, &mut write).await;
            let hung = result.is_err();
            let spaces = result.context("a write hangs").and_then(|joined| Ok(joined??));
            before = spaces.as_ref().cloned().unwrap_or_default();
            let is_in = |state: &Disk| before.iter().any(|space| space.judge() == *state);
            let disk = [Disk::Full, Disk::Tight, Disk::Roomy].into_iter().find(is_in).unwrap_or(Disk::Failed);
            if publish.send_replace(Volumes { disk, uses: before.iter().map(|it| it.usage()).collect() }).disk != disk {
                tracing::info!(state = ?disk, error = spaces.err().map(|it| it.to_string()), "the volume's state changed");
            }
            if hung {
                let _judged_by_the_next = write.await;
            }
            sleep(PROBE_PERIOD).await;
        }
    });
    receiver
}

fn probe(layout: &Layout, scale: u64, before: &[Space]) -> io::Result<Vec<Space>> {
    let has_data = layout.data().exists();
    let one = |(index, volume): (usize, &std::path::PathBuf)| {
        let (mut space, before) = (measure(volume, scale)?, before.get(index).copied());
        if before.is_some_and(|before| before.reserve == Reserve::Spent) {
            // There may have been no room even for an empty file.
            space.reserve = Reserve::Spent;
        }
        let reserve = space.next_reserve(before, has_data);
        if reserve != space.reserve
            && let Err(error) = set_reserve(&volume.join(RESERVE_FILE), reserve)
        {
            tracing::debug!("cannot change the reserve: {error}");
        }
        Ok(Space { reserve, ..space })
    };
    layout.volumes().enumerate().map(one).collect()
}

fn set_reserve(path: &Path, reserve: Reserve) -> io::Result<()> {
    let Reserve::Held(bytes) = reserve else { return File::create(path).map(drop) };
    // Where space cannot be set aside, a file of that length at least keeps this from being tried for ever.
    let file = OpenOptions::new().write(true).create(true).truncate(false).open(path)?;
    file.set_len(bytes)?;
    Ok(rustix::fs::fallocate(file, FallocateFlags::empty(), 0, bytes)?)
}

fn measure(volume: &Path, scale: u64) -> io::Result<Space> {
    let stats = rustix::fs::statvfs(volume)?;
    let bytes = |blocks: u64| blocks.saturating_mul(stats.f_frsize);
    let reserve = match fs::metadata(volume.join(RESERVE_FILE)).map(|file| file.len()) {
        Ok(0) => Reserve::Spent,
        held => Reserve::Held(held.unwrap_or(0)),
    };
    let (size, used) = (bytes(stats.f_blocks), bytes(stats.f_blocks.saturating_sub(stats.f_bfree)));
    let space = Space { free: bytes(stats.f_bavail), used, size, scale: scale.min(size), reserve };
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
    fn the_reserve_is_spent_at_the_second_sighting_and_made_again_only_with_a_margin() {
        use Reserve::{Held, Spent};
        let whole = Held(64 << 20);
        let cases = [
            (None, 0, whole, whole, Disk::Tight),
            (Some(900), 0, whole, whole, Disk::Tight),
            (Some(1), 19, whole, Spent, Disk::Full),
            (Some(0), 0, Held(0), Spent, Disk::Full),
            (Some(0), 64, Spent, Spent, Disk::Full),
            (Some(64), 115, Spent, Spent, Disk::Full),
            (Some(64), 116, Spent, whole, Disk::Roomy),
            (None, 100, Held(0), Held(0), Disk::Roomy),
            (None, 100, Held(32 << 20), whole, Disk::Roomy),
            (None, 50, whole, whole, Disk::Tight),
        ];
        for (before, free, reserve, expected, disk) in cases {
            let space = |mib: u64| Space { free: mib << 20, used: 0, size: 1 << 30, scale: 1 << 30, reserve };
            let reserve = space(free).next_reserve(before.map(space), true);
            assert_eq!((reserve, Space { reserve, ..space(free) }.judge()), (expected, disk), "{before:?} then {free}");
        }
    }
}
