use howdah_crds::status::ConditionType::{Healthy, Stalled};
use howdah_operator::kind::Kind::*;
use serde_json::json;

use crate::world::{NOTHING, World};

#[test]
fn a_renamed_service_replaces_the_old_one_and_a_users_own_stays() {
    let mut world = World::healthy(1);
    world.add(Service, "mine", json!({"metadata": {"labels": {"howdah.dev/cluster": "shop"}}}));
    world.edit_spec(json!({"services": {"rw": {"name": "db", "type": "NodePort"}}}));
    world.settle();
    assert_eq!(world.names(Service), ["db", "mine", "shop-pods", "shop-r", "shop-ro"]);
    assert_eq!(world.get(Service, "db")["spec"]["selector"]["howdah.dev/instance"], "shop-1");
    assert_eq!(world.config().service.as_deref(), Some("db"));
}

#[test]
fn the_pooler_is_awaited_left_alone_by_a_new_operator_and_removed_with_its_field() {
    let mut world = World::healthy(1);
    world.edit_spec(json!({"pooler": {}, "networkPolicy": {}}));
    world.provision(vec![]);
    world.expect(Healthy, "False Provisioning", "deployment shop-pooler");
    let ready = json!({"observedGeneration": 1, "replicas": 2, "updatedReplicas": 2, "readyReplicas": 2});
    world.edit(Deployment, "shop-pooler", json!({"status": ready}));
    world.environment.pooler_image = "pgbouncer:2".into();
    assert_eq!(world.settle(), NOTHING);
    world.expect(Healthy, "True AllInstancesReady", "");

    world.edit_spec(json!({"pooler": {"image": "own:1"}}));
    assert_eq!(world.settle(), ["patch Deployment shop-pooler"]);
    assert_eq!(world.get(Deployment, "shop-pooler")["spec"]["template"]["spec"]["containers"][0]["image"], "own:1");
    world.edit_spec(
        json!({"pooler": {"podTemplate": {"spec": {"containers": [{"name": "pgbouncer", "command": ["x"]}]}}}}),
    );
    assert_eq!(world.settle(), NOTHING);
    world.expect(Stalled, "True InvalidSpec", "spec.pooler.podTemplate");

    world.edit_spec(json!({"pooler": null, "networkPolicy": null}));
    world.settle();
    assert_eq!([world.names(Deployment), world.names(NetworkPolicy)].concat(), NOTHING);
    assert!(!world.names(Service).contains(&"shop-pooler".to_owned()));
}
