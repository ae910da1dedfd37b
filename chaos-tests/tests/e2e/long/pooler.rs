//! PgBouncer in front of a cluster.

use std::time::Duration;

use anyhow::{Context, ensure};
use howdah_chaos::changes::{self, Change};
use howdah_chaos::cluster::PATIENCE_SECONDS;
use howdah_chaos::laptop::Laptop;
use howdah_chaos::pgbench::Pgbench;
use howdah_chaos::workload::Style;
use howdah_lab::api::{Kind, Object};
use howdah_lab::machine::images::Image;
use howdah_lab::wait::until;
use serde_json::json;

use crate::harness::{alone, beside_others};

#[test]
fn a_minor_upgrade_under_pgbench_gives_no_client_error() {
    beside_others(async |test| {
        test.lab.provide(Image::EarlierMinor).await?;
        let mut spec = changes::spec();
        spec["pooler"] = json!({});
        let shop = test.cluster(spec).await?;
        let (epoch, pgbench) = (shop.record().await?.epoch, Pgbench::prepare(&shop, "pooler", 2).await?);
        // Its clients commit until they are told to divide by zero.
        shop.database("rw").await?.query_patiently("CREATE TABLE go AS SELECT 1 AS on").await?;
        let script = "BEGIN;\nUPDATE pgbench_accounts SET abalance = abalance + 1 WHERE aid = :client_id + 1;\n\
                      SELECT 1 / go.on FROM go;\nCOMMIT;";
        let run = format!(
            "echo '{script}' | pgbench --no-vacuum --file - --protocol prepared --client 8 --rate 100 --time 900"
        );
        let load = pgbench.shell(&format!("({run}; true)")).deadline(Duration::from_secs(900)).output();
        let upgrade = async {
            until("pgbench to commit", PATIENCE_SECONDS, || async {
                ensure!(shop.app_psql("SELECT count(*) FROM pgbench_accounts WHERE abalance > 0").await? == "8");
                Ok(())
            })
            .await?;
            // The second shows that the same clients can still be given new connections.
            for switchovers in [1, 2] {
                shop.begin(Change::Minor).await?;
                ensure!(shop.wait_changed().await?.epoch == epoch + switchovers, "there was not one switchover");
                shop.ensure_as_specified().await?;
            }
            shop.app_psql("UPDATE go SET \"on\" = 0").await
        };
        let (output, _) = tokio::try_join!(load, upgrade)?;
        let errors: Vec<_> = output.lines().filter(|line| line.starts_with("pgbench: error: client")).collect();
        assert!(errors.len() == 8 && errors.iter().all(|line| line.ends_with("division by zero")), "{output}");
        let counted = output.lines().find_map(|line| line.strip_prefix("number of transactions actually processed: "));
        let stored = shop.app_psql("SELECT sum(abalance) FROM pgbench_accounts").await?;
        assert_eq!(counted, Some(stored.as_str()), "{output}");
        Ok(())
    });
}

#[test]
fn it_follows_a_failover_with_no_operator() {
    alone(async |test| {
        let shop = test.cluster(json!({"pooler": {"instances": 3}})).await?;
        let node = shop.node_of(shop.record().await?.leader()?).await?;
        let pooled = shop.database("pooler").await?.start_writing(Style::Reconnecting).await?;
        let direct = shop.database("rw").await?.start_writing(Style::Reconnecting).await?;
        test.lab.scale_operator(0).await?;
        test.lab.power_off(&[node]).await?;
        let ledgers = tokio::try_join!(pooled.stop(), direct.stop());
        test.lab.end_faults().await?;
        test.lab.start_operator().await?;
        let (pooled, direct) = ledgers?;
        println!("through the pooler: {}\ndirectly: {}", pooled.history, direct.history);
        pooled.ensure_nothing_lost().await?;
        shop.wait_healthy().await.map(drop)
    });
}

