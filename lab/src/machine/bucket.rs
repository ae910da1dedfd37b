//! The lab's one bucket, as tests see it.

use std::fs;

use anyhow::{Context, Result};

use super::Lab;
use crate::bucket::{BucketFault, S3Keys};
use crate::process::Run;
use crate::topology::{Host, Site};

/// An object in the bucket.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stored {
    pub key: String,
    pub bytes: u64,
}

impl Stored {
    /// Whether it holds some of a backup's data.
    pub fn is_part(&self) -> bool {
        self.key.contains("/backups/") && self.key.ends_with(".zst")
    }
}

impl Lab {
    pub fn s3_keys(&self) -> Result<S3Keys> {
        S3Keys::read(&self.cache.of(Site::Main).state())
    }

    /// The certificate of the CA that signed the S3 server's, as PEM.
    pub fn s3_authority(&self) -> Result<String> {
        Ok(fs::read_to_string(self.cache.s3_authority())?)
    }

    /// The objects under a prefix, in the order of their keys. No fault of the bucket hinders this, or the next four.
    pub async fn objects(&self, prefix: &str) -> Result<Vec<Stored>> {
        let listing = self.bucket("list").arg(prefix).output().await?;
        let parse = |line: &str| {
            let (bytes, key) = line.split_once(' ').context("a line has no key")?;
            Ok(Stored { key: key.to_owned(), bytes: bytes.parse()? })
        };
        let mut objects = listing.lines().map(parse).collect::<Result<Vec<_>>>()?;
        objects.sort();
        Ok(objects)
    }

    pub async fn first_line_of(&self, key: &str) -> Result<String> {
        self.bucket("peek").arg(key).output().await
    }

    /// Inverts a byte in the middle of an object.
    pub async fn damage_object(&self, key: &str) -> Result<()> {
        self.bucket("damage").arg(key).done().await
    }

    pub async fn delete_object(&self, key: &str) -> Result<()> {
        self.bucket("delete").arg(key).done().await
    }

    pub async fn delete_objects(&self, prefix: &str) -> Result<()> {
        self.bucket("clear").arg(prefix).done().await
    }

    /// Takes the place of any earlier fault of the bucket.
    pub async fn afflict_bucket(&self, fault: BucketFault) -> Result<()> {
        self.bucket("afflict").arg(format!("{fault:?}").to_lowercase()).done().await
    }

    /// Ends the bucket's fault, and waits until it answers.
    pub async fn relieve_bucket(&self) -> Result<()> {
        self.bucket("relieve").done().await
    }

    fn bucket(&self, verb: &str) -> Run {
        self.exec(Host::CONTROL_PLANE, &format!("lab-host bucket {verb}"))
    }
}
