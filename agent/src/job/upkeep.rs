//! What follows a good backup: retention, in the repository and among the scheduled PostgresBackups.

use std::time::Duration;

use anyhow::Result;
use howdah_archive::{BackupId, Error, IncarnationId, Repository};
use howdah_crds::backup::{BackupPhase, PostgresBackup};
use jiff::Timestamp;
use kube::ResourceExt;

use super::Job;
use super::plane::persistently;

/// Returns what the bucket's owner must change for space to be freed, if anything.
pub async fn run(
    job: &Job,
    repository: &Repository,
    incarnation: &IncarnationId,
    retention: Duration,
) -> Result<Option<String>> {
    // A hold may have been added while the backup ran.
    let config = persistently(|| job.plane.config()).await?;
    let Some(archive) = config.archive.filter(|archive| archive.repository.is_same_place(&job.config.repository))
    else {
        return Ok(None);
    };
    let (now, keep) = (Timestamp::now(), crate::clients::repository::keep(archive.keep.as_ref()));
    let pruned = repository.prune(incarnation, retention, &keep, now).await;
    // The primary reads the repository every hour in any case.
    if let Some(primary) = job.agents().await?.primary() {
        primary.refresh_catalog().await.unwrap_or_else(|error| tracing::warn!("cannot tell the primary: {error:#}"));
    }
    let pruned = match pruned {
        // A key that cannot delete may be meant so.
        Err(Error::Refused(hindrance)) => return Ok(Some(hindrance)),
        pruned => pruned?,
    };
    tracing::info!(
        backups = pruned.removed.len(),
        segments = pruned.segments,
        some_are_locked = pruned.left.locked,
        "removed what has expired"
    );
    let horizon = now.saturating_sub(retention).unwrap_or(Timestamp::MIN);
    for backup in persistently(|| job.plane.scheduled_backups()).await? {
        if is_obsolete(&backup, &pruned.kept, horizon) {
            let name = backup.name_any();
            persistently(|| job.plane.delete_backup(&name)).await?;
        }
    }
    Ok(pruned.left.hindrance)
}

/// One that still runs may take longer than the retention. If it is deleted, its Job carries on.
fn is_obsolete(backup: &PostgresBackup, kept: &[BackupId], horizon: Timestamp) -> bool {
    let status = backup.status.clone().unwrap_or_default();
    let last_heard = status.finished.or(status.started).or(backup.creation_timestamp());
    let is_kept =
        status.phase == BackupPhase::Succeeded && kept.iter().any(|id| Some(id.as_str()) == status.id.as_deref());
    !is_kept && last_heard.is_some_and(|time| time.0 < horizon)
}
