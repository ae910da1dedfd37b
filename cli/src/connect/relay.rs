//! Passes each local connection on to the instance that the Service for writers leads to.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use futures::StreamExt;
use howdah_crds::names::{INSTANCE_LABEL, NO_INSTANCE};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, watch};
use tokio::time::{sleep, timeout};

use super::tunnel::Tunnel;
use crate::kubectl::Kubectl;
use crate::output::note;

/// Further clients wait.
const MOST_CONNECTIONS: usize = 200;
/// How long a new client is held while there is no primary.
const HOLD: Duration = Duration::from_mins(1);
const FIRST_ANSWER: Duration = Duration::from_secs(15);
const PAUSE: Duration = Duration::from_millis(500);
/// A watch can fall silent, as when a laptop has slept.
const WATCH: Duration = Duration::from_secs(30);

struct Relay<'a> {
    kubectl: &'a Kubectl,
    primary: watch::Receiver<String>,
    /// One that is open already, so that a new connection does not wait for kubectl to start.
    spare: std::sync::Mutex<mpsc::Receiver<Tunnel>>,
}

/// A connection takes up to five, and macOS begins by allowing 256.
#[cfg(unix)]
pub fn allow_descriptors() -> Result<()> {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let wanted = maximum.unwrap_or(u64::MAX).min(8 * MOST_CONNECTIONS as u64);
    Ok(setrlimit(Resource::Nofile, Rlimit { current: current.map(|limit| limit.max(wanted)), maximum })?)
}

/// `first` leads to the primary.
pub async fn serve(kubectl: &Kubectl, service: &str, listener: TcpListener, first: Tunnel) -> Infallible {
    let ((route, primary), (spares, spare)) = (watch::channel(first.instance.clone()), mpsc::channel(1));
    let _the_channel_is_empty = spares.try_send(first);
    let relay = Relay { kubectl, primary, spare: spare.into() };
    let accept = async |listener: TcpListener| Some((listener.accept().await.map(|(client, _)| client), listener));
    let clients = futures::stream::unfold(listener, accept).for_each_concurrent(MOST_CONNECTIONS, async |client| {
        if let Err(error) = async { relay.pass(client?).await }.await {
            note(format!("A connection has failed: {error:#}"));
            sleep(PAUSE).await;
        }
    });
    tokio::join!(follow(kubectl, service, route), relay.keep_spare(spares), clients).0
}

async fn follow(kubectl: &Kubectl, service: &str, route: watch::Sender<String>) -> Infallible {
    let template = format!("--output=jsonpath={{.spec.selector.{}}}{{\"\\n\"}}", INSTANCE_LABEL.replace('.', "\\."));
    let watch = async || {
        let mut process = kubectl.command(["get", "service", service, "--watch", &template]).spawn_apart()?;
        let mut lines = BufReader::new(process.stdout.take().context("kubectl has no pipes")?).lines();
        while let Some(instance) = lines.next_line().await? {
            if instance != *route.borrow() && !instance.is_empty() {
                if instance != NO_INSTANCE {
                    note(format!("{instance} is the primary now. Connections to the last one are closed."));
                }
                route.send_replace(instance);
            }
        }
        anyhow::Ok(())
    };
    loop {
        if timeout(WATCH, watch()).await.is_ok() {
            sleep(PAUSE).await;
        }
    }
}

impl Relay<'_> {
    async fn primary_where(&self, suits: impl Fn(&str) -> bool) -> Result<String> {
        Ok(self.primary.clone().wait_for(|instance| suits(instance)).await?.clone())
    }

    async fn keep_spare(&self, spares: mpsc::Sender<Tunnel>) -> Result<()> {
        loop {
            let place = spares.reserve().await?;
            match Tunnel::open(self.kubectl, &self.primary_where(|primary| primary != NO_INSTANCE).await?).await {
                Ok(tunnel) => place.send(tunnel),
                Err(_) => sleep(FIRST_ANSWER).await,
            }
        }
    }

    async fn pass(&self, mut client: TcpStream) -> Result<()> {
        client.set_nodelay(true)?;
        let mut opening = [0; 8];
        if !matches!(timeout(HOLD, client.read_exact(&mut opening)).await, Ok(Ok(_))) {
            // Somebody has only looked whether the port is open.
            return Ok(());
        }
        let mut reason = anyhow!("there is no primary");
        let attempts = async {
            loop {
                let instance = self.primary_where(|primary| primary != NO_INSTANCE).await?;
                tokio::select! {
                    reached = self.reach(&instance, opening) => match reached {
                        Ok(reached) => return anyhow::Ok(reached),
                        Err(error) => reason = error,
                    },
                    _ = self.primary_where(|primary| primary != instance) => continue,
                }
                sleep(PAUSE).await;
            }
        };
        let Ok(reached) = timeout(HOLD, attempts).await else { return Err(reason) };
        let (tunnel, mut server) = reached?;
        tokio::select! {
            _either_has_left = tokio::io::copy_bidirectional_with_sizes(&mut client, &mut server, 64 << 10, 64 << 10) => {}
            _ = self.primary_where(|primary| primary != tunnel.instance) => {}
        }
        Ok(())
    }

    /// A connection on which PostgreSQL has begun to answer. Until then, the client can be given another.
    async fn reach(&self, instance: &str, opening: [u8; 8]) -> Result<(Tunnel, TcpStream)> {
        let spare = self.spare.lock().ok().and_then(|mut spare| spare.try_recv().ok());
        let tunnel = match spare.filter(|tunnel| tunnel.instance == instance) {
            Some(tunnel) => tunnel,
            None => Tunnel::open(self.kubectl, instance).await?,
        };
        let mut server = tunnel.enter().await?;
        server.write_all(&opening).await?;
        // Only a request for encryption is this short. Anything else has more to say before it is answered.
        if opening[..4] == 8_u32.to_be_bytes() {
            let answer = timeout(FIRST_ANSWER, server.peek(&mut [0])).await.ok().and_then(Result::ok);
            ensure!(answer == Some(1), "PostgreSQL does not answer on {instance}");
        }
        Ok((tunnel, server))
    }
}
