//! Edits of a cluster that serves. Tests, chaos runs and the benchmark share them.

use std::fmt;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use howdah_lab::api::{Kind, Object};
use howdah_lab::machine::images::Image;
use howdah_lab::wait::until;
use serde_json::{Value, json};

use crate::cluster::{Cluster, PATIENCE_SECONDS, Record};

/// Each can be made any number of times on a cluster that began with [`spec`], but `Major` once after [`old_spec`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Change {
    /// The image goes from one minor release to another, and back
    Minor,
    /// A request of memory changes, which takes new pods
    Resources,
    /// shared_buffers changes, which takes restarts
    Restart,
    /// max_connections falls, which takes a restart of the primary in its place
    Lower,
    /// work_mem changes, which takes a reload
    Reload,
    /// Five instances become three, and three five
    Scale,
    /// The volumes grow in place
    Grow,
    /// The volumes move to another class
    Move,
    /// The cluster hibernates, and wakes
    Hibernate,
    /// A volume for WAL is added, and removed
    Wal,
    /// A new cluster is upgraded from one major version to the next
    Major,
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.to_possible_value().as_ref().map_or("", |value| value.get_name()))
    }
}

pub fn spec() -> Value {
    json!({"storage": {"size": "1Gi", "className": "xfs"}, "image": Image::Postgres.name()})
}

pub fn old_spec() -> Value {
    json!({"storage": spec()["storage"], "image": Image::EarlierMajor.name()})
}

impl Change {
    /// The edit that moves on from `spec`.
    pub fn after(self, spec: &Value) -> Value {
        let other =
            |path: &str, usual: &str, unusual: &str| json!(if spec.text(path) == unusual { usual } else { unusual });
        let parameter = |name: &str, value: Value| json!({"postgres": {"parameters": {name: value}}});
        match self {
            Self::Minor => json!({"image": other("/image", Image::Postgres.name(), Image::EarlierMinor.name())}),
            Self::Resources => {
                json!({"resources": {"requests": {"memory": other("/resources/requests/memory", "64Mi", "96Mi")}}})
            }
            Self::Restart => parameter("shared_buffers", other("/postgres/parameters/shared_buffers", "128MB", "96MB")),
            Self::Lower => {
                let now = spec["postgres"]["parameters"]["max_connections"].as_i64().unwrap_or(100);
                parameter("max_connections", json!(if now > 40 { now - 1 } else { 100 }))
            }
            Self::Reload => parameter("work_mem", other("/postgres/parameters/work_mem", "4MB", "8MB")),
            Self::Scale => json!({"instances": if spec["instances"] == 3 { 5 } else { 3 }}),
            Self::Grow => {
                let gibibytes: u32 = spec.text("/storage/size").trim_end_matches("Gi").parse().unwrap_or(1);
                json!({"storage": {"size": format!("{}Gi", gibibytes + 1)}})
            }
            Self::Move => json!({"storage": {"className": other("/storage/className", "xfs", "ext4")}}),
            Self::Hibernate => json!({"hibernate": spec["hibernate"] != true}),
            Self::Wal => {
                json!({"storage": {"wal": spec["storage"]["wal"].is_null().then(|| json!({"size": "512Mi"}))}})
            }
            Self::Major => json!({"image": Image::Postgres.name(), "postgres": {"version": 18}}),
        }
    }
}

impl Cluster {
    pub async fn edit(&self, spec: Value) -> Result<()> {
        self.api().patch(Kind::CLUSTER, &self.name, json!({"spec": spec})).await
    }

    /// Does not wait for it.
    pub async fn begin(&self, change: Change) -> Result<()> {
        self.edit(change.after(&self.resource().await?["spec"])).await
    }

