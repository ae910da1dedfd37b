//! A registry that the machine can push to and the nodes can pull from, under the one name [`registry::NAME`].

use anyhow::Result;
use tempfile::TempDir;

use super::Lab;
use super::docker::{self, LABEL};
use super::images::Image;
use crate::process::Run;
use crate::topology::registry;
use crate::wait::until;

const CONTAINER: &str = "lab-registry";
pub const USER: &str = "lab";

pub struct Registry {
    /// Docker's configuration, so that the user's own gets no login.
    client: TempDir,
}

impl Lab {
    /// Starts it anew and empty. [`Self::end_faults`] removes it.
    pub async fn open_registry(&self, password: Option<&str>) -> Result<Registry> {
        Image::Registry.provide(&self.cache).await?;
        close().await?;
        Run::line(&format!("docker run --detach --name {CONTAINER} --label {LABEL} --env PASSWORD"))
            .words(&format!("--network {} --ip {}", docker::NETWORK, registry::ADDRESS))
            .words(&format!("--publish {}:{}", registry::NAME.replace("localhost", "127.0.0.1"), registry::PORT))
            .arg(Image::Registry.name())
            .env("PASSWORD", password.unwrap_or_default())
            .done()
            .await?;
        let opened = Registry { client: self.cache.scratch()? };
        let login = format!("login --username {USER} --password-stdin {}", registry::NAME);
        until("the registry", 60, || opened.docker(&login).input(password.unwrap_or("none")).done()).await?;
        Ok(opened)
    }
}

pub(super) async fn close() -> Result<()> {
    for found in docker::list(&format!("ps --all --quiet --filter label={LABEL} --filter name={CONTAINER}")).await? {
        Run::line("docker rm --force --volumes").arg(found).done().await?;
    }
    Ok(())
}

impl Registry {
    fn docker(&self, line: &str) -> Run {
        Run::new("docker").words(line).env("DOCKER_CONFIG", self.client.path()).deadline(docker::PATIENCE)
    }

    /// Pushes an image under an index that lists an empty one for arm64 first, and returns the index's name.
    pub async fn publish(&self, image: &str, name: &str) -> Result<String> {
        let index = format!("{}/{name}", registry::NAME);
        let (own, other) = (format!("{index}-amd64"), format!("{index}-arm64"));
        self.docker(&format!("tag {image} {own}")).done().await?;
        // Docker 20.10 gives an import, and a build that copies nothing, the machine's own platform.
        let empty = tempfile::tempdir()?;
        docker::build(&other, "FROM scratch\nCOPY . /\n", empty.path()).arg("--platform=linux/arm64").done().await?;
        for line in [
            format!("push {own}"),
            format!("push {other}"),
            format!("manifest create --insecure {index} {other} {own}"),
            format!("manifest push --insecure --purge {index}"),
            format!("rmi {own} {other}"),
        ] {
            self.docker(&line).done().await?;
        }
        Ok(index)
    }

    /// It takes connections, and answers none until it is resumed.
    pub async fn stall(&self) -> Result<()> {
        self.docker(&format!("pause {CONTAINER}")).done().await
    }

    pub async fn resume(&self) -> Result<()> {
        self.docker(&format!("unpause {CONTAINER}")).done().await
    }

    pub async fn stop(&self) -> Result<()> {
        self.docker(&format!("kill {CONTAINER}")).done().await
    }
}
