//! The resetter, as a client with no timeouts meets it.

use anyhow::ensure;
use howdah_chaos::cluster::PATIENCE_SECONDS;
use howdah_chaos::namespace::Namespace;
use howdah_lab::api::{Kind, Object};
use howdah_lab::machine::OPERATOR_NAMESPACE;
use howdah_lab::wait::until;
use serde_json::json;

use crate::harness::alone;

/// The first query outlasts the test, and psql sends nothing while it waits.
const CLIENT: &str = r#"psql "$URI" -c 'SELECT pg_sleep(3600)'; psql "$URI" -Atc 'SELECT pg_is_in_recovery()'"#;
const SLEEPERS: &str = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'";

#[test]
fn a_query_on_a_lost_primary_ends_with_no_operator_and_one_on_a_live_primary_goes_on() {
    alone(async |test| {
        let lab = &test.lab;
        lab.installed_with(&["--resetter"], async || {
            let shop = test.cluster(json!({"placement": {"nodes": "Required"}})).await?;
            let record = shop.record().await?;
            let (primary, standby) = (record.leader()?, &record.standbys()[0].instance);
            let (primarys_node, clients_node) = (shop.node_of(primary).await?, shop.node_of(standby).await?);
            let uri = json!({"name": "URI", "valueFrom": {"secretKeyRef": {"name": "shop-app", "key": "uri"}}});
            let mut pod = Namespace::application_pod(json!({"command": ["sh", "-c", CLIENT], "env": [uri]}));
            pod["spec"]["nodeName"] = clients_node.to_string().into();
            let client = shop.api().create(Kind::POD, pod).await?;
            let sleeps = async || {
                ensure!(shop.psql(primary, SLEEPERS).await? == "1", "the client runs no query");
                Ok(())
            };
            until("the query to begin", PATIENCE_SECONDS, sleeps).await?;

            // A new resetter sweeps every Service.
            let system = || lab.kubectl().args(["--namespace", OPERATOR_NAMESPACE]);
            system().words("rollout restart daemonset/howdah-resetter").done().await?;
            system().words("rollout status daemonset/howdah-resetter --timeout=3m").done().await?;
            let no_replicas = json!({"spec": {"replicas": 0}});
            lab.api.within(OPERATOR_NAMESPACE).patch(Kind::DEPLOYMENT, "howdah", no_replicas).await?;
            sleeps().await?;

            lab.power_off(&[primarys_node]).await?;
            let ended = until("the client to end", PATIENCE_SECONDS, || async {
                let pod = shop.api().get(Kind::POD, client.name()).await?;
                ensure!(pod.text("/status/phase") == "Succeeded", "its status is {}", pod["status"]);
                shop.namespace.kubectl().args(["logs", client.name()]).output().await
            })
            .await;
            lab.power_on(&[primarys_node]).await?;
            let said = ended?;
            ensure!(said.contains("server closed the connection") && said.lines().any(|line| line == "f"), "{said}");
            Ok(())
        })
        .await
    });
}
