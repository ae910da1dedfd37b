//! Volumes that come back under new claims.

use howdah_crds::status::ConditionType::{Ready, Stalled};
use howdah_crds::status::Phase;
use howdah_planner::model::answer::Answer;
use howdah_planner::model::kind::Kind::*;
use howdah_quorum::{MemberId, Record, Returned};
use serde_json::json;

use crate::world::{World, empty_answer, member};

/// The agent has started the copy of a voter's volume as a standby.
fn bring_back(world: &mut World, ordinal: u64, record: &Record) {
    let answer = Answer {
        member: Some(MemberId(100 + ordinal)),
        returned: Some(Returned { former: Some(MemberId(ordinal)) }),
        has_data: true,
        record: Some(record.clone()),
        phase: Phase::Detached,
        ..empty_answer()
    };
    world.snapshot.answers.insert(format!("shop-{ordinal}"), answer);
}

fn offers_force(world: &World) -> bool {
    world.snapshot.status.condition(Ready).unwrap().message.contains("accept-data-loss")
}

#[test]
fn no_force_is_offered_while_a_volume_has_yet_to_say_what_it_holds() {
    for instances in [1, 3] {
        let mut world = World::healthy(instances);
        let record = world.record().unwrap();
        (1..=instances).for_each(|ordinal| bring_back(&mut world, ordinal, &record));
        world.answer(instances).phase = Phase::Waiting;
        world.settle();
        world.expect(Ready, "False VolumesReturned", &format!("there may be later commits on shop-{instances}"));
        assert!(!offers_force(&world));
        world.answer(instances).phase = Phase::Detached;
        world.settle();
        world.expect(Ready, "False VolumesReturned", "about to be elected");
    }
}

#[test]
fn one_standbys_volume_is_too_little_to_know_and_the_remedy_names_it() {
    let mut world = World::healthy(3);
    let record = world.record().unwrap();
    bring_back(&mut world, 3, &record);
    for (ordinal, has_data) in [(1, true), (2, false)] {
        let answer = world.answer(ordinal);
        (answer.member, answer.has_data, answer.phase) = (Some(MemberId(50 + ordinal)), has_data, Phase::Cloning);
    }
    world.settle();
    world.expect(Ready, "False NoReadQuorum", "The data on shop-3 has come back");
    world.expect(Ready, "False NoReadQuorum", "accept-data-loss=shop-3@1");
}

#[test]
fn volumes_that_are_bound_after_the_cluster_was_applied_displace_its_record() {
    let mut world = World::healthy(3);
    let theirs = Record::new("theirs".into(), "shop-1".into()).founded(member(1), "9".into());
    (1..=3).for_each(|ordinal| bring_back(&mut world, ordinal, &theirs));
    world.settle();
    assert_eq!(world.record().unwrap().incarnation, theirs.incarnation);
}

#[test]
fn a_claim_made_by_hand_is_adopted_with_its_wal_once_it_has_the_label_that_status_names() {
    let mut world = World::new(json!({"instances": 1, "storage": {"wal": {"size": "1Gi"}}}));
    let label = json!({"metadata": {"labels": {"howdah.dev/cluster": "shop"}}});
    for name in ["shop-1", "shop-1-wal"] {
        world.add(PersistentVolumeClaim, name, json!({"spec": {"volumeName": name}}));
    }
    for name in ["shop-1", "shop-1-wal"] {
        world.settle();
        world.expect(Stalled, "True NameTaken", name);
        world.expect(Stalled, "True NameTaken", "howdah.dev/cluster=shop`");
        world.edit(PersistentVolumeClaim, name, label.clone());
    }
    world.settle();
    assert!(world.get(StatefulSet, "shop-1").to_string().contains("shop-1-wal"));
}
