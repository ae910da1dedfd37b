//! The way to the API server.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use howdah_crds::names::{self, CLUSTER_LABEL};
use howdah_crds::units::parse_period;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::program::Program;

pub const CLUSTERS: &str = "postgresclusters.howdah.dev";
pub const BACKUPS: &str = "postgresbackups.howdah.dev";
pub const RESTORES: &str = "postgresrestores.howdah.dev";
const DEADLINE: Duration = Duration::from_secs(30);
const BRIEF_DEADLINE: Duration = Duration::from_secs(6);

/// kubectl's own flags, which are passed on.
#[derive(Clone, Default, clap::Args)]
#[command(next_help_heading = "As in kubectl")]
pub struct Kubectl {
    /// The namespace
    #[arg(short, long, global = true)]
    pub namespace: Option<String>,
    /// The context of the kubeconfig
    #[arg(long, global = true)]
    pub context: Option<String>,
    /// The kubeconfig file
    #[arg(long, global = true, value_name = "FILE")]
    pub kubeconfig: Option<String>,
    /// How long one request may take [default: 30s]
    #[arg(long, global = true, value_name = "PERIOD", value_parser = period)]
    pub request_timeout: Option<Duration>,
    #[arg(long = "as", global = true, hide = true)]
    as_user: Option<String>,
    #[arg(long, global = true, hide = true)]
    as_group: Vec<String>,
    #[arg(long, global = true, hide = true)]
    as_uid: Option<String>,
    #[arg(long, global = true, hide = true)]
    cache_dir: Option<String>,
    #[arg(long, global = true, hide = true)]
    certificate_authority: Option<String>,
    #[arg(long, global = true, hide = true)]
    client_certificate: Option<String>,
    #[arg(long, global = true, hide = true)]
    client_key: Option<String>,
    #[arg(long = "cluster", global = true, hide = true)]
    kubernetes_cluster: Option<String>,
    #[arg(long, global = true, hide = true, num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    insecure_skip_tls_verify: Option<String>,
    #[arg(short, long, global = true, hide = true)]
    server: Option<String>,
    #[arg(long, global = true, hide = true)]
    tls_server_name: Option<String>,
    #[arg(long, global = true, hide = true)]
    token: Option<String>,
    #[arg(long, global = true, hide = true)]
    user: Option<String>,
    /// Flags for the context and the namespace that were current at the start. Any that follow them win.
    #[arg(skip)]
    pinned: Vec<String>,
}

impl Kubectl {
    /// Every kubectl reads the kubeconfig anew, and the user may switch contexts while a verb waits or runs.
    pub async fn pin(&mut self) {
        let template = r#"--output=jsonpath={.current-context}{"\n"}{.contexts[0].context.namespace}"#;
        // It fails where there is no kubeconfig, as in a pod.
        let Ok(current) = self.command(["config", "view", "--minify", template]).output().await else { return };
        let Some((context, namespace)) = current.split_once('\n') else { return };
        self.pinned = vec![format!("--context={context}")];
        // In a pod, a context with no namespace means the pod's.
        let otherwise = std::env::var_os("KUBERNETES_SERVICE_HOST").is_none().then_some("default");
        let namespace = Some(namespace).filter(|namespace| !namespace.is_empty()).or(otherwise);
        self.pinned.extend(namespace.map(|namespace| format!("--namespace={namespace}")));
    }

