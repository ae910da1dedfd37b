//! An instance's pod.

use std::collections::BTreeMap;

use howdah_contract::flaws::Flaws;
use howdah_contract::pod::{
    AGENT_PORT, DATA_SUBDIR, INSTALL_DIR, METRICS_PORT, POSTGRES_PORT, PROBE_PORT, READY_PATH, RUN_DIR, RUNNER_FILE,
    VOLUME_DIR, WAL_DIR, env,
};
use howdah_contract::settings::Resource;
use howdah_crds::cluster::{Placement, Spread};
use howdah_crds::names::{CLUSTER_LABEL, INSTANCE_LABEL};
use k8s_openapi::api::core::v1::{
    Affinity, Container, HTTPGetAction, PodAffinityTerm, PodAntiAffinity, PodSpec, PodTemplateSpec, Probe,
    TopologySpreadConstraint, VolumeMount,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde_json::json;

use super::checks::{GRACE_SECONDS, check_lifetime};
use super::layers::{Layer, UserTemplate, layered};
use super::parts::{
    self, field_variable, install_container, installed_mounts, mount, port, preferably_apart, privileged_mounts,
    pvc_volume, texts, variable,
};
use super::{identity, resources};
use crate::model::instance::Instance;
use crate::model::labels::{
    self, AGENT_IMAGE_ANNOTATION, CLOUD_ANNOTATION, IMAGE_ANNOTATION, NODE_LABEL, SPEC_ANNOTATION, STRICT_ANNOTATION,
    ZONE_LABEL, container,
};
use crate::model::naming::fingerprint;
use crate::model::view::View;
use crate::model::{bootstrap, index};

const SUPERVISOR_PROGRAM: &str = "/howdah-supervisor";

/// Which of the preferences in `spec.placement` are demands for one pod.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Strictness {
    pub nodes: bool,
    pub zones: bool,
}

impl Strictness {
    pub fn from_annotation(words: &str) -> Self {
        Self { nodes: words.contains("nodes"), zones: words.contains("zones") }
    }

    fn annotation(self) -> Option<String> {
        let words: Vec<&str> = self.nodes.then_some("nodes").into_iter().chain(self.zones.then_some("zones")).collect();
        (!words.is_empty()).then(|| words.join(","))
    }
}

pub fn template(view: &View, instance: &Instance, strictness: Strictness) -> Result<PodTemplateSpec, Flaws> {
    let (json, mut flaws) = (&view.settings.pod_template, Flaws::default());
    check_lifetime(&json["spec"], &mut flaws);
    let own_containers = "postgres under containers, and install or agent under initContainers";
    let user = UserTemplate { json, path: "spec.podTemplate", own_containers };
    let defaults = defaults(view, instance, strictness).into_json();
    let mut template = layered(view, defaults, user, essentials(view, instance), flaws)?;
    if let Some((upgrade, spec)) = view.images.upgrade.as_ref().zip(template.spec.as_mut()) {
        add_old_version(view, &mut spec.containers, &upgrade.old_image);
    }
    Ok(template)
}

/// It gets all that the user gave the container `postgres`. Only one of the two serves at a time, so they share the
/// requests, and the pod still fits on its node.
fn add_old_version(view: &View, containers: &mut Vec<Container>, image: &str) {
    let Some(new) = containers.iter_mut().find(|container| container.name == container::POSTGRES) else { return };
    resources::halve(view, new.resources.get_or_insert_default());
    new.args = texts(["--post=new"]);
    let old = Container {
        name: container::OLD_POSTGRES.to_owned(),
        image: Some(image.to_owned()),
        args: texts(["--post=old"]),
        ports: None,
        readiness_probe: None,
        ..new.clone()
    };
    containers.push(old);
}

