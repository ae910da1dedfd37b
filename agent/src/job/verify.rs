//! A drill: restores the newest backup to scratch space, checks it, and records how that went.

use std::cell::Cell;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use howdah_archive::{Goal, IncarnationId, Plan, Repository};
use howdah_contract::job::{DRILL_FORMAT, Drill, DrillOutcome};
use howdah_contract::pod;
use jiff::Timestamp;
use tokio::process::{Child, Command};
use tokio::time::{Instant, timeout};

use super::plane::persistently;
use super::{GaveUp, Job};
use crate::postgres::check::image_version;
use crate::postgres::{DEADLINE, args};
use crate::problem::{Lasting, is_lasting};
use crate::restore::detour::damage_behind;
use crate::restore::{self, Progress, Server, Site};
use crate::runner::RunnerKind;
use crate::runner::client::Runner;
use crate::storage::volume::Volume;

/// Whatever a database or the superuser's role sets, the checks load nothing, fire no trigger and have no time limit.
const SESSION: &str = "-c session_preload_libraries= -c local_preload_libraries= -c session_replication_role=replica \
    -c default_transaction_read_only=off -c statement_timeout=0 -c lock_timeout=0 -c idle_session_timeout=0 -c jit=off";
const SESSION_SINCE_17: &str = "-c event_triggers=off -c transaction_timeout=0";
/// `pg_amcheck --all` would pass over a database that is closed to connections.
const OPEN_ALL: &str = "UPDATE pg_catalog.pg_database SET datallowconn = true WHERE datname <> 'template0'";

pub(super) async fn run(job: &Job) -> Result<()> {
    let started = Timestamp::now();
    record(job, started, DrillOutcome::Running).await?;
    match drill(job).await.map_err(restore::explain_full) {
        Ok(passed) => record(job, started, passed).await,
        Err(error) => {
            let message = format!("{error:#}");
            // What is missing shows in any listing, and counts again as soon as it is put back.
            let is_missing = matches!(error.downcast_ref(), Some(howdah_archive::Error::Missing { .. }));
            let damaged = if is_missing { None } else { damage_behind(&error).map(|damage| damage.to_string()) };
            let failed = DrillOutcome::Failed { finished: Timestamp::now(), message: message.clone(), damaged };
            record(job, started, failed).await?;
            Err(if is_lasting(&error) { GaveUp(message).into() } else { error })
        }
    }
}

async fn record(job: &Job, started: Timestamp, outcome: DrillOutcome) -> Result<()> {
    let drill = Drill { format: DRILL_FORMAT, job: job.name.clone(), started, outcome };
    persistently(|| job.plane.record_drill(&drill)).await
}

async fn drill(job: &Job) -> Result<DrillOutcome> {
    let began = Instant::now();
    let repository = job.repository().await?;
    let plan = plan_newest(&repository, &incarnation(job, &repository).await?).await?;

    let _process = start_runner(job)?;
    let runner = Runner::connect(RunnerKind::Sole.socket(&job.layout));
    timeout(DEADLINE, runner.until(|_| true)).await.context("the runner did not start")??;
    let site = Site {
        layout: job.layout.clone(),
        volume: Volume::open(job.layout.clone()).await?,
        major: timeout(DEADLINE, image_version(&runner)).await??.major,
        runner,
        libraries: job.config.libraries.clone(),
        progress: Progress::default(),
    };
    site.begin().await?;
    let plan = restore::fitting(plan, site.free_bytes().await?);
    let backup = plan.backup().id.to_string();
    let ready = restore_and_check(&site, &repository, &plan).await;
    // The volume outlives the Job for a while, and holds the data in the clear.
    let _stuck = timeout(DEADLINE, site.runner.until(|state| state.programs == 0)).await;
    if let Err(error) = site.clear().await {
        tracing::warn!("{error:#}");
    }
    let ready = ready.with_context(|| format!("backup {backup}"))?;
    let restore_millis = ready.saturating_duration_since(began).as_millis().try_into()?;
    Ok(DrillOutcome::Passed { backup, finished: Timestamp::now(), restore_millis })
}

/// The cluster's own word, or if it is down, the last that it wrote to.
async fn incarnation(job: &Job, repository: &Repository) -> Result<IncarnationId> {
    if let Some(incarnation) = job.agents().await?.incarnation() {
        return Ok(incarnation.0.parse()?);
    }
    let cluster = format!("{}/{}", job.namespace, job.cluster);
    let newest = repository.incarnations().await?.into_iter().rfind(|incarnation| incarnation.cluster == cluster);
    Ok(newest.ok_or_else(no_backup)?.id)
}

