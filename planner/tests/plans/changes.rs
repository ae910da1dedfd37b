//! Edits of a cluster that serves.

use howdah_crds::status::ConditionType::{Healthy, Ready, Reconciling, SizeIgnored, Stalled};
use howdah_crds::status::Phase;
use howdah_planner::model::kind::Kind::*;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};

use crate::live::{BAD, Live};
use crate::world::{NOTHING, member};

fn parameters(parameters: Value) -> Value {
    json!({"postgres": {"parameters": parameters}})
}

fn memory(size: &str) -> Value {
    json!({"resources": {"limits": {"memory": size}}})
}

#[track_caller]
pub fn assert_settled(live: &Live) {
    live.world.expect(Stalled, "False NotStalled", "");
    live.world.expect(Healthy, "True AllInstancesReady", "");
    live.world.expect(Reconciling, "False Settled", "");
    assert_eq!(live.world.config().fallbacks, []);
}

#[test]
fn each_edit_takes_the_least_that_will_do_with_the_primary_last() {
    let lower = json!({"max_connections": 50});
    let cases = [
        (3, json!({"image": "postgres:18.7"}), "image 3, image 2, switchover 2, image 1"),
        (3, memory("1Gi"), "pod 3, pod 2, switchover 2, pod 1"),
        (3, json!({"image": "postgres:18.7", "placement": {"zones": "Off"}}), "pod 3, pod 2, switchover 2, pod 1"),
        (3, json!({"serviceAccount": {"name": "other"}}), "pod 3, pod 2, switchover 2, pod 1"),
        (3, parameters(json!({"work_mem": "8MB"})), ""),
        (3, json!({"failover": {"after": "9s"}, "durability": "Available"}), ""),
        (3, parameters(json!({"max_connections": 200})), "restart 3, restart 2, switchover 2"),
        (3, parameters(lower.clone()), "restart 1, restart 3, restart 2"),
        (
            3,
            parameters(json!({"max_connections": 50, "shared_buffers": "1GB"})),
            "restart 3, restart 2, restart 1, restart 3, restart 2",
        ),
        (1, json!({"image": "postgres:18.7"}), "image 1"),
        (1, memory("1Gi"), "pod 1"),
        (1, parameters(lower), "restart 1"),
        (3, json!({"instances": 5}), "pod 4, pod 5"),
        (3, json!({"instances": 1}), "stop 2, stop 3"),
        (1, json!({"storage": {"className": "fast"}}), "pod 11, switchover 11, stop 1"),
        (
            3,
            json!({"storage": {"size": "20Gi"}, "image": "postgres:18.7"}),
            "pod 13, stop 3, pod 12, stop 2, pod 11, switchover 11, stop 1",
        ),
    ];
    for (instances, edit, story) in cases {
        let mut live = Live::new(instances);
        live.world.edit_spec(edit.clone());
        live.round();
        if !story.is_empty() {
            assert!(!live.world.snapshot.status.is(Healthy), "{edit}");
            live.world.expect(Reconciling, "True Changing", "shop-");
        }
        assert_eq!(live.settle(), story, "{edit}");
        assert_settled(&live);
    }
}

#[test]
fn the_switchover_lets_kube_proxy_rest_whatever_the_kubelets_clock_says() {
    for (seconds_ago, waits) in [(0, true), (1, true), (2, false), (-1, true), (-3600, false)] {
        let mut live = Live::new(2);
        live.world.edit_spec(json!({"image": "postgres:18.7"}));
        let is_back = |live: &Live| live.world.get(Pod, "shop-2-0")["status"]["conditions"][0]["status"] == "True";
        assert!((0..20).any(|_| live.round() && !is_back(&live)));
        assert!((0..20).any(|_| (live.round(), is_back(&live)).1));

        let time = live.world.snapshot.now - jiff::SignedDuration::from_secs(seconds_ago);
        let ready = json!({"type": "Ready", "status": "True", "lastTransitionTime": time});
        live.world.edit(Pod, "shop-2-0", json!({"status": {"conditions": [ready]}}));
        live.world.pass();
        let words = if waits { "once the Services have taken in shop-2" } else { "shop-2 takes over" };
        live.world.expect(Reconciling, "True Changing", words);
        assert_eq!(live.settle(), "image 2, switchover 2, image 1");
    }
}

