//! Draws one fault after another. However that ends, the checks and the report follow.

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use futures::future::{join_all, try_join_all};
use howdah_lab::machine::checkout;
use howdah_lab::moment::Moment;
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};

use super::arena::Arena;
use super::fault::Fault;
use super::journal::{self, Journal, Role, Round, clock};
use super::{Interrupts, Plan, checker, report, say};
use crate::cluster::{Record, pod_of};
use crate::workload::{Database, Style, Writer};

const RECORD_POLL: Duration = Duration::from_millis(250);
/// The report is rewritten this often, so that a run which is killed outright leaves one.
const REPORT_EVERY: Duration = Duration::from_secs(60);

pub(super) fn folder() -> PathBuf {
    checkout().join("target/chaos")
}

/// Fails on any violation, and if the run was cut short. The report is `FILE.html`.
pub(super) async fn run<A: Arena>(
    arena: &A,
    database: &Database,
    plan: &Plan,
    subject: &str,
    file: &str,
    interrupts: &mut Interrupts,
) -> Result<()> {
    std::fs::create_dir_all(folder()).with_context(|| format!("cannot create {}", folder().display()))?;
    let path = folder().join(format!("{file}.html"));
    let began = Moment::now();
    let started = interrupts.unless(start_clients(arena, database)).await;
    let (record, writer, probes) = started.context("interrupted before the first fault")??;
    say(&format!("The seed is {}. Ctrl-C ends the faults, and goes on to the checks.\n", plan.seed));

    let journal = RefCell::new(Journal::new(subject, plan.seed, began));
    let storm = Storm { arena, plan, writer: &writer, journal: &journal, path: &path };
    let outcome = interrupts.unless(async {
        tokio::select! {
            outcome = storm.rage(record) => outcome,
            never = storm.watch_primary() => never,
        }
    });
    let outcome = outcome.await;
    let mut journal = journal.into_inner();
    take_history(&mut journal, &writer);
    journal.interrupted = outcome.is_none();
    if !journal.interrupted && !probes.iter().all(Writer::is_running) {
        journal.failures.push("A client that wrote straight to a pod ended early.".to_owned());
    }
    let ledgers = join_all([writer].into_iter().chain(probes).map(Writer::abandon)).await;

    let mut diagnostics = None;
    let mut whole = matches!(outcome, Some(Ok(())));
    if let Some(Err(error)) = outcome {
        say("\n");
        journal.failures.push(format!("The run could not go on: {error:#}"));
        diagnostics = Some(arena.save_diagnostics().await);
    }
    save(&path, &journal);
    let (mut checks, mut failures) = (Vec::new(), Vec::new());
    let checking = interrupts.unless(async {
        if journal.interrupted {
            say("\nInterrupted. Waiting for the cluster to heal, to check it. Another Ctrl-C skips that.\n");
        }
        if !whole {
            failures.extend(arena.end_faults().await.err().map(|error| format!("A fault did not end: {error:#}")));
        }
        if journal.interrupted {
            failures.extend(arena.wait_whole().await.err().map(|error| format!("The cluster did not heal: {error:#}")));
            whole = failures.is_empty();
        }
        say("Checking the history and the data.\n");
        let patience = if whole { 120 } else { 30 };
        checker::check(arena, &database.login.database, &ledgers, &journal, patience, &mut checks).await;
        Ok(())
    });
    checking.await;
    checker::mark_skipped(&mut checks);
    journal.checks = checks;
    journal.failures.extend(failures);
    save(&path, &journal);

    let problems = journal.problems();
    if !problems.is_empty() && diagnostics.is_none() {
        diagnostics = Some(arena.save_diagnostics().await);
    }
    summarize(&journal, &path, diagnostics);
    ensure!(problems.is_empty(), "the run failed:\n{}", problems.join("\n"));
    ensure!(!journal.interrupted, "the run was interrupted, with no violation so far");
    ensure!(path.exists(), "the report could not be written");
    Ok(())
}

async fn start_clients(arena: &impl Arena, database: &Database) -> Result<(Record, Writer, Vec<Writer>)> {
    let record = arena.wait_whole().await?;
    checker::prepare(arena, &database.login.database).await?;
    let writer = database.start_writing(Style::Reconnecting).await?;
    // A client that ignores the Service finds a deposed primary that still takes writes.
    let host = |instance| format!("{}.{}-pods.{}.svc", pod_of(instance), arena.name(), arena.namespace());
    let probes = try_join_all(record.voters.iter().map(|voter| database.start_probing(host(&voter.instance)))).await?;
    Ok((record, writer, probes))
}

fn take_history(journal: &mut Journal, writer: &Writer) {
    journal.history = writer.history();
    let last_heard = journal.history.last_acknowledged_at().unwrap_or(journal.began);
    journal.tried_until = if writer.is_running() { Moment::now() } else { last_heard };
}

/// A report that cannot be written is no reason to leave a fault in force.
fn save(path: &Path, journal: &Journal) {
    if let Err(error) = std::fs::write(path, report::html(journal)) {
        say(&format!("Cannot write {}: {error}\n", path.display()));
    }
}

