//! A user's machine, with kubectl and the plugin.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use howdah_lab::api::Object;
use howdah_lab::machine::Cache;
use howdah_lab::process::Run;
use serde_json::{Value, json};

use crate::cluster::{Cluster, PATIENCE_SECONDS};
use crate::namespace::Namespace;

/// A shell in an empty folder, whose kubeconfig has one namespace as its default.
pub struct Laptop {
    folder: tempfile::TempDir,
    path: String,
}

impl Laptop {
    /// For a test, with the plugin that was built beside it.
    pub async fn new(namespace: &Namespace) -> Result<Self> {
        let tests = std::env::current_exe()?;
        Self::with_plugin(namespace, tests.ancestors().nth(2).context("the tests are not in cargo's folder")?).await
    }

    pub async fn with_plugin(namespace: &Namespace, plugin: &Path) -> Result<Self> {
        let cache = Cache::locate()?;
        let path = format!("{}:{}:{}", plugin.display(), cache.tools().join("bin").display(), std::env::var("PATH")?);
        let laptop = Self { folder: tempfile::tempdir()?, path };
        let copy = laptop
            .script("kubectl config view --flatten >copy && mv copy config")
            .env("KUBECONFIG", cache.kubeconfig());
        copy.done().await?;
        laptop.run(&format!("kubectl config set-context --current --namespace {}", namespace.name)).await?;
        Ok(laptop)
    }

    pub fn script(&self, script: &str) -> Run {
        let shell = Run::line("bash -o pipefail -c").arg(format!("cd ~ && {script}")).env("HOME", self.folder.path());
        let shell = shell.env("PATH", &self.path).env("KUBECONFIG", self.folder.path().join("config"));
        shell.deadline(std::time::Duration::from_secs(2 * PATIENCE_SECONDS))
    }

    pub async fn run(&self, script: &str) -> Result<String> {
        self.script(script).output().await
    }

    pub async fn howdah(&self, line: &str) -> Result<String> {
        self.run(&format!("kubectl howdah {line}")).await
    }

    pub async fn says(&self, line: &str, words: &str) -> Result<()> {
        let said = self.howdah(line).await?;
        ensure!(said.contains(words), "`{line}` said: {said}");
        Ok(())
    }

    pub async fn json(&self, line: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.howdah(&format!("{line} -o json")).await?)?)
    }

    pub async fn refuses(&self, line: &str, words: &str) -> Result<()> {
        match self.howdah(line).await {
            Err(error) if error.to_string().split_once("):\n").is_some_and(|(_, said)| said.contains(words)) => Ok(()),
            other => bail!("`{line}` should have been refused with {words:?}: {other:?}"),
        }
    }

    /// The doctor's findings of one kind.
    pub async fn finds(&self, check: &str) -> Result<Vec<Value>> {
        let report: Value = serde_json::from_str(&self.howdah("doctor shop -o json || test $? = 3").await?)?;
        ensure!(report.items("/findings").iter().all(|it| it["check"] != "Unchecked"), "{report:#}");
        Ok(report.items("/findings").iter().filter(|it| it["check"] == check).cloned().collect())
    }

    /// A support bundle's text, which must have nothing of any Secret in the namespace, and no word `hush`.
    pub async fn clean_report(&self, cluster: &Cluster) -> Result<String> {
        assert_eq!(self.json("report shop --file bundle.tar").await?["leftOut"], json!([]));
        let bundle = self.run("tar -xOf bundle.tar").await?;
        let template =
            r#"{{range .items}}{{range $k, $v := .data}}{{$v}}{{"\n"}}{{base64decode $v}}{{"\n"}}{{end}}{{end}}"#;
        let secrets = self.run(&format!("kubectl get secrets -o go-template='{template}'")).await?;
        let secrets: Vec<&str> = secrets.lines().filter(|line| line.len() >= 20).chain(["hush"]).collect();
        assert!(secrets.contains(&cluster.secret().await?["password"].as_str()));
        let leak = bundle.lines().find(|line| secrets.iter().any(|secret| line.contains(secret)));
        ensure!(leak.is_none(), "the bundle has a secret: {leak:?}");
        Ok(bundle)
    }
}
