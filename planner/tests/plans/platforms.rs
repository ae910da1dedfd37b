//! LimitRanges, OpenShift, Helm's labels, cloud identities, registries, autoscalers and the kernel.

use howdah_contract::tuning::Allowance;
use howdah_crds::status::ConditionType::{Healthy, Reconciling, Stalled};
use howdah_planner::model::instance::Instance;
use howdah_planner::model::kind::Kind::*;
use howdah_planner::status;
use howdah_planner::template::identity::recreated_account;
use serde_json::{Value, json};

use crate::changes::assert_settled;
use crate::live::Live;
use crate::stage::repository;
use crate::world::{NOTHING, World};

fn templates(world: &World) -> [&Value; 3] {
    let job = &world.get(CronJob, "shop-verify")["spec"]["jobTemplate"];
    [world.get(StatefulSet, "shop-1"), world.get(Deployment, "shop-pooler"), job].map(|it| &it["spec"]["template"])
}

/// A new cluster with a pod of each kind.
fn with_all_pods(mut fields: Value, prepare: impl FnOnce(&mut World)) -> World {
    (fields["pooler"], fields["backup"]) = (json!({}), json!({"repository": repository()}));
    let mut world = World::new(fields);
    prepare(&mut world);
    world.settle();
    world.expect(Stalled, "False NotStalled", "");
    // The CronJobs come with the data.
    (world.snapshot.status.system_id, world.snapshot.status.postgres_version) = (Some("7001".into()), Some(18));
    world.settle();
    world
}

fn limit(world: &mut World, mut item: Value) {
    item["type"] = item["type"].as_str().unwrap_or("Container").into();
    world.snapshot.platform.limits = vec![serde_json::from_value(item).unwrap()];
}

fn allowance(template: &Value) -> Allowance {
    let variables = template["spec"]["initContainers"][1]["env"].as_array().unwrap();
    let variable = variables.iter().find(|it| it["name"] == "HOWDAH_ALLOWANCE").unwrap();
    serde_json::from_str(variable["value"].as_str().unwrap()).unwrap()
}

#[test]
fn every_container_asks_for_what_the_limit_range_admits_and_postgres_is_tuned_for_what_it_gets() {
    let both = |cpu: &str, memory: &str| json!({"cpu": cpu, "memory": memory});
    let (least, small) = (both("50m", "64Mi"), both("100m", "192Mi"));
    // The ranges are as the API server stores them. Then the requests of postgres, the agent and a Job, and the tuning.
    for (range, expected, mebibytes, is_limited) in [
        (json!({}), "200m 512Mi, 10m 32Mi, 100m 128Mi", 512, false),
        (json!({"min": least, "defaultRequest": least}), "200m 512Mi, 50m 64Mi, 100m 128Mi", 512, false),
        (json!({"type": "Pod", "min": both("300m", "256Mi")}), "300m 512Mi, 10m 32Mi, 300m 256Mi", 512, false),
        (json!({"defaultRequest": small}), "100m 192Mi, 10m 32Mi, 100m 128Mi", 512, false),
        (
            json!({"min": least, "defaultRequest": least, "default": small}),
            "100m 192Mi, 50m 64Mi, 100m 128Mi",
            192,
            true,
        ),
        (
            json!({"default": both("1", "2Gi"), "maxLimitRequestRatio": both("4", "2")}),
            "250m 1Gi, 250m 1Gi, 250m 1Gi",
            1024,
            true,
        ),
    ] {
        let world = with_all_pods(json!({}), |world| limit(world, range.clone()));
        let [instance, _, job] = templates(&world);
        let containers =
            [&instance["spec"]["containers"][0], &instance["spec"]["initContainers"][1], &job["spec"]["containers"][0]];
        let said = containers
            .map(|it| ["cpu", "memory"].map(|name| it["resources"]["requests"][name].as_str().unwrap()).join(" "));
        assert_eq!(said.join(", "), expected, "{range}");
        let tuned = allowance(instance);
        assert_eq!(
            (tuned.memory_bytes, tuned.memory_limit_bytes.is_some()),
            (Some(mebibytes << 20), is_limited),
            "{range}"
        );
    }
    let world = with_all_pods(json!({"resources": {"requests": {"memory": "2Gi"}}}), |it| {
        let most = json!({"memory": "64Gi"});
        limit(it, json!({"max": most, "default": most, "defaultRequest": most}))
    });
    let tuned = allowance(templates(&world)[0]);
    assert_eq!([tuned.memory_bytes, tuned.memory_limit_bytes], [Some(2 << 30), Some(64 << 30)]);
    let world = with_all_pods(json!({"resources": {"limits": both("1", "1Gi")}}), |it| {
        limit(it, json!({"min": both("500m", "512Mi")}))
    });
    for template in templates(&world) {
        let install = &template["spec"]["initContainers"][0]["resources"];
        assert_eq!(install, &json!({"requests": both("500m", "512Mi"), "limits": both("500m", "512Mi")}));
    }
}

