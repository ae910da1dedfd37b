//! `failover.replaceAfter`, with a node that stays off until Kubernetes has noticed.

use anyhow::{Context, Result, ensure};
use howdah_chaos::cluster::{Cluster, PATIENCE_SECONDS};
use howdah_chaos::workload::Style;
use howdah_lab::api::{Kind, Object};
use howdah_lab::topology::Host;
use howdah_lab::wait::until;
use serde_json::json;

use crate::harness::alone;

/// The instance on a node, and the name that its replacement gets.
async fn succession(cluster: &Cluster, node: Host) -> Result<(String, String)> {
    for ordinal in 1..=3 {
        if cluster.node_of(&format!("shop-{ordinal}")).await? == node {
            return Ok((format!("shop-{ordinal}"), format!("shop-1{ordinal}")));
        }
    }
    anyhow::bail!("no instance is on {node}")
}

async fn wait_until_gone(cluster: &Cluster, instance: &str) -> Result<()> {
    until(&format!("{instance} to be gone"), PATIENCE_SECONDS, || async {
        for kind in [Kind::STATEFUL_SET, Kind::POD, Kind::CLAIM] {
            let left = cluster.api().list(kind, &format!("howdah.dev/instance={instance}")).await?;
            ensure!(left.is_empty(), "its {} is left", kind.name());
        }
        Ok(())
    })
    .await
}

#[test]
fn an_instance_on_a_lost_node_is_rebuilt_where_there_is_room_and_kept_where_there_is_none() {
    alone(async |test| {
        let (roomy, tight) = tokio::try_join!(
            test.cluster(json!({"failover": {"replaceAfter": "never"}})),
            test.cluster(json!({"failover": {"replaceAfter": "1s"}, "placement": {"nodes": "Required"}})),
        )?;
        // The operator would take a while to move.
        let spared = test.lab.operators_node().await?;
        let primarys = roomy.node_of(roomy.record().await?.leader()?).await?;
        let node = [primarys].into_iter().chain(Host::NODES).find(|node| *node != spared).context("no node")?;
        let ((old, new), (kept, homeless)) = (succession(&roomy, node).await?, succession(&tight, node).await?);
        let kept_claim = tight.api().get(Kind::CLAIM, &kept).await?;
        let writer = roomy.database("rw").await?.start_writing(Style::Reconnecting).await?;
        test.lab.power_off(&[node]).await?;

        roomy.wait_for_words("Reconciling", &format!("{old} waits for its node")).await?;
        assert_eq!(roomy.objects(Kind::CLAIM).await?.len(), 3);
        roomy.api().patch(Kind::CLUSTER, "shop", json!({"spec": {"failover": {"replaceAfter": "1s"}}})).await?;
        assert!(roomy.wait_for_event("Replaced").await?.starts_with(&format!("{new} votes, so {old}")));
        let record = roomy.wait_healthy().await?;
        assert!(record.voters.iter().any(|voter| voter.instance == new), "{record:?}");
        tight.wait_for_words("Healthy", &format!("{homeless} cannot be scheduled: 0/3 nodes are available")).await?;

        // The node comes back with both old pods and their volumes.
        test.lab.power_on(&[node]).await?;
        wait_until_gone(&roomy, &old).await?;
        wait_until_gone(&tight, &homeless).await?;
        tight.wait_healthy().await?;
        assert_eq!(tight.api().get(Kind::CLAIM, &kept).await?.uid(), kept_claim.uid());
        assert_eq!(roomy.wait_healthy().await?, record);
        assert_eq!(test.lab.api.list(Kind::STATEFUL_SET, "howdah.dev/replacing").await?.len(), 0);

        let ledger = writer.stop().await?;
        ledger.ensure_nothing_lost().await?;
        roomy.ensure_instances_agree(&ledger.query()).await
    });
}
