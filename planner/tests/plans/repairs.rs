use howdah_crds::status::ConditionType::{Ready, Reconciling, Stalled};
use howdah_crds::status::Phase;
use howdah_planner::model::kind::Kind::*;
use howdah_planner::model::kind::Kind::{self};
use jiff::SignedDuration;
use serde_json::json;

use crate::world::{NOTHING, World, member};

#[test]
fn a_cluster_at_rest_causes_no_write() {
    for instances in [1, 2, 3, 5, 9] {
        let mut world = World::healthy(instances);
        let status = world.snapshot.status.clone();
        world.snapshot.now += SignedDuration::from_hours(24);
        assert_eq!(world.pass(), ["patch Pod shop-1-0"], "autoscalers may now evict the primary");
        world.snapshot.now += SignedDuration::from_hours(240);
        assert_eq!(world.pass(), NOTHING);
        assert_eq!(world.snapshot.status, status);
        assert_eq!(world.snapshot.objects.contains_key(&PodDisruptionBudget.named("shop")), instances > 1);
    }
}

#[test]
fn only_volumes_the_password_and_the_ca_outlive_the_cluster() {
    let mut world = World::healthy(2);
    world.recreate();
    let kept: Vec<String> = world.snapshot.objects.keys().map(ToString::to_string).collect();
    assert_eq!(
        kept,
        ["PersistentVolumeClaim shop-1", "PersistentVolumeClaim shop-2", "Secret shop-ca", "Secret shop-passwords"]
    );
}

#[test]
fn whatever_is_deleted_comes_back() {
    for key in World::healthy(3).snapshot.objects.into_keys().filter(|key| key.kind != Pod) {
        let mut world = World::healthy(3);
        world.remove(key.kind, &key.name);
        assert_eq!(world.settle()[0], format!("create {key}"));
    }
}

#[test]
fn edits_are_undone_and_additions_by_others_stay() {
    let edits: [(Kind, &str, _); 7] = [
        (Service, "shop-ro", json!({"spec": {"selector": {"extra": "x"}, "ports": [{"port": 1}, {"port": 2}]}})),
        (Service, "shop-rw", json!({"spec": {"selector": {"howdah.dev/instance": null}}})),
        (Service, "shop-rw", json!({"spec": {"selector": {"howdah.dev/instance": "shop-2"}}})),
        (Role, "shop", json!({"rules": []})),
        (PodDisruptionBudget, "shop", json!({"spec": {"minAvailable": null, "maxUnavailable": 3}})),
        (Secret, "shop-app", json!({"data": {"password": "eA=="}})),
        (PersistentVolumeClaim, "shop-1", json!({"metadata": {"labels": null}})),
    ];
    for (kind, name, patch) in edits {
        let mut world = World::healthy(3);
        world.edit(kind, name, json!({"metadata": {"annotations": {"theirs": "kept"}}}));
        let before = world.get(kind, name).clone();
        world.edit(kind, name, patch);
        assert_eq!(world.settle(), [format!("patch {}", kind.named(name))]);
        assert_eq!(*world.get(kind, name), before);
    }
}

#[test]
fn an_object_that_howdah_did_not_make_stops_every_write() {
    let mut world = World::new(json!({}));
    world.snapshot.objects.insert(Service.named("shop-rw"), json!({"metadata": {"name": "shop-rw"}}));
    assert_eq!(world.settle(), NOTHING);
    world.expect(Stalled, "True NameTaken", "Service shop-rw");
}

#[test]
fn the_read_write_service_moves_only_to_a_primary_that_admits_clients() {
    let selected = |world: &World| world.get(Service, "shop-rw")["spec"]["selector"]["howdah.dev/instance"].clone();
    assert_eq!(selected(&World::started(3)), "none");

    let mut world = World::healthy(3);
    world.publish(&world.record().unwrap().opened().won_by(member(2)));
    world.answer(2).phase = Phase::Opening;
    world.settle();
    assert_eq!(selected(&world), "shop-1");
    assert_eq!(world.get(Pod, "shop-1-0")["metadata"]["labels"]["howdah.dev/role"], "primary");
    world.answer(2).phase = Phase::Serving;
    world.settle();
    assert_eq!(selected(&world), "shop-2");
    assert_eq!(world.get(Service, "shop-rw")["metadata"]["annotations"]["howdah.dev/epoch"], "2");
    assert_eq!(world.get(Pod, "shop-1-0")["metadata"]["labels"]["howdah.dev/role"], "standby");
}

