//! `create`.

use anyhow::{Result, anyhow, ensure};
use howdah_contract::settings::Settings;
use howdah_crds::cluster::PostgresClusterSpec;
use howdah_crds::names::{self, MAX_CLUSTER_NAME};
use howdah_crds::status::ConditionType;
use serde_json::{Value, json};

use crate::kubectl::{CLUSTERS, Kubectl, Object};
use crate::output::Format;
use crate::snapshot::Snapshot;
use crate::wait::{AN_HOUR, Look, Waiting};

#[derive(clap::Args)]
pub struct Create {
    /// The new cluster's name
    #[arg(value_parser = cluster_name)]
    name: String,
    /// One primary, and the rest standbys [default: 3]
    #[arg(long, alias = "replicas", value_name = "COUNT")]
    instances: Option<i32>,
    /// Of each instance's volume
    #[arg(long, alias = "storage", default_value = "10Gi")]
    size: String,
    /// Of the volumes [default: the default class]
    #[arg(long, value_name = "NAME")]
    storage_class: Option<String>,
    /// PostgreSQL's major version [default: the operator's]
    #[arg(long, value_name = "MAJOR")]
    version: Option<String>,
    /// Any image with PostgreSQL's own programs [default: the operator's]
    #[arg(long)]
    image: Option<String>,
    /// What each instance requests, such as 500m or 2
    #[arg(long, value_name = "CORES")]
    cpu: Option<String>,
    /// What each instance requests and may use, such as 2Gi. PostgreSQL is tuned for it
    #[arg(long, value_name = "SIZE")]
    memory: Option<String>,
    /// Where backups go, such as s3://backups/shop
    #[arg(long, value_name = "URL")]
    backup_url: Option<String>,
    /// The address of a store other than the cloud's own
    #[arg(long, value_name = "URL", requires = "backup_url")]
    backup_endpoint: Option<String>,
    /// The name of a Secret with AWS_ACCESS_KEY_ID and the like
    #[arg(long, value_name = "NAME", requires = "backup_url")]
    backup_secret: Option<String>,
    /// Create nothing. With -o yaml, this prints a manifest to keep in Git
    #[arg(long, value_enum, num_args = 0..=1, require_equals = true, value_name = "WHERE")]
    #[arg(default_value = "none", default_missing_value = "client")]
    dry_run: DryRun,
    #[command(flatten)]
    waiting: Waiting,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum DryRun {
    None,
    Client,
    Server,
}

pub fn cluster_name(text: &str) -> Result<String, String> {
    let advice =
        || format!("must be at most {MAX_CLUSTER_NAME} lower-case letters, digits and hyphens, the first a letter");
    names::is_cluster_name(text).then(|| text.to_owned()).ok_or_else(advice)
}

/// A field of a spec, the flag that sets it, and the value if it was given.
pub type Field = (&'static str, &'static str, Value);

pub fn spec_of(fields: &[Field]) -> Value {
    let mut spec = json!({});
    for (path, _, value) in fields.iter().filter(|(.., value)| !value.is_null()) {
        *path.split('.').fold(&mut spec, |parent, key| &mut parent[key]) = value.clone();
    }
    spec
}

/// A complaint about the spec, as one about the flags.
pub fn about_flags(fields: &[Field], flaws: impl ToString) -> anyhow::Error {
    let reworded = |text: String, (path, flag, _): &Field| text.replace(&format!("spec.{path} "), &format!("{flag} "));
    anyhow!(fields.iter().fold(flaws.to_string(), reworded))
}

impl Create {
    fn manifest(&self) -> Result<Value> {
        let version = self.version.as_ref().map(|text| text.parse::<u32>().map_or(json!(text), Value::from));
        let fields = [
            ("instances", "--instances", json!(self.instances)),
            ("storage.size", "--size", json!(self.size)),
            ("storage.className", "--storage-class", json!(self.storage_class)),
            ("postgres.version", "--version", json!(version)),
            ("image", "--image", json!(self.image)),
            ("resources.requests.cpu", "--cpu", json!(self.cpu)),
            ("resources.requests.memory", "--memory", json!(self.memory)),
            ("resources.limits.memory", "--memory", json!(self.memory)),
            ("backup.repository.url", "--backup-url", json!(self.backup_url)),
            ("backup.repository.endpoint", "--backup-endpoint", json!(self.backup_endpoint)),
            ("backup.repository.credentialsSecret", "--backup-secret", json!(self.backup_secret)),
        ];
        let spec = spec_of(&fields);
        let mut checked: PostgresClusterSpec = serde_json::from_value(spec.clone())?;
        // The limit is the request, and would only repeat its flaw.
        checked.resources.limits.clear();
        Settings::check(&checked, "default").map_err(|flaws| about_flags(&fields, flaws))?;
        Ok(
            json!({"apiVersion": "howdah.dev/v1", "kind": "PostgresCluster", "metadata": {"name": self.name}, "spec": spec}),
        )
    }

