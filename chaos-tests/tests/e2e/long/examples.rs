//! The examples that need a bucket, with the lab's in place of the made-up one.

use anyhow::{Result, ensure};
use howdah_chaos::backups::{Repository, new_key};
use howdah_chaos::cluster::PATIENCE_SECONDS;
use howdah_lab::api::{Kind, Object};
use howdah_lab::machine::checkout;

use crate::harness::ahead_of_others;
use crate::restores::WORDS;

/// With what a reader would have to change in it.
fn example(name: &str, changes: &[(&str, &str)]) -> Result<String> {
    let text = std::fs::read_to_string(checkout().join("examples/backups").join(name))?;
    changes.iter().try_fold(text, |text, (old, new)| {
        ensure!(text.contains(old), "{name} has no {old}");
        Ok(text.replace(old, new))
    })
}

#[test]
fn the_examples_of_backups_and_restores_work() {
    ahead_of_others(async |test| {
        assert_eq!(std::fs::read_dir(checkout().join("examples/backups"))?.count(), 4, "each must be applied here");
        let namespace = test.namespace().await?;
        let bucket = Repository::over_tls(&namespace)?.encrypted(&new_key().await?).install(&namespace).await?;
        let places = [("s3://backups/shop", bucket.text("/url")), ("https://s3.example.com", bucket.text("/endpoint"))];
        namespace.apply(&example("cluster.yaml", &places)?).await?;
        let shop = namespace.cluster("shop");
        shop.first_backup().await?;
        shop.wait_healthy().await?;
        let app = shop.database("rw").await?;
        app.query_patiently("CREATE TABLE words AS SELECT 'a' AS word").await?;

        namespace.apply(&example("backup.yaml", &[])?).await?;
        namespace.verdict(Kind::BACKUP, "before-migration", PATIENCE_SECONDS).await?.success()?;
        app.query("INSERT INTO words VALUES ('b')").await?;
        let time = app.query("SELECT clock_timestamp()").await?;
        app.query("DROP TABLE words").await?;

        namespace.apply(&example("restore-into.yaml", &[("2026-12-24 17:59:00+01", &time)])?).await?;
        namespace.verdict(Kind::RESTORE, "undo-the-drop", 2 * PATIENCE_SECONDS).await?.success()?;
        assert_eq!(namespace.cluster("shop-copy").database("rw").await?.query_patiently(WORDS).await?, "a b");
        namespace.api.delete(Kind::CLUSTER, "shop-copy").await?;

        let resource = shop.resource().await?;
        let incarnation = [("f51c0e7a9b3d2c44", resource.text("/status/incarnation"))];
        namespace.apply(&example("restore-in-place.yaml", &incarnation)?).await?;
        namespace.verdict(Kind::RESTORE, "undo-the-migration", 2 * PATIENCE_SECONDS).await?.success()?;
        assert_eq!(app.query_patiently(WORDS).await?, "a");
        Ok(())
    });
}