#[test]
fn a_canary_that_fails_stops_the_rollout_and_reverting_heals_it() {
    let mut live = Live::new(3);
    assert_eq!(live.edit(json!({"image": BAD})), "image 3");
    live.world.expect(Stalled, "True CannotStart", "shop-3 cannot pull the image bad");
    live.world.expect(Ready, "True Serving", "");

    // Another that loses its pod comes back as it was.
    live.world.remove(Pod, "shop-2-0");
    assert_eq!(live.settle(), "pod 2");
    assert_eq!(live.world.get(Pod, "shop-2-0")["spec"]["containers"][0]["image"], "postgres:18");

    assert_eq!(live.edit(json!({"image": null})), "pod 3");
    assert_settled(&live);
    assert_eq!(live.world.snapshot.status.image.as_deref(), Some("postgres:18"));
}

#[test]
fn a_revert_heals_at_once_whatever_the_agent_of_a_missing_container_reports() {
    for phase in [Phase::Stopping, Phase::Waiting, Phase::Cloning, Phase::Rewinding] {
        for instances in [1, 2, 3] {
            let mut live = Live::new(instances);
            live.stranded_phase = phase;
            assert_eq!(live.edit(json!({"image": BAD})), format!("image {instances}"));
            assert_eq!(live.edit(json!({"image": null})), format!("pod {instances}"), "{phase:?}");
            assert_settled(&live);
        }
    }
}

#[test]
fn a_parameter_that_the_canary_cannot_start_with_goes_no_further() {
    let mut live = Live::new(3);
    assert_eq!(live.edit(parameters(json!({"shared_buffers": BAD}))), "restart 3");
    live.world.expect(Stalled, "True InvalidSpec", "it does not start");
    assert_eq!(live.world.config().fallbacks[0].parameters.len(), 0);
    assert_eq!(live.edit(parameters(json!(null))), "");
    assert_settled(&live);
}

#[test]
fn nothing_is_touched_while_a_voter_is_missed() {
    let mut live = Live::new(3);
    let answer = live.world.silence(2);
    live.world.edit_spec(json!({"image": "postgres:18.7"}));
    assert_eq!(live.world.settle(), NOTHING);
    live.world.expect(Reconciling, "True Changing", "once shop-2 works");
    live.world.snapshot.answers.insert("shop-2".to_owned(), answer);
    assert_eq!(live.settle(), "image 3, image 2, switchover 2, image 1");
}

#[test]
fn the_old_primary_is_left_alone_until_the_service_leads_to_the_new() {
    let mut live = Live::new(2);
    live.world.edit(Pod, "shop-1-0", json!({"status": {"podIPs": [{"ip": "10.0.0.1"}]}}));
    live.world.edit(Pod, "shop-2-0", json!({"status": {"podIPs": [{"ip": "10.0.0.2"}]}}));
    live.world.snapshot.endpoints = Some(["10.0.0.1".to_owned()].into());
    live.world.edit_spec(json!({"image": "postgres:18.7"}));
    (0..40).for_each(|_| _ = live.round());
    assert_eq!(live.story, ["image 2", "switchover 2"]);
    live.world.snapshot.endpoints = Some(["10.0.0.2".to_owned()].into());
    assert_eq!(live.settle(), "image 2, switchover 2, image 1");
}

#[test]
fn switchovers_that_never_reach_the_standby_are_given_up() {
    let mut live = Live::new(2);
    live.world.edit_spec(json!({"image": "postgres:18.7"}));
    while live.world.snapshot.status.switchover_epoch.is_none() {
        live.round();
    }
    for _ in 0..3 {
        let record = live.world.record().unwrap();
        live.world.publish(&record.opened().won_by(member(1)));
    }
    assert_eq!(live.settle(), "image 2, switchover 2");
    live.world.expect(Stalled, "True CannotSwitchOver", "three elections");
    assert_eq!(live.edit(json!({"failover": {"after": "4s"}})), "switchover 2, image 1");
}

