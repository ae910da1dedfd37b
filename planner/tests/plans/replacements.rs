use howdah_contract::report::FinalFlush;
use howdah_crds::status::ConditionType::{Healthy, Reconciling, Stalled};
use howdah_crds::status::Phase;
use howdah_planner::model::instance::Instance;
use howdah_planner::model::kind::Kind::*;
use howdah_planner::model::snapshot::{Deletion, Loss};
use howdah_planner::status::events::events;
use howdah_planner::{accept, plan};
use howdah_quorum::{MemberId, VoterSet};
use jiff::SignedDuration;
use serde_json::{Value, json};

use crate::world::{NOTHING, World, member};

const BEGIN: [&str; 2] = ["create PersistentVolumeClaim shop-12", "create StatefulSet shop-12"];
const REMOVE_OLD: [&str; 2] = ["delete StatefulSet shop-2", "delete PersistentVolumeClaim shop-2"];
const REMOVE_NEW: [&str; 2] = ["delete StatefulSet shop-12", "delete PersistentVolumeClaim shop-12"];

type Change = fn(&mut World);

fn vote(world: &mut World, voters: &[u64]) {
    let voter_set = VoterSet::new(voters.iter().copied().map(member).collect(), 2);
    world.publish(&world.record().unwrap().with_voter_set(voter_set));
}

/// The instance's node went down so many minutes ago, and the primary has done without it since.
pub fn lose(world: &mut World, ordinal: u64, minutes: i64) {
    world.silence(ordinal);
    let since = world.snapshot.now - SignedDuration::from_mins(minutes);
    world.snapshot.lost_nodes.insert(format!("node-{ordinal}"), Loss::NotReadySince(since));
    let voters = world.record().unwrap().voter_set.voters;
    vote(world, &voters.iter().map(|voter| voter.id.0).filter(|id| *id != ordinal).collect::<Vec<_>>());
}

/// The instance's node is up, and its agent is in this phase.
fn run(world: &mut World, ordinal: u64, phase: Phase) {
    world.snapshot.lost_nodes.remove(&format!("node-{ordinal}"));
    world.start(ordinal);
    let record = world.record();
    let answer = world.answer(ordinal);
    (answer.member, answer.phase, answer.record) = (Some(MemberId(ordinal)), phase, record);
    answer.has_data = phase != Phase::Cloning;
}

fn lose_primary(world: &mut World) {
    world.silence(1);
    world.answer(3).phase = Phase::Detached;
}

fn pass_minutes(world: &mut World, minutes: i64) {
    world.snapshot.now += SignedDuration::from_mins(minutes);
}

/// The claims and StatefulSets that are made or deleted, until the operator rests.
fn settle(world: &mut World) -> Vec<String> {
    world.settle().into_iter().filter(|write| write.starts_with("create") || write.starts_with("delete")).collect()
}

/// The instances that agents are told of.
fn peers(world: &World) -> String {
    let config: Value =
        serde_json::from_str(world.get(ConfigMap, "shop-config")["data"]["config"].as_str().unwrap()).unwrap();
    let mut ordinals: Vec<u64> =
        config["instances"].as_object().unwrap().keys().map(|name| name["shop-".len()..].parse().unwrap()).collect();
    ordinals.sort_unstable();
    ordinals.iter().map(u64::to_string).collect::<Vec<_>>().join(" ")
}

fn permits(world: &World) -> usize {
    let objects = world.snapshot.objects.values();
    objects.filter(|object| !object["metadata"]["labels"]["howdah.dev/replacing"].is_null()).count()
}

fn overdue() -> World {
    let mut world = World::healthy(3);
    lose(&mut world, 2, 15);
    world
}

fn begun() -> World {
    let mut world = overdue();
    assert_eq!(settle(&mut world), BEGIN);
    world.unschedule(12);
    world
}

fn cloning() -> World {
    let mut world = begun();
    run(&mut world, 12, Phase::Cloning);
    assert_eq!(settle(&mut world), NOTHING);
    world
}

fn voting() -> World {
    let mut world = cloning();
    run(&mut world, 12, Phase::Streaming);
    vote(&mut world, &[1, 3, 12]);
    world
}

