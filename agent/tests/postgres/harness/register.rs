//! A control plane in memory.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use anyhow::{Result, bail, ensure};
use futures::StreamExt;
use futures::stream::BoxStream;
use howdah_agent::{Claim, ControlPlane, Endpoints, SecretData, SecretSource};
use howdah_contract::config::AgentConfig;
use howdah_crds::status::Role;
use howdah_quorum::{Epoch, Record, Requests, Serial, Verb};
use tokio::sync::watch;

pub const PASSWORDS: &str = "passwords";
pub const DRILLS: &str = "drills";

pub struct Register {
    pub record: watch::Sender<Record>,
    pub config: watch::Sender<AgentConfig>,
    /// The epoch and the number of the instance that takes writes.
    pub route: watch::Sender<Option<(Epoch, usize)>>,
    pub requests: Mutex<Requests>,
    /// The label of each instance's pod, by its number.
    pub roles: Mutex<BTreeMap<usize, Role>>,
    /// The count on each instance's claim.
    pub stops: Mutex<BTreeMap<usize, u64>>,
    /// And ConfigMaps.
    pub secrets: Mutex<BTreeMap<String, SecretData>>,
    pub down: AtomicBool,
}

/// One instance's view of the register.
pub struct Access(pub Arc<Register>, pub usize);

impl Access {
    fn reach(&self) -> Result<&Register> {
        ensure!(!self.0.down.load(Ordering::SeqCst), "the API is down");
        Ok(&self.0)
    }

    fn changes<T: Clone + Send + Sync + 'static>(&self, of: &watch::Sender<T>) -> BoxStream<'static, T> {
        let (mut receiver, register) = (of.subscribe(), self.0.clone());
        receiver.mark_changed();
        let values = futures::stream::unfold(receiver, |mut receiver| async {
            receiver.changed().await.ok()?;
            let value = receiver.borrow_and_update().clone();
            Some((value, receiver))
        });
        values.filter(move |_| std::future::ready(!register.down.load(Ordering::SeqCst))).boxed()
    }
}

#[tonic::async_trait]
impl SecretSource for Access {
    async fn secret(&self, name: &str) -> Result<Option<SecretData>> {
        Ok(self.reach()?.secrets.lock().unwrap().get(name).cloned())
    }
}

#[tonic::async_trait]
impl ControlPlane for Access {
    fn cluster(&self) -> String {
        self.0.config.borrow().identity.as_ref().map_or("test/db", |identity| &identity.name).to_owned()
    }

    async fn claim(&self) -> Result<Claim> {
        let stops = self.reach()?.stops.lock().unwrap().get(&self.1).copied().unwrap_or(0);
        Ok(Claim { uid: format!("volume-{}", self.1), stops })
    }

    async fn note_stops(&self, count: u64) -> Result<()> {
        self.reach()?.stops.lock().unwrap().insert(self.1, count);
        Ok(())
    }

    async fn read(&self) -> Result<Record> {
        Ok(self.reach()?.record.borrow().clone())
    }

    async fn swap(&self, from: Serial, to: &Record) -> Result<Option<Record>> {
        let mut refusal = None;
        self.reach()?.record.send_if_modified(|record| {
            if record.serial == from {
                *record = to.clone();
            } else {
                refusal = Some(record.clone());
            }
            refusal.is_none()
        });
        Ok(refusal)
    }

    async fn config_map(&self, name: &str) -> Result<Option<SecretData>> {
        self.secret(name).await
    }

    async fn passwords(&self) -> Result<SecretData> {
        Ok(self.secret(PASSWORDS).await?.unwrap_or_default())
    }

    async fn drills(&self) -> Result<SecretData> {
        Ok(self.secret(DRILLS).await?.unwrap_or_default())
    }

    async fn route(&self, _: Option<&str>, epoch: Epoch) -> Result<()> {
        self.reach()?.route.send_modify(|route| *route = (*route).max(Some((epoch, self.1))));
        Ok(())
    }

    /// The register's route has no endpoints.
    async fn mend_endpoints(&self, _: Option<&str>) -> Result<Endpoints> {
        Ok(Endpoints::Right)
    }

    async fn mark(&self, pod: &str, _: IpAddr, _: bool) -> Result<()> {
        bail!("{pod} is on loopback, which always answers")
    }

    async fn declare_silent(&self, _: Option<&str>, silent: &BTreeSet<IpAddr>, _: &BTreeSet<IpAddr>) -> Result<()> {
        ensure!(silent.is_empty(), "{silent:?} are on loopback, which always answers");
        Ok(())
    }

    async fn label(&self, role: Role) -> Result<()> {
        self.reach()?.roles.lock().unwrap().insert(self.1, role);
        Ok(())
    }

    /// The register asks for none.
    fn use_token(&self, _: String) {}

    async fn withdraw(&self, _: Option<&str>) -> Result<bool> {
        Ok(self.reach()?.route.send_if_modified(|route| route.take_if(|(_, n)| *n == self.1).is_some()))
    }

    async fn dismiss(&self, verb: Verb, _: &str) -> Result<()> {
        self.reach()?.requests.lock().unwrap().remove(&verb);
        Ok(())
    }

    fn records(&self) -> BoxStream<'static, (Record, Requests)> {
        let register = self.0.clone();
        self.changes(&self.0.record).map(move |record| (record, register.requests.lock().unwrap().clone())).boxed()
    }

    fn configs(&self) -> BoxStream<'static, AgentConfig> {
        self.changes(&self.0.config)
    }
}
