//! A deterministic simulator that drives the real [`howdah_quorum::Node`] against models of PostgreSQL, the network
//! and the Kubernetes API. One seed fixes a whole run: the cluster, the faults and every delay.

mod actions;
mod agents;
mod faults;
mod ledger;
mod postgres;
mod replication;
mod returns;
mod rule;
#[cfg(test)]
mod scenarios;
mod world;

use std::cell::Cell;
use std::ops::Range;
use std::process::ExitCode;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use clap::Parser;

use self::ledger::Violation;
use self::rule::Rule;
use self::world::World;

/// Simulates clusters under faults, and checks that no acknowledged commit is at risk and that each recovers.
#[derive(Parser)]
#[command(bin_name = "./dev chaos sim")]
struct Args {
    /// Replay this one seed, and print every step
    #[arg(long, conflicts_with_all = ["first", "seeds"])]
    seed: Option<u64>,
    /// The first seed
    #[arg(long, default_value_t = 0)]
    first: u64,
    /// How many seeds to run
    #[arg(long, default_value_t = 1_000_000)]
    seeds: u64,
    /// Switch one safety rule off, to see that the simulator notices
    #[arg(long)]
    without: Option<Rule>,
}

thread_local! {
    /// The seed that this thread runs, for a panic to name.
    static SEED: Cell<Option<u64>> = const { Cell::new(None) };
}

fn name_seeds_in_panics() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        SEED.get().inspect(|seed| eprintln!("Replay it with: ./dev chaos sim --seed {seed}"));
    }));
}

/// Runs seeds on every core, until one ends in a violation that `counts`.
fn search(seeds: Range<u64>, without: Option<Rule>, counts: fn(&Violation) -> bool) -> Option<(u64, Violation)> {
    let next = AtomicU64::new(seeds.start);
    let work = || {
        std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed)).take_while(|seed| *seed < seeds.end).find_map(
            |seed| {
                SEED.set(Some(seed));
                let violation = World::new(seed, without, false).run().err().filter(counts)?;
                next.fetch_max(seeds.end, Ordering::Relaxed);
                Some((seed, violation))
            },
        )
    };
    std::thread::scope(|scope| {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let workers: Vec<_> = (0..cores).map(|_| scope.spawn(work)).collect();
        workers.into_iter().filter_map(|worker| worker.join().expect("a worker panicked")).min_by_key(|(seed, _)| *seed)
    })
}

fn main() -> ExitCode {
    const BATCH: u64 = 10_000;
    let Args { seed, first, seeds, without } = Args::parse();
    name_seeds_in_panics();
    let counts = if without.is_some() { Violation::risks_a_commit } else { |_: &Violation| true };
    let (started, end) = (Instant::now(), first.saturating_add(seeds));
    let found = match seed {
        Some(seed) => World::new(seed, without, true).run().err().map(|violation| (seed, violation)),
        None => (first..end).step_by(BATCH as usize).find_map(|start| {
            let batch = start..end.min(start.saturating_add(BATCH));
            let found = search(batch.clone(), without, counts);
            if found.is_none() {
                println!("{} of {seeds} seeds passed in {:.0?}", batch.end - first, started.elapsed());
            }
            found
        }),
    };
    let Some((seed, violation)) = found else { return ExitCode::SUCCESS };
    let without = without.map(|rule| format!(" --without {rule}")).unwrap_or_default();
    println!("{violation}\nReplay it with: ./dev chaos sim --seed {seed}{without}");
    ExitCode::FAILURE
}

#[cfg(test)]
mod tests {
    use clap::ValueEnum;

    use super::*;

    #[test]
    fn thousands_of_runs_are_safe_and_recover() {
        name_seeds_in_panics();
        if let Some((seed, violation)) = search(0..3000, None, |_| true) {
            panic!("{violation}\nReplay it with: ./dev chaos sim --seed {seed}");
        }
    }

    #[test]
    fn a_seed_replays_exactly() {
        let run = |seed| World::new(seed, None, false).run().ok();
        assert_eq!(run(1), run(1));
        assert_ne!(run(1), run(2));
    }

    #[test]
    fn every_safety_rule_is_shown_to_be_needed() {
        for rule in Rule::value_variants() {
            // That rule's absence shows in about one run in 20,000, so the search begins near one that is known.
            let first = if *rule == Rule::ResumeOnTimeline { 17_000 } else { 0 };
            let shows = |seeds| search(seeds, Some(*rule), Violation::risks_a_commit).is_some();
            assert!(shows(first..20_000) || shows(0..first), "nothing went wrong without {rule}");
        }
    }
}
