//! The resetter, as clients with no timeouts meet it.

use anyhow::{Context, Result, ensure};
use howdah_chaos::cluster::{Cluster, PATIENCE_SECONDS};
use howdah_chaos::namespace::Namespace;
use howdah_lab::api::{Kind, Object};
use howdah_lab::machine::OPERATOR_NAMESPACE;
use howdah_lab::topology::Host;
use howdah_lab::wait::until;
use serde_json::json;

use crate::harness::alone;

/// It connects until it gets the server `$WANTED`, if that is set. Its query then outlasts the test, and psql sends
/// nothing while it waits.
const CLIENT: &str = r#"
    sleep="SELECT pg_sleep(3600) WHERE '$WANTED' IN ('', current_setting('cluster_name'))"
    while PGAPPNAME=$HOSTNAME psql "$URI" -qo /dev/null -c "$sleep"; do :; done
    psql "$URI" -Atc "SELECT 'back on ' || current_setting('cluster_name')"
"#;

/// A pod with psql, whose query waits.
pub struct Sleeper<'a>(&'a Cluster, String);

impl<'a> Sleeper<'a> {
    /// `key` is that of the Secret.
    pub async fn start(cluster: &'a Cluster, node: Host, key: &str, instance: &str) -> Result<Self> {
        let uri = json!({"name": "URI", "valueFrom": {"secretKeyRef": {"name": "shop-app", "key": key}}});
        let env = json!([uri, {"name": "WANTED", "value": instance}]);
        let mut pod = Namespace::application_pod(json!({"command": ["sh", "-c", CLIENT], "env": env}));
        pod["spec"]["nodeName"] = node.to_string().into();
        let sleeper = Self(cluster, cluster.api().create(Kind::POD, pod).await?.name().to_owned());
        until("the query to begin", PATIENCE_SECONDS, || sleeper.ensure_waiting(instance)).await?;
        Ok(sleeper)
    }

    pub async fn ensure_waiting(&self, instance: &str) -> Result<()> {
        let query = format!("SELECT wait_event FROM pg_stat_activity WHERE application_name = '{}'", self.1);
        ensure!(self.0.psql(instance, &query).await? == "PgSleep", "{} runs no query on {instance}", self.1);
        self.ensure_phase("Running").await
    }

    async fn ensure_phase(&self, phase: &str) -> Result<()> {
        let pod = self.0.api().get(Kind::POD, &self.1).await?;
        ensure!(pod.text("/status/phase") == phase, "its status is {}", pod["status"]);
        Ok(())
    }

    /// Waits until its connection has been reset, and returns the instance that it then reached. Kubernetes itself
    /// notices a lost node only after 40 s.
    pub async fn wait_for_reset(&self) -> Result<String> {
        until("the client to end", 30, || self.ensure_phase("Succeeded")).await?;
        let said = self.0.namespace.kubectl().args(["logs", &self.1]).output().await?;
        ensure!(said.contains("connection to server was lost"), "{said}");
        Ok(said.lines().find_map(|line| line.strip_prefix("back on ")).context(said.clone())?.to_owned())
    }
}

#[test]
fn only_the_clients_of_a_lost_node_are_disconnected_and_no_operator_is_needed() {
    alone(async |test| {
        let lab = &test.lab;
        let shop = test.cluster(json!({"placement": {"nodes": "Required"}})).await?;
        let record = shop.record().await?;
        let (primary, [one, other]) = (record.leader()?, [0, 1].map(|index| &*record.standbys()[index].instance));
        let (primarys, ones, others) = tokio::try_join!(shop.node_of(primary), shop.node_of(one), shop.node_of(other))?;
        let (writer, reader, bystander) = tokio::try_join!(
            Sleeper::start(&shop, others, "uri", primary),
            Sleeper::start(&shop, primarys, "ro-uri", one),
            Sleeper::start(&shop, others, "ro-uri", other),
        )?;

        // A new resetter sweeps every Service.
        let restart = lab.kubectl().args(["--namespace", OPERATOR_NAMESPACE]);
        restart.words("rollout restart daemonset/howdah-resetter").done().await?;
        tokio::try_join!(lab.wait_for_resetters(), lab.scale_operator(0))?;
        let story = async {
            reader.ensure_waiting(one).await?;
            lab.power_off(&[ones]).await?;
            assert_eq!(reader.wait_for_reset().await?, other);
            tokio::try_join!(writer.ensure_waiting(primary), bystander.ensure_waiting(other))?;
            lab.power_on(&[ones]).await?;
            until("the standby to be ready again", PATIENCE_SECONDS, || async {
                ensure!(shop.pod(one).await?.is("Ready"), "it is not");
                shop.wait_replicating().await
            })
            .await?;

            lab.power_off(&[primarys]).await?;
            assert_ne!(writer.wait_for_reset().await?, primary);
            bystander.ensure_waiting(other).await
        };
        let outcome = story.await;
        lab.end_faults().await?;
        lab.start_operator().await.and(outcome)
    });
}
