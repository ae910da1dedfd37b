//! Tells poolers whether to send clients here, and lets them pause before postgres stops.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::{self, BoxStream};
use howdah_crds::names;
use howdah_proto::{SteerRequest, SteerResponse};
use tokio::sync::watch;
use tokio::time::timeout;
use tonic::{Status, Streaming};

use super::contacts::{Contacts, Who};
use super::status::StatusWatch;
use crate::channel::changes;
use crate::runner::client::Runner;

/// A transaction that is still open after this long is ended by the stop. All other clients of the pooler wait meanwhile.
const PATIENCE: Duration = Duration::from_secs(3);
const MOST_POOLERS: usize = 64;

#[derive(Clone, Default)]
pub struct Poolers {
    is_closing: watch::Sender<bool>,
    /// Whether this run of postgres has been offered to any.
    was_open: watch::Sender<bool>,
    pub connected: watch::Sender<BTreeMap<u64, Connected>>,
    /// None until the agent has looked at `pg_hba.conf`.
    pub admission: watch::Sender<Option<Admission>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Connected {
    is_paused: bool,
    /// That of a pooler which applies the rules itself.
    pub address: Option<IpAddr>,
}

/// What `pg_hba.conf` has for poolers.
#[derive(Clone)]
pub struct Admission {
    pub addresses: BTreeSet<IpAddr>,
    /// The user's, once PostgreSQL has taken them.
    pub rules: Vec<String>,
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

struct Registration(Poolers, u64);

impl Drop for Registration {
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
        if was_open
            && timeout(PATIENCE, connected.wait_for(|all| all.values().all(|pooler| pooler.is_paused))).await.is_err()
        {
            tracing::warn!("stopping although a pooler has not paused");
        }
    }

    /// For the next run of postgres.
    pub fn reopen(&self) {
        self.was_open.send_replace(false);
        self.is_closing.send_replace(false);
    }

    pub fn note_rules(&self, rules: &[String]) {
        self.admission.send_if_modified(|known| {
            known
                .as_mut()
                .filter(|admission| admission.rules != rules)
                .map(|admission| admission.rules = rules.to_vec())
                .is_some()
        });
    }

    pub fn subscribe(
        &self,
        requests: Streaming<SteerRequest>,
        statuses: StatusWatch,
        contacts: Contacts,
    ) -> Result<BoxStream<'static, Result<SteerResponse, Status>>, Status> {
        if self.connected.borrow().len() >= MOST_POOLERS {
            return Err(Status::resource_exhausted("too many poolers are connected"));
        }
        let registration = Registration(self.clone(), rand::random());
        let id = registration.1;
        let heard = requests.filter_map(move |request| {
            if let Ok(SteerRequest { paused, address, pod }) = request {
                let connected = Connected { is_paused: paused, address: address.parse().ok() };
                registration
                    .0
                    .connected
                    .send_if_modified(|all| all.insert(registration.1, connected) != Some(connected));
                if let Some(address) = connected.address.filter(|_| names::is_object_name(&pod)) {
                    contacts.note(address, Who::Pooler(pod));
                }
            }
            std::future::ready(None)
        });
        let woken = stream::select_all([
            changes(statuses.clone()).map(drop).boxed(),
            changes(self.is_closing.subscribe()).map(drop).boxed(),
            changes(self.connected.subscribe()).map(drop).boxed(),
            changes(self.admission.subscribe()).map(drop).boxed(),
        ]);
        let poolers = self.clone();
        let told = woken.filter_map(move |()| std::future::ready(poolers.word(id, &statuses).map(Ok)));
        Ok(stream::select(told, heard).boxed())
    }

    /// A pooler hears of no primary before that would let it in.
    fn word(&self, id: u64, statuses: &StatusWatch) -> Option<SteerResponse> {
        let (pooler, agent) = (*self.connected.borrow().get(&id)?, statuses.borrow());
        let agent = agent.as_ref()?;
        let open = agent.admits_clients() && !*self.is_closing.borrow();
        let (mut hba, mut poolers) = (Vec::new(), Vec::new());
        if open {
            let is_admitted =
                |admission: &Admission| pooler.address.is_none_or(|address| admission.addresses.contains(&address));
            let Admission { addresses, rules } = self.admission.borrow().clone().filter(is_admitted)?;
            (hba, poolers) = (rules, addresses.iter().map(IpAddr::to_string).collect());
            self.was_open.send_if_modified(|was| !std::mem::replace(was, true));
        }
        Some(SteerResponse {
            open,
            epoch: agent.report.record.as_ref().map_or(0, |record| record.epoch.0),
            hba,
            poolers,
        })
    }
}
