//! One PostgresCluster, seen through the objects and the SQL that any user has.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use howdah_lab::api::{Api, Kind, Object};
use howdah_lab::host::volumes::Mishap;
use howdah_lab::machine::{Lab, Process};
use howdah_lab::topology::Host;
use howdah_lab::wait::until;
use k8s_openapi::api::core::v1::Secret;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::namespace::{Namespace, minimal_manifest};

/// How long a cluster may take to start or to recover. It only has to tell slow from never.
pub const PATIENCE_SECONDS: u64 = 180;

#[derive(Clone)]
pub struct Cluster {
    pub namespace: Namespace,
    pub name: String,
}

/// The leadership record.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    pub epoch: u64,
    pub system_id: Option<String>,
    pub primary: Option<Member>,
    pub voters: Vec<Member>,
    pub copies: usize,
    #[serde(default)]
    pub upgrade: Value,
    /// Null unless the cluster follows another.
    #[serde(default)]
    pub replica: Value,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct Member {
    pub instance: String,
    pub id: String,
}

impl Record {
    /// The primary's instance.
    pub fn leader(&self) -> Result<&str> {
        Ok(&self.primary.as_ref().context("the record names no primary")?.instance)
    }

    pub fn standbys(&self) -> Vec<&Member> {
        self.voters.iter().filter(|voter| Some(*voter) != self.primary.as_ref()).collect()
    }
}

pub fn pod_of(instance: &str) -> String {
    format!("{instance}-0")
}

impl Cluster {
    pub fn lab(&self) -> &Lab {
        &self.namespace.lab
    }

    pub fn api(&self) -> &Api {
        &self.namespace.api
    }

    /// The name of one of the cluster's objects, such as `shop-rw`.
    pub fn named(&self, suffix: &str) -> String {
        format!("{}-{suffix}", self.name)
    }

    pub async fn resource(&self) -> Result<Value> {
        self.api().get(Kind::CLUSTER, &self.name).await
    }

    /// The objects of one kind that carry the cluster's label.
    pub async fn objects(&self, kind: Kind) -> Result<Vec<Value>> {
        self.api().list(kind, &format!("howdah.dev/cluster={}", self.name)).await
    }

    pub async fn record(&self) -> Result<Record> {
        let map = self.api().get(Kind::CONFIG_MAP, &self.named("leadership")).await?;
        serde_json::from_str(map.text("/data/record")).context("cannot read the record")
    }

    pub async fn pod(&self, instance: &str) -> Result<Value> {
        self.api().get(Kind::POD, &pod_of(instance)).await
    }

    pub async fn node_of(&self, instance: &str) -> Result<Host> {
        self.pod(instance).await?.text("/spec/nodeName").parse()
    }

    pub async fn afflict(&self, instance: &str, mishap: Mishap) -> Result<()> {
        let claim = self.api().get(Kind::CLAIM, instance).await?;
        self.lab().afflict(self.node_of(instance).await?, claim.text("/spec/volumeName"), mishap).await
    }

    /// Waits until this many poolers are ready, and returns their pods.
    pub async fn wait_for_poolers(&self, count: usize) -> Result<Vec<Value>> {
        let labels = format!("howdah.dev/cluster={},app.kubernetes.io/component=pooler", self.name);
        until("the poolers to be ready", PATIENCE_SECONDS, || async {
            let mut pods = self.api().list(Kind::POD, &labels).await?;
            pods.retain(|pod| pod.is("Ready"));
            ensure!(pods.len() == count, "{} are", pods.len());
            Ok(pods)
        })
        .await
    }

    /// The application's Secret, decoded.
    pub async fn secret(&self) -> Result<BTreeMap<String, String>> {
        self.secret_of("app").await
    }

    pub async fn secret_of(&self, role: &str) -> Result<BTreeMap<String, String>> {
        let secret: Secret = serde_json::from_value(self.api().get(Kind::SECRET, &self.named(role)).await?)?;
        secret.data.into_iter().flatten().map(|(key, value)| Ok((key, String::from_utf8(value.0)?))).collect()
    }

    /// Runs SQL as the superuser inside an instance's pod. Columns come back separated by `|`.
    pub async fn psql(&self, instance: &str, sql: &str) -> Result<String> {
        let psql = "--container postgres -- psql --no-psqlrc --quiet --no-align --tuples-only --set ON_ERROR_STOP=1";
        self.namespace.kubectl().args(["exec", "--stdin", &pod_of(instance)]).words(psql).input(sql).output().await
    }

    /// Runs SQL as the superuser in the primary's database `app`.
    pub async fn app_psql(&self, sql: &str) -> Result<String> {
        self.psql(self.record().await?.leader()?, &format!("\\connect app\n{sql}")).await
    }

    /// Asks for a switchover, and waits until the candidate is named primary.
    pub async fn switch_over(&self, candidate: &str) -> Result<()> {
        let request = format!("{candidate}@{}", self.record().await?.epoch);
        let annotation = json!({"metadata": {"annotations": {"howdah.dev/switchover": request}}});
        self.api().patch(Kind::CONFIG_MAP, &self.named("leadership"), annotation).await?;
        until(&format!("{candidate} to take over"), PATIENCE_SECONDS, || async {
            let record = self.record().await?;
            ensure!(record.leader()? == candidate, "the record is {record:?}");
            Ok(())
        })
        .await
    }

