//! Stands in for agents. Each has a loopback address of its own, and gives one answer, over its cluster's mutual TLS.

use std::cell::RefCell;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, ensure};
use futures::stream::Empty;
use howdah_chaos::peer::{AGENT_PORT, Certificates};
use howdah_proto::agent_server::{Agent, AgentServer};
use howdah_proto::*;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::task::JoinSet;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Server, ServerTlsConfig};
use tonic::{Request, Response, Status, Streaming};

/// Dropping it stops them.
#[derive(Default)]
pub struct Agents {
    servers: RefCell<JoinSet<Result<(), tonic::transport::Error>>>,
    were_asked: RefCell<Vec<Arc<AtomicBool>>>,
}

impl Agents {
    pub fn new(most: usize) -> Result<Self> {
        install_crypto();
        let (Rlimit { maximum, .. }, needed) = (getrlimit(Resource::Nofile), most as u64 + 1000);
        ensure!(maximum.is_none_or(|it| it >= needed), "this takes {needed} open files: raise `ulimit -Hn`");
        setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
        Ok(Self::default())
    }

    pub fn start(&self, address: Ipv4Addr, certificates: &Certificates, answer: StatusResponse) -> Result<()> {
        let address = SocketAddr::from((address, AGENT_PORT));
        let incoming = TcpIncoming::bind(address).with_context(|| format!("cannot listen on {address}"))?;
        let tls = ServerTlsConfig::new().identity(certificates.identity()).client_ca_root(certificates.authority());
        let (server, was_asked) = (Server::builder().tls_config(tls)?, Arc::<AtomicBool>::default());
        self.were_asked.borrow_mut().push(was_asked.clone());
        let service = AgentServer::new(StandIn { answer, was_asked });
        self.servers.borrow_mut().spawn(server.serve_with_incoming(service, incoming.with_nodelay(Some(true))));
        Ok(())
    }

    pub fn forget_calls(&self) {
        self.were_asked.borrow().iter().for_each(|it| it.store(false, Ordering::Relaxed));
    }

    /// How many have been asked since.
    pub fn asked(&self) -> usize {
        self.were_asked.borrow().iter().filter(|it| it.load(Ordering::Relaxed)).count()
    }
}

struct StandIn {
    answer: StatusResponse,
    was_asked: Arc<AtomicBool>,
}

type Reply<T> = Result<Response<T>, Status>;

fn refusal<T>() -> Reply<T> {
    Err(Status::unimplemented("a stand-in only gives its status"))
}

#[tonic::async_trait]
impl Agent for StandIn {
    type ReportsStream = Empty<Result<Report, Status>>;
    type BundleStream = Empty<Result<BundleResponse, Status>>;
    type ReadWalStream = Empty<Result<howdah_proto::ReadWalResponse, Status>>;
    type SteerStream = Empty<Result<SteerResponse, Status>>;

    async fn status(&self, _: Request<StatusRequest>) -> Reply<StatusResponse> {
        self.was_asked.store(true, Ordering::Relaxed);
        Ok(Response::new(self.answer.clone()))
    }

    async fn reports(&self, _: Request<ReportsRequest>) -> Reply<Self::ReportsStream> {
        refusal()
    }

    async fn flush(&self, _: Request<FlushRequest>) -> Reply<FlushResponse> {
        refusal()
    }

    async fn use_token(&self, _: Request<UseTokenRequest>) -> Reply<UseTokenResponse> {
        refusal()
    }

    async fn checkpoint(&self, _: Request<CheckpointRequest>) -> Reply<CheckpointResponse> {
        refusal()
    }

    async fn survey(&self, _: Request<SurveyRequest>) -> Reply<SurveyResponse> {
        refusal()
    }

    async fn list_wal(&self, _: Request<howdah_proto::ListWalRequest>) -> Reply<howdah_proto::ListWalResponse> {
        refusal()
    }

    async fn read_wal(&self, _: Request<howdah_proto::ReadWalRequest>) -> Reply<Self::ReadWalStream> {
        refusal()
    }

    async fn upgrade(&self, _: Request<UpgradeRequest>) -> Reply<UpgradeResponse> {
        refusal()
    }

    async fn bundle(&self, _: Request<BundleRequest>) -> Reply<Self::BundleStream> {
        refusal()
    }

    async fn steer(&self, _: Request<Streaming<SteerRequest>>) -> Reply<Self::SteerStream> {
        refusal()
    }
}
