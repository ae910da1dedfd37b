//! What S3 needs beside its ordinary client.

use std::sync::OnceLock;
use std::time::Duration;

use bytes::Bytes;
use object_store::ClientOptions;
use object_store::aws::{AmazonS3, AmazonS3Builder, Checksum};
use object_store::client::{HttpClient, HttpConnector, HttpRequest, HttpRequestBody};
use object_store::path::Path;
use object_store::signer::{SignedUrlOptions, Signer};
use reqwest::Method;

use super::tls::Connector;

const SIGNATURE_LIFE: Duration = Duration::from_secs(900);

pub struct S3 {
    pub client: AmazonS3,
    pub builder: AmazonS3Builder,
    pub connector: Connector,
    pub options: ClientOptions,
    /// The client that writes, once the bucket has asked for checksums.
    pub checksumming: OnceLock<AmazonS3>,
    pub http: OnceLock<HttpClient>,
}

impl S3 {
    /// Object Lock demands a checksum, which some other stores refuse.
    pub fn start_checksums(&self) -> object_store::Result<&AmazonS3> {
        let builder = self.builder.clone().with_credentials(self.client.credentials().clone());
        let client = builder.with_checksum_algorithm(Checksum::SHA256).build()?;
        Ok(self.checksumming.get_or_init(|| client))
    }

    /// A request that the client has no call for. Its errors read like the client's own.
    pub async fn request(&self, method: Method, path: &Path, query: &[(&str, &str)]) -> object_store::Result<Bytes> {
        let options = SignedUrlOptions::new().with_query(query.to_vec());
        let url = self.client.signed_url_opts(method.clone(), path, SIGNATURE_LIFE, &options).await?;
        let mut request = HttpRequest::new(HttpRequestBody::empty());
        *request.method_mut() = method;
        *request.uri_mut() = url.as_str().parse().map_err(failed)?;
        let http = match self.http.get() {
            Some(http) => http,
            None => self.connector.connect(&self.options).map(|http| self.http.get_or_init(|| http))?,
        };
        let response = http.execute(request).await.map_err(failed)?;
        let (status, body) = (response.status(), response.into_body().bytes().await.map_err(failed)?);
        if status.is_success() {
            return Ok(body);
        }
        Err(failed(format!("status code: {status}: {}", String::from_utf8_lossy(&body))))
    }
}

pub fn failed(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> object_store::Error {
    object_store::Error::Generic { store: "S3", source: cause.into() }
}
