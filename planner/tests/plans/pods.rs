use howdah_crds::status::ConditionType::Stalled;
use howdah_planner::model::kind::Kind::StatefulSet;
use howdah_planner::template::merge::check_shape;
use serde_json::{Value, json};

use crate::world::{NOTHING, World};

fn pod_spec(fields: Value) -> Value {
    let mut world = World::new(fields);
    world.settle();
    world.expect(Stalled, "False NotStalled", "");
    let template = &world.get(StatefulSet, "shop-1")["spec"]["template"];
    let mut flaws = Default::default();
    check_shape(template, "template", &mut flaws);
    assert_eq!(flaws.or(()), Ok(()));
    template["spec"].clone()
}

#[test]
fn the_default_pod() {
    let mut spec = pod_spec(json!({}));
    spec.sort_all_objects();
    insta::assert_snapshot!(serde_yaml_ng::to_string(&spec).unwrap());
}

#[test]
fn a_template_is_merged_by_name() {
    let spec = pod_spec(json!({"podTemplate": {"spec": {
        "securityContext": {"runAsUser": 70},
        "affinity": {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1}]}},
        "volumes": [{"name": "howdah-shm", "emptyDir": {"medium": "Memory", "sizeLimit": "1Gi"}}],
        "containers": [{"name": "exporter", "image": "x"}, {"name": "postgres", "env": [{"name": "TZ", "value": "UTC"}]}],
        "initContainers": [{"name": "agent", "resources": {"requests": {"cpu": 1}}}],
    }}}));
    let names = |list: &Value| list.as_array().unwrap().iter().map(|it| it["name"].clone()).collect::<Value>();
    assert_eq!(names(&spec["containers"]), json!(["postgres", "exporter"]));
    assert_eq!(names(&spec["containers"][0]["env"]), json!(["PGDATA", "PGHOST", "PGUSER", "TZ"]));
    assert_eq!(spec["containers"][1]["securityContext"]["capabilities"]["drop"], json!(["ALL"]));
    assert_eq!(spec["initContainers"][1]["resources"]["requests"], json!({"cpu": "1", "memory": "32Mi"}));
    assert_eq!(spec["securityContext"]["fsGroup"], 70);
    assert_eq!(spec["volumes"][0]["emptyDir"]["sizeLimit"], "1Gi");
    assert_eq!(spec["affinity"]["podAntiAffinity"]["preferredDuringSchedulingIgnoredDuringExecution"][1]["weight"], 1);
}

#[test]
fn a_template_cannot_take_away_what_howdah_needs() {
    let postgres = |field: &str, value: Value| json!({"spec": {"containers": [{"name": "postgres", field: value}]}});
    let cases = [
        (postgres("command", json!(["postgres"])), "spec.containers[postgres].command"),
        (postgres("args", json!(["-c"])), "spec.containers[postgres].args"),
        (postgres("image", json!("other")), "spec.containers[postgres].image"),
        (postgres("env", json!([{"name": "PGDATA", "value": "/tmp"}])), "spec.containers[postgres].env[PGDATA]"),
        (postgres("env", json!([{"name": "N", "value": 1}])), "spec.containers[0].env[0].value must be a string"),
        (
            postgres("volumeMounts", json!([{"name": "x", "mountPath": "/var/lib/howdah/pgdata"}])),
            "spec.containers[postgres].volumeMounts",
        ),
        (json!({"spec": {"volumes": [{"name": "howdah-data", "emptyDir": {}}]}}), "spec.volumes[howdah-data]"),
        (json!({"spec": {"containers": [{"name": "agent"}]}}), "spec.containers[agent] has no image"),
        (json!({"spec": {"serviceAccountName": "other"}}), "spec.serviceAccountName"),
        (json!({"spec": {"terminationGracePeriodSeconds": 5}}), "spec.terminationGracePeriodSeconds"),
        (json!({"metadata": {"labels": {"howdah.dev/role": "standby"}}}), "metadata.labels.howdah.dev/role"),
        (json!({"tolerations": []}), "tolerations is not a field"),
        (json!({"spec": {"nodeSelecter": {}}}), "spec.nodeSelecter is not a field"),
        (json!({"spec": {"containers": [null]}}), "spec.containers[0]"),
    ];
    for (template, field) in cases {
        let mut world = World::new(json!({"podTemplate": template}));
        assert_eq!(world.settle(), NOTHING, "{field}");
        world.expect(Stalled, "True InvalidSpec", &format!("spec.podTemplate.{field}"));
    }
}

#[test]
fn a_guaranteed_postgres_makes_a_guaranteed_pod() {
    let spec = pod_spec(json!({"resources": {"requests": {"cpu": "1000m"}, "limits": {"cpu": 1, "memory": "1Gi"}}}));
    for container in spec["initContainers"].as_array().unwrap() {
        let resources = &container["resources"];
        assert_eq!((&resources["requests"], resources["limits"].as_object().unwrap().len()), (&resources["limits"], 2));
    }
}
