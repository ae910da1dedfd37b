//! Patroni as people deploy it on Kubernetes: a StatefulSet, and a Service whose Endpoints are the leader's lock.

use anyhow::Result;
use howdah_chaos::workload::Login;
use howdah_lab::machine::images::Image;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::{Value, json};

use super::Timers;

pub const CONFIG_FILE: &str = "/etc/patroni/patroni.yml";
pub const CONTAINER: &str = "patroni";
/// The label by which Patroni finds its cluster's objects.
pub const SCOPE_LABEL: &str = "cluster-name";

/// A cluster's objects, and the login of an application whose role and database are yet to be made.
pub fn render(namespace: &str, timers: Timers) -> Result<(String, Login)> {
    let name = timers.cluster();
    let host = format!("{name}.{namespace}.svc");
    let mut authority = CertificateParams::new([])?;
    authority.distinguished_name.push(DnType::CommonName, name);
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;
    let key = KeyPair::generate()?;
    let certificate = CertificateParams::new([host.clone()])?.signed_by(&key, &authority)?;

    let files = json!({"patroni.yml": config(timers).to_string(), "tls.crt": certificate.pem(), "tls.key": key.serialize_pem()});
    let rbac = "rbac.authorization.k8s.io/v1";
    let rule = |resource: &str, verbs: &[&str]| json!({"apiGroups": [""], "resources": [resource], "verbs": verbs});
    let mut objects = [
        json!({"apiVersion": "v1", "kind": "Secret", "stringData": files}),
        json!({"apiVersion": "v1", "kind": "ServiceAccount"}),
        json!({"apiVersion": rbac, "kind": "Role", "rules": [
            rule("endpoints", &["create", "delete", "get", "list", "patch", "update", "watch"]),
            rule("pods", &["get", "list", "patch", "update", "watch"]),
            rule("services", &["create"]),
        ]}),
        json!({
            "apiVersion": rbac, "kind": "RoleBinding",
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": name},
            "subjects": [{"kind": "ServiceAccount", "name": name}],
        }),
        json!({"apiVersion": "v1", "kind": "Service", "spec": {"ports": [{"name": "postgres", "port": 5432}]}}),
        json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "spec": stateful_set(name)}),
    ];
    objects.iter_mut().for_each(|object| object["metadata"] = json!({"name": name}));
    let (user, database) = ("app".to_owned(), "app".to_owned());
    let login = Login { host, user, password: password(), database, authority: authority.pem() };
    Ok((objects.map(|object| object.to_string()).join("\n"), login))
}

fn password() -> String {
    format!("{:032x}", rand::random::<u128>())
}

fn config(timers: Timers) -> Value {
    let (ttl, loop_wait, retry_timeout) = timers.seconds();
    json!({
        "scope": timers.cluster(),
        "kubernetes": {
            "labels": {"application": "patroni"},
            "use_endpoints": true,
            "ports": [{"name": "postgres", "port": 5432}],
        },
        "restapi": {"listen": "0.0.0.0:8008"},
        "bootstrap": {"dcs": {
            "ttl": ttl, "loop_wait": loop_wait, "retry_timeout": retry_timeout,
            "synchronous_mode": "quorum",
            "postgresql": {"use_pg_rewind": true},
        }},
        "postgresql": {
            "listen": "0.0.0.0:5432",
            "data_dir": "/data/pgdata",
            "pgpass": "/tmp/pgpass",
            "use_unix_socket": true,
            "authentication": {
                "superuser": {"username": "postgres", "password": password()},
                "replication": {"username": "replicator", "password": password()},
            },
            "parameters": {
                "unix_socket_directories": "/tmp",
                "ssl": "on", "ssl_cert_file": "/etc/patroni/tls.crt", "ssl_key_file": "/etc/patroni/tls.key",
            },
            "pg_hba": [
                "local all all trust",
                "local replication all trust",
                "hostssl all all all scram-sha-256",
                "hostssl replication replicator all scram-sha-256",
            ],
        },
    })
}

fn stateful_set(name: &str) -> Value {
    let labels = json!({"application": "patroni", SCOPE_LABEL: name});
    let field = |name: &str, path: &str| json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}});
    let address =
        |name: &str, port: u16| json!({"name": name, "value": format!("$(PATRONI_KUBERNETES_POD_IP):{port}")});
    let container = json!({
        "name": CONTAINER,
        "image": Image::Patroni.name(),
        // As the first process, Patroni would fork a second copy of itself to reap orphans.
        "command": ["catatonit", "--", "patroni", CONFIG_FILE],
        "env": [
            field("PATRONI_NAME", "metadata.name"),
            field("PATRONI_KUBERNETES_NAMESPACE", "metadata.namespace"),
            field("PATRONI_KUBERNETES_POD_IP", "status.podIP"),
            address("PATRONI_POSTGRESQL_CONNECT_ADDRESS", 5432),
            address("PATRONI_RESTAPI_CONNECT_ADDRESS", 8008),
        ],
        "readinessProbe": {"httpGet": {"path": "/readiness", "port": 8008}, "periodSeconds": 2, "timeoutSeconds": 2},
        "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
        "volumeMounts": [{"name": "data", "mountPath": "/data"}, {"name": "config", "mountPath": "/etc/patroni"}],
    });
    let apart = json!({"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": labels}});
    json!({
        "replicas": 3,
        "podManagementPolicy": "Parallel",
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": {
            "serviceAccountName": name,
            "enableServiceLinks": false,
            "terminationGracePeriodSeconds": 1,
            "securityContext": {
                "runAsNonRoot": true, "runAsUser": 999, "runAsGroup": 999,
                "fsGroup": 999, "fsGroupChangePolicy": "OnRootMismatch",
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}},
            "containers": [container],
            "volumes": [{"name": "config", "secret": {"secretName": name, "defaultMode": 0o440}}],
        }},
        "volumeClaimTemplates": [{
            "metadata": {"name": "data"},
            "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "10Gi"}}},
        }],
    })
}
