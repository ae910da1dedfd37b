//! The lab's images. Each base is the stock image where a registry answers, and a stand-in built from packages
//! where none does. Both get the same name, so nothing else knows the difference.

mod download;

pub use self::download::pgbouncer;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use futures::FutureExt;
use futures::future::{BoxFuture, try_join_all};
use tokio::sync::Mutex;

use super::{Cache, Lab, digest, docker, packages};
use crate::process::Run;
use crate::progress::{note, step};

/// Holds a digest of the Dockerfile that an image was built from.
const RECIPE_LABEL: &str = "dev.howdah.lab.recipe";

#[derive(Clone, Copy, Debug)]
pub enum Image {
    Debian,
    OldDebian,
    Micromamba,
    Rust,
    Host,
    Pause,
    Shell,
    PostgresBase,
    OldPostgresBase,
    /// The default for clusters on the lab.
    Postgres,
    EarlierMinor,
    /// It comes from the same source as the default, since a minor release that is newer than that may not upgrade to it.
    EarlierMajor,
    Postgres16,
    Postgres15,
    Postgres14,
    /// With another C library, ICU and OpenSSL than the next.
    PostgresOldDebian,
    /// With its programs in `/usr/lib/postgresql/17/bin`.
    PostgresDebian,
    /// That one, with what the backup benchmark measures beside Howdah.
    Pgbackrest,
    /// Debian's PostgreSQL, with pgvector and PostGIS.
    Extensions,
    Pgbouncer,
    Registry,
    /// Five drivers and their pools.
    Drivers,
    /// What the failover benchmark measures beside Howdah.
    Patroni,
}

/// One lock for each image, so that two tasks do not both build it.
static BUILDING: [Mutex<()>; Image::Patroni as usize + 1] = [const { Mutex::const_new(()) }; _];
/// Two tasks that load one image would write and remove the same archive.
static LOADING: Mutex<()> = Mutex::const_new(());