    /// Runs a shell script in an instance's container `postgres`.
    pub async fn shell(&self, instance: &str, script: &str) -> Result<String> {
        let exec = self.namespace.kubectl().args(["exec", &pod_of(instance)]);
        exec.words("--container postgres -- sh -c").arg(script).output().await
    }

    /// Waits until the cluster has an event with this reason, and returns its message.
    pub async fn wait_for_event(&self, reason: &str) -> Result<String> {
        until(&format!("the event {reason} on {}", self.name), PATIENCE_SECONDS, || async {
            let events = self.api().list(Kind::EVENT, "").await?;
            let event = events.iter().find(|it| it["reason"] == reason && it["involvedObject"]["name"] == *self.name);
            Ok(event.context("there is none")?.text("/message").to_owned())
        })
        .await
    }

    /// Waits until every voter gives the same answer to a query in the application's database.
    pub async fn ensure_instances_agree(&self, query: &str) -> Result<()> {
        let script = format!("\\connect {}\n{query}", self.database("rw").await?.login.database);
        until("every instance to have the same rows", PATIENCE_SECONDS, || async {
            let record = self.record().await?;
            let expected = self.psql(record.leader()?, &script).await?;
            for Member { instance, .. } in record.standbys() {
                ensure!(self.psql(instance, &script).await? == expected, "{instance} differs from the primary");
            }
            Ok(())
        })
        .await
    }

    pub async fn kill(&self, instance: &str, container: &str, process: Process) -> Result<()> {
        self.lab().kill(&self.namespace.name, &pod_of(instance), container, process).await
    }

    /// Deletes an instance's pod, and waits until another has taken its place.
    pub async fn replace_pod(&self, instance: &str) -> Result<()> {
        let old = self.pod(instance).await?;
        self.api().delete(Kind::POD, old.name()).await?;
        until(&format!("a new pod {}", old.name()), PATIENCE_SECONDS, || async {
            ensure!(self.pod(instance).await?.uid() != old.uid(), "the old one is still there");
            Ok(())
        })
        .await
    }

    /// Waits until a condition about the current spec is true or false, and returns its message.
    pub async fn wait_for(&self, name: &str, wanted: bool) -> Result<String> {
        until(&format!("{name} to be {wanted} on {}", self.name), PATIENCE_SECONDS, || async {
            let cluster = self.resource().await?;
            let condition = cluster.condition(name).context("there is no such condition")?;
            ensure!(condition["observedGeneration"] == cluster["metadata"]["generation"], "it is stale: {condition}");
            ensure!(condition["status"] == if wanted { "True" } else { "False" }, "{}", condition.text("/message"));
            Ok(condition.text("/message").to_owned())
        })
        .await
    }

    pub async fn wait_for_words(&self, condition: &str, words: &str) -> Result<()> {
        until(&format!("{condition} to say {words:?}"), PATIENCE_SECONDS, || async {
            let resource = self.resource().await?;
            let message = resource.condition(condition).context("there is no such condition")?.text("/message");
            ensure!(message.contains(words), "it says: {message}");
            Ok(())
        })
        .await
    }

    /// Waits until every instance votes and every standby streams from the primary. This needs no operator.
    pub async fn wait_replicating(&self) -> Result<Record> {
        until(&format!("every instance of {} to replicate", self.name), PATIENCE_SECONDS, || async {
            let instances = self.resource().await?["spec"]["instances"].take();
            let record = self.record().await?;
            ensure!(instances == record.voters.len(), "the record has not {instances} voters: {record:?}");
            let query = "SELECT pg_is_in_recovery();
                         SELECT application_name FROM pg_stat_replication WHERE state = 'streaming'";
            let answer = self.psql(record.leader()?, query).await?;
            let is_standby = answer.starts_with('t');
            ensure!(is_standby != record.replica.is_null(), "the leader's recovery is {is_standby}: {record:?}");
            for standby in record.standbys() {
                ensure!(answer.contains(&standby.id), "{standby:?} is not in pg_stat_replication: {answer:?}");
            }
            ensure!(self.record().await? == record, "the record is changing");
            Ok(record)
        })
        .await
    }

    /// Waits until the cluster replicates, and its status says so and names the right primary.
    pub async fn wait_healthy(&self) -> Result<Record> {
        self.wait_for("Healthy", true).await?;
        self.wait_replicating().await?;
        until(&format!("the status of {} to match its record", self.name), PATIENCE_SECONDS, || async {
            let (cluster, record) = (self.resource().await?, self.record().await?);
            let agrees = cluster.text("/status/primary") == record.leader()?;
            ensure!(
                agrees && cluster.is("Ready") && cluster.is("Healthy"),
                "it names {}, and {record:?}",
                cluster["status"]["primary"]
            );
            Ok(record)
        })
        .await
    }
}

impl Namespace {
    /// Applies a cluster with this spec, and does not wait for it.
    pub async fn apply_cluster(&self, name: &str, spec: Value) -> Result<Cluster> {
        self.apply_resource(Kind::CLUSTER, name, spec).await?;
        Ok(self.cluster(name))
    }

    /// Applies the newcomer's manifest, and does not wait for it.
    pub async fn apply_minimal(&self) -> Result<Cluster> {
        self.apply(&minimal_manifest()?).await?;
        Ok(self.cluster("shop"))
    }

    pub fn cluster(&self, name: &str) -> Cluster {
        Cluster { namespace: self.clone(), name: name.to_owned() }
    }
}
