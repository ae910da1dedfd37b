//! What a user's pod template must not do. It is read as the user wrote it, so that an error can name the field.

use howdah_contract::flaws::Flaws;
use howdah_contract::pod::{INSTALL_DIR, METRICS_PORT, RUN_DIR, SECRETS_DIR, VOLUME_DIR, WAL_DIR};
use k8s_openapi::api::core::v1::PodSpec;
use serde_json::Value;

use crate::model::labels::container;
use crate::model::obstacle::containers;

pub const LISTS: [&str; 2] = ["initContainers", "containers"];
/// The runner waits up to 45 s for a handover.
pub const GRACE_SECONDS: i64 = 60;

/// Fields that Howdah leaves out of its own containers, and that must stay out.
pub fn check_additions(user: &Value, path: &str, own: &PodSpec, flaws: &mut Flaws) {
    let spec = &user["spec"];
    let helpers = own.init_containers.iter().flatten().map(|container| ("initContainers", &container.name));
    for (list, name) in helpers.chain(own.containers.iter().map(|container| ("containers", &container.name))) {
        for container in spec[list].as_array().into_iter().flatten().filter(|container| container["name"] == *name) {
            let field = |rest: &str| format!("{path}.spec.{list}[{name}].{rest}");
            if !container["args"].is_null() {
                flaws.add(field("args"), "cannot be set: give PostgreSQL's settings in spec.postgres.parameters");
            }
            for probe in ["livenessProbe", "startupProbe"].into_iter().filter(|probe| !container[probe].is_null()) {
                flaws.add(field(probe), "would let the kubelet kill a busy or recovering instance: remove it");
            }
            for id in ["runAsUser", "runAsGroup"].into_iter().filter(|id| !container["securityContext"][id].is_null()) {
                let advice = format!("must be the same in Howdah's containers: set it in {path}.spec.securityContext");
                flaws.add(field(&format!("securityContext.{id}")), advice);
            }
            if name == container::POSTGRES && !container["resources"].is_null() {
                flaws.add(field("resources"), "belongs in spec.resources: move it there");
            }
            let mounts = container["volumeMounts"].as_array().into_iter().flatten();
            for place in mounts.filter_map(|mount| mount["mountPath"].as_str()) {
                let within = |dir: &&str| place.strip_prefix(*dir).is_some_and(|rest| rest.starts_with('/'));
                if let Some(dir) = [VOLUME_DIR, WAL_DIR, RUN_DIR, INSTALL_DIR, SECRETS_DIR].into_iter().find(within) {
                    flaws.add(field("volumeMounts"), format!("would hide Howdah's files in {dir}: mount it elsewhere"));
                }
            }
        }
    }
    for marks in ["labels", "annotations"] {
        let names = user["metadata"][marks].as_object().into_iter().flatten().map(|(name, _)| name);
        for name in names.filter(|name| name.starts_with("howdah.dev/")) {
            flaws.add(format!("{path}.metadata.{marks}.{name}"), "has Howdah's prefix: rename it");
        }
    }
    if spec["securityContext"]["runAsUser"] == 0 {
        flaws.add(
            format!("{path}.spec.securityContext.runAsUser"),
            "cannot be 0, which PostgreSQL refuses: use another",
        );
    }
}

/// A pod's containers share their ports, and Kubernetes lets two declare the same.
pub fn check_ports(user: &Value, path: &str, own: &PodSpec, flaws: &mut Flaws) {
    let taken: Vec<i32> = containers(own)
        .flat_map(|container| container.ports.iter().flatten())
        .map(|port| port.container_port)
        .collect();
    for list in LISTS {
        let given = user["spec"][list].as_array().into_iter().flatten();
        for sidecar in given.filter(|container| containers(own).all(|own| container["name"] != own.name)) {
            let ports = sidecar["ports"].as_array().into_iter().flatten();
            let ports = ports.filter(|port| port["protocol"].is_null() || port["protocol"] == "TCP");
            for port in ports.map(|port| &port["containerPort"]).filter(|port| taken.iter().any(|taken| *port == taken))
            {
                let field = format!("{path}.spec.{list}[{}].ports", sidecar["name"].as_str().unwrap_or_default());
                let hint = if *port == METRICS_PORT { " to serve postgres_exporter's metrics" } else { "" };
                flaws.add(field, format!("has {port}, on which Howdah listens{hint}: have the container use another"));
            }
        }
    }
}

pub fn check_lifetime(spec: &Value, flaws: &mut Flaws) {
    let grace = &spec.get("terminationGracePeriodSeconds");
    if grace.is_some_and(|seconds| seconds.as_i64().is_none_or(|seconds| seconds < GRACE_SECONDS)) {
        let advice = format!("must be at least {GRACE_SECONDS}, for a primary to hand over");
        flaws.add("spec.podTemplate.spec.terminationGracePeriodSeconds", advice);
    }
    if !spec["activeDeadlineSeconds"].is_null() {
        flaws.add("spec.podTemplate.spec.activeDeadlineSeconds", "would stop the database: remove it");
    }
}