#[test]
fn a_login_that_asks_a_dead_primary_ends_with_the_failover() {
    alone(async |test| {
        let pooler = json!({"instances": 3, "parameters": {"client_login_timeout": 0, "server_idle_timeout": 600}});
        let shop = test.cluster(json!({"pooler": pooler, "failover": {"after": "10s"}})).await?;
        let record = shop.record().await?;
        let (node, standby) = (shop.node_of(record.leader()?).await?, &record.standbys()[0].instance);
        let poolers = shop.api().list(Kind::POD, "app.kubernetes.io/component=pooler").await?;
        let survivor = poolers.iter().find(|pod| pod["spec"]["nodeName"] != node.to_string().as_str());
        let address = survivor.and_then(|pod| pod["status"]["podIP"].as_str()).context("no pooler would survive")?;
        let login = format!("psql --no-password 'host={address} user=app sslmode=require' 2>&1; true");
        let is_answered = |output: String| output.contains("no password supplied");
        // This leaves PgBouncer with a connection on which to ask.
        assert!(is_answered(shop.shell(standby, &login).await?));
        test.lab.power_off(&[node]).await?;
        let logins = async { anyhow::Ok([shop.shell(standby, &login).await?, shop.shell(standby, &login).await?]) };
        let logins = tokio::time::timeout(Duration::from_secs(PATIENCE_SECONDS), logins).await;
        test.lab.end_faults().await?;
        assert_eq!(logins.context("the login still waits")??.map(is_answered), [false, true]);
        Ok(())
    });
}

#[test]
fn it_knows_every_role_and_no_password_takes_its_parameters_and_goes_with_its_field() {
    beside_others(async |test| {
        let shop = test.cluster(json!({"instances": 1, "pooler": {"instances": 1, "mode": "statement"}})).await?;
        let mut database = shop.database("pooler").await?;
        database.query_patiently("SELECT").await?;
        let refusal = database.query("BEGIN").await.expect_err("a transaction began").to_string();
        assert!(refusal.contains("statement pooling"), "{refusal}");
        assert!(shop.secret().await?["pooler-uri"].contains("@shop-pooler."));

        let roles = "CREATE ROLE \"by'hand\" LOGIN PASSWORD 'pässword'; ALTER ROLE postgres PASSWORD 'pässword';
                     ALTER ROLE howdah_pooler PASSWORD 'pässword'; CREATE ROLE old LOGIN PASSWORD 'pässword' VALID UNTIL '2001-01-01'";
        shop.app_psql(roles).await?;
        let app = std::mem::replace(&mut database.login.password, "pässword".to_owned());
        for (user, name, gets_in) in [
            ("by'hand", "app", true),
            ("by'hand", "pgbouncer", false),
            ("app", "app", false),
            ("old", "app", false),
            ("postgres", "app", false),
            ("howdah_pooler", "postgres", false),
            ("pgbouncer", "pgbouncer", false),
        ] {
            (database.login.user, database.login.database) = (user.to_owned(), name.to_owned());
            let answer = database.query("SHOW ALL").await;
            assert_eq!(answer.is_ok(), gets_in, "{user} in {name}: {:?}", answer.err());
        }

        let poolers = || shop.api().list(Kind::POD, "app.kubernetes.io/component=pooler");
        let pod = poolers().await?.pop().context("no pooler runs")?;
        let files = shop.namespace.kubectl().args(["exec", pod.name(), "--", "sh", "-c"]);
        let files = files.arg("cat /run/howdah/*.* /etc/howdah/* 2>/dev/null; true").output().await?;
        assert!(files.contains("auth_query") && !files.contains(&app) && !files.contains("SCRAM-SHA-256$"));

        shop.edit(json!({"pooler": {"mode": "session", "parameters": {"query_timeout": 1}}})).await?;
        let database = shop.database("pooler").await?;
        database.query_patiently("BEGIN").await?;
        let refusal = database.query("SELECT pg_sleep(30)").await.expect_err("it slept").to_string();
        assert!(refusal.contains("query_timeout") || refusal.contains("query timeout"), "{refusal}");
        assert_eq!(poolers().await?[0]["status"]["containerStatuses"], pod["status"]["containerStatuses"]);

        shop.edit(json!({"pooler": null})).await?;
        until("the pooler to go", PATIENCE_SECONDS, || async {
            ensure!(poolers().await?.is_empty() && !shop.secret().await?.contains_key("pooler-uri"));
            ensure!(shop.app_psql("SELECT rolcanlogin FROM pg_roles WHERE rolname = 'howdah_pooler'").await? == "f");
            shop.api().ensure_absent(Kind::SERVICE, "shop-pooler").await
        })
        .await
    });
}

