//! One connection to PostgreSQL.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tokio_postgres::config::SslMode;
use tokio_postgres::error::Severity;
use tokio_postgres::{AsyncMessage, SimpleQueryMessage};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::Login;

const CONNECT_DEADLINE: Duration = Duration::from_secs(5);
const QUERY_DEADLINE: Duration = Duration::from_secs(60);

pub struct Connector {
    config: tokio_postgres::Config,
    tls: MakeRustlsConnect,
}

impl Connector {
    pub fn new(login: &Login) -> Result<Self> {
        let mut roots = rustls::RootCertStore::empty();
        for certificate in CertificateDer::pem_slice_iter(login.authority.as_bytes()) {
            roots.add(certificate?)?;
        }
        #[allow(deprecated, reason = "ring has no post-quantum key exchange, which the lab does not need")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = rustls::ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
        let tls = tls.with_root_certificates(Arc::new(roots)).with_no_client_auth();
        let mut config = tokio_postgres::Config::new();
        config.host(&login.host).user(&login.user).password(&login.password).dbname(&login.database);
        config.ssl_mode(SslMode::Require).application_name("lab-client");
        Ok(Self { config, tls: MakeRustlsConnect::new(tls) })
    }

    pub async fn connect(&self) -> Result<Session> {
        let connecting = timeout(CONNECT_DEADLINE, self.config.connect(self.tls.clone()));
        let (client, mut connection) = connecting.await.context("no answer to a new connection")??;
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
        Ok(Session { client, driver, warning })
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
