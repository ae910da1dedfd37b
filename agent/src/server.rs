//! Starting, stopping, reconfiguring and promoting the server.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use howdah_contract::config::AgentConfig;
use howdah_quorum::{Access, MemberId, ReplicationMode, Settings, Shutdown, StartAs, Timeline};
use rustix::process::Signal;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::config::{Objection, Objections};
use crate::copies::Copies;
use crate::disk::{self, Squeeze, Volumes};
use crate::files;
use crate::local::Postgres;
use crate::postgres::check::Version;
use crate::postgres::launch::{Launch, Launches, Milestone};
use crate::postgres::libraries::{self, Libraries};
use crate::postgres::matched::Levels;
use crate::postgres::{args, conf, datadir, memory, plugins, pooled, sql, tablespaces};
use crate::problem::{self, BadSpec};
use crate::replica::branch;
use crate::state::poolers::Poolers;
use crate::state::source::SourceState;
use crate::storage::marker::Marker;

/// Settings must change even while the disk or the server hangs, so a step that needs either may be skipped.
const SIDE_STEP: Duration = Duration::from_secs(1);
const CONFLICT_DELAY: &str = "max_standby_streaming_delay";

pub struct Server {
    pub postgres: Arc<Postgres>,
    pub launches: Arc<Launches>,
    pub objections: Objections,
    pub poolers: Poolers,
    pub volumes: watch::Receiver<Volumes>,
    pub source: Arc<SourceState>,
    pub copies: Arc<Copies>,
    /// The process id of a postgres that is to be stopped, and then started if it may be.
    pub restarting: watch::Sender<Option<u32>>,
    /// In seconds, how long queries may hold replay up, while WAL comes too fast for PostgreSQL's default.
    pub conflict_delay: watch::Sender<Option<u32>>,
}

impl Server {
    pub async fn start(&self, role: StartAs, settings: &Settings) -> Result<()> {
        let runner = self.postgres.runner.current().await?;
        ensure!(runner.postgres_pid.is_none(), "postgres is already running");
        ensure!(
            self.postgres.configuration.borrow().life == *self.postgres.runner.lives().borrow(),
            "the image is being checked"
        );
        let ((config, version), last) = (self.postgres.config()?, self.launches.last());
        let objection = last.as_ref().and_then(|last| last.objection(&config.tuning, &runner.failure));
        let can_go_back = config.fallbacks.last().is_some_and(|oldest| *oldest != config.tuning);
        if let Some(bad) = objection
            && can_go_back
        {
            self.objections.raise(Objection::ToTuning(config.tuning.clone(), bad.clone()));
            bail!(bad);
        }
        let (major, libc) = (version.major, version.libc);
        // It has heard of a timeline of the source's that its data does not lead to.
        let is_misled =
            config.replica.is_some() && role == StartAs::Standby && runner.failure.contains("requested timeline");
        let prepared = self.postgres.volume.with(move |layout| {
            disk::free_last_reserve(layout)?;
            if is_misled {
                datadir::forget_timelines_after(
                    layout,
                    Timeline(datadir::newest_history(layout)?.0.saturating_sub(1)),
                )?;
            }
            libraries::check_libc(layout, libc)?;
            datadir::prepare_start(layout, role, major)
        });
        prepared.await.inspect_err(|error| self.blame_image(error))?;
        self.copies.note_start(&self.postgres.layout, self.postgres.volume.with(Marker::load).await?)?;

        let wanted = Levels::wanted(&config.tuning);
        let levels = match role {
            StartAs::Standby => wanted.at_least(Levels::recorded(&self.postgres.runner, &self.postgres.layout).await?),
            StartAs::Primary => wanted,
        };
        self.write_hba(&config, settings.access)?;
        self.poolers.note_rules(&config.tuning.hba);
        let text = self.conf(&config, &version, settings);
        files::replace(&self.postgres.layout.postgresql_conf(), text + &levels.lines(wanted))?;
        self.poolers.reopen();
        self.launches.note(Launch::after(last.as_ref(), &config.tuning, levels))?;
        let config_file = format!("--config-file={}", self.postgres.layout.postgresql_conf().display());
        let memory = memory::process_bytes(self.postgres.pod.allowance, &config.tuning.parameters);
        self.postgres.runner.start(args!["-D", self.postgres.layout.data().display(), config_file], memory).await
    }

