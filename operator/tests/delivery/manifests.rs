//! The plain manifests, the Kustomize base and the OLM bundle.

use std::fs;

use howdah_packaging::{self, Values};
use serde_json::{Value, json};

use crate::tools::{Workdir, assert_same, find, in_checkout, objects_in, shipped, title};

fn printed(flags: &str) -> Vec<Value> {
    objects_in(&Workdir::new().operator(&format!("manifest {flags}")).unwrap())
}

fn variable<'a>(template: &'a Value, name: &str) -> &'a Value {
    template["spec"]["containers"][0]["env"].as_array().unwrap().iter().find(|it| it["name"] == name).unwrap()
}

#[test]
fn named_namespaces_need_nothing_outside_them() {
    let objects = printed("--namespaces sales,ops,sales --own-namespace ops --without-crds");
    assert_eq!(
        objects.iter().map(title).collect::<Vec<_>>(),
        [
            "ServiceAccount ops/howdah",
            "Role ops/howdah.leader",
            "RoleBinding ops/howdah.leader",
            "Role ops/howdah.operator",
            "Role sales/howdah.operator",
            "RoleBinding ops/howdah.operator",
            "RoleBinding sales/howdah.operator",
            "Deployment ops/howdah",
            "NetworkPolicy ops/howdah",
            "ServiceAccount ops/howdah-resetter",
            "DaemonSet ops/howdah-resetter",
            "Role ops/howdah.resetter",
            "Role sales/howdah.resetter",
            "RoleBinding ops/howdah.resetter",
            "RoleBinding sales/howdah.resetter",
        ]
    );
    assert_eq!(objects[6]["subjects"], json!([{"kind": "ServiceAccount", "name": "howdah", "namespace": "ops"}]));
    assert_eq!(variable(&objects[7]["spec"]["template"], "HOWDAH_NAMESPACES")["value"], "ops,sales");
}

#[test]
fn once_is_a_cron_job_that_nothing_connects_to() {
    let objects = printed("--once");
    assert!(objects.iter().all(|object| object["kind"] != "Deployment"));
    let container = &find(&objects, "CronJob")["spec"]["jobTemplate"]["spec"]["template"]["spec"]["containers"][0];
    assert_eq!(
        json!([container["args"], container["ports"], container["livenessProbe"]]),
        json!([["--once"], null, null])
    );
    let policy = &find(&objects, "NetworkPolicy")["spec"];
    assert_eq!(json!([policy["policyTypes"], policy["ingress"]]), json!([["Ingress"], null]));
}

#[test]
fn a_bad_flag_is_refused_and_an_empty_list_is_not_taken_for_the_whole_cluster() {
    let too_many = (0..51).map(|number| format!("n{number}")).collect::<Vec<_>>().join(",");
    let cases = [
        ("--namespaces=", "--namespaces"),
        ("--namespaces a,,b", "--namespaces"),
        ("--namespaces Sales", "--namespaces"),
        (&format!("--namespaces {too_many}"), "--namespaces"),
        ("--own-namespace ops-", "--own-namespace"),
        ("--schedule @daily", "--once"),
        ("--once --schedule 5m", "--schedule"),
        ("--image howdah:", "--image"),
        ("--image /howdah", "--image"),
        ("--image howdah@sha256:12", "--image"),
    ];
    for (flags, named) in cases {
        let complaint = Workdir::new().operator(&format!("manifest {flags}")).unwrap_err();
        assert!(complaint.contains(named), "{flags}: {complaint}");
    }
}

#[test]
fn words_that_kubectl_would_take_for_booleans_are_quoted() {
    let text = Workdir::new().operator("manifest --namespaces no").unwrap();
    assert!(text.contains("namespace: 'no'\n") && text.contains("- 'Off'\n"));
}

#[test]
fn no_tool_and_no_deletion_by_label_removes_the_definitions() {
    let objects = shipped("deploy/howdah.yaml");
    let definitions: Vec<_> = objects.iter().filter(|it| it["kind"] == "CustomResourceDefinition").collect();
    assert_eq!(definitions.len(), 3);
    for metadata in definitions.into_iter().map(|crd| &crd["metadata"]) {
        assert_eq!(metadata["annotations"]["helm.sh/resource-policy"], "keep");
        assert_eq!(metadata["annotations"]["argocd.argoproj.io/sync-options"], "Prune=false,Delete=false");
        assert_eq!(metadata["annotations"]["kustomize.toolkit.fluxcd.io/prune"], "disabled");
        assert_eq!(metadata["labels"], json!({"howdah.dev/protected": "true"}));
    }
}