#[test]
fn the_old_volume_is_kept_until_the_new_instance_votes() {
    let mut world = begun();
    assert_eq!((peers(&world).as_str(), permits(&world)), ("1 2 3", 1));
    for phase in [Phase::Cloning, Phase::Streaming] {
        run(&mut world, 12, phase);
        assert_eq!(settle(&mut world), NOTHING);
        assert_eq!(peers(&world), "1 3 12");
        world.expect(Reconciling, "True Repairing", "shop-12 is replacing shop-2");
    }
    assert_eq!(world.snapshot.status.instances[2].replaces.as_deref(), Some("shop-2"));
    vote(&mut world, &[1, 3, 12]);
    assert_eq!(settle(&mut world), REMOVE_OLD);
    world.expect(Healthy, "True AllInstancesReady", "");
    world.expect(Reconciling, "False Settled", "");
    assert_eq!((world.snapshot.status.instances.len(), permits(&world)), (3, 0));

    lose(&mut world, 12, 15);
    assert_eq!(settle(&mut world), ["create PersistentVolumeClaim shop-22", "create StatefulSet shop-22"]);
}

#[test]
fn a_new_claim_is_as_large_as_one_that_was_expanded() {
    let mut world = overdue();
    world.edit(PersistentVolumeClaim, "shop-1", json!({"spec": {"resources": {"requests": {"storage": "25Gi"}}}}));
    assert_eq!(settle(&mut world), BEGIN);
    assert_eq!(world.get(PersistentVolumeClaim, "shop-12")["spec"]["resources"]["requests"]["storage"], "25Gi");
}

#[test]
fn a_clone_that_fails_gives_way_to_the_old_instance() {
    let mut world = cloning();
    world.answer(12).problem = Some(howdah_contract::report::Problem::default());
    world.settle();
    assert_eq!((peers(&world).as_str(), permits(&world)), ("1 3 12", 1));
    run(&mut world, 2, Phase::Detached);
    assert_eq!(settle(&mut world), NOTHING);
    assert_eq!((peers(&world).as_str(), permits(&world)), ("1 2 3", 0));
}

#[test]
fn a_replacement_does_not_begin_and_the_status_says_why() {
    let cases: [(Change, &str); 8] = [
        (|world| pass_minutes(world, -1), "shop-2 will be replaced at 2030-01-01T00:00:00Z"),
        (|world| world.edit_spec(json!({"failover": {"replaceAfter": "never"}})), "replaceAfter is never"),
        (|world| vote(world, &[1, 2, 3]), "lists it as a voter"),
        (lose_primary, "no primary to copy"),
        (|world| world.publish(&world.record().unwrap().opened()), "no primary to copy"),
        (|world| world.snapshot.replacement_permits_taken = 3, "3 replacements are under way"),
        (|world| world.snapshot.lost_nodes.clear(), "shop-2 does not answer"),
        (
            |world| drop(world.snapshot.answers.insert("shop-2".into(), world.snapshot.answers["shop-3"].clone())),
            "catching up",
        ),
    ];
    for (change, words) in cases {
        let mut world = overdue();
        change(&mut world);
        assert_eq!(settle(&mut world), NOTHING, "{words}");
        world.expect(Reconciling, "True Repairing", words);
    }
}

#[test]
fn a_lost_primary_is_never_replaced() {
    for instances in [1, 3] {
        let mut world = World::healthy(instances);
        world.silence(1);
        world.snapshot.lost_nodes.insert("node-1".into(), Loss::NotReadySince(world.snapshot.now));
        pass_minutes(&mut world, 600);
        assert_eq!(settle(&mut world), NOTHING);
        world.expect(Reconciling, "True Repairing", "lists it as a voter");
    }
}

#[test]
fn a_cluster_replaces_one_instance_at_a_time() {
    let mut world = World::healthy(5);
    lose(&mut world, 2, 15);
    lose(&mut world, 4, 15);
    assert_eq!(settle(&mut world), BEGIN);
    world.expect(Reconciling, "True Repairing", "shop-4 waits for this cluster's other replacement");
}

#[test]
fn the_timer_outlasts_the_node_and_its_pod() {
    let mut world = World::healthy(3);
    let before = world.snapshot.status.clone();
    lose(&mut world, 2, 10);
    world.settle();
    assert!(events(&before, &world.snapshot.status).iter().any(|it| it.note == "shop-2 has lost its node node-2."));
    world.snapshot.lost_nodes.insert("node-2".into(), Loss::Deleted);
    world.unschedule(2);
    pass_minutes(&mut world, 4);
    assert_eq!(settle(&mut world), NOTHING);
    world.expect(Stalled, "False NotStalled", "");
    pass_minutes(&mut world, 1);
    assert_eq!(settle(&mut world), BEGIN);
}

#[test]
fn a_name_that_is_taken_stalls_the_replacement() {
    let mut world = overdue();
    world.snapshot.objects.insert(StatefulSet.named("shop-12"), json!({"metadata": {"name": "shop-12"}}));
    assert_eq!(settle(&mut world), NOTHING);
    world.expect(Stalled, "True NameTaken", "StatefulSet shop-12");
}