fn summarize(journal: &Journal, path: &Path, diagnostics: Option<String>) {
    for check in &journal.checks {
        let (verdict, detail) = check.outcome.words();
        say(&format!("{verdict:>11}  {}{}{detail}\n", check.claim, if detail.is_empty() { "" } else { ": " }));
    }
    say(&format!("{}\nThe report is {}\n", report::summary(journal), path.display()));
    if let Some(line) = diagnostics {
        say(&format!("{line}\n"));
    }
}

struct Storm<'a, A> {
    arena: &'a A,
    plan: &'a Plan,
    writer: &'a Writer,
    journal: &'a RefCell<Journal>,
    path: &'a Path,
}

impl<A: Arena> Storm<'_, A> {
    async fn rage(&self, mut record: Record) -> Result<()> {
        let (mut rng, started, mut saved) = (StdRng::seed_from_u64(self.plan.seed), Instant::now(), Instant::now());
        let mut bag = Vec::new();
        for number in 1..=self.plan.count.unwrap_or(usize::MAX) {
            if bag.is_empty() {
                bag.clone_from(&self.plan.faults);
                bag.shuffle(&mut rng);
            }
            let fault = bag.pop().context("there is no fault to choose")?;
            let of = self.plan.count.map_or(String::new(), |count| format!("/{count}"));
            say(&format!("{:>6} {:>9} {fault:16}", clock(started.elapsed()), format!("{number}{of}")));
            // With a generator of its own, what one round happens to draw does not change the next.
            let round = self.round(fault, &record, StdRng::seed_from_u64(rng.random())).await;
            record = round.with_context(|| format!("fault {number} ({fault})"))?;
            if self.plan.duration.is_some_and(|duration| started.elapsed() >= duration) {
                break;
            }
            if saved.elapsed() >= REPORT_EVERY {
                save(self.path, &self.journal.borrow());
                saved = Instant::now();
            }
        }
        Ok(())
    }

    /// Takes the record of a cluster that is whole, and returns the next such.
    async fn round(&self, fault: Fault, record: &Record, mut rng: StdRng) -> Result<Record> {
        let at_standby = rng.random_bool(A::AT_STANDBYS) && !fault.needs_primary();
        let (role, instance) = match record.standbys().choose(&mut rng).filter(|_| at_standby) {
            Some(standby) => (Role::Standby, standby.instance.clone()),
            None => (Role::Primary, record.leader()?.to_owned()),
        };
        let began = Moment::now();
        let round = Round { fault, instance: instance.clone(), role, detail: None, began, healed: None };
        say(&format!("{:16} ", round.target()));
        let index = self.journal.borrow().rounds.len();
        self.journal.borrow_mut().rounds.push(round);

        let detail = match self.arena.inflict(fault, &instance, &mut rng).await {
            Ok(detail) => detail,
            Err(error) if self.journal.borrow().failures.len() >= A::MISFIRES => bail!(error),
            Err(error) => {
                // Should this be Ctrl-C's doing, the round is dropped here, and no failure is recorded.
                self.arena.end_faults().await.with_context(|| format!("after {error:#}"))?;
                let failure = format!("Fault {} ({fault}) was not carried out: {error:#}", index + 1);
                self.journal.borrow_mut().failures.push(failure);
                Some(format!("NOT CARRIED OUT: {}", error.to_string().lines().next().unwrap_or_default()))
            }
        };
        self.journal.borrow_mut().rounds[index].detail.clone_from(&detail);
        // Asking the cluster takes CPU, and would lengthen the outage that is being timed.
        self.writer.wait_for_writes().await?;
        let (record, healed) = loop {
            let (record, healed) = (self.arena.wait_whole().await?, Moment::now());
            self.writer.wait_for_writes().await?;
            if self.arena.record().await.is_ok_and(|now| now == record) {
                break (record, healed);
            }
            ensure!(healed.since(began) < Duration::from_secs(3600), "the record keeps changing");
        };

        let mut journal = self.journal.borrow_mut();
        journal.rounds[index].healed = Some(healed);
        take_history(&mut journal, self.writer);
        let outages = journal::list(&journal.outages_by_round().pop().unwrap_or_default());
        let (whole, detail) =
            (healed.since(began).as_secs_f64(), detail.map_or(String::new(), |it| format!(" ({it})")));
        say(&format!("whole after {whole:3.0} s, outage {outages}{detail}\n"));
        Ok(record)
    }

    async fn watch_primary(&self) -> Result<()> {
        loop {
            if let Ok(record) = self.arena.record().await {
                let primary = record.primary.map(|primary| primary.instance);
                let primaries = &mut self.journal.borrow_mut().primaries;
                if primaries.last().is_none_or(|(_, last)| *last != primary) {
                    primaries.push((Moment::now(), primary));
                }
            }
            tokio::time::sleep(RECORD_POLL).await;
        }
    }
}