    /// Waits until the spec is met, and nothing more is under way.
    pub async fn wait_changed(&self) -> Result<Record> {
        until(&format!("{} to settle", self.name), 3 * PATIENCE_SECONDS, || async {
            let cluster = self.resource().await?;
            let is_current = cluster["status"]["observedGeneration"] == cluster["metadata"]["generation"];
            let reconciling = cluster.condition("Reconciling").is_some_and(|it| it["reason"] == "Settled");
            ensure!(is_current && reconciling, "{}", cluster["status"]["conditions"]);
            Ok(())
        })
        .await?;
        self.wait_healthy().await
    }

    /// Waits until the agents are at a major upgrade, or have been.
    pub async fn wait_for_upgrade(&self) -> Result<()> {
        until(&format!("the upgrade of {} to begin", self.name), 2 * PATIENCE_SECONDS, || async {
            ensure!(!self.record().await?.upgrade.is_null(), "{}", self.resource().await?["status"]["conditions"]);
            Ok(())
        })
        .await
    }

    /// Waits until every agent runs this image.
    pub async fn wait_for_agents(&self, image: &str) -> Result<Record> {
        until(&format!("the agents of {} to run {image}", self.name), PATIENCE_SECONDS, || async {
            let status = self.resource().await?["status"].take();
            ensure!(status["agentImage"] == image, "{status}");
            Ok(())
        })
        .await?;
        self.wait_changed().await
    }

    /// Each voter's answer, in the order of their names.
    pub async fn ask_all(&self, sql: &str) -> Result<Vec<String>> {
        let record = self.record().await?;
        futures::future::try_join_all(record.voters.iter().map(|voter| self.psql(&voter.instance, sql))).await
    }

    /// Checks what the instances really have against the spec, whatever the status says.
    pub async fn ensure_as_specified(&self) -> Result<()> {
        let (spec, record) = (self.resource().await?["spec"].take(), self.record().await?);
        ensure!(spec["instances"] == record.voters.len(), "{record:?} has not {} voters", spec["instances"]);
        for (name, value) in spec["postgres"]["parameters"].as_object().into_iter().flatten() {
            let (shown, value) = (self.ask_all(&format!("SHOW {name}")).await?, value.to_string());
            ensure!(shown.iter().all(|it| it == value.trim_matches('"')), "{name} is {shown:?}, and not {value}");
        }
        let is_earlier = spec["image"] == Image::EarlierMinor.name();
        let versions = self.ask_all("SHOW server_version_num").await?;
        ensure!(versions.iter().all(|it| (it == "180003") == is_earlier), "{versions:?} run for {}", spec["image"]);
        let major = spec["postgres"]["version"].as_u64().map(|major| major.to_string()).unwrap_or_default();
        ensure!(versions.iter().all(|it| it.starts_with(&major)), "{versions:?} run, and not {major}");
        let has_wal_volume = !spec["storage"]["wal"].is_null();
        for voter in &record.voters {
            let wal = self.shell(&voter.instance, "realpath $PGDATA/pg_wal").await?;
            ensure!(
                wal.starts_with("/var/lib/howdah-wal/") == has_wal_volume,
                "{} has its WAL in {wal}",
                voter.instance
            );
            let (pod, claim) = (self.pod(&voter.instance).await?, self.api().get(Kind::CLAIM, &voter.instance).await?);
            ensure!(pod.items("/spec/containers").len() == 1, "{} has kept the old version", voter.instance);
            let memory = spec["resources"]["requests"]["memory"].as_str().unwrap_or("512Mi");
            let pairs = [
                (pod.text("/spec/containers/0/resources/requests/memory"), memory),
                (claim.text("/spec/storageClassName"), spec.text("/storage/className")),
                (claim.text("/status/capacity/storage"), spec.text("/storage/size")),
            ];
            ensure!(pairs.iter().all(|(is, wanted)| is == wanted), "{} has {pairs:?}", voter.instance);
        }
        let claims = self.objects(Kind::CLAIM).await?;
        let kept = claims.iter().filter(|claim| claim.text("/metadata/deletionTimestamp").is_empty()).count();
        ensure!(
            kept == record.voters.len() * (1 + usize::from(has_wal_volume)),
            "{kept} claims are left for {record:?}"
        );
        Ok(())
    }
}
