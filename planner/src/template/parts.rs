//! The containers, volumes and variables that Howdah's pods have in common.

use howdah_contract::pod::{AGENT_PROGRAM, INSTALL_DIR, PASSWD_FILE, SECRETS_DIR, secret};
use howdah_contract::repository::CLAIMS_DIR;
use howdah_crds::names;
use k8s_openapi::api::core::v1::{
    Affinity, Capabilities, ConfigMapProjection, Container, ContainerPort, DownwardAPIProjection,
    DownwardAPIVolumeFile, EmptyDirVolumeSource, EnvVar, EnvVarSource, KeyToPath, ObjectFieldSelector,
    PersistentVolumeClaimSpec, PersistentVolumeClaimVolumeSource, PodAffinityTerm, PodAntiAffinity,
    ProjectedVolumeSource, SecretProjection, SecurityContext, ServiceAccountTokenProjection, Volume, VolumeMount,
    VolumeProjection, VolumeResourceRequirements, WeightedPodAffinityTerm,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

use crate::model::labels::container;
use crate::model::pvc::quantity;

const TOKEN_DIR: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
/// What it takes to serve TLS, and to check a server.
pub const SERVER_FILES: [&str; 6] =
    [secret::CA_CERT, secret::SERVER_CERT, secret::SERVER_KEY, secret::USER_CA, secret::USER_CERT, secret::USER_KEY];

pub fn texts<const N: usize>(all: [&str; N]) -> Option<Vec<String>> {
    Some(all.map(str::to_owned).into())
}

pub fn container(name: &str, image: &str, command: Option<Vec<String>>) -> Container {
    Container { name: name.to_owned(), image: Some(image.to_owned()), command, ..Container::default() }
}

/// Copies Howdah's programs to where a container of another image finds them. A Job needs the agent's too.
pub fn install_container(image: &str, is_for_job: bool) -> Container {
    let command =
        if is_for_job { texts([AGENT_PROGRAM, "install", "--job"]) } else { texts([AGENT_PROGRAM, "install"]) };
    Container {
        volume_mounts: Some(vec![mount("howdah-install", INSTALL_DIR)]),
        ..container(container::INSTALL, image, command)
    }
}

pub fn restricted() -> SecurityContext {
    SecurityContext { read_only_root_filesystem: Some(true), ..unprivileged() }
}

pub fn unprivileged() -> SecurityContext {
    SecurityContext {
        allow_privilege_escalation: Some(false),
        capabilities: Some(Capabilities { drop: texts(["ALL"]), add: None }),
        ..SecurityContext::default()
    }
}

pub fn port(name: &str, number: u16) -> ContainerPort {
    ContainerPort { name: Some(name.to_owned()), container_port: number.into(), ..ContainerPort::default() }
}

pub fn variable(name: &str, value: &str) -> EnvVar {
    EnvVar { name: name.to_owned(), value: Some(value.to_owned()), value_from: None }
}

/// A variable that has a field of the pod.
pub fn field_variable(name: &str, path: &str) -> EnvVar {
    let source = EnvVarSource { field_ref: Some(pod_field(path)), ..EnvVarSource::default() };
    EnvVar { name: name.to_owned(), value: None, value_from: Some(source) }
}

fn pod_field(path: &str) -> ObjectFieldSelector {
    ObjectFieldSelector { field_path: path.to_owned(), api_version: None }
}

pub fn mount(volume: &str, path: &str) -> VolumeMount {
    VolumeMount { name: volume.to_owned(), mount_path: path.to_owned(), ..VolumeMount::default() }
}

fn read_only(volume: &str, path: &str) -> VolumeMount {
    VolumeMount { read_only: Some(true), ..mount(volume, path) }
}

/// What the container `install` leaves for one that runs another image.
pub fn installed_mounts() -> impl Iterator<Item = VolumeMount> {
    let passwd = VolumeMount { sub_path: Some(PASSWD_FILE.to_owned()), ..read_only("howdah-install", "/etc/passwd") };
    [read_only("howdah-install", INSTALL_DIR), passwd].into_iter()
}

/// For a container that talks to agents, the API and the repositories on these PVCs.
pub fn privileged_mounts(pvcs: &[String]) -> impl Iterator<Item = VolumeMount> {
    let repository = |(index, pvc)| mount(&repository_volume(index), &format!("{CLAIMS_DIR}/{pvc}"));
    let credentials = [read_only("howdah-secrets", SECRETS_DIR), read_only("howdah-token", TOKEN_DIR)];
    credentials.into_iter().chain(pvcs.iter().enumerate().map(repository))
}

fn repository_volume(index: usize) -> String {
    format!("howdah-repository-{index}")
}

pub fn disk_volume(name: &str) -> Volume {
    Volume { name: name.to_owned(), empty_dir: Some(EmptyDirVolumeSource::default()), ..Volume::default() }
}

pub fn memory_volume(name: &str) -> Volume {
    let source = EmptyDirVolumeSource { medium: Some("Memory".to_owned()), size_limit: None };
    Volume { empty_dir: Some(source), ..disk_volume(name) }
}

pub fn pvc_volume(name: &str, pvc: &str, read_only: Option<bool>) -> Volume {
    let source = PersistentVolumeClaimVolumeSource { claim_name: pvc.to_owned(), read_only };
    Volume { name: name.to_owned(), persistent_volume_claim: Some(source), ..Volume::default() }
}

pub fn projected_volume(name: &str, sources: Vec<VolumeProjection>) -> Volume {
    let source = ProjectedVolumeSource { sources: Some(sources), default_mode: None };
    Volume { name: name.to_owned(), projected: Some(source), ..Volume::default() }
}

/// Each file is a key and its path.
pub fn from_secret<'a>(
    name: String,
    files: impl IntoIterator<Item = (&'a str, &'a str)>,
    is_optional: bool,
) -> VolumeProjection {
    let items = Some(files.into_iter().map(item).collect());
    let secret = SecretProjection { name, items, optional: is_optional.then_some(true) };
    VolumeProjection { secret: Some(secret), ..VolumeProjection::default() }
}

