//! Asks another instance's PostgreSQL how it is, without its agent.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use bytes::BytesMut;
use howdah_contract::pod::{PEER_ROLE, POSTGRES_PORT, secret};
use howdah_quorum::{Address, Lsn, Policy};
use postgres_protocol::message::frontend;
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};
use tokio_postgres::Client;
use tokio_postgres::config::SslMode;
use tokio_postgres::error::SqlState;
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_rustls::TlsConnector;

use super::conf::MARKER;
use super::identify::Replication;
use super::sql;
use crate::secrets::{Secrets, crypto};

const APPLICATION: &str = "howdah-probe";
/// In the [`MARKER`] of a server in recovery that leads.
const STANDBY_LEADER: &str = "Relay";
/// How long a connection may outlast its session, to end in order.
const GOODBYE: Duration = Duration::from_secs(1);

pub struct Session {
    pub client: Client,
    _held: oneshot::Sender<()>,
}

/// Whether it answers in time, and is out of recovery or a standby leader.
///
/// A session needs a database, so a lock on `pg_database` holds it up, and a user can have it refused in many ways.
/// Then a replication connection is asked.
pub async fn is_primary(policy: &Policy, secrets: &Secrets, address: &Address) -> bool {
    let query = format!(
        "SELECT NOT pg_catalog.pg_is_in_recovery() OR pg_catalog.current_setting('{MARKER}') ~ '{STANDBY_LEADER}'"
    );
    let belatedly = async {
        sleep(policy.heartbeat()).await;
        replicates_as_primary(secrets, address).await
    };
    let question = async {
        let error = tokio::select! {
            Ok(answer) = belatedly => return Ok(answer),
            answer = holds(secrets, address, &query) => match answer {
                Ok(answer) => return Ok(answer),
                Err(error) => error,
            },
        };
        match error.downcast_ref().and_then(tokio_postgres::Error::code).cloned() {
            // A server with no connection to spare is busy, not dead.
            Some(SqlState::TOO_MANY_CONNECTIONS) => Ok(true),
            Some(code) if sql::is_sound_refusal(&code) => replicates_as_primary(secrets, address).await,
            _ => Err(error),
        }
    };
    timeout(policy.after, question).await.map_err(Into::into).flatten().unwrap_or_else(|error| {
        tracing::debug!(%address, "the primary did not answer a probe: {error:#}");
        false
    })
}

async fn replicates_as_primary(secrets: &Secrets, address: &Address) -> Result<bool> {
    let (mut stream, mut request) = (TcpStream::connect((&*address.0, POSTGRES_PORT)).await?, BytesMut::new());
    frontend::ssl_request(&mut request);
    stream.write_all(&request).await?;
    ensure!(stream.read_u8().await? == b'S', "it offers no TLS");
    let name = ServerName::try_from(address.0.clone())?;
    let stream = TlsConnector::from(Arc::new(tls(secrets)?)).connect(name, stream).await?;
    let mut connection = Replication::log_in(stream, PEER_ROLE, APPLICATION).await?;
    let leads = connection.query("SHOW in_hot_standby").await? == ["off"]
        || connection.query(&format!("SHOW {MARKER}")).await?.concat().contains(STANDBY_LEADER);
    connection.close().await;
    Ok(leads)
}

/// The caller sets the deadline.
pub async fn has_replayed(secrets: &Secrets, address: &Address, lsn: Lsn) -> Result<bool> {
    holds(secrets, address, &format!("SELECT pg_catalog.pg_last_wal_replay_lsn() >= '{lsn}'")).await
}

/// The caller sets the deadline.
pub async fn holds(secrets: &Secrets, address: &Address, query: &str) -> Result<bool> {
    let rows = connect(secrets, address, APPLICATION).await?.client.query_typed(query, &[]).await?;
    Ok(rows.first().is_some_and(|row| row.try_get(0).unwrap_or(false)))
}

/// As the role that replicates. The caller sets the deadline.
pub async fn connect(secrets: &Secrets, address: &Address, application: &str) -> Result<Session> {
    let mut config = tokio_postgres::Config::new();
    config.host(&address.0).hostaddr(address.0.parse()?).port(POSTGRES_PORT).ssl_mode(SslMode::Require);
    config.user(PEER_ROLE).dbname("postgres").application_name(application);
    let (client, connection) = config.connect(MakeRustlsConnect::new(tls(secrets)?)).await?;
    let (held, dropped) = oneshot::channel::<()>();
    tokio::spawn(async move {
        // It would wait for ever for the answer to a query that was given up on.
        let abandoned = async { (dropped.await, sleep(GOODBYE).await) };
        tokio::select! { _ = connection => {}, _ = abandoned => {} }
    });
    Ok(Session { client, _held: held })
}

/// For a connection to one of the cluster's own servers.
pub fn tls(secrets: &Secrets) -> Result<ClientConfig> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(secrets.server_roots()?);
    let verifier = WebPkiServerVerifier::builder_with_provider(Arc::new(roots), crypto()?).build()?;
    let name = secrets.server_name().map(|name| ServerName::try_from(name.to_owned())).transpose()?;
    let verifier = OwnServer(verifier, secrets.certificates(secret::USER_CERT)?.into_iter().next(), name);
    let tls = ClientConfig::builder_with_provider(crypto()?).with_safe_default_protocol_versions()?;
    let tls = tls.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
    Ok(tls.with_client_auth_cert(secrets.certificates(secret::PEER_CERT)?, secrets.key(secret::PEER_KEY)?)?)
}

/// Checks the name that comes with the user's roots, and no address, since no certificate names a pod's. The user's own
/// passes as it is, because libpq takes some that rustls would not, such as a CA's.
#[derive(Debug)]
struct OwnServer(Arc<WebPkiServerVerifier>, Option<CertificateDer<'static>>, Option<ServerName<'static>>);

/// libpq goes by the subject's common name where a certificate has no other, and rustls never does.
fn is_namesake(own: &CertificateDer, shown: &CertificateDer) -> bool {
    let [Ok(own), Ok(shown)] = [own, shown].map(webpki::EndEntityCert::try_from) else { return false };
    shown.valid_dns_names().next().is_none() && shown.subject() == own.subject()
}

impl ServerCertVerifier for OwnServer {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if self.1.as_ref() == Some(certificate) {
            return Ok(ServerCertVerified::assertion());
        }
        // The name is checked last, once the chain has passed.
        match self.0.verify_server_cert(certificate, chain, self.2.as_ref().unwrap_or(name), ocsp, now) {
            Err(Error::InvalidCertificate(
                CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. },
            )) if self.2.is_none() || self.1.as_ref().is_some_and(|own| is_namesake(own, certificate)) => {
                Ok(ServerCertVerified::assertion())
            }
            verdict => verdict,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.0.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.0.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_verify_schemes()
    }
}

#[cfg(test)]
mod tests {
    use rcgen::{CertificateParams, DnType, KeyPair};

    use super::*;

    #[test]
    fn a_common_name_counts_only_in_a_certificate_that_has_no_other() {
        let issue = |common: &str, names: &[&str]| {
            let mut params = CertificateParams::new(Vec::from_iter(names.iter().map(|name| name.to_string()))).unwrap();
            params.distinguished_name.push(DnType::CommonName, common);
            params.self_signed(&KeyPair::generate().unwrap()).unwrap().der().clone()
        };
        let shown = [issue("db", &[]), issue("other", &[]), issue("db", &["other"])];
        assert_eq!(shown.map(|certificate| is_namesake(&issue("db", &[]), &certificate)), [true, false, false]);
    }
}
