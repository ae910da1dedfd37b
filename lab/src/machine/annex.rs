//! A second Kubernetes cluster, in one container, for the tests that need another API server, domain or family.

use anyhow::Result;

use super::images::Image;
use super::{Lab, cache, docker, lifecycle};
use crate::process::Run;
use crate::topology::{Family, Host, Site};

impl Lab {
    /// Starts the annex anew, with the Howdah that is installed here. [`Self::end_faults`] removes it.
    pub async fn open_annex(&self, family: Family) -> Result<Self> {
        let annex = self.open_bare_annex(family).await?;
        annex.install(&self.installed_image().await?).await?;
        Ok(annex)
    }

    pub async fn open_bare_annex(&self, family: Family) -> Result<Self> {
        self.close_annex().await?;
        let cache = self.cache.of(Site::Annex(family));
        lifecycle::write_state(&cache)?;
        let annex = Self::start_control_plane(cache).await?;
        annex.wait_for_nodes().await?;
        tokio::try_join!(annex.provide(Image::Pause), annex.provide(Image::Postgres))?;
        Ok(annex)
    }

    pub(super) async fn close_annex(&self) -> Result<()> {
        if docker::hosts("--all").await?.contains(&Host::ANNEX) {
            Run::line(&format!("docker rm --force --volumes {}", Host::ANNEX))
                .deadline(docker::PATIENCE)
                .done()
                .await?;
        }
        cache::remove(&self.cache.of(Site::Annex(Family::Ipv4)).state())
    }
}