    pub async fn run(&self, kubectl: &Kubectl, format: Format) -> Result<()> {
        let (name, mut manifest) = (&self.name, self.manifest()?);
        if let Some(namespace) = &kubectl.namespace {
            manifest["metadata"]["namespace"] = json!(namespace);
        }
        let rehearsed = format!("{name} would be created (dry run).");
        if self.dry_run == DryRun::Client {
            return format.show(&manifest, rehearsed);
        }
        let is_new = kubectl.find::<Value>(CLUSTERS, name).await?.is_none();
        ensure!(is_new, "the cluster {name} exists. Choose another name, or change it with `kubectl edit pgc {name}`.");
        if self.dry_run == DryRun::Server {
            return format.show(&kubectl.create(&manifest, &["--dry-run=server"]).await?, rehearsed);
        }
        // With the saved configuration, a later `kubectl apply` can remove a field.
        let created = kubectl.create(&manifest, &["--save-config"]).await?;
        let look = async || Ok(startup(Snapshot::read(kubectl, name).await?));
        match self.waiting.maybe(kubectl, name, AN_HOUR, look).await? {
            Some(ready) => format.show(&ready.resource, kubectl.aim(welcome(name))),
            None => format.show(&created, format!("{} is created.", created.name())),
        }
    }
}

fn startup(snapshot: Snapshot) -> Look<Snapshot> {
    if snapshot.status.is(ConditionType::Ready) && snapshot.status.is(ConditionType::Healthy) {
        Look::Done(snapshot)
    } else if snapshot.status.is(ConditionType::Stalled) {
        Look::Failed(format!(
            "{0} is created, but stalls until `kubectl edit pgc {0}`. {1}",
            snapshot.name,
            snapshot.news()
        ))
    } else {
        Look::Underway(snapshot.news())
    }
}

pub fn welcome(cluster: &str) -> String {
    format!(
        "{cluster} is ready. Applications find a uri in the Secret {}. For a prompt:\n  \
         kubectl howdah psql {cluster}",
        names::role_secret(cluster, howdah_contract::pod::APP)
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::command::parsed;

    #[test]
    fn the_manifest_has_only_what_was_asked_for() {
        let spec = |line| parsed::<Create>(line).manifest().unwrap()["spec"].take();
        assert_eq!(spec("shop"), json!({"storage": {"size": "10Gi"}}));
        assert_eq!(
            spec("shop --instances 1 --size 1Gi --version 17 --memory 1Gi --backup-url s3://backups/shop"),
            json!({
                "instances": 1, "storage": {"size": "1Gi"}, "postgres": {"version": 17},
                "resources": {"requests": {"memory": "1Gi"}, "limits": {"memory": "1Gi"}},
                "backup": {"repository": {"url": "s3://backups/shop"}},
            })
        );
    }

    #[test]
    fn a_bad_value_is_blamed_on_its_flag() {
        for (flag, value) in [
            ("--size", "10GB"),
            ("--instances", "12"),
            ("--version", "9"),
            ("--memory", "512m"),
            ("--cpu", "two"),
            ("--backup-url", "backups"),
        ] {
            let error = parsed::<Create>(&format!("shop {flag} {value}")).manifest().unwrap_err().to_string();
            assert!(error.starts_with(&format!("{flag} must")) && error.matches(flag).count() == 1, "{error}");
        }
    }
}
