//! Reads a versioned S3 bucket as it was at some time, whatever has been deleted or overwritten since.

use std::collections::BTreeMap;

use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use jiff::Timestamp;

use super::cloud::Cloud;
use super::listing::{Marker, Page, Version};
use super::{Children, Entry};
use crate::{Error, Result};

/// Of each key that a listing has come to: its last change up to the time, and whether that deleted it.
struct Replay {
    at: Timestamp,
    changes: BTreeMap<String, (Version, bool)>,
}

impl Replay {
    /// Returns the objects that were there, of the keys that are done with.
    fn read(&mut self, page: &Page) -> Vec<Version> {
        // Times may be in whole seconds. Among equals the listing has the newest first, and data beats a deletion.
        let rank = |version: &Version, is_deletion: bool| (version.last_modified, version.is_latest, !is_deletion);
        let changes = page.version.iter().map(|version| (version, false));
        for (version, is_deletion) in changes.chain(page.delete_marker.iter().map(|marker| (marker, true))) {
            let known = self.changes.get(&version.key).map(|(known, is_deletion)| rank(known, *is_deletion));
            if version.last_modified <= self.at && known < Some(rank(version, is_deletion)) {
                self.changes.insert(version.key.clone(), (version.clone(), is_deletion));
            }
        }
        let done = self.changes.extract_if(.., |key, _| Some(key.as_str()) != page.cut());
        done.filter_map(|(_, (version, is_deletion))| (!is_deletion).then_some(version)).collect()
    }
}

/// The objects and the folders whose keys begin with `prefix`. A folder may have been empty then.
fn list(cloud: &Cloud, prefix: String, at: Timestamp) -> BoxStream<'_, Result<(Vec<Version>, Vec<String>)>> {
    let start = (Some(Marker::default()), Replay { at, changes: BTreeMap::new() }, prefix);
    let pages = stream::try_unfold(start, move |(marker, mut replay, prefix)| async move {
        let Some(marker) = marker else { return Ok(None) };
        let s3 = cloud.s3.as_ref().ok_or_else(only_s3)?;
        let page = cloud.ask("use s3:ListBucketVersions on", || s3.versions(&prefix, "/", &marker)).await?;
        let (objects, next) = (replay.read(&page), page.next());
        let folders = page.common_prefixes.into_iter().map(|folder| folder.prefix).collect();
        Ok(Some(((objects, folders), (next, replay, prefix))))
    });
    pages.boxed()
}

pub fn only_s3() -> Error {
    Error::Invalid("only an S3 bucket can be read as of a time. Remove asOf".to_owned())
}

pub fn pages<'a>(cloud: &'a Cloud, folder: &str, stem: &str, at: Timestamp) -> BoxStream<'a, Result<Children>> {
    let folder = Some(format!("{}/", cloud.path(folder))).filter(|folder| folder != "/").unwrap_or_default();
    let pages = list(cloud, format!("{folder}{stem}"), at).map_ok(move |(objects, folders)| {
        let name = |key: &str| Some(key.strip_prefix(&folder)?.trim_end_matches('/').to_owned());
        let entry = |version: &Version| {
            Some(Entry { name: name(&version.key)?, bytes: version.size, modified: version.last_modified })
        };
        Children {
            folders: folders.iter().filter_map(|folder| name(folder)).collect(),
            objects: objects.iter().filter_map(entry).collect(),
        }
    });
    pages.boxed()
}

/// The id of the version that an object had, if it was there.
pub async fn version(cloud: &Cloud, object: &str, at: Timestamp) -> Result<Option<String>> {
    let key = cloud.path(object).to_string();
    let mut pages = list(cloud, key.clone(), at);
    while let Some((objects, _)) = pages.try_next().await? {
        if let Some(version) = objects.into_iter().find(|version| version.key == key) {
            return Ok(Some(version.version_id));
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn page(is_truncated: bool, changes: &[(&str, &str, u8)]) -> Page {
        let change = |(key, id, second): &(&str, &str, u8)| {
            let tag = if *id == "gone" { "DeleteMarker" } else { "Version" };
            let time = format!("<LastModified>1970-01-01T00:00:{second:02}Z</LastModified>");
            format!("<{tag}><Key>{key}</Key><VersionId>{id}</VersionId><IsLatest>false</IsLatest>{time}</{tag}>")
        };
        let changes: String = changes.iter().map(change).collect();
        quick_xml::de::from_str(&format!("<List><IsTruncated>{is_truncated}</IsTruncated>{changes}</List>")).unwrap()
    }

    #[test]
    fn each_key_has_its_last_change_up_to_the_time_even_across_pages() {
        let pages = [
            page(true, &[("a", "gone", 9), ("a", "a2", 4), ("a", "a1", 4), ("b", "b2", 6), ("c", "gone", 3)]),
            page(true, &[("c", "c1", 2), ("d", "d3", 7), ("d", "d2", 5)]),
            page(false, &[("d", "d1", 1), ("e", "gone", 5), ("e", "e1", 5)]),
        ];
        let mut replay = Replay { at: Timestamp::from_second(5).unwrap(), changes: BTreeMap::new() };
        let found = pages.iter().flat_map(|page| replay.read(page)).map(|version| version.version_id);
        assert_eq!(found.collect::<Vec<_>>(), ["a2", "d2", "e1"]);
    }
}
