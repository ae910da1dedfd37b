//! Major upgrades, and which version a cluster gets.

use howdah_contract::report::{Problem, ProblemKind};
use howdah_crds::status::ConditionType::{Reconciling, Stalled};
use howdah_planner::model::kind::Kind::*;
use serde_json::{Value, json};

use crate::changes::assert_settled;
use crate::live::{BAD, Live};
use crate::restores::{ask, find_target};
use crate::world::{NOTHING, World};

const THERE: &str = "pod 3, pod 2, switchover 2, pod 1";
const BACK: &str = "pod 3, pod 1, switchover 1, pod 2";

fn version(major: u32) -> Value {
    json!({"postgres": {"version": major}})
}

fn on_16() -> Live {
    Live::of(World::healthy_with(3, version(16)), 16)
}

fn images(world: &World, instance: &str) -> Vec<String> {
    let containers = world.get(StatefulSet, instance)["spec"]["template"]["spec"]["containers"].as_array().unwrap();
    containers.iter().map(|container| container["image"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn the_pods_get_both_versions_and_lose_the_old_one_afterwards() {
    let mut live = on_16();
    assert_eq!(live.edit(version(17)), format!("{THERE}, upgrade 17, {BACK}"));
    assert_eq!(
        live.edit(json!({"postgres": {"version": "18"}, "image": "mine:2"})),
        format!("{THERE}, upgrade 18, {BACK}")
    );
    assert_settled(&live);
    let status = &live.world.snapshot.status;
    assert_eq!((status.postgres_version, status.image.as_deref()), (Some(18), Some("mine:2")));
    assert_eq!(json!(status.former_images), json!({"16": "postgres:16", "17": "postgres:17"}));
    assert_eq!(live.edit(json!({"postgres": null, "image": null})), "");
    assert_eq!(images(&live.world, "shop-2"), ["mine:2"]);
}

#[test]
fn a_restore_from_before_an_upgrade_gets_the_image_and_the_parameters_from_then() {
    let mut live = on_16();
    live.edit(version(17));
    live.edit(json!({"postgres": {"parameters": {"work_mem": "5MB"}}}));
    live.edit(version(18));
    live.edit(json!({"postgres": {"parameters": {"work_mem": null, "io_workers": 2}}}));
    let mut world = live.world.with_backups();
    for (major, parameters) in [(16, json!(null)), (17, json!({"work_mem": "5MB"})), (18, json!({"io_workers": 2}))] {
        let name = format!("copy-{major}");
        ask(&mut world, &name, json!({"into": name}));
        world.settle();
        find_target(&mut world, &name, 1 << 30);
        world.edit(PostgresRestore, &name, json!({"status": {"plan": {"postgresVersion": major}}}));
        world.settle();
        let spec = &world.get(PostgresCluster, &name)["spec"];
        assert_eq!(
            (&spec["image"], &spec["postgres"]["parameters"]),
            (&json!(format!("postgres:{major}")), &parameters)
        );
    }
}

#[test]
fn what_does_not_fit_the_data_changes_nothing() {
    for (edit, words) in [
        (version(15), "cannot be downgraded"),
        (json!({"postgres": {"version": 15}, "image": "mine:1"}), "cannot be downgraded"),
        (json!({"postgres": null, "image": "postgres:18"}), "by setting spec.postgres.version to 18"),
        (json!({"image": "postgres:18"}), "change both together"),
        (json!({"postgres": {"version": "17.5"}}), "must be a major version"),
    ] {
        let mut live = on_16();
        live.world.environment.major_images.insert(15, "postgres:15".to_owned());
        assert_eq!(live.edit(edit), "");
        live.world.expect(Stalled, "True InvalidSpec", words);
    }
}

#[test]
fn a_check_that_fails_leaves_the_old_version_serving_and_reverting_heals() {
    let mut live = on_16();
    live.objection = Some(Problem { kind: ProblemKind::BadSpec.into(), message: "it lacks postgis".to_owned() });
    assert_eq!(live.edit(version(18)), THERE);
    live.world.expect(Stalled, "True CannotUpgrade", "stays on PostgreSQL 16. it lacks postgis.");
    assert_eq!(images(&live.world, "shop-1"), ["postgres:18", "postgres:16"]);
    assert_eq!(live.world.snapshot.status.image.as_deref(), Some("postgres:16"));
    assert_eq!(live.edit(version(16)), BACK);
    assert_eq!(images(&live.world, "shop-1"), ["postgres:16"]);
    assert_settled(&live);
}

#[test]
fn a_parameter_that_the_old_version_refuses_is_to_be_set_afterwards() {
    let mut live = on_16();
    live.edit(json!({"postgres": {"version": 18, "parameters": {"shared_buffers": BAD}}}));
    live.world.expect(Stalled, "True InvalidSpec", "PostgreSQL 16 still runs, so set what only 18 takes once");
    assert!(live.edit(json!({"postgres": {"parameters": null}})).contains("upgrade 18"));
    assert_settled(&live);
}

#[test]
fn an_upgrade_is_tried_three_times_for_each_edit_and_only_in_the_window() {
    let mut live = on_16();
    live.mishaps = 4;
    assert_eq!(live.edit(version(18)), format!("{THERE}, mishap, mishap, mishap"));
    live.world.expect(Stalled, "True CannotUpgrade", "shop-2: it restarted");
    assert_eq!(live.edit(json!({"maintenanceWindow": {"cron": "0 12 * * *", "duration": "1h"}})), "");
    live.world.expect(Reconciling, "True Deferred", "The upgrade to PostgreSQL 18 waits");
    assert_eq!(live.edit(json!({"maintenanceWindow": null})), format!("mishap, upgrade 18, {BACK}"));
}

fn under_way() -> Live {
    let mut live = on_16();
    live.objection = Some(Problem { kind: ProblemKind::BadSpec.into(), ..Problem::default() });
    live.edit(version(18));
    live.world.answer(2).upgrade_task.as_mut().unwrap().problem = None;
    assert_eq!(live.world.settle(), ["patch ConfigMap shop-leadership"]);
    live
}

#[test]
fn an_edit_that_comes_while_the_agents_are_at_it_waits_and_has_a_canary_afterwards() {
    let mut live = under_way();
    live.world.edit_spec(json!({"hibernate": true}));
    assert_eq!(live.world.settle(), NOTHING);
    assert_eq!(live.edit(json!({"hibernate": false, "image": BAD})), "upgrade 18, pod 3");
    assert_eq!(live.world.snapshot.status.image.as_deref(), Some("postgres:18"));
}

#[test]
fn a_revert_or_a_lost_primary_calls_the_upgrade_off_unless_it_is_done() {
    let mut live = under_way();
    assert_eq!(live.edit(version(16)), BACK);
    assert_eq!(images(&live.world, "shop-1"), ["postgres:16"]);

    let mut live = under_way();
    live.world.silence(2);
    live.world.remove(Pod, "shop-2-0");
    live.world.settle();
    assert_eq!(live.world.record().unwrap().upgrading_into(), None);

    let mut live = under_way();
    live.round();
    assert_eq!(live.edit(version(16)), format!("upgrade 18, {BACK}"));
    live.world.expect(Stalled, "True InvalidSpec", "cannot be downgraded");
}

#[test]
fn a_revert_heals_a_pod_that_serves_from_the_old_image_and_cannot_pull_the_new() {
    for (instances, canary) in [(1, "pod 1"), (3, "pod 3")] {
        let mut live = Live::of(World::healthy_with(instances, version(16)), 16);
        live.edit(version(17));
        assert_eq!(live.edit(json!({"postgres": {"version": 18}, "image": BAD})), canary);
        live.world.expect(Stalled, "True CannotStart", "cannot pull the image bad");
        live.world.wait(30);
        assert_eq!(live.edit(json!({"postgres": {"version": 17}, "image": null})), canary);
        assert_settled(&live);
    }
}

#[test]
fn the_two_versions_together_request_what_one_did() {
    let mut live = on_16();
    live.objection = Some(Problem { kind: ProblemKind::BadSpec.into(), ..Problem::default() });
    live.edit(json!({"postgres": {"version": 18}, "resources": {"requests": {"cpu": 1}, "limits": {"memory": "1Gi"}}}));
    for container in live.world.get(Pod, "shop-1-0")["spec"]["containers"].as_array().unwrap() {
        assert_eq!(container["resources"]["requests"], json!({"cpu": "500m", "memory": "512Mi"}));
    }
}

#[test]
fn kept_or_restored_data_decides_the_version_unless_the_spec_asks_for_a_later_one() {
    for (spec, expected) in [(json!({}), vec!["postgres:16"]), (version(18), vec!["postgres:18", "postgres:16"])] {
        let mut world = World::started(1);
        world.edit_spec(spec);
        world.answer(1).data_version = Some(16);
        world.settle();
        world.snapshot.answers.clear();
        world.settle();
        assert_eq!(images(&world, "shop-1"), expected);
    }
}
