use howdah_crds::status::ConditionType::{Healthy, Reconciling};
use howdah_planner::model::kind::Kind::{ConfigMap, PersistentVolumeClaim, Pod, StatefulSet};
use howdah_planner::{accept, plan};
use serde_json::{Value, json};

use crate::replacements::lose;
use crate::world::World;

#[test]
fn a_request_that_cannot_act_is_removed_with_an_event_that_says_why() {
    let cases = [
        ("switchover", "shop-2@1", None),
        ("switchover", "shop-2-0@1", None),
        ("switchover", "shop-2", Some("The present epoch is 1")),
        ("switchover", "shop-2@0", Some("shop-1 leads in epoch 1")),
        ("switchover", "shop-9@1", Some("the instances are shop-1, shop-2 and shop-3")),
        ("promote-accept-data-loss", "shop-2@2", Some("that epoch has not begun")),
        ("refused", "what the primary said", Some("what the primary said")),
    ];
    for (name, value, expected) in cases {
        let (mut world, name) = (World::healthy(3), format!("howdah.dev/{name}"));
        world.edit(ConfigMap, "shop-leadership", json!({"metadata": {"annotations": {&name: value}}}));
        let steps = plan(&world.snapshot, accept(&world.snapshot, &world.environment).view.as_ref()).chains.concat();
        let notes: Vec<String> = steps.into_iter().map(|step| step.event.unwrap().note).collect();
        assert_eq!(notes.len(), expected.iter().len(), "{value}: {notes:?}");
        assert!(notes.iter().zip(expected).all(|(note, words)| note.contains(words)), "{notes:?}");
        world.settle();
        let left = &world.get(ConfigMap, "shop-leadership")["metadata"]["annotations"][&name];
        assert_eq!(left.is_null(), expected.is_some(), "{value}");
    }
}

/// Returns how many pods the instance is then to have.
fn fence(world: &mut World, instance: &str, value: Value) -> Value {
    let annotations = json!({format!("fence.howdah.dev/{instance}"): value});
    world.edit(ConfigMap, "shop-leadership", json!({"metadata": {"annotations": annotations}}));
    world.settle();
    world.get(StatefulSet, instance)["spec"]["replicas"].clone()
}

#[test]
fn a_fenced_instance_has_no_pod_until_the_fence_is_lifted() {
    let mut world = World::healthy(3);
    assert_eq!(fence(&mut world, "shop-2", json!("true")), 0);
    assert_eq!(world.get(StatefulSet, "shop-3")["spec"]["replicas"], 1);
    world.silence(2);
    world.remove(Pod, "shop-2-0");
    world.settle();
    world.expect(Healthy, "False InstancesNotReady", "shop-2 is fenced, until `kubectl howdah unfence shop-2`");
    assert_eq!(fence(&mut world, "shop-2", Value::Null), 1);
}

#[test]
fn a_fence_costs_no_volume() {
    let mut world = World::healthy(3);
    lose(&mut world, 2, 60);
    fence(&mut world, "shop-2", json!("true"));
    world.expect(Reconciling, "True Repairing", "shop-2 is not replaced while it is fenced");
    assert!(!world.snapshot.objects.contains_key(&StatefulSet.named("shop-12")));

    let mut world = World::healthy(1);
    world.edit(PersistentVolumeClaim, "shop-1", json!({"metadata": {"deletionTimestamp": world.snapshot.now}}));
    assert_eq!(fence(&mut world, "shop-1", json!("true")), 1);
}
