//! Howdah's side of the backup benchmark: a cluster of one instance.

use anyhow::{Result, ensure};
use howdah_chaos::backups::{BackupType, Repository};
use howdah_chaos::cluster::Cluster;
use howdah_chaos::namespace::Namespace;
use howdah_lab::api::{Kind, Object};
use howdah_lab::machine::images::Image;
use howdah_lab::moment::Moment;
use howdah_lab::progress::step;
use howdah_lab::topology::Host;
use howdah_lab::wait::until;
use serde_json::{Value, json};

use super::meter::{self, Among};
use super::volume_size;
use super::workload::{self, PATIENCE_SECONDS, Tool};
use crate::bench::moment;

const WRONG_KEYS: &str = "wrong-keys";
/// Changes one row, in place, on as many pages as make 1% of all databases.
const ONE_PERCENT: &str = "
    UPDATE orders SET customer = customer + 1 WHERE ctid = ANY (ARRAY(
        SELECT format('(%s,1)', n * (pg_relation_size('orders') / 8192) / changed)::tid
        FROM (SELECT ceil(sum(pg_database_size(oid)) / 8192 / 100)::bigint AS changed FROM pg_database) pages,
             generate_series(0, changed - 1) n))";

pub struct Howdah {
    cluster: Cluster,
    repository: Value,
    /// Without `backup`.
    spec: Value,
    node: Host,
}

/// What only Howdah is put through.
pub struct Incremental {
    pub bytes: f64,
    pub peaks: Vec<(&'static str, Vec<f64>)>,
}

impl Howdah {
    pub async fn create(namespace: &Namespace, node: Host, size: u64) -> Result<Self> {
        let repository = Repository::over_tls(namespace)?.install(namespace).await?;
        let keys = json!({"AWS_ACCESS_KEY_ID": "wrong", "AWS_SECRET_ACCESS_KEY": "wrong"});
        namespace.create_secret(WRONG_KEYS, &keys).await?;
        let here = json!({"spec": {"nodeSelector": {"kubernetes.io/hostname": node.to_string()}}});
        let spec = json!({
            "instances": 1,
            "image": Image::Pgbackrest.name(),
            "storage": {"size": volume_size(size)},
            "podTemplate": here,
        });
        let mut backed_up = spec.clone();
        backed_up["backup"] = json!({"repository": repository, "podTemplate": here});
        let cluster = namespace.apply_cluster("shop", backed_up).await?;
        cluster.first_backup().await?;
        Ok(Self { cluster, repository, spec, node })
    }

    /// The lines of `postgresql.conf` that give another server the same WAL and caches.
    pub async fn settings(&self) -> Result<String> {
        let names = "'{shared_buffers,max_wal_size,wal_log_hints,wal_compression,wal_level}'";
        let line = "format('%s = %L', name, current_setting(name))";
        self.psql(&format!("SELECT {line} FROM unnest({names}::text[]) name")).await
    }

    /// Follows the full backups. The drill restores the chain, and so shows that the small backup is a real one.
    pub async fn incremental(&self) -> Result<Incremental> {
        let lab = self.cluster.lab();
        self.psql(ONE_PERCENT).await?;
        let backup = self.cluster.back_up("incremental", BackupType::Incremental, PATIENCE_SECONDS);
        let backup = workload::added(self, meter::lives(lab, self.node, backup));
        let ((status, backing_up), objects) = step("Howdah: incremental backup", backup).await?;
        ensure!(status["type"] == "Incremental", "the backup is not incremental: {status}");
        let drill = meter::lives(lab, self.node, self.cluster.drill(PATIENCE_SECONDS));
        let (drill, drilling) = step("Howdah: drill", drill).await?;
        drill.success()?;
        let peaks = vec![
            ("an incremental backup", vec![backing_up.peak(Self::PROGRAM, Among::New)?]),
            ("a drill", vec![drilling.peak(Self::PROGRAM, Among::New)?]),
            ("the instance and the operator", vec![backing_up.peak(Self::PROGRAM, Among::Old)?]),
        ];
        Ok(Incremental { bytes: workload::bytes(&objects), peaks })
    }

    fn copy(&self, run: usize) -> Cluster {
        self.namespace().cluster(&format!("copy{run}"))
    }
}

impl Tool for Howdah {
    const NAME: &str = "Howdah";
    const PROGRAM: &str = "howdah-";
    const BACKUP_COMMAND: &str = "howdah-agent job";
    const BACKUP_FOLDER: &str = "/backups/";

    fn namespace(&self) -> &Namespace {
        &self.cluster.namespace
    }

    async fn psql(&self, sql: &str) -> Result<String> {
        self.cluster.psql("shop-1", sql).await
    }

    async fn set_archiving(&self, on: bool) -> Result<()> {
        let secret = if on { self.repository.text("/credentialsSecret") } else { WRONG_KEYS };
        let edit = json!({"spec": {"backup": {"repository": {"credentialsSecret": secret}}}});
        self.cluster.api().patch(Kind::CLUSTER, &self.cluster.name, edit).await?;
        if !on {
            self.psql("SELECT pg_log_standby_snapshot(), pg_switch_wal()").await?;
            self.cluster.wait_for("Archiving", false).await?;
        }
        Ok(())
    }

    async fn back_up(&self, run: usize) -> Result<()> {
        self.cluster.back_up(&format!("full{run}"), BackupType::Full, PATIENCE_SECONDS).await.map(drop)
    }

    async fn prepare_restore(&self, _run: usize) -> Result<()> {
        Ok(())
    }

    /// The postgres that serves starts only when the data is recovered and on disk.
    async fn restore(&self, run: usize) -> Result<Moment> {
        let (copy, mut spec) = (self.copy(run), self.spec.clone());
        let target = json!({"backup": format!("full{run}")});
        spec["bootstrap"] = json!({"restore": {"repository": self.repository, "target": target}});
        self.namespace().apply_cluster(&copy.name, spec).await?;
        copy.settle(PATIENCE_SECONDS).await?.success()?;
        let started = "SELECT (extract(epoch FROM pg_postmaster_start_time()) * 1e6)::bigint";
        moment(copy.psql(&copy.named("1"), started).await?.parse()?)
    }

    async fn count_and_discard(&self, run: usize) -> Result<String> {
        let (copy, instance) = (self.copy(run), self.copy(run).named("1"));
        let rows = copy.psql(&instance, "SELECT count(*) FROM orders").await?;
        copy.discard().await?;
        until("the copy's volume to go", PATIENCE_SECONDS, || copy.api().ensure_absent(Kind::CLAIM, &instance)).await?;
        Ok(rows)
    }
}
