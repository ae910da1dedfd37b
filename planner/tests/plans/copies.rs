//! The check that every restore passes, and restores into a new cluster.

use howdah_crds::status::Phase;
use howdah_planner::model::kind::Kind::*;
use howdah_planner::render::without_cluster;
use howdah_quorum::MemberId;
use serde_json::json;

use crate::restores::{ask, find_target, in_place, run};
use crate::world::{NOTHING, World, member};

#[test]
fn what_cannot_work_is_refused_before_anything_is_touched() {
    let into = |overrides| json!({"into": "copy", "overrides": overrides});
    let start = World::backed_up();
    let cases = [
        (json!({"into": "copy", "target": {"restorePoint": null, "time": "2029-12-31 23:30 CST"}}), "spec.target.time"),
        (json!({"into": "taken"}), "exists already"),
        (json!({"into": "kept"}), "left volumes behind"),
        (into(json!({"storage": {"sise": "1Gi"}})), "no field spec.storage.sise"),
        (into(json!({"instances": "two"})), "spec.instances"),
        (into(json!({"durability": "Strict"})), "spec.durability"),
        (into(json!({"bootstrap": {"initdb": {}}})), "spec.bootstrap"),
        (into(json!({"podTemplate": {"spec": {"hostPID": true}}})), "hostPID"),
        (into(json!({})), "needs 11Gi, and a volume has 10Gi"),
        (in_place(&start), "needs 11Gi"),
    ];
    for (fields, words) in cases {
        let mut world = start.clone();
        world.add(PostgresCluster, "taken", json!({}));
        world.snapshot.names_with_volumes.insert("kept".into());
        ask(&mut world, "undo", fields);
        let mut writes = world.settle();
        if words.starts_with("needs") {
            find_target(&mut world, "undo", 11 << 30);
            writes.extend(world.settle());
        }
        world.expect_phase(PostgresRestore, "undo", "Failed", words);
        writes.retain(|write| !write.contains("undo"));
        // The claims note a restore in place that has failed.
        let noted = [1, 2, 3].map(|ordinal| format!("patch PersistentVolumeClaim shop-{ordinal}"));
        let is_in_place = world.get(PostgresRestore, "undo")["spec"]["inPlace"].is_object();
        assert_eq!(writes, if is_in_place { &noted[..] } else { &[] });
    }
}

#[test]
fn a_copy_is_made_once_and_reports_for_itself() {
    let mut source = World::backed_up();
    source.edit_spec(json!({"onDelete": {"backups": "Delete"}, "backup": {"repository": {"credentialsSecret": null}}}));
    ask(&mut source, "undo", json!({"into": "copy", "overrides": {"storage": {"size": "20Gi"}}}));
    source.snapshot.answers.clear();
    source.settle();
    find_target(&mut source, "undo", 11 << 30);
    assert_eq!(source.settle(), ["create PostgresCluster copy"]);
    let made = source.get(PostgresCluster, "copy");
    let spec = &made["spec"];
    assert!(made["metadata"]["ownerReferences"].is_null() && spec["backup"].is_null() && spec["onDelete"].is_null());
    let restore = &spec["bootstrap"]["restore"];
    let seen = json!([
        spec["instances"],
        spec["image"],
        spec["serviceAccount"]["name"],
        restore["fromBackup"],
        restore["incarnation"]
    ]);
    assert_eq!(seen, json!([1, "postgres:18", "shop", "b1", source.snapshot.status.incarnation]));

    // The tests' cluster is always called shop, so here it plays the copy.
    let mut copy = World::new(spec.clone());
    copy.snapshot.made_by = made["metadata"]["annotations"]["howdah.dev/restore"].as_str().map(str::to_owned);
    copy.snapshot.objects.insert(PostgresRestore.named("undo"), source.get(PostgresRestore, "undo").clone());
    copy.edit(PostgresRestore, "undo", json!({"spec": {"cluster": "other", "into": "shop"}}));
    copy.settle();
    copy.start(1);
    copy.settle();
    copy.expect_phase(PostgresRestore, "undo", "Restoring", "shop-1");
    let gone = |name| without_cluster(&copy.snapshot.objects, name, "It is gone.", copy.snapshot.now).background.len();
    assert_eq!([gone("other"), gone("shop")], [0, 1]);
    let answer = copy.answer(1);
    (answer.member, answer.has_data, answer.phase) = (Some(MemberId(1)), true, Phase::Serving);
    copy.publish(&copy.record().unwrap().founded(member(1), "7001".into()));
    run(&mut copy, false);
    copy.expect_phase(PostgresRestore, "undo", "Succeeded", "");
    assert_eq!(copy.settle(), NOTHING);

    ask(&mut source, "undo", json!({"into": "copy"}));
    source.settle();
    source.expect_phase(PostgresRestore, "undo", "Failed", "exists already");
}
