//! A cluster of Howdah's, as the benchmarks see it.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use howdah_chaos::cluster::{Cluster, PATIENCE_SECONDS, pod_of};
use howdah_chaos::namespace::Namespace;
use howdah_chaos::workload::Database;
use howdah_lab::api::Kind;
use howdah_lab::host::volumes::Mishap;
use howdah_lab::machine::Process;
use howdah_lab::wait::until;
use serde_json::{Value, json};

use super::subject::{Instance, Roles, Subject};

pub struct Howdah(pub Cluster);

impl Howdah {
    /// Creates a cluster with default settings, but for these fields.
    pub async fn create(namespace: &Namespace, name: &str, fields: Value) -> Result<Self> {
        let mut spec = json!({"storage": {"size": "10Gi"}, "placement": {"nodes": "Required"}});
        for (field, value) in fields.as_object().into_iter().flatten() {
            spec[field] = value.clone();
        }
        let cluster = namespace.apply_cluster(name, spec).await?;
        cluster.wait_for("Healthy", true).await?;
        Ok(Self(cluster))
    }

    pub async fn pid(&self, instance: &Instance, container: &str, process: Process) -> Result<u32> {
        let namespace = self.namespace();
        Ok(namespace.lab.find_process(&namespace.name, &instance.pod, container, process).await?.1)
    }
}

impl Subject for Howdah {
    fn namespace(&self) -> &Namespace {
        &self.0.namespace
    }

    fn name(&self) -> &str {
        &self.0.name
    }

    fn selector(&self) -> String {
        format!("howdah.dev/cluster={}", self.name())
    }

    /// Heartbeats, and PostgreSQL's own retries and status messages, all fit into this.
    fn period(&self) -> Duration {
        Duration::from_secs(1)
    }

    async fn database(&self) -> Result<Database> {
        self.0.database("rw").await
    }

    async fn whole(&self) -> Result<Roles> {
        until(&format!("every instance of {} to rejoin", self.name()), PATIENCE_SECONDS, || async {
            // Asking PostgreSQL is costly, so it waits for what the API can tell.
            let record = self.0.record().await?;
            let standbys: Vec<_> = record.standbys().iter().map(|standby| pod_of(&standby.instance)).collect();
            let spec = self.0.resource().await?["spec"].take();
            ensure!(spec["instances"] == standbys.len() + 1, "not all vote: {record:?}");
            if let Some(count) = spec["pooler"]["instances"].as_u64() {
                self.0.wait_for_poolers(count.try_into()?).await?;
            }
            let roles = Roles::of_ready(self.namespace(), &pod_of(record.leader()?), &standbys).await?;
            ensure!(self.0.wait_replicating().await? == record, "the record is changing");
            Ok(roles)
        })
        .await
    }

    async fn switch_over(&self, _primary: &Instance, candidate: &Instance) -> Result<()> {
        let record = self.0.record().await?;
        let candidate = record.voters.iter().find(|voter| pod_of(&voter.instance) == candidate.pod);
        let request = format!("{}@{}", candidate.context("the candidate is no voter")?.instance, record.epoch);
        let annotation = json!({"metadata": {"annotations": {"howdah.dev/switchover": request}}});
        self.0.api().patch(Kind::CONFIG_MAP, &self.0.named("leadership"), annotation).await
    }

    async fn afflict(&self, instance: &Instance, mishap: Mishap) -> Result<()> {
        self.0.afflict(instance.pod.strip_suffix("-0").context("that is no instance's pod")?, mishap).await
    }

    async fn postmaster(&self, instance: &Instance) -> Result<u32> {
        self.pid(instance, "postgres", Process::Child).await
    }

    async fn processes(&self, instance: &Instance) -> Result<Vec<(&'static str, u32)>> {
        let (agent, supervisor, runner) = tokio::try_join!(
            self.pid(instance, "agent", Process::Child),
            self.pid(instance, "agent", Process::First),
            self.pid(instance, "postgres", Process::First),
        )?;
        Ok(vec![("agent", agent), ("supervisor", supervisor), ("runner", runner)])
    }
}
