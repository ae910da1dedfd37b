//! HTTPS, with bounds on the number of requests, their size and their length.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use howdah_contract::operator::webhook::PORT;
use howdah_http::{Limits, Request, StatusCode};
use howdah_planner::render::secrets::certificates::Pair;
use http_body_util::{BodyExt, Limited};
use rustls::ServerConfig;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde_json::Value;
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

const LIMITS: Limits = Limits { connections: 16, lifetime: Duration::from_secs(5) };
/// An object and its former self, each as large as etcd takes.
const MOST_BYTES: usize = 4 << 20;

pub async fn serve(pair: &Pair, answer: impl AsyncFn(Value) -> Value) -> Result<()> {
    let chain = vec![CertificateDer::from_pem_slice(pair.certificate.as_bytes())?];
    let key = PrivateKeyDer::from_pem_slice(pair.key.as_bytes())?;
    let crypto = CryptoProvider::get_default().cloned().context("no TLS provider is installed")?;
    let tls = ServerConfig::builder_with_provider(crypto).with_safe_default_protocol_versions()?;
    let tls = TlsAcceptor::from(Arc::new(tls.with_no_client_auth().with_single_cert(chain, key)?));
    let listener = TcpListener::bind(howdah_http::every_address(PORT).as_slice()).await.context("cannot listen")?;
    let respond = |request| async {
        match review(request).await {
            Some(review) => howdah_http::response(StatusCode::OK, "application/json", answer(review).await.to_string()),
            // The API server takes an error for consent.
            None => howdah_http::text(StatusCode::BAD_REQUEST, "Only an AdmissionReview is taken here.\n"),
        }
    };
    match howdah_http::serve_with(listener, LIMITS, |stream| tls.accept(stream), respond).await {}
}

async fn review(request: Request) -> Option<Value> {
    let body = Limited::new(request.into_body(), MOST_BYTES).collect().await.ok()?;
    serde_json::from_slice(&body.to_bytes()).ok()
}
