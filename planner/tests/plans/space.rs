use howdah_contract::report::VolumeUse;
use howdah_crds::status::ConditionType::{ConnectionsExhausted, DiskLow, Ready, SizeIgnored};
use howdah_planner::model::kind::Kind::PersistentVolumeClaim;
use serde_json::json;

use crate::world::{NOTHING, World};

/// Both volumes have this size, and the second is this full.
fn fill(world: &mut World, gibibytes: u64, used_percent: u32) -> Vec<String> {
    for (ordinal, used_percent) in [(1, 10), (2, used_percent)] {
        let bound = json!({"status": {"capacity": {"storage": format!("{gibibytes}Gi")}}});
        world.edit(PersistentVolumeClaim, &format!("shop-{ordinal}"), bound);
        world.answer(ordinal).volumes = vec![VolumeUse { size_bytes: gibibytes << 30, used_percent, full: false }];
    }
    world.settle()
}

fn requests(world: &World) -> [String; 2] {
    let request = |name| world.get(PersistentVolumeClaim, name)["spec"]["resources"]["requests"]["storage"].to_string();
    ["shop-1", "shop-2"].map(|name| request(name).replace('"', ""))
}

fn growing(is_expandable: bool) -> World {
    let mut world = World::healthy_with(2, json!({"storage": {"className": "fast", "growTo": "20Gi"}}));
    world.snapshot.expandable_classes.extend(is_expandable.then(|| "fast".to_owned()));
    world
}

#[test]
fn all_volumes_grow_by_half_once_for_each_shortage_and_never_past_the_limit() {
    let mut world = growing(true);
    for (size, used, expected) in
        [(10, 79, "10Gi"), (10, 80, "15Gi"), (10, 99, "15Gi"), (15, 60, "15Gi"), (15, 80, "20Gi")]
    {
        fill(&mut world, size, used);
        assert_eq!(requests(&world), [expected; 2], "{used}% of {size}Gi");
    }
    fill(&mut world, 20, 90);
    assert_eq!(requests(&world), ["20Gi"; 2]);
    world.expect(DiskLow, "True NearlyFull", "shop-2. Raise spec.storage.growTo");
    world.expect(SizeIgnored, "False NotIgnored", "");
}

#[test]
fn an_instance_with_no_connection_left_is_named() {
    let mut world = World::healthy(2);
    for (limit, expected, words) in [
        (Some(97), "True TooManyClients", "97 connections for clients are taken on shop-2"),
        (None, "False ConnectionsFree", ""),
    ] {
        world.answer(2).exhausted_connections = limit;
        assert_eq!(world.settle(), NOTHING);
        world.expect(ConnectionsExhausted, expected, words);
    }
}

#[test]
fn the_warning_does_not_flap_and_a_full_primary_is_not_ready() {
    let mut world = World::healthy(2);
    for (used, expected) in
        [(79, "False EnoughRoom"), (80, "True NearlyFull"), (76, "True NearlyFull"), (74, "False EnoughRoom")]
    {
        assert_eq!(fill(&mut world, 10, used), NOTHING);
        world.expect(DiskLow, expected, "");
    }
    fill(&mut world, 10, 80);
    world.answer(2).volumes.clear();
    world.settle();
    world.expect(DiskLow, "True NearlyFull", "shop-2");
    world.answer(1).volumes[0].full = true;
    world.settle();
    world.expect(DiskLow, "True Full", "shop-1, where transactions are read-only. Raise spec.storage.size");
    world.expect(Ready, "False DiskFull", "");
}

#[test]
fn a_class_that_cannot_expand_grows_by_replacement() {
    let writes = fill(&mut growing(false), 10, 80);
    assert!(writes.contains(&"create PersistentVolumeClaim shop-12".to_owned()), "{writes:?}");
}

#[test]
fn the_advice_for_a_full_volume_is_what_its_class_can_follow() {
    for (is_expandable, file_system, words) in [
        (true, 10, "spec.storage.growTo. To free room"),
        (false, 10, "The class fast cannot expand a volume, so each instance is then copied"),
        (true, 500, "a larger claim would not help"),
    ] {
        let mut world = World::healthy_with(2, json!({"storage": {"className": "fast"}}));
        world.snapshot.expandable_classes.extend(is_expandable.then(|| "fast".to_owned()));
        fill(&mut world, 10, 10);
        world.answer(1).volumes = vec![VolumeUse { size_bytes: file_system << 30, used_percent: 100, full: true }];
        world.settle();
        world.expect(DiskLow, "True Full", words);
        world.expect(DiskLow, "True Full", "TRUNCATE");
    }
}
