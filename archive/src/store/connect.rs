//! Builds the client of a bucket. With a credentials Secret, nothing is taken from the pod's identity.

use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use object_store::aws::{self, AmazonS3Builder, AmazonS3ConfigKey as S3};
use object_store::azure::{AzureConfigKey as Azure, MicrosoftAzureBuilder};
use object_store::gcp::{GoogleCloudStorageBuilder, GoogleConfigKey as Google};
use object_store::path::Path;
use object_store::{BackoffConfig, ClientOptions, RetryConfig};

use super::address::{Address, Endpoint, Provider, is_name};
use super::cloud::{Bucket, Cloud};
use super::credentials::Secret;
use super::s3;
use super::tls::{self, Connector};
use crate::{Access, Checksum, Error, Result};

const S3_IDENTITY: &[S3] = &[
    S3::AccessKeyId,
    S3::SecretAccessKey,
    S3::Token,
    S3::WebIdentityTokenFile,
    S3::RoleArn,
    S3::RoleSessionName,
    S3::StsEndpoint,
    S3::ContainerCredentialsRelativeUri,
    S3::ContainerCredentialsFullUri,
    S3::ContainerAuthorizationTokenFile,
    S3::MetadataEndpoint,
];
const GOOGLE_IDENTITY: &[Google] = &[Google::ApplicationCredentials];
const AZURE_IDENTITY: &[Azure] = &[
    Azure::ClientId,
    Azure::ClientSecret,
    Azure::AuthorityId,
    Azure::AuthorityHost,
    Azure::FederatedTokenFile,
    Azure::MsiEndpoint,
];

struct Settings<'a> {
    access: &'a Access,
    address: &'a Address,
    endpoint: Option<Endpoint>,
    secret: Option<Secret>,
    connector: Connector,
}

pub fn connect(url: &str, access: &Access) -> Result<Cloud> {
    #[allow(deprecated, reason = "the other provider does not link statically without more of a C toolchain")]
    let _already_installed = rustls::crypto::ring::default_provider().install_default();
    let address = Address::parse(url)?;
    let endpoint = given(&access.endpoint).map(Endpoint::parse).transpose()?;
    let (secret, connector) =
        (access.credentials.as_ref().map(Secret::new), Connector::trusting(access.ca.as_deref())?);
    let settings = Settings { access, address: &address, endpoint, secret, connector };
    let (store, s3): (Arc<dyn Bucket>, _) = match address.provider {
        Provider::S3 => {
            let s3 = settings.s3()?;
            (Arc::new(s3.client.clone()), Some(Box::new(s3)))
        }
        Provider::Google => (settings.google()?, None),
        Provider::Azure => (settings.azure()?, None),
    };
    let prefix = Path::parse(&address.prefix).map_err(|_| Error::Invalid("the prefix in url is no path".to_owned()))?;
    let (url, has_secret, (pace, is_versioned, has_tried_generation)) =
        (url.trim().into(), settings.secret.is_some(), Default::default());
    Ok(Cloud {
        provider: address.provider,
        store,
        s3,
        prefix,
        url,
        has_secret,
        as_of: access.as_of,
        pace,
        is_versioned,
        has_tried_generation,
    })
}

