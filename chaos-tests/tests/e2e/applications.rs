//! What an application and its owner get from the minimal manifest.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use howdah_chaos::cluster::{Cluster, PATIENCE_SECONDS, pod_of};
use howdah_chaos::namespace::Namespace;
use howdah_lab::api::{Kind, Object};
use howdah_lab::machine::{OPERATOR_LABELS, OPERATOR_NAMESPACE, checkout};
use howdah_lab::wait::until;
use serde_json::{Value, json};

use crate::harness::beside_others;

/// Runs psql in a pod, with the Secret's `uri` and then `options` as its connection string.
/// The Secret is mounted at `/secret`.
async fn connect_from_pod(shop: &Cluster, options: &str) -> Result<String> {
    let separator = match options {
        "" => "",
        _ if shop.secret().await?["uri"].contains('?') => "&",
        _ => "?",
    };
    let query = "SELECT current_user, ssl, pg_is_in_recovery() FROM pg_stat_ssl WHERE pid = pg_backend_pid()";
    let mut pod = Namespace::application_pod(json!({
        "command": ["psql", "-At", "-c", query, format!("$(URI){separator}{options}")],
        "env": [{"name": "URI", "valueFrom": {"secretKeyRef": {"name": "shop-app", "key": "uri"}}}],
        "volumeMounts": [{"name": "secret", "mountPath": "/secret"}],
    }));
    pod["spec"]["volumes"] = json!([{"name": "secret", "secret": {"secretName": "shop-app"}}]);
    shop.namespace.run_pod(pod).await
}

#[test]
fn a_pod_connects_with_the_secrets_uri_and_with_verify_full() {
    beside_others(async |test| {
        let shop = test.shop().await?;
        shop.database("rw").await?.query_patiently("SELECT").await?;
        assert_eq!(connect_from_pod(&shop, "").await?, "app|t|f");
        assert_eq!(connect_from_pod(&shop, "sslmode=verify-full&sslrootcert=/secret/ca.crt").await?, "app|t|f");

        let other_authority = "sslmode=verify-full&sslrootcert=/var/run/secrets/kubernetes.io/serviceaccount/ca.crt";
        for (options, reason) in [(other_authority, "certificate verify failed"), ("sslmode=disable", "pg_hba.conf")] {
            let refusal = connect_from_pod(&shop, options).await.expect_err(options).to_string();
            assert!(refusal.contains(reason), "{refusal}");
        }
        Ok(())
    });
}

#[test]
fn the_secret_has_the_keys_that_charts_expect() {
    beside_others(async |test| {
        let secret = test.shop().await?.secret().await?;
        let keys = "username user password dbname database host port uri jdbc-uri fqdn-uri fqdn-jdbc-uri pgpass \
                    ca.crt type provider";
        for key in keys.split(' ') {
            assert!(secret.get(key).is_some_and(|value| !value.is_empty()), "{key} is missing");
        }
        Ok(())
    });
}

#[test]
fn services_and_labels_follow_the_roles() {
    beside_others(async |test| {
        let shop = test.shop().await?;
        until("each Service to lead to its instances", PATIENCE_SECONDS, || async {
            let record = shop.record().await?;
            let primary = BTreeSet::from([pod_of(record.leader()?)]);
            let standbys: BTreeSet<_> = record.standbys().iter().map(|standby| pod_of(&standby.instance)).collect();
            let all = &primary | &standbys;
            for (service, expected) in [("rw", &primary), ("ro", &standbys), ("r", &all), ("pods", &all)] {
                let selector = format!("kubernetes.io/service-name=shop-{service}");
                let slices = shop.api().list(Kind::ENDPOINT_SLICE, &selector).await?;
                let endpoints = slices.iter().flat_map(|slice| slice.items("/endpoints"));
                let ready = endpoints.filter(|endpoint| endpoint["conditions"]["ready"] == true);
                let pods: BTreeSet<_> = ready.map(|endpoint| endpoint.text("/targetRef/name").to_owned()).collect();
                ensure!(pods == *expected, "shop-{service} leads to {pods:?}");
            }
            for (role, expected) in [("primary", &primary), ("standby", &standbys)] {
                let pods = shop.api().list(Kind::POD, &format!("howdah.dev/role={role}")).await?;
                let pods: BTreeSet<_> = pods.iter().map(|pod| pod.name().to_owned()).collect();
                ensure!(pods == *expected, "{pods:?} are labelled {role}");
            }
            for (service, in_recovery) in [("rw", "f"), ("ro", "t")] {
                ensure!(shop.database(service).await?.query("SELECT pg_is_in_recovery()").await? == in_recovery);
            }
            shop.database("r").await?.query("SELECT").await.map(drop)
        })
        .await
    });
}

