//! Where a repository is, and how to get in.

use std::collections::BTreeMap;
use std::path::PathBuf;

use jiff::Timestamp;

/// The data of a Secret.
pub type Entries = BTreeMap<String, Vec<u8>>;

/// It holds secrets, and so has no `Debug`.
#[derive(Clone, PartialEq, Eq)]
pub struct Access {
    pub location: Location,
    /// `https://` unless it says `http://`.
    pub endpoint: Option<String>,
    pub region: Option<String>,
    /// Unset, buckets are in the path with an `endpoint`, and in the host name without.
    pub path_style: Option<bool>,
    pub checksum: Checksum,
    /// The key with which S3 is to encrypt each object.
    pub kms_key: Option<String>,
    /// A versioned S3 bucket is read as it was then, and not written to.
    pub as_of: Option<Timestamp>,
    /// Unset, the pod's cloud identity is used.
    pub credentials: Option<Entries>,
    /// Certificates to trust beside the system's, as PEM. Other blocks, such as keys, are ignored.
    pub ca: Option<Vec<u8>>,
    /// age identities. What is written is encrypted to all of them.
    pub keys: Option<Entries>,
    /// The variables that describe the pod's cloud identity.
    pub environment: BTreeMap<String, String>,
}

impl Access {
    /// Defaults, and the environment of this process.
    pub fn at(location: Location) -> Self {
        let environment = std::env::vars_os()
            .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()))
            .filter(|(name, _)| ["AWS_", "AZURE_", "GOOGLE_"].iter().any(|cloud| name.starts_with(cloud)))
            .collect();
        Self {
            location,
            endpoint: None,
            region: None,
            path_style: None,
            checksum: Checksum::None,
            kms_key: None,
            as_of: None,
            credentials: None,
            ca: None,
            keys: None,
            environment,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Location {
    /// `s3://`, `gs://` or `az://`, with a bucket and perhaps a prefix.
    Url(String),
    /// A folder that exists, on a volume that all pods share.
    Folder(PathBuf),
}

/// The checksum that is sent to S3 with each object.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Checksum {
    #[default]
    None,
    Sha256,
    Crc64Nvme,
}
