//! The operator with many clusters, on an API server of its own.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use howdah_lab::api::{Kind, Object};
use howdah_lab::machine::audit::Request;
use howdah_lab::machine::{LoneApi, LoneOperator, checkout};
use howdah_lab::process::Run;
use howdah_lab::progress::step;
use howdah_lab::wait::until;
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::stage::{self, Stage};
use super::{Plan, count};
use crate::bench::footprint::{self, Cost};
use crate::bench::verdict::{Findings, Target, Unit};

const CREATED_AT_ONCE: usize = 8;
const EDITS: u16 = 10;
/// With no request for so long, the last pass is over.
const CALM: Duration = Duration::from_secs(3);
const PATIENCE: Duration = Duration::from_secs(300);

pub async fn measure(plan: &Plan, findings: &mut Findings) -> Result<()> {
    let lone = step("Start an API server", LoneApi::start()).await?;
    lone.install(&std::fs::read_to_string(checkout().join("deploy/howdah.yaml"))?).await?;
    let costs = at_each_size(&lone, plan, findings).await.with_context(|| lone.operators_last_words())?;
    if let [(few, small), .., (many, large)] = costs[..] {
        let in_step = Some(Target::Always(100.0 * f64::from(many) / f64::from(few)));
        for (what, of) in [("memory", (|it| it.mebibytes) as fn(Cost) -> f64), ("CPU", |it| it.millicores)] {
            let name = format!("{many} clusters against {few}: {what}");
            findings.add(name, Unit::Percent, vec![100.0 * of(large) / of(small)], in_step);
        }
    }
    Ok(())
}

async fn at_each_size(lone: &LoneApi, plan: &Plan, findings: &mut Findings) -> Result<Vec<(u16, Cost)>> {
    let stage = Stage::set(&lone.api, plan.sizes.last().copied().unwrap_or(0)).await?;
    let (mut operator, mut present, mut costs) = (lone.run_operator(&plan.program).await?, 0, Vec::new());
    for &size in &plan.sizes {
        let name = |what: &str| format!("{size} clusters: {what}");
        let start = lone.audit_mark()?;
        let creations = stream::iter(present..size).map(|number| stage.add_cluster(number));
        step(&format!("Grow to {size} clusters"), creations.buffer_unordered(CREATED_AT_ONCE).try_collect::<()>())
            .await?;
        let creation = lone.requests_since(start)?;
        let is_logged = creation.iter().any(Request::is_read) && creation.iter().any(Request::is_write);
        ensure!(is_logged, "the audit log misses the operator's requests");
        present = size;

        let edits = stream::iter(0..EDITS).then(|edit| time_edit(lone, edit * size / EDITS, format!("{size}-{edit}")));
        let edits = step("Edit some", edits.try_collect()).await?;
        wait_for_calm(lone).await?;
        let rest = lone.audit_mark()?;
        let cost = step("Watch them at rest", footprint::watch(Run::line, "operator", operator.pid()?, plan.window));
        let (cost, at_rest, restart) = (cost.await?, lone.requests_since(rest)?, lone.audit_mark()?);

        let mut restarts = Vec::new();
        for _ in 0..plan.restarts {
            operator.stop().await?;
            stage.agents.forget_calls();
            let began = Instant::now();
            operator = lone.run_operator(&plan.program).await?;
            step("Restart the operator", wait_for_checks(&operator, &stage, size)).await?;
            restarts.push(began.elapsed().as_secs_f64());
        }
        let again = footprint::watch(Run::line, "operator", operator.pid()?, plan.window);
        let again = step("Watch the new one at rest", again).await?;
        stage.ensure_healthy(size).await?;

        // Timers that were set while the fleet was smaller are still running out.
        findings.add(name("CPU just after growing"), Unit::Millicores, vec![cost.millicores], None);
        let cost = Cost { mebibytes: cost.mebibytes.max(again.mebibytes), ..again };
        findings.add(name("memory"), Unit::Mebibytes, vec![cost.mebibytes], Some(Target::Always(150.0)));
        findings.add(name("CPU"), Unit::Millicores, vec![cost.millicores], Some(Target::Always(10.0)));
        count(findings, name("reads at rest"), &at_rest, Request::is_read);
        count(findings, name("writes at rest"), &at_rest, Request::is_write);
        count(findings, name("writes after a restart"), &lone.requests_since(restart)?, Request::is_write);
        findings.add(name("an edit is acted on"), Unit::Seconds, edits, Some(Target::Always(1.0)));
        findings.add(name("a new operator has checked all"), Unit::Seconds, restarts, Some(Target::Always(30.0)));
        costs.push((size, cost));
    }
    Ok(costs)
}

/// From sending an edit of the spec until the Service that it concerns has changed.
async fn time_edit(lone: &LoneApi, number: u16, value: String) -> Result<f64> {
    let (namespace, name) = stage::place(number);
    let (api, service, began) = (lone.api.within(&namespace), format!("{name}-ro"), Instant::now());
    api.patch(Kind::CLUSTER, &name, json!({"spec": {"services": {"ro": {"annotations": {"edit": value}}}}})).await?;
    let polling = async {
        while api.get(Kind::SERVICE, &service).await?.text("/metadata/annotations/edit") != value {
            sleep(Duration::from_millis(10)).await;
        }
        Ok(began.elapsed().as_secs_f64())
    };
    timeout(PATIENCE, polling).await.with_context(|| format!("{service} was never changed"))?
}

/// An operator that never falls silent is measured all the same.
async fn wait_for_calm(lone: &LoneApi) -> Result<()> {
    for _ in 0..10 {
        let mark = lone.audit_mark()?;
        sleep(CALM).await;
        if !lone.requests_since(mark)?.iter().any(|it| it.is_read() || it.is_write()) {
            break;
        }
    }
    Ok(())
}

/// The operator's own word is not enough: every agent must have been asked.
async fn wait_for_checks(operator: &LoneOperator, stage: &Stage, size: u16) -> Result<()> {
    until("every cluster to be checked", PATIENCE.as_secs(), || async {
        let asked = stage.agents.asked();
        ensure!(asked == usize::from(size) * stage::INSTANCES.len(), "{asked} agents have been asked");
        operator.metrics().await?.ensure_all_checked()
    })
    .await
}
