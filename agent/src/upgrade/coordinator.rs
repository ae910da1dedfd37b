//! Where the primary and its standbys tell each other how far they are.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, bail};
use futures::StreamExt;
use futures::stream::BoxStream;
use howdah_proto::{BundleResponse, UpgradeRequest, UpgradeResponse, UpgradeStep};
use howdah_quorum::{Incarnation, Member, MemberId, Record};
use tokio::io::AsyncReadExt;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tonic::Status;

use super::{Ending, bundle, staging};
use crate::Layout;

const HEARTBEAT: Duration = Duration::from_millis(500);
const CHUNK_BYTES: usize = 256 << 10;

#[derive(Clone, Default)]
pub struct Coordinator(watch::Sender<State>);

#[derive(Default)]
struct State {
    into: Option<Incarnation>,
    primary: UpgradeResponse,
    standbys: BTreeMap<MemberId, Standby>,
}

struct Standby {
    member: Member,
    reached: UpgradeStep,
    heard: Instant,
}

impl State {
    fn is_about(&self, incarnation: &str) -> bool {
        self.into.as_ref().is_some_and(|into| into.0 == incarnation)
    }
}

impl Coordinator {
    pub(super) fn open(&self, record: &Record) {
        let standby = |member: &Member| {
            (member.id, Standby { member: member.clone(), reached: UpgradeStep::Unspecified, heard: Instant::now() })
        };
        let standbys =
            record.voter_set.voters.iter().filter(|voter| !record.is_led_by(voter.id)).map(standby).collect();
        self.0.send_replace(State { into: record.upgrading_into().cloned(), standbys, ..State::default() });
    }

    pub(super) fn announce(&self, step: UpgradeStep, ending: Option<Ending>) {
        tracing::info!(?step, "reached a step of the major upgrade");
        self.0.send_modify(|State { primary, .. }| {
            primary.set_reached(step);
            if let Some(Ending { checkpoint, control }) = ending {
                (primary.checkpoint_lsn, primary.control) = (checkpoint.0, control);
            }
        });
    }

    pub(super) async fn await_standbys(&self, step: UpgradeStep) -> Result<()> {
        Ok(self
            .0
            .subscribe()
            .wait_for(|state| state.standbys.values().all(|standby| standby.reached >= step))
            .await
            .map(drop)?)
    }

    /// Fails when a standby has been silent for this long.
    pub(super) async fn watch_standbys(&self, patience: Duration) -> Result<()> {
        loop {
            if let Some(silent) = self.0.borrow().standbys.values().find(|standby| standby.heard.elapsed() > patience) {
                bail!("{} does not answer", silent.member.instance);
            }
            sleep(HEARTBEAT).await;
        }
    }

    pub async fn exchange(&self, request: UpgradeRequest) -> UpgradeResponse {
        self.0.send_modify(|state| {
            let is_current = state.is_about(&request.incarnation);
            if is_current && let Some(standby) = state.standbys.get_mut(&MemberId(request.member_id)) {
                (standby.reached, standby.heard) = (standby.reached.max(request.reached()), Instant::now());
            }
        });
        let mut states = self.0.subscribe();
        let is_news = |state: &State| state.is_about(&request.incarnation) && state.primary.reached() > request.known();
        let _heartbeat = timeout(HEARTBEAT, async { states.wait_for(is_news).await.map(drop) }).await;
        let state = states.borrow();
        if state.is_about(&request.incarnation) { state.primary.clone() } else { UpgradeResponse::default() }
    }

    pub async fn bundle(
        &self,
        layout: &Layout,
        incarnation: &str,
    ) -> Result<BoxStream<'static, Result<BundleResponse, Status>>, Status> {
        let is_made = |state: &State| state.is_about(incarnation) && state.primary.reached() == UpgradeStep::Converted;
        if !is_made(&self.0.borrow()) {
            return Err(Status::failed_precondition("this instance has no bundle for that upgrade"));
        }
        let file = tokio::fs::File::open(bundle::path(&staging::layout(layout))).await?;
        let chunks = futures::stream::try_unfold(file, async |mut file| {
            let mut data = Vec::with_capacity(CHUNK_BYTES);
            Ok((file.read_buf(&mut data).await? > 0).then_some((BundleResponse { data }, file)))
        });
        Ok(chunks.boxed())
    }
}
