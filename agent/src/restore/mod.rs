//! Getting data back: from a repository, or from another server.
//!
//! Everything is built in the draft directory and in scratch space beside it. Each attempt begins by clearing both,
//! so one can be given up, or killed, at any instant.

mod clone;
pub mod copy;
pub mod detour;
mod founder;
mod import;
mod progress;
mod replica;
mod server;
mod settings;
mod succession;
mod unpack;
mod wal;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use howdah_archive::{Goal, Line, Lsn, Plan, SEGMENT_BYTES, Stop, Target, Timeline};
use howdah_contract::provision::Provision;
use howdah_contract::repository;

use self::progress::Stage;
use self::settings::Settings;
use self::wal::Supply;
use crate::copies::Copies;
use crate::local::Postgres;
use crate::postgres::{datadir, history};
use crate::problem::{self, BadSpec, Lasting};
use crate::runner::client::Runner;
use crate::storage::volume::Volume;
use crate::{Layout, files};

pub use self::progress::Progress;
pub use self::server::Server;

/// The least WAL that replay and promotion have on the volume at once.
const WAL_BYTES: u64 = 4 * SEGMENT_BYTES;

/// A volume may fill at any step, and each tells of it in its own way.
pub fn explain_full(error: anyhow::Error) -> anyhow::Error {
    if !format!("{error:#}").contains(problem::FULL) {
        return error;
    }
    BadSpec("spec.storage.size: the volume filled up before the data was whole. Raise it".to_owned()).into()
}

/// The repository's form of a goal. `cluster` is the asker's `NAMESPACE/NAME`.
pub fn goal(goal: &repository::Goal, cluster: Option<String>) -> Result<Goal> {
    Ok(Goal {
        incarnation: goal.incarnation.as_deref().map(str::parse).transpose()?,
        backup: goal.backup.as_deref().map(str::parse).transpose().context("fromBackup names no backup")?,
        target: match goal.target.clone() {
            repository::Target::Latest => Target::Latest,
            repository::Target::Time(time) => Target::Time(time),
            repository::Target::Lsn(lsn) => Target::Lsn(Lsn(lsn)),
            repository::Target::Xid(xid) => Target::Xid(xid),
            repository::Target::RestorePoint(name) => Target::RestorePoint(name),
            repository::Target::Backup(name) => Target::Backup(name),
        },
        inclusive: goal.inclusive,
        cluster,
    })
}

/// The least room in which a plan can succeed. Scratch space is free again before replay begins.
pub fn needed_bytes(plan: &Plan) -> u64 {
    plan.needed_bytes.max(plan.backup().restored_bytes.saturating_add(WAL_BYTES))
}

/// The quickest way that fits into `room`, or else the one that needs the least.
pub fn fitting(plan: Plan, room: u64) -> Plan {
    match plan.uncombined {
        Some(uncombined) if plan.needed_bytes.saturating_add(WAL_BYTES) > room => *uncombined,
        _ => plan,
    }
}

/// Gives a founder its first data, and a replica's leader its source's.
pub struct Bootstrapper {
    pub postgres: Arc<Postgres>,
    pub progress: Progress,
    pub copies: Arc<Copies>,
}

/// A volume, and the PostgreSQL that works on it.
pub struct Site {
    pub layout: Arc<Layout>,
    pub volume: Volume,
    pub runner: Runner,
    pub major: u32,
    /// The spec's [`howdah_contract::job::library_parameters`].
    pub libraries: BTreeMap<String, String>,
    pub progress: Progress,
}

fn scratch(layout: &Layout) -> PathBuf {
    layout.volume.join("restore")
}

impl Site {
    fn draft(&self) -> PathBuf {
        datadir::draft(&self.layout)
    }

    /// A new folder. A download that was given up may go on writing for a moment, so no name is used twice.
    async fn new_scratch(&self) -> Result<PathBuf> {
        let folder = scratch(&self.layout).join(format!("{:016x}", rand::random::<u64>()));
        self.volume.with(move |_| Ok(std::fs::create_dir_all(&folder).map(|()| folder)?)).await
    }

    /// Clears the way for an attempt.
    pub async fn begin(&self) -> Result<()> {
        self.clear().await?;
        Ok(std::fs::create_dir(self.private_folder())?)
    }

    pub async fn clear(&self) -> Result<()> {
        self.clear_scratch().await?;
        self.volume.with(|layout| files::remove(&datadir::draft(layout))).await
    }

