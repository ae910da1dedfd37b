//! Volumes that are full.

use anyhow::ensure;
use howdah_chaos::cluster::{PATIENCE_SECONDS, pod_of};
use howdah_chaos::workload::Style;
use howdah_lab::api::{Kind, Object};
use howdah_lab::host::volumes::Mishap;
use howdah_lab::wait::until;
use serde_json::Value;

use crate::harness::beside_others;

#[test]
fn a_primary_with_a_full_volume_hands_over_and_still_stores_its_promise() {
    beside_others(async |test| {
        let shop = test.shop().await?;
        let before = shop.record().await?;
        let full = before.leader()?;
        let writer = shop.database("rw").await?.start_writing(Style::Reconnecting).await?;
        let claim = shop.api().get(Kind::CLAIM, full).await?;
        let node = shop.node_of(full).await?;
        test.lab.afflict(node, claim.text("/spec/volumeName"), Mishap::Fill).await?;
        until("a later epoch to be stored on the full volume", PATIENCE_SECONDS, || async {
            let read = shop.namespace.kubectl().args(["exec", &pod_of(full)]);
            let stored = read.words("--container postgres -- cat /var/lib/howdah/member.json").output().await?;
            let epoch = serde_json::from_str::<Value>(&stored)?["member"]["record"]["epoch"].as_u64();
            ensure!(epoch > Some(before.epoch), "{stored}");
            Ok(())
        })
        .await?;
        writer.wait_for_writes().await?;
        assert_ne!(shop.record().await?.leader()?, full);
        test.lab.thaw(node).await?;
        shop.wait_healthy().await?;
        writer.stop().await?.ensure_nothing_lost().await
    });
}
