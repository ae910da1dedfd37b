//! The agent's end of the runner's socket.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use howdah_proto::runner_client::RunnerClient;
use howdah_proto::{
    ActivityRequest, ExitRequest, RunRequest, RunResponse, RunnerState, SignalRequest, StartRequest, WatchRequest,
};
use howdah_quorum::Shutdown;
use hyper_util::rt::TokioIo;
use rustix::process::Signal;
use tokio::net::UnixStream;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tonic::transport::{Channel, Endpoint};

const DEADLINE: Duration = Duration::from_secs(5);
const RECONNECT: Duration = Duration::from_millis(50);
/// How long postgres has to obey each signal, before it gets the next.
const ESCALATION: [(Signal, Duration); 3] = [
    (Signal::INT, Duration::from_secs(30)),
    (Signal::QUIT, Duration::from_secs(1)),
    (Signal::KILL, Duration::from_secs(5)),
];

#[derive(Clone)]
pub struct Runner {
    client: RunnerClient<Channel>,
    /// None while the runner is not connected.
    state: watch::Receiver<Option<RunnerState>>,
    life: watch::Receiver<Life>,
}

/// Rises with each runner that answers. The container may have another image from one to the next.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Life(u64);

impl Runner {
    pub fn connect(socket: PathBuf) -> Self {
        let connector = tower::service_fn(move |_| {
            let socket = socket.clone();
            async move { UnixStream::connect(socket).await.map(TokioIo::new) }
        });
        let client = RunnerClient::new(Endpoint::from_static("http://runner").connect_with_connector_lazy(connector));
        let (publish, state) = watch::channel(None);
        let (lives, life) = watch::channel(Life::default());
        let mut watcher = client.clone();
        tokio::spawn(async move {
            while !publish.is_closed() {
                if let Ok(mut states) = watcher.watch(WatchRequest {}).await.map(tonic::Response::into_inner) {
                    lives.send_modify(|life| life.0 += 1);
                    while let Ok(Some(state)) = states.message().await {
                        publish.send_replace(Some(state));
                    }
                    publish.send_replace(None);
                }
                sleep(RECONNECT).await;
            }
        });
        Self { client, state, life }
    }

    pub fn lives(&self) -> watch::Receiver<Life> {
        self.life.clone()
    }

    pub fn postgres_pid(&self) -> Option<u32> {
        self.state.borrow().as_ref()?.postgres_pid
    }

    pub fn states(&self) -> watch::Receiver<Option<RunnerState>> {
        self.state.clone()
    }

    pub fn state(&self) -> Option<RunnerState> {
        self.state.borrow().clone()
    }

    /// Waits until the runner is connected and in such a state.
    pub async fn until(&self, reached: impl Fn(&RunnerState) -> bool) -> Result<()> {
        self.states().wait_for(|state| state.as_ref().is_some_and(&reached)).await?;
        Ok(())
    }

    /// The state as of now, where [`Self::state`] may be a moment old.
    pub async fn current(&self) -> Result<RunnerState> {
        let mut states = call(self.client.clone().watch(WatchRequest {})).await?;
        timeout(DEADLINE, states.message()).await??.context("the runner went away")
    }

    pub async fn start(&self, args: Vec<String>, process_memory_bytes: Option<u64>) -> Result<()> {
        let request = StartRequest { args, process_memory_bytes };
        call(self.client.clone().start(request)).await.map(drop).context("cannot start postgres")
    }

    pub async fn signal(&self, signal: Signal) -> Result<()> {
        call(self.client.clone().signal(SignalRequest { number: signal.as_raw() })).await.map(drop)
    }

    /// The runner shares its container's CPU with postgres, so one that is slow to answer shows the same.
    pub async fn postgres_is_busy(&self, patience: Duration) -> bool {
        let answer = timeout(patience, self.client.clone().activity(ActivityRequest {})).await;
        answer.map_or(self.state().is_some(), |answer| answer.is_ok_and(|answer| answer.into_inner().busy))
    }

    pub async fn exit(&self) -> Result<()> {
        call(self.client.clone().exit(ExitRequest {})).await.map(drop)
    }

    /// Runs one of PostgreSQL's programs, with its messages in English. The caller sets the deadline.
    pub async fn run(&self, program: &str, args: Vec<String>, stdin: &str) -> Result<RunResponse, tonic::Status> {
        self.run_with(program, args, stdin, &[]).await
    }

    /// As [`Self::run`], with more in its environment.
    pub async fn run_with(
        &self,
        program: &str,
        args: Vec<String>,
        stdin: &str,
        env: &[(&str, &str)],
    ) -> Result<RunResponse, tonic::Status> {
        let env = env.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        let request =
            RunRequest { program: program.to_owned(), args, env, stdin: stdin.into(), ..RunRequest::default() };
        self.run_request(request).await
    }

    pub async fn run_request(&self, mut request: RunRequest) -> Result<RunResponse, tonic::Status> {
        request.env.entry("LC_ALL".to_owned()).or_insert_with(|| "C".to_owned());
        Ok(self.client.clone().run(request).await?.into_inner())
    }

    /// Returns once postgres does not run.
    pub async fn stop(&self, shutdown: Shutdown) -> Result<()> {
        let gentlest = usize::from(shutdown == Shutdown::Immediate);
        for (signal, patience) in &ESCALATION[gentlest..] {
            self.signal(*signal).await?;
            let gone = timeout(*patience, self.until(|state| state.postgres_pid.is_none())).await.is_ok();
            if gone && self.current().await?.postgres_pid.is_none() {
                return Ok(());
            }
        }
        bail!("postgres has not ended, although it was killed")
    }

    /// As [`Self::run`], where anything but success is an error. Returns the standard output.
    pub async fn check(&self, program: &str, args: Vec<String>, stdin: &str) -> Result<String> {
        let output = self
            .run(program, args, stdin)
            .await
            .map_err(|error| anyhow!("cannot run {program}: {}", error.message()))?;
        anyhow::ensure!(output.success, "{program} failed: {}", last_lines(&output.stderr));
        Ok(output.stdout)
    }
}

async fn call<T>(request: impl Future<Output = Result<tonic::Response<T>, tonic::Status>>) -> Result<T> {
    let response = timeout(DEADLINE, request).await.context("the runner did not answer")?;
    Ok(response.map_err(|status| anyhow!("{}", status.message()))?.into_inner())
}

pub fn last_lines(output: &str) -> String {
    let lines: Vec<&str> = output.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    lines[lines.len().saturating_sub(4)..].join("; ")
}
