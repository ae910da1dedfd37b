//! Tells a volume that has stalled from one that is busy.
//!
//! On both, a write is slow. But a busy device finishes much else meanwhile, which the kernel counts. A volume with no
//! device of its own, as on NFS, is never found stalled.

use std::collections::VecDeque;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use howdah_quorum::Latency;

pub const SLOW: Duration = Duration::from_millis(250);
/// So many prompt writes in a row end a slow spell.
const RECOVERY: u32 = 3;
/// Each second. The smallest cloud volumes are sold with 100 operations.
const LEAST: Work = Work { operations: 50, bytes: 2 << 20 };

/// What a device has finished.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Work {
    operations: u64,
    bytes: u64,
}

/// A thread that writes to a volume.
pub struct Writer {
    thread: PathBuf,
    device: PathBuf,
}

impl Writer {
    pub fn this_thread(volume: &Path) -> Option<Self> {
        let device = fs::metadata(volume).ok()?.dev();
        let device = format!("/sys/dev/block/{}:{}/stat", rustix::fs::major(device), rustix::fs::minor(device));
        Some(Self { thread: fs::canonicalize("/proc/thread-self/stat").ok()?, device: device.into() })
    }

    /// None unless it waits for its device, and not for a CPU.
    pub fn awaited_work(&self) -> Option<Work> {
        let stat = fs::read_to_string(&self.thread).ok()?;
        stat.rsplit_once(") ")?.1.strip_prefix('D')?;
        work(&fs::read_to_string(&self.device).ok()?)
    }
}

/// Reads and writes each have four columns: operations, merges, sectors and time. Discards come later. A flush counts
/// among the writes as well as in its own column.
fn work(stat: &str) -> Option<Work> {
    let columns: Vec<u64> = stat.split_whitespace().map_while(|column| column.parse().ok()).collect();
    let [reads, _, read, _, writes, _, written, ..] = columns[..] else { return None };
    let discards = columns.get(11).copied().unwrap_or(0);
    Some(Work {
        operations: reads.saturating_add(writes).saturating_add(discards),
        bytes: read.saturating_add(written).saturating_mul(512),
    })
}

#[derive(Default)]
pub struct Gauge {
    latency: Latency,
    prompt_writes: u32,
    /// From the present slow spell, back to `tolerance` ago.
    samples: VecDeque<(Instant, Work)>,
}

impl Gauge {
    pub fn latency(&self) -> Latency {
        self.latency
    }

    pub fn note_prompt(&mut self) {
        self.prompt_writes = self.prompt_writes.saturating_add(1);
        if self.prompt_writes >= RECOVERY {
            self.latency = Latency::Low;
            self.samples.clear();
        }
    }

    /// Due whenever a write has gone on for another [`SLOW`].
    pub fn note_slow(&mut self, work: Option<Work>, now: Instant, tolerance: Duration) {
        (self.prompt_writes, self.latency) = (0, Latency::High);
        let Some(work) = work else { return self.samples.clear() };
        self.samples.push_back((now, work));
        let is_old = |(at, _): &(Instant, Work)| now - *at + SLOW >= tolerance;
        while self.samples.get(1).is_some_and(is_old) {
            self.samples.pop_front();
        }
        let Some((at, before)) = self.samples.front().filter(|sample| is_old(sample)) else { return };
        let is_little = |of: fn(&Work) -> u64| {
            (of(&work).saturating_sub(of(before)) as f64) < of(&LEAST) as f64 * (now - *at).as_secs_f64()
        };
        if is_little(|work| work.operations) && is_little(|work| work.bytes) {
            self.latency = Latency::Stalled;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TOLERANCE: Duration = Duration::from_secs(5);

    /// After how many steps of 250 ms it is stalled, if a step's work is as `each` says and prompt writes follow it.
    fn stalls(each: impl Fn(u32) -> (Option<(u64, u64)>, u32)) -> Option<u32> {
        let (mut gauge, mut done, began) = (Gauge::default(), Work { operations: 0, bytes: 0 }, Instant::now());
        (1..200).find(|step| {
            let (work, prompt_writes) = each(*step);
            let work = work.map(|(operations, bytes)| {
                done = Work { operations: done.operations + operations, bytes: done.bytes + bytes };
                done
            });
            gauge.note_slow(work, began + SLOW * *step, TOLERANCE);
            (0..prompt_writes).for_each(|_| gauge.note_prompt());
            gauge.latency() == Latency::Stalled
        })
    }

    #[test]
    fn only_a_device_that_does_next_to_nothing_for_long_has_stalled() {
        assert_eq!(stalls(|_| (Some((0, 0)), 0)), Some(20), "hung");
        assert_eq!(stalls(|_| (Some((3, 24 << 10)), 2)), Some(20), "crawling");
        assert_eq!(stalls(|_| (Some((25, 200 << 10)), 0)), None, "at its limit of operations");
        assert_eq!(stalls(|_| (Some((2, 2 << 20)), 0)), None, "at its limit of bytes");
        assert_eq!(stalls(|step| (Some((0, 0)), if step % 16 == 0 { 3 } else { 0 })), None, "pausing for 4 s");
        assert_eq!(stalls(|step| ((step % 16 > 0).then_some((0, 0)), 0)), None, "short of CPU");
        assert_eq!(stalls(|step| (Some((if step < 40 { 999 } else { 0 }, 0)), 0)), Some(58), "hung while busy");
    }

    #[test]
    fn the_kernels_columns_are_read() {
        let stat = "     10        1       80        5       30        2      120        9        0       14\n";
        assert_eq!(work(stat), Some(Work { operations: 40, bytes: 200 * 512 }));
        assert_eq!(work(&format!("{stat} 20 3 0 64 1 7 2")).map(|work| work.operations), Some(43));
        assert_eq!(work("10 1 80"), None);
    }
}