impl Settings<'_> {
    fn s3(&self) -> Result<s3::S3> {
        let (access, bucket) = (self.access, &self.address.bucket);
        let credentials = self.secret.as_ref().map_or_else(|| Ok(self.identity(S3_IDENTITY)), Secret::s3)?;
        let in_secret = self.secret.as_ref().map(Secret::region).transpose()?.flatten();
        let region = given(&access.region)
            .or(in_secret.as_deref())
            .or(self.endpoint.as_ref().and_then(Endpoint::region))
            .or(self.variable("AWS_REGION"))
            .or(self.variable("AWS_DEFAULT_REGION"))
            .unwrap_or("us-east-1");
        if !is_name(region) {
            return Err(Error::Invalid("region must be a name such as eu-west-1".to_owned()));
        }
        // Amazon's certificates do not cover a bucket with a dot in its name.
        let path_style = access.path_style.unwrap_or(self.endpoint.is_some() || bucket.contains('.'));
        let mut builder = AmazonS3Builder::new()
            .with_bucket_name(bucket)
            .with_region(region)
            .with_virtual_hosted_style_request(!path_style)
            // TLS protects the body already, and hashing it takes a core.
            .with_unsigned_payload(!self.endpoint.as_ref().is_some_and(Endpoint::is_plain_http))
            // Not every clone can delete many objects in one request.
            .with_disable_bulk_delete(self.endpoint.is_some())
            .with_client_options(self.options(self.endpoint.as_ref()))
            .with_http_connector(self.connector.clone())
            .with_retry(quick_retry());
        if let Some(endpoint) = &self.endpoint {
            builder =
                builder.with_endpoint(if path_style { endpoint.clone() } else { endpoint.of_bucket(bucket)? }.base());
        }
        builder = match access.checksum {
            Checksum::None => builder,
            Checksum::Sha256 => builder.with_checksum_algorithm(aws::Checksum::SHA256),
            Checksum::Crc64Nvme => builder.with_checksum_algorithm(aws::Checksum::CRC64NVME),
        };
        if let Some(key) = given(&access.kms_key) {
            builder = builder.with_sse_kms_encryption(key);
        }
        let builder = credentials.into_iter().fold(builder, |builder, (key, value)| builder.with_config(key, value));
        let (client, options) = (built(builder.clone().build())?, self.options(self.endpoint.as_ref()));
        let (checksumming, http) = Default::default();
        Ok(s3::S3 { client, builder, connector: self.connector.clone(), options, checksumming, http })
    }

    fn google(&self) -> Result<Arc<dyn Bucket>> {
        let credentials = match &self.secret {
            Some(secret) => vec![(Google::ServiceAccountKey, secret.google()?.to_owned())],
            None => self.identity(GOOGLE_IDENTITY),
        };
        let endpoint = self.endpoint.as_ref().map(|endpoint| (Google::BaseUrl, endpoint.base().to_owned()));
        let builder = GoogleCloudStorageBuilder::new()
            .with_bucket_name(&self.address.bucket)
            .with_client_options(self.options(self.endpoint.as_ref()))
            .with_http_connector(self.connector.clone())
            .with_retry(quick_retry());
        let settings = credentials.into_iter().chain(endpoint);
        Ok(Arc::new(built(settings.fold(builder, |builder, (key, value)| builder.with_config(key, value)).build())?))
    }

    fn azure(&self) -> Result<Arc<dyn Bucket>> {
        let (credentials, account, endpoint) = match &self.secret {
            Some(secret) => (secret.azure()?, secret.azure_account()?, secret.azure_endpoint()?),
            None => (self.identity(AZURE_IDENTITY), None, None),
        };
        let endpoint = self.endpoint.clone().map(Ok).or(endpoint.as_deref().map(Endpoint::parse)).transpose()?;
        let account = (self.address.account.as_deref().or(account.as_deref()))
            .or(endpoint.as_ref().and_then(Endpoint::account))
            .or(self.variable("AZURE_STORAGE_ACCOUNT"))
            .filter(|account| is_name(account))
            .ok_or_else(|| {
                Error::Invalid(
                    "the storage account is not named. Add AZURE_STORAGE_ACCOUNT to credentialsSecret, or set \
                     endpoint to https://ACCOUNT.blob.core.windows.net"
                        .to_owned(),
                )
            })?;
        let builder = MicrosoftAzureBuilder::new()
            .with_account(account)
            .with_container_name(&self.address.bucket)
            .with_client_options(self.options(endpoint.as_ref()))
            .with_http_connector(self.connector.clone())
            .with_retry(quick_retry());
        let endpoint = endpoint.as_ref().map(|endpoint| (Azure::Endpoint, endpoint.base().to_owned()));
        let settings = credentials.into_iter().chain(endpoint);
        Ok(Arc::new(built(settings.fold(builder, |builder, (key, value)| builder.with_config(key, value)).build())?))
    }

    fn variable(&self, name: &str) -> Option<&str> {
        self.access.environment.get(name).map(|value| value.trim()).filter(|value| !value.is_empty())
    }

    /// The variables that say who the pod is. Those that would move the repository or weaken TLS are left out.
    fn identity<K: FromStr + PartialEq>(&self, wanted: &[K]) -> Vec<(K, String)> {
        let settings = self.access.environment.keys().filter_map(|name| {
            let key = name.to_ascii_lowercase().parse().ok().filter(|key| wanted.contains(key))?;
            Some((key, self.variable(name)?.to_owned()))
        });
        settings.collect()
    }

    fn options(&self, endpoint: Option<&Endpoint>) -> ClientOptions {
        let plain = endpoint.is_some_and(Endpoint::is_plain_http);
        ClientOptions::new()
            .with_allow_http(plain)
            // No TLS is spoken then, and an image without roots will do.
            .with_no_system_certificates(plain && self.secret.is_some() && self.address.provider == Provider::S3)
            // The store sets deadlines that grow with the size of an object.
            .with_timeout_disabled()
            .with_pool_idle_timeout(tls::IDLE)
    }
}

fn given(setting: &Option<String>) -> Option<&str> {
    setting.as_deref().map(str::trim).filter(|text| !text.is_empty())
}

/// One more try for each request, so that a stale connection costs no pause.
fn quick_retry() -> RetryConfig {
    let backoff =
        BackoffConfig { init_backoff: Duration::from_millis(20), max_backoff: Duration::from_millis(200), base: 2.0 };
    RetryConfig { backoff, max_retries: 1, retry_timeout: Duration::from_secs(3) }
}

/// The builder's own message may quote a credential.
fn built<T>(store: object_store::Result<T>) -> Result<T> {
    let text = match store {
        Ok(store) => return Ok(store),
        Err(object_store::Error::Generic { store: "HTTP client", .. }) => {
            "no CA certificate can be loaded. Check caSecret, or that SSL_CERT_FILE names a bundle"
        }
        Err(_) => "the credentials are malformed. Put them in credentialsSecret exactly as the cloud issued them",
    };
    Err(Error::Invalid(text.to_owned()))
}