fn no_backup() -> Lasting {
    Lasting("there is no backup to restore. See the cluster's status for why the first has not been taken".to_owned())
}

/// A restore would fall back on an older backup if the newest were unusable, which a drill must not hide.
async fn plan_newest(repository: &Repository, incarnation: &IncarnationId) -> Result<Plan> {
    ensure!(repository.incarnations().await?.iter().any(|known| known.id == *incarnation), no_backup());
    let line = repository.line(incarnation);
    let mut catalog = line.catalog().await?;
    let newest = catalog.newest().ok_or_else(no_backup)?.clone();
    line.audit(&mut catalog, &newest).await?;
    catalog.objection(&newest).map_or(Ok(()), Err)?;
    // Planning would take these for a gap, and not say which object is to blame.
    let first = catalog.manifest(&newest).ok_or_else(no_backup)?.start.lsn.segment();
    for segment in [first, catalog.wal.run_end(first).unwrap_or(first)] {
        line.verify_segment(catalog.lineage.name_of(segment)).await?;
    }
    let goal = Goal { incarnation: Some(incarnation.clone()), backup: Some(newest.clone()), ..Goal::default() };
    let plan = repository.plan(&goal, Some(incarnation)).await?;
    ensure!(plan.backup().id == newest, "backup {newest} has just lost a part");
    Ok(plan)
}

fn start_runner(job: &Job) -> Result<Child> {
    let mut command = match &job.programs {
        None => Command::new(std::env::current_exe()?.with_file_name(pod::RUNNER_FILE)),
        Some(programs) => {
            let mut command = Command::new(&programs.runner);
            command.env("PATH", &programs.postgres);
            command
        }
    };
    command.arg("--volume").arg(&job.layout.volume).arg("--run").arg(&job.layout.run).current_dir(&job.layout.run);
    command.stdin(Stdio::null()).kill_on_drop(true).spawn().context("cannot start the runner")
}

/// Returns when the data would have been ready to serve, with no checks before.
async fn restore_and_check(site: &Site, repository: &Repository, plan: &Plan) -> Result<Instant> {
    let line = repository.line(&plan.incarnation.id);
    let checking = Cell::new(Duration::ZERO);
    let verify = async |piece: &Path| {
        let began = Instant::now();
        // Its WAL is not there yet, and replay is the better check of that.
        check(site, "pg_verifybackup", args!["--no-parse-wal", "--exit-on-error", piece.display()], &[]).await?;
        checking.set(checking.get() + began.elapsed());
        Ok(())
    };
    site.unpack(&line, plan, verify).await?;
    let server = site.replay(&line, plan, true).await?;
    let ready = Instant::now() - checking.get();
    check_databases(site, &server).await?;
    Ok(ready)
}

async fn check_databases(site: &Site, server: &Server) -> Result<()> {
    let options = format!("{SESSION} {}", if site.major >= 17 { SESSION_SINCE_17 } else { "" });
    let (host, port) = (server.layout.run.display().to_string(), pod::POSTGRES_PORT.to_string());
    let env = [("PGHOST", &*host), ("PGPORT", &*port), ("PGUSER", "postgres"), ("PGOPTIONS", &*options)];
    check(site, "psql", args!["-Xw", "--dbname=postgres", "-c", OPEN_ALL], &env).await?;
    check(site, "pg_amcheck", args!["--all", "--install-missing", "--jobs=2", "--no-password"], &env).await
}

async fn check(site: &Site, program: &str, options: Vec<String>, env: &[(&str, &str)]) -> Result<()> {
    let output = site.runner.run_with(program, options, "", env).await;
    let output = output.map_err(|status| anyhow!("cannot run {program}: {}", status.message()))?;
    if output.success {
        return Ok(());
    }
    let findings = output.stdout.lines().chain(output.stderr.lines()).map(str::trim).filter(|line| !line.is_empty());
    let findings: String = findings.take(4).collect::<Vec<_>>().join(" ").chars().take(600).collect();
    ensure!(!findings.is_empty(), "{program} was killed");
    bail!(Lasting(format!(
        "{program} failed: {findings}. If the drill of the next full backup fails alike, look for that in the cluster too"
    )))
}