#[test]
fn the_window_holds_back_restarts_and_nothing_else() {
    let mut live = Live::new(3);
    live.edit(json!({"maintenanceWindow": {"cron": "0 3 * * *", "duration": "1h"}}));
    live.world.environment.agent_image = "howdah:2".into();
    assert_eq!(live.edit(json!({"instances": 4, "image": "postgres:18.7"})), "pod 4, agent 3, agent 2, agent 1");
    live.world.expect(Reconciling, "True Deferred", "shop-1, shop-2 and shop-3 waits");
    live.world.expect(Healthy, "False Deferred", "opens at 2030-01-01T03:00:00Z");
    live.world.wait(3 * 3600);
    assert_eq!(live.settle(), "image 3, image 2, switchover 2, image 1");
}

#[test]
fn the_default_image_moves_only_when_it_is_followed_and_only_within_its_major() {
    let mut live = Live::new(1);
    live.world.environment.postgres_image = "postgres:18.7".into();
    assert_eq!(live.settle(), "");
    assert_eq!(live.edit(json!({"imageUpdates": "Follow"})), "image 1");
    live.world.environment.postgres_image = "postgres:19.0".into();
    assert_eq!(live.settle(), "");
    assert_settled(&live);
    assert_eq!(live.edit(json!({"image": "postgres:17"})), "");
    live.world.expect(Stalled, "True InvalidSpec", "names PostgreSQL 17, and the data is of 18");
}

#[test]
fn agents_are_updated_one_at_a_time_when_the_fleet_has_a_permit_and_a_bad_one_is_taken_back() {
    let mut live = Live::new(3);
    live.edit(json!({"agentUpdates": "Pinned"}));
    live.world.environment.agent_image = "howdah:2".into();
    assert_eq!(live.settle(), "");
    live.world.snapshot.agent_permits_taken = 3;
    assert_eq!(live.edit(json!({"agentUpdates": null})), "");
    live.world.expect(Reconciling, "True Changing", "wait for a permit");
    live.world.snapshot.agent_permits_taken = 0;
    assert_eq!(live.settle(), "agent 3, agent 2, agent 1");
    assert_settled(&live);

    live.world.environment.agent_image = BAD.into();
    assert_eq!(live.settle(), "agent 3");
    live.world.expect(Stalled, "True CannotStart", "HOWDAH_AGENT_IMAGE");
    live.world.wait(3600);
    assert_eq!(live.settle(), "");
    live.world.snapshot.agent_permits_taken = 3;
    live.world.environment.agent_image = "howdah:2".into();
    assert_eq!(live.settle(), "agent 3");
    assert_settled(&live);
}

#[test]
fn scaling_down_spares_the_primary_and_waits_for_those_that_stay() {
    let mut live = Live::new(3);
    live.world.edit(
        ConfigMap,
        "shop-leadership",
        json!({"metadata": {"annotations": {"howdah.dev/switchover": "shop-3@1"}}}),
    );
    assert_eq!(live.settle(), "switchover 3");

    let answer = live.world.silence(3);
    live.world.edit_spec(json!({"instances": 2}));
    assert!(live.world.settle().iter().all(|write| !write.starts_with("delete")));
    assert_eq!(live.world.config().leaving.len(), 0);
    live.world.snapshot.answers.insert("shop-3".to_owned(), answer);
    assert_eq!(live.settle(), "stop 2");
    assert_eq!(live.ordinals(PersistentVolumeClaim), [1, 3]);
    assert_settled(&live);
    assert_eq!(live.edit(json!({"instances": 4})), "pod 2, pod 4");
}

#[test]
fn scaling_down_keeps_a_fenced_instance_until_the_fence_is_lifted() {
    let mut live = Live::new(3);
    let mut fence = |value: Value, instances: u64| {
        let annotations = json!({"fence.howdah.dev/shop-3": value});
        live.world.edit(ConfigMap, "shop-leadership", json!({"metadata": {"annotations": annotations}}));
        live.edit(json!({"instances": instances}));
        (live.ordinals(Pod), live.ordinals(PersistentVolumeClaim))
    };
    assert_eq!(fence(json!("true"), 3), (vec![1, 2], vec![1, 2, 3]));
    assert_eq!(fence(json!("true"), 2), (vec![1, 2], vec![1, 2, 3]));
    assert_eq!(fence(Value::Null, 2), (vec![1, 2], vec![1, 2]));
    assert_settled(&live);
}

