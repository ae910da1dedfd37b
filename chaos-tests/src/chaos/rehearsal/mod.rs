//! A run against a user's own cluster, through its API server alone.

mod consent;
mod fitness;
mod kubectl;
mod scratch;

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail, ensure};
use howdah_lab::api::{Kind, Object};
use howdah_lab::process::Run;
use howdah_lab::wait::until;
use rand::rngs::StdRng;
use serde_json::Value;

use self::kubectl::Kubectl;
use self::scratch::Scratch;
use super::arena::Arena;
use super::fault::Fault;
use super::{Interrupts, Plan, by_api, say, storm};
use crate::cluster::Record;

pub use self::fitness::admit;

const CLUSTERS: &str = "postgresclusters.howdah.dev";
/// A real pod may wait minutes for its volume to move, and a real clone takes longer.
const HEAL_SECONDS: u64 = 1800;

#[derive(clap::Args)]
pub struct Options {
    /// Strike this PostgresCluster, rather than one on the lab
    #[arg(long, value_name = "NAME", value_parser = cluster_name)]
    pub cluster: Option<String>,
    /// [default: as for kubectl]
    #[arg(long, value_name = "FILE", requires = "cluster")]
    kubeconfig: Option<PathBuf>,
    /// [default: the kubeconfig's current one]
    #[arg(long, requires = "cluster", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    context: Option<String>,
    /// [default: the context's]
    #[arg(long, short, requires = "cluster", value_parser = label)]
    namespace: Option<String>,
    /// The cluster's name again, to go ahead without being asked
    #[arg(long, value_name = "NAME", requires = "cluster", value_parser = cluster_name)]
    confirm: Option<String>,
}

