//! A repository in a folder, and Jobs that run in the test's own process.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use howdah_agent::job::{Job, JobPlane, Programs};
use howdah_agent::{Layout, SecretData, SecretSource};
use howdah_archive::{Access, Catalog, Line, Lsn, Piece, Repository, SegmentName, Timeline};
use howdah_contract::config::AgentConfig;
use howdah_contract::job::{Drill, JobConfig, Origin, Task, library_parameters};
use howdah_contract::report::Archive;
use howdah_contract::repository::{ArchiveConfig, Location, RepositoryConfig};
use howdah_crds::backup::{BackupType, PostgresBackup, PostgresBackupStatus};
use howdah_crds::restore::PostgresRestoreStatus;
use howdah_proto::FlushRequest;

use super::register::Register;
use super::{Cluster, eventually, instance};

const CLAIM: &str = "repository";
const MONTH_SECONDS: u64 = 30 * 86_400;

/// The cluster's own repository, which is [`Cluster::repository_folder`].
pub fn repository() -> RepositoryConfig {
    RepositoryConfig::at(Location::VolumeClaim(CLAIM.to_owned()))
}

/// For [`Cluster::new`]. The volume is large enough for slots to keep 16 segments.
pub fn archived(config: &mut AgentConfig) {
    config.archive = Some(ArchiveConfig::new(repository(), "test/db".to_owned()));
    config.volume_bytes = 1 << 30;
}

pub(super) fn claims(root: &Path) -> PathBuf {
    let claims = root.join("claims");
    fs::create_dir_all(claims.join(CLAIM)).unwrap();
    claims
}

/// What Jobs have told the API.
#[derive(Default)]
pub struct Results {
    pub scheduled: BTreeMap<String, PostgresBackup>,
    pub backups: BTreeMap<String, PostgresBackupStatus>,
    pub restores: BTreeMap<String, PostgresRestoreStatus>,
    pub drills: Vec<Drill>,
}

struct Plane(Arc<Register>, Arc<Mutex<Results>>);

#[tonic::async_trait]
impl SecretSource for Plane {
    async fn secret(&self, name: &str) -> Result<Option<SecretData>> {
        Ok(self.0.secrets.lock().unwrap().get(name).cloned())
    }
}

#[tonic::async_trait]
impl JobPlane for Plane {
    async fn create_backup(&self, backup: &PostgresBackup) -> Result<()> {
        self.1.lock().unwrap().scheduled.insert(backup.metadata.name.clone().unwrap(), backup.clone());
        Ok(())
    }

    async fn report_backup(&self, name: &str, status: &PostgresBackupStatus) -> Result<()> {
        self.1.lock().unwrap().backups.insert(name.to_owned(), status.clone());
        Ok(())
    }

    async fn scheduled_backups(&self) -> Result<Vec<PostgresBackup>> {
        let results = self.1.lock().unwrap();
        let whole = |(name, backup): (_, &PostgresBackup)| PostgresBackup {
            status: results.backups.get::<String>(name).cloned(),
            ..backup.clone()
        };
        Ok(results.scheduled.iter().map(whole).collect())
    }

    async fn delete_backup(&self, name: &str) -> Result<()> {
        self.1.lock().unwrap().scheduled.remove(name);
        Ok(())
    }

    async fn report_restore(&self, name: &str, status: &PostgresRestoreStatus) -> Result<()> {
        self.1.lock().unwrap().restores.insert(name.to_owned(), status.clone());
        Ok(())
    }

    async fn record_drill(&self, drill: &Drill) -> Result<()> {
        self.1.lock().unwrap().drills.push(drill.clone());
        Ok(())
    }

    async fn config(&self) -> Result<AgentConfig> {
        Ok(self.0.config.borrow().clone())
    }

    async fn last_drill(&self) -> Result<Option<Drill>> {
        Ok(self.1.lock().unwrap().drills.last().cloned())
    }
}

impl Cluster {
    pub fn repository_folder(&self) -> PathBuf {
        claims(self.dir.path()).join(CLAIM)
    }

