//! Restores to moments on several timelines.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use howdah_lab::bucket::BucketFault;
use howdah_lab::moment::Moment;
use rand::Rng;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use serde_json::json;

use super::stage::Stage;
use crate::backups::{BackupType, Verdict};
use crate::chaos::arena::Arena;
use crate::chaos::fault::Fault;
use crate::chaos::on_lab::OnLab;
use crate::cluster::PATIENCE_SECONDS;

pub async fn play(stage: &Stage, rng: &mut StdRng) -> Result<String> {
    let (cluster, lab) = (&stage.cluster, stage.cluster.lab());
    stage.back_up(BackupType::Full).await?;
    // With the bucket down, the lost primary leaves segments that only its successor can archive.
    let mut rounds = [
        (Fault::Switchover, None),
        (Fault::KillPostgres, None),
        (Fault::DeleteVolume, None),
        (Fault::Strand, None),
        (Fault::Strand, Some(BucketFault::Down)),
    ];
    rounds.shuffle(rng);
    let (mut targets, first_epoch) = (Vec::new(), cluster.record().await?.epoch);
    for (index, (fault, outage)) in rounds.into_iter().enumerate() {
        if let Some(outage) = outage {
            lab.afflict_bucket(outage).await?;
        }
        stage.end_segment().await?;
        targets.push(Moment::now());
        stage.end_segment().await?;
        stage.writer.wait_for_writes().await?;
        let began = Moment::now();
        OnLab(cluster).inflict(fault, cluster.record().await?.leader()?, rng).await?;
        stage.writer.wait_for_writes().await?;
        let lasted = Moment::now().since(began);
        targets.push(began.after(rng.random_range(Duration::ZERO..lasted)));
        lab.relieve_bucket().await?;
        stage.wait_whole().await?;
        // The later targets then start from a chain that crosses timelines.
        if index == 2 {
            stage.back_up(BackupType::Incremental).await?;
        }
    }
    let elections = cluster.record().await?.epoch - first_epoch;
    ensure!(elections >= 4, "there were only {elections} elections");

    let mut counts = Vec::new();
    for target in targets {
        let time = target.timestamp()?;
        let verdict = stage.restore(json!({"time": time}), target..target).await;
        counts.push(verdict.and_then(Verdict::success).with_context(|| format!("restoring to {time}"))?);
    }
    counts.push(stage.restore(json!(null), Moment::now()..Moment::NEVER).await?.success()?);
    cluster.drill(2 * PATIENCE_SECONDS).await?.success().context("the drill")?;
    Ok(format!("{} restores across {elections} elections match the history, with {counts:?} rows", counts.len()))
}