pub fn from_config_map(name: String, key: &str) -> VolumeProjection {
    let map = ConfigMapProjection { name, items: Some(vec![item((key, key))]), optional: None };
    VolumeProjection { config_map: Some(map), ..VolumeProjection::default() }
}

pub fn from_pod_field(file: &str, field: &str) -> VolumeProjection {
    let item = DownwardAPIVolumeFile { path: file.to_owned(), field_ref: Some(pod_field(field)), ..Default::default() };
    VolumeProjection { downward_api: Some(DownwardAPIProjection { items: Some(vec![item]) }), ..Default::default() }
}

fn item((key, path): (&str, &str)) -> KeyToPath {
    KeyToPath { key: key.to_owned(), path: path.to_owned(), mode: None }
}

/// Those of an instance or a Job, beginning with `data`. The PVCs hold repositories.
pub fn volumes(cluster: &str, data: Volume, pvcs: &[String], secrets_are_optional: bool) -> Vec<Volume> {
    let certificates = SERVER_FILES.into_iter().chain([secret::PEER_CERT, secret::PEER_KEY]).map(|file| (file, file));
    let secrets = vec![from_secret(names::certificate_secret(cluster), certificates, secrets_are_optional)];
    // At exactly this lifetime the API server extends the token, so that it outlasts an outage of the API.
    let token =
        ServiceAccountTokenProjection { path: "token".to_owned(), expiration_seconds: Some(3607), audience: None };
    let api_access = vec![
        VolumeProjection { service_account_token: Some(token), ..VolumeProjection::default() },
        from_config_map("kube-root-ca.crt".to_owned(), "ca.crt"),
        from_pod_field("namespace", "metadata.namespace"),
    ];
    let mut volumes = vec![
        data,
        disk_volume("howdah-install"),
        memory_volume("howdah-run"),
        projected_volume("howdah-secrets", secrets),
        projected_volume("howdah-token", api_access),
    ];
    volumes.extend(pvcs.iter().enumerate().map(|(index, pvc)| pvc_volume(&repository_volume(index), pvc, None)));
    volumes
}

pub fn pvc_spec(bytes: u64, class: Option<&String>) -> PersistentVolumeClaimSpec {
    PersistentVolumeClaimSpec {
        access_modes: texts(["ReadWriteOnce"]),
        resources: Some(storage_request(bytes)),
        storage_class_name: class.cloned(),
        ..PersistentVolumeClaimSpec::default()
    }
}

pub fn storage_request(bytes: u64) -> VolumeResourceRequirements {
    VolumeResourceRequirements {
        requests: Some([("storage".to_owned(), Quantity(quantity(bytes)))].into()),
        limits: None,
    }
}

/// Has the scheduler try to keep the pod apart from those that `term` selects.
pub fn preferably_apart(term: PodAffinityTerm) -> Affinity {
    let terms = vec![WeightedPodAffinityTerm { weight: 100, pod_affinity_term: term }];
    let apart =
        PodAntiAffinity { preferred_during_scheduling_ignored_during_execution: Some(terms), ..Default::default() };
    Affinity { pod_anti_affinity: Some(apart), ..Affinity::default() }
}

/// The annotations that keep Karpenter and the cluster autoscaler from evicting a pod.
pub const EVICTION_HOLDS: [(&str, &str); 2] =
    [("karpenter.sh/do-not-disrupt", "true"), ("cluster-autoscaler.kubernetes.io/safe-to-evict", "false")];
