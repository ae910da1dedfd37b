//! `./dev bench`: times what the tests only wait for.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::diagnostics;
use crate::lab::Build;
use crate::namespace::Namespace;
use crate::progress::step;
use crate::scenario::{PrimaryFault, lose_primary};

/// What one run measures, in order, with the seconds that no run may exceed.
const FIGURES: [(&str, Option<u64>); 5] = [
    ("From apply to Ready", Some(20)),
    ("From apply to Healthy", Some(40)),
    ("Outage: postgres killed", None),
    ("Outage: primary's pod deleted", None),
    ("Outage: primary's node powered off", Some(5)),
];

type Timings = [Duration; FIGURES.len()];

pub async fn run(runs: u32) -> Result<()> {
    let lab = super::up(Build::OnMachine).await?;
    let mut timings = Vec::new();
    for run in 1..=runs {
        Namespace::remove_all(&lab).await?;
        lab.settle().await?;
        let namespace = Namespace::create(&lab, "bench").await?;
        match step(&format!("Run {run} of {runs}"), measure(&namespace)).await {
            Ok(timing) => timings.push(timing),
            Err(error) => return Err(error).context(diagnostics::save(&namespace, "bench").await),
        }
    }
    Namespace::remove_all(&lab).await?;
    let (table, met) = report(&timings);
    println!("\n{table}\nNo acknowledged commit was lost in {runs} run(s).");
    ensure!(met, "a target was missed");
    Ok(())
}

async fn measure(namespace: &Namespace) -> Result<Timings> {
    let applied = Instant::now();
    let cluster = &namespace.apply_minimal().await?;
    cluster.wait_for("Ready", true).await?;
    let ready = applied.elapsed();
    cluster.wait_for("Healthy", true).await?;
    let healthy = applied.elapsed();

    let outage = |fault| async move {
        cluster.wait_healthy().await?;
        anyhow::Ok(lose_primary(cluster, fault).await?.outage())
    };
    Ok([
        ready,
        healthy,
        outage(PrimaryFault::PostgresKilled).await?,
        outage(PrimaryFault::PodDeleted).await?,
        outage(PrimaryFault::NodePoweredOff).await?,
    ])
}

/// The table for one or more runs, and whether every run met every target.
fn report(runs: &[Timings]) -> (String, bool) {
    let mut table = format!("{:36}{:>9}{:>9}{:>9}\n", "", "median", "worst", "target");
    let mut all_met = true;
    for (figure, (name, target)) in FIGURES.into_iter().enumerate() {
        let mut seconds: Vec<_> = runs.iter().map(|run| run[figure].as_secs_f64()).collect();
        seconds.sort_by(f64::total_cmp);
        let last = seconds.len() - 1;
        let (median, worst) = (seconds[last / 2].midpoint(seconds[last.div_ceil(2)]), seconds[last]);
        let verdict = match target {
            Some(target) if worst <= target as f64 => format!("{target:7} s  met"),
            Some(target) => {
                all_met = false;
                format!("{target:7} s  MISSED")
            }
            None => format!("{:>9}", "none"),
        };
        table += &format!("{name:36}{median:7.2} s{worst:7.2} s{verdict}\n");
    }
    (table, all_met)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_slow_run_misses_the_target() {
        let run = |power_off| [10, 20, 1, 1, power_off].map(Duration::from_secs);
        assert!(report(&[run(4), run(5)]).1);
        let (table, met) = report(&[run(3), run(6), run(4), run(3)]);
        assert!(!met);
        assert!(table.ends_with("node powered off     3.50 s   6.00 s      5 s  MISSED\n"), "{table}");
    }
}
