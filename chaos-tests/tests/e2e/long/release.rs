//! What the last release stored opens whole, and an upgrade from it restarts no database.

use anyhow::{Result, ensure};
use howdah_chaos::backups::{BackupType, Repository, new_key};
use howdah_chaos::cluster::{Cluster, PATIENCE_SECONDS};
use howdah_chaos::workload::Style;
use howdah_lab::api::{Kind, Object};
use serde_json::{Value, json};

use crate::changes::STARTED;
use crate::harness::{alone, spec};
use crate::restores::WORDS;

/// All that a restart, a new pod or a repair would change.
async fn lives(shop: &Cluster) -> Result<Value> {
    let (record, mut pods) = (shop.record().await?, Vec::new());
    for voter in &record.voters {
        pods.push([voter.id.clone(), shop.pod(&voter.instance).await?.uid().to_owned()]);
    }
    Ok(json!([record.epoch, pods, shop.ask_all(STARTED).await?]))
}

#[test]
fn a_cluster_of_the_last_release_is_upgraded_with_no_restart_and_fails_over_and_restores() {
    alone(async |test| {
        let current = test.lab.installed_image().await?;
        let namespace = test.namespace().await?;
        let set_up = async {
            let old = test.lab.install_last_release().await?;
            let repository = Repository::plain(&namespace)?.encrypted(&new_key().await?).install(&namespace).await?;
            let shop = namespace.apply_cluster("shop", spec(json!({"backup": {"repository": repository}}))).await?;
            shop.first_backup().await?;
            shop.wait_for_agents(&old).await?;
            let app = shop.database("rw").await?;
            app.query_patiently("CREATE TABLE words AS SELECT 'backup' AS word").await?;
            shop.back_up("old", BackupType::Full, PATIENCE_SECONDS).await?;
            let archived = "INSERT INTO words VALUES ('old-wal'); SELECT pg_walfile_name(pg_switch_wal())";
            shop.wait_for_object(&shop.app_psql(archived).await?).await?;
            anyhow::Ok((lives(&shop).await?, app.start_writing(Style::OneSession).await?, shop))
        };
        // Whatever became of that, the lab gets this checkout's Howdah back.
        let (set_up, upgraded) = (set_up.await, test.lab.install(&current).await);
        let (before, writer, shop) = upgraded.and(set_up)?;
        shop.wait_for_agents(&current).await?;
        let ledger = writer.stop().await?;
        assert_eq!((lives(&shop).await?, ledger.history.errors().next()), (before, None));

        let primary = shop.record().await?.leader()?.to_owned();
        let writer = shop.database("rw").await?.start_writing(Style::Reconnecting).await?;
        shop.replace_pod(&primary).await?;
        ensure!(shop.wait_healthy().await?.leader()? != primary, "{primary} still leads");
        writer.stop().await?.ensure_nothing_lost().await?;
        ledger.ensure_nothing_lost().await?;

        shop.database("rw").await?.query_patiently("INSERT INTO words VALUES ('upgraded')").await?;
        let restore = json!({"cluster": "shop", "fromBackup": "old", "into": "copy", "overrides": {"instances": 1}});
        namespace.restore("from-old", restore).await?.success()?;
        let copy = namespace.cluster("copy");
        assert_eq!(copy.app_psql(WORDS).await?, "backup old-wal upgraded");
        assert_eq!(copy.app_psql(&ledger.query()).await?, shop.app_psql(&ledger.query()).await?);
        namespace.api.delete(Kind::CLUSTER, "copy").await?;

        shop.back_up("new", BackupType::Incremental, PATIENCE_SECONDS).await?;
        shop.drill(PATIENCE_SECONDS).await?.success().map(drop)
    });
}
