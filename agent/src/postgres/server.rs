//! Starting, stopping, reconfiguring and promoting the server.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use howdah_contract::config::AgentConfig;
use howdah_quorum::{Door, Duty, MemberId, Settings, Shutdown, StartAs, Timeline};
use rustix::process::Signal;
use tokio::time::timeout;

use super::check::Version;
use super::launch::{Launch, Milestone};
use super::libraries::{self, Libraries};
use super::matched::Levels;
use super::{Postgres, args, conf, datadir, plugins, restraint, sql, tablespaces};
use crate::config::Objection;
use crate::copies::marker::Marker;
use crate::problem::BadSpec;
use crate::{disk, files};

/// Settings must change even while the disk or the server hangs, so a step that needs either may be skipped.
const SIDE_STEP: Duration = Duration::from_secs(1);

impl Postgres {
    pub(super) async fn start(&self, role: StartAs, settings: &Settings) -> Result<()> {
        let runner = self.runner.current().await?;
        ensure!(runner.postgres_pid.is_none(), "postgres is already running");
        ensure!(self.configuration.borrow().life == *self.runner.lives().borrow(), "the image is being checked");
        let ((config, version), last) = (self.config()?, self.launches.last());
        let objection = last.as_ref().and_then(|last| last.objection(&config.tuning, &runner.failure));
        let can_go_back = config.fallbacks.last().is_some_and(|oldest| *oldest != config.tuning);
        if let Some(bad) = objection.filter(|_| can_go_back) {
            self.object(Objection::ToTuning(config.tuning.clone(), bad.clone()));
            bail!(bad);
        }
        let (major, libc) = (version.major, version.libc);
        // It has heard of a timeline of the source's that its data does not lead to.
        let is_misled =
            config.replica.is_some() && role == StartAs::Standby && runner.failure.contains("requested timeline");
        let prepared = self.volume.with(move |layout| {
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
        self.copies.note_start(&self.layout, self.volume.with(Marker::load).await?)?;

        let wanted = Levels::wanted(&config.tuning);
        let levels = match role {
            StartAs::Standby => wanted.at_least(Levels::recorded(&self.runner, &self.layout).await?),
            StartAs::Primary => wanted,
        };
        self.write_hba(&config, settings.door)?;
        self.poolers.note_rules(&config.tuning.hba);
        let text = self.conf(&config, &version, settings);
        files::replace(&self.layout.postgresql_conf(), text + &levels.lines(wanted))?;
        self.poolers.reopen();
        self.launches.note(Launch::after(last.as_ref(), &config.tuning, levels))?;
        let config_file = format!("--config-file={}", self.layout.postgresql_conf().display());
        let memory = super::memory::process_bytes(self.pod.allowance, &config.tuning.parameters);
        self.runner.start(args!["-D", self.layout.data().display(), config_file], memory).await
    }

    fn conf(&self, config: &AgentConfig, version: &Version, settings: &Settings) -> String {
        let mut text = conf::postgresql_conf(&self.pod, &self.layout, config, version.major, settings);
        text.extend(version.has_statements.then(|| conf::with_statements(&config.tuning)));
        text += &self.copies.holds();
        text.extend(self.source.continuity_line().filter(|_| !self.copies.is_marked()));
        text.extend(version.lists_plugins.then(|| plugins::line(config)));
        text + &restraint::lines(self.volumes.borrow().squeeze)
    }

    fn blame_image(&self, error: &anyhow::Error) {
        if let Some(bad) = error.downcast_ref::<BadSpec>() {
            self.object(Objection::ToImage(bad.clone()));
            self.restarting.send_replace(self.runner.postgres_pid());
        }
    }

    /// No client reads through an index that the image's libraries would search wrongly.
    async fn vet(&self) -> Result<()> {
        let (config, version) = self.config()?;
        let running = Libraries::running(&self.layout, version.libc).await?;
        let recorded = self.volume.with(Libraries::recorded).await?;
        if let Some(recorded) = recorded.as_ref().filter(|_| !config.allow_collation_change) {
            running.check_order(recorded, &self.layout).await?;
        }
        if recorded.as_ref() != Some(&running)
            && let Err(error) = self.volume.with(move |layout| running.record(layout)).await
        {
            tracing::warn!("cannot note the versions of the collations: {error:#}");
        }
        self.launches.reach(Milestone::Vetted)
    }

    pub(crate) async fn stop(&self, shutdown: Shutdown) -> Result<()> {
        let _closed = self.poolers.close(&self.runner);
        if shutdown == Shutdown::Clean {
            self.poolers.until_paused().await;
            let _skipped = timeout(SIDE_STEP, sql::end_consumers(&self.layout)).await;
        }
        self.runner.stop(shutdown).await
    }

    pub(super) async fn apply(&self, settings: &Settings) -> Result<()> {
        if settings.door == Door::Open && self.launches.lacks(Milestone::Vetted) {
            self.vet().await.inspect_err(|error| self.blame_image(error))?;
        }
        let (config, version) = self.config()?;
        let write_hba = |door| self.write_hba(&config, door);
        write_hba(settings.door)?;
        // A reload ignores a file with a bad rule, and says so only in the log.
        if settings.door == Door::Open
            && !config.tuning.hba.is_empty()
            && let Ok(Ok(Some(bad))) = timeout(SIDE_STEP, sql::bad_hba_rule(&self.layout)).await
        {
            write_hba(Door::Closed)?;
            self.object(Objection::ToTuning(config.tuning.clone(), bad.clone()));
            bail!(bad);
        }
        self.poolers.note_rules(&config.tuning.hba);
        files::replace(&self.layout.postgresql_conf(), self.conf(&config, &version, settings))?;
        // If this fails, the next observation shows an override, and the settings are applied again.
        let _skipped = timeout(SIDE_STEP, self.volume.with(datadir::clear_overrides)).await;
        if settings.door == Door::Open && matches!(settings.duty, Duty::Lead { .. }) {
            let _skipped = timeout(SIDE_STEP, self.volume.with(tablespaces::forbid)).await;
        }
        self.runner.signal(Signal::HUP).await?;
        let may_have_relayed = matches!(settings.duty, Duty::Follow(_)) && config.replica.is_some();
        if (may_have_relayed || !settings.duty.receives()) && datadir::is_accepting(&self.layout) {
            let (standing, layout) = (self.standing.clone(), self.layout.clone());
            tokio::spawn(timeout(SIDE_STEP * 10, async move {
                let client = standing.or_connect(&layout).await?;
                // A relay loses its post with no restart, and its slots would keep WAL for ever.
                if may_have_relayed {
                    sql::keep_slots(&client, &[].into()).await
                } else {
                    sql::resume_replay(&client).await
                }
            }));
        }
        Ok(())
    }

    pub(super) async fn forget(&self, timeline: Timeline) -> Result<()> {
        self.stop(Shutdown::Clean).await?;
        self.volume.with(move |layout| datadir::forget_timelines_after(layout, timeline)).await
    }

    pub(super) async fn promote(&self, from: Timeline, onto: Timeline, slots: &BTreeSet<MemberId>) -> Result<()> {
        self.volume
            .with(move |layout| {
                disk::free_last_reserve(layout).and_then(|()| datadir::reserve_timeline(layout, from, onto))
            })
            .await?;
        crate::replica::branch::sign(self, from, onto).await?;
        let client = self.standing.or_connect(&self.layout).await?;
        sql::promote(&client).await?;
        if let Err(error) = sql::keep_slots(&client, slots).await {
            tracing::warn!("leaving the slots until after the promotion: {error:#}");
        }
        Ok(())
    }
}
