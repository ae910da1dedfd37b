//! The benchmarks. Each suite measures figures on the lab, and [`verdict`] holds them against their targets.

pub mod backup;
pub mod create;
pub mod disaster;
pub mod drivers;
pub mod failover;
pub mod fleet;
mod footprint;
mod howdah;
pub mod load;
pub mod loading;
pub mod major;
mod patroni;
mod pressure;
pub mod scrape;
pub mod steps;
pub mod subject;
pub mod trial;
pub mod tuning;
pub mod upgrade;
pub mod verdict;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use howdah_chaos::diagnostics;
use howdah_chaos::namespace::Namespace;
use howdah_lab::machine::checkout;
use howdah_lab::moment::Moment;

/// Does `work` in a namespace, saves the evidence if it fails, and leaves neither a fault nor a pod behind.
async fn in_namespace<T>(namespace: &Namespace, work: impl Future<Output = Result<T>>) -> Result<T> {
    let lab = &namespace.lab;
    let result = match work.await {
        Ok(value) => Ok(value),
        Err(error) => {
            let _saved_all_the_same = lab.end_faults().await;
            Err(error).context(diagnostics::save(namespace, "bench").await)
        }
    };
    let removed = Namespace::remove_all(lab).await;
    result.and_then(|value| removed.map(|()| value))
}

/// Where runs leave their logs.
fn log_folder() -> PathBuf {
    checkout().join("target/bench")
}

/// The moment so many microseconds after 1970, which is how a moment is serialized.
fn moment(micros: u64) -> Result<Moment> {
    Ok(serde_json::from_value(micros.into())?)
}

/// A shorter pause between two commits is the busy lab's, and no interruption.
const GAP: Duration = Duration::from_millis(400);
