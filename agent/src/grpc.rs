//! What the agent serves: gRPC over mutual TLS, and the probes of the kubelet and of load balancers.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::StreamExt;
use futures::stream::BoxStream;
use howdah_contract::pod;
use howdah_http::{Limits, StatusCode};
use howdah_proto::agent_server::{Agent, AgentServer};
use howdah_proto::{
    BundleRequest, BundleResponse, CheckpointRequest, CheckpointResponse, FlushRequest, FlushResponse, ListWalRequest,
    ListWalResponse, ReadWalRequest, ReadWalResponse, ReportsRequest, StatusRequest, StatusResponse, SteerRequest,
    SteerResponse, SurveyRequest, SurveyResponse, UpgradeRequest, UpgradeResponse, UseTokenRequest, UseTokenResponse,
};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::time::timeout;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status, Streaming};

use crate::archiving::{self, ArchiverHandle};
use crate::channel::changes;
use crate::clients::peers::Addresses;
use crate::clients::wire;
use crate::postgres::{CHECKPOINT_DEADLINE, sql};
use crate::secrets::Secrets;
use crate::state::contacts::Contacts;
use crate::state::poolers::Poolers;
use crate::state::status::{AgentStatus, StatusWatch};
use crate::upgrade::Coordinator;
use crate::{ControlPlane, Layout};

const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(30);
const PROBE_LIMITS: Limits = Limits { connections: 64, lifetime: Duration::from_secs(5) };

pub async fn serve(ip: IpAddr, mut secrets: watch::Receiver<Arc<Secrets>>, service: Service) -> Result<()> {
    let statuses = service.statuses.clone();
    let grpc = async {
        let mut incoming = TcpIncoming::from(crate::tcp::listen(ip, pod::AGENT_PORT)?).with_nodelay(Some(true));
        // Renewed certificates serve new connections. The open ones carry on.
        loop {
            let tls = secrets.borrow_and_update().grpc_server().timeout(HANDSHAKE_DEADLINE);
            let server = Server::builder().tls_config(tls)?.http2_keepalive_interval(Some(Duration::from_secs(30)));
            tokio::select! {
                result = server.serve_with_incoming(AgentServer::new(service.clone()), &mut incoming) => break anyhow::Ok(result?),
                changed = secrets.changed() => changed?,
            }
        }
    };
    let probe = async {
        let answer = move |request: howdah_http::Request| {
            let status = probe_status(request.uri().path(), statuses.borrow().as_ref());
            std::future::ready(howdah_http::text(status, ""))
        };
        let listener = TcpListener::bind((ip, pod::PROBE_PORT)).await?;
        std::io::Result::Ok(howdah_http::serve(listener, PROBE_LIMITS, answer).await)
    };
    tokio::select! {
        result = grpc => result.context("cannot serve gRPC"),
        result = probe => match result.context("cannot serve the readiness probe")? {},
    }
}

