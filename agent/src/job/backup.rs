//! Takes one backup, and keeps its PostgresBackup's status.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use howdah_archive::{BackupId, Draft, Facts, Line, Manifest, Repository};
use howdah_contract::job::{Drill, DrillOutcome, Origin, SCHEDULE_LABEL};
use howdah_crds::backup::{BackupPhase, BackupType, PostgresBackup, PostgresBackupSpec, PostgresBackupStatus};
use howdah_crds::names::CLUSTER_LABEL;
use howdah_crds::text;
use howdah_quorum::Address;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::agents::{Agent, Agents};
use super::plane::{once, persistently};
use super::{GaveUp, Job, base, upkeep};
use crate::postgres::probe;
use crate::problem::is_lasting;

/// The pauses between attempts.
const PAUSES: [Duration; 4] =
    [Duration::from_secs(2), Duration::from_secs(10), Duration::from_secs(30), Duration::from_secs(60)];
/// How long a failover may hold a step up.
const ELECTION: Duration = Duration::from_secs(60);
/// A standby that takes longer to replay a checkpoint is passed over.
const REPLAY: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(100);
const REPORT_PERIOD: Duration = Duration::from_secs(5);

struct Backup<'a> {
    job: &'a Job,
    name: &'a str,
    status: watch::Sender<PostgresBackupStatus>,
    percent: watch::Sender<u8>,
}

pub async fn run(job: &Job, origin: &Origin, kind: BackupType, retention: Duration) -> Result<()> {
    let name = match origin {
        Origin::Request(name) => name,
        Origin::Schedule(schedule) => {
            let mut own = PostgresBackup::new(&job.name, PostgresBackupSpec { cluster: job.cluster.clone(), kind });
            let labels = [(CLUSTER_LABEL, &job.cluster), (SCHEDULE_LABEL, schedule)];
            own.metadata.labels = Some(labels.map(|(key, value)| (key.to_owned(), value.clone())).into());
            persistently(|| job.plane.create_backup(&own)).await.context("cannot record the backup")?;
            &job.name
        }
    };
    let started = Timestamp::now();
    let status = PostgresBackupStatus {
        phase: BackupPhase::Running,
        job: Some(job.name.clone()),
        started: Some(Time(started)),
        ..Default::default()
    };
    let backup = Backup { job, name, status: watch::Sender::new(status), percent: watch::Sender::new(0) };
    let result = tokio::select! {
        result = backup.try_hard(kind) => result,
        never = backup.keep_reporting() => match never {},
    };
    let mut status = backup.status.borrow().clone();
    conclude(&mut status, result.as_ref().map(|(_, manifest)| manifest), started, Timestamp::now());
    // The backup is whole, and taking another would not help if this cannot be said.
    let reported = persistently(|| job.plane.report_backup(name, &status)).await;
    let (repository, manifest) = result.map_err(|error| GaveUp(format!("{error:#}")))?;
    tracing::info!(id = %manifest.id, bytes = manifest.stored_bytes, "the backup is complete");
    let tidied = upkeep::run(job, &repository, &manifest.incarnation, retention).await;
    if let Some(why) = tidied.as_ref().map_or_else(|error| Some(format!("{error:#}")), Clone::clone) {
        status.message = Some(format!("The backup is good, but old ones still take up space: {why}."));
        status.retention_error = Some(why);
        once(job.plane.report_backup(name, &status)).await.unwrap_or_else(|error| tracing::warn!("{error:#}"));
    }
    Ok(reported.and(tidied.map(drop)).map_err(|error| GaveUp(format!("{error:#}")))?)
}

fn conclude(
    status: &mut PostgresBackupStatus,
    result: Result<&Manifest, &anyhow::Error>,
    started: Timestamp,
    now: Timestamp,
) {
    let took = Duration::try_from(now.duration_since(started)).unwrap_or_default();
    (status.finished, status.duration) = (Some(Time(now)), Some(text::duration(took)));
    match result {
        Ok(manifest) => {
            status.phase = BackupPhase::Succeeded;
            status.id = Some(manifest.id.to_string());
            status.progress = Some("100%".to_owned());
            status.data_bytes = manifest.data_bytes.try_into().ok();
            status.stored_bytes = manifest.stored_bytes.try_into().ok();
            status.size = Some(text::size(manifest.stored_bytes));
        }
        Err(error) => (status.phase, status.message) = (BackupPhase::Failed, Some(format!("{error:#}."))),
    }
}

