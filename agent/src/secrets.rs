//! The mounted certificates, and their renewal.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use howdah_contract::pod::{self, secret};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use tokio::sync::watch;
use tonic::transport::{Certificate, ClientTlsConfig, Identity, ServerTlsConfig};

use crate::supervision::Tasks;
use crate::{Layout, files};

const POLL: Duration = Duration::from_secs(5);
const HANDSHAKE: Duration = Duration::from_secs(5);
const REQUIRED: [&str; 5] =
    [secret::CA_CERT, secret::SERVER_CERT, secret::SERVER_KEY, secret::PEER_CERT, secret::PEER_KEY];
const OPTIONAL: [&str; 3] = [secret::USER_CA, secret::USER_CERT, secret::USER_KEY];
/// The private copy of the roots that vouch for a PostgreSQL of this cluster.
pub const SERVER_ROOTS: &str = "server-ca.crt";

pub fn crypto() -> Result<Arc<CryptoProvider>> {
    CryptoProvider::get_default().cloned().context("no TLS provider is installed")
}

/// It has no `Debug`, so that it cannot be logged.
#[derive(PartialEq)]
pub struct Secrets(BTreeMap<&'static str, Vec<u8>>);

impl Secrets {
    fn load(layout: &Layout) -> Result<Self> {
        let read = |name| {
            let path = layout.secrets.join(name);
            let contents = files::read(&path)?.or(OPTIONAL.contains(&name).then(Vec::new));
            Ok((name, contents.with_context(|| format!("{} is missing", path.display()))?))
        };
        Ok(Self(REQUIRED.into_iter().chain(OPTIONAL).map(read).collect::<Result<_>>()?))
    }

    /// Checks the keys and copies the files for PostgreSQL. The kubelet may have swapped them between two reads.
    fn adopt(&self, layout: &Layout) -> Result<()> {
        let (own, peer) = ([secret::SERVER_CERT, secret::SERVER_KEY], [secret::PEER_CERT, secret::PEER_KEY]);
        let shown = if self.file(secret::USER_CERT).is_empty() { own } else { [secret::USER_CERT, secret::USER_KEY] };
        for [cert, key] in [shown, peer] {
            CertifiedKey::from_der(self.certificates(cert)?, self.key(key)?, &*crypto()?)
                .with_context(|| format!("{key} is not the key of {cert}"))?;
        }
        files::replace(
            &layout.private_copy(SERVER_ROOTS),
            [secret::CA_CERT, secret::USER_CA].map(|name| self.file(name)).concat(),
        )?;
        let same = peer.into_iter().chain([secret::CA_CERT]).map(|name| (name, name));
        own.into_iter()
            .zip(shown)
            .chain(same)
            .try_for_each(|(copy, name)| files::replace(&layout.private_copy(copy), self.file(name)))
    }

    pub fn server_roots(&self) -> Result<Vec<CertificateDer<'static>>> {
        Ok([self.certificates(secret::CA_CERT)?, self.certificates(secret::USER_CA)?].concat())
    }

    pub fn server_name(&self) -> Option<&str> {
        secret::server_name(str::from_utf8(self.file(secret::USER_CA)).ok()?)
    }

    /// Loads the secrets as they are now.
    pub fn once(layout: &Layout) -> Result<Self> {
        let secrets = Self::load(layout)?;
        secrets.adopt(layout).map(|()| secrets)
    }

    /// Loads the secrets, and again whenever they change.
    pub fn watch(layout: Arc<Layout>, tasks: &mut Tasks) -> Result<watch::Receiver<Arc<Self>>> {
        let (publish, receiver) = watch::channel(Arc::new(Self::once(&layout)?));
        tasks.spawn("renewing the certificates", async move {
            while !publish.is_closed() {
                tokio::time::sleep(POLL).await;
                let renewed = Self::load(&layout).and_then(|secrets| {
                    if secrets != **publish.borrow() {
                        secrets.adopt(&layout)?;
                        tracing::info!("loaded renewed secrets");
                        publish.send_replace(Arc::new(secrets));
                    }
                    Ok(())
                });
                if let Err(error) = renewed {
                    tracing::warn!("keeping the last good secrets: {error:#}");
                }
            }
            Ok(())
        });
        Ok(receiver)
    }

    fn file(&self, name: &str) -> &[u8] {
        self.0.get(name).map_or(&[], Vec::as_slice)
    }

    pub fn certificates(&self, name: &str) -> Result<Vec<CertificateDer<'static>>> {
        let certificates = CertificateDer::pem_slice_iter(self.file(name)).collect::<Result<_, _>>();
        certificates.with_context(|| format!("{name} is not a PEM certificate"))
    }

    pub fn key(&self, name: &str) -> Result<PrivateKeyDer<'static>> {
        // The parser's error may quote the key.
        PrivateKeyDer::from_pem_slice(self.file(name)).ok().with_context(|| format!("{name} is not a PEM key"))
    }

    fn peer(&self) -> (Certificate, Identity) {
        let identity = Identity::from_pem(self.file(secret::PEER_CERT), self.file(secret::PEER_KEY));
        (Certificate::from_pem(self.file(secret::CA_CERT)), identity)
    }

    pub fn grpc_server(&self) -> ServerTlsConfig {
        let (ca, identity) = self.peer();
        ServerTlsConfig::new().identity(identity).client_ca_root(ca).timeout(HANDSHAKE)
    }

    pub fn grpc_client(&self) -> ClientTlsConfig {
        let (ca, identity) = self.peer();
        ClientTlsConfig::new().identity(identity).ca_certificate(ca).domain_name(pod::PEER_NAME).timeout(HANDSHAKE)
    }
}
