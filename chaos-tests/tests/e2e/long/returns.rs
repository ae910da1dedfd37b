//! Volumes that come back under new claims, or are reverted under their own.

use anyhow::{Result, ensure};
use howdah_chaos::backups::Repository;
use howdah_chaos::cluster::{Cluster, PATIENCE_SECONDS};
use howdah_chaos::workload::Style;
use howdah_lab::api::{Kind, Object};
use howdah_lab::wait::until;
use serde_json::{Value, json};

use crate::harness::{beside_others, spec};

/// Deletes the cluster and its claims, and lets each volume be bound to a new claim of the same name.
async fn release(shop: &Cluster) -> Result<Vec<Value>> {
    let (claims, volumes) = (shop.objects(Kind::CLAIM).await?, &shop.lab().api);
    let patch = async |claim: &Value, spec: Value| {
        volumes.patch(Kind::VOLUME, claim.text("/spec/volumeName"), json!({"spec": spec})).await
    };
    for claim in &claims {
        patch(claim, json!({"persistentVolumeReclaimPolicy": "Retain"})).await?;
    }
    shop.discard().await?;
    until("the record to go", PATIENCE_SECONDS, || shop.api().ensure_absent(Kind::CONFIG_MAP, "shop-leadership"))
        .await?;
    for claim in &claims {
        until("a claim to go", PATIENCE_SECONDS, || shop.api().ensure_absent(Kind::CLAIM, claim.name())).await?;
        patch(claim, json!({"claimRef": {"uid": null, "resourceVersion": null}})).await?;
    }
    Ok(claims)
}

/// As Velero applies an object: with no UID, owner or status, and a claim with no word of its binding.
fn anew(object: &Value) -> Value {
    let (mut copy, old) = (object.clone(), &object["metadata"]);
    let mut annotations = old["annotations"].as_object().cloned().unwrap_or_default();
    annotations.retain(|name, _| !name.starts_with("pv.kubernetes.io/"));
    copy["metadata"] = json!({"name": old["name"], "labels": old["labels"], "annotations": annotations});
    copy["status"].take();
    copy
}

#[test]
fn rebound_volumes_start_with_every_commit_under_a_stale_record_and_under_none() {
    beside_others(async |test| {
        let shop = test.cluster(json!({})).await?;
        let (namespace, api) = (&shop.namespace, shop.api());
        let stale = api.get(Kind::CONFIG_MAP, "shop-leadership").await?;
        let writer = shop.database("rw").await?.start_writing(Style::Reconnecting).await?;
        shop.switch_over("shop-3").await?;
        shop.wait_healthy().await?;
        let ledger = writer.stop().await?;

        for claim in release(&shop).await? {
            api.create(Kind::CLAIM, anew(&claim)).await?;
        }
        api.create(Kind::CONFIG_MAP, anew(&stale)).await?;
        namespace.apply_cluster("shop", spec(json!({}))).await?;
        shop.wait_healthy().await?;
        ledger.ensure_nothing_lost().await?;

        let claims = release(&shop).await?;
        for claim in &claims {
            api.create(Kind::CLAIM, json!({"metadata": {"name": claim.name()}, "spec": claim["spec"]})).await?;
        }
        namespace.apply_cluster("shop", spec(json!({}))).await?;
        let remedy = shop.wait_for("Stalled", true).await?;
        let command = remedy.split('`').nth(1).and_then(|command| command.strip_prefix("kubectl "));
        test.lab.kubectl().words(command.unwrap_or(&remedy)).done().await?;
        shop.wait_healthy().await?;
        for claim in &claims {
            let policy = json!({"spec": {"persistentVolumeReclaimPolicy": "Delete"}});
            test.lab.api.patch(Kind::VOLUME, claim.text("/spec/volumeName"), policy).await?;
        }
        ledger.ensure_nothing_lost().await
    });
}

#[test]
fn a_volume_that_is_reverted_in_place_goes_on_as_a_new_incarnation_and_both_lives_restore() {
    beside_others(async |test| {
        let namespace = test.namespace().await?;
        let backup = json!({"repository": Repository::plain(&namespace)?.install(&namespace).await?});
        let spec = json!({"instances": 1, "storage": {"size": "1Gi", "className": "shared"}, "backup": backup});
        let shop = namespace.apply_cluster("shop", spec).await?;
        shop.first_backup().await?;
        let incarnation = async || anyhow::Ok(shop.resource().await?["status"]["incarnation"].take());
        let first = incarnation().await?;
        let folder = format!("/shared/{}", shop.api().get(Kind::CLAIM, "shop-1").await?.text("/spec/volumeName"));
        let while_stopped = async |script: String| {
            shop.edit(json!({"hibernate": true})).await?;
            until("the pod to go", PATIENCE_SECONDS, || shop.api().ensure_absent(Kind::POD, "shop-1-0")).await?;
            test.lab.exec(test.lab.site().nodes()[0], "sh -ec").arg(script).done().await?;
            shop.edit(json!({"hibernate": false})).await?;
            shop.wait_healthy().await
        };
        shop.app_psql("CREATE TABLE t AS SELECT 'kept' AS v").await?;
        while_stopped(format!("cp -a {folder} {folder}.snapshot")).await?;
        assert_eq!(incarnation().await?, first);
        shop.app_psql("INSERT INTO t VALUES ('reverted')").await?;
        while_stopped(format!("rm -r {folder}; mv {folder}.snapshot {folder}")).await?;
        shop.app_psql("INSERT INTO t VALUES ('since')").await?;
        until("a new incarnation with a backup", PATIENCE_SECONDS, || async {
            ensure!(incarnation().await? != first && shop.good_backups().await?.len() > 1);
            Ok(())
        })
        .await?;

        for (into, life, rows) in [("old", first.clone(), "kept reverted"), ("new", incarnation().await?, "kept since")]
        {
            namespace.restore(into, json!({"cluster": "shop", "incarnation": life, "into": into})).await?.success()?;
            assert_eq!(namespace.cluster(into).app_psql("SELECT string_agg(v, ' ' ORDER BY v) FROM t").await?, rows);
        }
        Ok(())
    });
}
