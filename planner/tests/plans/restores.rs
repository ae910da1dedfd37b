//! Restores in place.

use howdah_contract::job::Task;
use howdah_contract::report::{Problem, ProblemKind};
use howdah_contract::repository::{Bootstrap, Target};
use howdah_crds::backup_status::Stage;
use howdah_crds::status::ConditionType::{Healthy, Ready, Stalled};
use howdah_crds::status::Phase;
use howdah_planner::model::kind::Kind::*;
use howdah_quorum::{MemberId, VoterSet};
use serde_json::{Value, json};

use crate::stage::job_config;
use crate::world::{World, member, merge_patch};

pub fn ask(world: &mut World, name: &str, fields: Value) {
    let mut spec = json!({"cluster": "shop", "target": {"restorePoint": "$(HOWDAH_CLUSTER)"}});
    merge_patch(&mut spec, &fields);
    world.add(PostgresRestore, name, json!({"spec": spec}));
    world.wait(1);
}

pub fn in_place(world: &World) -> Value {
    json!({"inPlace": {"incarnation": world.snapshot.status.incarnation}})
}

/// Plays the Job that checks the restore.
pub fn find_target(world: &mut World, name: &str, needed_bytes: u64) {
    let job = world.job_of(PostgresRestore, name).unwrap();
    let Task::PlanRestore { goal, incarnation, .. } = job_config(world.get(Job, &job)).task else { panic!() };
    assert_eq!(goal.target, Target::RestorePoint("$(HOWDAH_CLUSTER)".into()));
    let plan = json!({"incarnation": incarnation, "backup": "b1", "postgresVersion": 18, "neededBytes": needed_bytes});
    world.edit(PostgresRestore, name, json!({"status": {"plan": plan}}));
    world.end_job(&job, "Complete");
}

fn checked(world: &mut World, name: &str) {
    ask(world, name, in_place(world));
    world.settle();
    world.expect_phase(PostgresRestore, name, "Checking", "");
    find_target(world, name, 1 << 30);
}

fn stage(world: &World) -> Option<Stage> {
    Some(world.snapshot.status.restore.as_ref()?.stage)
}

fn ordinals(world: &World, kind: howdah_planner::model::kind::Kind) -> Vec<u64> {
    let mut all: Vec<u64> = world.names(kind).iter().filter_map(|name| name.split('-').nth(1)?.parse().ok()).collect();
    all.sort();
    all
}

/// Plays Kubernetes and the agents for one step. The founder finishes only if it `may_found`.
fn react(world: &mut World, may_found: bool) {
    let (sets, pods) = (ordinals(world, StatefulSet), ordinals(world, Pod));
    let Some(restore) = world.snapshot.status.restore.clone() else { return };
    let is_new = |ordinal: &u64| *ordinal > restore.boundary as u64;
    assert!(sets.iter().all(is_new) || !sets.iter().any(is_new), "two incarnations run: {sets:?}");
    for ordinal in pods.iter().filter(|it| !sets.contains(it)) {
        world.remove(Pod, &format!("shop-{ordinal}-0"));
        world.snapshot.answers.remove(&format!("shop-{ordinal}"));
    }
    let claims = ordinals(world, PersistentVolumeClaim);
    for ordinal in sets.iter().filter(|it| is_new(it) && !pods.contains(it) && claims.contains(it)) {
        world.start(*ordinal);
    }
    // Those that an earlier restore had stopped, and has gone back to.
    for ordinal in sets.iter().filter(|it| !is_new(it) && !pods.contains(it)) {
        world.start(*ordinal);
        let (record, answer) = (world.record(), world.answer(*ordinal));
        (answer.member, answer.has_data, answer.record) = (Some(MemberId(*ordinal)), true, record);
        answer.phase = if *ordinal == 1 { Phase::Serving } else { Phase::Streaming };
    }
    world.flush_finally();
    let Some(record) = world.record().filter(|record| record.founder.is_some()) else { return };
    let Bootstrap::Restore(source) = world.config().bootstrap else { panic!("the founder would run initdb") };
    assert_eq!((source.succeeds, source.goal.backup), (Some(restore.old_incarnation), Some("b1".into())));
    if may_found && sets.len() == world.snapshot.spec.instances as usize && sets == ordinals(world, Pod) {
        for (index, ordinal) in sets.iter().enumerate() {
            let answer = world.answer(*ordinal);
            (answer.member, answer.has_data, answer.ready) = (Some(MemberId(*ordinal)), true, true);
            answer.phase = if index == 0 { Phase::Serving } else { Phase::Streaming };
        }
        let voter_set = VoterSet::new(sets.iter().copied().map(member).collect(), 2);
        world.publish(&record.founded(member(sets[0]), "7001".into()).with_voter_set(voter_set));
    }
}

