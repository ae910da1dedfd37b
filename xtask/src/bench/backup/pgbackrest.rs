//! pgBackRest's side of the backup benchmark: a plain PostgreSQL in a pod, and another pod for each restore.

use std::time::Duration;

use anyhow::Result;
use howdah_chaos::backups::Repository;
use howdah_chaos::namespace::Namespace;
use howdah_lab::api::Kind;
use howdah_lab::machine::images::Image;
use howdah_lab::moment::Moment;
use howdah_lab::topology::{Host, s3};
use howdah_lab::wait::until;
use serde_json::{Value, json};

use super::volume_size;
use super::workload::{PATIENCE_SECONDS, Tool};
use crate::bench::moment;

const SOURCE: &str = "source";
const SETTINGS: &str = "
archive_mode = on
archive_command = 'pgbackrest archive-push %p'
listen_addresses = ''
unix_socket_directories = '/tmp'
huge_pages = off
log_line_prefix = '%n '
";
/// Prints when the restored server took writes, in microseconds, from its own log.
const RESTORE: &str = "
pgbackrest restore --type=immediate --target-action=promote --archive-mode=off >&2
pg_ctl start --silent --no-wait --log /data/log
until grep -q 'ready to accept connections' /data/log; do
  ! grep -q 'shut down$' /data/log || { cat /data/log; exit 1; }
  sleep 0.2
done 2>/dev/null
awk '/ready to accept connections/ { printf \"%.0f\", $1 * 1e6 }' /data/log";

pub struct Pgbackrest {
    namespace: Namespace,
    pod: Value,
}

impl Pgbackrest {
    /// `settings` are further lines for `postgresql.conf`.
    pub async fn create(namespace: &Namespace, node: Host, size: u64, settings: &str) -> Result<Self> {
        let repository = Repository::over_tls(namespace)?.install(namespace).await?;
        let rival = Self { namespace: namespace.clone(), pod: pod(&namespace.prefix(), &repository, node, size)? };
        rival.start_pod(SOURCE).await?;
        let found = "initdb --data-checksums --encoding=UTF8 --locale=C.UTF-8 --auth=trust --no-sync
                     cat >> $PGDATA/postgresql.conf
                     pg_ctl start --log /data/log
                     pgbackrest stanza-create";
        rival.shell(SOURCE, found, &format!("{SETTINGS}{settings}\n")).await?;
        // Howdah's cluster has this database too.
        rival.psql("CREATE DATABASE app").await?;
        Ok(rival)
    }

    pub async fn version(&self) -> Result<String> {
        self.shell(SOURCE, "pgbackrest version", "").await
    }

    async fn start_pod(&self, name: &str) -> Result<()> {
        let mut pod = self.pod.clone();
        pod["metadata"] = json!({"name": name});
        self.namespace.api.create(Kind::POD, pod).await?;
        until(&format!("the pod {name}"), 120, || self.shell(name, "true", "")).await.map(drop)
    }

    async fn shell(&self, pod: &str, script: &str, input: &str) -> Result<String> {
        let exec = self.namespace.kubectl().args(["exec", "--stdin", pod, "--", "sh", "-ec", script]);
        exec.input(input).deadline(Duration::from_secs(PATIENCE_SECONDS)).output().await
    }

    async fn psql_in(&self, pod: &str, sql: &str) -> Result<String> {
        self.shell(pod, "psql --no-psqlrc --quiet --no-align --tuples-only --set ON_ERROR_STOP=1", sql).await
    }
}

