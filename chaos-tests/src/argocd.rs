//! Argo CD's controller and repository server, as processes on this machine, with one Application.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use howdah_lab::api::{Kind, Object};
use howdah_lab::machine::{checkout, daemon, packages};
use howdah_lab::process::Run;
use howdah_lab::wait::until;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::Child;

use crate::cluster::PATIENCE_SECONDS;
use crate::namespace::Namespace;

/// How Argo CD names the Kubernetes cluster that it is installed in. Here that is the one of its kubeconfig.
const OWN_CLUSTER: &str = "https://kubernetes.default.svc";

/// Dropping it kills its processes.
pub struct ArgoCd {
    namespace: Namespace,
    application: String,
    folder: TempDir,
    _daemons: [Child; 3],
}

fn definition(kind: &str) -> Value {
    let plural = format!("{}s", kind.to_lowercase());
    let anything = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.argoproj.io")},
        "spec": {
            "group": "argoproj.io", "scope": "Namespaced", "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1alpha1", "served": true, "storage": true, "schema": anything}],
        },
    })
}

impl ArgoCd {
    /// It is installed in `namespace`, with the shipped health checks, and syncs, prunes and heals there by itself.
    /// It tracks by label, which takes more objects for an Application's own than tracking by annotation does.
    pub async fn start(namespace: &Namespace, application: &str) -> Result<Self> {
        let cache = &namespace.lab.cache;
        let (bin, folder) = (packages::ARGO_CD.provide(cache).await?.join("bin"), cache.scratch()?);
        let file = |name: &str| folder.path().join(name);
        for kind in ["Application", "AppProject"] {
            namespace.apply(&definition(kind).to_string()).await?;
        }
        let metadata = |name| json!({"name": name, "labels": {"app.kubernetes.io/part-of": "argocd"}});
        let settings = json!({"application.resourceTrackingMethod": "label"});
        namespace.api.create(Kind::CONFIG_MAP, json!({"metadata": metadata("argocd-cm"), "data": settings})).await?;
        let patch = namespace.kubectl().words("patch configmap argocd-cm --patch-file");
        patch.arg(checkout().join("deploy/argocd/argocd-cm.yaml")).done().await?;
        let key = json!({"metadata": metadata("argocd-secret"), "stringData": {"server.secretkey": "unused"}});
        namespace.api.create(Kind::SECRET, key).await?;

        Run::line("git init --quiet --initial-branch main").arg(file("git")).done().await?;
        let destination = json!({"server": OWN_CLUSTER, "namespace": namespace.name});
        let project = json!({"sourceRepos": ["*"], "destinations": [destination]});
        let spec = json!({
            "project": "default",
            "source": {"repoURL": format!("file://{}", file("git").display()), "path": ".", "targetRevision": "main"},
            "destination": destination,
            "syncPolicy": {"automated": {"prune": true, "selfHeal": true}},
        });
        for (kind, name, spec) in
            [(Kind::ARGO_PROJECT, "default", project), (Kind::ARGO_APPLICATION, application, spec)]
        {
            let object = json!({"metadata": {"name": name}, "spec": spec});
            until("Argo CD's resources", PATIENCE_SECONDS, || namespace.api.create(kind, object.clone())).await?;
        }

        let [redis, server, server_metrics, metrics] = daemon::free_addresses()?;
        let part = |name: &str, options: String| {
            let run = Run::new(bin.join("argocd")).env("ARGOCD_BINARY_NAME", name).env("ARGOCD_GPG_ENABLED", "false");
            let run = run.env("ARGOCD_FAKE_IN_CLUSTER", "true").env("KUBECONFIG", cache.kubeconfig());
            let run = run.env("HOME", folder.path()).env("TMPDIR", folder.path());
            daemon::start(run.words(&format!("--redis {redis} --loglevel warn {options}")), &file("argocd.log"))
        };
        let store = Run::new(bin.join("redis-server")).args(["--save", "", "--dir"]).arg(folder.path());
        let (ip, name) = (server.ip(), &namespace.name);
        let _daemons = [
            daemon::start(store.words(&format!("--bind {ip} --port {}", redis.port())), &file("redis.log"))?,
            part(
                "argocd-repo-server",
                format!(
                    "--disable-tls --address {ip} --port {} --metrics-address {ip} --metrics-port {}",
                    server.port(),
                    server_metrics.port()
                ),
            )?,
            part(
                "argocd-application-controller",
                format!(
                    "--namespace {name} --repo-server {server} --repo-server-plaintext --metrics-port {}",
                    metrics.port()
                ),
            )?,
        ];
        Ok(Self { namespace: namespace.clone(), application: application.to_owned(), folder, _daemons })
    }

    fn repository(&self) -> PathBuf {
        self.folder.path().join("git")
    }

    fn git(&self, words: &str) -> Run {
        Run::line("git -c user.name=lab -c user.email=lab@lab.test -C").arg(self.repository()).words(words)
    }

    /// Makes these objects all that Git has, and waits until the Application is in sync with them.
    pub async fn commit(&self, objects: &[&Value]) -> Result<()> {
        let documents = objects.iter().map(serde_yaml_ng::to_string).collect::<Result<Vec<_>, _>>()?;
        fs::write(self.repository().join("all.yaml"), documents.join("---\n"))?;
        self.git("add all.yaml").done().await?;
        self.git("commit --quiet --message edit").done().await?;
        let refresh = json!({"metadata": {"annotations": {"argocd.argoproj.io/refresh": "normal"}}});
        self.namespace.api.patch(Kind::ARGO_APPLICATION, &self.application, refresh).await?;
        self.wait_for("/sync/revision", &self.git("rev-parse HEAD").output().await?).await
    }

    /// Waits until the Application is in sync and has this health.
    pub async fn wait_for_health(&self, health: &str) -> Result<()> {
        self.wait_for("/health/status", health).await
    }

    async fn wait_for(&self, field: &str, wanted: &str) -> Result<()> {
        let what = format!("Argo CD to be in sync, with {wanted} at {field}");
        let waited = until(&what, PATIENCE_SECONDS, || async {
            let status = self.namespace.api.get(Kind::ARGO_APPLICATION, &self.application).await?["status"].take();
            ensure!(status.text("/sync/status") == "Synced" && status.text(field) == wanted, "{status}");
            Ok(())
        });
        waited.await.with_context(|| daemon::last_lines(&self.folder.path().join("argocd.log")))
    }
}