    async fn clear_scratch(&self) -> Result<()> {
        files::remove(&self.private_folder())?;
        self.volume.with(|layout| files::remove(&scratch(layout))).await
    }

    fn check_major(&self, what: &str, major: u32) -> Result<()> {
        self.progress.note_source(major);
        let ours = self.major;
        let remedy = format!("Use an image of PostgreSQL {major}");
        ensure!(
            major == ours,
            BadSpec(format!("spec.image: {what} is of PostgreSQL {major}, and the image has {ours}. {remedy}"))
        );
        Ok(())
    }

    pub async fn free_bytes(&self) -> Result<u64> {
        free_bytes(&self.volume).await
    }

    /// Returns how much is free.
    async fn check_room(&self, needed: u64) -> Result<u64> {
        let free = self.free_bytes().await?;
        if free < needed {
            // The free space is left out, since the text must not change from one attempt to the next.
            bail!(BadSpec(format!(
                "spec.storage.size: getting the data needs {}Mi of free space, which the volume does not have. \
                 Raise it, with a margin for WAL",
                needed.div_ceil(1 << 20)
            )));
        }
        Ok(free)
    }

    /// Replays WAL over the backup in the draft. Returns its server, promoted at the plan's target.
    ///
    /// Unless it `preloads` them, the libraries are loaded only if the WAL needs one.
    pub async fn replay(&self, line: &Line, plan: &Plan, preloads: bool) -> Result<Server> {
        self.progress.reach(Stage::Replaying(0));
        self.disown_draft().await?;
        let (draft, timeline) = (self.draft(), plan.lineage.head());
        let histories = history::of(&plan.lineage);
        let prepare = move |_: &Layout| {
            for (timeline, history) in histories {
                files::replace(&draft.join("pg_wal").join(timeline.history_name()), history)?;
            }
            files::replace(&draft.join("recovery.signal"), "")
        };
        self.volume.with(prepare).await?;

        let supply = Supply::open(self, line, plan).await?;
        let mut settings = Settings::new(self.major, Some((timeline, plan.stop)));
        if preloads {
            settings.libraries.clone_from(&self.libraries);
        }
        let server = self.recover(settings, Some(&supply)).await?;
        // With no target, PostgreSQL takes the first record that it cannot read for the end.
        let is_short = match plan.stop {
            Stop::End(_) if supply.was_exhausted() => false,
            Stop::End(last_record) if plan.tail.is_some() && supply.furthest() == plan.last_segment => {
                Some(server.replayed().await?) <= last_record
            }
            stop => matches!(stop, Stop::End(_)),
        };
        if is_short {
            bail!(Lasting(format!(
                "replay ended at an unreadable record in WAL segment {}, before the end of the archive. \
                 Choose an earlier target or a later backup",
                plan.lineage.name_of(supply.furthest())
            )));
        }
        Ok(server)
    }

    /// Leaves a draft that has stopped cleanly as a primary, on a new timeline. Returns where replay ended.
    /// `copy` has the roles of a cluster that does not take its source's place.
    async fn restore(&self, line: &Line, plan: &Plan, copy: Option<&Provision>) -> Result<Lsn> {
        self.unpack(line, plan, async |_| Ok(())).await?;
        let server = self.replay(line, plan, false).await?;
        self.progress.reach(Stage::Finishing);
        if copy.is_some() {
            server.detach(copy).await?;
        }
        self.stop(server).await?;
        let (wal, followed) = (self.draft().join("pg_wal"), plan.lineage.head());
        let lineage = plan.lineage.clone();
        let fix = move |_: &Layout| {
            let path = wal.join(Timeline(followed.0.saturating_add(1)).history_name());
            let written = files::read(&path)?.unwrap_or_default();
            let fixed = history::fix(&String::from_utf8_lossy(&written), followed);
            let (end, text) = fixed.context("postgres was not promoted onto the next timeline")?;
            files::replace(&path, text)?;
            let mut unreached = lineage.timelines().filter(|(_, begins)| *begins >= end);
            unreached.try_for_each(|(timeline, _)| files::remove(&wal.join(timeline.history_name()))).map(|()| end)
        };
        self.volume.with(fix).await
    }
}

pub async fn free_bytes(volume: &Volume) -> Result<u64> {
    let space = volume.with(|layout| Ok(rustix::fs::statvfs(&layout.volume)?)).await?;
    Ok(space.f_bavail.saturating_mul(space.f_frsize))
}
