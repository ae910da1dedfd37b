use howdah_crds::status::ConditionType::{Reconciling, Stalled};
use howdah_crds::status::Phase;
use howdah_planner::model::kind::Kind::*;
use serde_json::json;

use crate::world::{NOTHING, World};

fn delete_claim(world: &mut World, ordinal: u64) {
    let deleted = json!({"metadata": {"deletionTimestamp": "2030-01-01T00:00:00Z"}});
    world.edit(PersistentVolumeClaim, &format!("shop-{ordinal}"), deleted);
}

#[test]
fn initdb_waits_for_every_bound_volume_to_answer() {
    let mut world = World::started(3);
    let answer = world.silence(2);
    assert_eq!(world.settle(), NOTHING);
    world.snapshot.answers.insert("shop-2".into(), answer);
    assert_eq!(world.settle(), ["create ConfigMap shop-leadership"]);
    assert_eq!(world.record().unwrap().founder, Some("shop-1".into()));
}

#[test]
fn a_deleted_claim_is_released_and_made_anew_only_once_it_is_gone() {
    for ordinal in [1, 2] {
        let mut world = World::healthy(3);
        delete_claim(&mut world, ordinal);
        assert_eq!(world.settle(), [format!("delete Pod shop-{ordinal}-0")]);
        world.remove(PersistentVolumeClaim, &format!("shop-{ordinal}"));
        assert_eq!(world.settle(), [format!("create PersistentVolumeClaim shop-{ordinal}")]);
    }
}

#[test]
fn the_primary_keeps_its_volume_until_a_read_quorum_can_take_over() {
    let mut world = World::healthy(3);
    world.answer(3).phase = Phase::Detached;
    delete_claim(&mut world, 1);
    assert_eq!(world.settle(), NOTHING);
    world.expect(Reconciling, "True Repairing", "shop-1-0 keeps it");
}

#[test]
fn when_every_claim_is_deleted_one_standby_goes_first() {
    let mut world = World::healthy(3);
    (1..=3).for_each(|ordinal| delete_claim(&mut world, ordinal));
    assert_eq!(world.settle(), ["delete Pod shop-2-0"]);
}

#[test]
fn a_standby_that_an_election_needs_keeps_its_volume() {
    let mut world = World::healthy(3);
    world.silence(1);
    (2..=3).for_each(|ordinal| world.answer(ordinal).phase = Phase::Detached);
    delete_claim(&mut world, 2);
    assert_eq!(world.settle(), NOTHING);
}

#[test]
fn the_last_copy_is_never_released() {
    let mut world = World::healthy(1);
    delete_claim(&mut world, 1);
    assert_eq!(world.settle(), NOTHING);
    world.expect(Stalled, "True LastCopy", "shop-1-0");
}

#[test]
fn correcting_the_spec_does_not_release_the_last_copy_either() {
    let mut world = World::healthy(1);
    world.answer(1).phase = Phase::Opening;
    world.snapshot.status.established = false;
    delete_claim(&mut world, 1);
    world.edit_spec(json!({"image": "postgres:18.1"}));
    assert_eq!(world.settle(), ["reset StatefulSet shop-1"]);
}

#[test]
fn a_cluster_that_lost_all_its_data_is_not_founded_again() {
    let mut world = World::healthy(3);
    (1..=3).for_each(|ordinal| world.start(ordinal));
    world.settle();
    world.expect(Stalled, "True DataLost", "");
    world.remove(ConfigMap, "shop-leadership");
    world.settle();
    assert_eq!(world.record(), None);
    world.expect(Stalled, "True DataLost", "");
}

#[test]
fn a_recreated_cluster_adopts_all_its_volumes_before_it_gives_any_up() {
    let mut world = World::healthy(5);
    let (answers, app) = (world.snapshot.answers.clone(), world.snapshot.secret("shop-app".into()));
    world.recreate();
    world.edit_spec(json!({"instances": 3}));
    world.settle();
    assert_eq!(world.names(StatefulSet).len(), 5);
    assert_eq!(world.record(), None);
    world.snapshot.answers = answers;
    world.settle();
    assert_eq!(world.snapshot.status.system_id.as_deref(), Some("7001"));
    assert_eq!(world.snapshot.secret("shop-app".into()), app);
    assert_eq!(world.names(PersistentVolumeClaim).len(), 5);
}
