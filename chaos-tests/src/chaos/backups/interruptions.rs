//! A fault in the middle of a backup.

use anyhow::{Context, Result, ensure};
use howdah_lab::api::{Kind, Object};
use howdah_lab::bucket::BucketFault;
use howdah_lab::machine::Process;
use howdah_lab::moment::Moment;
use howdah_lab::wait::until;
use rand::rngs::StdRng;
use serde_json::{Value, json};

use super::stage::{Backup, Stage};
use crate::backups::{BackupType, Verdict};
use crate::chaos::arena::Arena;
use crate::chaos::fault::Fault;
use crate::chaos::on_lab::{OnLab, last};
use crate::cluster::PATIENCE_SECONDS;

/// Longer than a Job's retries take.
const VERDICT_SECONDS: u64 = 900;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Blow {
    KillJob,
    DeleteJob,
    Bucket(BucketFault),
    Failover,
    PromoteSource,
    LoseSource,
}

pub async fn play(stage: &Stage, blow: Blow, rng: &mut StdRng) -> Result<String> {
    let (cluster, lab, name, began) = (&stage.cluster, stage.cluster.lab(), stage.new_name("struck"), Moment::now());
    // That holds the backup open.
    lab.afflict_bucket(BucketFault::Slow).await?;
    let before = cluster.namespace.stored().await?;
    cluster.request_backup(&name, BackupType::Full).await?;
    let part = until("the backup to store its first part", PATIENCE_SECONDS, || async {
        let mut objects = cluster.namespace.stored().await?.into_iter();
        objects.find(|it| it.is_part() && !before.contains(it)).context("there is none")
    })
    .await?;
    let running = cluster.api().get(Kind::BACKUP, &name).await?["status"].take();
    ensure!(running["phase"] == "Running", "the backup ended before the fault: {running}");
    strike(stage, blow, &running, rng).await?;
    if blow != Blow::Bucket(BucketFault::Slow) {
        lab.relieve_bucket().await?;
    }
    let verdict = cluster.namespace.verdict(Kind::BACKUP, &name, VERDICT_SECONDS).await?;
    let taken = began..Moment::now();
    lab.relieve_bucket().await?;
    stage.wait_whole().await?;

    match verdict {
        Verdict::Succeeded(status) => {
            let is_first = part.key.starts_with(&cluster.folder_of(&status));
            let attempt = if is_first { "the same attempt" } else { "another attempt" };
            Ok(format!(
                "{attempt} succeeded, and restores {} rows",
                stage.prove(&Backup { name, status, taken }).await?
            ))
        }
        failed => {
            let message = failed.failure(&[])?;
            let _refused_or_right = stage.restore(json!({"backup": name}), taken).await?;
            let rows = stage.prove(&stage.back_up(BackupType::Incremental).await?).await?;
            Ok(format!("it failed with {message:?}; the next restores {rows} rows"))
        }
    }
}

async fn strike(stage: &Stage, blow: Blow, running: &Value, rng: &mut StdRng) -> Result<()> {
    let (cluster, lab, arena) = (&stage.cluster, stage.cluster.lab(), OnLab(&stage.cluster));
    let (job, source, record) = (running.text("/job"), running.text("/instance"), cluster.record().await?);
    ensure!(source != record.leader()?, "the backup reads the primary, though there are standbys");
    match blow {
        Blow::KillJob => {
            let pods = cluster.api().list(Kind::POD, &format!("batch.kubernetes.io/job-name={job}")).await?;
            let pod = pods.iter().find(|pod| pod["status"]["phase"] == "Running").context("no pod of it runs")?;
            lab.kill(&cluster.namespace.name, pod.name(), pod.text("/spec/containers/0/name"), Process::First).await
        }
        Blow::DeleteJob => cluster.namespace.kubectl().args(["delete", "job", job]).done().await,
        Blow::Bucket(BucketFault::Slow) => Ok(()),
        Blow::Bucket(fault) => {
            lab.afflict_bucket(fault).await?;
            // From well within the time for which a part is tried again, to beyond it.
            last(rng, 5_000..150_000).await;
            stage.writer.wait_for_writes().await
        }
        Blow::Failover => arena.inflict(Fault::Strand, record.leader()?, rng).await.map(drop),
        Blow::LoseSource => arena.inflict(Fault::PowerCut, source, rng).await.map(drop),
        Blow::PromoteSource => cluster.switch_over(source).await,
    }
}