pub fn run(world: &mut World, may_found: bool) {
    for _ in 0..24 {
        let before = (world.snapshot.objects.clone(), world.snapshot.status.clone());
        world.pass();
        react(world, may_found);
        if (&before.0, &before.1) == (&world.snapshot.objects, &world.snapshot.status) {
            break;
        }
    }
}

#[test]
fn three_guesses_in_place_each_keep_the_last_ones_volumes_for_a_while() {
    let mut world = World::backed_up();
    let password = world.get(Secret, "shop-app")["data"]["password"].clone();
    world.edit(PersistentVolumeClaim, "shop-2", json!({"spec": {"resources": {"requests": {"storage": "20Gi"}}}}));
    let first = in_place(&world);
    for guess in 1..=3 {
        let name = format!("guess-{guess}");
        checked(&mut world, &name);
        run(&mut world, true);
        world.expect_phase(PostgresRestore, &name, "Succeeded", world.snapshot.status.incarnation.as_ref().unwrap());
        world.expect(Healthy, "True AllInstancesReady", "");
        assert_eq!(ordinals(&world, StatefulSet), [1, 2, 3].map(|index| guess * 10 + index));
        assert_eq!(world.get(Service, "shop-rw")["spec"]["selector"]["howdah.dev/instance"], format!("shop-{guess}1"));
        assert_eq!((stage(&world), world.config().bootstrap), (None, Bootstrap::InitdbIfNew));
        world.wait(3600);
    }
    assert_eq!(world.flushes, 3);
    assert_eq!(world.get(Secret, "shop-app")["data"]["password"], password);
    assert_eq!(world.get(PersistentVolumeClaim, "shop-31")["spec"]["resources"]["requests"]["storage"], "20Gi");
    assert_eq!((world.settle(), ordinals(&world, PersistentVolumeClaim).len()), (vec![], 12));

    ask(&mut world, "guess-1", first);
    let noted = [31, 32, 33].map(|ordinal| format!("patch PersistentVolumeClaim shop-{ordinal}"));
    let ended = ["status", "patch"].map(|verb| format!("{verb} PostgresRestore guess-1"));
    assert_eq!(world.settle(), [&ended[..], &noted].concat());
    world.expect_phase(PostgresRestore, "guess-1", "Failed", "Nothing was changed");

    // Without its label, a claim is still not mistaken for a replacement. Without its annotation, it is kept.
    let unmarked = json!({"labels": {"howdah.dev/set-aside": null}, "annotations": {"howdah.dev/delete-at": null}});
    world.edit(PersistentVolumeClaim, "shop-2", json!({"metadata": unmarked}));
    world.wait(21 * 3600 + 60);
    let primary = world.silence(31);
    assert_eq!(world.settle(), ["patch PersistentVolumeClaim shop-2"]);
    world.snapshot.answers.insert("shop-31".into(), primary);
    assert_eq!(world.settle(), ["delete PersistentVolumeClaim shop-1", "delete PersistentVolumeClaim shop-3"]);

    world.recreate();
    world.settle();
    assert_eq!(ordinals(&world, StatefulSet), [31, 32, 33]);
    (31..=33).for_each(|ordinal| world.remove(PersistentVolumeClaim, &format!("shop-{ordinal}")));
    world.recreate();
    world.settle();
    assert!(ordinals(&world, StatefulSet).iter().all(|ordinal| ![2, 11, 12, 13, 21, 22, 23].contains(ordinal)));
}