    fn conf(&self, config: &AgentConfig, version: &Version, settings: &Settings) -> String {
        let mut text =
            conf::postgresql_conf(&self.postgres.pod, &self.postgres.layout, config, version.major, settings);
        text.extend(version.has_statements.then(|| conf::with_statements(&config.tuning)));
        text += &self.copies.holds();
        if !self.copies.is_marked() {
            text.extend(self.source.continuity_line());
        }
        text.extend(version.lists_plugins.then(|| plugins::line(config)));
        if let Some(seconds) = *self.conflict_delay.borrow()
            && settings.replication_mode.receives()
            && !config.tuning.parameters.contains_key(CONFLICT_DELAY)
        {
            text += &format!("{CONFLICT_DELAY} = '{seconds}s' # set by Howdah while WAL comes fast\n");
        }
        text + &squeeze_lines(self.volumes.borrow().squeeze)
    }

    fn write_hba(&self, config: &AgentConfig, access: Access) -> Result<()> {
        let poolers = self.poolers.admission.borrow().as_ref().map(|admission| admission.addresses.clone());
        let poolers =
            poolers.map_or_else(|| pooled::read(&self.postgres.layout).map(|text| pooled::listed(&text)), Ok)?;
        files::replace(
            &self.postgres.layout.hba_conf(),
            pooled::added(&conf::hba_conf(config, access), &config.tuning.hba, &poolers),
        )
    }

    /// Whether it is the container, the image or a parameter that keeps postgres from running.
    pub fn is_barred(&self) -> bool {
        let is_blamed = |failure: &str| problem::blame("exited", failure).is_some();
        self.postgres.configuration.borrow().good.is_err()
            || self
                .postgres
                .runner
                .state()
                .is_none_or(|state| state.postgres_pid.is_none() && is_blamed(&state.failure))
    }

    fn blame_image(&self, error: &anyhow::Error) {
        if let Some(bad) = error.downcast_ref::<BadSpec>() {
            self.objections.raise(Objection::ToImage(bad.clone()));
            self.restarting.send_replace(self.postgres.runner.postgres_pid());
        }
    }

    /// No client reads through an index that the image's libraries would search wrongly.
    async fn vet(&self) -> Result<()> {
        let (config, version) = self.postgres.config()?;
        let running = Libraries::running(&self.postgres.layout, version.libc).await?;
        let recorded = self.postgres.volume.with(Libraries::recorded).await?;
        if let Some(recorded) = recorded.as_ref()
            && !config.allow_collation_change
        {
            running.check_order(recorded, &self.postgres.layout).await?;
        }
        if recorded.as_ref() != Some(&running)
            && let Err(error) = self.postgres.volume.with(move |layout| running.record(layout)).await
        {
            tracing::warn!("cannot note the versions of the collations: {error:#}");
        }
        self.launches.reach(Milestone::Vetted)
    }

    pub async fn stop(&self, shutdown: Shutdown) -> Result<()> {
        let _closed = self.poolers.close(&self.postgres.runner);
        if shutdown == Shutdown::Clean {
            self.poolers.until_paused().await;
            let _skipped = timeout(SIDE_STEP, sql::end_consumers(&self.postgres.layout)).await;
        }
        self.postgres.runner.stop(shutdown).await
    }

