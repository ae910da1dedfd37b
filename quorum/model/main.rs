//! An exhaustive check of the failover protocol in small clusters, with `stateright`.
//!
//! The simulator samples long runs of the whole [`howdah_quorum::Node`]. This visits every state of an abstraction, and
//! asks the product's own code for the decisions in [`product`].

// The crate keeps this module private, so it is compiled again here. It finds its types through the import below.
mod cluster;
mod election;
mod product;
mod properties;
mod reduction;
mod replication;
mod rule;
mod search;
mod state;
#[cfg(test)]
mod tests;
#[path = "../src/voter_set.rs"]
mod voter_set;
mod voters;
mod wal;

use std::num::NonZeroUsize;
use std::process::ExitCode;
use std::time::Instant;

use clap::{Parser, ValueEnum, value_parser};
use howdah_quorum::{Durability, Member, MemberId, Policy, SyncSetting, VoterSet};

use self::cluster::{Bounds, Cluster};
use self::rule::Rule;
use self::search::{Verdict, search};

/// Visits every state of a small cluster, and checks that no acknowledged commit is at risk in any.
#[derive(Parser)]
#[command(bin_name = "cargo run --release -p howdah-quorum --example model --")]
struct Args {
    /// How many instances: 2 or 3
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u8).range(2..=3))]
    members: u8,
    #[arg(long, default_value = "strict", ignore_case = true)]
    durability: Mode,
    /// The last epoch, up to 4. The founder has the first, and each election takes one
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u8).range(1..=4))]
    epochs: u8,
    /// How many commits clients attempt, up to 4
    #[arg(long, default_value_t = 2, value_parser = value_parser!(u8).range(1..=4))]
    writes: u8,
    /// How many instances lose or rewind their volume, once each
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u8).range(0..=3))]
    new_ids: u8,
    /// Switch one safety rule off, and look for a lost commit
    #[arg(long)]
    without: Option<Rule>,
    /// Give up after trying this many steps, which bounds time and memory
    #[arg(long, default_value = "500000000")]
    max_steps: NonZeroUsize,
}

#[derive(Clone, Copy, ValueEnum)]
enum Mode {
    Strict,
    Available,
}

fn main() -> ExitCode {
    let Args { members, durability, epochs, writes, new_ids, without, max_steps } = Args::parse();
    let durability = match durability {
        Mode::Strict => Durability::Strict,
        Mode::Available => Durability::Available,
    };
    let bounds = Bounds { members, durability, epochs, writes, new_ids };
    let cluster = Cluster { bounds, without, only: without.map(|_| properties::NOTHING_LOST) };
    let threads = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
    let started = Instant::now();
    let verdict = search(cluster, max_steps.get(), threads);
    println!("{verdict}\nThe search took {:.1?}.", started.elapsed());
    if matches!(verdict, Verdict::Safe { .. }) { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