#[test]
fn a_template_that_only_howdah_changed_restarts_nothing_and_reaches_the_next_pod() {
    let mut live = Live::new(3);
    // As an earlier release made them.
    for n in 1..=3 {
        live.world.edit(
            Pod,
            &format!("shop-{n}-0"),
            json!({"metadata": {"annotations": {"howdah.dev/cloud-identity": null}}}),
        );
    }
    live.world.edit(ServiceAccount, "shop", json!({"metadata": {"annotations": {"eks.amazonaws.com/role-arn": "a"}}}));
    live.world.snapshot.status.run_as_user = None;
    live.world.snapshot.platform.assigned_user = Some(1_000_650_000);
    limit(&mut live.world, json!({"min": {"memory": "1Gi"}}));
    assert_eq!(live.settle(), "");
    assert_settled(&live);

    // Nor does it later, when a standby is unready for reasons of its own.
    let unready = json!({"type": "Ready", "status": "False", "lastTransitionTime": live.world.snapshot.now});
    live.world.edit(Pod, "shop-2-0", json!({"status": {"conditions": [unready]}}));
    live.world.wait(60);
    assert!(!live.world.settle().contains(&"delete Pod shop-2-0".to_owned()));

    live.world.remove(Pod, "shop-3-0");
    assert_eq!(live.settle(), "pod 3");
    let spec = &live.world.get(Pod, "shop-3-0")["spec"];
    assert_eq!(
        json!([spec["containers"][0]["resources"]["requests"]["memory"], spec["securityContext"]["runAsUser"]]),
        json!(["1Gi", 999])
    );
}

#[test]
fn all_pods_take_the_uid_that_openshift_assigns_and_data_keeps_its_own() {
    let mut world = with_all_pods(json!({}), |world| world.snapshot.platform.assigned_user = Some(1_000_650_000));
    world.snapshot.platform.assigned_user = None;
    world.settle();
    for template in templates(&world) {
        let context = &template["spec"]["securityContext"];
        assert_eq!([&context["runAsUser"], &context["fsGroup"]], [1_000_650_000; 2]);
    }
}

#[test]
fn a_charts_labels_are_taken_but_for_those_that_howdah_selects_by() {
    let label = |name: &str| format!("app.kubernetes.io/{name}");
    let labels: Value =
        ["name", "instance", "version", "managed-by", "component"].map(|it| (label(it), "chart")).into_iter().collect();
    let fields = json!({"podTemplate": {"metadata": {"labels": labels}}});
    let (world, healthy) = (with_all_pods(fields.clone(), |_| {}), World::healthy_with(1, fields));
    let pods = templates(&world).into_iter().chain([healthy.get(Pod, "shop-1-0")]);
    for (pod, component) in pods.zip(["database", "pooler", "backup", "database"]) {
        let of = |name| &pod["metadata"]["labels"][label(name)];
        assert_eq!(
            ["name", "instance", "version", "managed-by", "component"].map(of),
            ["chart", "chart", "chart", "howdah", component]
        );
    }
}

#[test]
fn a_sidecar_on_one_of_howdahs_ports_is_refused_before_any_restart() {
    let sidecar = |list: &str, port: Value| json!({"spec": {list: [{"name": "extra", "image": "x", "ports": [port]}]}});
    let mut live = Live::new(2);
    for (list, port) in [("containers", 9187), ("containers", 5432), ("initContainers", 7432), ("containers", 7433)] {
        let mut template = sidecar(list, json!({"containerPort": port}));
        template["spec"][if list == "containers" { "initContainers" } else { "containers" }] = Value::Null;
        assert_eq!(live.edit(json!({"podTemplate": template})), "");
        live.world.expect(
            Stalled,
            "True InvalidSpec",
            &format!("spec.podTemplate.spec.{list}[extra].ports has {port}"),
        );
    }
    // An earlier release accepted it.
    live.world.snapshot.status.accepted_spec = json!(live.world.snapshot.spec);
    live.world.pass();
    live.world.expect(Stalled, "False NotStalled", "");
    live.edit(json!({"podTemplate": sidecar("containers", json!({"containerPort": 9187, "protocol": "UDP"}))}));
    assert_settled(&live);
}