#[test]
fn its_pods_are_replaced_with_no_error_and_the_rules_meet_its_clients() {
    beside_others(async |test| {
        let shop = test.cluster(json!({"instances": 1, "pooler": {}})).await?;
        let pods = |component: &'static str| {
            let api = shop.api();
            async move { api.list(Kind::POD, &format!("app.kubernetes.io/component={component}")).await }
        };
        let (old, database) = (pods("pooler").await?, shop.database("pooler").await?);
        let (steady, fickle) =
            (database.start_writing(Style::OneSession).await?, database.start_writing(Style::Reconnecting).await?);
        shop.edit(json!({"pooler": {"image": "howdah-lab/typo:1"}})).await?;
        until("the old pods to stay in their ReplicaSet beside new ones that fail", PATIENCE_SECONDS, || async {
            let all = pods("pooler").await?;
            ensure!(
                all.iter()
                    .filter(|pod| pod["status"].to_string().contains("ErrImage")
                        || pod["status"].to_string().contains("ImagePull"))
                    .count()
                    == 2
            );
            ensure!(
                all.len() == 4 && all.iter().all(|it| it["metadata"]["ownerReferences"][0]["kind"] == "ReplicaSet")
            );
            Ok(())
        })
        .await?;
        shop.edit(json!({"pooler": {"image": null, "podTemplate": {"metadata": {"labels": {"new": "yes"}}}}})).await?;
        shop.wait_for_event("Retired").await?;
        shop.wait_healthy().await?;
        let mut new = pods("pooler").await?;
        new.retain(|pod| pod["metadata"]["deletionTimestamp"].is_null());
        assert!(new.len() == 2 && new.iter().all(|pod| pod["metadata"]["labels"]["new"] == "yes"), "{new:?}");
        until("the pods with no client to go", PATIENCE_SECONDS, || async {
            let left = pods("retired-pooler").await?;
            ensure!(!left.is_empty() && left.iter().all(|pod| old.iter().any(|it| it.uid() == pod.uid())));
            Ok(())
        })
        .await?;
        for writer in [steady, fickle] {
            assert_eq!(writer.stop().await?.history.errors().next(), None);
        }
        until("the retired pods to go", PATIENCE_SECONDS, || async {
            ensure!(pods("retired-pooler").await?.is_empty());
            Ok(())
        })
        .await?;

        let admitted = shop.pod("shop-1").await?.text("/status/podIP").to_owned();
        let hba = [format!("hostssl all all {admitted}/32 scram-sha-256"), "host all all all reject".to_owned()];
        shop.edit(json!({"postgres": {"hba": hba}})).await?;
        let login = format!(
            "psql -Atc 'SHOW statement_timeout' '{}&options=-cstatement_timeout%3D7s'",
            shop.secret().await?["pooler-tls-uri"]
        );
        until("the rules to hold at the pooler", PATIENCE_SECONDS, || async {
            let refusal = database.query("SELECT").await.err().context("a stranger got in")?;
            ensure!(format!("{refusal:#}").contains("pg_hba.conf rejects"), "{refusal:#}");
            ensure!(shop.shell("shop-1", &login).await? == "7s");
            Ok(())
        })
        .await?;

        let laptop = Laptop::new(&shop.namespace).await?;
        laptop.says("logs", "pg_hba.conf rejects connection for host").await?;
        laptop.says("logs -c pgbouncer", new[0].name()).await
    });
}
