//! Major upgrades.
//!
//! The operator marks one as under way in the record. The primary then [leads](lead) and the standbys [follow], each
//! building the new data beside the old. However an attempt ends, the agent starts afresh, and [settles](settle) its
//! volume as the record has decided. So an agent that is killed takes the same path as one that is not.

mod bundle;
mod check;
mod coordinator;
mod follow;
mod lead;
mod post_upgrade;
mod runners;
mod settle;
mod staging;

use std::convert::Infallible;
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures::StreamExt;
use howdah_contract::report::{UpgradeTask, UpgradeTaskStage};
use howdah_proto::Phase;
use howdah_quorum::{Access, Incarnation, Lsn, Record};
use rustix::process::Signal;
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};

use self::settle::Journal;
use self::staging::Staging;
use crate::archiving::ArchiverHandle;
use crate::clients::peers::Addresses;
use crate::control::within_deadline;
use crate::local::Postgres;
use crate::postgres::{AFTERMATH, DEADLINE, args, conf, datadir, sql};
use crate::problem::{self, BadSpec};
use crate::runner::client::Runner;
use crate::server::Server;
use crate::state::status::AgentStatus;
use crate::{ControlPlane, files};

pub use self::coordinator::Coordinator;
pub use self::runners::Runners;
pub use self::settle::settle;

/// The longest that clients are kept out before the old version comes back.
const LONGEST_OUTAGE: Duration = Duration::from_secs(3600);
const LONGEST_REASON: usize = 1000;

pub struct Upgrader {
    pub postgres: Arc<Postgres>,
    pub server: Arc<Server>,
    pub task: watch::Sender<Option<UpgradeTask>>,
    /// The runner of the version to upgrade to.
    pub next: Option<Runner>,
    pub coordinator: Coordinator,
    pub addresses: Addresses,
    pub handle: ArchiverHandle,
    pub agent: watch::Sender<Option<AgentStatus>>,
    pub halting: Notify,
}

fn record_of(agent: &Option<AgentStatus>) -> Option<&Record> {
    agent.as_ref()?.report.record.as_ref()
}

fn is_in(phase: Phase) -> impl Fn(&Option<AgentStatus>) -> bool {
    move |agent| agent.as_ref().is_some_and(|agent| agent.status.phase() == phase)
}

/// Waits for the API for as long as it is down.
async fn read_record(control: &dyn ControlPlane) -> Record {
    loop {
        match within_deadline("read the record", control.read()).await {
            Some(record) => return record,
            None => sleep(Duration::from_millis(500)).await,
        }
    }
}

/// Whether it worked shows in the next read.
async fn swap(control: &dyn ControlPlane, from: &Record, to: &Record) {
    within_deadline("swap the record", control.swap(from.serial, to)).await;
}

impl Upgrader {
    /// Lets `protocol` run until an upgrade needs postgres stopped. Returns when that attempt is over.
    pub async fn run(self, protocol: impl Future<Output = Result<()>>) -> Result<()> {
        let drive = async {
            tokio::select! {
                result = protocol => return result,
                () = self.halting.notified() => {}
            }
            let record = record_of(&self.agent.borrow()).cloned();
            let id = self.agent.borrow().as_ref().and_then(|agent| agent.report.id);
            self.agent.send_replace(Some(settle::halted(&self.postgres.pod, id, record)));
            pending().await
        };
        tokio::select! {
            result = drive => result,
            result = Box::pin(async { self.attempt(&self.order().await?).await }) => result,
        }
    }

    /// Does the tasks until the API confirms that an upgrade is under way.
    async fn order(&self) -> Result<Record> {
        let mut statuses = self.agent.subscribe();
        loop {
            let under_way =
                |agent: &Option<AgentStatus>| record_of(agent).is_some_and(|record| record.upgrading_into().is_some());
            let known = tokio::select! {
                failed = self.run_tasks() => match failed? {},
                known = async { statuses.wait_for(under_way).await.map(|agent| record_of(&agent).cloned()) } => known?,
            };
            let record = read_record(&*self.postgres.control).await;
            if known.as_ref() == Some(&record) {
                return Ok(record);
            }
            sleep(AFTERMATH).await;
        }
    }

    async fn run_tasks(&self) -> Result<Infallible> {
        sleep(AFTERMATH).await;
        if let Err(error) = staging::clear(&self.postgres.layout, self.next.as_ref()).await {
            tracing::warn!("cannot clear what an upgrade left: {error:#}");
        }
        let mut statuses = self.agent.subscribe();
        loop {
            let serves = is_in(Phase::Serving);
            let record = record_of(&*statuses.wait_for(&serves).await?).cloned().context("there is no record")?;
            let work = async {
                match &self.next {
                    Some(next) => check::keep(self, next).await,
                    None if record.upgraded_to().is_some() => post_upgrade::keep(self, &record.incarnation).await,
                    None => pending().await,
                }
            };
            let deposed = |agent: &Option<AgentStatus>| !serves(agent) && !is_in(Phase::Blocked)(agent);
            tokio::select! {
                failed = work => return failed,
                changed = async { statuses.wait_for(deposed).await.map(drop) } => changed?,
            }
            self.task.send_replace(None);
        }
    }

