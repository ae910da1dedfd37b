//! Wins, keeps and gives up the operator's Lease.

use std::cell::Cell;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1;
use kube::Api;
use kube::api::PostParams;
use tokio::time::{sleep, sleep_until, timeout, timeout_at};

use super::api::{Error, call};
use crate::election::{Candidate, LEASE, RENEWAL, TENURE};
use crate::queue::backoff::jittered;

const POLL: Duration = Duration::from_secs(2);
/// With the time that passes get to finish, this fits into the pod's grace period.
const FAREWELL: Duration = Duration::from_secs(2);

pub struct Lease<'a> {
    api: Api<v1::Lease>,
    candidate: Candidate,
    /// As this replica last wrote it, which saves a renewal its read.
    written: Option<v1::Lease>,
    has_joined: &'a Cell<bool>,
}

impl<'a> Lease<'a> {
    pub fn new(api: Api<v1::Lease>, identity: String, has_joined: &'a Cell<bool>) -> Self {
        Self { api, candidate: Candidate::new(identity), written: None, has_joined }
    }

    /// Returns once this replica leads, with the time from which its tenure counts.
    pub async fn win(&mut self) -> Instant {
        loop {
            let began = Instant::now();
            match self.acquire().await {
                Ok(true) => return began,
                Ok(false) => {}
                Err(error) if error.status().is_some_and(|status| status.code == 409) => {}
                Err(error) => tracing::warn!("cannot take part in the election for the Lease {LEASE}: {error}"),
            }
            sleep(jittered(POLL, rand::random())).await;
        }
    }

    /// Returns once it leads no longer.
    pub async fn keep(&mut self, mut renewed: Instant) {
        loop {
            sleep_until((renewed + RENEWAL).into()).await;
            match timeout_at((renewed + TENURE).into(), self.renew()).await {
                Ok(Some(time)) => renewed = time,
                Ok(None) | Err(_) => return,
            }
        }
    }

    async fn renew(&mut self) -> Option<Instant> {
        loop {
            let began = Instant::now();
            match self.acquire().await {
                Ok(leads) => return leads.then_some(began),
                Err(error) => tracing::warn!("cannot renew the Lease {LEASE}: {error}"),
            }
            sleep(jittered(POLL / 2, rand::random())).await;
        }
    }

    async fn acquire(&mut self) -> Result<bool, Error> {
        let stored = match self.written.take() {
            Some(lease) => Some(lease),
            None => call(self.api.get_opt(LEASE)).await?,
        };
        let (exists, params) = (stored.is_some(), PostParams::default());
        self.written = match self.candidate.acquire(stored, Instant::now(), Timestamp::now()) {
            Some(lease) if exists => Some(call(self.api.replace(LEASE, &params, &lease)).await?),
            Some(lease) => Some(call(self.api.create(&params, &lease)).await?),
            None => None,
        };
        self.has_joined.set(true);
        Ok(self.written.is_some())
    }

    /// If this fails, the others wait for the Lease to run out.
    pub async fn give_up(self) {
        let release = async {
            if let Some(lease) = self.api.get_opt(LEASE).await?.and_then(|lease| self.candidate.release(lease)) {
                self.api.replace(LEASE, &PostParams::default(), &lease).await?;
            }
            Ok(())
        };
        if let Err(error) = timeout(FAREWELL, release).await.unwrap_or(Err(Error::Timeout)) {
            tracing::warn!("cannot give up the Lease {LEASE}: {error}");
        }
    }
}
