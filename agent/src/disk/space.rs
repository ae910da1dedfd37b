//! The room on one volume, and the reserves that let postgres run once there is none. Everything here blocks.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::path::Path;
use std::time::Duration;

use howdah_archive::SEGMENT_BYTES;
use howdah_contract::report::VolumeUse;
use rustix::fs::FallocateFlags;

use crate::{Layout, files};

/// With less, postgres may fail to make a WAL segment, and then stops.
const EXHAUSTED_BYTES: u64 = 20 << 20;
/// It is empty once it is spent, so that the next agent knows without a write that needs room.
const RESERVE_FILE: &str = "reserve";
/// Of `EXHAUSTED_BYTES`. Nothing that runs can use it up, since it is freed only for a start or a promotion.
const LAST_RESERVE_FILE: &str = "reserve.last";
/// In bytes a second, the fastest that a volume is expected to fill.
const FASTEST: f64 = 1e9;
const SHORTEST_PAUSE: Duration = Duration::from_millis(50);

/// How far postgres must hold back. Each step includes those before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Squeeze {
    None,
    /// Bursts of WAL are slowed, and little of it is kept.
    Short,
    /// The reserve is spent, and transactions are read-only.
    Full,
    /// WAL has done that, or has nearly used the reserve up too. Slots give up theirs.
    Drained,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Reserve {
    /// Of this many bytes, which may be none.
    Held(u64),
    Spent,
}

#[derive(Clone, Copy, Debug)]
pub struct Space {
    free: u64,
    used: u64,
    size: u64,
    /// The size that the reserve is a share of. A file system that others share is larger than the claim.
    scale: u64,
    reserve: Reserve,
    pub squeeze: Squeeze,
    /// More of the spent reserve has gone since the last look.
    pub is_eaten: bool,
    /// That has left no room for another WAL segment.
    pub is_dire: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Contents {
    Data,
    Wal,
    Both,
}

impl Space {
    /// Measures the volume, and makes or frees its reserves. With `refuses`, a write has found no room.
    pub fn tend(layout: &Layout, volume: &Path, scale: u64, refuses: bool, before: Option<Self>) -> io::Result<Self> {
        let mut space = Self::measure(volume, scale)?;
        if refuses {
            space.free = 0;
        }
        let (has_data, last) = (layout.data().exists(), volume.join(LAST_RESERVE_FILE));
        if has_data && space.free >= 3 * EXHAUSTED_BYTES && !last.exists() {
            set_reserve(&last, Reserve::Held(EXHAUSTED_BYTES));
            space.free -= EXHAUSTED_BYTES;
        }
        let contents = match &layout.wal_volume {
            Some(wal) if wal == volume => Contents::Wal,
            Some(_) => Contents::Data,
            None => Contents::Both,
        };
        let next = space.judged(before, has_data, contents);
        if next.reserve != space.reserve {
            set_reserve(&volume.join(RESERVE_FILE), next.reserve);
        }
        Ok(next)
    }

    fn measure(volume: &Path, scale: u64) -> io::Result<Self> {
        let stats = rustix::fs::statvfs(volume)?;
        let bytes = |blocks: u64| blocks.saturating_mul(stats.f_frsize);
        let reserve = match fs::metadata(volume.join(RESERVE_FILE)).map(|file| file.len()) {
            Ok(0) => Reserve::Spent,
            held => Reserve::Held(held.unwrap_or(0)),
        };
        let (size, used) = (bytes(stats.f_blocks), bytes(stats.f_blocks.saturating_sub(stats.f_bfree)));
        Ok(Self { used, reserve, ..Self::new(bytes(stats.f_bavail), size, scale.min(size)) })
    }

    fn new(free: u64, size: u64, scale: u64) -> Self {
        let (reserve, squeeze) = (Reserve::Held(0), Squeeze::None);
        Self { free, used: 0, size, scale, reserve, squeeze, is_eaten: false, is_dire: false }
    }

    fn is_exhausted(self) -> bool {
        self.free < EXHAUSTED_BYTES
    }

    /// Reads write WAL too, when they set hint bits, and on a small volume a sixteenth would not hold it.
    fn wanted(self) -> u64 {
        (self.scale / 16).clamp((self.scale / 8).min(64 << 20), 512 << 20)
    }

    /// With the reserve that it should now have. That is spent at once, even on temporary files that will soon be gone,
    /// since the next WAL segment may be needed sooner.
    fn judged(self, before: Option<Self>, has_data: bool, contents: Contents) -> Self {
        let was = before.map_or(Squeeze::None, |before| before.squeeze);
        // There may have been no room even for an empty file.
        let was_spent = self.reserve == Reserve::Spent || was >= Squeeze::Full;
        let fits = |held: u64| self.free + held >= self.wanted() + self.wanted() / 2 + 2 * EXHAUSTED_BYTES;
        let reserve = match self.reserve {
            _ if was_spent && fits(0) => Reserve::Held(self.wanted()),
            _ if was_spent || self.is_exhausted() => Reserve::Spent,
            Reserve::Held(held) if has_data && held < self.wanted() && fits(held) => Reserve::Held(self.wanted()),
            unchanged => unchanged,
        };
        let has_fallen = was_spent && before.is_some_and(|before| self.free < before.free);
        let has_wal_fallen = has_fallen && contents != Contents::Data;
        let margin = if was == Squeeze::None { 2 } else { 4 } * EXHAUSTED_BYTES;
        let squeeze = match reserve {
            Reserve::Spent if was == Squeeze::Drained || contents == Contents::Wal => Squeeze::Drained,
            Reserve::Spent if has_wal_fallen && self.free < 2 * EXHAUSTED_BYTES => Squeeze::Drained,
            Reserve::Spent => Squeeze::Full,
            Reserve::Held(_) if was_spent || self.free < self.wanted() + margin => Squeeze::Short,
            Reserve::Held(_) => Squeeze::None,
        };
        let is_dire = has_wal_fallen && self.free <= SEGMENT_BYTES;
        Self { reserve, squeeze, is_eaten: has_fallen && self.free < self.wanted(), is_dire, ..self }
    }

