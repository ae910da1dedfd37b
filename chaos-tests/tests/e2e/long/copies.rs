//! A namespace that is copied as Velero does it: volumes from snapshots, and objects applied anew.

use anyhow::{Result, ensure};
use howdah_chaos::backups::Repository;
use howdah_chaos::cluster::{Cluster, PATIENCE_SECONDS};
use howdah_chaos::namespace::Namespace;
use howdah_lab::api::{Kind, Object};
use howdah_lab::wait::until;
use serde_json::{Value, json};

use crate::harness::{ahead_of_others, spec};

/// In Velero's order, in which pods come long before custom resources.
const KINDS: [Kind; 8] = [
    Kind::SERVICE_ACCOUNT,
    Kind::SECRET,
    Kind::CONFIG_MAP,
    Kind::CLAIM,
    Kind::ROLE,
    Kind::ROLE_BINDING,
    Kind::STATEFUL_SET,
    Kind::CRON_JOB,
];
const SUBSCRIPTION: &str = "SELECT subenabled, subslotname, (SELECT count(*) FROM orders) FROM pg_subscription";

/// Copies the folder behind a volume of the class `shared`, and returns the name of a volume for the copy. That is
/// reserved for its claim, since any new claim of the class would take it.
async fn snapshot(shop: &Cluster, into: &Namespace) -> Result<String> {
    let claim = shop.api().get(Kind::CLAIM, "shop-1").await?;
    let (from, lab) = (claim.text("/spec/volumeName"), shop.lab());
    let name = format!("{from}-{}", into.name);
    lab.exec(lab.site().nodes()[0], &format!("cp -a /shared/{from} /shared/{name}")).done().await?;
    let mut volume: Value = serde_json::from_str(&lab.kubectl().args(["get", "pv", from, "-ojson"]).output().await?)?;
    volume["metadata"] =
        json!({"name": name, "labels": volume["metadata"]["labels"], "annotations": volume["metadata"]["annotations"]});
    volume["spec"]["claimRef"] = json!({"namespace": into.name, "name": "shop-1"});
    volume["spec"]["hostPath"]["path"] = format!("/shared/{name}").into();
    lab.kubectl().words("create -f -").input(volume.to_string()).done().await.map(|()| name)
}

async fn back_up(shop: &Cluster) -> Result<Vec<(Kind, Value)>> {
    let mut objects = Vec::new();
    for kind in KINDS {
        objects.extend(shop.objects(kind).await?.into_iter().map(|object| (kind, object)));
    }
    objects.push((Kind::SECRET, shop.api().get(Kind::SECRET, "bucket").await?));
    Ok(objects)
}

/// With no UID, owner or status.
async fn restore(objects: &[(Kind, Value)], into: &Namespace, volume: &str) -> Result<()> {
    for (kind, mut object) in objects.iter().cloned() {
        let metadata = object["metadata"].take();
        object["metadata"] =
            json!({"name": metadata["name"], "labels": metadata["labels"], "annotations": metadata["annotations"]});
        object.as_object_mut().map(|fields| fields.remove("status"));
        if kind.name() == Kind::CLAIM.name() {
            let notes = object["metadata"]["annotations"].as_object_mut();
            notes.into_iter().for_each(|notes| notes.retain(|key, _| !key.contains("kubernetes.io/")));
            object["spec"]["volumeName"] = volume.into();
        } else if kind.name() == Kind::ROLE_BINDING.name() {
            object["subjects"][0]["namespace"] = into.name.as_str().into();
        }
        into.api.create(kind, object).await?;
    }
    Ok(())
}

async fn comes_to(cluster: &Cluster, expected: &str) -> Result<()> {
    until(&format!("the subscription to be {expected}"), PATIENCE_SECONDS, || async {
        let found = cluster.app_psql(SUBSCRIPTION).await?;
        ensure!(found == expected, "it is {found}");
        Ok(())
    })
    .await
}

