//! A run of faults against one cluster, while clients record what they are told.
//!
//! `storm` does the run, in an `Arena`: a cluster on the lab (`on_lab`) or a user's own (`rehearsal`).
//! `backups` has scenarios of its own, which strike backups and restores, and `changes` strikes while edits are carried out.

mod arena;
pub mod backups;
mod by_api;
pub mod changes;
mod checker;
pub mod fault;
mod interrupts;
mod journal;
pub mod on_lab;
pub mod rehearsal;
mod report;
mod storm;

use std::io::Write;
use std::time::Duration;

use self::fault::Fault;
pub use self::interrupts::Interrupts;

/// A run ends at the first of its two limits.
pub struct Plan {
    pub seed: u64,
    /// Each is drawn once before any is drawn again.
    pub faults: Vec<Fault>,
    pub count: Option<usize>,
    /// No round begins after this. The first always does.
    pub duration: Option<Duration>,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum, serde::Serialize)]
#[value(rename_all = "verbatim")]
pub enum Durability {
    Strict,
    Available,
    Async,
}

/// Prints, and survives a closed pipe: Ctrl-C ends a `tee` too, and there is still cleaning up to do.
fn say(text: &str) {
    let mut out = std::io::stdout();
    let _nobody_reads = out.write_all(text.as_bytes()).and_then(|()| out.flush());
}
