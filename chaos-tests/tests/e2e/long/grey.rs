//! Primaries that are neither well nor dead, and standbys that fall behind in replay.

use anyhow::{Result, ensure};
use howdah_chaos::cluster::{Cluster, PATIENCE_SECONDS, pod_of};
use howdah_chaos::pgbench::Pgbench;
use howdah_chaos::workload::Style;
use howdah_lab::host::volumes::Mishap;
use howdah_lab::moment::Moment;
use howdah_lab::wait::until;
use serde_json::json;

use crate::faults::ensure_recovery;
use crate::harness::alone;

async fn wait_for_log(shop: &Cluster, instance: &str, words: &str) -> Result<String> {
    until(&format!("{instance} to log {words:?}"), PATIENCE_SECONDS, || async {
        let log = shop.namespace.kubectl().args(["logs", &pod_of(instance), "--container", "agent"]).output().await?;
        let line = log.lines().rfind(|line| line.contains(words)).map(str::to_owned);
        line.ok_or_else(|| anyhow::anyhow!("it has not"))
    })
    .await
}

#[test]
fn a_crawling_disk_and_then_a_lossy_network_each_cost_the_primary_its_place_once() {
    alone(async |test| {
        let (lab, shop) = (&test.lab, test.cluster(json!({"placement": {"nodes": "Required"}})).await?);
        let writer = shop.database("rw").await?.start_writing(Style::Reconnecting).await?;
        for is_disk in [true, false] {
            let before = shop.wait_healthy().await?;
            let (node, struck) = (shop.node_of(before.leader()?).await?, Moment::now());
            match is_disk {
                true => shop.afflict(before.leader()?, Mishap::Crawl).await?,
                false => lab.lose_packets(node, 25, 25).await?,
            }
            writer.wait_for_successor(struck).await?;
            // The fault goes on, and is now a standby's.
            while Moment::now().since(struck).as_secs() < 30 {
                writer.wait_for_writes().await?;
            }
            assert_eq!(shop.record().await?.epoch, before.epoch + 1);
            tokio::try_join!(lab.thaw(node), lab.heal())?;
        }
        ensure_recovery(&shop, writer).await
    });
}

#[test]
fn writers_are_slowed_for_a_slow_standby_and_its_successor_warms_its_cache() {
    alone(async |test| {
        let shop = test.cluster(json!({"storage": {"size": "4Gi"}})).await?;
        let record = shop.record().await?;
        let (primary, standby) = (record.leader()?, &*record.standbys()[0].instance);
        let pgbench = Pgbench::prepare(&shop, "rw", 10).await?;
        test.lab.slow_replay(&shop.namespace.name, &pod_of(standby)).await?;
        let churn = "psql -c 'UPDATE pgbench_accounts SET abalance = abalance + 1 WHERE aid % 3 = 0' -c 'VACUUM pgbench_accounts'";
        let churn = async {
            loop {
                pgbench.shell(churn).done().await?;
            }
        };
        let seen = async {
            wait_for_log(&shop, primary, "so that the standbys' replay keeps up").await?;
            until("queries to get less time", PATIENCE_SECONDS, || async {
                let delay = shop.psql(standby, "SHOW max_standby_streaming_delay").await?;
                ensure!(delay != "30s", "it is {delay}");
                Ok(())
            })
            .await
        };
        tokio::select! { seen = seen => seen?, failed = churn => return failed }

        test.lab.thaw(shop.node_of(standby).await?).await?;
        wait_for_log(&shop, standby, "noted the primary's hot pages").await?;
        shop.switch_over(standby).await?;
        let warmed: serde_json::Value = serde_json::from_str(&wait_for_log(&shop, standby, "warmed the cache").await?)?;
        assert!(warmed["mebibytes"].as_u64() > Some(0), "{warmed}");
        Ok(())
    });
}
