//! Tells poolers whether to send clients here, and lets them pause before postgres stops.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::stream::BoxStream;
use futures::{StreamExt, stream};
use howdah_proto::{Phase, SteerRequest, SteerResponse};
use tokio::sync::watch;
use tokio::time::timeout;
use tonic::{Status, Streaming};

use super::changes;
use super::server::Outlooks;
use crate::runner::client::Runner;

/// A transaction that is still open after this long is ended by the stop. All other clients of the pooler wait meanwhile.
const PATIENCE: Duration = Duration::from_secs(3);
const MOST_POOLERS: usize = 64;

#[derive(Clone, Default)]
pub struct Poolers {
    is_closing: watch::Sender<bool>,
    /// Whether this run of postgres has been offered to any.
    was_open: watch::Sender<bool>,
    /// Whether each is paused.
    connected: watch::Sender<BTreeMap<u64, bool>>,
}

/// Opens again if the stop is given up.
pub struct Closed<'a>(&'a Poolers, &'a Runner);

impl Drop for Closed<'_> {
    fn drop(&mut self) {
        if self.1.postgres_pid().is_some() {
            self.0.is_closing.send_replace(false);
        }
    }
}

struct Seat(Poolers, u64);

impl Drop for Seat {
    fn drop(&mut self) {
        self.0.connected.send_modify(|all| _ = all.remove(&self.1));
    }
}

impl Poolers {
    pub fn close<'a>(&'a self, runner: &'a Runner) -> Closed<'a> {
        self.is_closing.send_replace(true);
        Closed(self, runner)
    }

    pub async fn until_paused(&self) {
        let mut connected = self.connected.subscribe();
        let was_open = *self.was_open.borrow();
        if was_open && timeout(PATIENCE, connected.wait_for(|all| all.values().all(|paused| *paused))).await.is_err() {
            tracing::warn!("stopping although a pooler has not paused");
        }
    }

    /// For the next run of postgres.
    pub fn reopen(&self) {
        self.was_open.send_replace(false);
        self.is_closing.send_replace(false);
    }

    pub fn steer(
        &self,
        requests: Streaming<SteerRequest>,
        outlooks: Outlooks,
    ) -> Result<BoxStream<'static, Result<SteerResponse, Status>>, Status> {
        if self.connected.borrow().len() >= MOST_POOLERS {
            return Err(Status::resource_exhausted("too many poolers are connected"));
        }
        let seat = Seat(self.clone(), rand::random());
        let note = move |paused| seat.0.connected.send_modify(|all| _ = all.insert(seat.1, paused));
        note(false);
        let heard = requests.filter_map(move |request| {
            note(request.is_ok_and(|request| request.paused));
            std::future::ready(None)
        });
        let (poolers, woken) = (self.clone(), changes(outlooks.clone()).map(drop));
        let told = stream::select(woken, changes(self.is_closing.subscribe()).map(drop)).filter_map(move |()| {
            std::future::ready(outlooks.borrow().as_ref().map(|outlook| {
                let admits = matches!(outlook.status.phase(), Phase::Serving | Phase::Blocked);
                let open = admits && !*poolers.is_closing.borrow();
                poolers.was_open.send_if_modified(|was| open && !std::mem::replace(was, true));
                Ok(SteerResponse { open, epoch: outlook.report.record.as_ref().map_or(0, |record| record.epoch.0) })
            }))
        });
        Ok(stream::select(told, heard).boxed())
    }
}
