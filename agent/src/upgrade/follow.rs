//! A standby's part in a major upgrade.

use std::future::pending;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use howdah_proto::agent_client::AgentClient;
use howdah_proto::{BundleRequest, UpgradeRequest, UpgradeResponse, UpgradeStep};
use howdah_quorum::{Lsn, MemberId, Shutdown, StartAs};
use tokio::io::AsyncWriteExt;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tonic::transport::Channel;

use super::{Attempt, Upgrader, bundle, in_time};
use crate::Layout;
use crate::clients::peers;
use crate::postgres::{CHECKPOINT_DEADLINE, datadir, sql};
use crate::storage::volume::sync;

const REPLAY_DEADLINE: Duration = Duration::from_secs(30);

/// A standby's end of the [coordinator](super::coordinator).
struct Link {
    client: AgentClient<Channel>,
    own: watch::Sender<UpgradeStep>,
    primary: watch::Sender<UpgradeResponse>,
}

impl Link {
    async fn await_primary(&self, step: UpgradeStep) -> Result<UpgradeResponse> {
        Ok(self.primary.subscribe().wait_for(|progress| progress.reached() >= step).await?.clone())
    }
}

impl Attempt<'_> {
    /// Ends only with a failure. The record tells of success.
    pub(super) async fn follow(&self, id: MemberId) -> Result<()> {
        let Upgrader { postgres, addresses, .. } = self.upgrader;
        let primary = &self.record.primary.as_ref().context("there is no primary")?.instance;
        let address = addresses.of(primary).context("the primary's address is not known")?;
        let channel = peers::endpoint(address, &postgres.secrets.borrow())?.connect_lazy();
        let link = Link { client: AgentClient::new(channel), own: Default::default(), primary: Default::default() };
        let work = async {
            let prepare = async {
                self.staging.check_room().await?;
                sql::checkpoint(&postgres.layout).await
            };
            timeout(CHECKPOINT_DEADLINE, prepare).await??;
            link.own.send_replace(UpgradeStep::Ready);
            link.await_primary(UpgradeStep::Ready).await?;
            in_time(self.convert_copy(&link)).await
        };
        tokio::select! {
            result = self.converse(&link, id) => result.map_err(|_| anyhow!("the primary {primary} does not answer")),
            result = work => result,
        }
    }

    async fn converse(&self, link: &Link, id: MemberId) -> Result<()> {
        let (mut client, mut own) = (link.client.clone(), link.own.subscribe());
        loop {
            let (reached, known) = ((*own.borrow_and_update()).into(), link.primary.borrow().reached);
            let request = UpgradeRequest { incarnation: self.into.to_string(), member_id: id.0, reached, known };
            tokio::select! {
                answer = timeout(self.patience(), client.upgrade(request)) => drop(link.primary.send_replace(answer??.into_inner())),
                changed = own.changed() => changed?,
            }
        }
    }

    async fn convert_copy(&self, link: &Link) -> Result<()> {
        let postgres = &self.upgrader.postgres;
        self.halt().await?;
        // A reader could hold up replay.
        self.shut_out_clients().await?;
        let stopped = link.await_primary(UpgradeStep::Stopped).await?;
        let replayed = timeout(REPLAY_DEADLINE, replay_past(&postgres.layout, Lsn(stopped.checkpoint_lsn))).await;
        replayed.context("it has not replayed all of the primary's WAL")??;
        self.upgrader.server.stop(Shutdown::Clean).await?;
        // With less, it would stream on happily, and lack rows.
        let own = self.ending("shut down in recovery").await?.control;
        ensure!(own == stopped.control, "its data ends at {own}, and the primary's at {}", stopped.control);

        link.await_primary(UpgradeStep::Converted).await?;
        self.fetch_bundle(link).await?;
        let new = self.staging.layout.clone();
        let unpack = move |old: &Layout| {
            bundle::unpack(&bundle::path(&new), &old.data(), &new.data())?;
            datadir::set_role(&new, StartAs::Standby)
        };
        postgres.volume.with(unpack).await?;
        self.staging.trial(async { Ok(()) }).await?;
        postgres.volume.with(sync).await?;
        link.own.send_replace(UpgradeStep::Converted);
        pending().await
    }

    async fn fetch_bundle(&self, link: &Link) -> Result<()> {
        let request = BundleRequest { incarnation: self.into.to_string() };
        let mut chunks = timeout(self.patience(), link.client.clone().bundle(request)).await??.into_inner();
        let mut file = tokio::fs::File::create(bundle::path(&self.staging.layout)).await?;
        while let Some(chunk) = timeout(self.patience(), chunks.message()).await?? {
            file.write_all(&chunk.data).await?;
        }
        Ok(file.flush().await?)
    }
}

async fn replay_past(layout: &Layout, checkpoint: Lsn) -> Result<()> {
    let client = sql::connect(layout).await?;
    sql::resume_replay(&client).await?;
    loop {
        let row = client.query_one("SELECT pg_last_wal_replay_lsn()::text", &[]).await?;
        if row.try_get::<_, &str>(0)?.parse::<Lsn>()? > checkpoint {
            return Ok(());
        }
        sleep(Duration::from_millis(20)).await;
    }
}
