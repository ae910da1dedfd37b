//! Whether the volumes take writes and have room. [`space`] judges the room, and keeps the reserves, and [`latency`]
//! judges the speed.

mod latency;
mod space;

use std::fs::OpenOptions;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use futures::FutureExt;
use howdah_contract::report::VolumeUse;
use howdah_quorum::{Disk, Latency};
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use self::latency::{Gauge, SLOW};
use self::space::Space;
use crate::Layout;
use crate::config::Configuration;
use crate::supervision::Tasks;

pub use self::space::{Squeeze, free_last_reserve};

const SPACE_PERIOD: Duration = Duration::from_secs(3);
const PROBE_PERIOD: Duration = Duration::from_secs(2);
/// On a busy machine, ending the writer and the checkpoint that frees its WAL take some seconds.
const FULL_PATIENCE: Duration = Duration::from_secs(5);
/// After a slow write.
const WARY_PERIOD: Duration = Duration::from_millis(100);
/// A write that takes this long has failed, however busy the disk is.
const PROBE_PATIENCE: Duration = Duration::from_secs(20);

#[derive(Clone, Debug, PartialEq)]
pub struct Volumes {
    /// That of the worst. It is full only once that has lasted, since a primary then hands over.
    pub disk: Disk,
    pub latency: Latency,
    pub squeeze: Squeeze,
    /// Rises whenever something is seen to use up the reserve.
    pub inroads: u64,
    /// Rises whenever that leaves no room for another WAL segment.
    pub emergencies: u64,
    pub uses: Vec<VolumeUse>,
}

impl Volumes {
    pub fn is_full(&self) -> bool {
        self.squeeze >= Squeeze::Full
    }
}

pub fn watch(
    layout: Arc<Layout>,
    configuration: watch::Receiver<Configuration>,
    tasks: &mut Tasks,
) -> watch::Receiver<Volumes> {
    let (publish, receiver) = watch::channel(Volumes {
        disk: Disk::Tight,
        latency: Latency::Low,
        squeeze: Squeeze::None,
        inroads: 0,
        emergencies: 0,
        uses: Vec::new(),
    });
    let (refuse, refusing) = watch::channel(Vec::new());
    let writes = watch_writes(layout.clone(), configuration.clone(), publish.clone(), refuse);
    tasks.spawn("writing to the volumes", writes.map(Ok));
    tasks.spawn("measuring the volumes", watch_space(layout, configuration, publish, refusing).map(Ok));
    receiver
}

/// Keeps writing to the volumes, since a query that only reads would not show that one has failed.
async fn watch_writes(
    layout: Arc<Layout>,
    configuration: watch::Receiver<Configuration>,
    publish: watch::Sender<Volumes>,
    refuse: watch::Sender<Vec<bool>>,
) {
    let mut gauges: Vec<Gauge> = layout.volumes().map(|_| Gauge::default()).collect();
    let mut full_since = None::<Instant>;
    while !publish.is_closed() {
        let (tolerance, mut refusals) = (configuration.borrow().policy.tolerance(), Vec::new());
        for (volume, gauge) in layout.volumes().zip(&mut gauges) {
            refusals.push(probe(volume, gauge, tolerance, &publish).await);
        }
        let error = refusals.into_iter().collect::<io::Result<_>>().map(|refusals| refuse.send_replace(refusals)).err();
        let (before, is_full) = (publish.borrow().disk, publish.borrow().is_full());
        full_since = is_full.then(|| full_since.unwrap_or_else(Instant::now));
        let disk = match before {
            _ if error.is_some() => Disk::Failed,
            _ if full_since.is_some_and(|since| since.elapsed() >= FULL_PATIENCE) => Disk::Full,
            Disk::Failed | Disk::Full => Disk::Tight,
            unchanged => unchanged,
        };
        note_disk(&publish, disk, error.map(|error| error.to_string()));
        let latency = gauges.iter().map(Gauge::latency).max().unwrap_or_default();
        note_latency(&publish, latency);
        sleep(if latency == Latency::Low { PROBE_PERIOD } else { WARY_PERIOD }).await;
    }
}

fn note_disk(publish: &watch::Sender<Volumes>, disk: Disk, error: Option<String>) {
    if publish.send_if_modified(|volumes| std::mem::replace(&mut volumes.disk, disk) != disk) {
        tracing::info!(state = ?disk, error, "the volume's state changed");
    }
}