impl Image {
    pub fn name(self) -> &'static str {
        match self {
            Self::Debian => "howdah-lab/debian:13",
            Self::Micromamba => "howdah-lab/micromamba:2",
            Self::Rust => "howdah-lab/rust:1.95",
            Self::Host => "howdah-lab/host:1",
            Self::Pause => "howdah-lab/pause:1",
            Self::Shell => "howdah-lab/shell:1",
            Self::PostgresBase => "howdah-lab/postgres-base:1",
            Self::Postgres => "howdah-lab/postgres:18",
            Self::EarlierMinor => "howdah-lab/postgres:18.3",
            Self::EarlierMajor => "howdah-lab/postgres:17",
            Self::Postgres16 => "howdah-lab/postgres:16",
            Self::Postgres15 => "howdah-lab/postgres:15",
            Self::Postgres14 => "howdah-lab/postgres:14",
            Self::OldDebian => "howdah-lab/debian:12",
            Self::OldPostgresBase => "howdah-lab/postgres-base:bookworm",
            Self::PostgresOldDebian => "howdah-lab/postgres:15-bookworm",
            Self::PostgresDebian => "howdah-lab/postgres:17-trixie",
            Self::Pgbackrest => "howdah-lab/pgbackrest:2",
            Self::Extensions => "howdah-lab/postgres:17-extensions",
            Self::Pgbouncer => "howdah-lab/pgbouncer:1",
            Self::Registry => "howdah-lab/registry:2",
            Self::Drivers => "howdah-lab/drivers:1",
            Self::Patroni => "howdah-lab/patroni:4",
        }
    }

    fn stock(self) -> Option<&'static str> {
        match self {
            Self::Debian => Some("debian:13-slim"),
            Self::Micromamba => Some("mambaorg/micromamba:2"),
            Self::Rust => Some("rust:1.95-slim-trixie"),
            Self::Postgres => Some("postgres:18"),
            Self::EarlierMinor => Some("postgres:18.3"),
            Self::EarlierMajor => Some("postgres:17"),
            Self::Postgres16 => Some("postgres:16"),
            Self::Postgres15 => Some("postgres:15"),
            Self::Postgres14 => Some("postgres:14"),
            Self::OldDebian => Some("debian:12-slim"),
            Self::PostgresOldDebian => Some("postgres:15-bookworm"),
            Self::PostgresDebian => Some("postgres:17-trixie"),
            Self::Host
            | Self::Pause
            | Self::Shell
            | Self::PostgresBase
            | Self::OldPostgresBase
            | Self::Pgbackrest
            | Self::Extensions
            | Self::Pgbouncer
            | Self::Registry
            | Self::Drivers
            | Self::Patroni => None,
        }
    }

    /// The Dockerfile and the image that it builds on. Debian has neither.
    fn recipe(self) -> Option<(&'static str, Self)> {
        Some(match self {
            Self::Debian | Self::OldDebian => return None,
            Self::Micromamba => (include_str!("../../../images/micromamba.Dockerfile"), Self::Debian),
            Self::Rust => (include_str!("../../../images/rust.Dockerfile"), Self::Debian),
            Self::Host => (include_str!("../../../images/host.Dockerfile"), Self::Debian),
            Self::Pause => (include_str!("../../../images/pause.Dockerfile"), Self::Host),
            Self::Shell => (include_str!("../../../images/shell.Dockerfile"), Self::Host),
            Self::PostgresBase => (include_str!("../../../images/postgres-base.Dockerfile"), Self::Debian),
            Self::OldPostgresBase => (include_str!("../../../images/postgres-base.Dockerfile"), Self::OldDebian),
            Self::PostgresOldDebian => {
                (include_str!("../../../images/postgres-debian.Dockerfile"), Self::OldPostgresBase)
            }
            Self::Postgres
            | Self::EarlierMinor
            | Self::EarlierMajor
            | Self::Postgres16
            | Self::Postgres15
            | Self::Postgres14 => (include_str!("../../../images/postgres-conda.Dockerfile"), Self::PostgresBase),
            Self::PostgresDebian => (include_str!("../../../images/postgres-debian.Dockerfile"), Self::PostgresBase),
            Self::Pgbackrest => (include_str!("../../../images/pgbackrest.Dockerfile"), Self::PostgresDebian),
            Self::Extensions => (include_str!("../../../images/extensions.Dockerfile"), Self::PostgresDebian),
            Self::Pgbouncer => (include_str!("../../../images/pgbouncer.Dockerfile"), Self::Debian),
            Self::Registry => (include_str!("../../../images/registry.Dockerfile"), Self::Debian),
            Self::Drivers => (include_str!("../../../images/drivers.Dockerfile"), Self::Debian),
            Self::Patroni => (include_str!("../../../images/patroni.Dockerfile"), Self::Postgres),
        })
    }

    fn packages(self) -> Option<&'static packages::Packages> {
        match self {
            Self::Postgres => Some(&packages::POSTGRES),
            Self::EarlierMinor => Some(&packages::EARLIER_MINOR),
            Self::EarlierMajor => Some(&packages::EARLIER_MAJOR),
            Self::Postgres16 => Some(&packages::POSTGRES_16),
            Self::Postgres15 => Some(&packages::POSTGRES_15),
            Self::Postgres14 => Some(&packages::OLD_POSTGRES),
            _ => None,
        }
    }

    fn recipe_digest(self) -> String {
        let Some((dockerfile, parent)) = self.recipe() else { return String::new() };
        digest(&[dockerfile.as_bytes(), parent.recipe_digest().as_bytes()])
    }

    /// Makes sure that Docker has the image.
    pub fn provide(self, cache: &Cache) -> BoxFuture<'_, Result<()>> {
        async move {
            let _alone = BUILDING[self as usize].lock().await;
            let template = format!("{{{{with .Config.Labels}}}}{{{{index . {RECIPE_LABEL:?}}}}}{{{{end}}}}");
            let built_from = docker::inspect_image(self.name(), &template).await;
            // A stock image has no recipe to go out of date.
            if built_from.is_some_and(|recipe| recipe.is_empty() || recipe == self.recipe_digest()) {
                return Ok(());
            }
            if let Some((_, parent)) = self.recipe()
                && self.stock().is_none()
            {
                parent.provide(cache).await?;
            }
            step(&format!("Prepare the image {}", self.name()), self.pull_or_build(cache)).await
        }
        .boxed()
    }

    async fn pull_or_build(self, cache: &Cache) -> Result<()> {
        if let Some(stock) = self.stock() {
            let had = docker::inspect_image(stock, "{{.Id}}").await.is_some();
            if had || Run::line("docker pull").arg(stock).deadline(docker::PATIENCE).succeeds().await {
                Run::line("docker tag").args([stock, self.name()]).done().await?;
                return if had { Ok(()) } else { Run::line("docker rmi").arg(stock).done().await };
            }
            note(&format!("     {stock} cannot be pulled, so a stand-in is built from packages"));
        }
        let scratch = cache.scratch()?;
        let Some((dockerfile, parent)) = self.recipe() else { return bootstrap_debian(self, scratch.path()).await };
        let (context, ()) = tokio::try_join!(self.context(cache, scratch.path()), parent.provide(cache))?;
        let arguments = match self {
            _ if self.packages().is_some() => vec![format!("PREFIX={}", context.display())],
            Self::PostgresBase | Self::OldPostgresBase => vec![format!("PARENT={}", parent.name())],
            Self::PostgresOldDebian => vec![format!("PARENT={}", parent.name()), "MAJOR=15".to_owned()],
            Self::PostgresDebian => vec![format!("PARENT={}", parent.name()), "MAJOR=17".to_owned()],
            // With no value, Docker takes it from the environment, if it is set there.
            Self::Patroni => vec!["PIP_INDEX_URL".to_owned()],
            _ => Vec::new(),
        };
        docker::build(self.name(), dockerfile, &context)
            .arg(format!("--label={RECIPE_LABEL}={}", self.recipe_digest()))
            .args(arguments.iter().map(|argument| format!("--build-arg={argument}")))
            .done()
            .await
    }

    /// Gathers the files that the Dockerfile copies.
    async fn context(self, cache: &Cache, scratch: &Path) -> Result<PathBuf> {
        if let Some(packages) = self.packages() {
            let folder = packages.provide(cache).await?;
            fs::write(folder.join(".dockerignore"), "conda-meta\ninclude\nman\nshare/doc\nshare/man\n**/*.a\n")?;
            return Ok(folder);
        }
        match self {
            Self::Micromamba => {
                let program = which::which("micromamba").context("with no registry, micromamba must be on PATH")?;
                fs::copy(program, scratch.join("micromamba"))?;
                copy_machine_authorities(scratch)?;
            }
            Self::Rust => {
                let toolchain = PathBuf::from(Run::line("rustc --print sysroot").output().await?);
                Run::line("cp -a").args([&toolchain.join("bin"), &toolchain.join("lib"), scratch]).done().await?;
                copy_machine_authorities(scratch)?;
            }
            Self::Patroni => copy_machine_authorities(scratch)?,
            _ => {}
        }
        Ok(scratch.to_owned())
    }
}

