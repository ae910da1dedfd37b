//! All that a rehearsal adds to a user's cluster: a database, its owner, and a pod for the clients.
//!
//! The clients run in a pod because `kubectl port-forward` goes to one pod, not through a Service, and because
//! outages are then timed without the way to the user's computer.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use howdah_lab::api::{Kind, Object};
use howdah_lab::wait::until;
use rand::distr::{Alphanumeric, SampleString};
use serde_json::{Value, json};

use super::OwnCluster;
use crate::chaos::arena::Arena;
use crate::cluster::{PATIENCE_SECONDS, pod_of};
use crate::workload::{Database, Login};

const PREFIX: &str = "howdah_rehearsal_";
/// Its value is the cluster's name. The cluster's own label would put the pod behind its Services.
const LABEL: &str = "howdah.dev/rehearsal";
const CLIENT: &str = "/client/lab-host";
/// Longer than the longest run.
const POD_LIFE_SECONDS: &str = "86400";
const MAX_CONNECTIONS: usize = 16;

/// The names end in a random number, so removing them can never remove something of the user's.
pub(super) struct Scratch {
    /// Also the name of its owner.
    pub database: String,
    pub pod: String,
}

impl Scratch {
    pub fn new(cluster: &str, id: u32) -> Self {
        Self { database: format!("{PREFIX}{id:08x}"), pod: format!("{cluster}-rehearsal-{id:08x}") }
    }

    /// Two rehearsals at once could strike two instances at once.
    pub async fn ensure_no_other(cluster: &OwnCluster) -> Result<()> {
        let roles = format!("SELECT rolname FROM pg_roles WHERE rolname ~ '^{PREFIX}[0-9a-f]{{8}}$'");
        let roles = cluster.psql_on_primary("postgres", &roles).await?;
        let Some(id) = roles.lines().find_map(|role| u32::from_str_radix(role.strip_prefix(PREFIX)?, 16).ok()) else {
            return Ok(());
        };
        let commands = Self::new(&cluster.name, id).commands(cluster, cluster.record().await?.leader()?);
        anyhow::bail!(
            "another rehearsal is running, or was killed. If none is running, remove its remains:\n{commands}"
        )
    }