    /// As one who has no key reads it.
    pub fn line(&self) -> Line {
        let repository = Repository::open(Access::at(howdah_archive::Location::Folder(self.repository_folder())));
        repository.unwrap().line(&self.record().archived_as().0.parse().unwrap())
    }

    pub async fn catalog(&self) -> Catalog {
        self.line().catalog().await.unwrap()
    }

    /// A Job with a new name and empty folders, for the repository that the cluster archives to.
    pub fn job(&self, task: Task) -> Job {
        static JOBS: AtomicU32 = AtomicU32::new(0);
        let name = format!("job-{}", JOBS.fetch_add(1, Ordering::SeqCst));
        let folder = |part: &str| {
            let folder = self.dir.path().join(&name).join(part);
            fs::create_dir_all(&folder).map(|()| folder).unwrap()
        };
        let config = self.register.config.borrow().clone();
        let (repository, agents) = (config.archive.unwrap().repository, config.instances.into_values().collect());
        Job {
            namespace: "test".to_owned(),
            cluster: "db".to_owned(),
            config: JobConfig {
                repository,
                agents,
                task,
                libraries: library_parameters(&config.tuning.parameters),
                cluster_uid: config.identity.map(|it| it.uid),
            },
            layout: Layout { volume: folder("scratch"), run: folder("run"), ..self[0].layout.clone() }.into(),
            plane: Arc::new(Plane(self.register.clone(), self.results.clone())),
            programs: Some(Programs { postgres: self[0].bin.clone(), runner: instance::runner() }),
            name,
        }
    }

    /// Runs a scheduled backup to its end, good or bad.
    pub async fn backup_keeping(&self, kind: BackupType, retention_seconds: u64) -> PostgresBackupStatus {
        let job = self.job(Task::Backup { origin: Origin::Schedule("nightly".to_owned()), kind, retention_seconds });
        let result = job.run().await;
        let status = self.results.lock().unwrap().backups[&job.name].clone();
        assert_eq!(result.is_ok(), status.id.is_some(), "{result:?} with {status:?}");
        status
    }

    /// Takes a good backup of this type.
    pub async fn backup(&self, kind: BackupType) -> PostgresBackupStatus {
        let status = self.backup_keeping(kind, MONTH_SECONDS).await;
        assert!(status.id.is_some() && status.kind == Some(kind), "{status:?}");
        status
    }

    /// Waits until the repository holds every commit so far.
    pub async fn flush(&self) {
        eventually("a flush", async || Ok(self[self.routed()?].agent().await?.flush(FlushRequest {}).await?)).await;
    }

    /// Waits, with no flush, until the repository holds the primary's WAL so far. Returns the segment in which that ends.
    pub async fn shipped(&self, primary: usize) -> SegmentName {
        let end: Lsn = self[primary].sql("SELECT pg_current_wal_flush_lsn()").await.unwrap().parse().unwrap();
        let name = SegmentName { timeline: Timeline(self.record().timeline.0), segment: end.last_segment() };
        let (line, folder) = (self.line(), self.repository_folder().join(&self.record().archived_as().0));
        eventually("the last piece", async || {
            let pieces = fs::read_dir(folder.join("pieces"))?.flatten();
            let pieces = pieces.filter_map(|entry| entry.path().file_stem()?.to_str()?.parse::<Piece>().ok());
            let reach = pieces.filter(|piece| piece.name == name).map(Piece::end_lsn).max();
            let is_noted = line.get_progress(name.timeline).await?.is_some();
            (is_noted && (reach >= Some(end) || line.has_segment(name).await?))
                .then_some(name)
                .context("it is not there")
        })
        .await
    }

    /// Waits until the primary says such a thing of the repository.
    pub async fn archive_where(&self, test: impl Fn(&Archive) -> bool) -> Archive {
        eventually("a state of the archive", async || {
            let archive = self[self.routed()?].status().await?.archive;
            archive.clone().filter(&test).context(format!("{archive:?}"))
        })
        .await
    }
}
