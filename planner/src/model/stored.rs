//! An object as the API server has it.
//!
//! It stays JSON, since a patch must leave alone the fields that this release does not know. Everything else reads it
//! through these methods.

use std::collections::BTreeMap;

use howdah_contract::pod::RECORD_KEY;
use howdah_crds::network_spec::Services;
use howdah_quorum::{Record, RecordError};
use jiff::Timestamp;
use k8s_openapi::ByteString;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::labels::STAMP_ANNOTATION;

/// The entries of a Secret that are text.
pub type SecretData = BTreeMap<String, String>;

#[derive(Clone, Copy)]
pub struct Stored<'a>(pub &'a Value);

impl<'a> Stored<'a> {
    pub fn parse<K: DeserializeOwned>(self) -> Option<K> {
        K::deserialize(self.0).ok()
    }

    /// Its `spec` or `status`. One that is missing or cannot be read is empty.
    pub fn parse_part<T: DeserializeOwned + Default>(self, part: &str) -> T {
        T::deserialize(&self.0[part]).unwrap_or_default()
    }

    fn metadata(self, field: &str) -> Option<&'a str> {
        self.0["metadata"][field].as_str()
    }

    pub fn uid(self) -> Option<&'a str> {
        self.metadata("uid")
    }

    pub fn version(self) -> Option<&'a str> {
        self.metadata("resourceVersion")
    }

    pub fn generation(self) -> Option<i64> {
        self.0["metadata"]["generation"].as_i64()
    }

    pub fn created(self) -> Option<Timestamp> {
        self.metadata("creationTimestamp")?.parse().ok()
    }

    pub fn is_deleted(self) -> bool {
        !self.0["metadata"]["deletionTimestamp"].is_null()
    }

    pub fn label(self, name: &str) -> Option<&'a str> {
        self.0["metadata"]["labels"][name].as_str()
    }

    pub fn annotation(self, name: &str) -> Option<&'a str> {
        self.0["metadata"]["annotations"][name].as_str()
    }

    pub fn all_annotations(self) -> BTreeMap<String, String> {
        BTreeMap::deserialize(&self.0["metadata"]["annotations"]).unwrap_or_default()
    }

    pub fn has_owner(self, uid: &str) -> bool {
        self.0["metadata"]["ownerReferences"].as_array().into_iter().flatten().any(|owner| owner["uid"] == uid)
    }

    /// Nobody has changed the spec of this StatefulSet or CronJob since Howdah wrote it.
    pub fn is_unedited(self) -> bool {
        let stamp = self.annotation(STAMP_ANNOTATION).and_then(|stamp| stamp.split_once('/'));
        stamp.and_then(|(_, generation)| generation.parse().ok()) == self.generation()
    }

    /// Of a ConfigMap.
    pub fn entry(self, key: &str) -> Option<&'a str> {
        self.0["data"][key].as_str()
    }

    /// Of `NAME-leadership`.
    pub fn record(self) -> Option<Result<Record, RecordError>> {
        self.entry(RECORD_KEY).map(Record::from_json)
    }

    pub fn secret_data(self) -> SecretData {
        let text = |encoded| String::from_utf8(ByteString::deserialize(encoded).ok()?.0).ok();
        let entries = self.0["data"].as_object().into_iter().flatten();
        entries.filter_map(|(key, encoded)| Some((key.clone(), text(encoded)?))).collect()
    }

    /// Of a Service.
    pub fn selector(self) -> Option<BTreeMap<String, String>> {
        BTreeMap::deserialize(&self.0["spec"]["selector"]).ok()
    }

    /// Of a PostgresCluster, whose spec may not parse as a whole.
    pub fn accepted_services(self) -> Option<Services> {
        Services::deserialize(&self.0["status"]["acceptedSpec"]["services"]).ok()
    }
}
