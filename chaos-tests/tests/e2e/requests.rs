//! What a person asks for through annotations on the record.

use anyhow::{Context, ensure};
use howdah_chaos::api::Object;
use howdah_chaos::cluster::PATIENCE_SECONDS;
use howdah_chaos::wait::until;
use howdah_chaos::workload::Style;
use serde_json::json;

use crate::harness::{alone, beside_others};

#[test]
fn a_switchover_goes_to_the_standby_that_is_named() {
    beside_others(async |test| {
        let shop = test.shop().await?;
        let heir = shop.record().await?.standbys()[1].instance.clone();
        let epoch = shop.resource().await?["status"]["epoch"].clone();
        let writer = shop.database("rw").await?.start_writing(Style::Reconnecting).await?;
        let annotate = shop.namespace.kubectl().words("annotate --overwrite configmap shop-leadership");
        annotate.arg(format!("howdah.dev/switchover={heir}@{epoch}")).done().await?;
        writer.wait_for_error().await?;
        writer.wait_for_writes().await?;
        assert_eq!(shop.wait_healthy().await?.leader()?, heir);
        writer.stop().await?.ensure_nothing_lost().await
    });
}

#[test]
fn a_refused_failover_names_the_command_that_forces_it() {
    alone(async |test| {
        let cluster = test.cluster(json!({"instances": 2, "placement": {"nodes": "Required"}})).await?;
        let before = cluster.record().await?;
        let standby = &before.standbys()[0].instance;
        let (primarys_node, standbys_node) =
            (cluster.node_of(before.leader()?).await?, cluster.node_of(standby).await?);
        let writer = cluster.database("rw").await?.start_writing(Style::Reconnecting).await?;
        test.lab.cut(standbys_node).await?;
        writer.wait_for_writes().await?;
        test.lab.power_off(&[primarys_node]).await?;
        test.lab.heal().await?;
        // The operator may have been on the node that is now off.
        test.lab.kubectl().args(["cordon", &primarys_node.to_string()]).done().await?;

        let moved = test.lab.kubectl().words("delete pods --namespace howdah-system --all --force").done().await;
        let command = until("the status to offer a forced promotion", PATIENCE_SECONDS, || async {
            let resource = cluster.resource().await?;
            let ready = resource.condition("Ready").context("there is no condition")?;
            ensure!(ready["reason"] == "NoReadQuorum", "{ready}");
            Ok(ready.text("/message").split('`').nth(1).context("it has no command")?.to_owned())
        })
        .await;
        test.lab.kubectl().args(["uncordon", &primarys_node.to_string()]).done().await?;
        let command = moved.and(command)?;
        assert_eq!(cluster.record().await?.epoch, before.epoch);

        test.lab.kubectl().words(command.trim_start_matches("kubectl")).done().await?;
        writer.wait_for_writes().await?;
        test.lab.end_faults().await?;
        assert_eq!(cluster.wait_healthy().await?.leader()?, standby);
        assert_eq!(cluster.resource().await?["status"]["forcedEpoch"], before.epoch + 1);
        assert!(!writer.stop().await?.lost().await?.is_empty(), "the standby had been cut off while commits went on");
        Ok(())
    });
}
