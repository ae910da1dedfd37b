//! Keeps the WAL that a forced election gave up, before a rewind or a clone erases it. Everything here blocks.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use howdah_archive::SEGMENT_BYTES;
use howdah_quorum::{Epoch, Position, Timeline};

use crate::storage::volume::sync;
use crate::{Layout, files};

const FOLDER: &str = "given-up";
const PAGE_BYTES: usize = 8192;

/// For all elections together.
fn bound(volume_bytes: u64) -> u64 {
    (volume_bytes / 16).clamp(2 * SEGMENT_BYTES, 4 << 30)
}

/// A file of `pg_wal`.
struct Segment {
    path: PathBuf,
    start: u64,
    /// From here on the primary lacks this timeline's WAL.
    fork: u64,
}

impl Segment {
    /// None unless it is of an abandoned timeline, and reaches past the fork.
    fn abandoned(path: PathBuf, timeline: Timeline, history: &[Position]) -> Option<Self> {
        let name = path.file_name()?.to_str().filter(|name| name.len() == 24)?;
        let part = |at: usize| u32::from_str_radix(name.get(at..at + 8)?, 16).ok();
        let start = (u64::from(part(8)?) << 32).checked_add(u64::from(part(16)?) * SEGMENT_BYTES)?;
        let own = Timeline(part(0)?);
        let fork = history.iter().find(|end| end.timeline == own).map_or(0, |end| end.lsn.0);
        (own != timeline && start.saturating_add(SEGMENT_BYTES) > fork).then_some(Self { path, start, fork })
    }

    /// Its pages up to the end of WAL, or none if nothing follows the fork. A recycled page has its former address.
    fn read(&self) -> Result<Option<Vec<u8>>> {
        let mut bytes = fs::read(&self.path)?;
        let addresses = (0..).map(|page: u64| self.start.saturating_add(page * PAGE_BYTES as u64));
        let pages = bytes.as_chunks::<PAGE_BYTES>().0.iter().zip(addresses);
        let valid = pages.take_while(|(page, address)| page[8..16] == address.to_ne_bytes()).count();
        bytes.truncate(valid * PAGE_BYTES);
        let extra = bytes.get(self.fork.saturating_sub(self.start) as usize..).unwrap_or_default();
        Ok(extra.iter().any(|byte| *byte != 0).then_some(bytes))
    }
}

/// Copies what is not in the history of `timeline`, from the fork on, into a folder that is named after the election.
pub fn keep(layout: &Layout, volume_bytes: u64, forced: Epoch, timeline: Timeline, history: &[Position]) -> Result<()> {
    let root = layout.volume.join(FOLDER);
    let (folder, draft) = (root.join(format!("epoch-{forced}")), root.with_extension("new"));
    // A later repair has nothing of that election's, and may follow half a rewind.
    if folder.try_exists()? || !layout.wal().try_exists()? {
        return Ok(());
    }
    let paths = fs::read_dir(layout.wal())?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    let mut segments: Vec<_> =
        paths.into_iter().filter_map(|path| Segment::abandoned(path, timeline, history)).collect();
    segments.sort_by(|a, b| a.path.cmp(&b.path));

    files::remove(&draft)?;
    fs::create_dir(&draft)?;
    let space = rustix::fs::statvfs(&layout.volume)?;
    // The repair needs room too.
    let room = bound(volume_bytes).min(space.f_bavail.saturating_mul(space.f_frsize) / 2);
    let mut kept = 0;
    for segment in segments {
        let Some(bytes) = segment.read()? else { continue };
        if kept + bytes.len() as u64 > room {
            tracing::error!(from = %segment.path.display(), "the rest of the WAL that was given up is too much to keep");
            break;
        }
        let mut file = File::create(draft.join(segment.path.file_name().unwrap_or_default()))?;
        file.write_all(&bytes)?;
        // PostgreSQL's tools want a whole segment, and a hole takes no room.
        file.set_len(SEGMENT_BYTES)?;
        kept += bytes.len() as u64;
    }
    if kept == 0 {
        return files::remove(&draft);
    }
    fs::create_dir_all(&root)?;
    make_room(&root, bound(volume_bytes) - kept)?;
    sync(layout)?;
    tracing::warn!(folder = %folder.display(), bytes = kept, "keeping the WAL that a forced election gave up");
    files::rename(&draft, &folder)
}

/// Removes the oldest folders, until the rest take up no more than `most`.
fn make_room(root: &Path, most: u64) -> Result<()> {
    let epoch = |path: &Path| path.file_name()?.to_str()?.strip_prefix("epoch-")?.parse::<u64>().ok();
    let mut folders = fs::read_dir(root)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    folders.retain(|folder| epoch(folder).is_some());
    folders.sort_by_key(|folder| epoch(folder));
    let mut total = 0;
    for folder in folders.iter().rev() {
        for file in fs::read_dir(folder)? {
            total += file?.metadata()?.blocks() * 512;
        }
        if total > most {
            files::remove(folder)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use howdah_quorum::Lsn;

    use super::*;

    #[test]
    fn wal_past_the_fork_is_kept_from_there_on_within_the_bound_and_displaces_the_oldest() {
        let dir = tempfile::tempdir().unwrap();
        let layout = Layout { volume: dir.path().to_owned(), ..Layout::default() };
        fs::create_dir_all(layout.wal()).unwrap();
        // The last is a recycled file.
        for (timeline, number, was) in [(1, 1, 1), (1, 2, 2), (1, 3, 3), (1, 4, 4), (1, 5, 1), (3, 2, 2)] {
            let mut bytes = vec![1; SEGMENT_BYTES as usize];
            for (index, page) in bytes.chunks_mut(PAGE_BYTES).enumerate() {
                page[8..16].copy_from_slice(&(was * SEGMENT_BYTES + (index * PAGE_BYTES) as u64).to_ne_bytes());
            }
            fs::write(layout.wal().join(format!("{timeline:08X}{number:016X}")), bytes).unwrap();
        }
        let kept_after = |epoch: u64, fork: u64| {
            let history = [Position { timeline: Timeline(1), lsn: Lsn(fork) }];
            keep(&layout, 256 << 20, Epoch(epoch), Timeline(3), &history).unwrap();
            let has =
                |(epoch, n): &(u64, u64)| dir.path().join(format!("{FOLDER}/epoch-{epoch}/00000001{n:016X}")).exists();
            (1..=4).flat_map(|epoch| (1..=5).map(move |n| (epoch, n))).filter(has).collect::<Vec<_>>()
        };
        assert_eq!(kept_after(1, 5 * SEGMENT_BYTES), []);
        assert_eq!(kept_after(2, 2 * SEGMENT_BYTES + 100), [(2, 2), (2, 3)]);
        assert_eq!(kept_after(2, 4 * SEGMENT_BYTES), [(2, 2), (2, 3)]);
        assert_eq!(kept_after(3, 4 * SEGMENT_BYTES), [(3, 4)]);
    }
}
