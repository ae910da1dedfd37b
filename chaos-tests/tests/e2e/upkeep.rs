//! The operator repairs what others change, and otherwise leaves a cluster alone.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use howdah_chaos::backups::Repository;
use howdah_chaos::cluster::{Cluster, PATIENCE_SECONDS};
use howdah_chaos::workload::Style;
use howdah_lab::api::{Kind, Object};
use howdah_lab::host::AUDIT_LOG;
use howdah_lab::topology::Host;
use howdah_lab::wait::until;
use serde_json::{Value, json};

use crate::harness::{beside_others, spec};

/// The part of an object that a repair must bring back.
fn essence(kind: Kind, object: &Value) -> Value {
    let spec = &object["spec"];
    match kind {
        Kind::SERVICE => json!([spec["selector"], spec["ports"], spec["publishNotReadyAddresses"]]),
        _ => json!([spec, object["data"], object["rules"], object["subjects"]]),
    }
}

async fn wait_for_repair(shop: &Cluster, kind: Kind, original: &Value, was_deleted: bool) -> Result<()> {
    until(&format!("the repair of {} {}", kind.name(), original.name()), PATIENCE_SECONDS, || async {
        let current = shop.api().get(kind, original.name()).await?;
        ensure!(!was_deleted || current.uid() != original.uid(), "it is not deleted yet");
        let (is, was) = (essence(kind, &current), essence(kind, original));
        ensure!(is == was || kind != Kind::SECRET, "its data differ");
        ensure!(is == was, "it is {is}\nand was {was}");
        Ok(())
    })
    .await
}

#[test]
fn deleted_objects_come_back_and_the_password_stays() {
    beside_others(async |test| {
        let shop = test.shop().await?;
        let (database, standby) = (shop.database("rw").await?, shop.record().await?.standbys()[0].instance.clone());
        let objects = [
            (Kind::SERVICE, "shop-rw"),
            (Kind::SERVICE, "shop-ro"),
            (Kind::SERVICE, "shop-r"),
            (Kind::SERVICE, "shop-pods"),
            (Kind::SECRET, "shop-app"),
            (Kind::CONFIG_MAP, "shop-config"),
            (Kind::BUDGET, "shop"),
            (Kind::ROLE, "shop"),
            (Kind::ROLE_BINDING, "shop"),
        ];
        for (kind, name) in objects {
            let original = shop.api().get(kind, name).await?;
            shop.api().delete(kind, name).await?;
            wait_for_repair(&shop, kind, &original, true).await?;
        }

        let (set, pod) = (shop.api().get(Kind::STATEFUL_SET, &standby).await?, shop.pod(&standby).await?);
        shop.namespace
            .kubectl()
            .words("delete statefulset --cascade=foreground --wait=false")
            .arg(&standby)
            .done()
            .await?;
        wait_for_repair(&shop, Kind::STATEFUL_SET, &set, true).await?;
        shop.wait_healthy().await?;
        assert_ne!(shop.pod(&standby).await?.uid(), pod.uid());
        assert_eq!(database.query_patiently("SELECT pg_is_in_recovery()").await?, "f");
        Ok(())
    });
}

#[test]
fn edited_objects_are_put_back_and_the_password_stays() {
    beside_others(async |test| {
        let shop = test.shop().await?;
        let (database, standby) = (shop.database("rw").await?, shop.record().await?.standbys()[0].instance.clone());
        let edits = [
            (Kind::SERVICE, "shop-rw", json!({"spec": {"selector": {"howdah.dev/instance": standby}}})),
            (Kind::SERVICE, "shop-ro", json!({"spec": {"selector": {"howdah.dev/role": "primary"}}})),
            (Kind::SERVICE, "shop-r", json!({"spec": {"selector": {"stray": "label"}}})),
            (Kind::SECRET, "shop-app", json!({"stringData": {"password": "guessed", "host": "elsewhere"}})),
            (Kind::BUDGET, "shop", json!({"spec": {"minAvailable": 0}})),
            (Kind::ROLE, "shop", json!({"rules": []})),
            (
                Kind::STATEFUL_SET,
                &standby,
                json!({"spec": {"template": {"spec": {"terminationGracePeriodSeconds": 1}}}}),
            ),
            (Kind::STATEFUL_SET, &standby, json!({"spec": {"replicas": 0}})),
        ];
        for (kind, name, edit) in edits {
            let original = shop.api().get(kind, name).await?;
            shop.api().patch(kind, name, edit).await?;
            wait_for_repair(&shop, kind, &original, false).await?;
        }
        shop.wait_healthy().await?;
        database.query_patiently("CREATE TEMPORARY TABLE writable ()").await.map(drop)
    });
}

