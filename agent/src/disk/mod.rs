//! Whether the volumes take writes and have room. [`space`] judges the room, and keeps the reserves.

mod space;

use std::fs::OpenOptions;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures::FutureExt;
use howdah_contract::report::VolumeUse;
use howdah_quorum::Disk;
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use self::space::Space;
use crate::Layout;
use crate::config::Configuration;
use crate::supervision::Tasks;

pub use self::space::{Squeeze, free_last_reserve};

const PROBE_PERIOD: Duration = Duration::from_secs(3);
/// A busy disk must never be mistaken for a dead one.
const PROBE_PATIENCE: Duration = Duration::from_secs(20);

#[derive(Clone, Debug, PartialEq)]
pub struct Volumes {
    /// That of the worst. It is full only once that has lasted, since a primary then hands over.
    pub disk: Disk,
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
        squeeze: Squeeze::None,
        inroads: 0,
        emergencies: 0,
        uses: Vec::new(),
    });
    let (refuse, refusing) = watch::channel(Vec::new());
    tasks.spawn("writing to the volumes", watch_writes(layout.clone(), publish.clone(), refuse).map(Ok));
    tasks.spawn("measuring the volumes", watch_space(layout, configuration, publish, refusing).map(Ok));
    receiver
}

/// Keeps writing to the volumes, since a query that only reads would not show that one has failed.
async fn watch_writes(layout: Arc<Layout>, publish: watch::Sender<Volumes>, refuse: watch::Sender<Vec<bool>>) {
    let mut was_full = false;
    while !publish.is_closed() {
        let layout = layout.clone();
        let mut write =
            spawn_blocking(move || layout.volumes().map(|volume| lacks_room(volume)).collect::<io::Result<Vec<_>>>());
        let result = timeout(PROBE_PATIENCE, &mut write).await;
        let hung = result.is_err();
        let refusals = result.context("a write hangs").and_then(|joined| Ok(joined??));
        let error = refusals.map(|refusals| refuse.send_replace(refusals)).err();
        let (before, is_full) = (publish.borrow().disk, publish.borrow().is_full());
        let disk = match before {
            _ if error.is_some() => Disk::Failed,
            _ if is_full && was_full => Disk::Full,
            Disk::Failed | Disk::Full => Disk::Tight,
            unchanged => unchanged,
        };
        was_full = is_full;
        if disk != before {
            publish.send_modify(|volumes| volumes.disk = disk);
            tracing::info!(state = ?disk, error = error.map(|error| error.to_string()), "the volume's state changed");
        }
        if hung {
            let _judged_by_the_next = write.await;
        }
        sleep(PROBE_PERIOD).await;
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
            };
            if matches!(next.disk, Disk::Roomy | Disk::Tight) {
                next.disk = if spaces.iter().all(|space| space.is_roomy()) { Disk::Roomy } else { Disk::Tight };
            }
            if next.squeeze != volumes.squeeze {
                tracing::info!(squeeze = ?next.squeeze, "the room on the volume changed");
            }
            std::mem::replace(volumes, next) != *volumes
        });
        sleep(spaces.iter().map(|space| space.lasts()).fold(PROBE_PERIOD, Duration::min)).await;
    }
}
