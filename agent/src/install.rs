//! The init container: gives the user's image the two files that it lacks.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use howdah_crds::pod;
use rustix::process::{getgid, getuid};

use crate::files;

pub fn install(into: &Path) -> Result<()> {
    let source = std::env::current_exe()?.with_file_name(pod::RUNNER_FILE);
    let runner = fs::read(&source).with_context(|| format!("cannot read {}", source.display()))?;
    let passwd = format!("postgres:x:{}:{}:PostgreSQL:/tmp:/bin/sh\n", getuid().as_raw(), getgid().as_raw());
    for (name, contents, mode) in [(pod::RUNNER_FILE, runner, 0o555), (pod::PASSWD_FILE, passwd.into_bytes(), 0o444)] {
        let path = into.join(name);
        files::replace(&path, contents)?;
        fs::set_permissions(&path, Permissions::from_mode(mode))?;
    }
    Ok(())
}
