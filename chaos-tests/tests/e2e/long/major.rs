//! Major upgrades.

use howdah_chaos::backups::Repository;
use howdah_chaos::changes::{self, Change};
use howdah_chaos::cluster::PATIENCE_SECONDS;
use howdah_chaos::workload::Style;
use howdah_lab::api::Object;
use howdah_lab::machine::images::Image;
use howdah_lab::wait::until;
use serde_json::json;

use crate::harness::ahead_of_others;

const VERSION: &str = "SELECT current_setting('server_version_num')::int / 10000";

#[test]
fn an_upgrade_waits_until_the_data_fits_and_backups_of_both_versions_restore() {
    ahead_of_others(async |test| {
        let namespace = test.namespace().await?;
        let repository = Repository::plain(&namespace)?.install(&namespace).await?;
        let postgres = json!({"version": 17, "parameters": {"work_mem": "5MB"}});
        let spec =
            json!({"storage": changes::spec()["storage"], "postgres": postgres, "backup": {"repository": repository}});
        let shop = namespace.apply_cluster("shop", spec).await?;
        let first = shop.first_backup().await?;
        let before = shop.wait_changed().await?;
        let writer = shop.database("rw").await?.start_writing(Style::Reconnecting).await?;
        shop.app_psql("CREATE TABLE odd (f regproc)").await?;

        shop.begin(Change::Major).await?;
        shop.wait_for_words("Stalled", "public.odd.f").await?;
        assert_eq!(shop.ask_all(VERSION).await?, ["17"; 3]);
        let time = shop.app_psql("SELECT now()").await?;
        shop.app_psql("DROP TABLE odd").await?;
        shop.wait_for_upgrade().await?;
        assert_eq!(shop.wait_changed().await?.voters, before.voters);
        shop.ensure_as_specified().await?;
        let ledger = writer.stop().await?;
        ledger.ensure_nothing_lost().await?;
        shop.ensure_instances_agree(&ledger.query()).await?;

        until("a backup of the new version", PATIENCE_SECONDS, || async {
            let backups = shop.good_backups().await?;
            anyhow::ensure!(backups.iter().any(|(_, it)| it["incarnation"] != first["incarnation"]), "{backups:?}");
            Ok(())
        })
        .await?;
        // PostgreSQL 17 has no io_workers.
        shop.edit(json!({"postgres": {"parameters": {"io_workers": 2, "work_mem": "6MB"}}})).await?;
        shop.wait_changed().await?;
        shop.edit(json!({"postgres": {"version": 17}, "image": Image::EarlierMajor.name()})).await?;
        shop.wait_for_words("Healthy", "cannot be downgraded").await?;

        for (name, target, expected) in
            [("older", json!({"time": time}), "17|t|5MB"), ("latest", json!(null), "18|f|6MB")]
        {
            let spec = json!({"cluster": "shop", "into": name, "target": target});
            namespace.restore(name, spec).await?.success()?;
            let copy = namespace.cluster(name);
            let query = format!("{VERSION}, to_regclass('odd') IS NOT NULL, current_setting('work_mem')");
            assert_eq!(copy.app_psql(&query).await?, expected);
        }
        assert_eq!(shop.resource().await?.text("/status/formerImages/17"), Image::EarlierMajor.name());
        Ok(())
    });
}

/// Neither image has the libraries that the other's programs need, and they sort text by different rules.
#[test]
fn debians_packages_are_upgraded_across_releases_once_a_change_of_collation_is_allowed() {
    ahead_of_others(async |test| {
        tokio::try_join!(test.lab.provide(Image::PostgresOldDebian), test.lab.provide(Image::PostgresDebian))?;
        let (old, new) = (Image::PostgresOldDebian.name(), Image::PostgresDebian.name());
        let mut spec = json!({"instances": 2, "storage": changes::spec()["storage"], "image": old});
        spec["postgres"] = json!({"initdb": {"locale": "en_US.UTF-8"}});
        let shop = test.cluster(spec).await?;
        let writer = shop.database("rw").await?.start_writing(Style::Reconnecting).await?;
        shop.app_psql("CREATE TABLE words (word text PRIMARY KEY)").await?;

        shop.edit(json!({"image": new, "postgres": {"version": 17}})).await?;
        shop.wait_for_words("Stalled", "allowCollationChange").await?;
        assert_eq!(shop.ask_all(VERSION).await?, ["15"; 2]);
        shop.edit(json!({"postgres": {"allowCollationChange": true}})).await?;
        shop.wait_for_upgrade().await?;
        shop.wait_changed().await?;
        // Until then every session begins with a warning.
        shop.app_psql("REINDEX DATABASE app").await?;
        shop.app_psql("ALTER DATABASE app REFRESH COLLATION VERSION").await?;
        shop.ensure_as_specified().await?;
        writer.stop().await?.ensure_nothing_lost().await
    });
}