#[test]
fn a_restore_in_place_survives_the_operators_death_and_its_own_deletion_at_any_write() {
    let mut start = World::healthy(2).with_backups();
    start.edit_spec(json!({"backup": {"schedules": []}}));
    let old_record = start.record();
    checked(&mut start, "undo");
    let (mut returned, mut finished) = (0, 0);
    let mut deaths = Vec::new();
    for _ in 0..24 {
        let before = start.clone();
        for writes in 0..=start.pass().len() {
            let mut world = World { writes_left: Some(writes), ..before.clone() };
            world.pass();
            deaths.push(World { writes_left: None, ..world });
        }
        react(&mut start, true);
        if stage(&start).is_none() {
            break;
        }
    }
    // The restore is perhaps deleted while the operator is away.
    for (writes, deleted) in (0..deaths.len()).flat_map(|writes| [(writes, false), (writes, true)]) {
        let mut world = deaths[writes].clone();
        react(&mut world, true);
        if deleted {
            world.remove(PostgresRestore, "undo");
        }
        for _ in 0..24 {
            let is_idle = stage(&world).is_none();
            if world.pass().is_empty() && is_idle && stage(&world).is_none() {
                break;
            }
            react(&mut world, true);
        }
        let (sets, claims) = (ordinals(&world, StatefulSet), ordinals(&world, PersistentVolumeClaim));
        assert_eq!(stage(&world), None, "death {writes}");
        if world.record() == old_record {
            assert!(deleted && sets == [1, 2] && claims == sets, "death {writes}: {sets:?}, {claims:?}");
            assert_eq!(world.config().bootstrap, Bootstrap::InitdbIfNew);
            returned += 1;
        } else {
            assert_eq!((sets, claims), (vec![11, 12], vec![1, 2, 11, 12]), "death {writes}");
            assert!(
                world.get(PersistentVolumeClaim, "shop-1")["metadata"]["annotations"]["howdah.dev/delete-at"]
                    .is_string()
            );
            finished += usize::from(deleted);
        }
    }
    assert!(returned > 10 && finished > 3, "{returned} returned and {finished} finished");
}

#[test]
fn a_restore_that_fails_goes_back_and_the_next_in_line_has_its_turn() {
    let mut world = World::backed_up();
    let (record, incarnation) = (world.record(), world.snapshot.status.incarnation.clone());
    for name in ["one", "two", "three"] {
        let fields = in_place(&world);
        ask(&mut world, name, fields);
    }
    world.settle();
    ["one", "two", "three"].into_iter().for_each(|name| find_target(&mut world, name, 1));
    run(&mut world, false);
    world.expect(Ready, "False Restoring", "one");
    world.expect(Stalled, "False NotStalled", "");
    world.expect_phase(PostgresRestore, "one", "Restoring", "delete this PostgresRestore");
    world.expect_phase(PostgresRestore, "two", "Checking", "Waiting for the restore one");

    world.answer(11).problem =
        Some(Problem { kind: ProblemKind::BadSpec.into(), message: "A part is damaged.".into() });
    for _ in 0..5 {
        world.pass();
        react(&mut world, false);
    }
    world.expect_phase(
        PostgresRestore,
        "one",
        "Failed",
        "A part is damaged. The cluster starts again on its old volumes.",
    );
    assert_eq!((world.record(), &world.snapshot.status.incarnation), (record, &incarnation));
    assert_eq!(ordinals(&world, PersistentVolumeClaim), [1, 2, 3]);
    run(&mut world, true);
    world.expect_phase(PostgresRestore, "two", "Succeeded", "");
    world.expect_phase(PostgresRestore, "three", "Failed", "now has the incarnation");
}

/// Its restore `undo` has begun, and no flush works.
fn unarchived(target: Value) -> World {
    let mut world = World::healthy(2).with_backups();
    checked(&mut world, "undo");
    let doubt = json!({"plan": {"caveat": "Some may be missing"}});
    world.edit(PostgresRestore, "undo", json!({"spec": {"target": null}, "status": doubt}));
    world.edit(PostgresRestore, "undo", json!({"spec": {"target": target}}));
    world.bucket_is_down = true;
    run(&mut world, true);
    world.expect(Ready, "True Serving", "shop-1");
    world
}

#[test]
fn a_restore_to_the_latest_commit_waits_for_it_whatever_becomes_of_the_primary() {
    let mut world = unarchived(Value::Null);
    let primary = world.silence(1);
    world.wait(86_400);
    run(&mut world, true);
    assert_eq!((stage(&world), ordinals(&world, StatefulSet)), (Some(Stage::Stopping), vec![1, 2]));
    world.expect_phase(PostgresRestore, "undo", "Restoring", "takes a primary that can commit");
    world.expect_phase(PostgresRestore, "undo", "Restoring", "annotate pgrestore undo howdah.dev/accept-loss=true");

    world.snapshot.answers.insert("shop-1".into(), primary);
    world.bucket_is_down = false;
    run(&mut world, true);
    world.expect_phase(PostgresRestore, "undo", "Succeeded", "");
    assert!(!world.get(PostgresRestore, "undo")["status"]["message"].to_string().contains("missing"));
    world.wait(86_401);
    world.settle();
    assert_eq!(ordinals(&world, PersistentVolumeClaim), [11, 12]);
}

