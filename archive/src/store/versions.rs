//! A versioned bucket keeps what is deleted or overwritten. This removes the versions that are of no more use.
//!
//! No current version is ever removed, and a delete marker only after all that it hides.

use std::collections::BTreeSet;

use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use jiff::{SignedDuration, Timestamp};
use object_store::path::Path;
use reqwest::Method;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::cloud::Cloud;
use super::listing::{Marker, Page, Version};
use super::s3::S3;
use crate::{Error, Result};

const DELETIONS_AT_ONCE: usize = 16;

/// Says by its name within the folder, and the time when it was written, whether a version may go.
pub type Spent<'a> = &'a (dyn Fn(&str, Timestamp) -> bool + Sync);

/// What a removal had to leave.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Left {
    /// The bucket's lock still protects some. A later removal gets them.
    pub locked: bool,
    /// Why the space is not freed, with the remedy.
    pub hindrance: Option<String>,
}

impl Left {
    pub(crate) fn add(&mut self, other: Self) {
        self.locked |= other.locked;
        self.hindrance = self.hindrance.take().or(other.hindrance);
    }
}

/// Of the bucket's lifecycle, or of its Object Lock.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Configuration {
    rule: Vec<Rule>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Rule {
    status: String,
    prefix: String,
    filter: Filter,
    noncurrent_version_expiration: Option<IgnoredAny>,
    default_retention: Period,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Filter {
    prefix: String,
    tag: Vec<IgnoredAny>,
    and: Option<Box<Filter>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Period {
    days: u16,
    years: u16,
}

impl Configuration {
    fn expires_versions_under(&self, prefix: &str) -> bool {
        self.rule.iter().any(|rule| {
            let filter = rule.filter.and.as_deref().unwrap_or(&rule.filter);
            let applies =
                filter.tag.is_empty() && [&rule.prefix, &filter.prefix].iter().all(|start| prefix.starts_with(*start));
            applies && rule.status == "Enabled" && rule.noncurrent_version_expiration.is_some()
        })
    }

    fn lock(&self) -> Option<SignedDuration> {
        let Period { days, years } = self.rule.first()?.default_retention;
        Some(SignedDuration::from_hours(24 * (i64::from(days) + 365 * i64::from(years))))
    }
}

struct Removal<'a> {
    cloud: &'a Cloud,
    s3: &'a S3,
    prefix: String,
    spent: Spent<'a>,
    /// The bucket's owner has said how long versions stay, so only the markers that hide none are removed.
    has_rule: bool,
    /// What was written later is not worth trying.
    locked_from: Timestamp,
}

pub async fn remove(cloud: &Cloud, folder: &str, spent: Spent<'_>) -> Result<Left> {
    let hindered = |remedy: &str| {
        let hindrance =
            format!("{} keeps what is deleted as earlier versions, which take up space. {remedy}", cloud.url);
        Ok(Left { locked: false, hindrance: Some(hindrance) })
    };
    let Some(s3) = &cloud.s3 else {
        return hindered("Unless it has one, give it a lifecycle rule that deletes noncurrent versions");
    };
    let prefix = format!("{}/", cloud.path(folder));
    let mut removal = Removal { cloud, s3, prefix, spent, has_rule: false, locked_from: Timestamp::MAX };
    removal.has_rule = removal.configuration("lifecycle").await?.expires_versions_under(&removal.prefix);
    let lock = removal.configuration("object-lock").await?.lock();
    removal.locked_from = lock.and_then(|lock| Timestamp::now().checked_sub(lock).ok()).unwrap_or(Timestamp::MAX);
    match removal.run().await {
        Err(Error::Refused(_)) if removal.has_rule => Ok(Left::default()),
        Err(Error::Refused(_)) => hindered(
            "Allow s3:ListBucketVersions and s3:DeleteObjectVersion. Or give the bucket a lifecycle rule with \
             NoncurrentVersionExpiration and ExpiredObjectDeleteMarker, and allow s3:GetLifecycleConfiguration",
        ),
        outcome => outcome,
    }
}

impl Removal<'_> {
    async fn request(&self, method: Method, path: &Path, query: &[(&str, &str)]) -> Result<bytes::Bytes> {
        self.cloud.ask("remove versions from", || self.s3.request(method.clone(), path, query)).await
    }

    /// One that may not be read counts as none.
    async fn configuration(&self, name: &str) -> Result<Configuration> {
        match self.request(Method::GET, &Path::default(), &[(name, "")]).await {
            Err(error) if error.is_transient() => Err(error),
            xml => Ok(xml.ok().and_then(|xml| quick_xml::de::from_reader(&xml[..]).ok()).unwrap_or_default()),
        }
    }

    async fn page(&self, after: &Marker) -> Result<Page> {
        self.cloud.ask("remove versions from", || self.s3.versions(&self.prefix, "", after)).await
    }

    async fn run(&self) -> Result<Left> {
        let (mut left, mut next) = (Left::default(), Some(self.page(&Marker::default()).await?));
        while let Some(page) = next.take() {
            // A listing goes on from a version, which must still be there.
            if let Some(marker) = page.next() {
                next = Some(self.page(&marker).await?);
            }
            left.locked |= self.thin_out(&page).await?;
        }
        Ok(left)
    }

    /// Returns whether anything was locked.
    async fn thin_out(&self, page: &Page) -> Result<bool> {
        let is_spent = |version: &Version| {
            version.key.strip_prefix(&self.prefix).is_some_and(|name| (self.spent)(name, version.last_modified))
        };
        let mut remaining: BTreeSet<&str> = page.cut().into_iter().collect();
        let (mut doomed, mut locked) = (Vec::new(), false);
        for version in &page.version {
            let is_due = !version.is_latest && !self.has_rule && is_spent(version);
            if is_due && version.last_modified < self.locked_from {
                doomed.push(version);
            } else {
                locked |= is_due;
                remaining.insert(&version.key);
            }
        }
        let refused = self.delete_all(doomed).await?;
        locked |= !refused.is_empty();
        remaining.extend(refused);
        let markers =
            page.delete_marker.iter().filter(|marker| !remaining.contains(marker.key.as_str()) && is_spent(marker));
        let markers = markers.collect();
        self.delete_all(markers).await.map(|_| locked)
    }

    /// Returns the keys of those that are locked.
    fn delete_all<'a>(&'a self, versions: Vec<&'a Version>) -> BoxFuture<'a, Result<Vec<&'a str>>> {
        let deletions: Vec<_> = versions.into_iter().map(|version| self.delete(version).boxed()).collect();
        let outcomes = stream::iter(deletions).buffer_unordered(DELETIONS_AT_ONCE).try_collect::<Vec<_>>();
        outcomes.map(|outcomes| Ok(outcomes?.into_iter().flatten().collect())).boxed()
    }

    async fn delete<'a>(&self, version: &'a Version) -> Result<Option<&'a str>> {
        let Ok(path) = Path::parse(&version.key) else { return Ok(None) };
        match self.request(Method::DELETE, &path, &[("versionId", &version.version_id)]).await {
            Err(Error::Locked(_)) => Ok(Some(&version.key)),
            outcome => outcome.map(|_| None),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_rule_that_expires_the_repositorys_versions_counts() {
        let expiry = "<NoncurrentVersionExpiration><NoncurrentDays>7</NoncurrentDays></NoncurrentVersionExpiration>";
        let tag = "<Tag><Key>a</Key><Value>b</Value></Tag>";
        for (status, rest, expected) in [
            ("Enabled", format!("<Filter></Filter>{expiry}"), true),
            ("Enabled", format!("<Filter><Prefix/></Filter>{expiry}"), true),
            ("Enabled", format!("<Prefix>shop/</Prefix>{expiry}"), true),
            ("Enabled", format!("<Prefix>logs/</Prefix>{expiry}"), false),
            ("Enabled", format!("<Filter><Prefix>logs/</Prefix></Filter>{expiry}"), false),
            ("Enabled", format!("<Filter><And><Prefix>shop</Prefix>{tag}{tag}</And></Filter>{expiry}"), false),
            ("Disabled", expiry.to_owned(), false),
            ("Enabled", "<Expiration><Days>1</Days></Expiration>".to_owned(), false),
        ] {
            let xml = format!("<Lifecycle><Rule><ID>x</ID><Status>{status}</Status>{rest}</Rule></Lifecycle>");
            let configuration: Configuration = quick_xml::de::from_str(&xml).unwrap();
            assert_eq!(configuration.expires_versions_under("shop/a/"), expected, "{xml}");
        }
    }
}
