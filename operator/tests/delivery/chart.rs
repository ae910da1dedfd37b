use howdah_packaging::{self, NAMESPACE, Values};
use serde_json::{Value, json};

use crate::tools::{Workdir, assert_same, find, in_checkout, objects_in, shipped, title};
use crate::world::merge_patch;

const VERSION: &str = env!("CARGO_PKG_VERSION");

fn packaged() -> Workdir {
    let workdir = Workdir::new();
    workdir.tool("helm", &["package", &in_checkout("deploy/chart")]).unwrap();
    workdir
}

fn render(workdir: &Workdir, namespace: &str, values: &Value) -> Result<Vec<Value>, String> {
    workdir.write("given.json", &values.to_string());
    let line = format!("template any howdah-{VERSION}.tgz --kube-version 1.33.1-eks -f given.json -n {namespace}");
    Ok(objects_in(&workdir.tool("helm", &line.split(' ').collect::<Vec<_>>())?))
}

#[test]
#[ignore = "needs Helm and Kustomize: run ./dev test unit"]
fn the_packaged_chart_renders_the_plain_manifests_of_every_mode() {
    let workdir = packaged();
    let printed = |flags: &str| objects_in(&workdir.operator(&format!("manifest {flags}")).unwrap());
    let modes = [
        (shipped("deploy/howdah.yaml"), json!({})),
        (printed("--namespaces a,no"), json!({"namespaces": ["a", "no"]})),
        (printed("--webhook"), json!({"webhook": {"enabled": true}})),
        (printed("--once"), json!({"once": {"enabled": true}})),
        (
            printed("--once --schedule @hourly --namespaces 1 --without-crds --image host:5000/howdah:2"),
            json!({
                "once": {"enabled": true, "schedule": "@hourly"}, "namespaces": ["1"], "crds": {"install": false},
                "image": {"repository": "host:5000/howdah", "tag": "2"},
            }),
        ),
    ];
    for (mut plain, values) in modes {
        assert_eq!(title(&plain.remove(0)), "Namespace howdah-system");
        assert_same(render(&workdir, NAMESPACE, &values).unwrap(), plain);
    }
}

/// Each as its path, and a patch that changes it.
fn every_value() -> Vec<(&'static str, Value)> {
    let peers = json!([{"namespaceSelector": {"matchLabels": {"team": "metrics"}}}]);
    vec![
        ("affinity", json!({"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": []}})),
        ("clusterDomain", json!("corp.example")),
        ("concurrency", json!(256)),
        ("crds.install", json!(false)),
        ("defaultImages.pooler", json!("mirror/pgbouncer:1")),
        ("defaultImages.postgres", json!("mirror/postgres:18")),
        ("defaultImages.postgres14", json!("")),
        ("defaultImages.postgres15", json!("mirror/postgres:15")),
        ("defaultImages.postgres16", json!("mirror/postgres:16")),
        ("defaultImages.postgres17", json!("mirror/postgres:17")),
        ("defaultImages.postgres18", json!("mirror/postgres:18.1")),
        ("env", json!([{"name": "RUST_LOG", "value": "debug"}, {"name": "ODD", "value": "{{ a }}: \"b\"\n# <c>"}])),
        ("image.digest", json!(format!("sha256:{}", "0".repeat(64)))),
        ("image.pullPolicy", json!("Always")),
        ("image.repository", json!("mirror/howdah")),
        ("image.tag", json!("1.10")),
        ("imagePullSecrets", json!([{"name": "pull"}])),
        ("namespaces", json!(["sales", "ops"])),
        ("networkPolicy.egress", json!([{"ports": [{"port": 6443}]}])),
        ("networkPolicy.scrapers", peers),
        ("nodeSelector", json!({"pool": "on"})),
        ("podAnnotations", json!({"sidecar.istio.io/inject": "false"})),
        ("podLabels", json!({"team": "data", "app.kubernetes.io/name": "other"})),
        ("podMonitor.enabled", json!(true)),
        ("podMonitor.interval", json!("1m")),
        ("podMonitor.labels", json!({"release": "prometheus"})),
        ("podSecurityContext", json!({"runAsUser": 1_000_650_000})),
        ("priorityClassName", json!("high")),
        ("replicas", json!(0)),
        ("resetter.enabled", json!(false)),
        ("resources", json!({"limits": {"memory": "1Gi"}})),
        ("tolerations", json!([{"key": "dedicated", "operator": "Exists"}])),
        ("webhook.enabled", json!(true)),
        ("once.enabled", json!(true)),
        ("once.schedule", json!("0 * * * *")),
        ("networkPolicy.enabled", json!(false)),
    ]
}