fn label(text: &str) -> Result<String> {
    let (name, allowed) = (text.trim(), |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-');
    ensure!(
        name.chars().all(allowed) && name.starts_with(|c| c != '-'),
        "a name has only lower-case letters, digits and hyphens"
    );
    Ok(name.to_owned())
}

/// Also takes what `kubectl get --output name` prints.
fn cluster_name(text: &str) -> Result<String> {
    let Some((kind, name)) = text.trim().split_once('/') else { return label(text) };
    let kinds = ["pgc", "postgrescluster", "postgresclusters"];
    ensure!(kinds.contains(&kind.trim_end_matches(".howdah.dev")), "give the name alone, and its namespace with -n");
    label(name)
}

/// Changes nothing before it has the user's consent.
pub async fn run(name: &str, options: &Options, plan: &Plan) -> Result<()> {
    let client = std::fs::read(std::env::current_exe()?.with_file_name("lab-host"));
    let client = client.context("lab-host is not built; use ./dev")?;
    let cluster = OwnCluster { name: name.to_owned(), kubectl: Kubectl::resolve(options).await? };
    let resource = cluster.inspect(plan).await?;
    let scratch = Scratch::new(name, rand::random());
    say(&consent::describe(&cluster, &resource, plan, &scratch));
    consent::obtain(name, options.confirm.as_deref())?;
    if options.confirm.is_none() {
        // The question may have stood for hours.
        ensure!(cluster.inspect(plan).await?.uid() == resource.uid(), "{name} was replaced. Nothing was changed.");
    }

    let mut interrupts = Interrupts::catch()?;
    let verdict = async {
        say("Creating the database and the clients' pod.\n");
        let created = interrupts.unless(scratch.create(&cluster, client)).await;
        let database = created.context("interrupted before the first fault")??;
        let subject = format!("{name} in {} at {}", cluster.namespace(), cluster.kubectl.server);
        storm::run(&cluster, &database, plan, &subject, &format!("{name}-seed-{}", plan.seed), &mut interrupts).await
    };
    let verdict = verdict.await;

    say(&format!("Removing the database and the role {}, and the pod {}.\n", scratch.database, scratch.pod));
    interrupts.forget();
    let removed = interrupts.unless(scratch.remove(&cluster)).await.unwrap_or_else(|| Err(anyhow!("interrupted")));
    if let Err(error) = removed {
        let verdict = verdict.err().map_or(String::new(), |error| format!("{error:#}\n"));
        let commands = scratch.commands(&cluster, "PRIMARY");
        bail!(
            "{verdict}They were not all removed: {error:#}\nRun these, with the cluster's status.primary for PRIMARY:\n{commands}"
        );
    }
    verdict
}

struct OwnCluster {
    name: String,
    kubectl: Kubectl,
}

impl OwnCluster {
    /// Returns the resource, if a rehearsal may begin on it.
    async fn inspect(&self, plan: &Plan) -> Result<Value> {
        let place = format!("in the namespace {} at {}", self.namespace(), self.kubectl.server);
        let all =
            self.kubectl.get(&[CLUSTERS]).await.with_context(|| format!("cannot list PostgresClusters {place}"))?;
        let Some(resource) = all.items("/items").iter().find(|cluster| cluster.name() == self.name) else {
            let names: Vec<_> = all.items("/items").iter().map(Object::name).collect();
            let hint = if names.is_empty() {
                "Name another with -n".to_owned()
            } else {
                format!("It has {}", names.join(", "))
            };
            bail!("there is no PostgresCluster {} {place}. {hint}.", self.name);
        };
        let fit = async {
            fitness::ensure_suitable(resource, &plan.faults)?;
            fitness::ensure_healthy(resource)?;
            self.ensure_whole(resource).await?;
            Scratch::ensure_no_other(self).await
        };
        fit.await.with_context(|| {
            format!("nothing was changed, because {} {place} is not fit for a rehearsal", self.name)
        })?;
        Ok(resource.clone())
    }

    fn selector(&self) -> String {
        format!("--selector=howdah.dev/cluster={}", self.name)
    }

    async fn ensure_whole(&self, resource: &Value) -> Result<Record> {
        let (record, pods) = (self.record().await?, self.kubectl.get(&["pods", &self.selector()]).await?);
        fitness::ensure_whole(resource, &record, pods.items("/items"))?;
        let streaming = "SELECT application_name FROM pg_stat_replication WHERE state = 'streaming'";
        let streaming = self.psql(record.leader()?, "postgres", streaming).await?;
        for standby in record.standbys() {
            ensure!(streaming.contains(&standby.id), "{} does not stream from the primary", standby.instance);
        }
        Ok(record)
    }
}

impl Arena for OwnCluster {
    const AT_STANDBYS: f64 = 0.0;
    const MISFIRES: usize = 0;

    fn name(&self) -> &str {
        &self.name
    }

    fn namespace(&self) -> &str {
        &self.kubectl.namespace
    }

    fn kubectl(&self) -> Run {
        self.kubectl.run()
    }

    async fn get(&self, kind: Kind, name: &str) -> Result<Value> {
        // Other operators have a kind PostgresCluster too.
        self.kubectl.get(&[if kind == Kind::CLUSTER { CLUSTERS } else { kind.name() }, name]).await
    }

    async fn inflict(&self, fault: Fault, instance: &str, rng: &mut StdRng) -> Result<Option<String>> {
        match fault {
            Fault::Switchover => return by_api::switch_over(self, rng).await,
            Fault::DeletePod => by_api::delete_pod(self, instance, HEAL_SECONDS).await?,
            Fault::EvictPod => by_api::evict_pod(self, instance, HEAL_SECONDS).await?,
            Fault::DeleteVolume => {
                // The operator deletes the pod, once the other instances can do without it.
                let delete =
                    |_: String| self.kubectl().words("delete persistentvolumeclaim --wait=false").arg(instance).done();
                by_api::replacing_pod(self, instance, HEAL_SECONDS, delete).await?;
            }
            Fault::KillPostgres => {
                let kill = "read -r pid < /var/lib/howdah/pgdata/postmaster.pid && kill -KILL \"$pid\"";
                self.exec(instance).args(["sh", "-c", kill]).done().await?;
            }
            other => bail!("only the lab can take {other}"),
        }
        Ok(None)
    }

    /// Each of these faults is a single request, and leaves nothing in force.
    async fn end_faults(&self) -> Result<()> {
        Ok(())
    }

    async fn wait_whole(&self) -> Result<Record> {
        until(&format!("{} to be healthy", self.name), HEAL_SECONDS, || async {
            let resource = self.get(Kind::CLUSTER, &self.name).await?;
            fitness::ensure_healthy(&resource)?;
            self.ensure_whole(&resource).await
        })
        .await
    }

    /// PostgreSQL's log is left out, since it may quote the user's data.
    async fn save_diagnostics(&self) -> String {
        let path = storm::folder().join(format!("{}-diagnostics.txt", self.name));
        let (selector, record) = (self.selector(), format!("configmap/{}-leadership", self.name));
        let commands: [&[&str]; 4] = [
            &["get", "--output=yaml", &format!("{CLUSTERS}/{}", self.name), &record],
            &["get", "--output=wide", "pods,persistentvolumeclaims", &selector],
            &["get", "events"],
            &["logs", "--container=agent", "--prefix", "--tail=2000", "--ignore-errors", &selector],
        ];
        let mut text = String::new();
        for command in commands {
            let output = self.kubectl().args(command).deadline(std::time::Duration::from_secs(20)).output().await;
            text += &format!(
                "==== kubectl {}\n{}\n",
                command.join(" "),
                output.unwrap_or_else(|error| format!("{error:#}"))
            );
        }
        match std::fs::write(&path, text) {
            Ok(()) => format!("The status, record, events and agents' logs are in {}", path.display()),
            Err(error) => format!("Cannot write {}: {error}", path.display()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cluster_is_named_as_for_kubectl() {
        for text in ["shop", "shop\r", "pgc/shop", "postgrescluster.howdah.dev/shop"] {
            assert_eq!(cluster_name(text).unwrap(), "shop");
        }
        for text in ["", "--all", "Shop", "sales/shop", "a b", "pgc/"] {
            assert!(cluster_name(text).is_err(), "{text:?}");
        }
    }
}
