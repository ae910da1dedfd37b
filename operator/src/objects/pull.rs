//! The Job that brings new images to an instance's node. The kubelet stops a container before it pulls its successor.

use howdah_contract::pod::{INSTALL_DIR, RUNNER_FILE};
use howdah_crds::names::CLUSTER_LABEL;
use serde_json::{Value, json};

use super::job::{PULL, TASK_LABEL};
use super::mounts::mount;
use super::pod::{self, AGENT, AGENT_PROGRAM, INSTALL};
use super::{COMPONENT_LABEL, Object, fingerprint, labels, merge, resources};
use crate::kind::Kind;
use crate::snapshot::Instance;
use crate::view::View;

/// None if the instance's pod has all the images of the next. The Job's containers have the names of those that they
/// pull for, and each only has the runner print its version.
pub fn job(view: &View, instance: &Instance) -> Option<Object> {
    let (next, live) = (view.template(&instance.name).ok()?, json!(instance.pod.as_ref()?.spec));
    let present = |image: &Value| pod::containers(&live).any(|it| it["image"] == *image);
    let lacking = pod::containers(&next["spec"]).filter(|it| it["name"] != INSTALL && it["name"] != AGENT);
    let pulling = |wanted: &Value| {
        let mut resources = resources::of_helper(&view.settings);
        resources::fit(view, &mut resources, true);
        json!({
            "name": wanted["name"], "image": wanted["image"], "imagePullPolicy": wanted["imagePullPolicy"],
            "command": [format!("{INSTALL_DIR}/{RUNNER_FILE}"), "--version"],
            "securityContext": pod::restricted(), "resources": resources,
            "volumeMounts": [mount("howdah-install", INSTALL_DIR)],
        })
    };
    let containers: Vec<Value> = lacking.filter(|it| !present(&it["image"])).map(pulling).collect();
    containers.first()?;

    // It lacks the instance's label, by which `NAME-rw` would select it.
    let mut labels = labels(view.name(), None);
    (labels[COMPONENT_LABEL], labels[TASK_LABEL]) = (json!(PULL), json!(PULL));
    let mut template = pod::basics(view, &[INSTALL], PULL);
    merge::merge(&mut template, &pod::inherited(&view.settings));
    let install = &mut template["spec"]["initContainers"][0];
    (install["image"], install["command"]) = (json!(view.agent_image()), json!([AGENT_PROGRAM, "install"]));
    install["volumeMounts"] = json!([mount("howdah-install", INSTALL_DIR)]);
    resources::fit(view, &mut install["resources"], false);
    let own = json!({
        "metadata": {"labels": labels, "annotations": {CLUSTER_LABEL: view.name()}},
        "spec": {
            "nodeName": instance.node()?, "restartPolicy": "Never", "containers": containers,
            // It may have the pull secrets.
            "serviceAccountName": view.account(), "automountServiceAccountToken": false,
            "volumes": [{"name": "howdah-install", "emptyDir": {}}],
        },
    });
    merge::patch(&mut template, &own);
    merge::drop_nulls(&mut template);

    // A Job cannot be edited, so a corrected image or pull secret makes another.
    let key = Kind::Job.named(format!("{}-{PULL}-{:.8}", instance.name, fingerprint(template.clone())));
    let mut job = Object::owned(view.snapshot, key, json!({"spec": {"backoffLimit": 0, "template": template}}));
    job.json["metadata"]["labels"] = labels;
    Some(job)
}