#[test]
fn a_cloud_identity_that_comes_later_rolls_the_pods_once_and_is_kept_from_postgres() {
    let mut live = Live::new(2);
    let mut annotate = |name: &str, value: Value| {
        live.world.edit(ServiceAccount, "shop", json!({"metadata": {"annotations": {name: value}}}));
        live.settle()
    };
    assert_eq!(annotate("example.com/owner", json!("sales")), "");
    assert_eq!(annotate("eks.amazonaws.com/role-arn", json!("a")), "pod 2, switchover 2, pod 1");
    assert_eq!(annotate("eks.amazonaws.com/role-arn", Value::Null), "");
    let account = json!({"serviceAccount": {"annotations": {"azure.workload.identity/client-id": "b"}}});
    assert_eq!(live.edit(account), "pod 1, switchover 1, pod 2");
    let annotations = &live.world.get(Pod, "shop-1-0")["metadata"]["annotations"];
    assert_eq!(annotations["eks.amazonaws.com/skip-containers"], "install,postgres,old-postgres");
    assert_eq!(annotations["azure.workload.identity/skip-containers"], "install;postgres;old-postgres");
}

#[test]
fn agents_get_a_token_for_an_hour_after_their_account_was_made_again() {
    let mut world = World::healthy(1);
    let created = |world: &World| json!({"metadata": {"creationTimestamp": world.snapshot.now}});
    let is_due = |world: &World| recreated_account(&world.snapshot, &Instance::of(&world.snapshot, 1)) == Some("shop");
    world.edit(ServiceAccount, "shop", created(&world));
    world.edit(Pod, "shop-1-0", created(&world));
    assert!(!is_due(&world));
    world.wait(1);
    world.edit(ServiceAccount, "shop", created(&world));
    assert!(is_due(&world));
    world.wait(3600);
    assert!(!is_due(&world));
}

#[test]
fn no_instance_stops_before_its_node_has_the_new_images() {
    let sidecar = json!({"podTemplate": {"spec": {"containers": [{"name": "extra", "image": "extra:1"}]}}});
    for (edit, container, image) in
        [(json!({"image": "postgres:18.7"}), "postgres", "postgres:18.7"), (sidecar, "extra", "extra:1")]
    {
        let mut world = World::healthy(1);
        world.edit_spec(edit);
        let writes = world.settle();
        let job = world.pulls().remove(0);
        assert_eq!(writes, [format!("create Job {job}")]);
        let pod = &world.get(Job, &job)["spec"]["template"];
        let seen = json!([
            pod["spec"]["nodeName"],
            pod["spec"]["containers"][0]["image"],
            pod["metadata"]["labels"]["howdah.dev/instance"]
        ]);
        assert_eq!(seen, json!(["node-1", image, null]));

        let waiting = |reason: &str| {
            let own = json!([{"name": container, "state": {"waiting": {"reason": reason}}}]);
            json!({"phase": "Pending", "initContainerStatuses": [{"name": "install", "containerID": "1"}], "containerStatuses": own})
        };
        world.give_pod(&job, waiting("PodInitializing"));
        world.wait(3600);
        assert_eq!(world.settle(), NOTHING);
        world.expect(Reconciling, "True Changing", "The node of shop-1 pulls");
        world.give_pod(&job, waiting("ImagePullBackOff"));
        assert_eq!(world.settle(), NOTHING);
        world.expect(Stalled, "True CannotStart", &format!("shop-1 cannot pull the image {image}"));

        world.give_pod(&job, json!({"phase": "Running"}));
        let writes = world.settle();
        assert!(writes[1].ends_with("Pod shop-1-0") && world.pulls().is_empty(), "{writes:?}");
    }
}

