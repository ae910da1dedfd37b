//! Programs from conda-forge, installed into the cache by micromamba in a container.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use anyhow::Result;
use tokio::sync::Mutex;

use super::images::Image;
use super::{Cache, cache, docker};
use crate::process::Run;
use crate::progress::step;

pub struct Packages {
    folder: &'static str,
    title: &'static str,
    specs: &'static str,
    installing: Mutex<()>,
}

pub static TOOLS: Packages = Packages {
    folder: "tools",
    title: "Kubernetes and its tools",
    specs: "kubernetes-server=1.34 kubernetes-node=1.34 kubernetes-client=1.34 kubernetes-helm etcd coredns shellcheck",
    installing: Mutex::const_new(()),
};

/// An S3 server, and the stock tools that read a backup.
pub static BACKUP_TOOLS: Packages = Packages {
    folder: "backup-tools",
    title: "SeaweedFS, age and zstd",
    specs: "seaweedfs=4 age zstd",
    installing: Mutex::const_new(()),
};

/// An S3 server that has versions, Object Lock and policies.
pub static MINIO: Packages =
    Packages { folder: "minio", title: "MinIO", specs: "minio-server minio-client", installing: Mutex::const_new(()) };

/// What reads the chart, the health checks and the release workflow. Argo CD's Lua is 5.1.
pub static DEPLOY_TOOLS: Packages = Packages {
    folder: "deploy-tools",
    title: "Helm, Kustomize, Lua and their linters",
    specs: "kubernetes-helm kustomize lua=5.1 lua-language-server actionlint",
    installing: Mutex::const_new(()),
};

/// The one program is the controller and the repository server too.
pub static ARGO_CD: Packages = Packages {
    folder: "argocd",
    title: "Argo CD",
    specs: "argocd-cli=3 redis-server",
    installing: Mutex::const_new(()),
};

pub static PROMETHEUS: Packages =
    Packages { folder: "prometheus", title: "Prometheus", specs: "prometheus=2", installing: Mutex::const_new(()) };

pub static POSTGRES: Packages = Packages {
    folder: "postgres-18",
    title: "PostgreSQL 18",
    specs: "postgresql=18",
    installing: Mutex::const_new(()),
};

pub static EARLIER_MINOR: Packages = Packages {
    folder: "postgres-18.3",
    title: "PostgreSQL 18.3",
    specs: "postgresql=18.3",
    installing: Mutex::const_new(()),
};

pub static EARLIER_MAJOR: Packages = Packages {
    folder: "postgres-17",
    title: "PostgreSQL 17",
    specs: "postgresql=17",
    installing: Mutex::const_new(()),
};

/// The oldest major version that Howdah supports.
pub static OLD_POSTGRES: Packages = Packages {
    folder: "postgres-14",
    title: "PostgreSQL 14",
    specs: "postgresql=14",
    installing: Mutex::const_new(()),
};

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
