//! Takes clients' connections, decides by `spec.postgres.hba` who may try a password, and relays those to PgBouncer.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use howdah_contract::pod::POSTGRES_PORT;
use howdah_contract::provision::MAX_NAME_BYTES;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::net::{TcpListener, TcpStream, UnixStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_postgres::error::SqlState;
use tokio_postgres::types::Type;

use super::aliases::{Alias, Target};
use super::rules::{self, Answers, Login, Question, Verdict};
use super::statements::Statements;
use super::wire::{self, Opening, Startup};
use super::{Pool, Pooler, back, bouncer};

/// For all that comes before PgBouncer, which has a deadline of its own.
const DEADLINE: Duration = Duration::from_secs(60);
/// Beyond `max_client_conn`: for cancel requests, and for those whom PgBouncer tells that it is full.
const SPARE_CLIENTS: usize = 256;
const CANCEL_DEADLINE: Duration = Duration::from_secs(2);
const TLS_HANDSHAKE: u8 = 0x16;
/// `pg_has_role` would count a superuser as a member of every role, and `pg_hba.conf` does not.
const IS_MEMBER: &str = "
    WITH RECURSIVE held(id) AS (
        SELECT oid FROM pg_roles WHERE rolname = $1 UNION SELECT roleid FROM pg_auth_members JOIN held ON member = id)
    SELECT EXISTS (SELECT FROM held JOIN pg_roles ON oid = id WHERE rolname = $2)";

type Refusal = (SqlState, String);

trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Stream for T {}

pub fn listen(pooler: &Pooler) -> Result<TcpListener> {
    let bind = |ip: IpAddr| crate::tcp::listen(ip, POSTGRES_PORT);
    // An IPv6 socket takes both families, where the kernel has IPv6.
    let everywhere = || bind(Ipv6Addr::UNSPECIFIED.into()).or_else(|_| bind(Ipv4Addr::UNSPECIFIED.into()));
    if pooler.owns_network { everywhere() } else { bind(pooler.ip) }.context("cannot listen for clients")
}

pub async fn serve(pool: Arc<Pool>, listener: TcpListener) {
    let mut tasks = JoinSet::new();
    loop {
        let accepted = listener.accept().await;
        while tasks.try_join_next().is_some() {}
        match accepted {
            Ok(_) if tasks.len() >= bouncer::most_clients(&pool.config.borrow()) + SPARE_CLIENTS => {}
            Ok((stream, peer)) => drop(tasks.spawn(attend(pool.clone(), stream, peer.ip().to_canonical()))),
            Err(error) => {
                tracing::warn!("cannot take a client: {error}");
                sleep(Duration::from_secs(1)).await;
            }
        }
    }
}

async fn attend(pool: Arc<Pool>, stream: TcpStream, address: IpAddr) {
    if let Err(error) = session(&pool, stream, address).await {
        tracing::debug!(%address, "a connection ended early: {error:#}");
    }
}

async fn session(pool: &Pool, stream: TcpStream, address: IpAddr) -> Result<()> {
    let (mut stream, has_tls, mut opening) = timeout(DEADLINE, greet(pool, stream)).await??;
    let _counted = pool.clients.subscribe();
    match &opening {
        Opening::Cancel(key) => pass_on(pool, key).await,
        Opening::PassedCancel(key) => opening = Opening::Cancel(key.clone()),
        _ => {}
    }
    let _alias = match &mut opening {
        Opening::Startup(startup) => match admit(pool, address, has_tls, startup).await {
            Ok(alias) => Some(alias),
            Err((code, text)) => {
                tracing::warn!("{text}");
                return wire::send(&mut stream, &wire::fatal(&code, &text)).await;
            }
        },
        _ => None,
    };
    let mut bouncer = UnixStream::connect(pool.layout.postgres_socket()).await?;
    wire::send(&mut bouncer, &opening.bytes()).await?;
    let ((requests, to_client), (answers, to_bouncer)) = (tokio::io::split(stream), bouncer.split());
    let statements = Mutex::new(Statements::default());
    let statements = || statements.lock().unwrap_or_else(PoisonError::into_inner);
    let requests = wire::pump(requests, to_bouncer, |bytes| Some(statements().request(bytes).into()));
    wire::relay(requests, wire::pump(answers, to_client, |bytes| Some(statements().answer(bytes).into()))).await;
    Ok(())
}

/// A cancel request comes on a connection of its own, which the Service may lead to any pooler.
async fn pass_on(pool: &Pool, key: &[u8]) {
    let all: Vec<IpAddr> = pool.word.borrow().poolers.iter().filter_map(|address| address.parse().ok()).collect();
    let tell = |ip: IpAddr| {
        let request = Opening::PassedCancel(key.to_vec()).bytes();
        timeout(CANCEL_DEADLINE, async move {
            let mut stream = TcpStream::connect((ip, POSTGRES_PORT)).await?;
            wire::send(&mut stream, &request).await?;
            // The client must not go on to its next query before the request has been dealt with.
            anyhow::Ok(stream.read_u8().await?)
        })
    };
    futures::future::join_all(all.into_iter().filter(|ip| *ip != pool.pooler.ip).map(tell)).await;
}

/// Returns the first packet that asks for no encryption, and whether it came with TLS.
async fn greet(pool: &Pool, mut stream: TcpStream) -> Result<(Box<dyn Stream>, bool, Opening)> {
    stream.set_nodelay(true)?;
    let mut first = [0];
    stream.peek(&mut first).await?;
    if first != [TLS_HANDSHAKE] {
        let mut opening = Opening::read(&mut stream).await?;
        if opening == Opening::Gss {
            wire::send(&mut stream, b"N").await?;
            opening = Opening::read(&mut stream).await?;
        }
        match opening {
            Opening::Gss => bail!("it asks twice for GSSAPI"),
            Opening::Ssl => wire::send(&mut stream, b"S").await?,
            opening => return Ok((Box::new(stream), false, opening)),
        }
    }
    let acceptor = pool.tls.borrow().acceptor.clone();
    let mut stream = acceptor.accept(stream).await?;
    let opening = Opening::read(&mut stream).await?;
    ensure!(!matches!(opening, Opening::Ssl | Opening::Gss), "it asks twice for encryption");
    Ok((Box::new(stream), true, opening))
}

/// Rewrites the packet for PgBouncer, so that it names nothing but what was judged.
async fn admit(pool: &Pool, address: IpAddr, has_tls: bool, startup: &mut Startup) -> Result<Alias, Refusal> {
    // PostgreSQL cuts a long name, and would then admit one that no rule was compared with.
    let mut name = |key| startup.take(key).map(|name| name.into_iter().take(MAX_NAME_BYTES).collect::<Vec<u8>>());
    let user = name("user").unwrap_or_default();
    let database = name("database").unwrap_or(user.clone());
    let replication = match startup.take("replication").map(|value| value.to_ascii_lowercase()).as_deref() {
        None | Some(b"false" | b"off" | b"no" | b"0") => None,
        Some(b"database") => Some("database"),
        Some(_) => Some("true"),
    };
    let text = |name: &[u8]| String::from_utf8_lossy(name).into_owned();
    let replicates = replication == Some("true");
    let login = Login { address, has_tls, user: text(&user), database: text(&database), replicates };
    check(pool, &login).await?;
    if pool.config.borrow().parameters.get("log_connections").is_some_and(|value| value != "0") {
        tracing::info!(%address, user = login.user, database = login.database, has_tls, "a client logs in");
    }
    let alias = pool.aliases.of(Target::take(database, startup));
    startup.add("user", user);
    startup.add("database", &*alias);
    replication.inspect(|kind| startup.add("replication", *kind));
    Ok(alias)
}

async fn check(pool: &Pool, login: &Login) -> Result<(), Refusal> {
    let Login { address, user, database, has_tls, .. } = login;
    let encryption = if *has_tls { "SSL encryption" } else { "no encryption" };
    let who = format!("host \"{address}\", user \"{user}\", database \"{database}\", {encryption}");
    let denied = |text| Err((SqlState::INVALID_AUTHORIZATION_SPECIFICATION, text));
    match timeout(DEADLINE, verdict(pool, login)).await.map_err(Into::into).flatten() {
        Ok(Verdict::AskPassword) => Ok(()),
        Ok(Verdict::NoEntry) => denied(format!("no pg_hba.conf entry for {who}")),
        Ok(Verdict::Rejected) => denied(format!("pg_hba.conf rejects connection for {who}")),
        Ok(Verdict::OtherMethod) => {
            denied(format!("the pooler cannot check what pg_hba.conf asks of {who}: connect to the primary itself"))
        }
        Err(error) => Err((SqlState::CANNOT_CONNECT_NOW, format!("cannot apply pg_hba.conf to {who}: {error:#}"))),
    }
}

async fn verdict(pool: &Pool, login: &Login) -> Result<Verdict> {
    let (rules, mut answers, mut session) = (pool.word.borrow().hba.clone(), Answers::new(), None);
    loop {
        let question = match rules::judge(&rules, login, &answers) {
            Ok(verdict) => return Ok(verdict),
            Err(question) => question,
        };
        let (query, left, right) = match &question {
            Question::IsMemberOf(role) => (IS_MEMBER, &login.user, role),
            Question::Matches { name, pattern } => ("SELECT $1 COLLATE \"C\" ~ $2", name, pattern),
            Question::IsHost(host) => {
                let mut found = tokio::net::lookup_host((host.clone(), 0)).await.into_iter().flatten();
                answers.insert(question, found.any(|address| address.ip() == login.address));
                continue;
            }
        };
        // Clients that have shown no password yet take one of the primary's connections between them.
        let (_, client) = match &mut session {
            Some(session) => session,
            none => none.insert((pool.asking.lock().await, back::own_session(&pool.layout).await?)),
        };
        let rows = client.query_typed(query, &[(left, Type::TEXT), (right, Type::TEXT)]).await?;
        answers.insert(question, rows.first().context("there is no answer")?.try_get(0)?);
    }
}
