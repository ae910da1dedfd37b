//! The primary's part in a major upgrade.

use anyhow::{Context, Result, anyhow, ensure};
use howdah_archive::Origin;
use howdah_proto::UpgradeStep;
use howdah_quorum::Shutdown;
use tokio::time::timeout;

use super::staging::Mode;
use super::{Attempt, Upgrader, bundle, in_time, swap};
use crate::control::within_deadline;
use crate::postgres::{CHECKPOINT_DEADLINE, DEADLINE, datadir, sql};
use crate::storage::volume::sync;
use crate::{Layout, files};

impl Attempt<'_> {
    pub(super) async fn lead(&self) -> Result<()> {
        let coordinator = &self.upgrader.coordinator;
        coordinator.open(self.record);
        tokio::select! {
            result = coordinator.watch_standbys(self.patience()) => result,
            result = async { self.get_ready().await?; in_time(self.convert()).await } => result,
        }
    }

    /// Clients are served meanwhile.
    async fn get_ready(&self) -> Result<()> {
        let Upgrader { postgres, coordinator, .. } = self.upgrader;
        self.staging.check().await?;
        postgres.volume.with(sync).await?;
        timeout(CHECKPOINT_DEADLINE, sql::checkpoint(&postgres.layout)).await??;
        coordinator.await_standbys(UpgradeStep::Ready).await?;
        self.archive().await?;
        // With no API, nothing could decide the upgrade.
        let stored = within_deadline("read the record", postgres.control.read()).await;
        ensure!(stored.as_ref() == Some(self.record), "the leadership record has changed, or cannot be read");
        Ok(())
    }

    /// The old incarnation's backups must reach its last commit.
    async fn archive(&self) -> Result<()> {
        if self.staging.config.archive.is_none() {
            return Ok(());
        }
        let flushed =
            timeout(DEADLINE * 4, self.upgrader.handle.flush()).await.context("WAL is archived too slowly")?;
        flushed.map_err(|why| anyhow!("cannot archive WAL: {why}"))
    }

    async fn convert(&self) -> Result<()> {
        let Upgrader { postgres, coordinator, .. } = self.upgrader;
        coordinator.announce(UpgradeStep::Ready, None);
        if self.staging.config.archive.is_some() {
            self.shut_out_clients().await?;
            self.archive().await?;
        }
        self.halt().await?;
        self.upgrader.server.stop(Shutdown::Clean).await?;
        coordinator.announce(UpgradeStep::Stopped, Some(self.ending("shut down").await?));

        self.staging.pg_upgrade(Mode::Link).await?;
        let origin = Origin { succeeds: Some(self.record.archived_as().0.parse()?), ..Origin::default() };
        let (new, is_shared) = (self.staging.layout.clone(), self.record.voter_set.voters.len() > 1);
        let finish = move |old: &Layout| {
            files::replace(&new.data().join(Layout::ORIGIN_FILE), serde_json::to_vec(&origin)?)?;
            if is_shared {
                bundle::pack(&old.data(), &new.data(), &bundle::path(&new))?;
            }
            datadir::control(&new)?.as_deref().and_then(datadir::system_id).context("the new data has no control file")
        };
        let system_id = postgres.volume.with(finish).await?;
        coordinator.announce(UpgradeStep::Converted, None);
        postgres.volume.with(sync).await?;
        coordinator.await_standbys(UpgradeStep::Converted).await?;
        let upgraded = self.record.upgraded(system_id).context("no upgrade is under way")?;
        swap(&*postgres.control, self.record, &upgraded).await;
        Ok(())
    }
}
