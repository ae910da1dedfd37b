//! The first process of a pooler's pod. It runs PgBouncer, and keeps it pointed at the primary or paused.
//!
//! PgBouncer has only Unix sockets: clients reach it through [`front`], and it reaches the primary through [`back`].

mod aliases;
mod back;
mod bouncer;
mod front;
mod links;
mod route;
mod rules;
mod statements;
mod vacate;
mod wire;

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures::FutureExt;
use howdah_contract::network::PoolConfig;
use howdah_contract::pod::{POOL_KEY, POSTGRES_PORT, RETIRED_FILE, secret};
use howdah_proto::{SteerRequest, SteerResponse};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::sync::{Mutex, watch};
use tokio::time::{sleep, timeout};
use tokio_postgres::{Client, NoTls};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use self::aliases::Aliases;
use self::bouncer::Bouncer;
use self::links::Words;
use self::route::Route;
use crate::postgres::probe;
use crate::secrets::{Secrets, crypto};
use crate::supervision::Tasks;
use crate::{Layout, files};

const POLL: Duration = Duration::from_secs(5);
/// For Services to stop sending clients to a pod that is going.
const FAREWELL: Duration = Duration::from_secs(3);

#[derive(Clone, Debug)]
pub struct Pooler {
    pub pod: String,
    pub ip: IpAddr,
    /// Whether the pod has a network to itself. If not, it listens on `ip` alone.
    pub owns_network: bool,
    /// DNS names that have the addresses of all instances.
    pub agents: Vec<String>,
    /// PgBouncer's.
    pub program: PathBuf,
}

/// What all connections share.
struct Pool {
    pooler: Pooler,
    layout: Arc<Layout>,
    config: watch::Sender<PoolConfig>,
    tls: watch::Sender<Tls>,
    primary: watch::Sender<IpAddr>,
    /// The last that a primary has said while it admitted clients.
    word: watch::Sender<SteerResponse>,
    aliases: Aliases,
    /// Each client holds a receiver.
    clients: watch::Sender<()>,
    /// So does each connection to the primary that is for clients.
    servers: watch::Sender<()>,
    /// Held while the primary is asked what a rule depends on.
    asking: Mutex<()>,
}

struct Tls {
    acceptor: TlsAcceptor,
    connector: TlsConnector,
}

impl Tls {
    fn new(layout: &Layout, secrets: &Secrets) -> Result<Self> {
        let chain =
            CertificateDer::pem_file_iter(layout.private_copy(secret::SERVER_CERT))?.collect::<Result<_, _>>()?;
        // The parser's error may quote the key.
        let key = PrivateKeyDer::from_pem_file(layout.private_copy(secret::SERVER_KEY)).ok().context("no key")?;
        let server = ServerConfig::builder_with_provider(crypto()?).with_safe_default_protocol_versions()?;
        let mut server = server.with_no_client_auth().with_single_cert(chain, key)?;
        (server.alpn_protocols, server.send_tls13_tickets) = (vec![b"postgresql".to_vec()], 0);
        Ok(Self { acceptor: Arc::new(server).into(), connector: Arc::new(probe::tls(secrets)?).into() })
    }
}

fn config(layout: &Layout) -> Result<PoolConfig> {
    let json = files::read(&layout.secrets.join(POOL_KEY))?.context("the pooler's configuration is missing")?;
    serde_json::from_slice(&json).context("the pooler's configuration is damaged")
}

async fn connect(folder: &Path, user: &str, database: &str) -> Result<Client> {
    let mut config = tokio_postgres::Config::new();
    let (client, connection) =
        config.host_path(folder).port(POSTGRES_PORT).user(user).dbname(database).connect(NoTls).await?;
    tokio::spawn(connection);
    Ok(client)
}

