//! Roles and databases from the spec, with Secrets that come late and change.

use howdah_lab::api::Kind;
use serde_json::json;

use crate::changes::STARTED;
use crate::harness::beside_others;

#[test]
fn a_supplied_password_and_a_seed_may_come_late_and_passwords_change_with_no_restart() {
    beside_others(async |test| {
        let shop = test.shop().await?;
        let (namespace, started) = (&shop.namespace, shop.ask_all(STARTED).await?);
        let spec = |revision: u8, absent: bool| {
            let seed = json!([{"configMapKeyRef": {"name": "seed", "key": "seed.sql"}}]);
            json!({
                "roles": [
                    {"name": "Sales: Ü", "secretName": "shop-sales", "database": "a/b c", "passwordRevision": revision, "absent": absent},
                    {"name": "reader", "passwordSecret": "given", "database": "a/b c", "absent": absent},
                ],
                "databases": [{"name": "a/b c", "owner": "Sales: Ü", "readers": ["reader"], "initSQL": seed, "absent": absent}],
            })
        };
        shop.edit(spec(1, false)).await?;
        shop.wait_for_words("Healthy", "waits for a Secret given").await?;
        namespace.api.ensure_absent(Kind::SECRET, "shop-reader").await?;
        namespace.create_secret("given", &json!({"password": "p@ss: 'wörd'\n"})).await?;
        let seed = json!({"metadata": {"name": "seed"}, "data": {"seed.sql": "CREATE TABLE t AS SELECT user"}});
        namespace.api.create(Kind::CONFIG_MAP, seed).await?;
        shop.wait_changed().await?;
        let (reader, sales) = (shop.database_as("reader", "rw").await?, shop.database_as("sales", "rw").await?);
        assert_eq!(
            (reader.query_patiently("TABLE t").await?.as_str(), reader.login.password.as_str()),
            ("Sales: Ü", "p@ss: 'wörd'")
        );
        let uri = &shop.secret_of("sales").await?["uri"];
        assert_eq!(shop.psql("shop-1", &format!("\\connect '{uri}'\nTABLE t")).await?, "Sales: Ü");

        namespace.api.patch(Kind::SECRET, "given", json!({"stringData": {"password": "second"}})).await?;
        let given = namespace.api.get(Kind::SECRET, "given").await?;
        shop.edit(spec(2, false)).await?;
        shop.wait_changed().await?;
        for (role, old) in [("reader", reader), ("sales", sales)] {
            shop.database_as(role, "rw").await?.query("TABLE t").await?;
            assert!(old.query("SELECT").await.is_err(), "the old password of {role} works");
        }

        shop.edit(spec(2, true)).await?;
        shop.wait_changed().await?;
        assert_eq!(shop.app_psql("SELECT rolname FROM pg_roles WHERE rolname ~* 'reader|sales'").await?, "");
        namespace.api.ensure_absent(Kind::SECRET, "shop-sales").await?;
        assert_eq!((namespace.api.get(Kind::SECRET, "given").await?, shop.ask_all(STARTED).await?), (given, started));
        shop.edit(json!({"roles": null, "databases": null})).await?;
        shop.wait_changed().await.map(drop)
    });
}
