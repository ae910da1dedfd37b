//! The changes that take new pods, new volumes, a new Howdah or new nodes.

use anyhow::{Result, ensure};
use howdah_chaos::backups::Repository;
use howdah_chaos::changes::{self, Change};
use howdah_chaos::cluster::{Cluster, PATIENCE_SECONDS};
use howdah_chaos::workload::Style;
use howdah_lab::api::{Kind, Object};
use howdah_lab::machine::Lab;
use howdah_lab::topology::Host;
use howdah_lab::wait::until;
use serde_json::json;

use crate::changes::STARTED;
use crate::harness::{alone, beside_others};

#[test]
fn restarts_wait_for_the_window_and_each_kind_costs_at_most_one_election() {
    beside_others(async |test| {
        let shop = test.cluster(changes::spec()).await?;
        let (writer, started) =
            (shop.database("rw").await?.start_writing(Style::Reconnecting).await?, shop.ask_all(STARTED).await?);
        let far = (jiff::Timestamp::now().as_second() / 3600 + 12) % 24;
        shop.edit(json!({"maintenanceWindow": {"cron": format!("0 {far} * * *"), "duration": "1h"}})).await?;
        shop.begin(Change::Restart).await?;
        shop.wait_for_words("Reconciling", "waits for spec.maintenanceWindow").await?;
        assert_eq!(shop.resource().await?["status"]["instances"][0]["pendingRestart"], json!(["shared_buffers"]));
        assert_eq!(shop.ask_all(STARTED).await?, started);

        let mut epoch = shop.record().await?.epoch;
        shop.edit(json!({"maintenanceWindow": {"cron": "@hourly"}})).await?;
        for (change, elections) in [(None, 1), (Some(Change::Lower), 0), (Some(Change::Resources), 1)] {
            if let Some(change) = change {
                shop.begin(change).await?;
            }
            epoch += elections;
            assert_eq!(shop.wait_changed().await?.epoch, epoch, "{change:?}");
            shop.ensure_as_specified().await?;
        }

        shop.edit(json!({"podTemplate": {"spec": {"nodeSelector": {"no": "such-node"}}}})).await?;
        shop.wait_for_words("Healthy", "cannot be scheduled").await?;
        writer.wait_for_writes().await?;
        shop.edit(json!({"podTemplate": null})).await?;
        assert_eq!(shop.wait_changed().await?.epoch, epoch);
        writer.stop().await?.ensure_nothing_lost().await
    });
}

#[test]
fn a_single_instance_comes_back_from_each_bad_edit_once_it_is_reverted() {
    beside_others(async |test| {
        let mut spec = changes::old_spec();
        spec["instances"] = json!(1);
        let shop = test.cluster(spec.clone()).await?;
        let writer = shop.database("rw").await?.start_writing(Style::Reconnecting).await?;
        let absent = format!("{}-absent", spec.text("/image"));
        let pod = |spec| json!({"podTemplate": {"spec": spec}});
        let unpulled = ("Healthy", "cannot pull the image");
        for (edit, (condition, words)) in [
            (json!({"image": absent}), unpulled),
            (json!({"image": "howdah-lab/postgres:18-absent", "postgres": {"version": 18}}), unpulled),
            (json!({"postgres": {"parameters": {"shared_preload_libraries": "absent"}}}), ("Stalled", "No such file")),
            (pod(json!({"nodeSelector": {"no": "such-node"}})), ("Healthy", "cannot be scheduled")),
            (pod(json!({"containers": [{"name": "extra", "image": absent}]})), unpulled),
        ] {
            shop.edit(edit).await?;
            shop.wait_for_words(condition, words).await?;
            shop.edit(json!({"image": spec["image"], "postgres": null, "podTemplate": null})).await?;
            shop.wait_changed().await?;
            writer.wait_for_writes().await?;
        }
        writer.stop().await?.ensure_nothing_lost().await
    });
}

#[test]
fn volumes_move_to_another_class_and_shrink_with_each_instance_staying_on_its_node() {
    beside_others(async |test| {
        let mut spec = changes::spec();
        spec["placement"] = json!({"nodes": "Required", "zones": "Required"});
        let shop = test.cluster(spec).await?;
        let (writer, before) =
            (shop.database("rw").await?.start_writing(Style::Reconnecting).await?, shop.record().await?);
        shop.edit(json!({"storage": {"size": "512Mi"}})).await?;
        shop.wait_for("SizeIgnored", true).await?;
        shop.edit(json!({"storage": {"className": "ext4", "allowShrink": true}})).await?;
        assert_eq!(shop.wait_changed().await?.epoch, before.epoch + 1);
        shop.ensure_as_specified().await?;
        shop.wait_for("FaultTolerant", true).await?;
        writer.stop().await?.ensure_nothing_lost().await
    });
}

#[test]
fn a_hibernating_cluster_archives_its_last_commit_and_wakes_with_all() {
    beside_others(async |test| {
        let namespace = test.namespace().await?;
        let mut spec = changes::spec();
        spec["backup"] = json!({"repository": Repository::plain(&namespace)?.install(&namespace).await?});
        let shop = namespace.apply_cluster("shop", spec).await?;
        shop.first_backup().await?;
        shop.wait_changed().await?;
        let ledger = shop.database("rw").await?.start_writing(Style::Reconnecting).await?.stop().await?;
        let segment = shop.app_psql("CREATE TABLE last (); SELECT pg_walfile_name(pg_current_wal_lsn())").await?;

        shop.begin(Change::Hibernate).await?;
        shop.wait_for("Reconciling", false).await?;
        assert_eq!(namespace.api.list(Kind::POD, "howdah.dev/instance").await?.len(), 0);
        assert!(shop.objects(Kind::CRON_JOB).await?.iter().all(|it| it["spec"]["suspend"] == true));
        shop.wait_for_object(&segment).await?;

        shop.begin(Change::Hibernate).await?;
        shop.wait_changed().await?;
        ledger.ensure_nothing_lost().await
    });
}

