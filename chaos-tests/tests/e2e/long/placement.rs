//! Instances that had to share a node get apart by themselves.

use std::collections::BTreeSet;

use anyhow::ensure;
use howdah_chaos::cluster::PATIENCE_SECONDS;
use howdah_chaos::workload::Style;
use howdah_lab::api::{Kind, Object};
use howdah_lab::wait::until;
use serde_json::json;

use crate::harness::alone;

#[test]
fn a_standby_moves_to_a_node_that_becomes_free_and_no_client_notices() {
    alone(async |test| {
        // An autoscaler's taint, which the operator must take for a cordon.
        let taint = |change: &str| {
            test.lab.kubectl().words(&format!("taint node lab-3 karpenter.sh/disrupted:NoSchedule{change}")).done()
        };
        taint("").await?;
        let crowded = async {
            let shop = test.cluster(json!({})).await?;
            shop.wait_for_words("FaultTolerant", "would be lost together").await?;
            let writer = shop.database("rw").await?.start_writing(Style::OneSession).await?;
            anyhow::Ok((shop.record().await?.epoch, writer, shop))
        };
        let crowded = crowded.await;
        taint("-").await?;
        let (epoch, writer, shop) = crowded?;

        assert!(shop.wait_for_event("Moving").await?.contains("shares its node or zone"));
        shop.wait_for("FaultTolerant", true).await?;
        assert_eq!(shop.wait_changed().await?.epoch, epoch);
        let status = shop.resource().await?;
        assert_eq!(
            status.items("/status/instances").iter().map(|it| it.text("/node")).collect::<BTreeSet<_>>().len(),
            3
        );
        until("the permit to be given back", PATIENCE_SECONDS, || async {
            ensure!(shop.api().list(Kind::STATEFUL_SET, "howdah.dev/replacing").await?.is_empty());
            Ok(())
        })
        .await?;
        let ledger = writer.stop().await?;
        assert_eq!(ledger.history.errors().next(), None);
        ledger.ensure_nothing_lost().await
    });
}
