//! Getting data back: in place, after a disaster, and from a live cluster.

use anyhow::{Result, ensure};
use howdah_chaos::api::{Kind, Object};
use howdah_chaos::backups::Repository;
use howdah_chaos::cluster::{Cluster, PATIENCE_SECONDS};
use howdah_chaos::wait::until;
use serde_json::{Value, json};

use crate::harness::{ahead_of_others, spec};

const WORDS: &str = "SELECT string_agg(word, ' ' ORDER BY word) FROM words";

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

#[test]
fn a_deleted_namespace_never_comes_back_empty_and_only_a_deleted_cluster_takes_its_backups_along() {
    ahead_of_others(async |test| {
        let namespace = test.namespace().await?;
        let repository = Repository::plain(&namespace)?;
        let account = |name: &str| json!({"name": name, "annotations": {"example.com/role": name}});
        let forgetful = spec(json!({
            "instances": 1,
            "serviceAccount": account("database"),
            "backup": {"repository": repository.install(&namespace).await?, "serviceAccount": account("jobs")},
            "onDelete": {"volumes": "Delete", "backups": "Delete"},
        }));
        let mut in_git = forgetful.clone();
        in_git["bootstrap"] = json!({"restore": {"ifEmpty": "Initialize"}});

        let shop = namespace.apply_cluster("shop", in_git.clone()).await?;
        let first = shop.first_backup().await?;
        let job = namespace.api.get(Kind::JOB, first.text("/job")).await?;
        for (pod, name) in [(&shop.pod("shop-1").await?, "database"), (&job["spec"]["template"], "jobs")] {
            assert_eq!(pod.text("/spec/serviceAccountName"), name);
            let account = namespace.api.get(Kind::SERVICE_ACCOUNT, name).await?;
            assert_eq!(account.text("/metadata/annotations/example.com~1role"), name);
        }
        shop.database("rw").await?.query_patiently("CREATE TABLE words AS SELECT 'kept' AS word").await?;
        shop.wait_for_object(&shop.app_psql("SELECT pg_walfile_name(pg_switch_wal())").await?).await?;

        namespace.recreate().await?;
        repository.install(&namespace).await?;
        namespace.apply_cluster("shop", forgetful).await?;
        shop.settle(PATIENCE_SECONDS).await?.failure(&["spec.bootstrap", "initdb"])?;
        assert_eq!(shop.shell("shop-1", "test -e $PGDATA || echo absent").await?, "absent");
        namespace.apply_cluster("shop", in_git).await?;
        shop.wait_for("Ready", true).await?;
        assert_eq!(shop.database("rw").await?.query_patiently(WORDS).await?, "kept");

        let clone = spec(json!({"instances": 1, "bootstrap": {"clone": {"cluster": "shop"}}}));
        let clone = namespace.apply_cluster("staging", clone).await?;
        assert_ne!(shop.first_backup().await?["incarnation"], first["incarnation"]);
        assert!(!shop.parts_of(&first).await?.is_empty(), "the old backup is gone");
        clone.settle(PATIENCE_SECONDS).await?.success()?;
        let staging = clone.database("rw").await?;
        staging.query_patiently("INSERT INTO words VALUES ('own')").await?;
        assert_eq!((staging.query(WORDS).await?, shop.app_psql(WORDS).await?), ("kept own".into(), "kept".into()));

        namespace.api.delete(Kind::CLUSTER, "shop").await?;
        until("the cluster and its volume to go", PATIENCE_SECONDS, || async {
            namespace.api.ensure_absent(Kind::CLUSTER, "shop").await?;
            namespace.api.ensure_absent(Kind::CLAIM, "shop-1").await
        })
        .await?;
        assert_eq!(namespace.stored().await?, []);
        assert_eq!(staging.query(WORDS).await?, "kept own");
        Ok(())
    });
}