fn note_latency(publish: &watch::Sender<Volumes>, latency: Latency) {
    let has_changed = publish.send_if_modified(|volumes| std::mem::replace(&mut volumes.latency, latency) != latency);
    if has_changed && latency == Latency::Stalled {
        tracing::warn!("the volume has stalled: writes are slow, and its device does next to nothing");
    }
}

/// Writes once, and says how that goes for as long as it takes. Returns whether the volume lacks room.
async fn probe(
    volume: &Path,
    gauge: &mut Gauge,
    tolerance: Duration,
    publish: &watch::Sender<Volumes>,
) -> io::Result<bool> {
    let (began, writer) = (Instant::now(), Arc::new(OnceLock::new()));
    let (folder, named) = (volume.to_owned(), writer.clone());
    let mut write = spawn_blocking(move || {
        named.get_or_init(|| latency::Writer::this_thread(&folder));
        lacks_room(&folder)
    });
    loop {
        if let Ok(written) = timeout(SLOW, &mut write).await {
            if began.elapsed() < SLOW {
                gauge.note_prompt();
            } else if began.elapsed() >= PROBE_PATIENCE {
                return Err(io::Error::other("a write has hung"));
            }
            return written?;
        }
        gauge.note_slow(writer.get().and_then(|writer| writer.as_ref()?.awaited_work()), Instant::now(), tolerance);
        let worst = gauge.latency().max(publish.borrow().latency);
        note_latency(publish, worst);
        if began.elapsed() >= PROBE_PATIENCE {
            note_disk(publish, Disk::Failed, Some("a write hangs".to_owned()));
        }
    }
}

/// A quota shows only in a write.
fn lacks_room(volume: &Path) -> io::Result<bool> {
    let file = OpenOptions::new().write(true).create(true).truncate(false).open(volume.join("probe"));
    match file.and_then(|file| file.write_all_at(b"howdah\n", 0).and_then(|()| file.sync_data())) {
        Err(error) if matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) => Ok(true),
        written => written.map(|()| false),
    }
}

/// Apart from the writes, which take longest just while a volume fills up.
async fn watch_space(
    layout: Arc<Layout>,
    configuration: watch::Receiver<Configuration>,
    publish: watch::Sender<Volumes>,
    refusing: watch::Receiver<Vec<bool>>,
) {
    let mut spaces: Vec<Space> = Vec::new();
    while !publish.is_closed() {
        let (layout, config) = (layout.clone(), configuration.borrow().latest.clone());
        let scale = config.volume_bytes.max(config.wal_scale_bytes.unwrap_or(0));
        let (before, refusing) = (spaces.clone(), refusing.borrow().clone());
        let look = move || {
            let one = |(index, volume): (usize, &std::path::PathBuf)| {
                let refuses = refusing.get(index) == Some(&true);
                Space::tend(&layout, volume, scale, refuses, before.get(index).copied())
            };
            layout.volumes().enumerate().map(one).collect::<io::Result<Vec<_>>>()
        };
        // The writes report a volume that has failed.
        spaces = spawn_blocking(look).await.ok().and_then(Result::ok).unwrap_or_default();
        publish.send_if_modified(|volumes| {
            let mut next = Volumes {
                squeeze: spaces.iter().map(|space| space.squeeze).max().unwrap_or(volumes.squeeze),
                inroads: volumes.inroads + u64::from(spaces.iter().any(|space| space.is_eaten)),
                emergencies: volumes.emergencies + u64::from(spaces.iter().any(|space| space.is_dire)),
                uses: spaces.iter().map(|space| space.usage()).collect(),
                disk: volumes.disk,
                latency: volumes.latency,
            };
            if matches!(next.disk, Disk::Roomy | Disk::Tight) {
                next.disk = if spaces.iter().all(|space| space.is_roomy()) { Disk::Roomy } else { Disk::Tight };
            }
            if next.squeeze != volumes.squeeze {
                tracing::info!(squeeze = ?next.squeeze, "the room on the volume changed");
            }
            std::mem::replace(volumes, next) != *volumes
        });
        sleep(spaces.iter().map(|space| space.lasts()).fold(SPACE_PERIOD, Duration::min)).await;
    }
}
