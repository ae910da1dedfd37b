//! `./dev chaos`: a rehearsal on a cluster that it did not make, and the checker's eye for real loss.

use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use howdah_chaos::chaos::fault::Fault;
use howdah_chaos::chaos::{Durability, Interrupts, Plan, on_lab};
use howdah_chaos::cluster::Cluster;
use howdah_lab::api::{Kind, Object};
use howdah_lab::machine::Cache;
use howdah_lab::wait::until;
use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::Command;

use crate::harness::{alone, beside_others, built, spec};

/// `./dev chaos` with no terminal, and with a PATH that has kubectl and no Docker.
fn rehearsal(cluster: &Cluster, words: &str) -> Result<Command> {
    let cache = Cache::locate()?;
    let mut command = Command::new(built("howdah-lab"));
    command.args(["chaos", "--cluster", &cluster.name, "-n", &cluster.namespace.name]).args(words.split_whitespace());
    command.arg("--kubeconfig").arg(cache.kubeconfig()).env("PATH", cache.tools().join("bin"));
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0).kill_on_drop(true);
    Ok(command)
}

/// Whether it succeeded, and all that it said.
async fn outcome(mut command: Command) -> Result<(bool, String)> {
    let output = command.output().await?;
    Ok((output.status.success(), String::from_utf8([output.stdout, output.stderr].concat())?))
}

/// The databases, the roles, and what is in the application's database.
async fn contents(cluster: &Cluster) -> Result<String> {
    let sql = "SELECT datname FROM pg_database ORDER BY 1; SELECT rolname FROM pg_roles ORDER BY 1;
               \\connect app
               SELECT relname FROM pg_class ORDER BY 1; SELECT extname FROM pg_extension ORDER BY 1;
               SELECT xmin, * FROM precious";
    cluster.psql(cluster.record().await?.leader()?, sql).await
}

#[test]
fn a_rehearsal_asks_first_and_leaves_nothing_behind() {
    beside_others(async |test| {
        let shop = test.shop().await?;
        let app = shop.database("rw").await?;
        app.query_patiently("CREATE TABLE IF NOT EXISTS precious AS SELECT 'mine' AS word").await?;
        let (before, epoch) = (contents(&shop).await?, shop.record().await?.epoch);

        let sick = spec(json!({"storage": {"size": "1Gi", "className": "absent"}, "instances": 2}));
        let sick = test.namespace().await?.apply_cluster("sick", sick).await?;
        for (cluster, words, reason) in [
            (&shop, "", "there is no terminal to confirm on"),
            (&shop, "--confirm other", "--confirm says \"other\""),
            (&shop, "power-cut --confirm shop", "these work: switchover, delete-pod"),
            (&shop.namespace.cluster("shoe"), "--confirm shoe", "It has shop"),
            (&sick, "--confirm sick", "is not fit for a rehearsal"),
        ] {
            let (succeeded, said) = outcome(rehearsal(cluster, words)?).await?;
            ensure!(!succeeded && said.contains(reason), "{words:?}: {said}");
        }
        assert_eq!((contents(&shop).await?, shop.record().await?.epoch), (before.clone(), epoch));

        let (succeeded, said) = outcome(rehearsal(&shop, "switchover --confirm shop")?).await?;
        ensure!(succeeded && said.contains("API server  https://127.0.0.1:"), "{said}");
        ensure!(said.matches(" ok  ").count() == 5, "not every check was made: {said}");
        let report = said.lines().find_map(|line| line.strip_prefix("The report is ")).context("it names no report")?;
        assert!(std::fs::read_to_string(report)?.contains("Passed"));
        let record = shop.record().await?;
        ensure!(record.epoch > epoch && said.contains(&format!("(to {}", record.leader()?)), "{record:?}: {said}");
        assert_eq!(contents(&shop).await?, before);

        // As at a terminal, Ctrl-C reaches the program's children too.
        let mut run = rehearsal(&shop, "switchover --faults 100 --confirm shop")?.spawn()?;
        let (mut stdout, mut said) = (BufReader::new(run.stdout.take().context("it has no output")?), String::new());
        while !said.contains("The seed is") {
            ensure!(stdout.read_line(&mut said).await? > 0, "it ended early: {said}");
        }
        kill_process_group(run.id().and_then(|id| Pid::from_raw(id as i32)).context("it has ended")?, Signal::INT)?;
        stdout.read_to_string(&mut said).await?;
        let ended = run.wait_with_output().await?;
        said += &String::from_utf8(ended.stderr)?;
        ensure!(!ended.status.success() && said.contains("interrupted, with no violation so far"), "{said}");
        ensure!(said.matches(" ok  ").count() == 5, "not every check was made: {said}");
        assert_eq!(contents(&shop).await?, before);

        for pod in shop.api().list(Kind::POD, "howdah.dev/rehearsal").await? {
            ensure!(!pod.text("/metadata/deletionTimestamp").is_empty(), "{} was left", pod.name());
        }
        until("the table to be dropped", 60, || app.query("DROP TABLE IF EXISTS precious")).await.map(drop)
    });
}

#[test]
fn the_checker_reports_the_commits_that_async_loses() {
    alone(async |test| {
        let cluster = on_lab::create(&test.namespace().await?, Durability::Async).await?;
        // This fault is always aimed at the primary, which goes on committing while it is cut from its standbys.
        let plan = Plan { seed: 1, faults: vec![Fault::StrikeRewind], count: Some(1), duration: None };
        let verdict = on_lab::run(&cluster, &plan, &mut Interrupts::none()).await;
        let verdict = format!("{:#}", verdict.err().context("the run passed")?);
        ensure!(verdict.contains("acknowledged commits are lost. The first was made during fault 1"), "{verdict}");
        ensure!(!verdict.contains("not carried out") && !verdict.contains("could not go on"), "{verdict}");
        Ok(())
    });
}