fn with_defaults(given: &Value) -> Values {
    let mut values = json!(Values::default());
    merge_patch(&mut values, given);
    serde_json::from_value(values).unwrap()
}

#[test]
#[ignore = "needs Helm and Kustomize: run ./dev test unit"]
fn every_value_has_an_effect_and_the_same_one_in_helm() {
    let (workdir, mut given) = (packaged(), json!({}));
    let mut before = howdah_packaging::objects("ops", &Values::default());
    for (path, value) in every_value() {
        merge_patch(&mut given, &path.rsplit('.').fold(value, |value, field| json!({field: value})));
        let objects = howdah_packaging::objects("ops", &with_defaults(&given));
        assert!(objects != before, "{path} changes nothing");
        assert_same(render(&workdir, "ops", &given).unwrap(), objects.clone());
        before = objects;
    }
    let pod = &find(&before, "CronJob")["spec"]["jobTemplate"]["spec"]["template"];
    assert_eq!(pod["metadata"]["labels"]["app.kubernetes.io/name"], "howdah");
    assert_eq!(pod["spec"]["tolerations"].as_array().unwrap().len(), 3);
    for name in json!(Values::default()).as_object().unwrap().keys() {
        assert!(given.get(name).is_some(), "{name} is not tried");
    }
}

#[test]
#[ignore = "needs Helm and Kustomize: run ./dev test unit"]
fn a_value_that_can_be_empty_can_be_null() {
    let mut given = json!({"image": {"tag": null}, "podMonitor": {"enabled": true, "labels": null}});
    for name in ["namespaces", "resources", "podSecurityContext", "podLabels", "tolerations", "env"] {
        given[name] = Value::Null;
    }
    assert_same(render(&packaged(), "ops", &given).unwrap(), howdah_packaging::objects("ops", &with_defaults(&given)));
}

#[test]
#[ignore = "needs Helm and Kustomize: run ./dev test unit"]
fn a_bad_value_is_refused_by_name() {
    let workdir = packaged();
    let too_many: Vec<String> = (0..51).map(|number| format!("n{number}")).collect();
    let cases = [
        (json!({"namespace": ["sales"]}), "namespace"),
        (json!({"namespaces": "a,b"}), "namespaces"),
        (json!({"namespaces": [""]}), "namespaces"),
        (json!({"namespaces": ["a", "a"]}), "namespaces"),
        (json!({"namespaces": too_many}), "namespaces"),
        (json!({"concurrency": 0}), "concurrency"),
        (json!({"replicas": -1}), "replicas"),
        (json!({"image": {"repository": "howdah:2"}}), "repository"),
        (json!({"image": {"pullPolicy": "Sometimes"}}), "pullPolicy"),
        (json!({"imagePullSecrets": ["pull"]}), "imagePullSecrets"),
        (json!({"once": {"schedule": "5m"}}), "schedule"),
        (json!({"podLabels": {"cost": 7}}), "podLabels"),
    ];
    for (values, name) in cases {
        let complaint = render(&workdir, "ops", &values).unwrap_err();
        assert!(complaint.contains("schema") && complaint.contains(name), "{values}: {complaint}");
    }
    let old = workdir.tool("helm", &["template", &format!("howdah-{VERSION}.tgz"), "--kube-version", "1.32.9"]);
    assert!(old.unwrap_err().contains("kubeVersion"));
}

#[test]
#[ignore = "needs Helm and Kustomize: run ./dev test unit"]
fn it_works_as_a_subchart() {
    let workdir = Workdir::new();
    let dependency = json!({"name": "howdah", "version": VERSION, "condition": "howdah.enabled"});
    let chart = json!({"apiVersion": "v2", "name": "platform", "version": "1.0.0", "dependencies": [dependency]});
    workdir.write("Chart.yaml", &chart.to_string());
    workdir.write("values.yaml", "{global: {region: north}, howdah: {enabled: true}}");
    workdir.tool("helm", &["package", &in_checkout("deploy/chart"), "--destination", "charts"]).unwrap();
    let rendered = workdir.tool("helm", &["template", ".", "--kube-version", "1.33.0", "-n", "ops"]).unwrap();
    assert_same(objects_in(&rendered), howdah_packaging::objects("ops", &Values::default()));
}