#[test]
fn volumes_with_commits_that_were_not_archived_never_expire() {
    for target in [Value::Null, json!({"xid": 742})] {
        let mut world = unarchived(target.clone());
        let consent = target.is_null().then_some("True");
        world.edit(PostgresRestore, "undo", json!({"metadata": {"annotations": {"howdah.dev/accept-loss": consent}}}));
        world.wait(60);
        run(&mut world, true);
        world.expect_phase(PostgresRestore, "undo", "Succeeded", "commits that the repository lacks");
        let message = world.get(PostgresRestore, "undo")["status"]["message"].to_string();
        assert_eq!(message.contains("Some may be missing."), target.is_null());
        world.wait(1000 * 86_400);
        world.settle();
        assert_eq!(ordinals(&world, PersistentVolumeClaim), [1, 2, 11, 12]);
    }
}

#[test]
fn a_finished_restore_that_is_applied_anew_does_nothing() {
    let mut world = World::backed_up();
    checked(&mut world, "bad");
    run(&mut world, false);
    world.answer(11).problem = Some(Problem { kind: ProblemKind::BadSpec.into(), message: "It broke.".into() });
    run(&mut world, false);
    world.expect_phase(PostgresRestore, "bad", "Failed", "It broke");
    let from_git = json!({"spec": world.get(PostgresRestore, "bad")["spec"]});
    world.add(PostgresRestore, "bad", from_git);
    world.settle();
    world.expect_phase(PostgresRestore, "bad", "Failed", "has failed before");
    let mut anew = world.clone();
    anew.recreate();
    anew.add(PostgresRestore, "bad", json!({"spec": world.get(PostgresRestore, "bad")["spec"]}));
    anew.settle();
    anew.expect_phase(PostgresRestore, "bad", "Failed", "has failed before");

    checked(&mut world, "good");
    run(&mut world, true);
    let fields = in_place(&world);
    ask(&mut world, "unfinished", fields);
    world.settle();
    world.snapshot.status.failed_restores.clear();
    for name in ["bad", "good", "unfinished"] {
        let mut from_velero = world.get(PostgresRestore, name).clone();
        from_velero["status"] = Value::Null;
        world.add(PostgresRestore, name, from_velero);
    }
    assert_eq!(world.settle(), ["bad", "good", "unfinished"].map(|name| format!("status PostgresRestore {name}")));
    world.expect_phase(PostgresRestore, "bad", "Failed", "has failed before");
    world.expect_phase(PostgresRestore, "good", "Succeeded", "Nothing was changed");
    world.expect_phase(PostgresRestore, "unfinished", "Failed", "another name");
}

#[test]
fn a_restore_that_is_called_off_keeps_new_volumes_that_clients_reached_even_with_the_record_lost() {
    for is_map_deleted in [true, false] {
        let mut world = World::backed_up();
        checked(&mut world, "undo");
        run(&mut world, false);
        world.remove(PostgresRestore, "undo");
        world.pass();
        react(&mut world, true);
        match is_map_deleted {
            true => world.remove(ConfigMap, "shop-leadership"),
            false => world.edit(ConfigMap, "shop-leadership", json!({"data": {"record": null}})),
        }
        run(&mut world, true);
        assert_eq!(ordinals(&world, PersistentVolumeClaim), [1, 2, 3, 11, 12, 13]);
        world.expect(Ready, "True Serving", "shop-11");
    }
}

#[test]
fn a_founder_that_wins_the_race_with_a_deletion_keeps_its_volumes() {
    let mut world = World::backed_up();
    checked(&mut world, "undo");
    run(&mut world, false);
    world.remove(PostgresRestore, "undo");
    world.pass();
    assert_eq!(stage(&world), Some(Stage::Returning));
    react(&mut world, true);
    run(&mut world, true);
    assert_eq!((stage(&world), ordinals(&world, StatefulSet)), (None, vec![11, 12, 13]));
    world.expect(Ready, "True Serving", "shop-11");
}