/// A pod is replaced when this changes, so it covers every field of the spec that shapes the pod. Upgrading the operator
/// must outdate no pod: so it leaves out Howdah's own layout, and a new field enters it only when that is set.
pub fn spec_fingerprint(view: &View) -> String {
    let settings = &view.settings;
    let amounts = |side: &BTreeMap<String, Resource>| -> BTreeMap<String, String> {
        side.iter().map(|(name, resource)| (name.clone(), resource.amount.thousandths().to_string())).collect()
    };
    fingerprint((
        settings.placement,
        amounts(&settings.requests),
        amounts(&settings.limits),
        &settings.pod_template,
        &settings.account,
        settings.repository_claim(),
        view.images.upgrade.as_ref().map(|upgrade| (upgrade.to, &upgrade.old_image)),
    ))
}

fn essentials(view: &View, instance: &Instance) -> Layer {
    let (cluster, repositories) = (view.name(), bootstrap::repository_pvcs(view));
    let wal_pvc = view.storage.has_wal_volume(instance).then(|| instance.wal_pvc_key().name);
    let mut shared = vec![mount("howdah-data", VOLUME_DIR), mount("howdah-run", RUN_DIR)];
    let data = pvc_volume("howdah-data", &instance.name, Some(false));
    let mut volumes = parts::volumes(cluster, data, &repositories, false);
    if let Some(pvc) = &wal_pvc {
        shared.push(mount("howdah-wal", WAL_DIR));
        volumes.push(pvc_volume("howdah-wal", pvc, None));
    }
    let postgres = postgres(view, installed_mounts().chain(shared.clone()).collect());
    let agent = agent(view, instance, wal_pvc, shared.into_iter().chain(privileged_mounts(&repositories)).collect());
    let spec = PodSpec {
        service_account_name: Some(view.account()),
        automount_service_account_token: Some(false),
        restart_policy: Some("Always".to_owned()),
        // The runner is PID 1, and each instance has its own address.
        share_process_namespace: Some(false),
        host_pid: Some(false),
        host_network: Some(false),
        init_containers: Some(vec![install_container(&view.images.agent, false), agent]),
        containers: vec![postgres],
        volumes: Some(volumes),
        ..PodSpec::default()
    };
    let annotations = labels::from_pairs([
        (CLUSTER_LABEL, cluster),
        (SPEC_ANNOTATION, &spec_fingerprint(view)),
        (IMAGE_ANNOTATION, &view.settings.image),
        (AGENT_IMAGE_ANNOTATION, &view.images.agent),
        (CLOUD_ANNOTATION, &identity::cloud(view)),
    ]);
    Layer { labels: labels::of_instance(cluster, &instance.name), annotations, spec }
}

fn agent(view: &View, instance: &Instance, wal_pvc: Option<String>, mounts: Vec<VolumeMount>) -> Container {
    let mut variables = vec![
        variable(env::CLUSTER, view.name()),
        variable(env::INSTANCE, &instance.name),
        field_variable(env::NAMESPACE, "metadata.namespace"),
        field_variable(env::POD_IP, "status.podIP"),
        field_variable(env::POD_UID, "metadata.uid"),
        variable(env::ALLOWANCE, &json!(resources::allowance(view)).to_string()),
    ];
    variables.extend(view.images.upgrade.iter().map(|upgrade| variable(env::UPGRADE_TO, &upgrade.to.to_string())));
    variables.extend(wal_pvc.map(|pvc| variable(env::WAL_CLAIM, &pvc)));
    Container {
        restart_policy: Some("Always".to_owned()),
        env: Some(variables),
        ports: Some(vec![port("agent", AGENT_PORT), port("probe", PROBE_PORT)]),
        volume_mounts: Some(mounts),
        ..parts::container(container::AGENT, &view.images.agent, texts([SUPERVISOR_PROGRAM]))
    }
}

