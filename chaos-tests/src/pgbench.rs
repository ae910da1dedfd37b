//! A pod that runs pgbench as the application. Tests and benchmarks share it.

use std::time::Duration;

use anyhow::Result;
use howdah_lab::api::{Kind, Object};
use howdah_lab::process::Run;
use howdah_lab::wait::until;
use serde_json::{Value, json};

use crate::cluster::{Cluster, PATIENCE_SECONDS};
use crate::namespace::Namespace;

pub struct Pgbench {
    namespace: Namespace,
    pod: String,
}

impl Pgbench {
    /// A pod whose shell script finds the database through the Service with this suffix.
    pub fn pod(cluster: &Cluster, service: &str, script: &str) -> Value {
        let secret = |name: &str, key: &str| json!({"name": name, "valueFrom": {"secretKeyRef": {"name": cluster.named("app"), "key": key}}});
        let env = json!([
            {"name": "PGHOST", "value": cluster.named(service)},
            secret("PGUSER", "username"), secret("PGPASSWORD", "password"), secret("PGDATABASE", "dbname"),
        ]);
        Namespace::application_pod(json!({"command": ["sh", "-c", script], "env": env}))
    }

    /// Fills pgbench's tables through the Service with this suffix.
    pub async fn prepare(cluster: &Cluster, service: &str, scale: u32) -> Result<Self> {
        let namespace = cluster.namespace.clone();
        let pod = Self::pod(cluster, service, "exec sleep infinity");
        let pgbench = Self { pod: namespace.api.create(Kind::POD, pod).await?.name().to_owned(), namespace };
        pgbench.wait_for_server().await?;
        let fill = pgbench.shell(&format!("pgbench --initialize --quiet --scale {scale}"));
        fill.deadline(Duration::from_secs(600)).done().await?;
        // Or what follows would share the disk with the writing out of these tables.
        cluster.ask_all("CHECKPOINT").await?;
        Ok(pgbench)
    }

    pub async fn wait_for_server(&self) -> Result<()> {
        until("pgbench's pod to connect", PATIENCE_SECONDS, || self.shell("psql --command SELECT").done()).await
    }

    /// Its errors are part of its output.
    pub fn shell(&self, command: &str) -> Run {
        self.namespace.kubectl().args(["exec", &self.pod, "--", "sh", "-c", &format!("{command} 2>&1")])
    }
}