#[test]
fn an_image_that_the_runtime_refuses_is_reported_in_its_words() {
    let mut live = Live::new(3);
    live.edit(json!({"image": BAD}));
    let waiting = json!({"reason": "ImageInspectError", "message": "short name mode is enforcing"});
    let container = json!({"name": "postgres", "state": {"waiting": waiting}});
    live.world.edit(Pod, "shop-3-0", json!({"status": {"containerStatuses": [container]}}));
    live.settle();
    live.world.expect(Stalled, "True CannotStart", "shop-3 cannot start its container postgres: short name mode");
}

#[test]
fn volumes_grow_in_place_where_they_can_and_shrink_only_when_allowed() {
    let mut live = Live::new(2);
    live.edit(json!({"storage": {"className": "elastic"}}));
    assert_eq!(live.edit(json!({"storage": {"size": "20Gi"}})), "");
    assert_eq!(live.world.get(PersistentVolumeClaim, "shop-12")["spec"]["resources"]["requests"]["storage"], "20Gi");
    assert_eq!(live.world.config().volume_bytes, 20 << 30);

    assert_eq!(live.edit(json!({"instances": 3, "storage": {"size": "5Gi"}})), "pod 3");
    live.world.expect(SizeIgnored, "True VolumesAreLarger", "keep their 20Gi");
    assert_eq!(live.world.get(PersistentVolumeClaim, "shop-3")["spec"]["resources"]["requests"]["storage"], "20Gi");
    assert_settled(&live);

    let story = live.edit(json!({"storage": {"allowShrink": true}}));
    assert_eq!(story, "pod 13, stop 3, pod 22, stop 12, pod 21, switchover 21, stop 11");
    live.world.expect(SizeIgnored, "False NotIgnored", "");
    assert_eq!(live.world.config().volume_bytes, 5 << 30);
}

#[test]
fn a_move_that_is_reverted_withdraws_the_new_instance() {
    let mut live = Live::new(3);
    live.world.edit_spec(json!({"storage": {"className": "fsat"}}));
    live.world.settle();
    assert_eq!(live.ordinals(PersistentVolumeClaim), [1, 2, 3, 13]);
    live.world.edit_spec(json!({"storage": {"className": null}}));
    live.world.settle();
    assert_eq!(live.ordinals(PersistentVolumeClaim), [1, 2, 3]);
}

#[test]
fn an_eviction_is_allowed_only_if_the_other_voters_can_commit() {
    let budget = |live: &Live| live.world.get(PodDisruptionBudget, "shop")["spec"]["minAvailable"].clone();
    let mut live = Live::new(3);
    assert_eq!(budget(&live), 2);
    let record = live.world.record().unwrap();
    let mut claim = record.voter_set.clone();
    claim.voters.remove(&member(3));
    live.world.publish(&record.with_voter_set(claim));
    live.world.settle();
    assert_eq!(budget(&live), 3, "shop-3 is ready, and no voter");

    // Two under Strict can spare neither, so a drain has one replaced, whatever the window says.
    let window = json!({"cron": "0 3 * * *", "duration": "1h"});
    live.edit(json!({"instances": 2, "durability": "Strict", "maintenanceWindow": window}));
    assert_eq!(budget(&live), 2);
    live.world.snapshot.cordoned_nodes = ["node-1".to_owned()].into();
    assert_eq!(live.settle(), "pod 11, switchover 11, stop 1");
}

#[test]
fn a_switchover_goes_to_a_node_that_is_not_cordoned() {
    let mut live = Live::new(3);
    live.world.snapshot.cordoned_nodes = ["node-2".to_owned()].into();
    assert_eq!(live.edit(json!({"image": "postgres:18.7"})), "image 3, image 2, switchover 3, image 1");
    assert_eq!(live.world.config().cordoned, ["shop-2".to_owned()].into());
}

#[test]
fn a_cluster_wakes_as_it_was_and_then_rolls() {
    let mut live = Live::new(3);
    assert_eq!(live.edit(json!({"hibernate": true})), "stop 1, stop 2, stop 3");
    live.world.expect(Ready, "False Hibernated", "spec.hibernate");
    live.world.expect(Reconciling, "False Settled", "");
    assert_eq!(live.edit(json!({"image": "postgres:18.7"})), "");
    let story = live.edit(json!({"hibernate": null}));
    assert_eq!(story, "pod 1, pod 2, pod 3, image 3, image 2, switchover 2, image 1");
    assert_settled(&live);
}

fn delete_claim(live: &mut Live, name: &str) {
    let now = live.world.snapshot.now;
    live.world.edit(PersistentVolumeClaim, name, json!({"metadata": {"deletionTimestamp": now}}));
}

