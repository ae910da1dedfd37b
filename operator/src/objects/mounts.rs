//! The volumes and variables that instances' pods and Jobs' pods have in common.

use howdah_contract::pod::{APP, INSTALL_DIR, PASSWD_FILE, SECRETS_DIR, secret};
use howdah_contract::repository::CLAIMS_DIR;
use howdah_crds::names;
use serde_json::{Value, json};

const TOKEN_DIR: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
/// What it takes to serve TLS, and to check a server.
pub const SERVER_FILES: [&str; 6] =
    [secret::CA_CERT, secret::SERVER_CERT, secret::SERVER_KEY, secret::USER_CA, secret::USER_CERT, secret::USER_KEY];

pub fn item(key: &str, path: &str) -> Value {
    json!({"key": key, "path": path})
}

pub fn mount(volume: &str, path: &str) -> Value {
    json!({"name": volume, "mountPath": path})
}

fn read_only(volume: &str, path: &str) -> Value {
    json!({"name": volume, "mountPath": path, "readOnly": true})
}

pub fn value(name: &str, value: &str) -> Value {
    json!({"name": name, "value": value})
}

pub fn field(name: &str, path: &str) -> Value {
    json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}})
}

/// What the container `install` leaves for one that runs the PostgreSQL image.
pub fn installed() -> [Value; 2] {
    [
        read_only("howdah-install", INSTALL_DIR),
        json!({"name": "howdah-install", "mountPath": "/etc/passwd", "subPath": PASSWD_FILE, "readOnly": true}),
    ]
}

/// For a container that talks to agents, the API and repositories.
pub fn privileged(claims: &[String]) -> Vec<Value> {
    let repository = |(index, claim)| mount(&repository_volume(index), &format!("{CLAIMS_DIR}/{claim}"));
    let credentials = [read_only("howdah-secrets", SECRETS_DIR), read_only("howdah-token", TOKEN_DIR)];
    credentials.into_iter().chain(claims.iter().enumerate().map(repository)).collect()
}

fn repository_volume(index: usize) -> String {
    format!("howdah-repository-{index}")
}

/// `data` is the volume `howdah-data`, without its name. `claims` hold repositories.
pub fn volumes(cluster: &str, mut data: Value, claims: &[String], secrets_are_optional: bool) -> Vec<Value> {
    let certificates: Value =
        SERVER_FILES.into_iter().chain([secret::PEER_CERT, secret::PEER_KEY]).map(|file| item(file, file)).collect();
    let password = item(APP, secret::APP_PASSWORD);
    let optional = secrets_are_optional.then_some(true);
    data["name"] = "howdah-data".into();
    let mut volumes = vec![
        data,
        json!({"name": "howdah-install", "emptyDir": {}}),
        json!({"name": "howdah-run", "emptyDir": {"medium": "Memory"}}),
        json!({"name": "howdah-secrets", "projected": {"sources": [
            {"secret": {"name": names::certificate_secret(cluster), "items": certificates, "optional": optional}},
            {"secret": {"name": names::password_secret(cluster), "items": [password], "optional": optional}},
        ]}}),
        json!({"name": "howdah-token", "projected": {"sources": [
            // At exactly this lifetime the API server extends the token, so that it outlasts an outage of the API.
            {"serviceAccountToken": {"path": "token", "expirationSeconds": 3607}},
            {"configMap": {"name": "kube-root-ca.crt", "items": [item("ca.crt", "ca.crt")]}},
            {"downwardAPI": {"items": [{"path": "namespace", "fieldRef": {"fieldPath": "metadata.namespace"}}]}},
        ]}}),
    ];
    let claim =
        |(index, claim)| json!({"name": repository_volume(index), "persistentVolumeClaim": {"claimName": claim}});
    volumes.extend(claims.iter().enumerate().map(claim));
    volumes
}