impl Backup<'_> {
    async fn keep_reporting(&self) -> Infallible {
        let mut told = None;
        loop {
            let progress = Some(format!("{}%", (*self.percent.borrow()).min(99)));
            let status = PostgresBackupStatus { progress, ..self.status.borrow().clone() };
            if told.as_ref() != Some(&status) {
                let result = once(self.job.plane.report_backup(self.name, &status)).await;
                told =
                    result.map_err(|error| tracing::warn!("cannot report progress: {error:#}")).ok().and(Some(status));
            }
            let _due = timeout(REPORT_PERIOD, self.status.subscribe().changed()).await;
        }
    }

    async fn try_hard(&self, kind: BackupType) -> Result<(Repository, Manifest)> {
        let mut pauses = PAUSES.into_iter();
        loop {
            let attempt = async {
                let repository = self.job.repository().await?;
                anyhow::Ok((repository.clone(), self.attempt(&repository, kind).await?))
            };
            match (attempt.await, pauses.next()) {
                (Err(error), Some(pause)) if !is_lasting(&error) => {
                    tracing::warn!("trying the backup again: {error:#}");
                    self.status.send_modify(|status| {
                        status.message = Some(format!("Trying again: {error:#}."));
                        status.last_error = Some(format!("{error:#}"));
                    });
                    sleep(pause).await;
                }
                (result, _) => return result,
            }
        }
    }

    async fn agents(&self) -> Result<Agents> {
        let deadline = Instant::now() + ELECTION;
        loop {
            let agents = self.job.agents().await?;
            if agents.primary().is_some() || Instant::now() >= deadline {
                return Ok(agents);
            }
            sleep(POLL * 5).await;
        }
    }

    async fn attempt(&self, repository: &Repository, kind: BackupType) -> Result<Manifest> {
        let agents = self.agents().await?;
        let primary = agents.serving()?;
        let line = repository.line(&primary.record.archived_as().0.parse()?);
        // Hours of copying are of no use without WAL. This also has the primary read the same Secrets as this Job did.
        let archive = primary.status.archive.as_ref();
        let archives = archive.is_some_and(|archive| archive.failure.is_empty() && archive.backups.is_some());
        if !archives || self.job.config.repository.encryption_secret.is_some() {
            // The flush comes first, since a primary refuses it while the repository is another cluster's.
            primary.flush().await?;
            repository.check().await?;
        }
        let drill = once(self.job.plane.last_drill()).await;
        if let Ok(Some(drill)) = &drill {
            note_damage(&line, drill).await?;
        }
        let mut parent = match kind {
            BackupType::Full => Err(None),
            BackupType::Incremental => self.parent(&line).await?.map_err(Some),
        };
        loop {
            let source = self.source(&agents).await?;
            self.percent.send_replace(0);
            self.status.send_modify(|status| {
                status.last_error = None;
                status.incarnation = Some(line.id().to_string());
                status.instance = Some(source.status.instance.clone());
                status.kind = Some(if parent.is_ok() { BackupType::Incremental } else { BackupType::Full });
                let why = parent.as_ref().err().and_then(Option::as_ref);
                status.message = why.map(|why| format!("It is a full backup, because {why}."));
            });
            let id = BackupId::new(Timestamp::now());
            let error = match self.copy(&line, &id, source, parent.as_ref().ok()).await {
                Ok(manifest) => return Ok(manifest),
                Err(error) => error,
            };
            line.discard(&id).await.unwrap_or_else(|error| tracing::warn!("leaving a failed backup's parts: {error}"));
            if parent.is_err() || !error.downcast_ref().is_some_and(base::Failed::needs_full) {
                return Err(error);
            }
            tracing::warn!("taking a full backup instead: {error:#}");
            parent = Err(Some(format!("{} cannot tell what has changed since the last", source.status.instance)));
        }
    }

    /// The backup that an incremental one builds on, or why there is none.
    async fn parent(&self, line: &Line) -> Result<Result<Manifest, String>> {
        let mut catalog = line.catalog().await?;
        let parent = match catalog.parent(Timestamp::now()) {
            Ok(parent) => parent.clone(),
            Err(why) => return Ok(Err(why)),
        };
        let began = catalog.chain(&parent).and_then(|chain| Some(chain.first()?.finished));
        let drill = persistently(|| self.job.plane.last_drill()).await?;
        if drill
            .is_some_and(|drill| matches!(drill.outcome, DrillOutcome::Failed { .. }) && Some(drill.started) > began)
        {
            return Ok(Err("the last restore drill failed".to_owned()));
        }
        let fetched = async {
            let whole = line.audit(&mut catalog, &parent.id).await?;
            line.get_backup_manifest(&parent, &self.parents_manifest()).await.map(|()| whole)
        };
        match fetched.await {
            Ok(true) => Ok(Ok(parent)),
            Err(error) if error.is_transient() => Err(error.into()),
            Ok(false) | Err(_) => Ok(Err(format!("backup {} cannot be read whole", parent.id))),
        }
    }

    fn parents_manifest(&self) -> std::path::PathBuf {
        self.job.layout.volume.join("backup_manifest")
    }

    /// A standby's backup starts at the last checkpoint that it has replayed. A fresh one keeps the WAL that the
    /// backup needs short, within what is archived, and later than any earlier backup.
    async fn source<'a>(&self, agents: &'a Agents) -> Result<&'a Agent> {
        let primary = agents.serving()?;
        if agents.standbys().next().is_none() {
            return Ok(primary);
        }
        let (checkpoint, secrets) = (primary.checkpoint().await?, self.job.secrets()?);
        for standby in agents.standbys() {
            let replayed = async {
                while !probe::has_replayed(&secrets, &address(standby), checkpoint).await? {
                    sleep(POLL).await;
                }
                anyhow::Ok(())
            };
            match timeout(REPLAY, replayed).await.map_err(Into::into).flatten() {
                Ok(()) => return Ok(standby),
                Err(error) => tracing::warn!(instance = standby.status.instance, "passing over a standby: {error:#}"),
            }
        }
        Ok(primary)
    }

    async fn copy(&self, line: &Line, id: &BackupId, source: &Agent, parent: Option<&Manifest>) -> Result<Manifest> {
        let started = Timestamp::now();
        let since = parent.map(|_| self.parents_manifest());
        let draft = base::take(self.job, &address(source), since.as_deref(), (line, id), &self.percent).await?;
        let finished = Timestamp::now();
        self.secure(line, &draft).await?;
        let (name, instance) = (self.name.to_owned(), source.status.instance.clone());
        let facts = Facts { name, instance, parent: parent.map(|parent| parent.id.clone()), started, finished };
        Ok(line.commit(draft, facts).await?)
    }

    /// Returns once the repository has the WAL that makes the copy consistent.
    async fn secure(&self, line: &Line, draft: &Draft) -> Result<()> {
        self.job.flush(ELECTION * 3).await?;
        let covered = line.catalog().await?.covers(draft.start, draft.end);
        ensure!(covered, "the repository lacks WAL that the backup needs, or a failover has discarded it");
        Ok(())
    }
}

fn address(agent: &Agent) -> Address {
    Address(agent.ip.to_string())
}

/// A drill only reads the repository, so the next backup tells it what the drill has found.
async fn note_damage(line: &Line, drill: &Drill) -> Result<()> {
    if let DrillOutcome::Failed { damaged: Some(damaged), message, .. } = &drill.outcome
        && let Ok(damage) = damaged.parse()
        && drill.started > line.incarnation().await?.created
    {
        line.note_damage(&damage, message).await?;
    }
    Ok(())
}
