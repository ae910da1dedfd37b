//! PgBouncer's Deployment.

use howdah_contract::flaws::Flaws;
use howdah_contract::job::PROGRAM_FILE;
use howdah_contract::network::PoolerSettings;
use howdah_contract::pod::{INSTALL_DIR, POOL_KEY, POSTGRES_PORT, RETIRED_FILE, RUN_DIR, SECRETS_DIR, env, secret};
use howdah_crds::names::{self, CLUSTER_LABEL};
use serde_json::{Value, json};

use super::mounts::{self, item, mount};
use super::pod::{self, AGENT_PROGRAM, INSTALL};
use super::{COMPONENT_LABEL, Object, fingerprint, labels, merge};
use crate::kind::Kind;
use crate::view::View;

const PGBOUNCER: &str = "pgbouncer";
const PATH: &str = "spec.pooler.podTemplate";
/// The values of [`COMPONENT_LABEL`] on a pod that the Service leads to, and on one that it no longer does.
pub const COMPONENT: &str = "pooler";
pub const RETIRED: &str = "retired-pooler";
/// On a pod: since when it has been retired.
pub const RETIRED_ANNOTATION: &str = "howdah.dev/retired-at";
/// On the Deployment and its pods: a digest of the whole template, which a new release of Howdah changes too.
pub const BUILD_ANNOTATION: &str = "howdah.dev/build";
/// Kubernetes' label by which a ReplicaSet knows its pods.
pub const REPLICA_SET_LABEL: &str = "pod-template-hash";

pub fn is_component(label: Option<&str>) -> bool {
    matches!(label, Some(COMPONENT | RETIRED))
}

pub fn is_its_pod(pod: &Value) -> bool {
    is_component(pod["metadata"]["labels"][COMPONENT_LABEL].as_str())
}

pub fn selector(cluster: &str) -> Value {
    json!({CLUSTER_LABEL: cluster, COMPONENT_LABEL: COMPONENT})
}

pub fn deployment(view: &View, pooler: &PoolerSettings) -> Result<Object, Flaws> {
    let user = &pooler.pod_template;
    let mut flaws = Flaws::default();
    merge::check_shape(user, PATH, &mut flaws);
    flaws.or(())?;

    let mut flaws = Flaws::default();
    pod::check_additions(user, PATH, &[("initContainers", INSTALL), ("containers", PGBOUNCER)], &mut flaws);
    let defaults = defaults(view);
    let digest = fingerprint(json!([pooler.image, user, pod::inherited(&view.settings)]));
    let own = "pgbouncer under containers, and install under initContainers";
    let mut template = pod::layered(view, [defaults, essentials(view, pooler)], user, PATH, own, &mut flaws);
    let build = fingerprint(template.clone());
    template["metadata"]["annotations"][BUILD_ANNOTATION] = build.as_str().into();
    let spec = json!({
        "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": "100%", "maxUnavailable": 0}},
        "replicas": if view.hibernates() { 0 } else { pooler.instances },
        "selector": {"matchLabels": selector(view.name())},
        "template": template,
    });
    let key = Kind::Deployment.named(names::pooler(view.name()));
    let mut deployment = Object::owned(view.snapshot, key, json!({"spec": spec}));
    merge::patch(&mut deployment.json["metadata"]["labels"], &selector(view.name()));
    flaws.or(deployment.annotated(pod::SPEC_ANNOTATION, digest).annotated(BUILD_ANNOTATION, build))
}

fn essentials(view: &View, pooler: &PoolerSettings) -> Value {
    let cluster = view.name();
    let mut labels = labels(cluster, None);
    merge::patch(&mut labels, &selector(cluster));
    let own = [(secret::POOLER_CERT, secret::PEER_CERT), (secret::POOLER_KEY, secret::PEER_KEY)];
    let files: Value = mounts::SERVER_FILES
        .map(|file| (file, file))
        .into_iter()
        .chain(own)
        .map(|(key, path)| item(key, path))
        .collect();
    let agents = view.environment.service_host(&names::pods_service(cluster), &view.snapshot.namespace);
    let retired = format!("metadata.annotations['{RETIRED_ANNOTATION}']");
    let own_mounts = [mount("howdah-run", RUN_DIR), mount("howdah-secrets", SECRETS_DIR)];
    json!({
        "metadata": {"labels": labels},
        "spec": {
            "automountServiceAccountToken": false,
            "initContainers": [{
                "name": INSTALL,
                "image": view.agent_image(),
                "command": [AGENT_PROGRAM, "install", "--job"],
                "volumeMounts": [mount("howdah-install", INSTALL_DIR)],
            }],
            "containers": [{
                "name": PGBOUNCER,
                "image": pooler.image.as_ref().unwrap_or(&view.environment.pooler_image),
                "command": [format!("{INSTALL_DIR}/{PROGRAM_FILE}"), "pool", "--agents", agents],
                "env": [mounts::field(env::POD_IP, "status.podIP"), mounts::field(env::NAMESPACE, "metadata.namespace")],
                "ports": [{"name": "postgres", "containerPort": POSTGRES_PORT}],
                "readinessProbe": {"tcpSocket": {"port": POSTGRES_PORT}, "periodSeconds": 2},
                "volumeMounts": mounts::installed().into_iter().chain(own_mounts).collect::<Value>(),
            }],
            "volumes": [
                {"name": "howdah-install", "emptyDir": {}},
                {"name": "howdah-run", "emptyDir": {"medium": "Memory"}},
                {"name": "howdah-secrets", "projected": {"sources": [
                    {"secret": {"name": names::certificate_secret(cluster), "items": files}},
                    {"configMap": {"name": names::config_map(cluster), "items": [item(POOL_KEY, POOL_KEY)]}},
                    {"downwardAPI": {"items": [{"path": RETIRED_FILE, "fieldRef": {"fieldPath": retired}}]}},
                ]}},
            ],
        },
    })
}

fn defaults(view: &View) -> Value {
    let mut template = pod::basics(view, &[INSTALL], PGBOUNCER);
    let resources = &mut template["spec"]["containers"][0]["resources"];
    // A quota that demands a limit demands it of all. PgBouncer has one thread.
    for (name, request, limit) in [("cpu", "50m", "1"), ("memory", "64Mi", "256Mi")] {
        resources["requests"][name] = request.into();
        if view.settings.limits.contains_key(name) {
            resources["limits"][name] = limit.into();
        }
    }
    merge::merge(&mut template, &pod::inherited(&view.settings));
    let apart = json!({
        "topologyKey": "kubernetes.io/hostname",
        "labelSelector": {"matchLabels": selector(view.name())},
        "matchLabelKeys": [REPLICA_SET_LABEL],
    });
    template["spec"]["affinity"]["podAntiAffinity"] =
        json!({"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "podAffinityTerm": apart}]});
    template
}
