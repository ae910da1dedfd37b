//! An API server with no node and no controller, and an operator for it, as processes on this machine's loopback.
//!
//! It can hold a thousand clusters, whose pods and Services would swamp the lab, and can lose its CRDs at no cost to it.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::process::Child;
use tokio::time::timeout;

use super::audit::{self, Mark};
use super::daemon::{self, free_addresses, start};
use super::operator::Metrics;
use super::{Cache, OPERATOR_NAMESPACE, credentials, packages};
use crate::api::{self, Api, Kind, Object};
use crate::process::Run;
use crate::topology::Site;
use crate::wait::until;

/// Dropping it kills its processes, and deletes its data.
pub struct LoneApi {
    pub api: Api,
    _daemons: [Child; 2],
    folder: TempDir,
    cache: Cache,
}

/// Dropping it kills it.
pub struct LoneOperator {
    process: Child,
    address: SocketAddr,
}

impl LoneApi {
    pub async fn start() -> Result<Self> {
        let cache = Cache::locate()?;
        packages::TOOLS.provide(&cache).await?;
        let (folder, [store, peer, server]) = (cache.scratch()?, free_addresses()?);
        let file = |name: &str| folder.path().join(name);
        credentials::issue(folder.path(), Site::Main)?;
        credentials::write_kubeconfig(&file("admin"), &server.to_string())?;
        fs::write(file("audit.yaml"), include_str!("../../config/audit-all.yaml"))?;

        let etcd = Run::new(cache.tool("etcd")).arg("--data-dir").arg(file("etcd")).words(&format!(
            "--listen-client-urls http://{store} --advertise-client-urls http://{store} --listen-peer-urls http://{peer} \
             --unsafe-no-fsync"
        ));
        let files = [
            ("--tls-cert-file", "api.crt"),
            ("--tls-private-key-file", "api.key"),
            ("--client-ca-file", "ca.crt"),
            ("--service-account-signing-key-file", "tokens.key"),
            ("--service-account-key-file", "tokens.pub"),
            ("--audit-policy-file", "audit.yaml"),
            ("--audit-log-path", "audit.log"),
        ];
        let api_server = Run::new(cache.tool("kube-apiserver")).words(&format!(
            "--bind-address {0} --advertise-address {0} --secure-port {1} --endpoint-reconciler-type none \
             --etcd-servers http://{store} --service-cluster-ip-range 10.96.0.0/16 --authorization-mode RBAC \
             --enable-admission-plugins OwnerReferencesPermissionEnforcement --audit-log-maxsize 100000 \
             --service-account-issuer https://kubernetes.default.svc",
            server.ip(),
            server.port(),
        ));
        let api_server = files.into_iter().fold(api_server, |run, (flag, name)| run.arg(flag).arg(file(name)));
        let _daemons = [start(etcd, &file("etcd.log"))?, start(api_server, &file("api.log"))?];
        let lone = Self { api: Api::new(api::client(&file("admin")).await?), _daemons, folder, cache };
        let ready = until("an API server on loopback", 120, || lone.kubectl().words("get --raw /readyz").done()).await;
        ready.with_context(|| lone.last_lines("api.log"))?;
        Ok(lone)
    }

    fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn last_lines(&self, log: &str) -> String {
        daemon::last_lines(&self.file(log))
    }

    pub fn operators_last_words(&self) -> String {
        self.last_lines("operator.log")
    }

    pub async fn client(&self) -> Result<kube::Client> {
        api::client(&self.folder.path().join("admin")).await
    }

    pub fn kubectl(&self) -> Run {
        Run::new(self.cache.tool("kubectl"))
            .env("KUBECONFIG", self.file("admin"))
            .env("KUBECACHEDIR", self.file("kubectl"))
    }

    /// Applies a manifest of Howdah's. Nothing runs its Deployment.
    pub async fn install(&self, manifest: &str) -> Result<()> {
        self.kubectl().words("apply -f -").input(manifest).done().await?;
        self.kubectl().words("wait --for condition=Established crd --all").done().await?;
        let token = self.kubectl().words("create token howdah --duration 24h --namespace").arg(OPERATOR_NAMESPACE);
        let mut config: Value = serde_yaml_ng::from_str(&fs::read_to_string(self.file("admin"))?)?;
        config["users"][0]["user"] = json!({"token": token.output().await?});
        Ok(fs::write(self.file("operator"), config.to_string())?)
    }

    /// Runs `program` with the account and the environment of the installed Deployment.
    pub async fn run_operator(&self, program: &Path) -> Result<LoneOperator> {
        let deployment = self.api.within(OPERATOR_NAMESPACE).get(Kind::DEPLOYMENT, "howdah").await?;
        let variables = deployment.items("/spec/template/spec/containers/0/env").iter();
        let run = variables.fold(Run::new(program), |run, it| run.env(it.text("/name"), it.text("/value")));
        let [address] = free_addresses()?;
        let run = (run.arg(format!("--listen={address}")).env("KUBECONFIG", self.file("operator")))
            .env("HOSTNAME", format!("howdah-{}", address.port()))
            .env("HOWDAH_NAMESPACE", OPERATOR_NAMESPACE)
            .env("HOWDAH_CLUSTER_DOMAIN", "cluster.local")
            .env("HTTPS_PROXY", "")
            .env("https_proxy", "");
        Ok(LoneOperator { process: start(run, &self.file("operator.log"))?, address })
    }

    pub fn audit_mark(&self) -> Result<Mark> {
        Ok(Mark(fs::metadata(self.file("audit.log"))?.len()))
    }

    pub fn requests_since(&self, Mark(offset): Mark) -> Result<Vec<audit::Request>> {
        let (mut log, mut text) = (File::open(self.file("audit.log"))?, String::new());
        log.seek(SeekFrom::Start(offset))?;
        log.read_to_string(&mut text)?;
        Ok(audit::requests(&text))
    }
}

impl LoneOperator {
    pub fn pid(&self) -> Result<u32> {
        self.process.id().context("the operator has ended")
    }

    pub async fn metrics(&self) -> Result<Metrics> {
        let scrape = async {
            let (mut stream, mut response) = (TcpStream::connect(self.address).await?, String::new());
            stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").await?;
            stream.read_to_string(&mut response).await?;
            Ok(Metrics(response))
        };
        timeout(Duration::from_secs(10), scrape).await.context("the operator does not answer")?
    }

    /// As the kubelet would.
    pub async fn stop(mut self) -> Result<()> {
        kill_process(Pid::from_raw(self.pid()?.try_into()?).context("it has no process id")?, Signal::TERM)?;
        let status =
            timeout(Duration::from_secs(10), self.process.wait()).await.context("the operator does not stop")??;
        ensure!(status.success(), "the operator ended with {status}");
        Ok(())
    }
}