#[test]
fn a_replacement_with_nowhere_to_go_frees_its_permit_and_clones_only_with_another() {
    let mut world = begun();
    pass_minutes(&mut world, 2);
    assert_eq!((settle(&mut world).len(), permits(&world)), (0, 0));
    world.expect(Stalled, "True Unschedulable", "shop-12 cannot be scheduled");
    run(&mut world, 12, Phase::Cloning);
    for (taken, expected) in [(3, ("1 2 3", 0)), (2, ("1 3 12", 1))] {
        world.snapshot.replacement_permits_taken = taken;
        assert_eq!(settle(&mut world), NOTHING);
        assert_eq!((peers(&world).as_str(), permits(&world)), expected);
    }
}

#[test]
fn whatever_happens_midway_no_volume_goes_before_its_replacement_votes() {
    let old_returns: Change = |world| run(world, 2, Phase::Detached);
    let never: Change = |world| world.edit_spec(json!({"failover": {"replaceAfter": "never"}}));
    let old_votes: Change = |world| {
        run(world, 2, Phase::Streaming);
        vote(world, &[1, 2, 3]);
    };
    let old_votes_too: Change = |world| vote(world, &[1, 2, 3, 12]);
    let time_passes: Change = |world| {
        world.settle();
        pass_minutes(world, 2);
    };
    // The stage and what happens then; what is deleted, whom agents are told of, and the permits still held.
    type Case<'a> = (fn() -> World, &'a [Change], &'a [&'a str], &'a str, usize);
    let cases: [Case; 15] = [
        (begun, &[old_returns], &REMOVE_NEW, "1 2 3", 0),
        (begun, &[never], &REMOVE_NEW, "1 2 3", 0),
        (cloning, &[never], &[], "1 3 12", 1),
        (cloning, &[old_returns], &[], "1 3 12", 1),
        (cloning, &[old_votes], &REMOVE_NEW, "1 2 3", 0),
        (cloning, &[old_votes, lose_primary], &[], "1 2 3", 0),
        (cloning, &[lose_primary], &[], "1 3 12", 1),
        (cloning, &[lose_primary, time_passes], &[], "1 2 3", 0),
        (cloning, &[lose_primary, old_returns], &[], "1 2 3", 0),
        (cloning, &[|world| lose(world, 12, 1)], &[], "1 2 3", 0),
        (voting, &[old_returns], &REMOVE_OLD, "1 3 12", 0),
        (voting, &[lose_primary], &[], "1 3 12", 0),
        (voting, &[|world| drop(world.silence(12))], &[], "1 3 12", 0),
        (voting, &[old_votes_too], &[], "1 2 3 12", 1),
        (voting, &[old_votes_too, lose_primary], &[], "1 2 3 12", 0),
    ];
    for (number, (stage, changes, deleted, told, held)) in cases.into_iter().enumerate() {
        let mut world = stage();
        changes.iter().for_each(|change| change(&mut world));
        assert_eq!(settle(&mut world), deleted, "case {number}");
        assert_eq!((peers(&world).as_str(), permits(&world)), (told, held), "case {number}");
        assert_eq!(world.config().leaving.contains("shop-2"), number == 13, "case {number}");
    }
}

#[test]
fn a_replacement_that_is_lost_too_makes_way_for_another() {
    let mut world = cloning();
    lose(&mut world, 12, 15);
    let next = ["create PersistentVolumeClaim shop-22", "create StatefulSet shop-22"];
    assert_eq!(settle(&mut world), [REMOVE_NEW, next].concat());
}

#[test]
fn a_volume_goes_only_after_agents_are_told_to_ignore_it() {
    let mut world = cloning();
    run(&mut world, 2, Phase::Streaming);
    vote(&mut world, &[1, 2, 3]);
    assert!(world.pass().iter().all(|write| write.starts_with("patch")));
    assert_eq!(peers(&world), "1 2 3");
}

#[test]
fn an_operator_that_dies_between_two_writes_is_carried_on_by_the_next() {
    let mut world = overdue();
    world.pass();
    world.remove(StatefulSet, "shop-12");
    assert_eq!((settle(&mut world), permits(&world)), (vec!["create StatefulSet shop-12".to_owned()], 0));
    run(&mut world, 12, Phase::Cloning);
    let verdict = accept(&world.snapshot, &world.environment);
    assert_eq!(plan(&world.snapshot, verdict.view.as_ref()).with_permit.len(), 1);

    let mut world = voting();
    world.remove(StatefulSet, "shop-2");
    assert_eq!(settle(&mut world), REMOVE_OLD[1..]);
}

