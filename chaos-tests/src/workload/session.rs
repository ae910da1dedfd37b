//! One connection to PostgreSQL.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout};
use tokio_postgres::config::{SslMode, SslNegotiation};
use tokio_postgres::error::Severity;
use tokio_postgres::tls::MakeTlsConnect;
use tokio_postgres::{AsyncMessage, SimpleQueryMessage};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::Login;
use super::logins::Logins;

const CONNECT_DEADLINE: Duration = Duration::from_secs(5);
const QUERY_DEADLINE: Duration = Duration::from_secs(60);
/// The message's length, and its code.
const TLS_REQUEST: [u8; 8] = (8 << 32 | 80_877_103_u64).to_be_bytes();

pub struct Connector {
    host: String,
    port: u16,
    logins: Logins,
    config: tokio_postgres::Config,
    tls: MakeRustlsConnect,
}

impl Connector {
    pub fn new(login: &Login, port: u16) -> Result<Self> {
        let mut roots = rustls::RootCertStore::empty();
        for certificate in CertificateDer::pem_slice_iter(login.authority.as_bytes()) {
            roots.add(certificate?)?;
        }
        #[allow(deprecated, reason = "ring has no post-quantum key exchange, which the lab does not need")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = rustls::ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
        let tls = tls.with_root_certificates(Arc::new(roots)).with_no_client_auth();
        let mut config = tokio_postgres::Config::new();
        config.user(&login.user).password(&login.password).dbname(&login.database);
        // `connect` asks for TLS itself, to see the server's first answer. The library must not ask again.
        config.ssl_mode(SslMode::Require).ssl_negotiation(SslNegotiation::Direct).application_name("lab-client");
        Ok(Self { host: login.host.clone(), port, logins: Logins::default(), config, tls: MakeRustlsConnect::new(tls) })
    }

    /// Whether a live server can be given another connection.
    pub fn has_room(&self) -> bool {
        self.logins.has_room(Instant::now())
    }

    /// Gives up before the TLS handshake, with `None`, if too many other logins are under way.
    pub async fn connect(&self) -> Result<Option<Session>> {
        let connecting = timeout(CONNECT_DEADLINE, async {
            let mut stream = TcpStream::connect((self.host.as_str(), self.port)).await.context("cannot connect")?;
            let place = self.logins.accepted(Instant::now());
            stream.set_nodelay(true)?;
            stream.write_all(&TLS_REQUEST).await?;
            let answer = stream.read_u8().await.context("the server closed a new connection")?;
            ensure!(answer == b'S', "the server does not offer TLS");
            let Some(_place) = self.logins.answered(place, Instant::now()) else { return Ok(None) };
            let tls = MakeTlsConnect::<TcpStream>::make_tls_connect(&mut self.tls.clone(), &self.host)?;
            anyhow::Ok(Some(self.config.connect_raw(stream, tls).await?))
        });
        let connected = connecting.await.context("no answer to a new connection")??;
        let Some((client, mut connection)) = connected else { return Ok(None) };
        let (warn, warning) = watch::channel(None);
        // The connection hands over a warning before it passes on the result that follows it.
        let driver = tokio::spawn(async move {
            while let Some(Ok(message)) = poll_fn(|context| connection.poll_message(context)).await {
                if let AsyncMessage::Notice(notice) = message
                    && notice.parsed_severity() == Some(Severity::Warning)
                {
                    warn.send_replace(Some(notice.message().to_owned()));
                }
            }
        });
        Ok(Some(Session { client, driver, warning }))
    }
}

/// An error that ends the session may come after the commit. One that does not has aborted it.
pub fn is_refusal(error: &anyhow::Error) -> bool {
    let error = error.downcast_ref().and_then(tokio_postgres::Error::as_db_error);
    error.is_some_and(|error| error.parsed_severity() == Some(Severity::Error))
}

pub struct Session {
    client: tokio_postgres::Client,
    driver: JoinHandle<()>,
    warning: watch::Receiver<Option<String>>,
}

impl Session {
    /// Returns a line for each row. A warning is an error: a commit whose wait for standbys is cancelled
    /// reports success with one.
    pub async fn query(&self, sql: &str) -> Result<String> {
        let messages = timeout(QUERY_DEADLINE, self.client.simple_query(sql)).await.context("no answer")??;
        if let Some(warning) = &*self.warning.borrow() {
            bail!("warning: {warning}");
        }
        let rows = messages.iter().filter_map(|message| match message {
            SimpleQueryMessage::Row(row) => {
                Some((0..row.len()).map(|column| row.get(column).unwrap_or_default()).collect::<Vec<_>>().join("|"))
            }
            _ => None,
        });
        Ok(rows.collect::<Vec<_>>().join("\n"))
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // With a query unanswered, the driver would wait on a dead server for ever.
        self.driver.abort();
    }
}
