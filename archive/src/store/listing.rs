//! S3's listing of versions and delete markers.

use jiff::Timestamp;
use object_store::path::Path;
use reqwest::Method;
use serde::Deserialize;

use super::s3::{S3, failed};

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Page {
    /// By key, and then the newest first.
    #[serde(default)]
    pub version: Vec<Version>,
    #[serde(default)]
    pub delete_marker: Vec<Version>,
    #[serde(default)]
    pub common_prefixes: Vec<Folder>,
    pub is_truncated: bool,
    #[serde(default)]
    next_key_marker: String,
    #[serde(default)]
    next_version_id_marker: String,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Version {
    pub key: String,
    pub version_id: String,
    pub is_latest: bool,
    pub last_modified: Timestamp,
    #[serde(default)]
    pub size: u64,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Folder {
    pub prefix: String,
}

/// The version after which a listing goes on. The default is its start.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Marker {
    key: String,
    version_id: String,
}

impl Page {
    pub fn next(&self) -> Option<Marker> {
        let marker = Marker { key: self.next_key_marker.clone(), version_id: self.next_version_id_marker.clone() };
        (self.is_truncated && !marker.key.is_empty()).then_some(marker)
    }

    /// The key whose versions may go on in the next page.
    pub fn cut(&self) -> Option<&str> {
        let keys = self.version.iter().chain(&self.delete_marker).map(|version| version.key.as_str());
        keys.max().filter(|_| self.is_truncated)
    }
}

impl S3 {
    /// With the `delimiter` "/" it names folders, and with none it goes into them.
    pub async fn versions(&self, prefix: &str, delimiter: &str, after: &Marker) -> object_store::Result<Page> {
        let mut query = vec![
            ("prefix", prefix),
            ("delimiter", delimiter),
            ("key-marker", &after.key),
            ("version-id-marker", &after.version_id),
        ];
        query.retain(|(_, value)| !value.is_empty());
        query.push(("versions", ""));
        let xml = self.request(Method::GET, &Path::default(), &query).await?;
        let page: Page = quick_xml::de::from_reader(&xml[..]).map_err(|_| failed("status code: 400"))?;
        if page.next().as_ref() == Some(after) { Err(failed("the listing does not move on")) } else { Ok(page) }
    }
}
