//! Ends a node's connections to pods that are gone.
//!
//! A node that loses power resets nothing, and the clients' nodes go on sending its connections to it. Once a Service has
//! left such a pod, the resetter deletes their conntrack entries, and has each client send an ACK. That reaches another
//! pod, whose kernel knows no such connection and resets it.
//!
//! The resetter itself never forges a reset. A connection that the Service still leads to its server goes on.

mod conntrack;
mod packets;
mod routes;
mod sweep;

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::stream::{BoxStream, select_all};
use futures::{Stream, StreamExt};
use howdah_crds::names::CLUSTER_LABEL;
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::api::{ApiResource, DynamicObject};
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client};
use tokio::time::{Instant, sleep, sleep_until};

use self::conntrack::Family;
use self::routes::Routes;
use self::sweep::{Gone, Step, Sweep};

const HEADLESS_LABEL: &str = "service.kubernetes.io/headless";
/// The server ends each watch after this long, so that one on a dead connection stands out by its silence.
const WATCH_SECONDS: u32 = 30;
const REWATCH: Duration = Duration::from_secs(1);
/// It bounds the memory that a list takes.
const PAGE_SIZE: u32 = 50;

/// Each scope is a namespace, or None for all of them.
pub async fn run(scopes: Vec<Option<&str>>) -> Result<Infallible> {
    conntrack::flows(Family::V4).context("cannot read the conntrack table, which takes the capability NET_ADMIN")?;
    packets::raw_socket(Family::V4).context("cannot open a raw socket, which takes the capability NET_RAW")?;
    let mut config = kube::Config::infer().await?;
    config.read_timeout = Some(Duration::from_secs(WATCH_SECONDS.into()) + REWATCH * 5);
    let client = Client::try_from(config)?;
    let mut routes: Vec<Routes> = scopes.iter().map(|_| Routes::default()).collect();
    let watches = |resource| select_all(scopes.iter().copied().enumerate().map(|it| watch(&client, &resource, it)));
    let mut services = watches(ApiResource::erase::<Service>(&()));
    let mut slices = watches(ApiResource::erase::<EndpointSlice>(&()));
    let mut node = Node::default();
    let mut due = None;
    tracing::info!("the resetter is running");
    loop {
        let is_news = tokio::select! {
            Some((index, event)) = services.next() => routes[index].note_service(event),
            Some((index, event)) = slices.next() => routes[index].note_slice(event),
            () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {
                due = node.sweep().map(|pause| Instant::now() + pause);
                false
            }
        };
        if is_news && node.follow(routes.iter().flat_map(Routes::gone).collect()) {
            due = Some(Instant::now());
        }
    }
}

/// The objects stay JSON, since the code of their types would be most of this program's memory.
fn watch(
    client: &Client,
    resource: &ApiResource,
    (index, namespace): (usize, Option<&str>),
) -> BoxStream<'static, (usize, Event<DynamicObject>)> {
    let all = || Api::all_with(client.clone(), resource);
    let api = namespace.map_or_else(all, |name| Api::namespaced_with(client.clone(), name, resource));
    let labels = format!("{CLUSTER_LABEL},!{HEADLESS_LABEL}");
    let config = watcher::Config::default().labels(&labels).page_size(PAGE_SIZE).timeout(WATCH_SECONDS);
    persistently(watcher::watcher(api, config)).map(move |event| (index, event)).boxed()
}

/// A growing backoff would leave a node blind for a failover that follows an outage of the API.
fn persistently<T>(events: impl Stream<Item = watcher::Result<T>>) -> impl Stream<Item = T> {
    events.filter_map(async |event| {
        if let Err(error) = &event {
            tracing::warn!("cannot watch the Services: {error}");
            sleep(REWATCH).await;
        }
        event.ok()
    })
}

/// Its maps are by the address of a Service.
#[derive(Default)]
struct Node {
    gone: BTreeMap<IpAddr, Gone>,
    sweeps: BTreeMap<IpAddr, Sweep>,
    /// They stay open until the next round has seen where they lead.
    probes: Vec<std::os::fd::OwnedFd>,
}

impl Node {
    /// Returns whether a Service has moved, or is new to this process.
    fn follow(&mut self, gone: BTreeMap<IpAddr, Gone>) -> bool {
        let mut has_moved = false;
        self.sweeps.retain(|service, _| gone.contains_key(service));
        for (service, pods) in gone.iter().filter(|(service, pods)| self.gone.get(service) != Some(pods)) {
            self.sweeps.insert(*service, Sweep::new(pods.clone(), Instant::now().into_std()));
            has_moved = true;
        }
        self.gone = gone;
        has_moved
    }

    /// One round for every Service that has lately moved. Returns the pause until the next, if there is to be one.
    fn sweep(&mut self) -> Option<Duration> {
        let mut by_service = BTreeMap::<_, Vec<_>>::new();
        for family in BTreeSet::from_iter(self.sweeps.keys().map(|service| Family::of(*service))) {
            match conntrack::flows(family) {
                Ok(flows) => flows.into_iter().for_each(|flow| by_service.entry(flow.service).or_default().push(flow)),
                Err(error) => tracing::warn!("cannot read the conntrack table: {error:#}"),
            }
        }
        self.probes.clear();
        let now = Instant::now().into_std();
        for (service, sweep) in &mut self.sweeps {
            let steps = sweep.round(by_service.get(service).map_or(&[], Vec::as_slice), now);
            let connections = steps.iter().filter(|step| matches!(step, Step::Forget(_))).count();
            let failures = steps.into_iter().filter_map(|step| {
                let done = match step {
                    Step::Probe => packets::begin_connecting(*service).map(|probe| self.probes.push(probe)),
                    Step::Forget(flow) => conntrack::delete(&flow),
                    Step::Challenge(flow) => packets::challenge(&flow),
                };
                done.err()
            });
            if let Some(error) = failures.reduce(|first, _| first) {
                tracing::warn!(%service, "cannot end a connection to a pod that is gone: {error:#}");
            } else if connections > 0 {
                tracing::info!(%service, connections, "ended connections to a pod that is gone");
            }
        }
        self.sweeps.retain(|_, sweep| sweep.pause(now).is_some());
        self.sweeps.values().filter_map(|sweep| sweep.pause(now)).min()
    }
}
