//! Asks a cluster's agents how they are.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use futures::future::join_all;
use howdah_contract::pod::{AGENT_PORT, PEER_NAME, secret};
use howdah_crds::names;
use howdah_crds::status::Phase;
use howdah_planner::decide::final_flush;
use howdah_planner::model::answer::Answer;
use howdah_planner::model::instance::Instance;
use howdah_planner::model::kind::Kind;
use howdah_planner::model::snapshot::Snapshot;
use howdah_planner::model::stored::{SecretData, Stored};
use howdah_planner::model::view::View;
use howdah_planner::status::requeue;
use howdah_proto::agent_client::AgentClient;
use howdah_proto::{self as proto, FlushRequest, StatusRequest, StatusResponse};
use howdah_quorum::{Epoch, MemberId, Record, RecordError, Returned};
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity};

use super::cache::Cache;
use crate::queue::ClusterId;

const FLUSH_DEADLINE: Duration = Duration::from_secs(20);
const POLL_DEADLINE: Duration = Duration::from_secs(2);

/// What a cluster's primary said at the last pass. Trouble with a standby shows in its pod or in the record.
#[derive(Clone)]
pub enum Sighting {
    Primary { instance: String, address: String, answer: Box<Answer> },
    Hibernating,
    Unknown,
}

impl Sighting {
    pub fn of(view: &View) -> Self {
        let primary = view.instances.primary().and_then(|primary| {
            let (address, answer) = (primary.address()?.to_owned(), primary.answer?.clone().into());
            Some(Self::Primary { instance: primary.name.clone(), address, answer })
        });
        primary.unwrap_or(if final_flush::hibernates(view) { Self::Hibernating } else { Self::Unknown })
    }
}

pub async fn says_the_same(cache: &Cache, cluster: &ClusterId, sighting: Option<Sighting>) -> bool {
    let Some(Sighting::Primary { instance, address, answer }) = &sighting else {
        return matches!(sighting, Some(Sighting::Hibernating));
    };
    let key = Kind::Secret.named(names::certificate_secret(&cluster.name));
    let files = cache.get(&cluster.namespace, &key).map(|secret| Stored(&secret).secret_data()).unwrap_or_default();
    let asking = tokio::time::timeout(POLL_DEADLINE, ask(&files, instance, address));
    matches!(asking.await, Ok(Ok(new)) if new == **answer)
}

/// Leaves out those that do not answer in time.
pub async fn ask_all(
    snapshot: &Snapshot,
    instances: &[Instance<'_>],
    epoch: Option<Epoch>,
) -> BTreeMap<String, Answer> {
    let files = snapshot.secret(names::certificate_secret(&snapshot.name));
    let answers = instances.iter().map(async |instance| {
        let patience = requeue::patience(&snapshot.status, instance, epoch);
        let asking = tokio::time::timeout(patience, ask(&files, &instance.name, instance.address()?));
        let answer = asking.await.context("no answer in time").flatten();
        let answer = answer.inspect_err(|error| tracing::debug!(instance = instance.name, "silent: {error:#}"));
        Some((instance.name.clone(), answer.ok()?))
    });
    join_all(answers).await.into_iter().flatten().collect()
}

pub async fn flush(snapshot: &Snapshot, address: &str) -> Result<()> {
    let files = snapshot.secret(names::certificate_secret(&snapshot.name));
    let flushing = async { anyhow::Ok(connect(&files, address).await?.flush(FlushRequest::default()).await?) };
    tokio::time::timeout(FLUSH_DEADLINE, flushing).await.context("no answer in time")?.map(drop)
}

pub async fn give_token(snapshot: &Snapshot, address: &str, token: String) -> Result<()> {
    let (files, request) =
        (snapshot.secret(names::certificate_secret(&snapshot.name)), proto::UseTokenRequest { token });
    let giving = async { anyhow::Ok(connect(&files, address).await?.use_token(request).await?) };
    tokio::time::timeout(POLL_DEADLINE, giving).await.context("no answer in time")?.map(drop)
}

async fn connect(files: &SecretData, address: &str) -> Result<AgentClient<Channel>> {
    let file = |name| files.get(name).with_context(|| format!("there is no {name} yet"));
    let tls = ClientTlsConfig::new()
        .domain_name(PEER_NAME)
        .ca_certificate(Certificate::from_pem(file(secret::CA_CERT)?))
        .identity(Identity::from_pem(file(secret::PEER_CERT)?, file(secret::PEER_KEY)?));
    let address = SocketAddr::new(address.parse()?, AGENT_PORT);
    let channel = Endpoint::from_shared(format!("https://{address}"))?.tls_config(tls)?.connect().await?;
    Ok(AgentClient::new(channel))
}

async fn ask(files: &SecretData, instance: &str, address: &str) -> Result<Answer> {
    let response = connect(files, address).await?.status(StatusRequest::default()).await?.into_inner();
    ensure!(response.instance == instance, "the address now belongs to {}", response.instance);
    Ok(answer(response))
}

fn answer(response: StatusResponse) -> Answer {
    let record = Record::from_json(&response.record);
    Answer {
        member: response.member_id.parse().ok(),
        has_data: response.has_data,
        returned: response.returned.map(|returned| Returned { former: returned.former_id.map(MemberId) }),
        record_is_newer: matches!(record, Err(RecordError::Newer(_))),
        record: record.ok(),
        phase: match response.phase() {
            proto::Phase::Unspecified | proto::Phase::Waiting => Phase::Waiting,
            proto::Phase::Initializing => Phase::Initializing,
            proto::Phase::Cloning => Phase::Cloning,
            proto::Phase::Rewinding => Phase::Rewinding,
            proto::Phase::Detached => Phase::Detached,
            proto::Phase::Streaming => Phase::Streaming,
            proto::Phase::Opening => Phase::Opening,
            proto::Phase::Serving => Phase::Serving,
            proto::Phase::Blocked => Phase::Blocked,
            proto::Phase::Stopping => Phase::Stopping,
            proto::Phase::Upgrading => Phase::Upgrading,
        },
        ready: response.ready,
        final_flush: response.final_flush,
        exhausted_connections: response.exhausted_connections,
        problem: response.problem,
        logical_slots: response.logical_slots,
        archive: response.archive,
        detached: response.detached.map(|detached| detached.sentences),
        loaded: response.loaded,
        data_version: response.data_version,
        upgrade_task: response.upgrade_task,
        provisioned: response.provisioned,
        volumes: response.volumes,
        source_trouble: Some(response.source_trouble).filter(|trouble| !trouble.is_empty()),
        progress: Some(response.progress).filter(|progress| !progress.is_empty()),
        postgres_version: Some(response.postgres_version).filter(|version| !version.is_empty()),
    }
}