fn copy_machine_authorities(context: &Path) -> Result<()> {
    let bundle = std::env::var("SSL_CERT_FILE").unwrap_or_else(|_| "/etc/ssl/certs/ca-certificates.crt".to_owned());
    fs::copy(&bundle, context.join("machine-ca.crt"))
        .with_context(|| format!("cannot read {bundle}. Set SSL_CERT_FILE to this machine's CA bundle."))?;
    Ok(())
}

async fn bootstrap_debian(image: Image, scratch: &Path) -> Result<()> {
    ensure!(rustix::process::geteuid().is_root(), "with no registry, building Debian from packages needs root");
    if which::which("debootstrap").is_err() {
        ensure!(which::which("apt-get").is_ok(), "with no registry, debootstrap must be installed");
        note("     installing debootstrap on this machine");
        for command in ["apt-get update -qq", "apt-get install -y -qq debootstrap"] {
            Run::line(command).deadline(docker::PATIENCE).done().await?;
        }
    }
    let (root, archive) = (scratch.join("root"), scratch.join("root.tar"));
    // In a mount namespace of its own, so that an interrupted run leaves no /proc mounted in the cache.
    let release = if matches!(image, Image::OldDebian) { "bookworm" } else { "trixie" };
    let debootstrap = Run::line("unshare --mount debootstrap --variant=minbase").arg(release).arg(&root);
    debootstrap.deadline(docker::PATIENCE).done().await?;
    // Images are thrown away if a build fails, so dpkg need not wait for the disk.
    fs::write(root.join("etc/dpkg/dpkg.cfg.d/unsafe-io"), "force-unsafe-io\n")?;
    Run::line("tar --create --exclude=*.deb --file").arg(&archive).arg("-C").arg(&root).arg(".").done().await?;
    Run::line("docker import").arg(&archive).arg(image.name()).deadline(docker::PATIENCE).done().await
}

impl Lab {
    /// Makes sure that every node has one of the lab's images.
    pub async fn provide(&self, image: Image) -> Result<()> {
        image.provide(&self.cache).await?;
        self.load(image.name()).await
    }

    /// Copies an image from Docker to every node, unless it was copied before. All nodes must be on.
    pub async fn load(&self, image: &str) -> Result<()> {
        let _alone = LOADING.lock().await;
        let id = docker::inspect_image(image, "{{.Id}}").await;
        let name = digest(&[image.as_bytes()]);
        let (receipt, archive) = (format!("{name}.loaded"), format!("{name}.tar"));
        let state = self.cache.state();
        // Docker keeps only the last build of Howdah, and the nodes keep all.
        if fs::read_to_string(state.join(&receipt)).is_ok_and(|loaded| id.as_ref().is_none_or(|id| *id == loaded)) {
            return Ok(());
        }
        let id = id.with_context(|| format!("Docker has no image {image}"))?;
        step(&format!("Load {image} onto the nodes"), async {
            let save = Run::line("docker save --output").arg(state.join(&archive)).arg(image);
            save.deadline(docker::PATIENCE).done().await?;
            // From containerd's store, Docker saves an index of every platform, with the content of its own alone.
            let import = format!("ctr --namespace k8s.io images import --platform linux/amd64 /state/{archive}");
            try_join_all(
                self.site().nodes().iter().map(|node| self.exec(*node, &import).deadline(docker::PATIENCE).done()),
            )
            .await?;
            fs::remove_file(state.join(&archive))?;
            Ok(fs::write(state.join(&receipt), id)?)
        })
        .await
    }
}
