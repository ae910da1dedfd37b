//! A restore in place and a deletion, while the bucket lacks acknowledged commits.

use anyhow::{Result, ensure};
use howdah_chaos::backups::Repository;
use howdah_chaos::cluster::{Cluster, PATIENCE_SECONDS};
use howdah_lab::api::{Kind, Object};
use howdah_lab::bucket::BucketFault;
use howdah_lab::wait::until;
use serde_json::json;

use crate::harness::{alone, spec};

const COUNT: &str = "SELECT count(*) FROM rows";

/// Leaves the bucket down, and a hundred more rows on the volumes alone.
async fn strand_rows(shop: &Cluster) -> Result<()> {
    shop.lab().afflict_bucket(BucketFault::Down).await?;
    shop.database("rw").await?.query_patiently("INSERT INTO rows SELECT generate_series(1, 100)").await.map(drop)
}

async fn wait_for_restore(shop: &Cluster, words: &str) -> Result<()> {
    until(words, PATIENCE_SECONDS, || async {
        let restore = shop.api().get(Kind::RESTORE, "latest").await?;
        ensure!(restore.text("/status/message").contains(words), "{}", restore["status"]);
        Ok(())
    })
    .await
}

#[test]
fn neither_a_restore_nor_a_deletion_gives_up_commits_that_the_bucket_lacks() {
    alone(async |test| {
        let namespace = test.namespace().await?;
        let repository = Repository::plain(&namespace)?.install(&namespace).await?;
        let fields = json!({
            "instances": 2, "backup": {"repository": repository}, "onDelete": {"volumes": "Delete"},
            "bootstrap": {"restore": {"ifEmpty": "Initialize"}},
        });
        let shop = namespace.apply_cluster("shop", spec(fields.clone())).await?;
        shop.first_backup().await?;
        let leader = shop.wait_healthy().await?.leader()?.to_owned();
        shop.database("rw").await?.query_patiently("CREATE TABLE rows AS SELECT generate_series(1, 100)").await?;

        // The restore is held up after its check, and then finds the bucket down.
        let absent = json!({"spec": {"databases": [{"name": "old", "absent": true}]}});
        namespace.api.patch(Kind::CLUSTER, "shop", absent).await?;
        let incarnation = shop.resource().await?["status"]["incarnation"].take();
        let restore = json!({"cluster": "shop", "inPlace": {"incarnation": incarnation, "keepOldVolumes": "0s"}});
        namespace.apply_resource(Kind::RESTORE, "latest", restore).await?;
        wait_for_restore(&shop, "is marked absent").await?;
        strand_rows(&shop).await?;
        namespace.api.patch(Kind::CLUSTER, "shop", json!({"spec": {"databases": null}})).await?;
        wait_for_restore(&shop, "archives its last commits").await?;
        shop.replace_pod(&leader).await?;
        wait_for_restore(&shop, "WAL does not reach the repository").await?;
        assert_eq!(shop.database("rw").await?.query_patiently(COUNT).await?, "200");
        test.lab.relieve_bucket().await?;
        namespace.verdict(Kind::RESTORE, "latest", 2 * PATIENCE_SECONDS).await?.success()?;
        assert_eq!(shop.database("rw").await?.query_patiently(COUNT).await?, "200");

        // As Argo CD deletes: the instances are gone before the operator can ask them for anything.
        shop.first_backup().await?;
        strand_rows(&shop).await?;
        namespace.kubectl().words("delete pgc shop --cascade=foreground --wait=false").done().await?;
        shop.wait_for_words("Ready", "Clients are kept out").await?;
        shop.wait_for_words("Reconciling", "WAL does not reach the repository").await?;
        let claims = shop.objects(Kind::CLAIM).await?;
        ensure!(
            claims.iter().filter(|it| it.text("/metadata/deletionTimestamp").is_empty()).count() >= 2,
            "{claims:?}"
        );
        test.lab.relieve_bucket().await?;
        until("the cluster and its claims to go", PATIENCE_SECONDS, || async {
            namespace.api.ensure_absent(Kind::CLUSTER, "shop").await?;
            ensure!(shop.objects(Kind::CLAIM).await?.is_empty(), "claims are left");
            Ok(())
        })
        .await?;

        let shop = namespace.apply_cluster("shop", spec(fields)).await?;
        shop.settle(PATIENCE_SECONDS).await?.success()?;
        assert_eq!(shop.database("rw").await?.query_patiently(COUNT).await?, "300");
        Ok(())
    });
}
