//! Clusters that have two instances in one zone.

use anyhow::{Context, ensure};
use howdah_chaos::cluster::PATIENCE_SECONDS;
use howdah_chaos::workload::Style;
use howdah_lab::wait::until;
use serde_json::json;

use crate::faults::ensure_recovery;
use crate::harness::alone;

#[test]
fn four_instances_keep_each_commit_in_two_zones_and_survive_the_loss_of_the_fullest() {
    alone(async |test| {
        let shop = test.cluster(json!({"instances": 4, "placement": {"nodes": "Off", "zones": "Required"}})).await?;
        let (record, mut places) = (shop.record().await?, Vec::new());
        for voter in &record.voters {
            places.push((shop.node_of(&voter.instance).await?, &*voter.instance));
        }
        places.sort();
        let pair = places.windows(2).find(|pair| pair[0].0 == pair[1].0).context("no two share a zone")?;
        let [(zone, primary), (_, neighbour)] = [pair[0], pair[1]];
        if record.leader()? != primary {
            shop.switch_over(primary).await?;
        }
        shop.wait_healthy().await?;
        until("commits to wait for another zone", PATIENCE_SECONDS, || async {
            let names = shop.psql(primary, "SHOW synchronous_standby_names").await?;
            ensure!(names.matches("shop-").count() == 2 && !names.contains(neighbour), "they wait for {names}");
            Ok(())
        })
        .await?;
        assert!(shop.wait_for("FaultTolerant", true).await?.contains("node or zone"));

        let writer = shop.database("rw").await?.start_writing(Style::Reconnecting).await?;
        test.lab.power_off(&[zone]).await?;
        writer.wait_for_writes().await?;
        test.lab.power_on(&[zone]).await?;
        ensure_recovery(&shop, writer).await
    });
}
