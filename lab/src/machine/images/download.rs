//! Installs packages into the cache, with the help of an image.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use anyhow::Result;

use super::Image;
use crate::machine::cache::{self, Cache};
use crate::machine::docker;
use crate::machine::packages::Packages;
use crate::process::Run;
use crate::progress::step;

fn run_as_user(program: &str) -> Run {
    let user = format!("{}:{}", rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
    Run::line(&format!("docker run --rm --user {user} --entrypoint {program}"))
}

/// conda-forge has no PgBouncer. Returns a folder with that of the lab's image, which runs on the image's own libraries.
pub async fn pgbouncer(cache: &Cache) -> Result<PathBuf> {
    Image::Pgbouncer.provide(cache).await?;
    let folder = cache.root().join("pgbouncer");
    cache::remove(&folder)?;
    fs::create_dir_all(folder.join("lib"))?;
    let copy = "cp /usr/sbin/pgbouncer $(ldd /usr/sbin/pgbouncer | grep -o '/[^ ]*') /out";
    let volume = format!("--volume={}/lib:/out", folder.display());
    run_as_user("sh").args([&volume, Image::Pgbouncer.name(), "-c", copy]).done().await?;
    let script =
        "#!/bin/sh\nlib=${0%/*}/lib\nexec \"$lib\"/ld-linux* --library-path \"$lib\" \"$lib/pgbouncer\" \"$@\"\n";
    fs::write(folder.join("pgbouncer"), script)?;
    fs::set_permissions(folder.join("pgbouncer"), fs::Permissions::from_mode(0o755))?;
    Ok(folder)
}

impl Packages {
    pub fn folder(&self, cache: &Cache) -> PathBuf {
        cache.root().join(self.folder)
    }

    /// Installs the packages unless they are there, and returns their folder.
    pub async fn provide(&self, cache: &Cache) -> Result<PathBuf> {
        let _alone = self.installing.lock().await;
        let folder = self.folder(cache);
        // Written last, so that an interrupted installation starts again.
        let receipt = folder.join(".installed");
        if fs::read_to_string(&receipt).is_ok_and(|installed| installed == self.specs) {
            return Ok(folder);
        }
        Image::Micromamba.provide(cache).await?;
        cache::remove(&folder)?;
        let (downloads, root) = (cache.scratch()?, cache.root().display());
        let install = run_as_user("micromamba")
            .args(["--volume", &format!("{root}:{root}")])
            .args(["HOME", "MAMBA_ROOT_PREFIX"].map(|name| format!("--env={name}={}", downloads.path().display())))
            .arg(Image::Micromamba.name())
            .words("create --yes --quiet --override-channels --channel conda-forge --prefix")
            .arg(&folder)
            .words(self.specs)
            .deadline(docker::PATIENCE);
        step(&format!("Download {}", self.title), install.done()).await?;
        fs::write(receipt, self.specs)?;
        Ok(folder)
    }
}