#[test]
fn instances_spread_over_the_nodes_under_a_disruption_budget() {
    beside_others(async |test| {
        let shop = test.shop().await?;
        let pods = shop.objects(Kind::POD).await?;
        assert_eq!(pods.iter().map(|pod| pod.text("/spec/nodeName")).collect::<BTreeSet<_>>().len(), 3);
        shop.wait_for("FaultTolerant", true).await?;
        until("the budget to allow one disruption", PATIENCE_SECONDS, || async {
            let status = shop.api().get(Kind::BUDGET, "shop").await?["status"].take();
            ensure!(status["disruptionsAllowed"] == 1, "{status}");
            Ok(())
        })
        .await
    });
}

#[test]
fn a_parallel_hash_join_gets_more_shared_memory_than_a_container_has_by_default() {
    beside_others(async |test| {
        let shop = test.shop().await?;
        let join = "BEGIN;
            CREATE UNLOGGED TABLE wide AS SELECT n, repeat('x', 1000) AS filler FROM generate_series(1, 90000) n;
            ANALYZE wide;
            SET work_mem = '256MB'; SET parallel_setup_cost = 0; SET parallel_tuple_cost = 0; SET enable_mergejoin = off;
            EXPLAIN (ANALYZE, FORMAT JSON) SELECT max(a.filler), max(b.filler) FROM wide a JOIN wide b USING (n);
            ROLLBACK";
        let plan: Value = serde_json::from_str(&shop.psql(shop.record().await?.leader()?, join).await?)?;
        let mut nodes = std::iter::successors(Some(&plan[0]["Plan"]), |node| node.items("/Plans").last());
        let hash = nodes.find(|node| node["Node Type"] == "Hash").with_context(|| format!("no hash in {plan}"))?;
        assert!(hash["Parallel Aware"] == true && hash["Peak Memory Usage"].as_u64() > Some(64 << 10), "{hash}");
        Ok(())
    });
}

#[test]
fn logs_are_json_with_postgres_lines_and_without_the_password() {
    beside_others(async |test| {
        let shop = test.shop().await?;
        let record = shop.record().await?;
        let log = |pod: &str| shop.namespace.kubectl().args(["logs", "--all-containers", pod]).output();
        shop.psql(record.leader()?, r#"DO $$ BEGIN RAISE LOG E'%-% "quoted"\nsecond line', 'marker', 42; END $$"#)
            .await?;
        until("PostgreSQL's line in the pod's log", PATIENCE_SECONDS, || async {
            ensure!(log(&pod_of(record.leader()?)).await?.contains("marker-42"), "it is not there");
            Ok(())
        })
        .await?;

        let operator = test.lab.kubectl().args(["logs", "--tail=-1", "-l", OPERATOR_LABELS, "-n", OPERATOR_NAMESPACE]);
        let mut logs = vec![operator.output().await?];
        for voter in &record.voters {
            logs.push(log(&pod_of(&voter.instance)).await?);
        }
        let password = &shop.secret().await?["password"];
        for log in logs {
            assert!(!log.is_empty() && !log.contains(password), "a log is empty or has the password");
            for line in log.lines() {
                assert!(serde_json::from_str::<Value>(line).is_ok_and(|line| line.is_object()), "not JSON: {line}");
            }
        }
        Ok(())
    });
}

#[test]
fn every_example_becomes_healthy() {
    beside_others(async |test| {
        let mut examples = 0;
        for entry in std::fs::read_dir(checkout().join("examples"))? {
            let path = entry?.path();
            if path.extension().is_none_or(|extension| extension != "yaml") {
                continue;
            }
            // The shared cluster of the other tests is this one.
            if path.ends_with("minimal.yaml") {
                continue;
            }
            let namespace = test.namespace().await?;
            namespace.apply(&std::fs::read_to_string(&path)?).await.with_context(|| path.display().to_string())?;
            let clusters = namespace.api.list(Kind::CLUSTER, "").await?;
            assert!(!clusters.is_empty(), "{} has no cluster", path.display());
            for cluster in clusters {
                namespace.cluster(cluster.name()).wait_healthy().await.with_context(|| path.display().to_string())?;
                namespace.api.delete(Kind::CLUSTER, cluster.name()).await?;
            }
            examples += 1;
        }
        assert!(examples > 0);
        // These need a bucket, and a long test carries them out.
        let validate = test.namespace().await?.kubectl().words("apply --dry-run=server --validate=strict --filename");
        validate.arg(checkout().join("examples/backups")).done().await
    });
}