/// pgBackRest has what makes it fast on S3: every core, bundles, and asynchronous archiving.
fn pod(prefix: &str, repository: &Value, node: Host, size: u64) -> Result<Value> {
    let options = [
        ("STANZA", "shop"),
        ("PG1_PATH", "/data/pgdata"),
        ("PG1_SOCKET_PATH", "/tmp"),
        ("SPOOL_PATH", "/data/spool"),
        ("LOG_LEVEL_FILE", "off"),
        ("PROCESS_MAX", &std::thread::available_parallelism()?.to_string()),
        ("COMPRESS_TYPE", "zst"),
        ("COMPRESS_LEVEL", "3"),
        ("START_FAST", "y"),
        ("ARCHIVE_ASYNC", "y"),
        ("REPO1_BUNDLE", "y"),
        ("REPO1_RETENTION_FULL", "99"),
        ("REPO1_TYPE", "s3"),
        ("REPO1_PATH", &format!("/{prefix}")),
        ("REPO1_S3_BUCKET", s3::BUCKET),
        ("REPO1_S3_REGION", s3::REGION),
        ("REPO1_S3_ENDPOINT", s3::NAME),
        ("REPO1_S3_URI_STYLE", "path"),
        ("REPO1_STORAGE_PORT", &s3::TLS_PORT.to_string()),
        ("REPO1_STORAGE_CA_FILE", "/ca/ca.crt"),
    ];
    let mut env = vec![json!({"name": "PGDATA", "value": "/data/pgdata"}), json!({"name": "PGHOST", "value": "/tmp"})];
    env.extend(options.map(|(option, value)| json!({"name": format!("PGBACKREST_{option}"), "value": value})));
    for (option, key) in [("KEY", "AWS_ACCESS_KEY_ID"), ("KEY_SECRET", "AWS_SECRET_ACCESS_KEY")] {
        let source = json!({"secretKeyRef": {"name": repository["credentialsSecret"], "key": key}});
        env.push(json!({"name": format!("PGBACKREST_REPO1_S3_{option}"), "valueFrom": source}));
    }
    let mut pod = Namespace::application_pod(json!({
        "image": Image::Pgbackrest.name(),
        "command": ["sleep", "infinity"],
        "env": env,
        "volumeMounts": [{"name": "data", "mountPath": "/data"}, {"name": "ca", "mountPath": "/ca"}],
    }));
    let claim = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": volume_size(size)}}});
    pod["spec"]["nodeSelector"] = json!({"kubernetes.io/hostname": node.to_string()});
    pod["spec"]["volumes"] = json!([
        {"name": "data", "ephemeral": {"volumeClaimTemplate": {"spec": claim}}},
        {"name": "ca", "secret": {"secretName": repository["caSecret"]}},
    ]);
    Ok(pod)
}

impl Tool for Pgbackrest {
    const NAME: &str = "pgBackRest";
    const PROGRAM: &str = "pgbackrest";
    const BACKUP_COMMAND: &str = "pgbackrest backup --type=full";
    const BACKUP_FOLDER: &str = "/backup/";

    fn namespace(&self) -> &Namespace {
        &self.namespace
    }

    async fn psql(&self, sql: &str) -> Result<String> {
        self.psql_in(SOURCE, sql).await
    }

    /// With no command, PostgreSQL keeps its WAL. Its archiver looks again at the next segment.
    async fn set_archiving(&self, on: bool) -> Result<()> {
        let change = if on { "RESET archive_command" } else { "SET archive_command = ''" };
        self.psql(&format!("ALTER SYSTEM {change}; SELECT pg_reload_conf()")).await?;
        self.psql("SELECT pg_log_standby_snapshot(), pg_switch_wal()").await.map(drop)
    }

    async fn back_up(&self, _run: usize) -> Result<()> {
        self.shell(SOURCE, Self::BACKUP_COMMAND, "").await.map(drop)
    }

    async fn prepare_restore(&self, run: usize) -> Result<()> {
        self.start_pod(&format!("copy{run}")).await
    }

    async fn restore(&self, run: usize) -> Result<Moment> {
        moment(self.shell(&format!("copy{run}"), RESTORE, "").await?.parse()?)
    }

    async fn count_and_discard(&self, run: usize) -> Result<String> {
        let (api, pod, claim) = (&self.namespace.api, format!("copy{run}"), format!("copy{run}-data"));
        let rows = self.psql_in(&pod, "SELECT count(*) FROM orders").await?;
        api.delete(Kind::POD, &pod).await?;
        until("the copy's volume to go", PATIENCE_SECONDS, || api.ensure_absent(Kind::CLAIM, &claim)).await?;
        Ok(rows)
    }
}
