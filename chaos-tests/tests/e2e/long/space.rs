//! Volumes that fill up with real data.

use anyhow::{Result, ensure};
use howdah_chaos::cluster::{Cluster, PATIENCE_SECONDS};
use howdah_chaos::workload::Style;
use howdah_lab::api::{Kind, Object};
use howdah_lab::wait::until;
use serde_json::json;

use crate::changes::STARTED;
use crate::harness::{alone, beside_others};

/// About 20 MiB that do not compress.
const BALLAST: &str = "INSERT INTO ballast SELECT repeat('x', 1 << 20) FROM generate_series(1, 20)";

async fn make_table(shop: &Cluster) -> Result<()> {
    let create = "CREATE TABLE ballast (filler text); ALTER TABLE ballast ALTER filler SET STORAGE EXTERNAL";
    shop.database("rw").await?.query_patiently(create).await.map(drop)
}

/// Adds data until the condition `DiskLow` has this reason, and returns its message.
async fn fill_until(shop: &Cluster, reason: &str) -> Result<String> {
    let database = shop.database("rw").await?;
    until(&format!("DiskLow to be {reason}"), 2 * PATIENCE_SECONDS, || async {
        let (written, resource) = (database.query(BALLAST).await, shop.resource().await?);
        let low = resource.condition("DiskLow").filter(|low| low["reason"] == reason);
        low.map(|low| low.text("/message").to_owned())
            .ok_or_else(|| anyhow::anyhow!("{written:?}: {}", resource["status"]))
    })
    .await
}

const READ_WRITE: &str = "SET default_transaction_read_only = off";

/// Rows of 1 KiB, whose pages the first reader marks, and so writes to WAL again.
fn burst(rows: u32) -> String {
    format!(
        "ALTER TABLE ballast SET (autovacuum_enabled = off);
         INSERT INTO ballast SELECT repeat(md5(n::text), 30) FROM generate_series(1, {rows}) n"
    )
}

#[test]
fn volumes_that_one_statement_fills_serve_reads_and_take_a_truncate_and_no_server_dies() {
    beside_others(async |test| {
        let shop = test.cluster(json!({"storage": {"size": "512Mi"}})).await?;
        make_table(&shop).await?;
        let before = (shop.record().await?.voters, shop.ask_all(STARTED).await?);
        shop.app_psql(&burst(150_000)).await?;
        assert!(shop.app_psql(&burst(2_000_000)).await.is_err());
        // The checkpoints that followed may have made a little room.
        assert!(fill_until(&shop, "Full").await?.contains("The class ext4 cannot expand"));
        let count = "SELECT count(*) FROM ballast WHERE octet_length(filler) < 1000";
        assert_eq!(shop.app_psql(count).await?, "150000");
        assert_eq!((shop.record().await?.voters, shop.ask_all(STARTED).await?), before);

        // A promotion needs room too.
        shop.replace_pod(shop.record().await?.leader()?).await?;
        let database = shop.database("rw").await?;
        assert_eq!(database.query_patiently(count).await?, "150000");
        shop.app_psql(&format!("{READ_WRITE};\nTRUNCATE ballast")).await?;
        shop.wait_for("DiskLow", false).await?;
        shop.wait_healthy().await?;
        database.query_patiently(BALLAST).await.map(drop)
    });
}

#[test]
fn full_data_volumes_serve_reads_and_an_edit_cures_them() {
    beside_others(async |test| {
        let shop = test.cluster(json!({"storage": {"size": "512Mi", "className": "xfs"}})).await?;
        make_table(&shop).await?;
        let writer = shop.database("rw").await?.start_writing(Style::Reconnecting).await?;
        assert!(fill_until(&shop, "Full").await?.contains("Raise spec.storage.size"));
        assert_eq!(shop.database("rw").await?.query_patiently("SELECT count(*) > 0 FROM ballast").await?, "t");
        shop.edit(json!({"storage": {"size": "1Gi"}})).await?;
        shop.wait_for("DiskLow", false).await?;
        shop.wait_healthy().await?;
        writer.stop().await?.ensure_nothing_lost().await
    });
}

