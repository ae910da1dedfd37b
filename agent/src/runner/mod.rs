//! The first process of the PostgreSQL container. It starts, signals and reaps, and decides nothing.

mod children;
pub mod client;
pub mod fetch;
pub mod forward;
pub(crate) mod log;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::StreamExt;
use futures::stream::BoxStream;
use howdah_proto::runner_server::{Runner, RunnerServer};
use howdah_proto::{
    ActivityRequest, ActivityResponse, ExitRequest, RunRequest, RunResponse, RunnerState, SignalRequest, StartRequest,
    WatchRequest,
};
use rustix::process::Signal;
use tokio::net::UnixListener;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};
use tonic::{Request, Response, Status};

use self::children::Children;
use crate::{Layout, files};

/// How long the agent may take to hand over. With [`LAST_STOP`] it fits the pod's grace period.
const HANDOVER: Duration = Duration::from_secs(45);
/// How long a stopping runner waits for an agent that is not connected.
const AGENT_RETURN: Duration = Duration::from_secs(5);
const LAST_STOP: Duration = Duration::from_secs(10);

/// For a major upgrade, a pod has the old version and the new in a container each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum RunnerKind {
    #[default]
    Sole,
    New,
    Old,
}

impl RunnerKind {
    /// Whatever containers a twin pod has, it lacks the lock for the version that runs here.
    fn locks(self) -> &'static [&'static str] {
        match self {
            Self::Sole => &["runner.lock", "old-runner.lock"],
            Self::New => &["runner.lock"],
            Self::Old => &["old-runner.lock"],
        }
    }

    pub fn socket(self, layout: &Layout) -> PathBuf {
        layout.run.join(if self == Self::Old { "old-runner.sock" } else { "runner.sock" })
    }
}

pub async fn serve(layout: Layout, kind: RunnerKind) -> Result<()> {
    let stop = crate::stop_signal()?;
    let service = Service { children: Children::adopt()?, released: Arc::default() };
    let listen = async {
        // postgres inherits the lock, so a twin pod stays out for as long as any of its processes lives.
        let mut locks = Vec::new();
        for name in kind.locks() {
            let lock = files::lock(&layout.volume.join(name)).await?;
            rustix::io::fcntl_setfd(&lock, rustix::io::FdFlags::empty())?;
            locks.push(lock);
        }
        files::remove(&kind.socket(&layout))?;
        let listener = UnixListener::bind(kind.socket(&layout)).context("cannot listen for the agent")?;
        let incoming = futures::stream::poll_fn(|cx| {
            listener.poll_accept(cx).map(|accepted| Some(accepted.map(|(stream, _)| stream)))
        });
        Ok(tonic::transport::Server::builder()
            .serve_with_incoming(RunnerServer::new(service.clone()), incoming)
            .await?)
    };
    tokio::select! {
        result = listen => result,
        () = async { stop.await; service.stop().await } => Ok(()),
    }
}

#[derive(Clone)]
struct Service {
    children: Children,
    released: Arc<Notify>,
}

impl Service {
    async fn stop(&self) {
        if self.children.state().postgres_pid.is_none() {
            return;
        }
        tracing::info!("told to stop, and waiting for the agent");
        self.children.announce_stop();
        let deserted = async {
            loop {
                self.children.unwatched().await;
                sleep(AGENT_RETURN).await;
                if !self.children.is_watched() {
                    break;
                }
            }
        };
        tokio::select! {
            () = self.released.notified() => {}
            () = deserted => {}
            () = sleep(HANDOVER) => {}
        }
        for signal in [Signal::INT, Signal::QUIT] {
            self.children.signal(signal);
            if timeout(LAST_STOP, self.children.postgres_gone()).await.is_ok() {
                break;
            }
        }
    }
}

/// The folder of PostgreSQL's programs: the one on the `PATH`, or else the newest in a distribution's usual place.
pub(crate) fn program(name: &str) -> Result<PathBuf, Status> {
    if name.contains('/') {
        return Err(Status::invalid_argument("a program is named without its folder"));
    }
    let path = std::env::var_os("PATH").unwrap_or_default();
    let usual = (14..40)
        .rev()
        .flat_map(|major| [format!("/usr/lib/postgresql/{major}/bin"), format!("/usr/pgsql-{major}/bin")]);
    let mut folders = std::env::split_paths(&path).chain(usual.map(PathBuf::from));
    let postgres =
        folders.find_map(|folder| folder.join("postgres").canonicalize().ok().filter(|path| Path::is_file(path)));
    postgres
        .map(|postgres| postgres.with_file_name(name))
        .ok_or_else(|| Status::not_found("the image has no program named postgres"))
}

#[tonic::async_trait]
impl Runner for Service {
    type WatchStream = BoxStream<'static, Result<RunnerState, Status>>;

    async fn watch(&self, _: Request<WatchRequest>) -> Result<Response<Self::WatchStream>, Status> {
        Ok(Response::new(crate::channel::changes(self.children.watch()).map(Ok).boxed()))
    }

    async fn start(&self, request: Request<StartRequest>) -> Result<Response<RunnerState>, Status> {
        self.children.start(&program("postgres")?, &request.into_inner())?;
        Ok(Response::new(self.children.state()))
    }

    async fn signal(&self, request: Request<SignalRequest>) -> Result<Response<RunnerState>, Status> {
        let signal = Signal::from_named_raw(request.into_inner().number);
        self.children.signal(signal.ok_or_else(|| Status::invalid_argument("no such signal"))?);
        Ok(Response::new(self.children.state()))
    }

    async fn run(&self, request: Request<RunRequest>) -> Result<Response<RunResponse>, Status> {
        let request = request.into_inner();
        Ok(Response::new(self.children.run(&program(&request.program)?, request).await?))
    }

    async fn activity(&self, _: Request<ActivityRequest>) -> Result<Response<ActivityResponse>, Status> {
        Ok(Response::new(ActivityResponse { busy: self.children.postgres_is_busy() }))
    }

    async fn exit(&self, _: Request<ExitRequest>) -> Result<Response<RunnerState>, Status> {
        let state = self.children.state();
        if state.stopping {
            self.released.notify_one();
        }
        Ok(Response::new(state))
    }
}
