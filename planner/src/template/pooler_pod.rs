//! PgBouncer's pod.

use howdah_contract::flaws::Flaws;
use howdah_contract::job::PROGRAM_FILE;
use howdah_contract::network::PoolerSettings;
use howdah_contract::pod::{INSTALL_DIR, POOL_KEY, POSTGRES_PORT, RETIRED_FILE, RUN_DIR, SECRETS_DIR, env, secret};
use howdah_crds::names;
use k8s_openapi::api::core::v1::{Container, PodAffinityTerm, PodSpec, PodTemplateSpec, Probe, TCPSocketAction};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use super::layers::{Layer, UserTemplate, inherited, layered};
use super::parts::{
    self, SERVER_FILES, disk_volume, field_variable, from_config_map, from_pod_field, from_secret, install_container,
    installed_mounts, memory_volume, mount, port, preferably_apart, projected_volume, texts,
};
use super::resources;
use crate::model::labels::{self, Labels, NODE_LABEL, REPLICA_SET_LABEL, RETIRED_ANNOTATION, component, container};
use crate::model::naming::fingerprint;
use crate::model::view::View;

const PGBOUNCER: &str = "pgbouncer";

pub fn template(view: &View, pooler: &PoolerSettings) -> Result<PodTemplateSpec, Flaws> {
    let own_containers = "pgbouncer under containers, and install under initContainers";
    let user = UserTemplate { json: &pooler.pod_template, path: "spec.pooler.podTemplate", own_containers };
    layered(view, defaults(view).inheriting(&view.settings), user, essentials(view, pooler), Flaws::default())
}

/// A digest of what the spec says of the pod. A new release of Howdah does not change it.
pub fn spec_fingerprint(view: &View, pooler: &PoolerSettings) -> String {
    fingerprint((&pooler.image, &pooler.pod_template, inherited(&view.settings)))
}

fn essentials(view: &View, pooler: &PoolerSettings) -> Layer {
    let cluster = view.name();
    let own_files = [(secret::POOLER_CERT, secret::PEER_CERT), (secret::POOLER_KEY, secret::PEER_KEY)];
    let files = SERVER_FILES.map(|file| (file, file)).into_iter().chain(own_files);
    let secrets = vec![
        from_secret(names::certificate_secret(cluster), files, false),
        from_config_map(names::config_map(cluster), POOL_KEY),
        from_pod_field(RETIRED_FILE, &format!("metadata.annotations['{RETIRED_ANNOTATION}']")),
    ];
    let image = pooler.image.as_ref().unwrap_or(&view.environment.pooler_image);
    let command = texts([&format!("{INSTALL_DIR}/{PROGRAM_FILE}"), "pool", "--agents", &view.pods_host()]);
    let listens = TCPSocketAction { port: IntOrString::Int(POSTGRES_PORT.into()), host: None };
    let own_mounts = [mount("howdah-run", RUN_DIR), mount("howdah-secrets", SECRETS_DIR)];
    let main = Container {
        env: Some(vec![
            field_variable(env::POD_IP, "status.podIP"),
            field_variable(env::NAMESPACE, "metadata.namespace"),
        ]),
        ports: Some(vec![port("postgres", POSTGRES_PORT)]),
        readiness_probe: Some(Probe { tcp_socket: Some(listens), period_seconds: Some(2), ..Probe::default() }),
        volume_mounts: Some(installed_mounts().chain(own_mounts).collect()),
        ..parts::container(PGBOUNCER, image, command)
    };
    let spec = PodSpec {
        automount_service_account_token: Some(false),
        init_containers: Some(vec![install_container(&view.images.agent, true)]),
        containers: vec![main],
        volumes: Some(vec![
            disk_volume("howdah-install"),
            memory_volume("howdah-run"),
            projected_volume("howdah-secrets", secrets),
        ]),
        ..PodSpec::default()
    };
    Layer { labels: labels::of_component(cluster, component::POOLER), annotations: Labels::new(), spec }
}

fn defaults(view: &View) -> Layer {
    let mut layer = Layer::basic(view, &[container::INSTALL], PGBOUNCER, Some(resources::of_pooler(&view.settings)));
    layer.spec.affinity = Some(preferably_apart(PodAffinityTerm {
        topology_key: NODE_LABEL.to_owned(),
        label_selector: Some(labels::selector(labels::select_poolers(view.name()))),
        match_label_keys: texts([REPLICA_SET_LABEL]),
        ..PodAffinityTerm::default()
    }));
    layer
}
