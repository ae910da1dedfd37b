use howdah_crds::status::ConditionType::Stalled;
use howdah_planner::model::kind::Kind::*;
use serde_json::json;

use crate::world::{NOTHING, World, member};

#[test]
fn a_bad_spec_makes_nothing_until_it_is_corrected() {
    let mut world = World::new(json!({"postgres": {"parameters": {"fsync": false}}}));
    assert_eq!(world.settle(), NOTHING);
    world.expect(Stalled, "True InvalidSpec", "spec.postgres.parameters.fsync");
    world.edit_spec(json!({"postgres": null}));
    assert!(world.settle().contains(&"create StatefulSet shop-3".to_owned()));
}

#[test]
fn a_mistyped_image_is_corrected_by_taking_it_out() {
    let mut world = World::new(json!({"instances": 1, "image": "postgers:18"}));
    world.settle();
    world.start(1);
    world.silence(1);
    world.edit_spec(json!({"image": null}));
    assert_eq!(world.settle(), ["reset StatefulSet shop-1", "delete Pod shop-1-0"]);
    assert_eq!(world.snapshot.status.image.as_deref(), Some("postgres:18"));
}

#[test]
fn a_correction_replaces_unbound_claims_and_never_a_bound_one() {
    let mut world = World::new(json!({"storage": {"className": "fsat"}}));
    world.settle();
    world.edit_spec(json!({"instances": 2, "storage": {"className": "fast"}}));
    world.settle();
    assert_eq!(world.get(PersistentVolumeClaim, "shop-2")["spec"]["storageClassName"], "fast");
    assert!(world.snapshot.objects.keys().all(|key| key.name != "shop-3"));

    world.edit(PersistentVolumeClaim, "shop-1", json!({"spec": {"volumeName": "pv"}}));
    world.edit_spec(json!({"storage": {"size": "20Gi"}}));
    let writes = world.settle();
    assert!(writes.contains(&"delete PersistentVolumeClaim shop-2".to_owned()), "{writes:?}");
    assert!(!writes.contains(&"delete PersistentVolumeClaim shop-1".to_owned()), "{writes:?}");
}

#[test]
fn initdb_options_cannot_be_corrected_once_it_has_run() {
    let mut world = World::started(3);
    world.settle();
    world.edit_spec(json!({"postgres": {"initdb": {"locale": "C"}}}));
    assert_eq!(world.settle(), ["patch ConfigMap shop-config"]);
    world.answer(1).has_data = true;
    world.publish(&world.record().unwrap().founded(member(1), "7001".into()));
    world.settle();
    world.edit_spec(json!({"postgres": {"initdb": {"locale": "POSIX"}}}));
    assert_eq!(world.settle(), NOTHING);
    world.expect(Stalled, "True EditNotApplied", "spec.postgres.initdb");
}

#[test]
fn an_edit_that_is_refused_changes_nothing_while_repair_goes_on() {
    let mut world = World::healthy(3);
    world.edit_spec(json!({"instances": 5, "image": "postgres:18.7", "postgres": {"parameters": {"fsync": false}}}));
    world.remove(StatefulSet, "shop-2");
    assert_eq!(world.settle(), ["create StatefulSet shop-2"]);
    assert_eq!(world.get(StatefulSet, "shop-2")["spec"]["template"]["spec"]["containers"][0]["image"], "postgres:18");
    world.expect(Stalled, "True InvalidSpec", "The edit changed nothing");
    world.edit_spec(json!({"instances": 3, "image": null, "postgres": null}));
    assert_eq!(world.settle(), NOTHING);
    world.expect(Stalled, "False NotStalled", "");
}

#[test]
fn the_guards_hold_when_the_spec_in_force_is_one_that_this_operator_refuses() {
    let mut world = World::healthy(1);
    world.snapshot.status.accepted_spec["postgres"]["parameters"] = json!({"fsync": false});
    world.edit_spec(json!({"postgres": {"initdb": {"locale": "C"}}}));
    assert_eq!(world.settle(), NOTHING);
    world.expect(Stalled, "True EditNotApplied", "spec.postgres.initdb");
    world.edit_spec(json!({"postgres": null}));
    world.settle();
    world.expect(Stalled, "False NotStalled", "");
}