#[test]
fn what_lingers_of_a_replaced_instance_is_left_alone_and_its_successor_is_repaired_and_adopted() {
    let mut world = voting();
    let mut claim = world.get(PersistentVolumeClaim, "shop-2").clone();
    assert_eq!(settle(&mut world), REMOVE_OLD);
    claim["metadata"]["deletionTimestamp"] = json!(world.snapshot.now);
    world.snapshot.objects.insert(PersistentVolumeClaim.named("shop-2"), claim);
    assert_eq!(world.settle(), NOTHING);

    world.remove(StatefulSet, "shop-12");
    world.remove(PersistentVolumeClaim, "shop-12");
    assert_eq!(settle(&mut world), BEGIN);

    world.recreate();
    let mut sets = settle(&mut world);
    sets.retain(|write| write.contains("StatefulSet") || write.contains("PersistentVolumeClaim"));
    assert_eq!(sets, ["shop-1", "shop-12", "shop-3"].map(|name| format!("create StatefulSet {name}")));
}

#[test]
fn a_lost_record_is_not_rebuilt_without_the_word_of_both_instances() {
    let mut world = voting();
    world.remove(ConfigMap, "shop-leadership");
    assert_eq!(settle(&mut world), NOTHING);
    assert_eq!(peers(&world), "1 2 3 12");
    world.expect(Reconciling, "True Repairing", "whether there is data on shop-2.");
}

#[test]
fn the_last_instance_is_copied_after_a_forced_promotion_though_it_admits_no_client() {
    let mut world = World::healthy(3);
    lose(&mut world, 2, 15);
    world.silence(1);
    let forced = world.record().unwrap().forced_to(VoterSet::alone(member(3)), None).won_by(member(3));
    world.publish(&forced);
    run(&mut world, 3, Phase::Opening);
    assert_eq!(settle(&mut world), BEGIN);
    world.expect(howdah_crds::status::ConditionType::Ready, "False TooFewStandbys", "lower spec.failover.replaceAfter");
    run(&mut world, 12, Phase::Waiting);
    world.answer(12).has_data = false;
    pass_minutes(&mut world, 5);
    world.settle();
    assert_eq!((permits(&world), peers(&world).as_str()), (1, "1 3 12"));
}

#[test]
fn a_cluster_that_hibernates_gives_its_permit_back() {
    let mut world = World::healthy(3);
    lose(&mut world, 2, 15);
    assert_eq!(settle(&mut world), BEGIN);
    let has_permit = |world: &World| Instance::of(&world.snapshot, 12).has_permit();
    assert!(has_permit(&world));
    world.edit_spec(json!({"hibernate": true}));
    world.settle();
    assert!(!has_permit(&world));
}

#[test]
fn an_instance_that_is_fenced_while_it_is_replaced_keeps_its_volume() {
    let mut world = World::healthy(3);
    lose(&mut world, 2, 15);
    assert_eq!(settle(&mut world), BEGIN);
    let fence = |value: Value| json!({"metadata": {"annotations": {"fence.howdah.dev/shop-2": value}}});
    world.edit(ConfigMap, "shop-leadership", fence("true".into()));
    run(&mut world, 12, Phase::Streaming);
    world.settle();
    vote(&mut world, &[1, 12, 3]);
    assert_eq!(settle(&mut world), NOTHING);
    world.edit(ConfigMap, "shop-leadership", fence(Value::Null));
    assert_eq!(settle(&mut world), REMOVE_OLD);
}

#[test]
fn the_volume_of_an_instance_that_a_forced_election_did_without_is_kept_for_a_month() {
    let mut world = overdue();
    let mut record = world.record().unwrap();
    record.forced = Some(record.epoch);
    world.publish(&record);
    assert_eq!(settle(&mut world), BEGIN);
    run(&mut world, 12, Phase::Streaming);
    vote(&mut world, &[1, 3, 12]);
    assert_eq!(settle(&mut world), ["delete StatefulSet shop-2"]);
    let mut deleted = world.clone();
    deleted.edit_spec(json!({"backup": {"repository": {"url": "s3://b/shop"}}, "onDelete": {"volumes": "Delete"}}));
    deleted.settle();
    deleted.snapshot.deletion = Some(Deletion::Alone);
    deleted.settle();
    let flushed = deleted.config().final_flush.map(|id| FinalFlush { id, done: true });
    deleted.snapshot.answers.values_mut().for_each(|answer| answer.final_flush = flushed.clone());
    deleted.settle();
    assert_eq!(deleted.names(PersistentVolumeClaim), ["shop-2"]);
    pass_minutes(&mut world, 29 * 24 * 60);
    assert_eq!(settle(&mut world), NOTHING);
    pass_minutes(&mut world, 24 * 60);
    assert_eq!(settle(&mut world), ["delete PersistentVolumeClaim shop-2"]);
}
