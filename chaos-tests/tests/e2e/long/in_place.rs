//! Restores into the cluster itself.

use anyhow::{Result, ensure};
use howdah_chaos::cluster::{Cluster, PATIENCE_SECONDS};
use howdah_lab::api::{Kind, Object};
use howdah_lab::wait::until;
use serde_json::{Value, json};

use crate::harness::{ahead_of_others, spec};
use crate::restores::WORDS;

async fn incarnation(cluster: &Cluster) -> Result<Value> {
    Ok(cluster.resource().await?["status"]["incarnation"].take())
}

/// What applications depend on.
async fn face(shop: &Cluster) -> Result<Value> {
    let (service, secret) =
        (shop.api().get(Kind::SERVICE, "shop-rw").await?, shop.api().get(Kind::SECRET, "shop-app").await?);
    Ok(json!([service.uid(), service["spec"]["clusterIP"], secret.uid(), secret["data"]]))
}

#[test]
fn three_guesses_in_place_from_a_shared_volume_and_a_finished_restore_rewinds_nothing() {
    ahead_of_others(async |test| {
        let namespace = test.namespace().await?;
        let size = json!({"requests": {"storage": "1Gi"}});
        let claim = json!({"accessModes": ["ReadWriteMany"], "storageClassName": "shared", "resources": size});
        namespace.api.create(Kind::CLAIM, json!({"metadata": {"name": "vault"}, "spec": claim})).await?;
        let backup = json!({"repository": {"volumeClaim": "vault"}});
        let shop = namespace.apply_cluster("shop", spec(json!({"instances": 2, "backup": backup}))).await?;
        shop.first_backup().await?;
        shop.wait_healthy().await?;
        let (app, before) = (shop.database("rw").await?, face(&shop).await?);

        app.query_patiently("CREATE TABLE words AS SELECT 'a' AS word").await?;
        shop.app_psql("SELECT pg_create_restore_point('after a')").await?;
        app.query("INSERT INTO words VALUES ('b')").await?;
        let xid: u64 = app.query("INSERT INTO words VALUES ('c') RETURNING txid_current()").await?.parse()?;
        let time = app.query("SELECT clock_timestamp()").await?;
        app.query("DROP TABLE words").await?;

        // The second guess is later than the first, so it needs WAL that the first one left behind.
        let guesses = [
            ("early", json!({"restorePoint": "after a"}), "1s", "a"),
            ("late", json!({"time": time}), "1s", "a b c"),
            ("right", json!({"xid": xid}), "1h", "a b"),
        ];
        let (first, mut last, mut kept) = (incarnation(&shop).await?, Value::Null, Vec::new());
        for (name, target, keep, expected) in guesses {
            shop.first_backup().await?;
            let old = incarnation(&shop).await?;
            kept = shop.record().await?.voters.into_iter().map(|voter| voter.instance).collect();
            last =
                json!({"cluster": "shop", "target": target, "inPlace": {"incarnation": old, "keepOldVolumes": keep}});
            // The later incarnations have given that id to other transactions.
            if name == "right" {
                last["incarnation"] = first.clone();
            }
            namespace.restore(name, last.clone()).await?.success()?;
            assert_eq!(app.query_patiently(WORDS).await?, expected, "{name}");
            assert_ne!(incarnation(&shop).await?, old);
            shop.wait_healthy().await?;
        }
        assert!(face(&shop).await? == before, "a Service or a Secret changed");

        app.query("INSERT INTO words VALUES ('z')").await?;
        let (record, current) = (shop.record().await?, incarnation(&shop).await?);
        namespace.restore("right", last.clone()).await?.success()?;
        namespace.kubectl().words("delete postgresrestore right").done().await?;
        namespace.restore("right", last).await?.failure(&["incarnation"])?;
        shop.first_backup().await?;
        assert_eq!((shop.record().await?, incarnation(&shop).await?), (record, current));
        assert_eq!(app.query(WORDS).await?, "a b z");
        shop.ensure_instances_agree(WORDS).await?;

        kept.sort();
        until("only the last guess's old volumes to be kept", PATIENCE_SECONDS, || async {
            let claims = namespace.api.list(Kind::CLAIM, "howdah.dev/set-aside").await?;
            let names: Vec<_> = claims.iter().map(Object::name).collect();
            ensure!(names == kept, "{names:?} are set aside, and not {kept:?}");
            Ok(())
        })
        .await
    });
}
