//! Programs from conda-forge, installed into the cache by micromamba in a container.

use std::sync::LazyLock;

use tokio::sync::Mutex;

pub const KUBERNETES_VARIABLE: &str = "HOWDAH_LAB_KUBERNETES";
/// The oldest that Howdah supports, and the lab's usual one.
pub const KUBERNETES_VERSIONS: [&str; 2] = ["1.33", "1.34"];

pub struct Packages {
    pub(super) folder: &'static str,
    pub(super) title: &'static str,
    pub(super) specs: &'static str,
    pub(super) installing: Mutex<()>,
}

pub fn kubernetes_version() -> String {
    std::env::var(KUBERNETES_VARIABLE).unwrap_or_else(|_| KUBERNETES_VERSIONS[1].to_owned())
}

pub static TOOLS: LazyLock<Packages> = LazyLock::new(|| {
    let version = kubernetes_version();
    let kubernetes = ["server", "node", "client"].map(|part| format!("kubernetes-{part}={version}")).join(" ");
    let specs = format!("{kubernetes} kubernetes-helm=4 etcd=3 coredns=1 shellcheck").leak();
    Packages::new(format!("tools-{version}").leak(), "Kubernetes and its tools", specs)
});

/// An S3 server, and the stock tools that read a backup or pack a dump.
pub static BACKUP_TOOLS: Packages =
    Packages::new("backup-tools", "SeaweedFS, age and compressors", "seaweedfs=4.18 age zstd bzip2 lz4-c xz");

/// An S3 server that has versions, Object Lock and policies.
pub static MINIO: Packages = Packages::new("minio", "MinIO", "minio-server minio-client");

/// An imitation of Amazon's S3.
pub static MOTO: Packages = Packages::new("moto", "moto", "moto=5 flask flask-cors");

/// What reads the chart, the health checks, the workflows, the licences and the manual's links. Argo CD's Lua is 5.1.
pub static DEPLOY_TOOLS: Packages = Packages::new(
    "deploy-tools",
    "Helm, Kustomize, Lua and linters",
    "kubernetes-helm kustomize lua=5.1 lua-language-server actionlint cargo-deny=0.19 lychee=0.23",
);

/// For the applications in `lab/drivers`.
pub static DRIVER_LINTERS: Packages =
    Packages::new("driver-linters", "Linters for Python and JavaScript", "ruff=0.16 mypy=2 biome=2 typescript=5");

/// The one program is the controller and the repository server too.
pub static ARGO_CD: Packages = Packages::new("argocd", "Argo CD", "argocd-cli=3 redis-server");

pub static PROMETHEUS: Packages = Packages::new("prometheus", "Prometheus", "prometheus=2");

pub static POSTGRES: Packages = Packages::new("postgres-18", "PostgreSQL 18", "postgresql=18");

pub static EARLIER_MINOR: Packages = Packages::new("postgres-18.3", "PostgreSQL 18.3", "postgresql=18.3");

pub static EARLIER_MAJOR: Packages = Packages::new("postgres-17", "PostgreSQL 17", "postgresql=17");

pub static POSTGRES_16: Packages = Packages::new("postgres-16", "PostgreSQL 16", "postgresql=16");

pub static POSTGRES_15: Packages = Packages::new("postgres-15", "PostgreSQL 15", "postgresql=15");

/// The oldest major version that Howdah supports.
pub static OLD_POSTGRES: Packages = Packages::new("postgres-14", "PostgreSQL 14", "postgresql=14");

impl Packages {
    const fn new(folder: &'static str, title: &'static str, specs: &'static str) -> Self {
        Self { folder, title, specs, installing: Mutex::const_new(()) }
    }
}
