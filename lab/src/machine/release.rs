//! The last release of Howdah, built from git's history, to upgrade from.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde_json::Value;

use super::images::Image;
use super::install::{BINARIES, image_of};
use super::{Cache, Lab, checkout, docker};
use crate::process::Run;
use crate::progress::step;

/// Its commit. Each release moves this on.
const LAST_RELEASE: &str = "4610420ba284770c9b3727fbcf66e31ddf14fb7a";
const REPOSITORY: &str = "howdah-lab/last-release";

fn git() -> Run {
    Run::line("git -C").arg(checkout())
}

async fn file(path: &str) -> Result<String> {
    let text = git().args(["show", &format!("{LAST_RELEASE}:{path}")]).output().await;
    text.context("the checkout lacks the last release. If it is shallow, run `git fetch --unshallow`")
}

/// The folder with its programs, which are compiled once.
async fn binaries(cache: &Cache) -> Result<PathBuf> {
    let folder = cache.root().join(format!("release-{LAST_RELEASE:.7}"));
    if folder.exists() {
        return Ok(folder);
    }
    let scratch = cache.scratch()?;
    let (source, draft) = (scratch.path().join("source"), scratch.path().join("bin"));
    let archive = source.with_extension("tar");
    git().args(["archive", "--prefix=source/", LAST_RELEASE, "--output"]).arg(&archive).done().await?;
    Run::line("tar --extract --file").arg(&archive).arg("--directory").arg(scratch.path()).done().await?;
    // Cargo reads its configuration from where it runs.
    let compile = Run::line("env --chdir").arg(&source).words("cargo build --quiet --locked --workspace");
    let compile = compile.words("--message-format json-render-diagnostics --target-dir target");
    let compile = compile.args(BINARIES.map(|name| format!("--bin={name}"))).deadline(docker::PATIENCE);
    let messages = step("Compile the last release", compile.output()).await?;
    fs::create_dir(&draft)?;
    for message in messages.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok()) {
        if let (Some(program), Some(name)) = (message["executable"].as_str(), message["target"]["name"].as_str()) {
            fs::copy(program, draft.join(name))?;
        }
    }
    fs::rename(draft, &folder)?;
    Ok(folder)
}

impl Lab {
    /// Replaces the installation with the last release's manifest and image. [`Self::install`] then upgrades it.
    pub async fn install_last_release(&self) -> Result<String> {
        let (dockerfile, manifest) = (file("Dockerfile").await?, file("deploy/howdah.yaml").await?);
        Image::Shell.provide(&self.cache).await?;
        let image = image_of(&self.cache, REPOSITORY, &dockerfile, &binaries(&self.cache).await?).await?;
        self.uninstall().await?;
        self.install_from(&manifest, &image).await?;
        Ok(image)
    }
}