    fn tell(&self, stage: UpgradeTaskStage, failure: Option<&anyhow::Error>) {
        let task = Some(UpgradeTask { stage: stage.into(), problem: failure.map(problem::of_error) });
        if self.task.send_replace(task.clone()) != task {
            tracing::info!(?stage, failure = failure.map(|error| format!("{error:#}")), "a task of the major upgrade");
        }
    }

    async fn attempt(&self, record: &Record) -> Result<()> {
        let control = &*self.postgres.control;
        let decided = async {
            let mut records = control.records().filter(|(seen, _)| std::future::ready(seen.serial > record.serial));
            records.next().await
        };
        tracing::info!("a major upgrade begins");
        let failure = tokio::select! {
            result = self.take_part(record) => result.err(),
            Some(_) = decided => None,
        };
        if let Some(error) = failure {
            tracing::warn!("leaving the major upgrade: {error:#}");
            let mut why = format!("{}: {error:#}", self.postgres.pod.instance);
            why.truncate(why.floor_char_boundary(LONGEST_REASON));
            swap(control, record, &record.abandoned(&why, error.is::<BadSpec>())).await;
        }
        Ok(())
    }

    async fn take_part(&self, record: &Record) -> Result<()> {
        let id = self.agent.borrow().as_ref().and_then(|agent| agent.report.id);
        let id = id.filter(|id| record.voter_set.lists(*id)).context("it does not vote")?;
        let next = self.next.as_ref().context("its pod lacks the new version")?;
        let into = record.upgrading_into().context("no upgrade is under way")?;
        let staging = Staging::open(&self.postgres, next).await?;
        let attempt = Attempt { upgrader: self, record, into, staging };
        if record.is_led_by(id) { attempt.lead().await } else { attempt.follow(id).await }
    }
}

/// One instance's part in one attempt.
struct Attempt<'a> {
    upgrader: &'a Upgrader,
    record: &'a Record,
    into: &'a Incarnation,
    staging: Staging<'a>,
}

/// The part of a stopped server's control file on which all instances must agree.
struct Ending {
    checkpoint: Lsn,
    control: String,
}

impl Attempt<'_> {
    /// How long another instance may be silent.
    fn patience(&self) -> Duration {
        (self.upgrader.postgres.configuration.borrow().policy.after * 2).max(Duration::from_secs(5))
    }

    /// The next agent writes `pg_hba.conf` anew.
    async fn shut_out_clients(&self) -> Result<()> {
        let postgres = &self.upgrader.postgres;
        files::replace(&postgres.layout.hba_conf(), conf::hba_conf(&self.staging.config, Access::Closed))?;
        postgres.runner.signal(Signal::HUP).await?;
        let work = async { sql::end_writers(&sql::connect(&postgres.layout).await?).await };
        timeout(DEADLINE, work).await.context("a session does not end")?
    }

    /// From here on, nothing but the record's decision starts postgres again.
    async fn halt(&self) -> Result<()> {
        let Upgrader { postgres, agent, halting, .. } = self.upgrader;
        let journal = Journal::new(self.record.incarnation.clone(), self.into.clone());
        postgres.volume.with(move |layout| journal.save(layout)).await?;
        halting.notify_one();
        Ok(agent.subscribe().wait_for(is_in(Phase::Upgrading)).await.map(drop)?)
    }

    async fn ending(&self, state: &str) -> Result<Ending> {
        const SHARED: [&str; 4] = [
            "Database system identifier:",
            "Latest checkpoint location:",
            "Latest checkpoint's TimeLineID:",
            "Data page checksum version:",
        ];
        let postgres = &self.upgrader.postgres;
        let output = postgres.runner.check("pg_controldata", args![postgres.layout.data().display()], "").await?;
        let field = |name| datadir::control_field(&output, name).with_context(|| format!("pg_control lacks {name}"));
        ensure!(
            field("Database cluster state:")? == state && !output.contains("WARNING"),
            "postgres did not stop cleanly"
        );
        let control = SHARED.into_iter().map(field).collect::<Result<Vec<_>>>()?.join(" ");
        Ok(Ending { checkpoint: field(SHARED[1])?.parse()?, control })
    }
}

async fn in_time(outage: impl Future<Output = Result<()>>) -> Result<()> {
    match timeout(LONGEST_OUTAGE, outage).await {
        Ok(result) => result,
        Err(_) => bail!(BadSpec("spec.postgres.version: the upgrade took over an hour".to_owned())),
    }
}