#[test]
fn a_deleted_cluster_leaves_its_volumes_and_password_and_lost_volumes_are_not_founded_again() {
    beside_others(async |test| {
        let cluster = test.cluster(json!({})).await?;
        let (before, secret) = (cluster.record().await?, cluster.secret().await?);
        let ledger = cluster.database("rw").await?.start_writing(Style::Reconnecting).await?.stop().await?;
        let claims = async || {
            anyhow::Ok(
                cluster.objects(Kind::CLAIM).await?.iter().map(|claim| claim.uid().to_owned()).collect::<Vec<_>>(),
            )
        };
        let kept = claims().await?;
        assert_eq!(kept.len(), 3);

        // What an earlier cluster of the name has left behind is adopted, and so goes with this one.
        cluster.namespace.kubectl().words("delete pgc shop --cascade=orphan").done().await?;
        cluster.namespace.apply_cluster("shop", spec(json!({}))).await?;
        assert_eq!(cluster.wait_healthy().await?.system_id, before.system_id);
        cluster.wait_for("Reconciling", false).await?;
        cluster.wait_for("Stalled", false).await?;

        cluster.api().delete(Kind::CLUSTER, "shop").await?;
        until("all but the volumes and secrets to go", PATIENCE_SECONDS, || async {
            let kinds = [Kind::POD, Kind::STATEFUL_SET, Kind::SERVICE, Kind::CONFIG_MAP, Kind::BUDGET, Kind::ROLE];
            for kind in kinds.into_iter().chain([Kind::ROLE_BINDING, Kind::SERVICE_ACCOUNT, Kind::CLUSTER]) {
                let objects = cluster.api().list(kind, "").await?;
                let left: Vec<_> = objects.iter().map(Object::name).filter(|name| name.starts_with("shop")).collect();
                ensure!(left.is_empty(), "{} {left:?} is left", kind.name());
            }
            Ok(())
        })
        .await?;

        cluster
            .namespace
            .apply_cluster("shop", spec(json!({"postgres": {"parameters": {"max_connections": 120}}})))
            .await?;
        let after = cluster.wait_healthy().await?;
        assert_eq!(after.system_id, before.system_id);
        for voter in &after.voters {
            assert_eq!(cluster.psql(&voter.instance, "SHOW max_connections").await?, "120");
        }
        assert_eq!(claims().await?, kept);
        assert!(cluster.secret().await? == secret, "the Secret changed");
        ledger.ensure_nothing_lost().await?;
        lose_every_volume(&cluster).await
    });
}

/// Takes the data from a cluster by force, and checks that no empty database is put in its place.
async fn lose_every_volume(cluster: &Cluster) -> Result<()> {
    let before = cluster.record().await?;
    cluster.namespace.kubectl().words("delete pvc,pods --all --wait=false").done().await?;
    until("every instance to run on an empty volume", PATIENCE_SECONDS, || async {
        let resource = cluster.resource().await?;
        ensure!(resource.condition("Stalled").is_some_and(|it| it["reason"] == "DataLost"), "{}", resource["status"]);
        ensure!(
            resource.items("/status/instances").iter().all(|it| it["phase"] == "Waiting" || it["phase"] == "Cloning")
        );
        Ok(())
    })
    .await?;
    cluster.wait_for("Ready", false).await?;
    for instance in ["shop-1", "shop-2", "shop-3"] {
        assert_eq!(cluster.shell(instance, "test -e $PGDATA || echo absent").await?, "absent");
    }
    assert_eq!(cluster.record().await?.system_id, before.system_id);
    Ok(())
}

