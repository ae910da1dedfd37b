//! Keeps a stream open to every agent of the cluster.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use howdah_contract::pod::AGENT_PORT;
use howdah_proto::agent_client::AgentClient;
use howdah_proto::{SteerRequest, SteerResponse};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use crate::channel::changes;
use crate::clients::peers;
use crate::secrets::Secrets;

const LOOKUP_PERIOD: Duration = Duration::from_secs(1);
const REDIAL: Duration = Duration::from_millis(200);
/// An agent speaks at least every second.
const SILENCE: Duration = Duration::from_secs(5);
const MOST_AGENTS: usize = 32;

/// The last word of each agent that is connected.
pub type Words = BTreeMap<IpAddr, SteerResponse>;

pub async fn keep(
    hosts: Vec<String>,
    secrets: watch::Receiver<Arc<Secrets>>,
    told: watch::Receiver<SteerRequest>,
    words: watch::Sender<Words>,
) -> Result<Infallible> {
    let (mut links, mut linked) = (JoinSet::new(), BTreeSet::new());
    loop {
        while let Some(ended) = links.try_join_next() {
            linked.remove(&ended?);
        }
        // A lookup ends by the resolver's own deadline. The links that there are do not depend on it.
        let lookups = hosts.iter().map(|host| tokio::net::lookup_host((host.as_str(), AGENT_PORT)));
        for address in futures::future::join_all(lookups).await.into_iter().flatten().flatten() {
            if linked.len() < MOST_AGENTS && linked.insert(address.ip()) {
                links.spawn(link(address.ip(), secrets.clone(), told.clone(), words.clone()));
            }
        }
        sleep(LOOKUP_PERIOD).await;
    }
}

/// Ends once the agent has been out of reach for a while.
async fn link(
    ip: IpAddr,
    secrets: watch::Receiver<Arc<Secrets>>,
    told: watch::Receiver<SteerRequest>,
    words: watch::Sender<Words>,
) -> IpAddr {
    let mut heard_at = Instant::now();
    while heard_at.elapsed() < SILENCE * 6 {
        let secrets = secrets.borrow().clone();
        let Err(error) = listen(ip, &secrets, told.clone(), &words).await;
        if words.send_if_modified(|words| words.remove(&ip).is_some()) {
            tracing::info!(%ip, "lost an agent: {error}");
            heard_at = Instant::now();
        }
        sleep(REDIAL).await;
    }
    ip
}

async fn listen(
    ip: IpAddr,
    secrets: &Secrets,
    mut told: watch::Receiver<SteerRequest>,
    words: &watch::Sender<Words>,
) -> Result<std::convert::Infallible> {
    // By an answer to each word, the agent knows that this pod's node is alive.
    let answers = watch::Sender::new(told.borrow_and_update().clone());
    let open = async {
        let mut client = AgentClient::new(peers::endpoint(ip, secrets)?.connect().await?);
        anyhow::Ok(client.steer(changes(answers.subscribe())).await?.into_inner())
    };
    let mut stream = timeout(SILENCE, open).await??;
    loop {
        tokio::select! {
            changed = told.changed() => changed?,
            word = timeout(SILENCE, stream.message()) => {
                let word = word.context("it went silent")??.context("it hung up")?;
                words.send_if_modified(|words| words.insert(ip, word.clone()) != Some(word));
            }
        }
        answers.send_replace(told.borrow_and_update().clone());
    }
}
