//! How a Job finds the cluster's agents, and what it asks of them.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use futures::future::join_all;
use howdah_contract::pod::AGENT_PORT;
use howdah_proto::agent_client::AgentClient;
use howdah_proto::{CheckpointRequest, FlushRequest, Phase, StatusRequest, StatusResponse, SurveyRequest};
use howdah_quorum::{Incarnation, Lsn, Record};
use tokio::time::timeout;
use tonic::transport::Channel;

use crate::clients::peers;
use crate::secrets::Secrets;

const BRIEFLY: Duration = Duration::from_secs(5);
/// A flush waits for a backlog of WAL, and a checkpoint for the disk.
const PATIENTLY: Duration = Duration::from_secs(3600);

pub struct Agent {
    pub ip: IpAddr,
    pub status: StatusResponse,
    pub record: Record,
    client: AgentClient<Channel>,
}

/// The agents that answer and know the record, in the order of their names.
pub struct Agents(Vec<Agent>);

impl Agents {
    pub async fn find(hosts: &[String], secrets: &Secrets) -> Self {
        let mut ips = BTreeSet::new();
        for host in hosts {
            let found = timeout(BRIEFLY, tokio::net::lookup_host((host.as_str(), AGENT_PORT))).await;
            ips.extend(found.into_iter().flatten().flatten().map(|address| address.ip()));
        }
        let greet = async |ip| {
            let endpoint = peers::endpoint(ip, secrets)?.http2_keep_alive_interval(BRIEFLY);
            let mut client = AgentClient::new(endpoint.keep_alive_timeout(BRIEFLY * 2).connect().await?);
            let status = client.status(StatusRequest {}).await?.into_inner();
            anyhow::Ok(Agent { ip, record: Record::from_json(&status.record)?, status, client })
        };
        let answers = join_all(ips.into_iter().map(|ip| timeout(BRIEFLY, greet(ip)))).await;
        let mut agents: Vec<Agent> = answers.into_iter().flatten().flatten().collect();
        agents.sort_by(|a, b| a.status.instance.cmp(&b.status.instance));
        Self(agents)
    }

    fn current(&self) -> impl Iterator<Item = &Agent> {
        let epoch = self.0.iter().map(|agent| agent.record.epoch).max();
        self.0.iter().filter(move |agent| Some(agent.record.epoch) == epoch)
    }

    /// None if no agent answers.
    pub fn incarnation(&self) -> Option<&Incarnation> {
        self.current().next().map(|agent| agent.record.archived_as())
    }

    /// The one that takes writes.
    pub fn primary(&self) -> Option<&Agent> {
        self.current().find(|agent| agent.status.phase() == Phase::Serving)
    }

    pub fn serving(&self) -> Result<&Agent> {
        self.primary().context("the cluster has no primary that takes writes. See its condition Ready")
    }

    /// Those that stream within the lag limit.
    pub fn standbys(&self) -> impl Iterator<Item = &Agent> {
        self.current().filter(|agent| agent.status.phase() == Phase::Streaming && agent.status.ready)
    }
}

impl Agent {
    /// Returns once the repository holds every commit so far.
    pub async fn flush(&self) -> Result<()> {
        answer(PATIENTLY, self.client.clone().flush(FlushRequest {})).await.map(drop).context("cannot archive WAL")
    }

    pub async fn checkpoint(&self) -> Result<Lsn> {
        let answer = answer(PATIENTLY, self.client.clone().checkpoint(CheckpointRequest {})).await;
        Ok(Lsn(answer.context("cannot make a checkpoint")?.lsn))
    }

    pub async fn refresh_catalog(&self) -> Result<()> {
        answer(BRIEFLY, self.client.clone().survey(SurveyRequest {})).await.map(drop)
    }
}

async fn answer<T>(
    deadline: Duration,
    call: impl Future<Output = Result<tonic::Response<T>, tonic::Status>>,
) -> Result<T> {
    let response = timeout(deadline, call).await.context("the primary's agent did not answer in time")?;
    Ok(response.map_err(|status| anyhow!("{}", status.message()))?.into_inner())
}
