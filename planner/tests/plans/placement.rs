//! Where instances go, and how they get apart again.

use howdah_crds::status::ConditionType::{FaultTolerant, Stalled};
use howdah_planner::model::kind::Kind::*;
use howdah_planner::model::platform::NodeFacts;
use jiff::SignedDuration;
use serde_json::{Value, json};

use crate::changes::assert_settled;
use crate::live::Live;
use crate::world::World;

/// The nodes `node-1` and so on, in these zones. They have just become ready.
fn give_nodes(world: &mut World, zones: &str, spec: &Value) {
    let ready = json!({"type": "Ready", "status": "True", "lastTransitionTime": world.snapshot.now});
    let nodes = zones.chars().zip(1..).map(|(zone, n)| {
        let labels = json!({"topology.kubernetes.io/zone": zone});
        let node = json!({"metadata": {"labels": labels}, "spec": spec, "status": {"conditions": [ready]}});
        (format!("node-{n}"), NodeFacts::of(serde_json::from_value(node).unwrap()))
    });
    world.snapshot.platform.nodes = std::sync::Arc::new(nodes.collect());
    world.snapshot.zones = zones.chars().zip(1..).map(|(zone, n)| (format!("node-{n}"), zone.into())).collect();
}

/// What the instance's next pod insists on being spread over.
fn demands(world: &World, instance: &str) -> Vec<String> {
    let all = world.get(StatefulSet, instance)["spec"]["template"]["spec"]["topologySpreadConstraints"].as_array();
    let hard = all.into_iter().flatten().filter(|it| it["whenUnsatisfiable"] == "DoNotSchedule");
    hard.map(|it| it["topologyKey"].as_str().unwrap().rsplit('/').next().unwrap().to_owned()).collect()
}

/// shop-1 leads, and shop-3 shares its node.
fn crowded(zones: &str) -> Live {
    let mut live = Live::new(3);
    live.world.edit(Pod, "shop-3-0", json!({"spec": {"nodeName": "node-1"}}));
    give_nodes(&mut live.world, zones, &json!({}));
    live.nodes.insert(13, "node-3");
    live
}

#[test]
fn a_first_pod_insists_on_its_own_node_and_zone_until_there_is_none() {
    let mut world = World::new(json!({}));
    give_nodes(&mut world, "aab", &json!({}));
    world.settle();
    assert_eq!(demands(&world, "shop-3"), ["zone", "hostname"]);
    world.start(1);
    world.edit(StatefulSet, "shop-3", json!({"status": {"observedGeneration": 1, "updateRevision": "first"}}));
    world.unschedule(3);
    world.wait(30);
    assert!(world.settle().contains(&"delete Pod shop-3-0".to_owned()));
    assert_eq!((demands(&world, "shop-1").len(), demands(&world, "shop-3").len()), (2, 0));

    for (zones, placement, expected) in
        [("aaa", json!({}), &["hostname"][..]), ("abc", json!({"nodes": "Off", "zones": "Off"}), &[])]
    {
        let mut world = World::new(json!({"placement": placement}));
        give_nodes(&mut world, zones, &json!({}));
        world.settle();
        assert_eq!(demands(&world, "shop-1"), expected);
    }
}

#[test]
fn a_standby_leaves_a_shared_node_once_another_has_been_free_for_a_while() {
    let mut live = crowded("aaa");
    assert_eq!(live.settle(), "");
    live.world.expect(FaultTolerant, "False SharedNode", "A standby moves once");
    live.world.wait(120);
    live.round();
    assert_eq!(demands(&live.world, "shop-13"), ["hostname"]);
    assert_eq!(live.settle(), "pod 13, stop 3");
    live.world.expect(FaultTolerant, "True Spread", "");
    assert_settled(&live);

    // Its next pod goes wherever its volume is, and the one that it has is not taken for an outdated one.
    let set = live.world.get(StatefulSet, "shop-13");
    assert_eq!(
        (demands(&live.world, "shop-13").len(), &set["metadata"]["labels"]["howdah.dev/replacing"]),
        (0, &Value::Null)
    );
    assert_eq!(
        live.world.get(Pod, "shop-13-0")["metadata"]["labels"]["controller-revision-hash"],
        set["status"]["updateRevision"]
    );
}

#[test]
fn instances_that_began_in_one_zone_end_in_three_with_no_switchover() {
    let mut live = Live::new(3);
    give_nodes(&mut live.world, "aaabc", &json!({}));
    live.nodes.extend([(13, "node-4"), (12, "node-5")]);
    live.world.wait(120);
    live.round();
    assert_eq!(demands(&live.world, "shop-13"), ["zone", "hostname"]);
    assert_eq!(live.settle(), "pod 13, stop 3, pod 12, stop 2");
    live.world.expect(FaultTolerant, "True Spread", "node or zone");
}

#[test]
fn nothing_moves_without_a_better_place_a_permit_or_the_window() {
    let window = json!({"maintenanceWindow": {"cron": "0 3 * * *", "duration": "1h"}});
    let obstacles: [&dyn Fn(&mut Live); 5] = [
        &|live| give_nodes(&mut live.world, "aa", &json!({})),
        &|live| give_nodes(&mut live.world, "aaa", &json!({"taints": [{"key": "gpu", "effect": "NoSchedule"}]})),
        &|live| live.world.snapshot.replacement_permits_taken = 1,
        &|live| live.world.edit_spec(window.clone()),
        &|live| {
            _ = live
                .world
                .snapshot
                .status
                .spread_retry_at
                .replace(serde_json::from_value(json!("2031-01-01T00:00:00Z")).unwrap())
        },
    ];
    for (index, obstacle) in obstacles.into_iter().enumerate() {
        let mut live = crowded("aaa");
        obstacle(&mut live);
        live.world.wait(120);
        assert_eq!(live.settle(), "", "{index}");
        assert_settled(&live);
    }
}

#[test]
fn a_move_that_finds_no_room_or_no_better_place_is_called_off_for_hours() {
    for has_node in [false, true] {
        let mut live = crowded("aaa");
        live.world.wait(120);
        live.world.settle();
        if has_node {
            live.world.start(13);
            live.world.edit(Pod, "shop-13-0", json!({"spec": {"nodeName": "node-2"}}));
        } else {
            live.world.unschedule(13);
            live.world.wait(59);
            live.world.settle();
            assert_eq!(demands(&live.world, "shop-13"), ["hostname"]);
            live.world.wait(1);
        }
        (0..4).for_each(|_| _ = live.world.pass());
        assert_eq!(live.ordinals(PersistentVolumeClaim), [1, 2, 3]);
        live.world.remove(Pod, "shop-13-0");
        live.world.snapshot.answers.remove("shop-13");
        assert_eq!(live.settle(), "");
        live.world.expect(Stalled, "False NotStalled", "");
        live.world.expect(FaultTolerant, "False SharedNode", "the next try is at 2030-01-01T06:0");
        live.world.snapshot.now += SignedDuration::from_hours(6);
        assert_eq!(live.settle(), "pod 13, stop 3");
    }
}

#[test]
fn a_move_that_a_quota_refuses_is_put_off_and_holds_up_no_change() {
    let mut live = crowded("aaa");
    live.world.refused = Some(PersistentVolumeClaim);
    live.world.wait(120);
    live.world.edit_spec(json!({"resources": {"requests": {"cpu": "1"}}}));
    assert!(live.settle().starts_with("pod 3, pod 2"));
    assert!(live.world.snapshot.status.spread_retry_at.is_some());
    assert_settled(&live);
}