    /// One that is already short would be filled by what filled the primary's, as soon as it had replayed that.
    pub fn is_roomy(self) -> bool {
        self.squeeze == Squeeze::None && self.free >= self.size / 20
    }

    /// How long it may be left alone.
    pub fn lasts(self) -> Duration {
        let slack = self.free.saturating_sub(self.wanted() + 2 * EXHAUSTED_BYTES);
        Duration::from_secs_f64(slack as f64 / FASTEST).max(SHORTEST_PAUSE)
    }

    pub fn usage(self) -> VolumeUse {
        let full = self.reserve == Reserve::Spent;
        let used = self.used + if full { self.wanted() } else { 0 };
        let percent = (u128::from(used) * 100 / u128::from(self.used + self.free).max(1)).min(100);
        VolumeUse { size_bytes: self.size, used_percent: percent as u32, full }
    }
}

fn set_reserve(path: &Path, reserve: Reserve) {
    let set = || {
        let Reserve::Held(bytes) = reserve else { return File::create(path).map(drop) };
        // Where space cannot be set aside, a file of that length at least keeps this from being tried for ever.
        let file = OpenOptions::new().write(true).create(true).truncate(false).open(path)?;
        file.set_len(bytes)?;
        Ok(rustix::fs::fallocate(file, FallocateFlags::empty(), 0, bytes)?)
    };
    set().unwrap_or_else(|error: io::Error| tracing::debug!("cannot change the reserve: {error}"));
}

/// Recovery and promotion each need a new WAL segment, and end with a checkpoint that frees old ones.
pub fn free_last_reserve(layout: &Layout) -> anyhow::Result<()> {
    for volume in layout.volumes() {
        if Space::measure(volume, 0)?.is_exhausted() {
            files::remove(&volume.join(LAST_RESERVE_FILE))?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::Contents::{Both, Data, Wal};
    use super::Squeeze::{Drained, Full, None as Easy, Short};
    use super::*;

    /// What comes of these free MiB in turn, on a volume of 1 GiB whose reserve is 64 MiB.
    fn over_time(contents: Contents, frees: &[u64]) -> Vec<Space> {
        let mut spaces = Vec::<Space>::new();
        for free in frees {
            let before = spaces.last().copied();
            let reserve = before.map_or(Reserve::Held(64 << 20), |before| before.reserve);
            let space = Space { reserve, ..Space::new(free << 20, 1 << 30, 1 << 30) };
            spaces.push(space.judged(before, true, contents));
        }
        spaces
    }

    #[test]
    fn postgres_holds_back_in_steps_and_is_let_go_only_with_a_margin() {
        let cases: [(Contents, &[u64], &[Squeeze]); 6] = [
            (Both, &[104, 103, 143, 144], &[Easy, Short, Short, Easy]),
            (Both, &[900, 19, 83, 135, 136, 72], &[Easy, Full, Full, Full, Short, Short]),
            (Both, &[19, 83, 40, 39, 83, 200], &[Full, Full, Full, Drained, Drained, Short]),
            (Data, &[19, 83, 19], &[Full, Full, Full]),
            (Wal, &[900, 19, 83, 200], &[Easy, Drained, Drained, Short]),
            (Both, &[0, 900, 836], &[Full, Short, Easy]),
        ];
        for (contents, frees, expected) in cases {
            let squeezes: Vec<_> = over_time(contents, frees).iter().map(|space| space.squeeze).collect();
            assert_eq!(squeezes, expected, "{frees:?}");
        }
    }

    #[test]
    fn a_volume_that_is_short_of_space_relieves_no_primary() {
        let roomy = Vec::from_iter(over_time(Both, &[104, 103, 60, 143, 144]).into_iter().map(Space::is_roomy));
        assert_eq!(roomy, [true, false, false, false, true]);
    }

    #[test]
    fn only_a_fall_into_the_reserve_counts_as_eating_it() {
        let eaten: Vec<_> = over_time(Both, &[40, 19, 83, 70, 60, 60, 50]).iter().map(|space| space.is_eaten).collect();
        assert_eq!(eaten, [false, false, false, false, true, false, true]);
        let dire =
            |contents| Vec::from_iter(over_time(contents, &[10, 74, 17, 16, 16]).iter().map(|space| space.is_dire));
        assert_eq!([dire(Both), dire(Data)], [[false, false, false, true, false], [false; 5]]);
    }
}
