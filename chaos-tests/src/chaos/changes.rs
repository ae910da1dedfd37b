//! Faults that strike while an edit of the spec is being carried out.

use std::time::Instant;

use anyhow::{Context, Result};
use howdah_lab::machine::images::Image;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::arena::Arena;
use super::fault::Fault;
use super::on_lab::{OnLab, last};
use super::{Interrupts, say};
use crate::changes::{self, Change};
use crate::cluster::Cluster;
use crate::diagnostics;
use crate::namespace::Namespace;
use crate::workload::Style;

const FAULTS: [Fault; 8] = [
    Fault::KillPostgres,
    Fault::KillAgent,
    Fault::KillContainer,
    Fault::DeletePod,
    Fault::PowerCut,
    Fault::CutNode,
    Fault::StopApi,
    Fault::StopOperator,
];

/// Makes each change `rounds` times, on one cluster unless it is a major upgrade. It ends at the first that goes wrong.
pub async fn run(
    namespace: &Namespace,
    all: &[Change],
    rounds: u8,
    seed: u64,
    interrupts: &mut Interrupts,
) -> Result<()> {
    namespace.lab.provide(Image::EarlierMinor).await?;
    let (mut cluster, mut made) = (None::<Cluster>, 0);
    say(&format!("The seed is {seed}.\n"));
    let mut rng = StdRng::seed_from_u64(seed);
    for change in (0..rounds).flat_map(|_| all) {
        let cluster = match cluster.take() {
            Some(current) if *change != Change::Major => cluster.insert(current),
            former => {
                if let Some(former) = former {
                    former.discard().await?;
                }
                made += 1;
                let spec = if *change == Change::Major { changes::old_spec() } else { changes::spec() };
                let new = namespace.apply_cluster(&format!("shop{made}"), spec).await?;
                new.wait_changed().await?;
                cluster.insert(new)
            }
        };
        say(&format!("{change:10}"));
        let began = Instant::now();
        let outcome = interrupts.unless(play(cluster, *change, all, &mut rng)).await;
        if let Some(Ok(story)) = outcome {
            say(&format!("ok {:>4} s  {story}\n", began.elapsed().as_secs()));
            continue;
        }
        say("FAILED\n");
        OnLab(cluster).end_faults().await?;
        let error = outcome.and_then(Result::err).context("the run was interrupted")?;
        return Err(error).context(diagnostics::save(namespace, "chaos-changes").await);
    }
    Ok(())
}

async fn play(cluster: &Cluster, change: Change, all: &[Change], rng: &mut StdRng) -> Result<String> {
    let writer = cluster.database("rw").await?.start_writing(Style::Reconnecting).await?;
    cluster.begin(change).await?;
    if change == Change::Major {
        cluster.wait_for_upgrade().await?;
    }
    last(rng, if change == Change::Major { 0..12_000 } else { 0..8_000 }).await;
    let mut story = Vec::new();
    if change == Change::Hibernate {
        cluster.begin(change).await?;
        last(rng, 0..4_000).await;
    } else if let Some(other) =
        all.choose(rng).filter(|it| ![Change::Hibernate, Change::Major].contains(it) && rng.random_bool(0.3))
    {
        cluster.begin(*other).await?;
        story.push(format!("also {other}"));
    }
    let (fault, record) = (*FAULTS.choose(rng).context("there is no fault")?, cluster.record().await?);
    let victim = record.primary.as_ref().filter(|_| rng.random()).or(record.voters.choose(rng)).context("no voter")?;
    let struck = OnLab(cluster).inflict(fault, &victim.instance, rng).await;
    // The change may have taken the pod away first.
    if struck.is_err() {
        OnLab(cluster).end_faults().await?;
    }
    story.push(format!("{fault} {} {}", if struck.is_ok() { "struck" } else { "missed" }, victim.instance));

    cluster.wait_changed().await.with_context(|| story.join(", "))?;
    if change == Change::Major {
        story.push(format!("done at attempt {}", cluster.record().await?.upgrade["attempt"]));
    }
    let ledger = writer.stop().await?;
    ledger.ensure_nothing_lost().await?;
    cluster.ensure_instances_agree(&ledger.query()).await?;
    cluster.ensure_as_specified().await?;
    let (commits, outage) = (ledger.history.acknowledged(), ledger.history.outage().as_secs_f64());
    Ok(format!("{}; {commits} commits kept, longest outage {outage:.1} s", story.join(", ")))
}
