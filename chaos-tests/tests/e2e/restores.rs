//! Getting data back: after a disaster, and from a live cluster.

use howdah_chaos::backups::Repository;
use howdah_chaos::cluster::PATIENCE_SECONDS;
use howdah_lab::api::{Kind, Object};
use howdah_lab::wait::until;
use serde_json::json;

use crate::harness::{ahead_of_others, spec};

pub const WORDS: &str = "SELECT string_agg(word, ' ' ORDER BY word) FROM words";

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

        namespace.recreate().await?;
        repository.install(&namespace).await?;
        namespace.apply_cluster("shop", forgetful).await?;
        shop.settle(PATIENCE_SECONDS).await?.failure(&["spec.bootstrap", "initdb"])?;
        assert_eq!(shop.shell("shop-1", "test -e $PGDATA || echo absent").await?, "absent");
        namespace.apply_cluster("shop", in_git).await?;
        shop.wait_for("Ready", true).await?;
        assert_eq!(shop.database("rw").await?.query_patiently(WORDS).await?, "kept");

        let seed = json!({"metadata": {"name": "seed"}, "data": {"sql": "INSERT INTO words VALUES ('seeded')"}});
        namespace.api.create(Kind::CONFIG_MAP, seed).await?;
        let seeded = json!([{"name": "app", "initSQL": [{"configMapKeyRef": {"name": "seed", "key": "sql"}}]}]);
        let clone = spec(json!({"instances": 1, "databases": seeded, "bootstrap": {"clone": {"cluster": "shop"}}}));
        let clone = namespace.apply_cluster("staging", clone).await?;
        assert_ne!(shop.first_backup().await?["incarnation"], first["incarnation"]);
        assert!(!shop.parts_of(&first).await?.is_empty(), "the old backup is gone");
        clone.settle(PATIENCE_SECONDS).await?.success()?;
        clone.wait_healthy().await?;
        let staging = clone.database("rw").await?;
        staging.query_patiently("INSERT INTO words VALUES ('own')").await?;
        assert_eq!((staging.query(WORDS).await?, shop.app_psql(WORDS).await?), ("kept own".into(), "kept".into()));

        namespace.api.delete(Kind::CLUSTER, "shop").await?;
        until("the cluster and its volume to go", PATIENCE_SECONDS, || async {
            namespace.api.ensure_absent(Kind::CLUSTER, "shop").await?;
            namespace.api.ensure_absent(Kind::CLAIM, "shop-1").await
        })
        .await?;
        // The first incarnation might as well be alive in another Kubernetes cluster.
        let (left, spared) = (namespace.stored().await?, format!("/{}/", first.text("/incarnation")));
        assert!(!left.is_empty() && left.iter().all(|object| object.key.contains(&spared)), "{left:?}");
        assert_eq!(staging.query(WORDS).await?, "kept own");
        Ok(())
    });
}