    pub async fn apply(&self, settings: &Settings) -> Result<()> {
        if settings.access == Access::Open && self.launches.lacks(Milestone::Vetted) {
            self.vet().await.inspect_err(|error| self.blame_image(error))?;
        }
        let (config, version) = self.postgres.config()?;
        let write_hba = |access| self.write_hba(&config, access);
        write_hba(settings.access)?;
        // A reload ignores a file with a bad rule, and says so only in the log.
        if settings.access == Access::Open
            && !config.tuning.hba.is_empty()
            && let Ok(Ok(Some(bad))) = timeout(SIDE_STEP, sql::bad_hba_rule(&self.postgres.layout)).await
        {
            write_hba(Access::Closed)?;
            self.objections.raise(Objection::ToTuning(config.tuning.clone(), bad.clone()));
            bail!(bad);
        }
        self.poolers.note_rules(&config.tuning.hba);
        files::replace(&self.postgres.layout.postgresql_conf(), self.conf(&config, &version, settings))?;
        // If this fails, the next observation shows an override, and the settings are applied again.
        let _skipped = timeout(SIDE_STEP, self.postgres.volume.with(datadir::clear_overrides)).await;
        if settings.access == Access::Open && matches!(settings.replication_mode, ReplicationMode::Lead { .. }) {
            let _skipped = timeout(SIDE_STEP, self.postgres.volume.with(tablespaces::forbid)).await;
        }
        self.postgres.runner.signal(Signal::HUP).await?;
        let may_have_led_replica =
            matches!(settings.replication_mode, ReplicationMode::Follow(_)) && config.replica.is_some();
        if (may_have_led_replica || !settings.replication_mode.receives())
            && datadir::is_accepting(&self.postgres.layout)
        {
            let (shared_session, layout) = (self.postgres.shared_session.clone(), self.postgres.layout.clone());
            tokio::spawn(timeout(SIDE_STEP * 10, async move {
                let client = shared_session.or_connect(&layout).await?;
                // A standby leader is deposed with no restart, and its slots would keep WAL for ever.
                if may_have_led_replica {
                    sql::keep_slots(&client, &[].into()).await
                } else {
                    sql::resume_replay(&client).await
                }
            }));
        }
        Ok(())
    }

    pub async fn forget(&self, timeline: Timeline) -> Result<()> {
        self.stop(Shutdown::Clean).await?;
        self.postgres.volume.with(move |layout| datadir::forget_timelines_after(layout, timeline)).await
    }

    pub async fn promote(&self, from: Timeline, onto: Timeline, slots: &BTreeSet<MemberId>) -> Result<()> {
        self.postgres
            .volume
            .with(move |layout| {
                disk::free_last_reserve(layout).and_then(|()| datadir::reserve_timeline(layout, from, onto))
            })
            .await?;
        branch::sign(&self.postgres, &self.source, from, onto).await?;
        let client = self.postgres.shared_session.or_connect(&self.postgres.layout).await?;
        sql::promote(&client).await?;
        if let Err(error) = sql::keep_slots(&client, slots).await {
            tracing::warn!("leaving the slots until after the promotion: {error:#}");
        }
        Ok(())
    }
}

/// They go last in `postgresql.conf`, and so override the spec's.
fn squeeze_lines(squeeze: Squeeze) -> String {
    let steps = [
        (Squeeze::Short, "checkpoint_completion_target", "0"),
        (Squeeze::Short, "max_wal_size", "32MB"),
        (Squeeze::Short, "min_wal_size", "32MB"),
        (Squeeze::Short, "wal_keep_size", "32MB"),
        // A session can still choose to write, so as to delete.
        (Squeeze::Full, "default_transaction_read_only", "on"),
        (Squeeze::Full, "wal_keep_size", "0"),
        (Squeeze::Drained, "max_slot_wal_keep_size", "64MB"),
    ];
    let line = |(_, name, value): (Squeeze, &str, &str)| {
        format!("{name} = '{value}' # set by Howdah while the volume lacks room\n")
    };
    steps.into_iter().filter(|(from, ..)| squeeze >= *from).map(line).collect()
}
