use howdah_crds::status::ConditionType::{Healthy, Stalled};
use howdah_planner::model::kind::Kind::*;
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
fn the_pooler_is_awaited_and_removed_with_its_field() {
    let mut world = World::healthy(1);
    world.edit_spec(json!({"pooler": {}, "networkPolicy": {}}));
    world.provision(vec![]);
    world.expect(Healthy, "False Provisioning", "deployment shop-pooler");
    let ready = json!({"observedGeneration": 1, "replicas": 2, "updatedReplicas": 2, "readyReplicas": 2});
    world.edit(Deployment, "shop-pooler", json!({"status": ready}));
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

#[test]
fn the_poolers_pods_follow_the_agents_and_none_is_stopped_while_it_has_clients() {
    let mut world = World::healthy(1);
    world.edit_spec(json!({"pooler": {}}));
    world.provision(vec![]);
    let readiness = |status| json!({"status": {"conditions": [{"type": "Ready", "status": status}]}});
    let status = |ready| json!({"status": {"observedGeneration": 1, "replicas": 2, "updatedReplicas": 2, "readyReplicas": ready}});
    for name in ["shop-pooler-a", "shop-pooler-b"] {
        world.add(Pod, name, world.get(Deployment, "shop-pooler")["spec"]["template"].clone());
        world.edit(Pod, name, json!({"metadata": {"labels": {"pod-template-hash": "old"}}}));
        world.edit(Pod, name, readiness("True"));
    }
    world.edit(Deployment, "shop-pooler", status(2));
    assert_eq!(world.settle(), ["patch Role shop"]);

    world.environment.agent_image = "howdah:2".into();
    assert!(!world.pass().iter().any(|write| write.contains("pooler")));
    world.edit(Pod, "shop-1-0", json!({"metadata": {"annotations": {"howdah.dev/agent-image": "howdah:2"}}}));
    let step = |world: &mut World| -> Vec<_> { world.pass().into_iter().filter(|it| it.contains("pooler")).collect() };
    assert_eq!(step(&mut world), ["patch Deployment shop-pooler"]);
    let spec = |world: &World| world.get(Deployment, "shop-pooler")["spec"].clone();
    assert_eq!(spec(&world)["template"]["spec"]["initContainers"][0]["image"], "howdah:2");
    // Whether the pod is in the Service, and in its ReplicaSet, and whether Kubernetes keeps the old ones.
    let remaining = |world: &World| {
        let (labels, service) =
            (&world.get(Pod, "shop-pooler-a")["metadata"]["labels"], world.get(Service, "shop-pooler"));
        let serves = service["spec"]["selector"].as_object().unwrap().iter().all(|(name, it)| labels[name] == *it);
        [serves, labels["pod-template-hash"].is_string(), spec(world)["minReadySeconds"].is_number()]
    };
    for name in ["shop-pooler-c", "shop-pooler-d"] {
        world.add(Pod, name, spec(&world)["template"].clone());
        assert!(step(&mut world).is_empty() && remaining(&world) == [true; 3]);
        world.edit(Pod, name, readiness("True"));
    }
    assert_eq!(
        step(&mut world),
        ["patch Pod shop-pooler-a", "patch Pod shop-pooler-b", "patch Deployment shop-pooler"]
    );
    assert!(step(&mut world).is_empty() && remaining(&world) == [false; 3]);
    world.edit(Pod, "shop-pooler-a", readiness("False"));
    assert_eq!(step(&mut world), ["delete Pod shop-pooler-a"]);
    world.snapshot.now += jiff::SignedDuration::from_hours(25);
    assert_eq!(step(&mut world), ["delete Pod shop-pooler-b"]);
}

#[test]
fn agents_may_write_just_their_own_slices_and_pods() {
    let mut world = World::healthy(1);
    world.snapshot.slices = ["shop-rw-x1".to_owned()].into();
    world.edit_spec(json!({"pooler": {}}));
    world.provision(vec![]);
    world.add(Pod, "shop-pooler-a", world.get(Deployment, "shop-pooler")["spec"]["template"].clone());
    world.settle();
    let names = |resource: &str| {
        let rules = world.get(Role, "shop")["rules"].as_array().unwrap().clone();
        rules.into_iter().find(|rule| rule["resources"] == json!([resource])).unwrap()["resourceNames"].take()
    };
    assert_eq!(names("endpointslices"), json!(["shop-rw-x1"]));
    assert_eq!(names("pods/status"), json!(["shop-1-0", "shop-pooler-a"]));
    assert_eq!(world.get(Service, "shop-rw")["metadata"]["annotations"]["howdah.dev/slices"], "shop-rw-x1");
}

#[test]
fn the_secret_has_keys_for_outside_while_a_service_has_an_address_there() {
    let mut world = World::healthy(1);
    let mut uri_after = |services, status| {
        world.edit_spec(json!({"services": {"rw": services}}));
        world.settle();
        world.edit(Service, "shop-rw", status);
        world.settle();
        let uri = world.snapshot.secret("shop-app".into()).remove("external-uri");
        uri.map(|uri| uri.rsplit_once('@').unwrap().1.to_owned())
    };
    let assigned = json!({"status": {"loadBalancer": {"ingress": [{"ip": "2001:db8::7"}]}}});
    let node_port = json!({"spec": {"ports": [{"name": "postgres", "port": 5432, "targetPort": 5432, "protocol": "TCP", "nodePort": 30123}]}});
    let cases = [
        (json!({"type": "LoadBalancer"}), json!({}), None),
        (json!({}), assigned, Some("[2001:db8::7]:5432")),
        (json!({"externalHost": " DB.example.com"}), json!({}), Some("db.example.com:5432")),
        (json!({"type": "NodePort"}), node_port, Some("db.example.com:30123")),
        (json!({"type": null, "externalHost": null}), json!({}), None),
    ];
    for (services, status, expected) in cases {
        assert_eq!(uri_after(services, status), expected.map(|host| format!("{host}/app?sslmode=verify-full")));
    }
    world.edit_spec(json!({"services": {"ro": {"externalHost": "db.example.com:5432"}}}));
    world.settle();
    world.expect(Stalled, "True InvalidSpec", "spec.services.ro.externalHost must be a DNS name");
}
