//! The few things that the lab asks of Docker in more than one place.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;

use crate::process::Run;
use crate::topology::Host;

/// Marks the containers and the network that the lab made. It removes nothing else.
pub const LABEL: &str = "dev.howdah.lab";
/// For downloads and builds, on a slow line or a small machine.
pub const PATIENCE: Duration = Duration::from_secs(45 * 60);

/// The lines that a listing command prints.
pub async fn list(command: &str) -> Result<Vec<String>> {
    Ok(Run::new("docker").words(command).output().await?.lines().map(str::to_owned).collect())
}

/// Part of an image's description, or nothing if there is no such image.
pub async fn inspect_image(image: &str, template: &str) -> Option<String> {
    Run::line("docker image inspect --format").args([template, image]).output().await.ok()
}

pub fn build(image: &str, dockerfile: &str, context: &Path) -> Run {
    let build = Run::line("docker build --force-rm --file - --tag").arg(image).arg(context).input(dockerfile);
    // An attestation would make the image an index, with another id at every build.
    build.env("BUILDX_NO_DEFAULT_ATTESTATIONS", "1").deadline(PATIENCE)
}

pub(super) const NETWORK: &str = "howdah-lab";

pub(super) async fn running() -> Result<Vec<Host>> {
    hosts("--filter status=running --filter status=paused").await
}

pub(super) async fn hosts(flags: &str) -> Result<Vec<Host>> {
    let names = list(&format!("ps {flags} --format {{{{.Names}}}} --filter label={LABEL}")).await?;
    Ok(names.iter().filter_map(|name| name.parse().ok()).collect())
}
