//! What the operator gives an instance's pod, and the agent and runner rely on.
//!
//! A pod outlives upgrades of its agent, so nothing here may change its meaning.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

pub const POSTGRES_PORT: u16 = 5432;
/// The agent's gRPC service.
pub const AGENT_PORT: u16 = 7432;
/// Plain HTTP, for the kubelet and for load balancers.
pub const PROBE_PORT: u16 = 7433;
pub const READY_PATH: &str = "/ready";
pub const PRIMARY_PATH: &str = "/primary";
pub const STANDBY_PATH: &str = "/standby";
/// Plain HTTP, as postgres_exporter has it.
pub const METRICS_PORT: u16 = 9187;
pub const METRICS_PATH: &str = "/metrics";

/// The instance's volume, in both containers.
pub const VOLUME_DIR: &str = "/var/lib/howdah";
/// The volume for WAL, if the instance has one.
pub const WAL_DIR: &str = "/var/lib/howdah-wal";
/// PostgreSQL's data directory, within the volume.
pub const DATA_SUBDIR: &str = "pgdata";
/// Sockets, configuration files and keys: memory that both containers share.
pub const RUN_DIR: &str = "/run/howdah";
/// In Howdah's image.
pub const AGENT_PROGRAM: &str = "/howdah-agent";
/// Where `howdah-agent install` puts [`RUNNER_FILE`] and [`PASSWD_FILE`].
pub const INSTALL_DIR: &str = "/howdah";
pub const RUNNER_FILE: &str = "howdah-runner";
/// Mounted as `/etc/passwd` beside postgres, because initdb refuses a UID that has no name.
pub const PASSWD_FILE: &str = "passwd";
/// The files named in [`secret`], in the agent's container only.
pub const SECRETS_DIR: &str = "/etc/howdah";

pub mod secret {
    pub const CA_CERT: &str = "ca.crt";
    /// What PostgreSQL shows to its clients. It must not be usable as a client certificate.
    pub const SERVER_CERT: &str = "tls.crt";
    pub const SERVER_KEY: &str = "tls.key";
    /// Both ends of gRPC, and the client end of replication.
    pub const PEER_CERT: &str = "peer.crt";
    pub const PEER_KEY: &str = "peer.key";
    /// Unless they are empty, clients are shown these in place of Howdah's own.
    pub const USER_CERT: &str = "user.crt";
    pub const USER_KEY: &str = "user.key";
    /// The roots of that certificate. They vouch for servers only, and never for a client.
    pub const USER_CA: &str = "user-ca.crt";
    /// Begins a line of [`USER_CA`], which readers of PEM skip. The rest is a name that every instance's certificate has.
    pub const NAME_PREFIX: &str = "# name: ";
    /// In the Secret. A pooler's pod has them as [`PEER_CERT`] and [`PEER_KEY`].
    pub const POOLER_CERT: &str = "pooler.crt";
    pub const POOLER_KEY: &str = "pooler.key";

    /// The name that a server must have, if it is to pass under these roots.
    pub fn server_name(roots: &str) -> Option<&str> {
        roots.lines().find_map(|line| line.strip_prefix(NAME_PREFIX))
    }
}

/// The agent's environment.
pub mod env {
    pub const CLUSTER: &str = "HOWDAH_CLUSTER";
    pub const INSTANCE: &str = "HOWDAH_INSTANCE";
    pub const NAMESPACE: &str = "HOWDAH_NAMESPACE";
    pub const POD_IP: &str = "HOWDAH_POD_IP";
    pub const POD_UID: &str = "HOWDAH_POD_UID";
    /// Set in a pod that also has the image before a major upgrade: the version that the container `postgres` has.
    pub const UPGRADE_TO: &str = "HOWDAH_UPGRADE_TO";
    /// Set in a pod that has a volume for WAL: its claim.
    pub const WAL_CLAIM: &str = "HOWDAH_WAL_CLAIM";
    /// The pod's [`crate::tuning::Allowance`], as JSON. Each instance is tuned for the pod that it has.
    pub const ALLOWANCE: &str = "HOWDAH_ALLOWANCE";
}

/// The common name of the peer certificate, which is also the role that replicates.
pub const PEER_ROLE: &str = "howdah_replication";
/// The DNS name in the peer certificate. The CA is what ties a certificate to one cluster.
pub const PEER_NAME: &str = "agent.howdah.internal";
/// The common name of the pooler's certificate, and the role that looks up verifiers.
pub const POOLER_ROLE: &str = "howdah_pooler";
/// The role and the database that every cluster starts with.
pub const APP: &str = "app";