#[test]
#[ignore = "needs Helm and Kustomize: run ./dev test unit"]
fn an_overlay_moves_the_operator_and_renames_the_images_that_it_hands_out() {
    let workdir = Workdir::new();
    for name in ["kustomization.yaml", "kustomize-images.yaml", "howdah.yaml"] {
        workdir.write(&format!("base/{name}"), &fs::read_to_string(in_checkout(&format!("deploy/{name}"))).unwrap());
    }
    let images = json!([{"name": "howdah", "newName": "mirror/howdah", "newTag": "2"}]);
    let overlay = json!({"resources": ["../base"], "namespace": "ops", "images": images});
    workdir.write("overlay/kustomization.yaml", &overlay.to_string());
    let mut built = objects_in(&workdir.tool("kustomize", &["build", "overlay"]).unwrap());
    assert_eq!(title(&built.remove(0)), "Namespace ops");
    // Kustomize takes a kind that it does not know for a namespaced one, and the API server ignores that.
    for policy in built.iter_mut().filter(|it| title(it).starts_with("ValidatingAdmissionPolicy")) {
        policy["metadata"].as_object_mut().unwrap().remove("namespace");
    }
    assert_same(built, printed("--own-namespace ops --image mirror/howdah:2"));
}

#[test]
fn the_bundle_has_the_manifests_operator_and_rights_and_the_catalog_leads_to_it() {
    let plain = howdah_packaging::objects(howdah_packaging::NAMESPACE, &Values::default());
    let version = shipped("deploy/olm/bundle/manifests/howdah.clusterserviceversion.yaml").remove(0);
    let strategy = &version["spec"]["install"]["spec"];
    let mut deployment = strategy["deployments"][0]["spec"].clone();
    let scope = deployment["template"]["spec"]["containers"][0]["env"].as_array_mut().unwrap().pop().unwrap();
    assert_eq!(scope["name"], "HOWDAH_NAMESPACES");
    assert_eq!(deployment, find(&plain, "Deployment")["spec"]);

    let rules = |holders: [&Value; 2]| {
        let mut rules: Vec<Value> = holders.iter().flat_map(|it| it["rules"].as_array().unwrap().clone()).collect();
        rules.sort_by_key(|rule| (rule["resources"].to_string(), rule["verbs"].to_string()));
        rules
    };
    let granted = rules([&strategy["permissions"][0], &strategy["clusterPermissions"][0]]);
    assert_eq!(granted, rules([find(&plain, "Role"), find(&plain, "ClusterRole")]));

    let examples = objects_in(version["metadata"]["annotations"]["alm-examples"].as_str().unwrap()).remove(0);
    let owned = version["spec"]["customresourcedefinitions"]["owned"].as_array().unwrap();
    assert_eq!(owned.len(), 3);
    for owned in owned {
        let crd = shipped(&format!("deploy/olm/bundle/manifests/{}.crd.yaml", owned["name"].as_str().unwrap()));
        assert!(plain.contains(&crd[0]));
        assert_eq!(find(examples.as_array().unwrap(), owned["kind"].as_str().unwrap())["apiVersion"], "howdah.dev/v1");
    }

    let [package, channel, bundle] = &shipped("deploy/olm/catalog/howdah.yaml")[..] else { panic!() };
    let marks = &shipped("deploy/olm/bundle/metadata/annotations.yaml")[0]["annotations"];
    assert_eq!(
        [&package["defaultChannel"], &marks["operators.operatorframework.io.bundle.channels.v1"]],
        [&channel["name"]; 2]
    );
    let head = json!({"name": version["metadata"]["name"], "skipRange": concat!("<", env!("CARGO_PKG_VERSION"))});
    assert_eq!((&channel["entries"], &bundle["name"]), (&json!([head]), &head["name"]));
}

#[test]
fn a_release_names_its_image_in_every_file_that_has_one() {
    let workdir = Workdir::new();
    workdir.operator("generate").unwrap();
    assert_eq!(workdir.operator("generate").unwrap(), "");
    assert_eq!(
        workdir.operator("generate --image mirror/howdah").unwrap().lines().collect::<Vec<_>>(),
        [
            "deploy/chart/values.yaml",
            "deploy/howdah.yaml",
            "deploy/olm/bundle/manifests/howdah.clusterserviceversion.yaml",
            "deploy/olm/catalog/howdah.yaml",
        ]
    );
}
