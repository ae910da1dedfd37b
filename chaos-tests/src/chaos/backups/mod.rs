//! Faults that strike backups. Each must end in a backup that restores, or in a failure that says why.

mod damage;
mod interruptions;
mod stage;
mod timelines;

use std::fmt;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use howdah_lab::bucket::BucketFault;
use howdah_lab::progress::step;
use rand::SeedableRng;
use rand::rngs::StdRng;

use self::damage::{Harm, Victim};
use self::interruptions::Blow;
use self::stage::Stage;
use super::arena::Arena;
use super::on_lab::OnLab;
use super::{Interrupts, say};
use crate::diagnostics;
use crate::namespace::Namespace;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Scenario {
    /// SIGKILL for a backup's process, half-way
    KillJob,
    /// Delete a backup's Job, half-way
    DeleteJob,
    /// The bucket resets every connection, from half-way through a backup
    BucketDown,
    /// The bucket loses every packet, from half-way through a backup
    BucketSilent,
    /// The bucket is slow for a whole backup
    BucketSlow,
    /// The primary is lost with writes that no standby has, half-way through a backup
    Failover,
    /// The standby that a backup reads is promoted
    PromoteSource,
    /// The standby that a backup reads loses its power
    LoseSource,
    /// A byte is changed in a part of the newest backup
    DamagedPart,
    /// A part of the newest backup is deleted
    MissingPart,
    /// A byte is changed in the newest backup's manifest
    DamagedManifest,
    /// A byte is changed in a WAL segment after the newest backup
    DamagedWal,
    /// A WAL segment after the newest backup is deleted
    MissingWal,
    /// Restore with the wrong encryption key, and with the wrong keys to the bucket
    WrongKey,
    /// Fail over five times, once with the bucket down, and restore to moments between and within
    Timelines,
}

impl fmt::Display for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.to_possible_value().as_ref().map_or("", |value| value.get_name()))
    }
}

impl Scenario {
    /// Returns what happened, in a line.
    async fn play(self, stage: &Stage, rng: &mut StdRng) -> Result<String> {
        match self {
            Self::KillJob => interruptions::play(stage, Blow::KillJob, rng).await,
            Self::DeleteJob => interruptions::play(stage, Blow::DeleteJob, rng).await,
            Self::BucketDown => interruptions::play(stage, Blow::Bucket(BucketFault::Down), rng).await,
            Self::BucketSilent => interruptions::play(stage, Blow::Bucket(BucketFault::Silent), rng).await,
            Self::BucketSlow => interruptions::play(stage, Blow::Bucket(BucketFault::Slow), rng).await,
            Self::Failover => interruptions::play(stage, Blow::Failover, rng).await,
            Self::PromoteSource => interruptions::play(stage, Blow::PromoteSource, rng).await,
            Self::LoseSource => interruptions::play(stage, Blow::LoseSource, rng).await,
            Self::DamagedPart => damage::play(stage, Harm::Damage, Victim::Part, rng).await,
            Self::MissingPart => damage::play(stage, Harm::Delete, Victim::Part, rng).await,
            Self::DamagedManifest => damage::play(stage, Harm::Damage, Victim::Manifest, rng).await,
            Self::DamagedWal => damage::play(stage, Harm::Damage, Victim::Wal, rng).await,
            Self::MissingWal => damage::play(stage, Harm::Delete, Victim::Wal, rng).await,
            Self::WrongKey => damage::wrong_key(stage).await,
            Self::Timelines => timelines::play(stage, rng).await,
        }
    }
}

/// Plays the scenarios on one cluster, so that each meets what the others left in the repository.
pub async fn run(namespace: &Namespace, scenarios: &[Scenario], seed: u64, interrupts: &mut Interrupts) -> Result<()> {
    let set = interrupts.unless(step("Create a cluster with backups", Stage::set(namespace))).await;
    let stage = match set.context("interrupted before the first scenario")? {
        Ok(stage) => stage,
        Err(error) => return Err(error).context(diagnostics::save(namespace, "chaos").await),
    };
    say(&format!("The seed is {seed}.\n"));
    let mut failed = Vec::new();
    for scenario in scenarios {
        say(&format!("{scenario:18}"));
        // A scenario draws the same when it is played alone.
        let (mut rng, began) = (StdRng::seed_from_u64(seed ^ *scenario as u64), Instant::now());
        let outcome = interrupts.unless(async {
            let story = scenario.play(&stage, &mut rng).await?;
            stage.wait_whole().await?;
            Ok(story)
        });
        let (outcome, took) = (outcome.await, began.elapsed().as_secs());
        if let Some(Ok(story)) = outcome {
            say(&format!("ok     {took:>4} s  {story}\n"));
            continue;
        }
        OnLab(&stage.cluster).end_faults().await?;
        let error = outcome.and_then(Result::err).context("the run was interrupted")?;
        let saved = diagnostics::save(namespace, &format!("chaos-{scenario}")).await;
        say(&format!("FAILED {took:>4} s  {error:#}\n{saved}\n"));
        failed.push(scenario.to_string());
        stage.wait_whole().await.context("the cluster did not heal")?;
    }
    stage.finish().await?;
    ensure!(failed.is_empty(), "these failed: {}", failed.join(", "));
    Ok(())
}