#[test]
fn no_edit_stops_the_pod_that_holds_the_last_copy_or_removes_the_copies_that_will_last() {
    let mut live = Live::new(1);
    delete_claim(&mut live, "shop-1");
    assert_eq!(live.edit(json!({"hibernate": true, "resources": {"limits": {"memory": "1Gi"}}})), "");
    live.world.expect(Stalled, "True LastCopy", "shop-1");

    let mut live = Live::new(3);
    delete_claim(&mut live, "shop-1");
    live.world.edit_spec(json!({"instances": 1}));
    let deleted: Vec<String> = live
        .world
        .pass()
        .into_iter()
        .filter(|write| write.starts_with("delete") && !write.contains("Budget"))
        .collect();
    assert_eq!((deleted, live.world.config().leaving.len()), (vec!["delete Pod shop-1-0".to_owned()], 0));
}

#[test]
fn a_bad_template_stays_with_its_canary_through_an_outage_and_a_revert_heals_beside_a_sick_standby() {
    let mut live = Live::new(3);
    live.edit(json!({"image": BAD}));
    let primary = live.world.silence(1);
    live.world.unschedule(2);
    live.world.wait(60);
    let writes = live.world.settle();
    assert!(writes.iter().all(|write| !write.contains("delete Pod ") && !write.contains("StatefulSet")), "{writes:?}");

    live.world.snapshot.answers.insert("shop-1".to_owned(), primary);
    live.world.edit_spec(json!({"image": null}));
    assert!(live.world.settle().contains(&"delete Pod shop-3-0".to_owned()));
}

#[test]
fn commits_wait_for_more_copies_only_once_the_new_instances_vote() {
    let mut live = Live::new(3);
    live.world.edit_spec(json!({"instances": 5}));
    live.world.settle();
    assert_eq!((live.world.config().instances.len(), live.world.config().quorum_size), (5, Some(3)));
    live.settle();
    assert_eq!(live.world.record().unwrap().voter_set.copies, 3);
    live.world.remove(Pod, "shop-5-0");
    (0..2).for_each(|_| _ = live.round());
    assert_eq!((live.world.record().unwrap().voter_set.voters.len(), live.world.config().quorum_size), (4, Some(5)));
}

#[test]
fn a_larger_size_cures_an_instance_that_is_down_and_corrects_an_expansion_that_failed() {
    let mut live = Live::new(3);
    live.world.answer(2).phase = howdah_crds::status::Phase::Waiting;
    live.world.edit_spec(json!({"storage": {"size": "20Gi"}}));
    assert!(live.world.settle().contains(&"create PersistentVolumeClaim shop-12".to_owned()));

    let mut live = Live::new(1);
    live.world.snapshot.expandable_classes = ["plain".to_owned()].into();
    for size in ["2000Gi", "20Gi"] {
        live.world.edit_spec(json!({"storage": {"size": size}}));
        live.world.settle();
        assert_eq!(live.world.get(PersistentVolumeClaim, "shop-1")["spec"]["resources"]["requests"]["storage"], size);
    }
}

#[test]
fn an_image_that_the_kubelet_takes_for_the_same_holds_the_rollout_up_only_for_a_while() {
    let mut live = Live::new(3);
    live.world.edit_spec(json!({"image": "postgres:18.7"}));
    live.round();
    assert_eq!(live.world.settle()[..2], ["reset StatefulSet shop-3", "swap Pod shop-3-0"]);
    live.world.wait(120);
    assert_eq!(live.world.settle()[..2], ["reset StatefulSet shop-2", "swap Pod shop-2-0"]);
}

