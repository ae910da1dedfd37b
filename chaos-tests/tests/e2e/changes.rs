//! Edits of the spec are carried out while clients write.

use anyhow::Result;
use howdah_chaos::changes::{self, Change};
use howdah_chaos::cluster::Cluster;
use howdah_chaos::workload::Style;
use howdah_lab::api::Object;
use howdah_lab::machine::images::Image;
use serde_json::json;

use crate::harness::{ahead_of_others, beside_others};

pub const STARTED: &str = "SELECT pg_postmaster_start_time()";

async fn pods(cluster: &Cluster) -> Result<Vec<String>> {
    let pods = cluster.api().list(howdah_lab::api::Kind::POD, "!howdah.dev/task").await?;
    Ok(pods.iter().filter(|pod| pod.name().starts_with("shop-")).map(|pod| pod.uid().to_owned()).collect())
}

#[test]
fn a_bad_image_stops_no_instance_and_a_good_one_takes_one_switchover_that_the_pooler_hides() {
    ahead_of_others(async |test| {
        test.lab.provide(Image::EarlierMinor).await?;
        let mut spec = changes::spec();
        spec["pooler"] = json!({"instances": 1});
        let shop = test.cluster(spec).await?;
        let (before, started) = (shop.record().await?, shop.ask_all(STARTED).await?);
        let writer = shop.database("rw").await?.start_writing(Style::Reconnecting).await?;

        shop.edit(json!({"image": "howdah-lab/postgres:18-absent"})).await?;
        shop.wait_for_words("Stalled", "shop-3 cannot pull the image howdah-lab/postgres:18-absent").await?;
        writer.wait_for_writes().await?;
        shop.edit(json!({"image": Image::Postgres.name()})).await?;
        shop.wait_changed().await?;
        assert_eq!(shop.ask_all(STARTED).await?, started);
        assert_eq!(writer.history().errors().next(), None);

        let same_pods = pods(&shop).await?;
        let pooled = shop.database("pooler").await?.start_writing(Style::OneSession).await?;
        shop.begin(Change::Minor).await?;
        assert_eq!(shop.wait_changed().await?.epoch, before.epoch + 1);
        assert_eq!(pods(&shop).await?, same_pods);
        assert_eq!(shop.resource().await?["status"]["image"], Image::EarlierMinor.name());
        shop.ensure_as_specified().await?;
        let pooled = pooled.stop().await?;
        assert_eq!(pooled.history.errors().next(), None);
        pooled.ensure_nothing_lost().await?;
        writer.stop().await?.ensure_nothing_lost().await
    });
}

#[test]
fn a_reload_growth_scaling_and_a_parameter_that_cannot_start_drop_no_connection() {
    beside_others(async |test| {
        let shop = test.cluster(changes::spec()).await?;
        let writer = shop.database("rw").await?.start_writing(Style::OneSession).await?;
        shop.edit(json!({"postgres": {"parameters": {"shared_preload_libraries": "absent"}}})).await?;
        shop.wait_for_words("Stalled", "\"absent\": No such file or directory. Correct or remove").await?;
        shop.wait_replicating().await?;
        shop.edit(json!({"postgres": null})).await?;

        for change in [Change::Reload, Change::Grow] {
            shop.begin(change).await?;
        }
        for (instances, durability) in [(1, "Available"), (3, "Strict")] {
            shop.namespace.kubectl().words(&format!("scale pgc shop --replicas {instances}")).done().await?;
            shop.wait_changed().await?;
            shop.ensure_as_specified().await?;
            assert_eq!(shop.resource().await?["status"]["durability"], durability);
        }
        let kibibytes: u64 = shop.shell("shop-1", "df --output=size $PGDATA | tail -1").await?.trim().parse()?;
        assert!(kibibytes > 3 << 19, "the file system has {kibibytes} KiB");
        let ledger = writer.stop().await?;
        assert_eq!(ledger.history.errors().next(), None);
        ledger.ensure_nothing_lost().await
    });
}
