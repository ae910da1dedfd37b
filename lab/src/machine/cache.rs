//! The one folder in which the lab keeps its files.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

use anyhow::{Context, Result};

use crate::topology::Site;

#[derive(Clone)]
pub struct Cache {
    root: PathBuf,
    pub(super) site: Site,
}

impl Cache {
    pub fn locate() -> Result<Self> {
        let base = if rustix::process::geteuid().is_root() {
            // Tests that start PostgreSQL give up root first, and could not read root's home.
            PathBuf::from("/var/cache")
        } else if let Some(folder) = env::var_os("XDG_CACHE_HOME").filter(|folder| !folder.is_empty()) {
            PathBuf::from(folder)
        } else {
            env::home_dir().context("HOME is not set")?.join(".cache")
        };
        Ok(Self { root: base.join("howdah-lab"), site: Site::Main })
    }

    /// The same folder, with the state of another site.
    pub(super) fn of(&self, site: Site) -> Self {
        Self { root: self.root.clone(), site }
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// What belongs to the running lab. Every host has it at `/state`.
    pub fn state(&self) -> PathBuf {
        self.root.join(if self.site == Site::Main { "state" } else { "state/annex" })
    }

    pub fn kubeconfig(&self) -> PathBuf {
        self.state().join("kubeconfig")
    }

    /// The certificate of the S3 server's CA.
    pub fn s3_authority(&self) -> PathBuf {
        self.of(Site::Main).state().join("s3-ca.crt")
    }

    /// Kubernetes and its clients. Every host has them at `/tools`.
    pub fn tools(&self) -> PathBuf {
        self.root().join(super::packages::TOOLS.folder)
    }

    pub fn tool(&self, name: &str) -> PathBuf {
        self.tools().join("bin").join(name)
    }

    /// A folder that is removed when it is dropped.
    pub fn scratch(&self) -> Result<tempfile::TempDir> {
        fs::create_dir_all(&self.root).with_context(|| format!("cannot create {}", self.root.display()))?;
        Ok(tempfile::Builder::new().prefix("scratch-").tempdir_in(&self.root)?)
    }
}

/// Removes a folder, if it is there.
pub fn remove(folder: &Path) -> Result<()> {
    match fs::remove_dir_all(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result.with_context(|| format!("cannot remove {}", folder.display())),
    }
}
