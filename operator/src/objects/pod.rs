//! An instance's pod, in three layers: defaults, then the user's template, which must leave the essentials alone.

use std::collections::BTreeMap;

use howdah_contract::flaws::Flaws;
use howdah_contract::pod::*;
use howdah_contract::settings::{Resource, Settings};
use howdah_crds::cluster::Spread;
use howdah_crds::names::{self, CLUSTER_LABEL, INSTANCE_LABEL};
use serde_json::{Value, json};

use super::mounts::{self, field, mount, value};
use super::{
    COMPONENT_LABEL, DESCRIPTIVE_LABELS, MANAGER_LABEL, all_instances, autoscalers, fingerprint, identity, labels,
    merge, resources,
};
use crate::change::spread;
use crate::seat;
use crate::snapshot::Instance;
use crate::view::View;

pub const INSTALL: &str = "install";
pub const AGENT: &str = "agent";
pub const POSTGRES: &str = "postgres";
/// Serves from the earlier image, from before a major upgrade until it is done.
pub const OLD_POSTGRES: &str = "old-postgres";
const NODE_LABEL: &str = "kubernetes.io/hostname";
pub const ZONE_LABEL: &str = "topology.kubernetes.io/zone";
/// On a pod: a digest of the parts of the spec that only a new pod can follow.
pub const SPEC_ANNOTATION: &str = "howdah.dev/pod-spec";
/// On a pod: the images that it was given, before any webhook rewrote them.
pub const IMAGE_ANNOTATION: &str = "howdah.dev/image";
pub const AGENT_IMAGE_ANNOTATION: &str = "howdah.dev/agent-image";
/// On a pod: the id of the container whose image was last changed in place, and when.
pub const REPLACED_ANNOTATION: &str = "howdah.dev/replaced-container";
pub const REPLACED_AT_ANNOTATION: &str = "howdah.dev/replaced-at";
/// On a pod: it has one of the fleet's few turns, until its new agent answers.
pub const AGENT_TURN_LABEL: &str = "howdah.dev/updating-agent";
/// Kubernetes' name for the template that a pod was made from.
pub const REVISION_LABEL: &str = "controller-revision-hash";

/// The runner waits up to 45 s for a handover.
const GRACE_SECONDS: i64 = 60;
pub(super) const AGENT_PROGRAM: &str = "/howdah-agent";
const SUPERVISOR_PROGRAM: &str = "/howdah-supervisor";
const PATH: &str = "spec.podTemplate";
const LISTS: [&str; 2] = ["initContainers", "containers"];
/// What a Job or a pooler needs of `spec.podTemplate` to run where the instances do, as they do.
const INHERITED: [&str; 8] = [
    "dnsConfig",
    "dnsPolicy",
    "hostAliases",
    "imagePullSecrets",
    "nodeSelector",
    "runtimeClassName",
    "securityContext",
    "tolerations",
];

pub fn template(view: &View, instance: &str) -> Result<Value, Flaws> {
    let user = &view.settings.pod_template;
    let mut flaws = Flaws::default();
    merge::check_shape(user, PATH, &mut flaws);
    flaws.or(())?;

    let mut flaws = Flaws::default();
    let containers = [("initContainers", INSTALL), ("initContainers", AGENT), ("containers", POSTGRES)];
    check_additions(user, PATH, &containers, &mut flaws);
    check_lifetime(&user["spec"], &mut flaws);
    let instance = view.snapshot.instance(names::ordinal(view.name(), instance).unwrap_or(0));
    let layers = [defaults(view, &instance), essentials(view, &instance)];
    let own = "postgres under containers, and install or agent under initContainers";
    let mut template = layered(view, layers, user, PATH, own, &mut flaws);
    if let Some((upgrade, containers)) = view.upgrade().zip(template["spec"]["containers"].as_array_mut()) {
        add_old_version(view, containers, upgrade.old_image);
    }
    flaws.or(template)
}

/// It gets all that the user gave the container `postgres`. Only one of the two serves at a time, so they share the
/// requests, and the pod still fits on its node.
fn add_old_version(view: &View, containers: &mut Vec<Value>, image: &str) {
    let Some(new) = containers.iter_mut().find(|container| container["name"] == POSTGRES) else { return };
    resources::halve(view, &mut new["resources"]);
    let mut old = new.clone();
    new["args"] = json!(["--post=new"]);
    (old["name"], old["image"], old["args"]) = (json!(OLD_POSTGRES), json!(image), json!(["--post=old"]));
    (old["ports"], old["readinessProbe"]) = (Value::Null, Value::Null);

    merge::drop_nulls(&mut old);
    containers.push(old);
}

