//! Moving in from a cluster whose Services and Secret already have Howdah's names.

use anyhow::ensure;
use howdah_chaos::cluster::PATIENCE_SECONDS;
use howdah_lab::api::Kind;
use howdah_lab::wait::until;
use serde_json::json;

use crate::harness::beside_others;

#[test]
fn an_import_keeps_the_applications_host_name_and_password() {
    beside_others(async |test| {
        let old = test.cluster(json!({"instances": 1, "postgres": {"version": 17}})).await?;
        let (namespace, secret, mut database) = (&old.namespace, old.secret().await?, old.database("rw").await?);
        database.query_patiently("CREATE TABLE orders AS SELECT generate_series(1, 1000) AS id").await?;
        let spec = json!({
            "instances": 2, "storage": {"size": "1Gi"},
            "bootstrap": {"import": {"connectionSecret": "shop-app"}},
            "roles": [{"name": "app", "passwordSecret": "shop-app"}],
        });
        let new = namespace.apply_cluster("shop-db", spec).await?;
        new.wait_changed().await?;

        namespace.api.delete(Kind::CLUSTER, "shop").await?;
        until("the old names to be free", PATIENCE_SECONDS, || async {
            namespace.api.ensure_absent(Kind::SECRET, "shop-app").await?;
            namespace.api.ensure_absent(Kind::SERVICE, "shop-ro").await?;
            namespace.api.ensure_absent(Kind::SERVICE, "shop-rw").await
        })
        .await?;
        new.edit(
            json!({"services": {"rw": {"name": "shop-rw"}, "ro": {"name": "shop-ro"}}, "roles": [{"name": "app", "secretName": "shop-app"}]}),
        )
        .await?;
        new.wait_changed().await?;

        let mut taken = old.secret().await?;
        database.login.authority = taken.remove("ca.crt").unwrap_or_default();
        ensure!(taken.iter().all(|(key, value)| secret[key] == *value), "the Secret has changed");
        let answer = "INSERT INTO orders VALUES (0); SELECT count(*) || current_setting('cluster_name') FROM orders";
        assert!(database.query_patiently(answer).await?.contains("1001shop-db-"));
        Ok(())
    });
}
