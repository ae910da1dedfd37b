//! The init container: gives the user's image the files that it lacks.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use howdah_contract::{job, pod};
use rustix::process::{getgid, getuid};

use crate::files;

const ROOTS: &str = "/etc/ssl/certs/ca-certificates.crt";

pub fn for_instance(into: &Path) -> Result<()> {
    let passwd = format!("postgres:x:{}:{}:PostgreSQL:/tmp:/bin/sh\n", getuid().as_raw(), getgid().as_raw());
    put(passwd.as_bytes(), &into.join(pod::PASSWD_FILE), 0o444)?;
    copy(&std::env::current_exe()?.with_file_name(pod::RUNNER_FILE), &into.join(pod::RUNNER_FILE), 0o555)
}

pub fn for_job(into: &Path) -> Result<()> {
    for_instance(into)?;
    copy(&std::env::current_exe()?, &into.join(job::PROGRAM_FILE), 0o555)?;
    copy(Path::new(ROOTS), &into.join(job::ROOTS_FILE), 0o444)
}

fn copy(from: &Path, to: &Path, mode: u32) -> Result<()> {
    put(File::open(from).with_context(|| format!("cannot read {}", from.display()))?, to, mode)
}

/// The container runs again whenever its pod does, so nothing here need survive a power cut.
fn put(mut contents: impl io::Read, path: &Path, mode: u32) -> Result<()> {
    files::remove(path)?;
    let written = File::create(path).and_then(|mut file| io::copy(&mut contents, &mut file));
    let done = written.and_then(|_| fs::set_permissions(path, Permissions::from_mode(mode)));
    done.with_context(|| format!("cannot write {}", path.display()))
}
