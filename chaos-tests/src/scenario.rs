//! Faults that strike a cluster while a client writes to it. Tests and benchmarks share them.

use anyhow::{Result, ensure};
use howdah_lab::machine::Process;

use crate::cluster::{Cluster, Record};
use crate::workload::{History, Style};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PrimaryFault {
    PostgresKilled,
    PodDeleted,
    NodePoweredOff,
    NodeCut,
}

/// Strikes the primary, waits for writes to work again, ends the fault, and waits for every instance to rejoin.
/// It is an error if an acknowledged commit is lost. None of this relies on the operator.
pub async fn lose_primary(cluster: &Cluster, fault: PrimaryFault) -> Result<History> {
    let (lab, before) = (cluster.lab(), cluster.wait_replicating().await?);
    let primary = before.leader()?;
    let node = cluster.node_of(primary).await?;
    let writer = cluster.database("rw").await?.start_writing(Style::Reconnecting).await?;
    match fault {
        PrimaryFault::PostgresKilled => cluster.kill(primary, "postgres", Process::Child).await?,
        PrimaryFault::PodDeleted => cluster.replace_pod(primary).await?,
        PrimaryFault::NodePoweredOff => lab.power_off(&[node]).await?,
        PrimaryFault::NodeCut => lab.cut(node).await?,
    }
    if fault == PrimaryFault::PostgresKilled {
        // A backend can outlive its postmaster for a moment, so writes alone do not show a recovery.
        writer.wait_for_error().await?;
    }
    writer.wait_for_writes().await?;
    // A killed postgres may resume, and so may the only instance. Otherwise a standby must have taken over.
    if fault != PrimaryFault::PostgresKilled && before.voters.len() > 1 {
        ensure_new_primary(&before, &cluster.record().await?)?;
    }
    match fault {
        PrimaryFault::PostgresKilled | PrimaryFault::PodDeleted => {}
        PrimaryFault::NodePoweredOff => lab.power_on(&[node]).await?,
        PrimaryFault::NodeCut => lab.heal().await?,
    }
    cluster.wait_replicating().await?;
    let ledger = writer.stop().await?;
    ledger.ensure_nothing_lost().await?;
    cluster.ensure_instances_agree(&ledger.query()).await?;
    Ok(ledger.history)
}

fn ensure_new_primary(before: &Record, after: &Record) -> Result<()> {
    ensure!(after.epoch > before.epoch && after.leader()? != before.leader()?, "nobody took over: {after:?}");
    Ok(())
}