    /// `client` is the program `lab-host`.
    pub async fn create(&self, cluster: &OwnCluster, client: Vec<u8>) -> Result<Database> {
        let (name, password) = (&self.database, Alphanumeric.sample_string(&mut rand::rng(), 32));
        // The server may log statements, so it is given only the verifier.
        let verifier = postgres_protocol::password::scram_sha_256(password.as_bytes());
        let create = format!(
            "CREATE ROLE {name} LOGIN CONNECTION LIMIT {MAX_CONNECTIONS} PASSWORD '{verifier}';
             CREATE DATABASE {name} OWNER {name} TEMPLATE template0;
             REVOKE ALL ON DATABASE {name} FROM PUBLIC"
        );
        cluster.psql_on_primary("postgres", &create).await?;
        self.start_pod(cluster, client).await?;

        let authority = cluster.kubectl().args(["get", "secret", &format!("{}-app", cluster.name)]);
        let authority =
            authority.arg(r#"--output=go-template={{index .data "ca.crt" | base64decode}}"#).output().await?;
        let host = format!("{}-rw.{}.svc", cluster.name, cluster.namespace());
        let login = Login { host: host.clone(), user: name.clone(), password, database: name.clone(), authority };
        let (kubectl, pod) = (cluster.kubectl.clone(), self.pod.clone());
        let client =
            move || kubectl.run().args(["exec", "--stdin", &pod, "--container=client", "--", CLIENT, "client"]);
        let database = Database::remote(client, login).await?;
        until("a first connection", 20, || database.query("SELECT 1")).await.with_context(|| {
            format!(
                "the pod {} cannot log in to {host}. A NetworkPolicy or spec.postgres.hba may keep it out",
                self.pod
            )
        })?;
        Ok(database)
    }

    async fn start_pod(&self, cluster: &OwnCluster, client: Vec<u8>) -> Result<()> {
        let model = cluster.get(Kind::POD, &pod_of(cluster.record().await?.leader()?)).await?;
        let manifest = self.manifest(&cluster.name, &model["spec"])?;
        cluster.kubectl().words("create --filename=-").input(manifest.to_string()).done().await?;
        until(&format!("the pod {} to start", self.pod), PATIENCE_SECONDS, || async {
            let pod = cluster.get(Kind::POD, &self.pod).await?;
            let why = [
                pod.text("/status/conditions/0/message"),
                pod.text("/status/containerStatuses/0/state/waiting/message"),
            ];
            ensure!(pod.is("Ready"), "it is {}. {}", pod.text("/status/phase"), why.join(" "));
            Ok(())
        })
        .await?;
        let (size, copy) = (client.len(), format!("cat > {CLIENT} && chmod +x {CLIENT} && wc -c < {CLIENT}"));
        let copy =
            cluster.kubectl().args(["exec", "--stdin", &self.pod, "--container=client", "--", "sh", "-c", &copy]);
        let copied = copy.input(client).deadline(Duration::from_secs(600)).output().await?;
        ensure!(copied.trim() == size.to_string(), "only {copied} of the client's {size} bytes reached its pod");
        Ok(())
    }

    /// It borrows from an instance's pod what it takes to be admitted and to pull the image.
    fn manifest(&self, cluster: &str, model: &Value) -> Result<Value> {
        let postgres = model.items("/containers").iter().find(|container| container["name"] == "postgres");
        let postgres = postgres.context("the primary's pod has no container postgres")?;
        let architecture = match std::env::consts::ARCH {
            "x86_64" => "amd64",
            "aarch64" => "arm64",
            other => other,
        };
        Ok(json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": self.pod, "labels": {LABEL: cluster}},
            "spec": {
                "restartPolicy": "Never",
                "terminationGracePeriodSeconds": 1,
                "automountServiceAccountToken": false,
                "nodeSelector": {"kubernetes.io/os": "linux", "kubernetes.io/arch": architecture},
                "tolerations": model["tolerations"],
                "imagePullSecrets": model["imagePullSecrets"],
                "securityContext": model["securityContext"],
                "volumes": [{"name": "client", "emptyDir": {}}],
                "containers": [{
                    "name": "client",
                    "image": postgres["image"],
                    "imagePullPolicy": postgres["imagePullPolicy"],
                    "command": ["sleep", POD_LIFE_SECONDS],
                    "securityContext": postgres["securityContext"],
                    "resources": {"requests": {"cpu": "100m", "memory": "64Mi"}, "limits": {"cpu": "1", "memory": "256Mi"}},
                    "volumeMounts": [{"name": "client", "mountPath": "/client"}],
                }],
            },
        }))
    }

    fn drops(&self) -> [String; 2] {
        [
            format!("DROP DATABASE IF EXISTS {} WITH (FORCE)", self.database),
            format!("DROP ROLE IF EXISTS {}", self.database),
        ]
    }

    /// Removes whatever `create` got as far as making.
    pub async fn remove(&self, cluster: &OwnCluster) -> Result<()> {
        let delete = || cluster.kubectl().words("delete pod --ignore-not-found --wait=false").arg(&self.pod).done();
        let drops = self.drops().join(";\n");
        let (pod, database) = tokio::join!(
            until("the pod to be deleted", 30, delete),
            until("a primary to drop the database", PATIENCE_SECONDS, || cluster.psql_on_primary("postgres", &drops)),
        );
        database.and(pod)
    }

    /// What removes it all by hand.
    pub fn commands(&self, cluster: &OwnCluster, primary: &str) -> String {
        let (kubectl, [database, role]) = (cluster.kubectl.shown(), self.drops());
        format!(
            "  {kubectl} delete pod --ignore-not-found {}\n  {kubectl} exec {} -c postgres -- psql -c '{database}' -c '{role}'",
            self.pod,
            pod_of(primary),
        )
    }
}
