//! The pod that brings new images to an instance's node. The kubelet stops a container before it pulls its successor.

use howdah_contract::pod::{INSTALL_DIR, RUNNER_FILE};
use howdah_crds::names::CLUSTER_LABEL;
use k8s_openapi::api::core::v1::{Container, PodSpec, PodTemplateSpec};

use super::instance_pod::{self, Strictness};
use super::layers::{Layer, typed};
use super::parts::{disk_volume, install_container, mount, restricted, texts};
use super::{merge, resources};
use crate::model::instance::Instance;
use crate::model::kind::{Key, Kind};
use crate::model::labels::{self, Labels, component, container, task};
use crate::model::naming::fingerprint;
use crate::model::obstacle::containers;
use crate::model::view::View;

pub struct PullJob {
    pub key: Key,
    pub template: PodTemplateSpec,
}

/// It lacks the instance's label, by which `NAME-rw` would select it.
pub fn pull_labels(cluster: &str) -> Labels {
    labels::of_task(cluster, component::PULL, task::PULL)
}

/// None if the instance's pod has all the images of the next. The Job's containers have the names of those that they
/// pull for, and each only has the runner print its version.
pub fn job(view: &View, instance: &Instance) -> Option<PullJob> {
    let next = instance_pod::template(view, instance, Strictness::default()).ok()?.spec?;
    let live = instance.pod.as_ref()?.spec.as_ref()?;
    let lacking = containers(&next).filter(|wanted| {
        ![container::INSTALL, container::AGENT].contains(&&*wanted.name)
            && containers(live).all(|present| present.image != wanted.image)
    });
    let pulling = |wanted: &Container| Container {
        name: wanted.name.clone(),
        image: wanted.image.clone(),
        image_pull_policy: wanted.image_pull_policy.clone(),
        command: texts([&format!("{INSTALL_DIR}/{RUNNER_FILE}"), "--version"]),
        security_context: Some(restricted()),
        resources: Some(resources::fit(view, resources::of_helper(&view.settings), true)),
        volume_mounts: Some(vec![mount("howdah-install", INSTALL_DIR)]),
        ..Container::default()
    };
    let pullers: Vec<Container> = lacking.map(pulling).collect();
    pullers.first()?;

    let mut defaults = Layer::basic(view, &[container::INSTALL], task::PULL, None);
    (defaults.spec.containers, defaults.spec.volumes) = (pullers, None);
    let spec = PodSpec {
        node_name: Some(instance.node()?.to_owned()),
        restart_policy: Some("Never".to_owned()),
        // It may have the pull secrets.
        service_account_name: Some(view.account()),
        automount_service_account_token: Some(false),
        init_containers: Some(vec![install_container(&view.images.agent, false)]),
        volumes: Some(vec![disk_volume("howdah-install")]),
        ..PodSpec::default()
    };
    let essentials = Layer {
        labels: pull_labels(view.name()),
        annotations: labels::from_pairs([(CLUSTER_LABEL, view.name())]),
        spec,
    };
    let mut merged = defaults.inheriting(&view.settings);
    merge::merge(&mut merged, &essentials.into_json());
    let template = typed(merged, "spec.podTemplate").ok()?;
    // A Job cannot be edited, so a corrected image or pull secret makes another.
    let key = Kind::Job.named(format!("{}-{}-{:.8}", instance.name, task::PULL, fingerprint(&template)));
    Some(PullJob { key, template })
}
