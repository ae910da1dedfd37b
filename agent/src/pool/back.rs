//! Stands for the primary before PgBouncer: turns an alias back into a database and its options, and relays over TLS.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use howdah_contract::pod::{POOLER_ROLE, POSTGRES_PORT};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::net::{TcpStream, UnixListener, UnixStream};
use tokio::time::{sleep, timeout};
use tokio_postgres::Client;
use tokio_rustls::client::TlsStream;

use super::Pool;
use super::wire::{self, Opening};
use crate::{Layout, files};

/// Where the pooler's role looks up verifiers. It has no alias.
pub const OWN_DATABASE: &str = "postgres";
/// Whatever has been set for that database or for all roles.
const OWN_OPTIONS: &str = "-c search_path=pg_catalog -c role=none -c default_transaction_isolation=read\\ committed \
    -c statement_timeout=0 -c lock_timeout=0 -c idle_session_timeout=0 -c local_preload_libraries=";
/// The comment tells it from a client's.
pub const RESET: &str = "DISCARD ALL /* between two clients */";
const DIAL_DEADLINE: Duration = Duration::from_secs(2);
const REDIAL: Duration = Duration::from_millis(100);

pub fn folder(layout: &Layout) -> PathBuf {
    layout.run.join("primary")
}

pub async fn own_session(layout: &Layout) -> Result<Client> {
    super::connect(&folder(layout), POOLER_ROLE, OWN_DATABASE).await
}

pub fn listen(layout: &Layout) -> Result<UnixListener> {
    let folder = folder(layout);
    files::remove(&folder)?;
    std::os::unix::fs::DirBuilderExt::mode(&mut std::fs::DirBuilder::new(), 0o700).create(&folder)?;
    UnixListener::bind(folder.join(format!(".s.PGSQL.{POSTGRES_PORT}"))).context("cannot listen for PgBouncer")
}

/// PgBouncer's pool sizes bound the number of connections.
pub async fn serve(pool: Arc<Pool>, listener: UnixListener) {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => drop(tokio::spawn(attend(pool.clone(), stream))),
            Err(error) => {
                tracing::warn!("cannot take a connection of PgBouncer's: {error}");
                sleep(Duration::from_secs(1)).await;
            }
        }
    }
}

async fn attend(pool: Arc<Pool>, stream: UnixStream) {
    if let Err(error) = session(&pool, stream).await {
        tracing::debug!("a connection to the primary ended early: {error:#}");
    }
}

async fn session(pool: &Pool, mut bouncer: UnixStream) -> Result<()> {
    let (mut opening, mut alias) = (Opening::read(&mut bouncer).await?, String::new());
    if let Opening::Startup(startup) = &mut opening {
        alias = String::from_utf8(startup.take("database").unwrap_or_default())?;
        if alias == OWN_DATABASE {
            startup.add("database", OWN_DATABASE);
            startup.add("options", OWN_OPTIONS);
        } else {
            let target = pool.aliases.target(&alias).context("its clients have all left")?;
            startup.add("database", target.database);
            startup.parameters.extend(target.options);
        }
    }
    let _counted = (alias != OWN_DATABASE).then(|| pool.servers.subscribe());
    let (mut primaries, (mut requests, mut to_bouncer)) = (pool.primary.subscribe(), bouncer.split());
    // A login that failed would make PgBouncer turn clients away, so this tries for as long as PgBouncer waits.
    let (primary, mut server) = loop {
        let primary = *primaries.borrow_and_update();
        let attempt = async {
            let dialled = timeout(DIAL_DEADLINE, dial(pool, primary)).await.map_err(Into::into).flatten();
            if let Err(error) = &dialled {
                tracing::warn!(%primary, "cannot reach the primary: {error:#}");
                sleep(REDIAL).await;
            }
            dialled
        };
        tokio::select! {
            dialled = attempt => if let Ok(server) = dialled { break (primary, server) },
            changed = primaries.changed() => changed?,
            _ = requests.read_u8() => return Ok(()),
        }
    };
    wire::send(&mut server, &opening.bytes()).await?;
    let ((mut answers, to_server), is_resetting) = (tokio::io::split(server), AtomicBool::new(false));
    let reset = wire::message(b'Q', format!("{RESET}\0").as_bytes());
    let requests = wire::pump(requests, to_server, |bytes| {
        is_resetting.fetch_or(bytes == reset, Ordering::Relaxed);
        Some(bytes.into())
    });
    let answers = async {
        if log_in(&mut answers, &mut to_bouncer).await?.is_some_and(|error| is_lasting(&error)) {
            pool.aliases.renew(&alias);
        }
        // PgBouncer would reuse a session whose reset has failed, as it can by the last client's `statement_timeout`.
        let is_sound = |bytes: &[u8]| !is_resetting.swap(false, Ordering::Relaxed) || bytes.starts_with(b"C");
        wire::pump(answers, to_bouncer, |bytes| is_sound(bytes).then_some(bytes.into())).await
    };
    tokio::select! {
        () = wire::relay(requests, answers) => {}
        // A former primary may never answer. PgBouncer ends the clients that wait for this connection, and no others.
        _ = async { primaries.wait_for(|now| *now != primary).await.map(drop) } => {}
    }
    Ok(())
}

async fn dial(pool: &Pool, primary: IpAddr) -> Result<TlsStream<TcpStream>> {
    let socket = crate::tcp::socket_for(primary)?;
    // `pg_hba.conf` knows the pooler by this address.
    if pool.pooler.ip.is_ipv4() == primary.is_ipv4() {
        socket.bind(SocketAddr::new(pool.pooler.ip, 0))?;
    }
    let mut stream = socket.connect(SocketAddr::new(primary, POSTGRES_PORT)).await?;
    stream.set_nodelay(true)?;
    wire::send(&mut stream, &Opening::Ssl.bytes()).await?;
    ensure!(stream.read_u8().await? == b'S', "it takes no TLS");
    let connector = pool.tls.borrow().connector.clone();
    Ok(connector.connect(primary.into(), stream).await?)
}

/// Passes the server's side of a login on, and returns the error that ends it.
async fn log_in(from: &mut (impl AsyncRead + Unpin), to: &mut (impl AsyncWrite + Unpin)) -> Result<Option<Vec<u8>>> {
    loop {
        let (kind, body) = (from.read_u8().await?, wire::sized(from).await?);
        wire::send(to, &wire::message(kind, &body)).await?;
        match kind {
            b'E' => return Ok(Some(body)),
            b'Z' => return Ok(None),
            _ => {}
        }
    }
}

/// Not of a server that is short of connections, starting or stopping.
fn is_lasting(error: &[u8]) -> bool {
    !error.split(|byte| *byte == 0).any(|field| field.starts_with(b"C53") || field.starts_with(b"C57"))
}