/// `user` is the template at `path` in the spec, and `own` tells people which containers Howdah has.
pub(super) fn layered(
    view: &View,
    [mut template, mut essentials]: [Value; 2],
    user: &Value,
    path: &str,
    own: &str,
    flaws: &mut Flaws,
) -> Value {
    for list in LISTS {
        for container in template["spec"][list].as_array_mut().into_iter().flatten() {
            container.get_mut("resources").into_iter().for_each(|own| resources::fit(view, own, list == "containers"));
        }
    }
    // What is in force must stay valid, or the operator could no longer look after the cluster.
    if json!(view.spec) != view.snapshot.status.accepted_spec {
        check_ports(user, &essentials, path, flaws);
    }
    let user = &settle_labels(&template, &mut essentials, user);
    for field in merge::merge(&mut essentials, user) {
        flaws.add(format!("{path}{field}"), "is set by Howdah, which depends on it: remove it");
    }
    merge::merge(&mut template, &essentials);
    for list in LISTS {
        for container in template["spec"][list].as_array_mut().into_iter().flatten() {
            if container.get("securityContext").is_none() {
                container["securityContext"] =
                    json!({"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}});
            }
            if container["image"].is_null() {
                flaws.add(
                    format!("{path}.spec.{list}[{}]", container["name"].as_str().unwrap_or_default()),
                    format!("has no image: give it one, or name one of Howdah's ({own})"),
                );
            }
        }
    }
    merge::drop_nulls(&mut template);
    template
}

/// Helm charts put Kubernetes' recommended labels on everything. The user's values win, but for the two that Services,
/// policies and monitors select by. Returns `user` without those.
fn settle_labels(defaults: &Value, essentials: &mut Value, user: &Value) -> Value {
    for name in DESCRIPTIVE_LABELS {
        if let Some(given) = [user, defaults].iter().find_map(|layer| layer["metadata"]["labels"].get(name)) {
            essentials["metadata"]["labels"][name] = given.clone();
        }
    }
    let mut user = user.clone();
    if let Some(labels) = user.pointer_mut("/metadata/labels").and_then(Value::as_object_mut) {
        labels.retain(|name, _| name != COMPONENT_LABEL && name != MANAGER_LABEL);
    }
    user
}

pub(super) fn containers(spec: &Value) -> impl Iterator<Item = &Value> {
    LISTS.into_iter().flat_map(|list| spec[list].as_array().into_iter().flatten())
}

/// A pod's containers share their ports, and Kubernetes lets two declare the same.
fn check_ports(user: &Value, essentials: &Value, path: &str, flaws: &mut Flaws) {
    let ports = |container: &Value| -> Vec<Value> {
        let all = container["ports"].as_array().into_iter().flatten();
        all.filter(|it| it["protocol"].is_null() || it["protocol"] == "TCP")
            .map(|it| it["containerPort"].clone())
            .collect()
    };
    let own = || containers(&essentials["spec"]);
    let taken: Vec<Value> = own().flat_map(ports).collect();
    for list in LISTS {
        let sidecars = user["spec"][list].as_array().into_iter().flatten();
        for sidecar in sidecars.filter(|it| own().all(|own| own["name"] != it["name"])) {
            for port in ports(sidecar).into_iter().filter(|port| taken.contains(port)) {
                let field = format!("{path}.spec.{list}[{}].ports", sidecar["name"].as_str().unwrap_or_default());
                let hint = if port == METRICS_PORT { " to serve postgres_exporter's metrics" } else { "" };
                flaws.add(field, format!("has {port}, on which Howdah listens{hint}: have the container use another"));
            }
        }
    }
}

/// Leaves out Howdah's own layout, so that upgrading the operator outdates no pod.
pub fn spec_fingerprint(view: &View) -> String {
    let settings = &view.settings;
    let amounts = |side: &BTreeMap<String, Resource>| -> Value {
        side.iter().map(|(name, resource)| (name.clone(), resource.amount.thousandths().to_string())).collect()
    };
    fingerprint(json!([
        settings.placement,
        amounts(&settings.requests),
        amounts(&settings.limits),
        settings.pod_template,
        settings.account,
        settings.repository_claim(),
        view.upgrade().map(|upgrade| (upgrade.to, upgrade.old_image)),
    ]))
}

pub fn restricted() -> Value {
    json!({"allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true, "capabilities": {"drop": ["ALL"]}})
}

/// Fields that Howdah leaves out, and that must stay out.
pub(super) fn check_additions(user: &Value, path: &str, containers: &[(&str, &str)], flaws: &mut Flaws) {
    let spec = &user["spec"];
    for &(list, name) in containers {
        for container in spec[list].as_array().into_iter().flatten().filter(|container| container["name"] == name) {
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
            if name == POSTGRES && !container["resources"].is_null() {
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

fn check_lifetime(spec: &Value, flaws: &mut Flaws) {
    let grace = &spec.get("terminationGracePeriodSeconds");
    if grace.is_some_and(|seconds| seconds.as_i64().is_none_or(|seconds| seconds < GRACE_SECONDS)) {
        let advice = format!("must be at least {GRACE_SECONDS}, for a primary to hand over");
        flaws.add("spec.podTemplate.spec.terminationGracePeriodSeconds", advice);
    }
    if !spec["activeDeadlineSeconds"].is_null() {
        flaws.add("spec.podTemplate.spec.activeDeadlineSeconds", "would stop the database: remove it");
    }
}

fn essentials(view: &View, instance: &Instance) -> Value {
    let (cluster, settings, agent_image) = (view.name(), &view.settings, view.agent_image());
    let claims = view.repository_claims();
    let (has_wal_volume, instance) = (view.has_wal_volume(instance), instance.name.as_str());
    let wal_claim = has_wal_volume.then(|| names::wal_claim(instance));
    let wal = || has_wal_volume.then(|| mount("howdah-wal", WAL_DIR));
    let shared = || [mount("howdah-data", VOLUME_DIR), mount("howdah-run", RUN_DIR)].into_iter().chain(wal());
    let data = json!({"persistentVolumeClaim": {"claimName": instance, "readOnly": false}});
    let install = json!({
        "name": INSTALL,
        "image": agent_image,
        "command": [AGENT_PROGRAM, "install"],
        "volumeMounts": [mount("howdah-install", INSTALL_DIR)],
    });
    let mut agent = json!({
        "name": AGENT,
        "image": agent_image,
        "command": [SUPERVISOR_PROGRAM],
        "restartPolicy": "Always",
        "env": [
            value(env::CLUSTER, cluster),
            value(env::INSTANCE, instance),
            field(env::NAMESPACE, "metadata.namespace"),
            field(env::POD_IP, "status.podIP"),
            field(env::POD_UID, "metadata.uid"),
            value(env::ALLOWANCE, &json!(resources::allowance(view)).to_string()),
        ],
        "ports": [
            {"name": "agent", "containerPort": AGENT_PORT},
            {"name": "probe", "containerPort": PROBE_PORT},
        ],
        "volumeMounts": shared().chain(mounts::privileged(&claims)).collect::<Value>(),
    });
    let optional =
        [(env::UPGRADE_TO, view.upgrade().map(|upgrade| upgrade.to.to_string())), (env::WAL_CLAIM, wal_claim.clone())];
    if let Some(variables) = agent["env"].as_array_mut() {
        variables.extend(optional.into_iter().filter_map(|(name, text)| Some(value(name, &text?))));
    }
    let mut volumes = mounts::volumes(cluster, data, &claims, false);
    volumes.extend(
        wal_claim.iter().map(|name| json!({"name": "howdah-wal", "persistentVolumeClaim": {"claimName": name}})),
    );
    let postgres = json!({
        "name": POSTGRES,
        "image": settings.image,
        "command": [format!("{INSTALL_DIR}/{RUNNER_FILE}")],
        "env": [
            value("PGDATA", &format!("{VOLUME_DIR}/{DATA_SUBDIR}")),
            value("PGHOST", RUN_DIR),
            value("PGUSER", "postgres"),
        ],
        // The agent serves the metrics, but Prometheus does not look for ports in sidecars.
        "ports": [{"name": "postgres", "containerPort": POSTGRES_PORT}, {"name": "metrics", "containerPort": METRICS_PORT}],
        "readinessProbe": {
            "httpGet": {"path": READY_PATH, "port": PROBE_PORT},
            "periodSeconds": 2, "timeoutSeconds": 2, "failureThreshold": 3,
        },
        "resources": resources::of_postgres(view),
        "volumeMounts": mounts::installed().into_iter().chain(shared()).collect::<Value>(),
    });
    json!({
        "metadata": {
            "labels": labels(cluster, Some(instance)),
            "annotations": {
                CLUSTER_LABEL: cluster,
                SPEC_ANNOTATION: spec_fingerprint(view),
                IMAGE_ANNOTATION: settings.image,
                AGENT_IMAGE_ANNOTATION: agent_image,
                identity::CLOUD_ANNOTATION: identity::cloud(view),
            },
        },
        "spec": {
            "serviceAccountName": view.account(),
            "automountServiceAccountToken": false,
            "restartPolicy": "Always",
            // The runner is PID 1, and each instance has its own address.
            "shareProcessNamespace": false,
            "hostPID": false,
            "hostNetwork": false,
            "initContainers": [install, agent],
            "containers": [postgres],
            "volumes": volumes,
        },
    })
}

/// The defaults of any pod that runs `main` in the PostgreSQL image, after `helpers` in Howdah's.
pub(super) fn basics(view: &View, helpers: &[&str], main: &str) -> Value {
    let user = identity::user(view);
    let own = |name| {
        json!({
            "name": name, "imagePullPolicy": "IfNotPresent",
            "securityContext": restricted(), "resources": resources::of_helper(&view.settings),
        })
    };
    let spec = json!({
        "enableServiceLinks": false,
        "securityContext": {
            "runAsNonRoot": true, "runAsUser": user, "runAsGroup": user,
            "fsGroup": user, "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "initContainers": helpers.iter().map(own).collect::<Value>(),
        "containers": [{
            "name": main, "imagePullPolicy": "IfNotPresent", "securityContext": restricted(),
            "volumeMounts": [
                {"name": "howdah-shm", "mountPath": "/dev/shm"},
                {"name": "howdah-tmp", "mountPath": "/tmp"},
            ],
        }],
        "volumes": [{"name": "howdah-shm", "emptyDir": {"medium": "Memory"}}, {"name": "howdah-tmp", "emptyDir": {}}],
    });
    let annotations = json!({
        "kubectl.kubernetes.io/default-container": main,
        autoscalers::SCRATCH_ANNOTATION: autoscalers::SCRATCH_VOLUMES,
    });
    json!({"metadata": {"annotations": annotations}, "spec": spec})
}

/// The part of `spec.podTemplate` that the cluster's other pods get.
pub(super) fn inherited(settings: &Settings) -> Value {
    let instances = &settings.pod_template;
    let mut spec: Value = INHERITED.into_iter().map(|field| (field, instances["spec"][field].clone())).collect();
    if let Some(nodes) = instances["spec"]["affinity"].get("nodeAffinity") {
        spec["affinity"]["nodeAffinity"] = nodes.clone();
    }
    let marks = |name: &str| instances["metadata"][name].clone();
    json!({"metadata": {"labels": marks("labels"), "annotations": marks("annotations")}, "spec": spec})
}

fn defaults(view: &View, instance: &Instance) -> Value {
    let (cluster, settings, strict) = (view.name(), &view.settings, spread::strictness(view, instance));
    let mut template = basics(view, &[INSTALL, AGENT], POSTGRES);
    merge::patch(&mut template["metadata"]["annotations"], &identity::withheld_from_postgres());
    template["metadata"]["annotations"][spread::STRICT_ANNOTATION] = json!(strict.annotation());
    let spec = &mut template["spec"];
    spec["terminationGracePeriodSeconds"] = GRACE_SECONDS.into();
    // An instance that replaces another belongs where that one is.
    let others =
        json!({"key": INSTANCE_LABEL, "operator": "NotIn", "values": seat::neighbours(cluster, &instance.name)});
    let peers = json!({"matchLabels": all_instances(cluster), "matchExpressions": [others]});
    let apart = json!({"topologyKey": NODE_LABEL, "labelSelector": peers});
    spec["affinity"] = match settings.placement.nodes {
        Spread::Preferred => json!({"podAntiAffinity": {
            "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "podAffinityTerm": apart}],
        }}),
        Spread::Required => json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}}),
        Spread::Off => Value::Null,
    };
    let even = |key, otherwise| json!({"topologyKey": key, "maxSkew": 1, "labelSelector": peers, "whenUnsatisfiable": otherwise});
    // A required anti-affinity would go on to keep later pods away from this one's node.
    let insist = |key| {
        let mut constraint = even(key, "DoNotSchedule");
        constraint["nodeTaintsPolicy"] = "Honor".into();
        constraint
    };
    let zones = match settings.placement.zones {
        Spread::Preferred if strict.zones => Some(insist(ZONE_LABEL)),
        Spread::Preferred => Some(even(ZONE_LABEL, "ScheduleAnyway")),
        Spread::Required => Some(even(ZONE_LABEL, "DoNotSchedule")),
        Spread::Off => None,
    };
    let nodes = (settings.placement.nodes == Spread::Preferred && strict.nodes).then(|| insist(NODE_LABEL));
    let constraints: Vec<Value> = zones.into_iter().chain(nodes).collect();
    spec["topologySpreadConstraints"] = json!(Some(constraints).filter(|all| !all.is_empty()));
    template
}
