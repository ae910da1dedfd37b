//! What the agent serves: gRPC over mutual TLS, and the kubelet's readiness probe.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::http::StatusCode;
use futures::StreamExt;
use futures::stream::BoxStream;
use howdah_contract::pod;
use howdah_proto::agent_server::{Agent, AgentServer};
use howdah_proto::{
    BundleRequest, BundleResponse, CheckpointRequest, CheckpointResponse, FlushRequest, FlushResponse, ListWalRequest,
    ListWalResponse, ReadWalRequest, ReadWalResponse, ReportsRequest, StatusRequest, StatusResponse, SteerRequest,
    SteerResponse, SurveyRequest, SurveyResponse, UpgradeRequest, UpgradeResponse, UseTokenRequest, UseTokenResponse,
};
use howdah_quorum::{Lsn, Position, Report};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::time::timeout;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status, Streaming};

use super::peers::Addresses;
use super::poolers::Poolers;
use super::{changes, wire};
use crate::archiving::{self, Desk};
use crate::postgres::{CHECKPOINT_DEADLINE, sql};
use crate::secrets::Secrets;
use crate::upgrade::Relay;
use crate::{ControlPlane, Layout};

const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(30);

/// All that the agent says of itself.
#[derive(Clone, Debug, PartialEq)]
pub struct Outlook {
    pub report: Report,
    pub status: StatusResponse,
    /// See [`howdah_quorum::Node::secured`].
    pub secured: Option<Position>,
    /// See [`howdah_quorum::Node::starving_at`].
    pub starving_at: Option<Position>,
    /// How far this primary has archived.
    pub archived: Option<Lsn>,
}

/// None until the agent has looked at its volume.
impl Outlook {
    pub fn is_replica(&self) -> bool {
        self.report.record.as_ref().is_some_and(|record| record.replica.is_some())
    }
}

pub type Outlooks = watch::Receiver<Option<Outlook>>;

pub async fn serve(ip: IpAddr, mut secrets: watch::Receiver<Arc<Secrets>>, service: Service) -> Result<()> {
    let outlooks = service.outlooks.clone();
    let grpc = async {
        let mut incoming = TcpIncoming::bind(SocketAddr::new(ip, pod::AGENT_PORT))?.with_nodelay(Some(true));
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
        let ready = move || {
            let ready = outlooks.borrow().as_ref().is_some_and(|outlook| outlook.status.ready);
            std::future::ready(if ready { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE })
        };
        let router = axum::Router::new().route(pod::READY_PATH, axum::routing::get(ready));
        axum::serve(TcpListener::bind((ip, pod::PROBE_PORT)).await?, router).await
    };
    tokio::select! {
        result = grpc => result.context("cannot serve gRPC"),
        result = probe => result.context("cannot serve the readiness probe"),
    }
}

#[derive(Clone)]
pub struct Service {
    /// `NAMESPACE/NAME`.
    pub cluster: String,
    pub layout: Arc<Layout>,
    pub outlooks: Outlooks,
    pub addresses: Addresses,
    pub desk: Desk,
    pub relay: Relay,
    pub poolers: Poolers,
    pub control: Arc<dyn ControlPlane>,
}

/// The CA signs one other certificate for clients, the pooler's, and none that has text of a user's.
fn from_peer<T>(request: &Request<T>) -> Result<(), Status> {
    let (chain, name) = (request.peer_certs().unwrap_or_default(), pod::PEER_NAME.as_bytes());
    let is_peer = chain.first().is_some_and(|it| it.windows(name.len()).any(|bytes| bytes == name));
    is_peer.then_some(()).ok_or_else(|| Status::permission_denied("this call takes the peer certificate"))
}

#[tonic::async_trait]
impl Agent for Service {
    type ReportsStream = BoxStream<'static, Result<howdah_proto::Report, Status>>;
    type BundleStream = BoxStream<'static, Result<BundleResponse, Status>>;
    type ReadWalStream = BoxStream<'static, Result<ReadWalResponse, Status>>;
    type SteerStream = BoxStream<'static, Result<SteerResponse, Status>>;

    async fn steer(&self, request: Request<Streaming<SteerRequest>>) -> Result<Response<Self::SteerStream>, Status> {
        self.poolers.steer(request.into_inner(), self.outlooks.clone()).map(Response::new)
    }

    async fn status(&self, request: Request<StatusRequest>) -> Result<Response<StatusResponse>, Status> {
        from_peer(&request)?;
        let status = self.outlooks.borrow().as_ref().map(|outlook| outlook.status.clone());
        status.map(Response::new).ok_or_else(|| Status::unavailable("the agent has not opened its volume yet"))
    }

    async fn flush(&self, request: Request<FlushRequest>) -> Result<Response<FlushResponse>, Status> {
        from_peer(&request)?;
        self.desk.flush().await.map_err(Status::unavailable)?;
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
        self.desk.call_for_survey();
        Ok(Response::new(SurveyResponse {}))
    }

    async fn list_wal(&self, request: Request<ListWalRequest>) -> Result<Response<ListWalResponse>, Status> {
        from_peer(&request)?;
        archiving::peers::list(self.layout.clone(), &self.outlooks, request.into_inner()).await.map(Response::new)
    }

    async fn read_wal(&self, request: Request<ReadWalRequest>) -> Result<Response<Self::ReadWalStream>, Status> {
        from_peer(&request)?;
        archiving::peers::read(self.layout.clone(), &self.outlooks, request.into_inner()).await.map(Response::new)
    }

    async fn upgrade(&self, request: Request<UpgradeRequest>) -> Result<Response<UpgradeResponse>, Status> {
        from_peer(&request)?;
        Ok(Response::new(self.relay.exchange(request.into_inner()).await))
    }

    async fn bundle(&self, request: Request<BundleRequest>) -> Result<Response<Self::BundleStream>, Status> {
        from_peer(&request)?;
        self.relay.bundle(&self.layout, &request.into_inner().incarnation).await.map(Response::new)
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
        let reports = changes(self.outlooks.clone()).filter_map(std::future::ready).map(
            move |Outlook { report, archived, .. }| {
                let archived_lsn = archived.map(|lsn| lsn.0);
                let message = howdah_proto::Report { archived_lsn, ..wire::encode(&report, last.as_ref()) };
                last = report.record;
                Ok(message)
            },
        );
        Ok(Response::new(reports.boxed()))
    }
}
