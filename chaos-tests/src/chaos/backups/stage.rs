//! A cluster that is being written to and backed up, and the proof that a restore of it is right.

use std::cell::Cell;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use howdah_lab::moment::Moment;
use serde_json::{Value, json};

use crate::backups::{BackupType, Repository, Verdict, new_key};
use crate::cluster::{Cluster, PATIENCE_SECONDS};
use crate::namespace::Namespace;
use crate::workload::{Style, Writer};

/// Several times what a backup holds in memory, so that PostgreSQL is still sending when a fault comes.
const BALLAST: &str = "
    CREATE TABLE ballast AS SELECT n, repeat(md5(n::text) || md5((-n)::text), 4) FROM generate_series(1, 1000000) n;
    VACUUM FREEZE ballast";
const BALLAST_DIGEST: &str = "SELECT count(*), sum(hashtext(ballast::text)) FROM ballast";
const DETOUR: &str = "starting over from another backup";

pub struct Stage {
    pub cluster: Cluster,
    pub repository: Value,
    pub key: String,
    pub writer: Writer,
    ballast: String,
    names: Cell<u32>,
}

/// A backup that was called good.
pub struct Backup {
    pub name: String,
    pub status: Value,
    /// It ends at some moment of this.
    pub taken: Range<Moment>,
}

impl Stage {
    pub async fn set(namespace: &Namespace) -> Result<Self> {
        let key = new_key().await?;
        let repository = Repository::over_tls(namespace)?.encrypted(&key).install(namespace).await?;
        let spec = json!({"storage": {"size": "8Gi"}, "placement": {"nodes": "Required"}, "backup": {"repository": repository}});
        let cluster = namespace.apply_cluster("shop", spec).await?;
        cluster.wait_healthy().await?;
        cluster.first_backup().await?;
        cluster.app_psql(BALLAST).await?;
        let ballast = cluster.app_psql(BALLAST_DIGEST).await?;
        let writer = cluster.database("rw").await?.start_writing(Style::Reconnecting).await?;
        let stage = Self { cluster, repository, key, writer, ballast, names: Cell::new(0) };
        stage.finish_segment().await?;
        Ok(stage)
    }

    pub async fn finish(self) -> Result<()> {
        self.writer.stop().await?.ensure_nothing_lost().await
    }

    pub fn new_name(&self, word: &str) -> String {
        format!("{word}{}", self.names.replace(self.names.get() + 1))
    }

    pub async fn wait_whole(&self) -> Result<()> {
        self.cluster.wait_healthy().await?;
        self.writer.wait_for_writes().await?;
        self.cluster.wait_for("Archiving", true).await.map(drop)
    }

    /// Ends a WAL segment that has some of the client's commits, and returns its name.
    pub async fn end_segment(&self) -> Result<String> {
        self.writer.wait_for_writes().await?;
        self.cluster.app_psql("SELECT pg_walfile_name(pg_switch_wal())").await
    }

    /// Ends a segment, and returns its object's key once it is archived.
    pub async fn finish_segment(&self) -> Result<String> {
        self.cluster.wait_for_object(&self.end_segment().await?).await
    }

    pub async fn back_up(&self, kind: BackupType) -> Result<Backup> {
        let (name, began) = (self.new_name("backup"), Moment::now());
        let status = self.cluster.back_up(&name, kind, 2 * PATIENCE_SECONDS).await?;
        Ok(Backup { name, status, taken: began..Moment::now() })
    }

    /// Restores to a backup's end. It is an error if that fails, gives the wrong rows, or has to go round the backup.
    pub async fn prove(&self, backup: &Backup) -> Result<usize> {
        let verdict = self.restore_from(json!({"backup": backup.name}), backup.taken.clone(), Some(backup)).await;
        verdict.and_then(Verdict::success).with_context(|| format!("{} was called good; restoring it", backup.name))
    }

    /// Restores to a target that lies within `stop`. It is an error if that succeeds with the wrong rows, or fails
    /// without a reason. It succeeds with the number of the client's rows.
    pub async fn restore(&self, target: Value, stop: Range<Moment>) -> Result<Verdict<usize>> {
        self.restore_from(target, stop, None).await
    }

    async fn restore_from(&self, target: Value, stop: Range<Moment>, from: Option<&Backup>) -> Result<Verdict<usize>> {
        let (namespace, copy) = (&self.cluster.namespace, self.cluster.namespace.cluster(&self.new_name("copy")));
        let spec = json!({"cluster": self.cluster.name, "into": copy.name, "target": target});
        let verdict = match namespace.restore(&copy.name, spec).await? {
            Verdict::Succeeded(status) => {
                let log = namespace.kubectl().words(&format!("logs {}-0 -c agent", copy.named("1"))).output().await?;
                let is_direct = |from: &Backup| status["plan"]["backup"] == from.status["id"] && !log.contains(DETOUR);
                ensure!(from.is_none_or(is_direct), "it went round the backup: {status}");
                Verdict::Succeeded(self.check(&copy, stop).await?)
            }
            failed => Verdict::Failed(failed.failure(&[])?),
        };
        copy.discard().await?;
        Ok(verdict)
    }

    pub async fn check(&self, copy: &Cluster, stop: Range<Moment>) -> Result<usize> {
        ensure!(copy.app_psql(BALLAST_DIGEST).await? == self.ballast, "the ballast of {} differs", copy.name);
        self.writer.so_far().ensure_restored(copy, stop).await
    }
}