#[test]
fn a_copied_namespace_leaves_production_alone_and_carries_on_once_production_is_gone() {
    ahead_of_others(async |test| {
        let (outside, production, staging) =
            (test.namespace().await?, test.namespace().await?, test.namespace().await?);
        let published = json!({
            "instances": 1,
            "roles": [{"name": "feeder", "superuser": true}],
            "databases": [{"name": "app", "publications": [{"name": "everything", "allTables": true}]}],
        });
        let publisher = outside.apply_cluster("feed", spec(published)).await?;
        let fields = spec(json!({
            "instances": 1,
            "storage": {"size": "1Gi", "className": "shared"},
            "backup": {"repository": Repository::plain(&production)?.install(&production).await?},
            "bootstrap": {"restore": {"ifEmpty": "Initialize"}},
            "onDelete": {"volumes": "Delete", "backups": "Delete"},
        }));
        let shop = production.apply_cluster("shop", fields.clone()).await?;
        let first = shop.first_backup().await?;
        publisher.wait_changed().await?;
        let (table, uri) = ("CREATE TABLE orders (id int PRIMARY KEY)", &publisher.secret_of("feeder").await?["uri"]);
        publisher.app_psql(table).await?;
        let subscribe =
            format!("CREATE SUBSCRIPTION feed CONNECTION '{uri}' PUBLICATION everything WITH (copy_data = false)");
        shop.app_psql(&format!("{table}; {subscribe}")).await?;

        let objects = back_up(&shop).await?;
        shop.edit(json!({"hibernate": true})).await?;
        until("the pod to go", PATIENCE_SECONDS, || production.api.ensure_absent(Kind::POD, "shop-1-0")).await?;
        let volumes = [snapshot(&shop, &staging).await?, snapshot(&shop, &production).await?];
        shop.edit(json!({"hibernate": false})).await?;
        shop.wait_for("Ready", true).await?;
        shop.app_psql("ALTER SUBSCRIPTION feed DISABLE").await?;

        restore(&objects, &staging, &volumes[0]).await?;
        let twin = staging.apply_cluster("twin", fields.clone()).await?;
        until("the copy's agent to refuse production's configuration", PATIENCE_SECONDS, || async {
            let log = staging.kubectl().words("logs shop-1-0 --container agent").output().await?;
            ensure!(log.contains("copied from another namespace"), "{log}");
            Ok(())
        })
        .await?;
        publisher.app_psql("INSERT INTO orders SELECT generate_series(1, 100)").await?;
        let copy = staging.apply_cluster("shop", fields.clone()).await?;
        let owner = format!("belongs to the cluster {}/shop", production.name);
        copy.wait_for_words("Detached", "ALTER SUBSCRIPTION feed").await?;
        copy.wait_for_words("Archiving", &owner).await?;
        twin.wait_for_words("Stalled", &owner).await?;
        comes_to(&copy, "f||0").await?;
        assert_ne!(copy.resource().await?["status"]["incarnation"], first["incarnation"]);
        for name in ["twin", "shop"] {
            staging.api.delete(Kind::CLUSTER, name).await?;
        }
        until("the copy to go", PATIENCE_SECONDS, || staging.api.ensure_absent(Kind::CLUSTER, "shop")).await?;
        let (stored, own) = (production.stored().await?, format!("/{}/", first.text("/incarnation")));
        assert!(stored.iter().all(|object| object.key.contains(&own)) && !shop.parts_of(&first).await?.is_empty());
        shop.app_psql("ALTER SUBSCRIPTION feed ENABLE").await?;
        comes_to(&shop, "t|feed|100").await?;

        production.recreate().await?;
        publisher.app_psql("INSERT INTO orders VALUES (101)").await?;
        restore(&objects, &production, &volumes[1]).await?;
        production.apply_cluster("shop", fields).await?;
        assert_ne!(shop.first_backup().await?["incarnation"], first["incarnation"]);
        until("the subscription to resume", PATIENCE_SECONDS, || async {
            ensure!(shop.app_psql("SELECT max(id) FROM orders").await? == "101", "the row has not come");
            Ok(())
        })
        .await?;
        assert!(shop.resource().await?.condition("Detached").is_none() && !shop.parts_of(&first).await?.is_empty());
        Ok(())
    });
}
