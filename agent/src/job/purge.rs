//! Removes a deleted cluster's backups, and never those of the cluster that its volumes were copied from.

use anyhow::{Result, ensure};
use howdah_archive::IncarnationId;

use super::{GaveUp, Job};

pub(super) async fn run(job: &Job, incarnation: &IncarnationId) -> Result<()> {
    let repository = job.repository().await?;
    if let Some(writer) = repository.line(incarnation).last_writer().await? {
        let is_own = match job.config.cluster_uid.as_ref() {
            Some(uid) if !writer.uid.is_empty() => *uid == writer.uid,
            _ => writer.cluster == format!("{}/{}", job.namespace, job.cluster),
        };
        let why = format!(
            "the incarnation {incarnation} was last written by another PostgresCluster, {}, and is left as it is",
            writer.cluster
        );
        ensure!(is_own, GaveUp(why));
    }
    Ok(repository.purge(incarnation).await.map(drop)?)
}