fn probe_status(path: &str, agent: Option<&AgentStatus>) -> StatusCode {
    let passes = match path {
        pod::READY_PATH => agent.is_some_and(|agent| agent.status.ready),
        pod::PRIMARY_PATH => agent.is_some_and(AgentStatus::admits_clients),
        pod::STANDBY_PATH => agent.is_some_and(|agent| agent.status.ready && !agent.admits_clients()),
        _ => return StatusCode::NOT_FOUND,
    };
    if passes { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
}

#[derive(Clone)]
pub struct Service {
    /// `NAMESPACE/NAME`.
    pub cluster: String,
    pub layout: Arc<Layout>,
    pub statuses: StatusWatch,
    pub addresses: Addresses,
    pub handle: ArchiverHandle,
    pub coordinator: Coordinator,
    pub poolers: Poolers,
    pub contacts: Contacts,
    pub control: Arc<dyn ControlPlane>,
}

/// The CA signs one other certificate for clients, the pooler's.
fn from_peer<T>(request: &Request<T>) -> Result<(), Status> {
    let chain = request.peer_certs().unwrap_or_default();
    let certificate = chain.first().and_then(|der| webpki::EndEntityCert::try_from(der).ok());
    let is_peer = certificate.is_some_and(|parsed| parsed.valid_dns_names().any(|name| name == pod::PEER_NAME));
    is_peer.then_some(()).ok_or_else(|| Status::permission_denied("this call takes the peer certificate"))
}

#[tonic::async_trait]
impl Agent for Service {
    type ReportsStream = BoxStream<'static, Result<howdah_proto::Report, Status>>;
    type BundleStream = BoxStream<'static, Result<BundleResponse, Status>>;
    type ReadWalStream = BoxStream<'static, Result<ReadWalResponse, Status>>;
    type SteerStream = BoxStream<'static, Result<SteerResponse, Status>>;

    async fn steer(&self, request: Request<Streaming<SteerRequest>>) -> Result<Response<Self::SteerStream>, Status> {
        self.poolers.subscribe(request.into_inner(), self.statuses.clone(), self.contacts.clone()).map(Response::new)
    }

    async fn status(&self, request: Request<StatusRequest>) -> Result<Response<StatusResponse>, Status> {
        from_peer(&request)?;
        let status = self.statuses.borrow().as_ref().map(|agent| agent.status.clone());
        status.map(Response::new).ok_or_else(|| Status::unavailable("the agent has not opened its volume yet"))
    }

    async fn flush(&self, request: Request<FlushRequest>) -> Result<Response<FlushResponse>, Status> {
        from_peer(&request)?;
        self.handle.flush().await.map_err(Status::unavailable)?;
        Ok(Response::new(FlushResponse {}))
    }

    async fn use_token(&self, request: Request<UseTokenRequest>) -> Result<Response<UseTokenResponse>, Status> {
        from_peer(&request)?;
        self.control.use_token(request.into_inner().token);
        Ok(Response::new(UseTokenResponse {}))
    }

    async fn checkpoint(&self, request: Request<CheckpointRequest>) -> Result<Response<CheckpointResponse>, Status> {
        from_peer(&request)?;
        let done = timeout(CHECKPOINT_DEADLINE, sql::checkpoint_for_backup(&self.layout)).await;
        let lsn = done.map_err(Into::into).flatten().map_err(|error| Status::unavailable(format!("{error:#}")))?;
        Ok(Response::new(CheckpointResponse { lsn: lsn.0 }))
    }

    async fn survey(&self, request: Request<SurveyRequest>) -> Result<Response<SurveyResponse>, Status> {
        from_peer(&request)?;
        self.handle.call_for_refresh();
        Ok(Response::new(SurveyResponse {}))
    }

    async fn list_wal(&self, request: Request<ListWalRequest>) -> Result<Response<ListWalResponse>, Status> {
        from_peer(&request)?;
        archiving::peers::list(self.layout.clone(), &self.statuses, request.into_inner()).await.map(Response::new)
    }

    async fn read_wal(&self, request: Request<ReadWalRequest>) -> Result<Response<Self::ReadWalStream>, Status> {
        from_peer(&request)?;
        archiving::peers::read(self.layout.clone(), &self.statuses, request.into_inner()).await.map(Response::new)
    }

    async fn upgrade(&self, request: Request<UpgradeRequest>) -> Result<Response<UpgradeResponse>, Status> {
        from_peer(&request)?;
        Ok(Response::new(self.coordinator.exchange(request.into_inner()).await))
    }

    async fn bundle(&self, request: Request<BundleRequest>) -> Result<Response<Self::BundleStream>, Status> {
        from_peer(&request)?;
        self.coordinator.bundle(&self.layout, &request.into_inner().incarnation).await.map(Response::new)
    }

    async fn reports(&self, request: Request<ReportsRequest>) -> Result<Response<Self::ReportsStream>, Status> {
        from_peer(&request)?;
        let ReportsRequest { instance, address, cluster } = request.into_inner();
        if !cluster.is_empty() && cluster != self.cluster {
            return Err(Status::permission_denied(format!("this agent is of the cluster {}", self.cluster)));
        }
        let ip = address.parse().map_err(|_| Status::invalid_argument("address must be an IP address"))?;
        self.addresses.announce(instance.as_str().into(), ip);
        let mut last = None;
        let reports = changes(self.statuses.clone()).filter_map(std::future::ready).map(
            move |AgentStatus { report, archived, .. }| {
                let archived_lsn = archived.map(|lsn| lsn.0);
                let message = howdah_proto::Report { archived_lsn, ..wire::encode(&report, last.as_ref()) };
                last = report.record;
                Ok(message)
            },
        );
        Ok(Response::new(reports.boxed()))
    }
}
