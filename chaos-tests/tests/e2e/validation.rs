//! Bad input is refused at `kubectl apply` or shown in a condition, with the field and the remedy.

use anyhow::Result;
use howdah_chaos::namespace::Namespace;
use howdah_lab::api::Kind;
use serde_json::{Value, json};

use crate::harness::{beside_others, spec};

/// What the user is told about a cluster that must not start.
async fn complaint(namespace: &Namespace, name: &str, fields: Value) -> Result<String> {
    match namespace.apply_cluster(name, spec(fields)).await {
        // The first line is the command, which names no field.
        Err(refusal) => Ok(refusal.to_string().lines().skip(1).collect()),
        Ok(cluster) => cluster.wait_for("Stalled", true).await,
    }
}

#[test]
fn a_bad_size_count_or_name_is_refused_with_its_remedy() {
    beside_others(async |test| {
        let namespace = test.namespace().await?;
        let size = |size: Value| json!({"storage": {"size": size}});
        let long = "a".repeat(60);
        // The cluster's name, its fields, and what the complaint must contain: the field, then the remedy.
        let cases = [
            ("unit", size(json!("10GB")), ["storage.size", "Gi"]),
            ("words", size(json!("large")), ["storage.size", "Gi"]),
            ("zero", size(json!("0")), ["storage.size", "Gi"]),
            ("negative", size(json!("-1Gi")), ["storage.size", "Gi"]),
            ("millibytes", size(json!("500m")), ["storage.size", "Gi"]),
            ("no-size", json!({"storage": {}}), ["storage.size", "Required"]),
            ("none", json!({"instances": 0}), ["instances", "1"]),
            ("many", json!({"instances": 10}), ["instances", "9"]),
            ("lonely", json!({"instances": 1, "durability": "Strict"}), ["durability", "Available"]),
            ("hasty", json!({"failover": {"after": "100ms"}}), ["failover.after", "1s"]),
            ("unitless", json!({"failover": {"replaceAfter": 15}}), ["failover.replaceAfter", "15m"]),
            ("days", json!({"failover": {"replaceAfter": "1d"}}), ["failover.replaceAfter", "never"]),
            ("1st", json!({}), ["metadata.name", "letter"]),
            ("shop.eu", json!({}), ["metadata.name", "letter"]),
            (&long, json!({}), ["metadata.name", "at most"]),
        ];
        for (name, fields, expected) in cases {
            let complaint = complaint(&namespace, name, fields).await?;
            assert!(expected.iter().all(|word| complaint.contains(word)), "{name}: no {expected:?} in: {complaint}");
        }
        for kind in [Kind::STATEFUL_SET, Kind::CLAIM] {
            assert_eq!(namespace.api.list(kind, "").await?, [Value::Null; 0]);
        }
        Ok(())
    });
}

#[test]
fn a_bad_parameter_is_named() {
    beside_others(async |test| {
        let namespace = test.namespace().await?;
        let cases = [
            ("misspelt", "work_memory", json!("16MB")),
            ("bad-value", "work_mem", json!("plenty")),
            ("reserved", "synchronous_standby_names", json!("")),
            ("malformed", "work mem", json!("16MB")),
        ];
        for (name, parameter, value) in cases {
            let fields = json!({"instances": 1, "postgres": {"parameters": {parameter: value}}});
            let complaint = complaint(&namespace, name, fields).await?;
            assert!(complaint.contains(parameter) && complaint.contains("parameters"), "{name}: {complaint}");
        }
        Ok(())
    });
}

#[test]
fn a_cluster_with_a_misspelt_parameter_starts_once_it_is_corrected() {
    beside_others(async |test| {
        let namespace = test.namespace().await?;
        let with = |parameter: &str| json!({"instances": 1, "postgres": {"parameters": {parameter: "16MB"}}});
        assert!(complaint(&namespace, "shop", with("work_memory")).await?.contains("work_memory"));
        let cluster = namespace.apply_cluster("shop", spec(with("work_mem"))).await?;
        cluster.wait_for("Stalled", false).await?;
        cluster.wait_healthy().await?;
        assert_eq!(cluster.psql("shop-1", "SHOW work_mem").await?, "16MB");
        Ok(())
    });
}