/// [`Live::round`] checks at each step that one instance stops at a time, and that no voter is removed.
#[test]
fn any_run_of_edits_ends_in_the_last_one_though_the_operator_keeps_dying() {
    let edits = [
        json!({"image": "postgres:18.1"}),
        json!({"image": "postgres:18.2"}),
        memory("1Gi"),
        memory("2Gi"),
        parameters(json!({"max_connections": 50})),
        parameters(json!({"max_connections": 200})),
        parameters(json!({"shared_buffers": "1GB"})),
        json!({"instances": 1}),
        json!({"instances": 2}),
        json!({"instances": 4}),
        json!({"storage": {"className": "elastic"}}),
        json!({"storage": {"className": "plain"}}),
    ];
    for seed in 0..12 {
        let (mut live, mut rng) = (Live::new(3), StdRng::seed_from_u64(seed));
        for _ in 0..4 {
            live.world.edit_spec(edits.choose(&mut rng).unwrap().clone());
            for _ in 0..rng.random_range(0..12) {
                live.world.writes_left = rng.random_bool(0.3).then(|| rng.random_range(0..3));
                live.round();
            }
        }
        live.world.writes_left = None;
        println!("seed {seed}: {}", live.settle());
        assert_settled(&live);
        let spec = live.world.snapshot.spec.clone();
        assert_eq!(live.ordinals(PersistentVolumeClaim).len(), spec.instances as usize);
        for n in live.ordinals(Pod) {
            let container = &live.world.get(Pod, &format!("shop-{n}-0"))["spec"]["containers"][0];
            assert_eq!(container["image"], spec.image.as_deref().unwrap_or("postgres:18"));
            assert_eq!(container["resources"]["limits"], json!(spec.resources.limits));
            let class = &live.world.get(PersistentVolumeClaim, &format!("shop-{n}"))["spec"]["storageClassName"];
            assert_eq!(class, spec.storage.class_name.as_deref().unwrap_or("plain"));
        }
    }
}

#[test]
fn a_volume_for_wal_is_added_grown_and_removed_with_its_instance() {
    let mut live = Live::of(crate::world::World::healthy_with(2, json!({"storage": {"className": "elastic"}})), 18);
    let wal = |size: &str| json!({"storage": {"wal": {"size": size}}});
    assert_eq!(live.edit(wal("1Gi")), "pod 12, stop 2, pod 11, switchover 11, stop 1");
    assert_eq!(live.world.names(PersistentVolumeClaim), ["shop-11", "shop-11-wal", "shop-12", "shop-12-wal"]);
    assert_eq!(live.edit(wal("2Gi")), "");
    assert_eq!(live.world.get(PersistentVolumeClaim, "shop-12-wal")["status"]["capacity"]["storage"], "2Gi");
    assert_eq!(live.world.config().wal_scale_bytes, Some(4 << 30));
    assert_eq!(live.edit(wal("1Gi")), "");
    live.world.expect(SizeIgnored, "True VolumesAreLarger", "spec.storage.wal.size is 1Gi");

    delete_claim(&mut live, "shop-12-wal");
    assert!(live.world.pass().contains(&"delete Pod shop-12-0".to_owned()));
    live.world.remove(PersistentVolumeClaim, "shop-12-wal");
    assert_eq!(live.settle(), "pod 12");

    assert_eq!(live.edit(json!({"storage": {"wal": null}})), "pod 22, stop 12, pod 21, switchover 21, stop 11");
    assert_eq!(live.world.names(PersistentVolumeClaim), ["shop-21", "shop-22"]);
    assert_settled(&live);
}

#[test]
fn switchovers_that_keep_being_refused_are_given_up() {
    let mut live = Live::new(2);
    live.world.edit_spec(json!({"image": "postgres:18.7"}));
    while live.story.is_empty() || !live.world.snapshot.answers["shop-2"].ready {
        live.round();
    }
    live.world.wait(2);
    for asks in [true, true, false] {
        live.world.edit(
            ConfigMap,
            "shop-leadership",
            json!({"metadata": {"annotations": {"howdah.dev/switchover": null}}}),
        );
        assert_eq!(live.world.settle().contains(&"patch ConfigMap shop-leadership".to_owned()), asks);
        live.world.wait(61);
    }
    live.world.expect(Stalled, "True CannotSwitchOver", "refusals");
}

#[test]
fn a_rollback_fixes_a_pod_that_was_made_with_the_bad_agent() {
    let mut live = Live::new(3);
    live.world.snapshot.agent_permits_taken = 3;
    let good = std::mem::replace(&mut live.world.environment.agent_image, BAD.into());
    live.settle();
    live.world.remove(Pod, "shop-2-0");
    assert_eq!(live.settle(), "pod 2");
    (live.world.environment.agent_image, live.world.snapshot.agent_permits_taken) = (good, 0);
    live.world.wait(30);
    assert_eq!(live.settle(), "agent 2");
    assert_settled(&live);
}
