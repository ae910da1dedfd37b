//! Holds what clients were told against what the cluster has.
//!
//! It only reads, in the clients' database, and goes straight to the pods. So it works on a cluster that takes no
//! writes, and a check that cannot be made does not prevent the others.

#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::fmt;

use anyhow::{Context, Result, ensure};
use howdah_lab::wait::until;

use super::arena::Arena;
use super::journal::{Check, Journal, Outcome};
use crate::cluster::Member;
use crate::workload::{History, Ledger};

const NOTHING_LOST: &str = "Every acknowledged commit is stored";
const NOTHING_REFUSED: &str = "No refused write is stored";
const ONE_PRIMARY: &str = "No two primaries acknowledged at once";
const SAME_ROWS: &str = "Every instance has the same rows";
const NO_DAMAGE: &str = "pg_amcheck finds no damage";

/// Comes before the faults.
pub(super) async fn prepare(arena: &impl Arena, database: &str) -> Result<()> {
    let install = "SELECT 'CREATE EXTENSION IF NOT EXISTS amcheck' FROM pg_available_extensions WHERE name = 'amcheck'";
    arena.psql_on_primary(database, &format!("{install} \\gexec")).await.map(drop)
}

/// Adds each check to `checks` as soon as it is made. `patience` is in seconds, for each that asks the cluster.
pub(super) async fn check(
    arena: &impl Arena,
    database: &str,
    ledgers: &[Ledger],
    journal: &Journal,
    patience: u64,
    checks: &mut Vec<Check>,
) {
    let mut add = |claim, outcome: Result<Outcome>| {
        let outcome = outcome.unwrap_or_else(|error| Outcome::Unknown(format!("Cannot tell: {error:#}")));
        checks.push(Check { claim, outcome });
    };
    add(ONE_PRIMARY, Ok(rivals(ledgers)));
    let stored = until("the primary's rows", patience, || async {
        let mut stored: Vec<(&History, BTreeSet<u64>)> = Vec::new();
        for ledger in ledgers {
            let values = arena.psql_on_primary(database, &ledger.query()).await?;
            stored.push((&ledger.history, values.lines().map(str::parse).collect::<Result<_, _>>()?));
        }
        Ok(stored)
    });
    match stored.await {
        Ok(stored) => {
            add(NOTHING_LOST, Ok(lost(&stored, journal)));
            add(NOTHING_REFUSED, Ok(refused(&stored)));
        }
        Err(error) => {
            add(NOTHING_LOST, Err(error));
            add(NOTHING_REFUSED, Err(anyhow::anyhow!("the primary's rows could not be read")));
        }
    }
    add(SAME_ROWS, compare(arena, database, patience).await);
    add(NO_DAMAGE, amcheck(arena, database, patience).await);
}

/// Completes the checks of a run whose checking was cut short.
pub(super) fn mark_skipped(checks: &mut Vec<Check>) {
    for claim in [ONE_PRIMARY, NOTHING_LOST, NOTHING_REFUSED, SAME_ROWS, NO_DAMAGE] {
        if checks.iter().all(|check| check.claim != claim) {
            checks.push(Check { claim, outcome: Outcome::Unknown("The check was interrupted.".to_owned()) });
        }
    }
}

fn rivals(ledgers: &[Ledger]) -> Outcome {
    match History::rival_timelines(ledgers.iter().map(|ledger| &ledger.history)) {
        Some((old, new)) => Outcome::Violated(format!("Timeline {old} took a write after timeline {new} had.")),
        None => Outcome::Held(format!("{} clients", ledgers.len())),
    }
}

fn lost(stored: &[(&History, BTreeSet<u64>)], journal: &Journal) -> Outcome {
    let (mut count, mut times) = (0, Vec::new());
    for (history, values) in stored {
        let missing = history.missing_from(values);
        count += missing.len();
        times.extend(missing.first().and_then(|first| history.acknowledged_at(*first)));
    }
    let total: usize = stored.iter().map(|(history, _)| history.acknowledged()).sum();
    let Some(first) = times.into_iter().min() else { return Outcome::Held(format!("{total} of all clients")) };
    let when = journal.round_at(first).map_or("before any fault".to_owned(), |index| {
        format!("during fault {} ({})", index + 1, journal.rounds[index].fault)
    });
    Outcome::Violated(format!("{count} of {total} acknowledged commits are lost. The first was made {when}."))
}

fn refused(stored: &[(&History, BTreeSet<u64>)]) -> Outcome {
    match stored.iter().map(|(history, values)| history.refused_among(values).len()).sum::<usize>() {
        0 => Outcome::Held(String::new()),
        count => Outcome::Violated(format!("{count} writes were refused and are stored.")),
    }
}

/// Marks the failure of a try that saw a violation, unlike one that could not look.
#[derive(Debug)]
struct Finding(String);

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The last try that was completed decides.
fn judge(tries: Result<Outcome>) -> Result<Outcome> {
    match tries {
        Err(error) if error.is::<Finding>() => Ok(Outcome::Violated(format!("{error:#}"))),
        outcome => outcome,
    }
}

async fn compare(arena: &impl Arena, database: &str, patience: u64) -> Result<Outcome> {
    // The index has every column, and would answer for a table that differs.
    let digest = "SET enable_indexscan = off; SET enable_indexonlyscan = off;
                  SELECT count(*), md5(string_agg(writer || ' ' || value, ',' ORDER BY writer, value)) FROM ledger";
    let agreed = until("the standbys to have the primary's rows", patience, || async {
        let record = arena.record().await?;
        let expected = arena.psql(record.leader()?, database, digest).await?;
        for Member { instance, .. } in record.standbys() {
            let found = arena.psql(instance, database, digest).await?;
            ensure!(
                found == expected,
                Finding(format!("the count and digest are {found} on {instance}, not {expected}"))
            );
        }
        Ok(Outcome::Held(format!("{} instances", record.voters.len())))
    });
    judge(agreed.await)
}

/// Damage stays, so a failure that another try does not repeat was a restart or a lost connection.
async fn amcheck(arena: &impl Arena, database: &str, patience: u64) -> Result<Outcome> {
    // Debian keeps pg_amcheck off the PATH.
    let folder = "SELECT setting FROM pg_config, pg_extension WHERE name = 'BINDIR' AND extname = 'amcheck'";
    let passed = until("pg_amcheck to pass", patience, || async {
        let voters = arena.record().await?.voters;
        for Member { instance, .. } in &voters {
            let folder = arena.psql(instance, database, folder).await?;
            if folder.is_empty() {
                return Ok(Outcome::Unavailable("The image has no amcheck extension.".to_owned()));
            }
            let amcheck = arena.exec(instance).arg(format!("{folder}/pg_amcheck")).args(["--heapallindexed", database]);
            amcheck.done().await.with_context(|| Finding(format!("it objects to {instance}")))?;
        }
        Ok(Outcome::Held(format!("{} instances", voters.len())))
    });
    judge(passed.await)
}
