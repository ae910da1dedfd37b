//! The optional admission webhook, as `kubectl apply` meets it.

use anyhow::ensure;
use howdah_chaos::cluster::PATIENCE_SECONDS;
use howdah_lab::api::Kind;
use howdah_lab::machine::OPERATOR_NAMESPACE;
use howdah_lab::wait::until;
use serde_json::{Value, json};

use crate::harness::{alone, spec};

const NAME: &str = "howdah-webhook";

#[test]
fn the_webhook_refuses_mistakes_warns_of_risks_and_fails_open() {
    alone(async |test| {
        let (lab, namespace) = (&test.lab, test.namespace().await?);
        let complaint = async |fields: Value, flags: &str| {
            let kind = Kind::CLUSTER.name();
            let cluster = json!({"apiVersion": "howdah.dev/v1", "kind": kind, "metadata": {"name": "shop"}, "spec": spec(fields)});
            let apply = namespace.kubectl().words(&format!("apply --dry-run=server {flags} -f -"));
            apply.input(cluster.to_string()).done().await.err().map(|error| format!("{error:#}")).unwrap_or_default()
        };
        let slip = json!({"postgres": {"parameters": {"autovacum": "on"}}});
        let wait_for = async |words: &str| {
            until(&format!("the answer {words:?}"), PATIENCE_SECONDS, || async {
                let said = complaint(slip.clone(), "--validate=true").await;
                ensure!(said.contains(words) && said.is_empty() == words.is_empty(), "it is {said:?}");
                Ok(())
            })
            .await
        };
        let refusal = "is unknown (did you mean autovacuum?)";

        lab.installed_with(&["--webhook"], async || {
            wait_for(refusal).await?;
            let window = |cron, zone| json!({"maintenanceWindow": {"cron": cron, "timeZone": zone, "duration": "1h"}});
            for (fields, words) in [
                (window("61 3 * * *", "UTC"), "spec.maintenanceWindow.cron"),
                (window("0 3 * * *", "Europe/Atlantis"), "spec.maintenanceWindow.timeZone"),
                (json!({"storage": {"size": "1Gi", "className": "fast"}}), "names no StorageClass"),
            ] {
                let said = complaint(fields, "--validate=true").await;
                assert!(said.contains(words) && said.contains("validate.howdah.dev"), "{said}");
            }
            assert_eq!(complaint(json!({"instances": 1}), "--validate=true").await, "");
            let warned = complaint(json!({"instances": 1}), "--warnings-as-errors").await;
            assert!(warned.contains("no failover"), "{warned}");

            // The new pod has a new CA.
            let scale = async |replicas: u8| {
                let patch = json!({"spec": {"replicas": replicas}});
                lab.api.within(OPERATOR_NAMESPACE).patch(Kind::DEPLOYMENT, NAME, patch).await
            };
            scale(0).await?;
            wait_for("").await?;
            scale(1).await?;
            wait_for(refusal).await
        })
        .await
    });
}
