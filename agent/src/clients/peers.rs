//! Keeps a stream of reports open from every other instance.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use howdah_contract::pod::AGENT_PORT;
use howdah_proto::ReportsRequest;
use howdah_proto::agent_client::AgentClient;
use howdah_quorum::{Instance, Lsn, Record, Report};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tonic::Streaming;
use tonic::transport::Endpoint;

use super::wire;
use crate::Pod;
use crate::config::Configuration;
use crate::secrets::Secrets;

const DIAL_DEADLINE: Duration = Duration::from_secs(3);
const REDIAL: Duration = Duration::from_millis(300);
/// More than any cluster has instances.
const MOST_ADDRESSES: usize = 64;

/// Where each peer last said it was. DNS may lag behind a new pod, or be down with the node that failed.
#[derive(Clone, Default)]
pub struct Addresses(watch::Sender<BTreeMap<Instance, IpAddr>>);

impl Addresses {
    pub fn of(&self, instance: &Instance) -> Option<IpAddr> {
        self.0.borrow().get(instance).copied()
    }

    pub fn announce(&self, instance: Instance, ip: IpAddr) {
        self.0.send_modify(|addresses| {
            if addresses.len() < MOST_ADDRESSES || addresses.contains_key(&instance) {
                addresses.insert(instance, ip);
            }
        });
    }
}

pub fn endpoint(ip: IpAddr, secrets: &Secrets) -> Result<Endpoint> {
    let endpoint = Endpoint::from_shared(format!("https://{}", SocketAddr::new(ip, AGENT_PORT)))?;
    Ok(endpoint.tls_config(secrets.grpc_client())?)
}

pub async fn listen(
    pod: Pod,
    cluster: String,
    mut configuration: watch::Receiver<Configuration>,
    secrets: watch::Receiver<Arc<Secrets>>,
    addresses: Addresses,
    heard: mpsc::Sender<Report>,
    archived: watch::Sender<Option<Lsn>>,
) {
    loop {
        let Configuration { latest, policy, .. } = configuration.borrow_and_update().clone();
        let mut links = JoinSet::new();
        for (name, host) in latest.instances.iter().filter(|(name, _)| **name != pod.instance.0) {
            let (peer, host, silence) = (name.as_str().into(), host.clone(), policy.after);
            let (secrets, addresses, archived) = (secrets.clone(), addresses.clone(), archived.clone());
            let link =
                Link { pod: pod.clone(), cluster: cluster.clone(), peer, host, silence, secrets, addresses, archived };
            links.spawn(link.keep(heard.clone()));
        }
        let differs =
            |now: &Configuration| now.latest.instances != latest.instances || now.policy.after != policy.after;
        if configuration.wait_for(differs).await.is_err() {
            return;
        }
    }
}

struct Link {
    pod: Pod,
    cluster: String,
    peer: Instance,
    host: String,
    /// A stream that is silent for this long is taken for dead.
    silence: Duration,
    secrets: watch::Receiver<Arc<Secrets>>,
    addresses: Addresses,
    /// How far the primary says that it has archived.
    archived: watch::Sender<Option<Lsn>>,
}

type Opened = (Report, Streaming<howdah_proto::Report>);

impl Link {
    async fn keep(self, heard: mpsc::Sender<Report>) {
        loop {
            let (mut report, mut stream) = tokio::select! {
                opened = self.dial_announced() => opened,
                opened = self.dial_by_name() => opened,
            };
            tracing::info!(peer = %self.peer, address = %report.address, "hearing from a peer");
            let error = loop {
                let last = report.record.clone();
                if heard.send(report).await.is_err() {
                    return;
                }
                match self.next(&mut stream, last).await {
                    Ok(next) => report = next,
                    Err(error) => break error,
                }
            };
            tracing::info!(peer = %self.peer, "lost a peer: {error}");
            sleep(REDIAL / 10).await;
        }
    }

    async fn dial_announced(&self) -> Opened {
        let mut addresses = self.addresses.0.subscribe();
        loop {
            let known = addresses.borrow_and_update().get(&self.peer).copied();
            let attempt = async {
                let opened = self.open(known?).await;
                if opened.is_none() {
                    sleep(REDIAL).await;
                }
                Some(opened)
            };
            tokio::select! {
                Some(opened) = attempt => if let Some(opened) = opened { return opened },
                _ = addresses.wait_for(|addresses| addresses.get(&self.peer).copied() != known) => {}
            }
        }
    }

    /// A lookup blocks a thread and cannot be cancelled, so one ends, by the resolver's own deadline, before the next.
    async fn dial_by_name(&self) -> Opened {
        if self.addresses.0.borrow().contains_key(&self.peer) {
            sleep(REDIAL).await;
        }
        loop {
            for address in tokio::net::lookup_host((self.host.as_str(), AGENT_PORT)).await.into_iter().flatten() {
                if let Some(opened) = self.open(address.ip()).await {
                    return opened;
                }
            }
            sleep(REDIAL).await;
        }
    }

    async fn open(&self, ip: IpAddr) -> Option<Opened> {
        let open = async {
            let endpoint = endpoint(ip, &self.secrets.borrow())?;
            let (instance, address) = (self.pod.instance.to_string(), self.pod.ip.to_string());
            let request = ReportsRequest { instance, address, cluster: self.cluster.clone() };
            let mut stream = AgentClient::new(endpoint.connect().await?).reports(request).await?.into_inner();
            anyhow::Ok((self.next(&mut stream, None).await?, stream))
        };
        let opened = timeout(DIAL_DEADLINE, open).await.map_err(Into::into).flatten();
        let opened =
            opened.map_err(|error| tracing::debug!(peer = %self.peer, %ip, "cannot reach a peer: {error:#}")).ok()?;
        self.addresses.announce(self.peer.clone(), ip);
        Some(opened)
    }

    async fn next(&self, stream: &mut Streaming<howdah_proto::Report>, last: Option<Record>) -> Result<Report> {
        let message = timeout(self.silence, stream.message()).await.context("it went silent")?;
        let message = message.ok().flatten().context("it hung up")?;
        let archived = message.archived_lsn.map(Lsn);
        let report = wire::decode(message, last)?;
        ensure!(report.instance == self.peer, "its address now belongs to {}", report.instance);
        self.archived.send_if_modified(|known| archived.is_some() && std::mem::replace(known, archived) != archived);
        Ok(report)
    }
}
