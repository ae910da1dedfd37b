//! What the operator does so that a copy leaves its source alone, and no database is empty by accident.

use howdah_contract::pod::is_in_namespace;
use howdah_contract::repository::Bootstrap;
use howdah_crds::status::ConditionType::{Detached, Healthy};
use howdah_planner::model::kind::Kind::PersistentVolumeClaim;
use howdah_quorum::Fork;
use serde_json::json;

use crate::world::World;

#[test]
fn an_empty_claim_is_a_first_day_only_if_it_names_its_volume() {
    let matched = json!({"annotations": {"pv.kubernetes.io/bound-by-controller": "yes"}});
    for (claim, expected) in [
        (None, false),
        (Some(json!({"spec": {}})), false),
        (Some(json!({"metadata": matched, "spec": {"volumeName": "pvc-1"}})), false),
        (Some(json!({"spec": {"volumeName": "backups"}})), true),
    ] {
        let mut world = World::started(1);
        claim.iter().for_each(|claim| world.add(PersistentVolumeClaim, "nfs", claim.clone()));
        let restore = json!({"repository": {"volumeClaim": "nfs"}, "ifEmpty": "Initialize"});
        world.edit_spec(json!({"bootstrap": {"restore": restore}}));
        world.settle();
        let Bootstrap::Restore(restore) = world.config().bootstrap else { panic!("{claim:?}") };
        assert_eq!(restore.initialize_if_empty, expected, "{claim:?}");
    }
}

#[test]
fn a_copy_says_what_is_detached_for_as_long_as_it_is_and_goes_by_its_own_incarnation() {
    let mut world = World::backed_up();
    assert_eq!(world.snapshot.status.condition(Detached), None);
    world.answer(1).detached = Some(vec!["Scheduled jobs are paused".to_owned()]);
    world.publish(&world.record().unwrap().forked(Fork { incarnation: "own".into(), succeeds: None }));
    world.settle();
    world.expect(Detached, "True Copy", "Scheduled jobs are paused.");
    world.expect(Healthy, "True AllInstancesReady", "");
    assert_eq!(world.snapshot.status.incarnation.as_deref(), Some("own"));
    world.answer(1).detached = None;
    world.settle();
    world.expect(Detached, "True Copy", "Scheduled jobs are paused.");
    world.answer(1).detached = Some(vec![]);
    world.settle();
    assert_eq!(world.snapshot.status.condition(Detached), None);
}

#[test]
fn a_configuration_says_whose_it_is() {
    let mut world = World::backed_up();
    world.edit_spec(json!({"hibernate": true}));
    world.settle();
    let (config, namespace) = (world.config(), &world.snapshot.namespace);
    let identity = config.identity.unwrap();
    assert_eq!(
        (identity.name, &identity.uid, identity.hibernates),
        (format!("{namespace}/shop"), &world.snapshot.uid, true)
    );
    assert!(
        config.instances.values().all(|host| is_in_namespace(host, namespace) && !is_in_namespace(host, "shop-pods"))
    );
    assert!(is_in_namespace("shop-pods.a.svc", "a") && !is_in_namespace("shop-pods.aa.svc", "a"));
}