pub async fn run(pooler: Pooler, layout: Layout) -> Result<()> {
    // A container may start with 1,024 descriptors. A client takes two here, and one in PgBouncer, which inherits this.
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).context("cannot raise the limit of files")?;
    let (layout, stop) = (Arc::new(layout), crate::stop_signal()?);
    let mut tasks = Tasks::default();
    let secrets = Secrets::watch(layout.clone(), &mut tasks)?;
    let told =
        watch::Sender::new(SteerRequest { paused: true, address: pooler.ip.to_string(), pod: pooler.pod.clone() });
    let words = watch::Sender::<Words>::default();
    let links = links::keep(pooler.agents.clone(), secrets.clone(), told.subscribe(), words.clone());
    tasks.spawn("listening to the agents", links);
    let mut bouncer = None;
    let farewell = async {
        stop.await;
        sleep(FAREWELL).await;
    };
    tokio::select! {
        result = follow_primary(pooler, layout, &mut bouncer, secrets, words.subscribe(), &told, &mut tasks) => result,
        () = farewell => match bouncer {
            Some(bouncer) => bouncer.stop().await,
            None => Ok(()),
        },
    }
}

/// Serves clients until the pod is retired and its last has left. It is then no longer ready, and the operator deletes it.
async fn serve(pool: Arc<Pool>, listener: tokio::net::TcpListener) {
    let is_retired =
        || files::read(&pool.layout.secrets.join(RETIRED_FILE)).ok().flatten().is_some_and(|mark| !mark.is_empty());
    let drained = async {
        while !is_retired() {
            sleep(Duration::from_secs(1)).await;
        }
        sleep(FAREWELL).await;
        pool.clients.closed().await;
    };
    tokio::select! {
        () = front::serve(pool.clone(), listener) => {}
        () = drained => tracing::info!("this pod is retired, and its last client has left"),
    }
}

async fn follow_primary(
    pooler: Pooler,
    layout: Arc<Layout>,
    bouncer: &mut Option<Bouncer>,
    mut secrets: watch::Receiver<Arc<Secrets>>,
    mut words: watch::Receiver<Words>,
    told: &watch::Sender<SteerRequest>,
    tasks: &mut Tasks,
) -> Result<()> {
    let tell = |paused| told.send_if_modified(|told| std::mem::replace(&mut told.paused, paused) != paused);
    let has_primary = |words: &Words| Route::Hold.next(words) != Route::Hold;
    let known = tokio::select! {
        known = words.wait_for(has_primary) => known?.clone(),
        error = tasks.failure() => return Err(error),
    };
    let mut route = Route::Hold.next(&known);
    let Route::To(first, _) = route else { bail!("there is no primary") };
    tell(false);
    let pool = Arc::new(Pool {
        config: watch::Sender::new(config(&layout)?),
        tls: watch::Sender::new(Tls::new(&layout, &secrets.borrow_and_update())?),
        primary: watch::Sender::new(first),
        word: watch::Sender::new(known.get(&first).cloned().context("the primary has said nothing")?),
        aliases: Aliases::default(),
        clients: watch::Sender::default(),
        servers: watch::Sender::default(),
        asking: Mutex::default(),
        pooler,
        layout,
    });
    tasks.spawn("serving PgBouncer", back::serve(pool.clone(), back::listen(&pool.layout)?).map(Ok));
    let bouncer = bouncer.insert(Bouncer::start(pool.clone()).await?);
    tasks.spawn("vacating databases", vacate::keep(pool.clone()).map(Ok));
    tasks.spawn("serving clients", serve(pool.clone(), front::listen(&pool.pooler)?).map(Ok));
    loop {
        route = route.next(&words.borrow_and_update());
        match route {
            Route::To(primary, _) => {
                tell(false);
                if let Some(word) = words.borrow().get(&primary) {
                    pool.word.send_replace(word.clone());
                }
                bouncer.lead_to(primary).await?;
            }
            Route::Hold => bouncer.begin_pause().await?,
        }
        tokio::select! {
            error = tasks.failure() => return Err(error),
            result = bouncer.until_paused() => {
                result?;
                tell(true);
            }
            changed = secrets.changed() => {
                changed?;
                pool.tls.send_replace(Tls::new(&pool.layout, &secrets.borrow_and_update())?);
            }
            changed = timeout(POLL, words.changed()) => {
                changed.unwrap_or(Ok(()))?;
                bouncer.configure(config(&pool.layout).ok()).await?;
            }
        }
    }
}
