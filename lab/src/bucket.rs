//! What the machine and the hosts both know of the lab's bucket.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use rand::distr::{Alphanumeric, SampleString};
use serde::{Deserialize, Serialize};

const KEYS_FILE: &str = "s3-keys.json";

/// The only keys that the S3 server accepts. Each lab has its own.
#[derive(Serialize, Deserialize)]
pub struct S3Keys {
    pub id: String,
    pub secret: String,
}

impl S3Keys {
    pub(crate) fn issue(state: &Path) -> Result<()> {
        let [id, secret] = [20, 40].map(|length| Alphanumeric.sample_string(&mut rand::rng(), length));
        Ok(fs::write(state.join(KEYS_FILE), serde_json::to_string(&Self { id, secret })?)?)
    }

    pub fn read(state: &Path) -> Result<Self> {
        Ok(serde_json::from_slice(&fs::read(state.join(KEYS_FILE)).context("cannot read the bucket's keys")?)?)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum BucketFault {
    /// Every connection is reset
    Down,
    /// Every packet is lost
    Silent,
    /// All clients together get 4 MiB a second each way
    Slow,
}