    pub fn command<'a>(&self, arguments: impl IntoIterator<Item = &'a str>) -> Program {
        let flags = [
            ("namespace", &self.namespace),
            ("context", &self.context),
            ("kubeconfig", &self.kubeconfig),
            ("as", &self.as_user),
            ("as-uid", &self.as_uid),
            ("cache-dir", &self.cache_dir),
            ("certificate-authority", &self.certificate_authority),
            ("client-certificate", &self.client_certificate),
            ("client-key", &self.client_key),
            ("cluster", &self.kubernetes_cluster),
            ("insecure-skip-tls-verify", &self.insecure_skip_tls_verify),
            ("server", &self.server),
            ("tls-server-name", &self.tls_server_name),
            ("token", &self.token),
            ("user", &self.user),
        ];
        let flags = flags.into_iter().filter_map(|(name, value)| Some(format!("--{name}={}", value.as_ref()?)));
        let groups = self.as_group.iter().map(|group| format!("--as-group={group}"));
        // Given --request-timeout, a kubectl in a pod no longer finds its service account. So the deadline is kept here.
        Program::new("kubectl", self.deadline_or(DEADLINE)).args(&self.pinned).args(flags.chain(groups)).args(arguments)
    }

    /// For a question to a pod that a verb can do without. The kubelet of a dead node never answers.
    pub fn brief_deadline(&self) -> Duration {
        self.deadline_or(BRIEF_DEADLINE)
    }

    fn deadline_or(&self, usual: Duration) -> Duration {
        self.request_timeout.filter(|timeout| !timeout.is_zero()).unwrap_or(usual)
    }

    pub fn within(&self, namespace: &str) -> Self {
        Self { namespace: Some(namespace.to_owned()), ..self.clone() }
    }

    /// What `kubectl get` finds. A name that it does not find is no error.
    pub async fn get<T: DeserializeOwned>(&self, arguments: &[&str]) -> Result<Vec<T>> {
        let command = self.command(["get", "--output=json", "--ignore-not-found"]).args(arguments);
        let text = command.output().await.map_err(explained)?;
        if text.trim().is_empty() {
            return Ok(Vec::new());
        }
        let mut found: Value = serde_json::from_str(&text).context("kubectl printed no JSON")?;
        let items = found.get_mut("items").map(Value::take).unwrap_or_else(|| Value::Array(vec![found]));
        serde_json::from_value(items).context("cannot read an object: use the plugin of the operator's release")
    }

    pub async fn find<T: DeserializeOwned>(&self, kind: &str, name: &str) -> Result<Option<T>> {
        Ok(self.get(&[&format!("{kind}/{name}")]).await?.pop())
    }

    /// The objects of these kinds that have a cluster's label.
    pub async fn labelled(&self, kinds: &str, cluster: &str) -> Result<Vec<Value>> {
        self.get(&[kinds, &format!("--selector={CLUSTER_LABEL}={cluster}")]).await
    }

    /// Returns the object as it was stored.
    pub async fn create(&self, object: &Value, flags: &[&str]) -> Result<Value> {
        let command = self.command(["create", "--filename=-", "--output=json"]).args(flags);
        let created = command.feed(&object.to_string()).await.map_err(explained)?;
        serde_json::from_str(&created).context("kubectl printed no JSON")
    }

    pub async fn patch(&self, kind: &str, name: &str, patch: Value) -> Result<()> {
        let command = self.command(["patch", &format!("{kind}/{name}"), "--type=merge", &format!("--patch={patch}")]);
        command.output().await.map(drop)
    }

    pub async fn delete(&self, kind: &str, name: &str) -> Result<()> {
        self.command(["delete", &format!("{kind}/{name}"), "--wait=false", "--ignore-not-found"])
            .output()
            .await
            .map(drop)
    }

    /// To be followed by a command for the instance's container `postgres`.
    pub fn exec(&self, instance: &str, flags: &[&str]) -> Program {
        self.command(["exec", &names::pod(instance), "--container=postgres"]).args(flags).args(["--"])
    }
}

fn explained(error: anyhow::Error) -> anyhow::Error {
    let text = error.to_string();
    match ["have a resource type \"postgres", "no matches for kind \"Postgres"].iter().any(|sign| text.contains(sign)) {
        true => anyhow!("Howdah is not installed in this Kubernetes cluster. Check `kubectl config current-context`."),
        false => error,
    }
}

/// Reads an object's fields, where an absent one counts as empty.
pub trait Object {
    fn text(&self, pointer: &str) -> &str;
    fn items(&self, pointer: &str) -> &[Value];

    fn name(&self) -> &str {
        self.text("/metadata/name")
    }

    fn uid(&self) -> &str {
        self.text("/metadata/uid")
    }

    fn is_deleted(&self) -> bool {
        !self.text("/metadata/deletionTimestamp").is_empty()
    }
}

impl Object for Value {
    fn text(&self, pointer: &str) -> &str {
        self.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
    }

    fn items(&self, pointer: &str) -> &[Value] {
        self.pointer(pointer).and_then(Value::as_array).map_or(&[], Vec::as_slice)
    }
}

pub fn period(text: &str) -> Result<Duration, &'static str> {
    let period = if text.trim() == "0" { Some(Duration::ZERO) } else { parse_period(text) };
    period.ok_or("must be a period with its unit, such as 30s, 10m or 2h")
}