#[test]
fn a_damaged_record_is_rebuilt_once_all_answer_and_a_newer_one_is_left() {
    let mut world = World::healthy(3);
    let claim = world.record().unwrap().voter_set;
    world.edit(ConfigMap, "shop-leadership", json!({"data": {"record": "{"}}));
    let answer = world.silence(3);
    assert_eq!(world.settle(), NOTHING);
    world.expect(Reconciling, "True Repairing", "shop-3");
    world.expect(Ready, "True Serving", "shop-1");
    world.snapshot.answers.insert("shop-3".into(), answer);
    world.settle();
    assert_eq!(world.record().unwrap().voter_set, claim);

    world.edit(ConfigMap, "shop-leadership", json!({"data": {"record": r#"{"format":2}"#}}));
    assert_eq!(world.settle(), NOTHING);
    world.expect(Stalled, "True NewerRecord", "Upgrade");
}

#[test]
fn a_pod_from_an_edited_template_is_replaced_only_if_it_stays_unready() {
    let mut world = World::healthy(3);
    let edit = json!({"metadata": {"generation": 2}, "spec": {"template": {"spec": {"nodeSelector": {"a": "b"}}}}});
    world.edit(StatefulSet, "shop-2", edit);
    world.edit(Pod, "shop-2-0", json!({"metadata": {"labels": {"controller-revision-hash": "edited"}}}));
    assert_eq!(world.settle(), ["reset StatefulSet shop-2"]);
    assert!(world.get(StatefulSet, "shop-2")["spec"]["template"]["spec"]["nodeSelector"].is_null());

    let unready = json!([{"type": "Ready", "status": "False", "lastTransitionTime": "2030-01-01T00:00:00Z"}]);
    world.edit(Pod, "shop-2-0", json!({"status": {"conditions": unready}}));
    assert_eq!(world.settle(), NOTHING);
    world.snapshot.now += SignedDuration::from_mins(1);
    assert_eq!(world.settle(), ["delete Pod shop-2-0"]);
}

#[test]
fn upgrading_the_operator_restarts_no_pod_even_an_unready_one() {
    let mut world = World::healthy(2);
    let unready = json!([{"type": "Ready", "status": "False", "lastTransitionTime": "2029-01-01T00:00:00Z"}]);
    world.edit(Pod, "shop-2-0", json!({"status": {"conditions": unready}}));
    world.environment.agent_image = "howdah:2".into();
    world.environment.postgres_image = "postgres:19".into();
    assert_eq!(world.settle(), ["reset StatefulSet shop-1", "reset StatefulSet shop-2"]);
    assert_eq!(world.get(StatefulSet, "shop-1")["spec"]["template"]["spec"]["containers"][0]["image"], "postgres:18");
    world.expect(Stalled, "False NotStalled", "");
}

#[test]
fn endpoints_that_do_not_follow_the_service_are_reported_and_nudged_ever_less_often() {
    let mut world = World::healthy(3);
    world.edit(Pod, "shop-1-0", json!({"status": {"podIPs": [{"ip": "2001:db8::1"}, {"ip": "192.0.2.1"}]}}));
    world.snapshot.endpoints = Some(["192.0.2.2".into()].into());
    assert_eq!(world.settle(), NOTHING);
    world.expect(Ready, "False Routing", "shop-rw does not lead to shop-1");
    for (seconds, is_nudged) in [(3, false), (2, true), (2, false), (3, true), (390, true), (60, false)] {
        world.wait(seconds);
        assert_eq!(world.settle(), ["patch Service shop-rw"][..usize::from(is_nudged)], "after {seconds} s more");
    }
    world.snapshot.endpoints = Some(["192.0.2.1".into()].into());
    world.wait(3600);
    assert_eq!(world.settle(), NOTHING);
    world.expect(Ready, "True Serving", "");
}

#[test]
fn the_other_services_are_nudged_while_a_running_pod_has_no_name() {
    let mut world = World::healthy(2);
    let agent = json!({"name": "agent", "state": {"running": {"startedAt": world.snapshot.now}}});
    world.edit(Pod, "shop-2-0", json!({"status": {"podIPs": [{"ip": "192.0.2.2"}], "initContainerStatuses": [agent]}}));
    world.snapshot.named_addresses = Some(["192.0.2.9".into()].into());
    assert_eq!(world.settle(), NOTHING);
    world.wait(4);
    assert_eq!(world.settle(), ["pods", "ro", "r"].map(|it| format!("patch Service shop-{it}")));
    world.snapshot.named_addresses = Some(["192.0.2.2".into()].into());
    world.wait(60);
    assert_eq!(world.settle(), NOTHING);
}
