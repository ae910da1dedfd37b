//! `spec.replicaOf`.

use howdah_contract::repository::Bootstrap;
use howdah_crds::status::ConditionType::{BackedUp, Healthy, Ready, Replica, Stalled};
use howdah_planner::model::kind::Kind::{ConfigMap, CronJob, PersistentVolumeClaim};
use howdah_planner::model::snapshot::Deletion;
use howdah_quorum::{Record, Timeline};
use serde_json::json;

use crate::world::World;

fn record(world: &mut World, is_replica: bool) {
    let replica = is_replica.then_some(howdah_quorum::Replica { own: Timeline(1), ending: false });
    let mut record: Record = world.record().unwrap();
    record = record.with_voter_set(record.voter_set.clone());
    record.replica = replica;
    world.publish(&record);
    world.settle();
}

#[test]
fn a_new_replica_copies_its_source_whatever_bootstrap_says() {
    let mut world = World::started(1);
    world.edit_spec(json!({"replicaOf": {"connectionSecret": "east"}, "bootstrap": {"initdb": {}}}));
    world.settle();
    assert_eq!(world.config().bootstrap, Bootstrap::Replica);
    assert_eq!(world.readable_secrets("shop"), json!([["east", "shop-passwords"]]));
    world.edit_spec(json!({"replicaOf": {"promote": true}}));
    world.settle();
    assert_eq!(world.config().bootstrap, Bootstrap::Initdb);
}

#[test]
fn a_replica_takes_no_backups_and_only_promote_promotes_it() {
    let mut world = World::backed_up();
    let is_suspended = |world: &World| world.get(CronJob, "shop-backup-daily")["spec"]["suspend"] == true;
    world.edit_spec(json!({"replicaOf": {"connectionSecret": "east"}}));
    world.settle();
    world.expect(Replica, "False Demoting", "still takes writes");
    record(&mut world, true);
    world.expect(Replica, "True Following", "");
    world.expect(Ready, "True Replica", "only reads");
    world.expect(BackedUp, "False Replica", "promoted");
    assert!(is_suspended(&world) && world.config().archive.is_none());

    world.answer(1).source_trouble = Some("the source refuses".to_owned());
    world.settle();
    world.expect(Healthy, "False NotFollowing", "the source refuses.");
    world.answer(1).source_trouble = None;
    world.edit_spec(json!({"replicaOf": null}));
    world.settle();
    world.expect(Stalled, "True EditNotApplied", "only promote: true");
    assert!(world.config().replica.is_some_and(|replica| !replica.promote));
    let mut unrecorded = world.clone();
    unrecorded.remove(ConfigMap, "shop-leadership");
    unrecorded.silence(2);
    unrecorded.settle();
    unrecorded.expect(Stalled, "True EditNotApplied", "only promote: true");

    world.edit_spec(json!({"replicaOf": {"promote": true}}));
    world.settle();
    world.expect(Healthy, "False Changing", "promotion");
    record(&mut world, false);
    world.expect(Replica, "False Promoted", "can be removed");
    assert!(!is_suspended(&world) && world.config().archive.is_some());
}

#[test]
fn a_deleted_replica_keeps_its_volumes_unless_it_follows_its_source() {
    for (trouble, left) in [(None, 0), (Some("this may be the only copy of 3 commits"), 3)] {
        let mut world = World::backed_up();
        world.edit_spec(json!({"replicaOf": {"connectionSecret": "east"}, "onDelete": {"volumes": "Delete"}}));
        record(&mut world, true);
        world.answer(1).source_trouble = trouble.map(str::to_owned);
        world.snapshot.deletion = Some(Deletion::Alone);
        world.settle();
        assert_eq!((world.names(PersistentVolumeClaim).len(), world.snapshot.has_finalizer), (left, false));
    }
}