#[test]
fn a_cluster_that_has_lost_every_volume_is_restored_but_a_last_copy_is_not_given_up() {
    let mut world = World::backed_up();
    world.edit(PersistentVolumeClaim, "shop-1", json!({"metadata": {"deletionTimestamp": world.snapshot.now}}));
    (2..=3).for_each(|ordinal| world.start(ordinal));
    checked(&mut world, "undo");
    world.settle();
    world.expect_phase(PostgresRestore, "undo", "Checking", "would destroy its data");

    let mut world = World::backed_up();
    (1..=3).for_each(|ordinal| world.start(ordinal));
    world.remove(ConfigMap, "shop-leadership");
    world.settle();
    world.expect(Stalled, "True DataLost", &format!("incarnation: {}", json!(world.snapshot.status.incarnation)));
    checked(&mut world, "undo");
    run(&mut world, true);
    world.expect_phase(PostgresRestore, "undo", "Succeeded", "");
    world.expect(Stalled, "False NotStalled", "");
}

#[test]
fn a_backups_name_stands_for_the_backup_that_has_it_now() {
    let with_backup = |status: Value| {
        let mut world = World::backed_up();
        world.add(PostgresBackup, "nightly", json!({"spec": {"cluster": "shop"}, "status": status}));
        ask(&mut world, "undo", json!({"into": "copy", "target": {"restorePoint": null, "backup": "nightly"}}));
        world.settle();
        world
    };
    with_backup(json!({"phase": "Pending"})).expect_phase(PostgresRestore, "undo", "Pending", "the backup nightly");
    with_backup(json!({"phase": "Failed"})).expect_phase(PostgresRestore, "undo", "Failed", "nightly failed");
    let world = with_backup(json!({"phase": "Succeeded", "id": "b2"}));
    let job = world.job_of(PostgresRestore, "undo").unwrap();
    let Task::PlanRestore { goal, .. } = job_config(world.get(Job, &job)).task else { panic!() };
    assert_eq!(goal.target, Target::Backup("b2".into()));
}

#[test]
fn a_claim_that_was_taken_back_into_use_is_kept_anew() {
    let mut world = World::backed_up();
    let stale = json!({"metadata": {"annotations": {"howdah.dev/delete-at": "2020-01-01T00:00:00Z"}}});
    world.edit(PersistentVolumeClaim, "shop-1", stale);
    checked(&mut world, "undo");
    run(&mut world, false);
    react(&mut world, true);
    // The restore stays at `Opening` for some passes.
    world.answer(11).phase = Phase::Opening;
    world.settle();
    world.answer(11).phase = Phase::Serving;
    run(&mut world, true);
    world.expect_phase(PostgresRestore, "undo", "Succeeded", "");
    assert_eq!(ordinals(&world, PersistentVolumeClaim), [1, 2, 3, 11, 12, 13]);
}

#[test]
fn a_restore_in_place_waits_while_the_spec_would_drop_what_it_brings_back() {
    let mut world = World::backed_up();
    world.edit_spec(json!({"databases": [{"name": "old", "absent": true}]}));
    checked(&mut world, "undo");
    world.settle();
    assert!(world.get(PostgresRestore, "undo")["status"].to_string().contains("spec.databases[old] is marked absent"));
    assert_eq!(stage(&world), None);
    world.edit_spec(json!({"databases": null}));
    run(&mut world, true);
    world.expect_phase(PostgresRestore, "undo", "Succeeded", "");
}

#[test]
fn volumes_that_have_grown_are_restored_at_that_size_and_stay_so() {
    for allow_shrink in [false, true] {
        let mut world = World::backed_up();
        world.edit_spec(json!({"storage": {"growTo": "20Gi", "allowShrink": allow_shrink}}));
        let grown = json!({"spec": {"resources": {"requests": {"storage": "15Gi"}}}});
        (1..=3).for_each(|ordinal| world.edit(PersistentVolumeClaim, &format!("shop-{ordinal}"), grown.clone()));
        checked(&mut world, "back");
        run(&mut world, true);
        world.expect_phase(PostgresRestore, "back", "Succeeded", "");
        world.settle();
        assert_eq!(ordinals(&world, StatefulSet), [11, 12, 13]);
        for claim in ["shop-11", "shop-12", "shop-13"] {
            assert_eq!(world.get(PersistentVolumeClaim, claim)["spec"]["resources"], grown["spec"]["resources"]);
        }
    }
}
