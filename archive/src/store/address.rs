//! The `url` and the `endpoint` of a repository.

use reqwest::Url;

use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Provider {
    S3,
    Google,
    Azure,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Address {
    pub provider: Provider,
    pub bucket: String,
    /// From `az://CONTAINER@ACCOUNT`.
    pub account: Option<String>,
    pub prefix: String,
}

impl Address {
    /// The errors do not repeat the text, in which people sometimes put a password.
    pub fn parse(url: &str) -> Result<Self> {
        let bad = |why: &str| {
            Error::Invalid(format!("url {why}. Write s3://BUCKET/PREFIX, gs://BUCKET/PREFIX or az://CONTAINER/PREFIX"))
        };
        let (scheme, rest) = url.trim().split_once("://").ok_or_else(|| bad("has no scheme"))?;
        let provider = match scheme.to_ascii_lowercase().as_str() {
            "s3" | "s3a" => Provider::S3,
            "gs" | "gcs" => Provider::Google,
            "az" | "azure" | "abfs" | "abfss" => Provider::Azure,
            "http" | "https" => return Err(bad("is a server's address, which belongs in endpoint")),
            _ => return Err(bad("has an unknown scheme")),
        };
        let (authority, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        let (bucket, account) = match authority.split_once('@') {
            Some((container, host)) if provider == Provider::Azure => (container, host.split('.').next()),
            _ => (authority, None),
        };
        if !is_name(bucket) || !account.is_none_or(is_name) {
            return Err(bad("does not begin with a bucket's name"));
        }
        let steps: Vec<&str> = prefix.split('/').filter(|step| !step.is_empty()).collect();
        if steps.iter().any(|step| [".", ".."].contains(step) || step.contains(|c: char| c.is_control() || c == '?')) {
            return Err(bad("has a query, a control character, or . or .. as a step"));
        }
        Ok(Self { provider, bucket: bucket.to_owned(), account: account.map(str::to_owned), prefix: steps.join("/") })
    }
}

/// Whether it can stand in a host name.
pub fn is_name(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.len() <= 255
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        && Url::parse(&format!("https://{text}.example")).is_ok()
}

#[derive(Clone, Debug)]
pub struct Endpoint(Url);

impl Endpoint {
    pub fn parse(text: &str) -> Result<Self> {
        let text = text.trim();
        let url = if text.contains("://") { Url::parse(text) } else { Url::parse(&format!("https://{text}")) };
        let plain = |url: &Url| {
            let extras = url.password().or(url.query()).or(url.fragment());
            matches!(url.scheme(), "http" | "https") && url.username().is_empty() && extras.is_none()
        };
        url.ok().filter(plain).map(Self).ok_or_else(|| {
            Error::Invalid("endpoint must be like https://s3.example.com:9000, with no password or query".to_owned())
        })
    }

    pub fn is_plain_http(&self) -> bool {
        self.0.scheme() == "http"
    }

    pub fn base(&self) -> &str {
        self.0.as_str().trim_end_matches('/')
    }

    /// With the bucket in the host name, where it may be already.
    pub fn of_bucket(&self, bucket: &str) -> Result<Self> {
        let mut url = self.0.clone();
        match self.0.domain() {
            Some(host) if host.starts_with(&format!("{bucket}.")) => Ok(Self(url)),
            Some(host) if url.set_host(Some(&format!("{bucket}.{host}"))).is_ok() => Ok(Self(url)),
            _ => Err(Error::Invalid("pathStyle must be true when endpoint is an IP address".to_owned())),
        }
    }

    /// From a host such as `s3.eu-central-1.amazonaws.com`, whose store takes no signature for another region.
    pub fn region(&self) -> Option<&str> {
        let rest = self.0.domain()?.strip_prefix("s3.")?;
        let domains = [".amazonaws.com", ".backblazeb2.com", ".wasabisys.com", ".scw.cloud"];
        domains.iter().find_map(|domain| rest.strip_suffix(domain))?.rsplit('.').next()
    }

    /// From `ACCOUNT.blob.core.windows.net` and its kin in other Azure clouds.
    pub fn account(&self) -> Option<&str> {
        self.0.domain()?.split_once(".blob.").and_then(|(account, _)| account.split('.').next())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_read_as_people_write_them() {
        for (url, provider, bucket, account, prefix) in [
            ("s3://b", Provider::S3, "b", None, ""),
            (" S3://my.bucket//a b/ü/\n", Provider::S3, "my.bucket", None, "a b/ü"),
            ("gs://b/p/", Provider::Google, "b", None, "p"),
            ("az://c@acme.blob.core.windows.net/p", Provider::Azure, "c", Some("acme"), "p"),
        ] {
            let (bucket, account, prefix) = (bucket.into(), account.map(Into::into), prefix.into());
            assert_eq!(Address::parse(url), Ok(Address { provider, bucket, account, prefix }));
        }
        for bad in
            ["b/p", "s3:///p", "s3://k:hunter2@b", "https://b", "s3://b/../c", "az://c/p?sig=hunter2", "s3://a b"]
        {
            assert!(!Address::parse(bad).unwrap_err().to_string().contains("hunter2"));
        }
    }

    #[test]
    fn endpoints_are_too() {
        let endpoint = |text| Endpoint::parse(text).unwrap();
        assert_eq!(endpoint("minio:9000/").base(), "https://minio:9000");
        assert_eq!(endpoint("http://[::1]:9000").base(), "http://[::1]:9000");
        assert_eq!(endpoint("s3.example.com").of_bucket("b").unwrap().base(), "https://b.s3.example.com");
        assert_eq!(endpoint("b.s3.example.com").of_bucket("b").unwrap().base(), "https://b.s3.example.com");
        assert!(endpoint("10.0.0.1").of_bucket("b").is_err());
        assert_eq!(endpoint("s3.dualstack.eu-west-1.amazonaws.com").region(), Some("eu-west-1"));
        assert_eq!(endpoint("s3.amazonaws.com").region(), None);
        assert_eq!(endpoint("acme.blob.core.windows.net").account(), Some("acme"));
        for bad in ["ftp://x", "https://k:s@x", "https://x?sig=1", "", "a b"] {
            assert!(Endpoint::parse(bad).is_err(), "{bad}");
        }
    }
}