#[test]
fn a_pull_that_is_refused_or_gets_no_pod_or_no_sandbox_holds_a_change_up_only_briefly() {
    for (refused, has_pod, seconds) in [(Some(Job), false, 0), (None, false, 30), (None, true, 120)] {
        let mut world = World::healthy(1);
        world.refused = refused;
        world.edit_spec(json!({"image": "postgres:18.7"}));
        world.pass();
        if has_pod {
            world.give_pod(&world.pulls()[0], json!({"phase": "Pending"}));
        }
        world.wait(seconds);
        assert!(world.settle().contains(&"swap Pod shop-1-0".to_owned()), "{seconds}");
    }
}

#[test]
fn autoscalers_leave_the_primary_alone_but_never_for_good() {
    let held = |live: &mut Live| {
        live.settle();
        let holds = |n: &u64| {
            let annotations = &live.world.get(Pod, &format!("shop-{n}-0"))["metadata"]["annotations"];
            assert_eq!(
                annotations["cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes"],
                "howdah-install,howdah-tmp"
            );
            let is_held = annotations["karpenter.sh/do-not-disrupt"] == "true";
            assert_eq!(annotations["cluster-autoscaler.kubernetes.io/safe-to-evict"] == "false", is_held);
            is_held
        };
        (1..=3).filter(holds).collect::<Vec<_>>()
    };
    let (mut live, none) = (Live::new(3), [0; 0]);
    assert_eq!(held(&mut live), [1]);
    live.world.wait(24 * 3600);
    assert_eq!(held(&mut live), none);
    live.world.edit(
        ConfigMap,
        "shop-leadership",
        json!({"metadata": {"annotations": {"howdah.dev/switchover": "shop-3@1"}}}),
    );
    assert_eq!(held(&mut live), [3]);
    live.world.snapshot.cordoned_nodes = ["node-3".to_owned()].into();
    assert_eq!(held(&mut live), none);
    live.world.snapshot.cordoned_nodes.clear();
    live.world.edit_spec(json!({"maintenanceWindow": {"cron": "0 3 * * *", "duration": "1h"}}));
    live.world.wait(48 * 3600);
    assert_eq!(held(&mut live), [3]);
    live.world.wait(3 * 3600);
    assert_eq!(held(&mut live), none);
}

#[test]
fn a_volume_that_does_not_attach_is_named_and_stalls_if_it_lasts() {
    let mut world = World::healthy(3);
    world.silence(3);
    let scheduled = json!({"type": "PodScheduled", "status": "True", "lastTransitionTime": world.snapshot.now});
    world.edit(
        Pod,
        "shop-3-0",
        json!({"status": {"conditions": [scheduled], "initContainerStatuses": [], "containerStatuses": []}}),
    );
    world.snapshot.warnings.insert("shop-3".into(), "Multi-Attach error for volume pv".into());
    world.settle();
    world.expect(Healthy, "False InstancesNotReady", "shop-3 does not start: Multi-Attach error");
    world.expect(Stalled, "False NotStalled", "");
    world.wait(120);
    world.settle();
    world.expect(Stalled, "True CannotStart", "shop-3 does not start: Multi-Attach error");
}

#[test]
fn a_kill_for_want_of_memory_is_named_with_its_remedy_for_a_day() {
    let mut world = World::healthy(3);
    let (before, killed) = (
        world.snapshot.status.clone(),
        json!({"reason": "OOMKilled", "exitCode": 137, "finishedAt": world.snapshot.now}),
    );
    let container = json!({"name": "postgres", "state": {"running": {}}, "lastState": {"terminated": killed}});
    world.edit(Pod, "shop-2-0", json!({"status": {"containerStatuses": [container]}}));
    world.settle();
    world.expect(
        Healthy,
        "True AllInstancesReady",
        "shop-2 had a container postgres that was OOMKilled: raise the memory in spec.resources",
    );
    let reasons =
        |before, after| status::events::events(before, after).into_iter().map(|it| it.reason).collect::<Vec<_>>();
    let noted = world.snapshot.status.clone();
    assert_eq!(reasons(&before, &noted), ["OOMKilled"]);
    world.wait(24 * 3600);
    world.settle();
    assert_eq!(reasons(&noted, &world.snapshot.status), NOTHING);
    assert_eq!(world.snapshot.status.condition(Healthy), before.condition(Healthy));
}