#[test]
fn howdah_is_upgraded_and_rolled_back_with_no_restart_and_no_dropped_connection() {
    alone(async |test| {
        let (shop, pinned) =
            tokio::try_join!(test.cluster(json!({})), test.cluster(json!({"instances": 1, "agentUpdates": "Pinned"})))?;
        let (old, new) = (test.lab.installed_image().await?, test.lab.twin_image().await?);
        let started = shop.ask_all(STARTED).await?;
        let writer = shop.database("rw").await?.start_writing(Style::OneSession).await?;
        let agents = async |cluster: &Cluster| -> Result<Vec<String>> {
            let pods = cluster.objects(Kind::POD).await?;
            Ok(pods.iter().map(|pod| pod.text("/status/initContainerStatuses/1/image").to_owned()).collect())
        };
        let upgraded = async {
            test.lab.install(&new).await?;
            shop.wait_for_agents(&new).await?;
            ensure!(agents(&shop).await?.iter().all(|image| image.ends_with(&new)));
            ensure!(agents(&pinned).await?.iter().all(|image| image.ends_with(&old)));
            Ok(())
        };
        upgraded.await.and(test.lab.install(&old).await)?;
        shop.wait_for_agents(&old).await?;
        assert_eq!(shop.ask_all(STARTED).await?, started);
        let ledger = writer.stop().await?;
        assert_eq!(ledger.history.errors().next(), None);
        ledger.ensure_nothing_lost().await
    });
}

async fn drain(lab: &Lab, node: Host) -> Result<()> {
    let drain = format!("drain {node} --pod-selector howdah.dev/instance --delete-emptydir-data --timeout 170s");
    lab.kubectl().words(&drain).deadline(std::time::Duration::from_secs(PATIENCE_SECONDS)).done().await
}

/// The lab's volumes stay on their nodes, so a node is replaced by deleting its claim while it is drained.
#[test]
fn every_node_is_drained_and_replaced_in_turn_under_load() {
    alone(async |test| {
        let strict_pair = json!({"instances": 2, "durability": "Strict"});
        // Otherwise a new volume would be made beside another instance's, and that node could not be drained.
        let apart = json!({"placement": {"nodes": "Required"}});
        let (three, pair) = tokio::try_join!(test.cluster(apart), test.cluster(strict_pair))?;
        let single = test.cluster(json!({"instances": 1})).await?;
        let mut writers = Vec::new();
        for cluster in [&three, &pair, &single] {
            writers.push(cluster.database("rw").await?.start_writing(Style::Reconnecting).await?);
        }
        for node in Host::NODES {
            let replaced = async {
                drain(&test.lab, node).await?;
                let status = until("an instance to wait for its node", PATIENCE_SECONDS, || async {
                    let status = three.resource().await?["status"].take();
                    let is_here = |it: &&serde_json::Value| it["node"] == node.to_string();
                    ensure!(status.items("/instances").iter().filter(is_here).all(|it| it["phase"] == "Pending"));
                    Ok(status)
                });
                for instance in status.await?.items("/instances").iter().filter(|it| it["node"] == node.to_string()) {
                    let other = node.others().find(|it| *it != Host::CONTROL_PLANE).unwrap_or(node);
                    let second =
                        format!("drain {other} --dry-run=server --delete-emptydir-data --timeout 2s --pod-selector");
                    let second = test.lab.kubectl().words(&second).arg("howdah.dev/instance");
                    ensure!(!second.succeeds().await, "a second node could be drained");
                    three.api().delete(Kind::CLAIM, instance.text("/name")).await?;
                }
                writers[0].wait_for_writes().await?;
                writers[1].wait_for_writes().await
            };
            replaced.await.and(test.lab.kubectl().words(&format!("uncordon {node}")).done().await)?;
            tokio::try_join!(three.wait_changed(), pair.wait_changed(), single.wait_changed())?;
        }
        for writer in writers {
            writer.stop().await?.ensure_nothing_lost().await?;
        }
        Ok(())
    });
}

#[test]
fn a_volume_for_wal_is_added_survives_the_loss_of_its_claim_and_is_removed() {
    beside_others(async |test| {
        let mut spec = changes::spec();
        spec["instances"] = json!(2);
        let shop = test.cluster(spec).await?;
        let writer = shop.database("rw").await?.start_writing(Style::Reconnecting).await?;
        shop.begin(Change::Wal).await?;
        let before = shop.wait_changed().await?;
        shop.ensure_as_specified().await?;

        let standby = before.standbys()[0];
        shop.api().delete(Kind::CLAIM, &format!("{}-wal", standby.instance)).await?;
        until("the standby to vote as another member", PATIENCE_SECONDS, || async {
            let record = shop.record().await?;
            ensure!(record.voters.len() == 2 && !record.voters.contains(standby), "{record:?}");
            Ok(())
        })
        .await?;
        shop.wait_changed().await?;
        shop.ensure_as_specified().await?;
        shop.begin(Change::Wal).await?;
        shop.wait_changed().await?;
        shop.ensure_as_specified().await?;
        writer.stop().await?.ensure_nothing_lost().await
    });
}