/// The key of the record in the ConfigMap `NAME-leadership`.
pub const RECORD_KEY: &str = "record";
/// The key of [`crate::config::AgentConfig`], as JSON, in the ConfigMap `NAME-config`.
pub const CONFIG_KEY: &str = "config";
/// The key there of [`crate::network::PoolConfig`], and its file in [`SECRETS_DIR`] in a pooler's pod.
pub const POOL_KEY: &str = "pooler";
/// Beside it. It is empty until the pod is to end with its last client.
pub const RETIRED_FILE: &str = "retired";
/// On the Service `NAME-rw`: the epoch of the primary that its selector names.
pub const EPOCH_ANNOTATION: &str = "howdah.dev/epoch";
/// On `NAME-rw`, from the operator: the names of its EndpointSlices, with commas.
pub const SLICES_ANNOTATION: &str = "howdah.dev/slices";
/// On `NAME-rw`, from the primary: the addresses of the cluster's pods that have fallen silent, with commas.
pub const SILENT_ANNOTATION: &str = "howdah.dev/silent";
/// On an instance's claim: how often its pod has been told to stop. The volume counts the same.
pub const STOPS_ANNOTATION: &str = "howdah.dev/stops";

/// Whether a DNS name that the operator has written is of this namespace. Tools that copy a namespace copy such names
/// too, with the certificates that the original accepts, and pods start before the operator has put that right.
pub fn is_in_namespace(host: &str, namespace: &str) -> bool {
    format!("{host}.").contains(&format!(".{namespace}.svc."))
}

/// A parameter that must be at least as high on a standby as on its primary.
pub struct Matched {
    pub name: &'static str,
    /// Where the spec does not set it.
    pub default: u32,
    /// What `pg_controldata` calls it.
    pub control_name: &'static str,
}

pub const MATCHED_PARAMETERS: [Matched; 5] = [
    Matched { name: "max_connections", default: 100, control_name: "max_connections" },
    Matched { name: "max_locks_per_transaction", default: 64, control_name: "max_locks_per_xact" },
    Matched { name: "max_prepared_transactions", default: 0, control_name: "max_prepared_xacts" },
    Matched { name: "max_wal_senders", default: 32, control_name: "max_wal_senders" },
    Matched {
        name: "max_worker_processes",
        default: crate::tuning::WORKER_PROCESSES,
        control_name: "max_worker_processes",
    },
];

/// Parameters that failover or the pod's layout depends on. A spec that sets one is refused.
pub const OWNED_PARAMETERS: &[&str] = &[
    "allow_alter_system",
    "archive_cleanup_command",
    "archive_command",
    "archive_library",
    "archive_mode",
    "cluster_name",
    "config_file",
    "data_directory",
    "data_sync_retry",
    "external_pid_file",
    "fsync",
    "full_page_writes",
    "hba_file",
    "hot_standby",
    "ident_file",
    "include",
    "include_dir",
    "include_if_exists",
    "listen_addresses",
    "log_destination",
    "log_line_prefix",
    "logging_collector",
    "port",
    "primary_conninfo",
    "primary_slot_name",
    "promote_trigger_file",
    "recovery_end_command",
    "recovery_min_apply_delay",
    "recovery_target",
    "recovery_target_action",
    "recovery_target_inclusive",
    "recovery_target_lsn",
    "recovery_target_name",
    "recovery_target_time",
    "recovery_target_timeline",
    "recovery_target_xid",
    "restart_after_crash",
    "restore_command",
    "ssl",
    "ssl_ca_file",
    "ssl_cert_file",
    "ssl_key_file",
    "sync_replication_slots",
    "synchronized_standby_slots",
    "synchronous_standby_names",
    "unix_socket_directories",
    "unix_socket_permissions",
    "wal_log_hints",
    "wal_receiver_status_interval",
    "wal_retrieve_retry_interval",
];

/// What [`SILENT_ANNOTATION`] lists among a Service's annotations.
pub fn silent_addresses(annotations: &BTreeMap<String, String>) -> BTreeSet<IpAddr> {
    let texts = annotations.get(SILENT_ANNOTATION).into_iter().flat_map(|text| text.split(','));
    texts.filter_map(|text| text.parse().ok()).take(256).collect()
}
