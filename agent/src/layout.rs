//! Where an instance keeps things, and who it is.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::PathBuf;

use howdah_contract::tuning::Allowance;
use howdah_contract::{pod, repository};
use howdah_quorum::Instance;

#[derive(Clone, Debug)]
pub struct Pod {
    pub instance: Instance,
    pub uid: String,
    pub ip: IpAddr,
    /// Whether the pod has a network to itself. If not, its servers listen on `ip` alone.
    pub owns_network: bool,
    /// In a pod with two runners, the major version of the newer.
    pub upgrade_to: Option<u32>,
    pub allowance: Allowance,
}

impl Pod {
    pub(crate) fn listen_ip(&self) -> IpAddr {
        match self.ip {
            ip if !self.owns_network => ip,
            IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Layout {
    pub volume: PathBuf,
    pub wal_volume: Option<PathBuf>,
    /// Memory, so that settings can change on a full or hung disk, and no rewind or clone overwrites them.
    pub run: PathBuf,
    pub secrets: PathBuf,
    /// Holds a folder for each shared volume that is a repository.
    pub claims: PathBuf,
}

impl Default for Layout {
    fn default() -> Self {
        Self {
            volume: pod::VOLUME_DIR.into(),
            wal_volume: None,
            run: pod::RUN_DIR.into(),
            secrets: pod::SECRETS_DIR.into(),
            claims: repository::CLAIMS_DIR.into(),
        }
    }
}

impl Layout {
    pub fn data(&self) -> PathBuf {
        self.volume.join(pod::DATA_SUBDIR)
    }

    pub(crate) fn volumes(&self) -> impl Iterator<Item = &PathBuf> {
        [&self.volume].into_iter().chain(&self.wal_volume)
    }

    pub(crate) fn wal(&self) -> PathBuf {
        self.data().join("pg_wal")
    }

    /// Within a data directory: the [`howdah_archive::Origin`] of restored data, as JSON.
    pub(crate) const ORIGIN_FILE: &str = "howdah-origin.json";

    pub(crate) fn postgres_socket(&self) -> PathBuf {
        self.run.join(format!(".s.PGSQL.{}", pod::POSTGRES_PORT))
    }

    pub(crate) fn postgresql_conf(&self) -> PathBuf {
        self.run.join("postgresql.conf")
    }

    pub(crate) fn hba_conf(&self) -> PathBuf {
        self.run.join("pg_hba.conf")
    }

    /// The copy of a mounted secret file that PostgreSQL and libpq read: they refuse a key that a group can read.
    pub(crate) fn private_copy(&self, name: &str) -> PathBuf {
        self.run.join(name)
    }
}
