//! Finds whether a PostgresRestore can reach its target, before anything is touched.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use howdah_archive::IncarnationId;
use howdah_contract::repository::Goal;
use howdah_crds::restore::{PostgresRestoreStatus, RestorePhase, RestorePlan};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::plane::persistently;
use super::{GaveUp, Job};
use crate::problem::is_lasting;
use crate::restore;

const FAILOVER: Duration = Duration::from_secs(15);

pub(super) async fn run(job: &Job, name: &str, goal: &Goal, incarnation: &str) -> Result<()> {
    let checking = PostgresRestoreStatus { phase: RestorePhase::Checking, ..PostgresRestoreStatus::default() };
    report(job, name, checking.clone()).await?;
    let unflushed = flush(job).await.err();
    let caveat = unflushed.map(|error| format!("The cluster's last commits may not be in the repository: {error:#}"));
    caveat.iter().for_each(|caveat| tracing::warn!("{caveat}"));
    match plan(job, goal, incarnation).await {
        Ok(plan) => {
            let plan = Some(RestorePlan { caveat: caveat.clone(), ..plan });
            report(job, name, PostgresRestoreStatus { plan, message: caveat, ..checking }).await
        }
        Err(error) if is_lasting(&error) => {
            let reason = format!("spec.target cannot be reached: {error:#}");
            let sentences = [reason.trim_end_matches('.'), "Nothing was changed"];
            let message = sentences.into_iter().chain(caveat.as_deref()).collect::<Vec<_>>().join(". ") + ".";
            let (phase, finished) = (RestorePhase::Failed, Some(Time(jiff::Timestamp::now())));
            report(job, name, PostgresRestoreStatus { phase, message: Some(message.clone()), finished, ..checking })
                .await?;
            bail!(GaveUp(message))
        }
        Err(error) => {
            let why = Some(format!("{error:#}"));
            report(job, name, PostgresRestoreStatus { message: why.clone(), last_error: why, ..checking }).await?;
            Err(error)
        }
    }
}

async fn report(job: &Job, name: &str, status: PostgresRestoreStatus) -> Result<()> {
    persistently(|| job.plane.report_restore(name, &status)).await
}

/// Has a live source archive all that it has committed, so that a target of seconds ago can be reached.
async fn flush(job: &Job) -> Result<()> {
    job.agents().await?.incarnation().context("none of its instances answers")?;
    job.flush(FAILOVER).await
}

async fn plan(job: &Job, goal: &Goal, head: &str) -> Result<RestorePlan> {
    let head: IncarnationId = head.parse()?;
    let plan = job.repository().await?.plan(&restore::goal(goal, None)?, Some(&head)).await?;
    Ok(RestorePlan {
        incarnation: plan.incarnation.id.to_string(),
        backup: plan.backup().id.to_string(),
        postgres_version: plan.incarnation.major.try_into()?,
        needed_bytes: restore::needed_bytes(&restore::fitting(plan, 0)).try_into()?,
        caveat: None,
    })
}
