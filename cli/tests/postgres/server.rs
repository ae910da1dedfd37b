//! A PostgreSQL that listens only on a socket in its folder.

use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

const NOBODY: u32 = 65534;

#[derive(Clone, Copy)]
pub enum Version {
    Newest,
    Oldest,
}

pub struct Postgres {
    folder: TempDir,
    pub programs: PathBuf,
}

/// The server refuses to run as root.
pub fn open_folder() -> TempDir {
    let folder = TempDir::new().unwrap();
    if rustix::process::geteuid().is_root() {
        std::os::unix::fs::chown(&folder, Some(NOBODY), Some(NOBODY)).unwrap();
    }
    folder
}

impl Postgres {
    pub fn empty(version: Version) -> Self {
        let variable = match version {
            Version::Newest => "HOWDAH_TEST_PG_BIN",
            Version::Oldest => "HOWDAH_TEST_OLD_PG_BIN",
        };
        let programs = std::env::var_os(variable);
        let programs = programs.unwrap_or_else(|| panic!("{variable} must be set, as `./dev test unit` does"));
        Self { folder: open_folder(), programs: programs.into() }
    }

    pub fn started(version: Version, settings: &str) -> Self {
        let postgres = Self::empty(version);
        postgres.run("initdb", "--username=postgres --no-sync --no-locale --encoding=UTF8 --auth=trust");
        let settings = format!("listen_addresses = ''\nfsync = off\nautovacuum = off\nwal_level = logical\n{settings}");
        std::fs::write(postgres.folder().join("data/postgresql.auto.conf"), settings).unwrap();
        postgres.start();
        postgres
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn start(&self) {
        self.run("pg_ctl", &format!("start --wait --log=log --options=-k{}", self.folder().display()));
    }

    /// One of its own programs, or any other by its whole path.
    pub fn command(&self, name: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(self.programs.join(name.as_ref()));
        command.current_dir(self.folder()).env_clear().env("PGHOST", self.folder());
        command.envs([("PGDATA", "data"), ("PGUSER", "postgres")]);
        if rustix::process::geteuid().is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }

    pub fn run(&self, name: &str, arguments: &str) {
        let output = self.command(name).args(arguments.split(' ')).output().unwrap();
        assert!(output.status.success(), "{name}: {}", String::from_utf8_lossy(&output.stderr));
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        let _may_not_run = self.command("pg_ctl").args(["stop", "--mode=immediate"]).output();
    }
}
