//! A run of faults against one cluster, while clients record what they are told.

mod checker;
pub mod fault;
mod report;

use std::cell::RefCell;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};
use serde_json::json;

use self::fault::Fault;
use crate::cluster::{Cluster, pod_of};
use crate::diagnostics;
use crate::lab::{Lab, checkout};
use crate::namespace::Namespace;
use crate::progress::{note, step};
use crate::workload::{History, Ledger, Moment, Style, Writer};

const RECORD_POLL: Duration = Duration::from_millis(250);

pub struct Plan {
    pub seed: u64,
    /// Each is drawn once before any is drawn again.
    pub faults: Vec<Fault>,
    /// No round begins after this. The first always does.
    pub duration: Duration,
    pub durability: String,
}

/// One fault, from its start until every instance had rejoined.
struct Round {
    title: String,
    began: Moment,
    ended: Moment,
}

/// All that a report shows.
#[derive(Default)]
struct Journal {
    rounds: Vec<Round>,
    /// Each change of the record's primary. An election has none.
    primaries: Vec<(Moment, Option<String>)>,
    /// Of the client that writes through `NAME-rw`.
    history: History,
    violations: Vec<String>,
}

/// Fails if there was any violation. A cluster that does not heal by itself is one.
pub async fn run(lab: &Lab, plan: &Plan) -> Result<()> {
    let namespace = Namespace::create(lab, "chaos").await?;
    let spec = json!({"storage": {"size": "1Gi"}, "durability": plan.durability, "placement": {"nodes": "Required"}});
    let cluster = namespace.apply_cluster("shop", spec).await?;
    step("Create a cluster", cluster.wait_healthy()).await?;

    let journal = RefCell::new(Journal::default());
    let outcome = tokio::select! {
        outcome = storm(&cluster, plan, &journal) => outcome,
        never = watch_primary(&cluster, &journal) => never,
    };
    let mut journal = journal.into_inner();
    journal.violations.extend(outcome.err().map(|error| format!("The run could not go on: {error:#}")));
    let path = save_report(plan, &journal)?;
    journal.violations.iter().for_each(|violation| println!("VIOLATION: {violation}"));
    println!(
        "{} faults with seed {}: {}.\nThe report is {}",
        journal.rounds.len(),
        plan.seed,
        journal.history,
        path.display()
    );
    if !journal.violations.is_empty() {
        println!("{}", diagnostics::save(&namespace, "chaos").await);
    }
    lab.end_faults().await?;
    namespace.remove().await?;
    ensure!(journal.violations.is_empty(), "{} violation(s)", journal.violations.len());
    Ok(())
}

async fn storm(cluster: &Cluster, plan: &Plan, journal: &RefCell<Journal>) -> Result<()> {
    let database = cluster.database("rw").await?;
    let writer = database.start_writing(Style::Reconnecting).await?;
    // A client that ignores the Service finds a deposed primary that still takes writes.
    let voters = cluster.record().await?.voters;
    let hosts = voters.iter().map(|voter| format!("{}.{}", pod_of(&voter.instance), cluster.named("pods")));
    let direct = hosts.map(|host| database.start_probing(format!("{host}.{}.svc", cluster.namespace.name)));
    let direct = try_join_all(direct).await?;

    let (mut rng, started) = (StdRng::seed_from_u64(plan.seed), Instant::now());
    let mut bag = Vec::new();
    loop {
        if bag.is_empty() {
            bag.clone_from(&plan.faults);
            bag.shuffle(&mut rng);
        }
        let fault = bag.pop().context("there is no fault to choose")?;
        let outcome = round(cluster, fault, &mut rng, &writer, journal).await;
        journal.borrow_mut().history = writer.history();
        outcome?;
        if started.elapsed() >= plan.duration {
            break;
        }
    }
    let mut ledgers: Vec<Ledger> = try_join_all(direct.into_iter().map(Writer::end)).await?;
    ledgers.push(writer.stop().await?);
    let violations = step("Check the history and the data", checker::check(cluster, &ledgers)).await?;
    journal.borrow_mut().violations = violations;
    Ok(())
}

async fn round(
    cluster: &Cluster,
    fault: Fault,
    rng: &mut StdRng,
    writer: &Writer,
    journal: &RefCell<Journal>,
) -> Result<()> {
    let record = cluster.wait_replicating().await?;
    let standby = record.standbys().choose(rng).map(|standby| standby.instance.clone());
    let (role, instance) = match standby.filter(|_| rng.random_bool(0.3)) {
        Some(standby) => ("standby", standby),
        None => ("primary", record.leader()?.to_owned()),
    };
    let (title, began) = (format!("{fault}, {role} {instance}"), Moment::now());
    let outcome = async {
        fault.inflict(cluster, &instance, rng).await?;
        writer.wait_for_writes().await?;
        cluster.wait_replicating().await
    };
    let outcome = outcome.await.with_context(|| title.clone());
    let round = Round { title, began, ended: Moment::now() };
    let outage = writer.history().outage_within(round.began, round.ended);
    note(&format!("{:48} outage {outage:7.2?}, whole again after {:.0?}", round.title, round.ended.since(began)));
    journal.borrow_mut().rounds.push(round);
    outcome.map(drop)
}

async fn watch_primary(cluster: &Cluster, journal: &RefCell<Journal>) -> Result<()> {
    loop {
        if let Ok(record) = cluster.record().await {
            let primary = record.primary.map(|primary| primary.instance);
            let primaries = &mut journal.borrow_mut().primaries;
            if primaries.last().is_none_or(|(_, last)| *last != primary) {
                primaries.push((Moment::now(), primary));
            }
        }
        tokio::time::sleep(RECORD_POLL).await;
    }
}

fn save_report(plan: &Plan, journal: &Journal) -> Result<PathBuf> {
    let folder = checkout().join("target/chaos");
    std::fs::create_dir_all(&folder)?;
    let path = folder.join(format!("seed-{}.html", plan.seed));
    std::fs::write(&path, report::html(&format!("{} cluster, seed {}", plan.durability, plan.seed), journal))?;
    Ok(path)
}
