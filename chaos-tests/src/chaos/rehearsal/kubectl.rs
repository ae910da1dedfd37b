//! The user's Kubernetes, reached only through their kubectl, so that their logins and proxies work as they always do.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use howdah_lab::api::Object;
use howdah_lab::process::Run;
use serde_json::Value;

use super::Options;

const READ_DEADLINE: Duration = Duration::from_secs(30);

/// Every command names the context and the namespace, so `kubectl config use-context` in another terminal cannot
/// turn a run on another cluster.
#[derive(Clone)]
pub struct Kubectl {
    kubeconfig: Option<PathBuf>,
    pub context: String,
    pub namespace: String,
    pub server: String,
}

impl Kubectl {
    /// Reads the kubeconfig, and contacts nobody.
    pub async fn resolve(options: &Options) -> Result<Self> {
        ensure!(which::which("kubectl").is_ok(), "a rehearsal needs kubectl on PATH");
        // A shell leaves the tilde of `--kubeconfig=~/file` alone.
        let at_home = |path: &PathBuf| Some(std::env::home_dir()?.join(path.strip_prefix("~").ok()?));
        let kubeconfig =
            options.kubeconfig.as_ref().map(|path| std::path::absolute(at_home(path).as_ref().unwrap_or(path)));
        let kubeconfig = kubeconfig.transpose().context("--kubeconfig")?;
        let mut view = Run::line("kubectl config view --minify --output json");
        if let Some(path) = &kubeconfig {
            ensure!(path.is_file(), "--kubeconfig: there is no file {}", path.display());
            view = view.arg("--kubeconfig").arg(path);
        }
        let view = view.args(options.context.iter().map(|context| format!("--context={context}"))).output().await;
        let config: Value =
            serde_json::from_str(&view.context("cannot read the kubeconfig; check --kubeconfig and --context")?)?;
        let (context, server) = (config.text("/contexts/0/name"), config.text("/clusters/0/cluster/server"));
        ensure!(!server.is_empty(), "the kubeconfig names no API server; check --kubeconfig and --context");
        let usual = Some(config.text("/contexts/0/context/namespace")).filter(|name| !name.is_empty());
        let namespace = options.namespace.as_deref().or(usual).unwrap_or("default").to_owned();
        Ok(Self { kubeconfig, context: context.to_owned(), namespace, server: server.to_owned() })
    }

    fn flags(&self) -> Vec<String> {
        let kubeconfig = self.kubeconfig.iter().map(|path| format!("--kubeconfig={}", path.display()));
        kubeconfig.chain([format!("--context={}", self.context), format!("--namespace={}", self.namespace)]).collect()
    }

    pub fn run(&self) -> Run {
        Run::new("kubectl").args(self.flags())
    }

    /// The same command, for a person to paste.
    pub fn shown(&self) -> String {
        let quoted = self.flags().into_iter().map(|flag| format!(" '{}'", flag.replace('\'', r"'\''")));
        format!("kubectl{}", quoted.collect::<String>())
    }

    pub async fn get(&self, arguments: &[&str]) -> Result<Value> {
        let get = self.run().words("get --output json").args(arguments).deadline(READ_DEADLINE);
        Ok(serde_json::from_str(&get.output().await?)?)
    }
}