/// The writes that the operator and the agents have attempted in the cluster's namespace.
async fn api_writes(shop: &Cluster) -> Result<Vec<String>> {
    let mention = format!("/namespaces/{}/", shop.namespace.name);
    let log = shop.lab().exec(Host::CONTROL_PLANE, "grep --fixed-strings").args([&mention, AUDIT_LOG]).output().await?;
    let describe = |event: Value| ["/user/username", "/verb", "/requestURI"].map(|field| event.text(field)).join(" ");
    log.lines().map(|line| Ok(describe(serde_json::from_str(line)?))).collect()
}

#[test]
fn a_healthy_cluster_archives_its_commits_unasked_and_writes_nothing_to_the_api() {
    beside_others(async |test| {
        let namespace = test.namespace().await?;
        // A schedule that came due would write.
        let repository = Repository::plain(&namespace)?.install(&namespace).await?;
        let backup = json!({"repository": repository, "schedules": [], "verify": {"suspend": true}});
        let shop = namespace.apply_cluster("shop", spec(json!({"backup": backup}))).await?;
        shop.wait_healthy().await?;
        namespace.job_succeeds(shop.first_backup().await?.text("/job"), PATIENCE_SECONDS).await?;
        shop.wait_for("BackedUp", true).await?;
        let writer = shop.database("rw").await?.start_writing(Style::OneSession).await?;
        assert!(api_writes(&shop).await?.iter().any(|it| it.contains("/statefulsets")), "the audit log misses writes");
        let segment = shop.app_psql("SELECT pg_walfile_name(pg_current_wal_insert_lsn())").await?;
        until("a piece of the unfinished segment", PATIENCE_SECONDS, || async {
            let (stored, piece) = (shop.namespace.stored().await?, format!("/pieces/{segment}-"));
            ensure!(stored.iter().any(|object| object.key.contains(&piece)), "it is not there");
            Ok(())
        })
        .await?;

        // The first backup may still echo in the status. Whatever is written at every pass, or with every segment,
        // leaves no such pause.
        until("35 s and an archived segment without a write", PATIENCE_SECONDS, || async {
            let (before, watched) = (api_writes(&shop).await?.len(), Instant::now());
            shop.wait_for_object(&shop.app_psql("SELECT pg_walfile_name(pg_switch_wal())").await?).await?;
            loop {
                let is_over = watched.elapsed() >= Duration::from_secs(35);
                let since = api_writes(&shop).await?.split_off(before);
                ensure!(since.is_empty(), "{since:#?}");
                if is_over {
                    return Ok(());
                }
                for _ in 0..10 {
                    writer.wait_for_writes().await?;
                }
            }
        })
        .await
    });
}

#[test]
fn a_paused_cluster_is_left_alone_until_it_is_resumed() {
    beside_others(async |test| {
        let shop = test.shop().await?;
        let pause = |value| {
            shop.api().patch(Kind::CLUSTER, "shop", json!({"metadata": {"annotations": {"howdah.dev/paused": value}}}))
        };
        pause(Some("true")).await?;
        shop.wait_for_event("Paused").await?;
        let service = shop.api().get(Kind::SERVICE, "shop-r").await?;
        shop.api().delete(Kind::SERVICE, "shop-r").await?;

        // Once the operator has put its condition back, it has had a pass since the deletion.
        let mut conditions = shop.resource().await?.items("/status/conditions").to_vec();
        conditions.retain(|condition| condition["type"] != "Reconciling");
        shop.api().patch_status(Kind::CLUSTER, "shop", json!({"conditions": conditions})).await?;
        shop.wait_for_words("Reconciling", "howdah.dev/paused").await?;
        shop.api().ensure_absent(Kind::SERVICE, "shop-r").await?;

        pause(None).await?;
        wait_for_repair(&shop, Kind::SERVICE, &service, true).await?;
        shop.wait_for_event("Resumed").await.map(drop)
    });
}
