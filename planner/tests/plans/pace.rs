//! How closely a cluster is watched, and what its status says when it is left alone.

use std::time::Duration;

use howdah_contract::report::VolumeUse;
use howdah_crds::status::ConditionType::{Ready, Reconciling, Stalled};
use howdah_planner::model::kind::Kind::{Secret, Service, ServiceAccount};
use howdah_planner::status::events::events;
use howdah_planner::status::requeue::{self, Requeue};
use howdah_planner::status::{self, left_alone};
use howdah_planner::{accept, plan};
use jiff::SignedDuration;
use serde_json::json;

use crate::world::World;

/// And whether `--once` would go on.
fn requeue_of(world: &World) -> (Requeue, bool) {
    requeue_after(world, Some("an earlier revision"))
}

fn requeue_after(world: &World, provisioned: Option<&str>) -> (Requeue, bool) {
    let verdict = accept(&world.snapshot, &world.environment);
    let plan = plan(&world.snapshot, verdict.view.as_ref());
    let mut status = status::status(&world.snapshot, &verdict, &plan);
    status.provisioned = provisioned.map(str::to_owned);
    (
        requeue::after(&world.snapshot, verdict.view.as_ref(), &plan, &status),
        requeue::is_under_way(&world.snapshot, &plan, &status),
    )
}

#[test]
fn a_healthy_cluster_rests_for_no_longer_than_its_certificates_allow() {
    let longest = |world: &World| match requeue_of(world) {
        (Requeue::Resting { at_most }, false) => at_most,
        other => panic!("{other:?}"),
    };
    assert!(longest(&World::healthy(3)) > Duration::from_hours(24));
    assert!(longest(&World::backed_up()) > Duration::from_hours(24));
    assert_eq!(longest(&World::healthy_with(1, json!({"tls": {"lifetime": "32m"}}))), Duration::from_secs(60));
}

#[test]
fn what_no_watch_would_show_is_looked_for() {
    let mut world = World::healthy_with(3, json!({"storage": {"growTo": "20Gi"}}));
    for (used_percent, is_watchful) in [(69, false), (70, true)] {
        world.answer(2).volumes = vec![VolumeUse { size_bytes: 10 << 30, used_percent, full: false }];
        assert_eq!(requeue_of(&world).0 == Requeue::Watchful, is_watchful);
    }

    let mut world = World::healthy_with(3, json!({"serviceAccount": {"name": "mine"}}));
    world.edit(ServiceAccount, "mine", json!({"metadata": null}));
    assert!(matches!(requeue_of(&world), (Requeue::Polling { .. }, false)));

    let mut world = World::healthy_with(3, json!({"maintenanceWindow": {"cron": "0 3 * * *", "duration": "1m"}}));
    world.edit_spec(json!({"resources": {"requests": {"cpu": "1"}}}));
    world.settle();
    assert_eq!(requeue_of(&world), (Requeue::Polling { at_most: Duration::from_hours(3) }, false));

    let mut world = World::healthy(3);
    world.remove(Service, "shop-r");
    assert_eq!(requeue_of(&world), (Requeue::Watchful, true));

    world.snapshot.objects.insert(Service.named("shop-r"), json!({}));
    world.settle();
    world.expect(Stalled, "True NameTaken", "");
    assert_eq!(requeue_of(&world), (Requeue::Watchful, false));
}

#[test]
fn a_single_run_waits_for_a_new_primarys_first_look_at_its_roles() {
    let world = World::healthy(3);
    assert!(requeue_after(&world, None).1 && !requeue_of(&world).1);
}

#[test]
fn a_single_run_waits_for_a_cluster_on_its_way_and_not_for_one_that_is_stalled() {
    let mut world = World::started(3);
    world.settle();
    assert!(matches!(requeue_of(&world), (Requeue::Soon(_), true)));
    world.snapshot.now += SignedDuration::from_hours(1);
    assert_eq!(requeue_of(&world), (Requeue::Unsettled, true));

    let mut world = World::new(json!({}));
    world.snapshot.objects.insert(Secret.named("shop-ca"), json!({}));
    world.settle();
    world.expect(Stalled, "True NameTaken", "");
    assert!(!requeue_of(&world).1);
}

#[test]
fn a_pause_shows_in_one_condition_and_answers_no_edit() {
    let mut world = World::healthy(3);
    let (before, now) = (world.snapshot.status.clone(), world.snapshot.now);
    let paused = left_alone::paused(before.clone(), now);
    assert_eq!(left_alone::paused(paused.clone(), now + SignedDuration::from_hours(1)), paused);
    world.snapshot.status = paused.clone();
    world.expect(Reconciling, "False Paused", "howdah.dev/paused");
    world.expect(Ready, "True Serving", "");
    world.settle();
    assert_eq!(world.snapshot.status, before);
    let reasons = [events(&before, &paused), events(&paused, &before)].concat().into_iter().map(|it| it.reason);
    assert_eq!(Vec::from_iter(reasons), ["Paused", "Resumed"]);
}

#[test]
fn a_dead_letter_is_known_by_its_status_until_an_edit_or_a_good_pass() {
    let mut world = World::healthy(3);
    let (before, generation) = (world.snapshot.status.clone(), world.snapshot.generation);
    let dead = left_alone::dead_letter(before.clone(), "no (500)", generation, world.snapshot.now);
    assert!(left_alone::is_dead_letter(&dead, generation) && !left_alone::is_dead_letter(&dead, Some(99)));
    let after_an_edit = left_alone::dead_letter(before.clone(), "no (500)", Some(99), world.snapshot.now);
    assert_eq!(after_an_edit.observed_generation, Some(99));
    assert_eq!(events(&before, &dead).iter().map(|it| it.reason.as_str()).collect::<Vec<_>>(), ["KeepsFailing"]);
    world.snapshot.status = dead;
    world.expect(Stalled, "True KeepsFailing", "howdah.dev/retry a new value. The last error: no (500).");
    world.settle();
    assert!(!left_alone::is_dead_letter(&world.snapshot.status, generation));
}