fn postgres(view: &View, mounts: Vec<VolumeMount>) -> Container {
    let ready = HTTPGetAction {
        path: Some(READY_PATH.to_owned()),
        port: IntOrString::Int(PROBE_PORT.into()),
        ..Default::default()
    };
    Container {
        env: Some(vec![
            variable("PGDATA", &format!("{VOLUME_DIR}/{DATA_SUBDIR}")),
            variable("PGHOST", RUN_DIR),
            variable("PGUSER", "postgres"),
        ]),
        // The agent serves the metrics, but Prometheus does not look for ports in sidecars.
        ports: Some(vec![port("postgres", POSTGRES_PORT), port("metrics", METRICS_PORT)]),
        readiness_probe: Some(Probe {
            http_get: Some(ready),
            period_seconds: Some(2),
            timeout_seconds: Some(2),
            failure_threshold: Some(3),
            ..Probe::default()
        }),
        resources: Some(resources::of_postgres(view)),
        volume_mounts: Some(mounts),
        ..parts::container(container::POSTGRES, &view.settings.image, texts([&format!("{INSTALL_DIR}/{RUNNER_FILE}")]))
    }
}

fn defaults(view: &View, instance: &Instance, strictness: Strictness) -> Layer {
    let mut layer = Layer::basic(view, &[container::INSTALL, container::AGENT], container::POSTGRES, None);
    layer.annotations.extend(identity::withheld_from_postgres());
    layer.annotations.extend(strictness.annotation().map(|words| (STRICT_ANNOTATION.to_owned(), words)));
    layer.spec.termination_grace_period_seconds = Some(GRACE_SECONDS);
    // An instance that replaces another belongs where that one is.
    let others = LabelSelectorRequirement {
        key: INSTANCE_LABEL.to_owned(),
        operator: "NotIn".to_owned(),
        values: Some(index::neighbours(view.name(), instance.ordinal)),
    };
    let peers = LabelSelector {
        match_labels: Some(labels::select_instances(view.name())),
        match_expressions: Some(vec![others]),
    };
    layer.spec.affinity = anti_affinity(view.settings.placement.nodes, &peers);
    layer.spec.topology_spread_constraints = spread_constraints(view.settings.placement, strictness, &peers);
    layer
}

fn anti_affinity(nodes: Spread, peers: &LabelSelector) -> Option<Affinity> {
    let term = PodAffinityTerm {
        topology_key: NODE_LABEL.to_owned(),
        label_selector: Some(peers.clone()),
        ..Default::default()
    };
    match nodes {
        Spread::Preferred => Some(preferably_apart(term)),
        Spread::Required => {
            let apart = PodAntiAffinity {
                required_during_scheduling_ignored_during_execution: Some(vec![term]),
                ..Default::default()
            };
            Some(Affinity { pod_anti_affinity: Some(apart), ..Affinity::default() })
        }
        Spread::Off => None,
    }
}

fn spread_constraints(
    placement: Placement,
    strictness: Strictness,
    peers: &LabelSelector,
) -> Option<Vec<TopologySpreadConstraint>> {
    let even = |key: &str, otherwise: &str| TopologySpreadConstraint {
        topology_key: key.to_owned(),
        max_skew: 1,
        label_selector: Some(peers.clone()),
        when_unsatisfiable: otherwise.to_owned(),
        ..TopologySpreadConstraint::default()
    };
    // A required anti-affinity would go on to keep later pods away from this one's node.
    let insist =
        |key| TopologySpreadConstraint { node_taints_policy: Some("Honor".to_owned()), ..even(key, "DoNotSchedule") };
    let zones = match placement.zones {
        Spread::Preferred if strictness.zones => Some(insist(ZONE_LABEL)),
        Spread::Preferred => Some(even(ZONE_LABEL, "ScheduleAnyway")),
        Spread::Required => Some(even(ZONE_LABEL, "DoNotSchedule")),
        Spread::Off => None,
    };
    let nodes = (placement.nodes == Spread::Preferred && strictness.nodes).then(|| insist(NODE_LABEL));
    Some(Vec::from_iter(zones.into_iter().chain(nodes))).filter(|all| !all.is_empty())
}