#[test]
fn a_wal_volume_that_a_slot_fills_serves_reads_and_takes_writes_again_with_no_restart() {
    beside_others(async |test| {
        let storage = json!({"size": "2Gi", "className": "xfs", "wal": {"size": "320Mi"}});
        let hoarding = json!({"parameters": {"wal_keep_size": "600MB", "max_slot_wal_keep_size": "-1"}});
        let shop = test.cluster(json!({"instances": 1, "storage": storage, "postgres": hoarding})).await?;
        make_table(&shop).await?;
        let started = shop.ask_all(STARTED).await?;
        let writer = shop.database("rw").await?.start_writing(Style::Reconnecting).await?;
        shop.app_psql(&burst(300_000)).await?;
        shop.app_psql("SELECT pg_create_physical_replication_slot('forgotten', true)").await?;
        // This writes more WAL than the volume holds, so the slot must give way.
        let count =
            until("a read that is not ended", PATIENCE_SECONDS, || shop.app_psql("SELECT count(*) FROM ballast"));
        assert_eq!(count.await?, "300000");
        until("the slot to give way", PATIENCE_SECONDS, || async {
            let state = "SELECT wal_status FROM pg_replication_slots WHERE slot_name = 'forgotten'";
            ensure!(shop.app_psql(state).await? == "lost", "{:?}", shop.app_psql(BALLAST).await);
            Ok(())
        })
        .await?;
        shop.app_psql(&format!("{READ_WRITE};\nTRUNCATE ballast")).await?;
        shop.database("rw").await?.query_patiently(BALLAST).await?;
        shop.wait_healthy().await?;
        assert_eq!(shop.ask_all(STARTED).await?, started);
        writer.stop().await?.ensure_nothing_lost().await
    });
}

#[test]
fn volumes_grow_by_themselves_up_to_their_limit_and_warn_there() {
    beside_others(async |test| {
        let storage = json!({"size": "1Gi", "className": "xfs", "growTo": "1280Mi"});
        let shop = test.cluster(json!({"instances": 2, "storage": storage})).await?;
        make_table(&shop).await?;
        let writer = shop.database("rw").await?.start_writing(Style::OneSession).await?;
        let fill = async |percent: u32| loop {
            let used = shop.shell("shop-1", "df --output=pcent $PGDATA | tail -1").await?;
            if used.trim().trim_end_matches('%').parse::<u32>()? > percent {
                return anyhow::Ok(());
            }
            shop.app_psql(BALLAST).await?;
        };
        fill(81).await?;
        until("the volumes to grow", PATIENCE_SECONDS, || async {
            let claims = shop.objects(Kind::CLAIM).await?;
            ensure!(claims.iter().all(|claim| claim.text("/status/capacity/storage") == "1280Mi"), "{claims:?}");
            Ok(())
        })
        .await?;
        fill(81).await?;
        shop.wait_for_words("DiskLow", "Raise spec.storage.growTo").await?;
        shop.wait_for("SizeIgnored", false).await?;
        assert_eq!(shop.resource().await?["spec"]["storage"]["size"], "1Gi");
        assert_eq!(writer.stop().await?.history.errors().next(), None);
        Ok(())
    });
}

#[test]
fn a_standby_that_is_full_does_not_succeed_a_lost_primary() {
    alone(async |test| {
        let shop = test.cluster(json!({"storage": {"size": "512Mi"}})).await?;
        let (record, database) = (shop.record().await?, shop.database("rw").await?);
        let (full, roomy) = (&record.standbys()[0].instance, &record.standbys()[1].instance);
        // It spends its reserve, and goes on streaming.
        let fill = "head -c $(($(df --block-size 1 --output=avail $PGDATA | tail -1) - (10 << 20))) /dev/zero";
        shop.shell(full, &format!("{fill} > $PGDATA/../filler")).await?;
        until("the standby to be full", PATIENCE_SECONDS, || async {
            let resource = shop.resource().await?;
            let is_full = |instance: &serde_json::Value| instance["name"] == **full && instance["diskFull"] == true;
            ensure!(resource.items("/status/instances").iter().any(is_full), "{}", resource["status"]);
            Ok(())
        })
        .await?;
        test.lab.power_off(&[shop.node_of(record.leader()?).await?]).await?;
        database.query_patiently("CREATE TABLE IF NOT EXISTS afterwards ()").await?;
        let after = shop.record().await?;
        assert_eq!((after.leader()?, after.epoch), (roomy.as_str(), record.epoch + 1));
        Ok(())
    });
}
