//! Everything that needs to know PostgreSQL: seeing what the server is doing, and carrying out actions on it.

pub mod check;
pub mod conf;
mod conflicts;
mod connections;
pub mod copy;
pub mod datadir;
mod given_up;
mod horizon;
mod identify;
pub mod launch;
pub mod libraries;
pub mod logical;
mod matched;
mod memory;
mod names;
pub mod observe;
pub mod pending;
pub mod plugins;
pub mod pooled;
pub mod probe;
pub mod restraint;
mod samples;
mod server;
pub mod sql;
mod tablespaces;
mod wal_volume;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use howdah_contract::config::AgentConfig;
use howdah_contract::report::{Loaded, LogicalSlot, Provisioned, UpgradeTask};
use howdah_quorum::{Action, Duty, Settings};
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;

use self::check::Version;
use self::launch::Launches;
use crate::config::{Configuration, Objection};
use crate::disk::Volumes;
use crate::net::poolers::Poolers;
use crate::runner::client::Runner;
use crate::secrets::Secrets;
use crate::volume::{MemberFile, Volume};
use crate::{ControlPlane, Layout, Pod, problem, replica, restore};

/// For an action whose length does not grow with the database.
pub const DEADLINE: Duration = Duration::from_secs(15);
/// How long chores keep out of the way of a failover.
pub const AFTERMATH: Duration = Duration::from_secs(1);
pub const CHECKPOINT_DEADLINE: Duration = Duration::from_secs(3600);

pub struct Postgres {
    pub pod: Pod,
    pub layout: Arc<Layout>,
    pub volume: Volume,
    pub runner: Runner,
    pub standing: Arc<sql::Standing>,
    /// As it was when the agent started.
    pub member: MemberFile,
    pub configuration: watch::Receiver<Configuration>,
    pub objections: mpsc::Sender<Objection>,
    pub launches: Launches,
    pub loaded: watch::Sender<Option<Loaded>>,
    /// The major version of the data, as it was last seen.
    pub data_version: watch::Sender<Option<u32>>,
    pub upgrade_task: watch::Sender<Option<UpgradeTask>>,
    pub provisioned: watch::Sender<Option<Provisioned>>,
    pub volumes: watch::Receiver<Volumes>,
    pub poolers: Poolers,
    /// The process id of a postgres that is to be stopped, and then started if it may be.
    pub restarting: watch::Sender<Option<u32>>,
    /// The pod has been told to stop, and archiving no longer holds that up.
    pub has_parted: watch::Sender<bool>,
    pub secrets: watch::Receiver<Arc<Secrets>>,
    pub logical_slots: watch::Receiver<Vec<LogicalSlot>>,
    pub control: Arc<dyn ControlPlane>,
    pub progress: restore::Progress,
    pub source: replica::Standing,
    pub copies: Arc<crate::copies::Copies>,
}

impl Postgres {
    pub async fn perform(&self, action: Action) -> Result<()> {
        match action {
            Action::Store(member) => {
                let mut file = self.member.clone();
                file.member = *member;
                briefly(self.volume.with(move |layout| file.save(layout))).await
            }
            Action::Initdb => self.found().await,
            Action::Clone(upstream) => self.clone_from(&upstream).await,
            Action::Rewind(upstream) => self.rewind_to(&upstream).await,
            Action::KeepWal { forced, timeline, history } => {
                let volume_bytes = self.configuration.borrow().latest.volume_bytes;
                self.volume.with(move |layout| given_up::keep(layout, volume_bytes, forced, timeline, &history)).await
            }
            Action::Realign(repair, system_id) => self.realign(repair, &system_id).await,
            Action::Start(role, settings) => briefly(self.start(role, &settings)).await,
            Action::Stop(shutdown) => self.stop(shutdown).await,
            Action::Apply(settings) => briefly(self.apply(&settings)).await,
            Action::Forget(timeline) => self.forget(timeline).await,
            Action::Promote { from, onto, slots } => briefly(self.promote(from, onto, &slots)).await,
            Action::Slots(members) => {
                briefly(async { sql::keep_slots(&*self.standing.unless_new(&self.layout).await?, &members).await })
                    .await
            }
            Action::Mark => briefly(async { sql::mark(&*self.standing.unless_new(&self.layout).await?).await }).await,
            Action::Checkpoint => timeout(CHECKPOINT_DEADLINE, sql::checkpoint(&self.layout)).await?,
            Action::Exit => {
                self.restarting.send_replace(None);
                self.runner.exit().await
            }
        }
    }

    /// Waits until the programs of an action that failed or was given up have ended.
    pub async fn quiesce(&self) {
        // They have been killed, so one that lingers is stuck in the kernel and writes nothing more.
        let _stuck = timeout(DEADLINE, self.runner.until(|state| state.programs == 0)).await;
    }

    pub fn config(&self) -> Result<(Arc<AgentConfig>, Version)> {
        Ok(self.configuration.borrow().good.clone()?)
    }

    /// One that finds the queue full is found again at the next attempt.
    fn object(&self, objection: Objection) {
        let _queue_is_full = self.objections.try_send(objection);
    }

    /// Whether it is the container, the image or a parameter that keeps postgres from running.
    fn is_barred(&self) -> bool {
        let is_blamed = |failure: &str| problem::blame("exited", failure).is_some();
        self.configuration.borrow().good.is_err()
            || self.runner.state().is_none_or(|state| state.postgres_pid.is_none() && is_blamed(&state.failure))
    }
}

async fn briefly(work: impl Future<Output = Result<()>>) -> Result<()> {
    timeout(DEADLINE, work).await.context("it took too long")?
}

/// An action in a few words, for the log.
pub fn describe(action: &Action) -> String {
    let settings = |Settings { door, duty, .. }: &Settings| match duty {
        Duty::Fenced => format!("fenced, door {door:?}"),
        Duty::Follow(upstream) => format!("follow {} in epoch {}, door {door:?}", upstream.address, upstream.epoch),
        Duty::Relay(epoch) => format!("relay in epoch {epoch}, door {door:?}"),
        Duty::Lead { epoch, sync } => format!("lead with sync [{}], door {door:?}", names::sync_names(*epoch, sync)),
    };
    match action {
        Action::Store(_) => "store".to_owned(),
        Action::Initdb => "initdb".to_owned(),
        Action::Clone(upstream) => format!("clone {}", upstream.address),
        Action::Rewind(upstream) => format!("rewind to {}", upstream.address),
        Action::KeepWal { forced, .. } => format!("keep the WAL that epoch {forced} gave up"),
        Action::Realign(repair, _) => format!("realign with the source: {repair:?}"),
        Action::Start(role, wanted) => format!("start as {role:?}: {}", settings(wanted)),
        Action::Stop(shutdown) => format!("stop: {shutdown:?}"),
        Action::Apply(wanted) => format!("apply: {}", settings(wanted)),
        Action::Forget(timeline) => format!("forget the timelines after {timeline}"),
        Action::Promote { from, onto, .. } => format!("promote from timeline {from} onto {onto}"),
        Action::Slots(members) => format!("keep {} slots", members.len()),
        Action::Mark => "mark".to_owned(),
        Action::Checkpoint => "checkpoint".to_owned(),
        Action::Exit => "exit".to_owned(),
    }
}

/// A program's arguments.
macro_rules! args {
    ($($arg:expr),* $(,)?) => { vec![$($arg.to_string()),*] };
}
pub(crate) use args;
