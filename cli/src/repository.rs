//! `test-repository`.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use howdah_contract::pod::AGENT_PROGRAM;
use howdah_contract::repository::{StoreFinding, StoreResult};
use howdah_crds::names;
use serde_json::json;

use crate::backup::ensure_repository;
use crate::kubectl::Kubectl;
use crate::output::{Format, table};
use crate::subject;

/// It makes some 3,000 requests.
const DEADLINE: Duration = Duration::from_mins(15);

#[derive(clap::Args)]
pub struct TestRepository {
    #[command(flatten)]
    subject: subject::Cluster,
}

impl TestRepository {
    pub async fn run(&self, kubectl: &Kubectl, format: Format) -> Result<()> {
        let snapshot = self.subject.find(kubectl).await?;
        ensure_repository(&snapshot)?;
        // The primary's agent needs its memory for archiving.
        let mut running =
            snapshot.working_standbys().into_iter().chain(snapshot.instances()).filter(|it| snapshot.runs(it));
        let instance = running.next().with_context(|| format!("no instance of {} runs.", snapshot.name))?;
        let exec = kubectl.command(["exec", &names::pod(instance), "--container=agent", "--"]);
        let printed = exec.args([AGENT_PROGRAM, "test-repository"]).within(DEADLINE).output().await?;
        let findings: Vec<StoreFinding> = serde_json::from_str(printed.lines().last().unwrap_or_default())?;
        let row =
            |finding: &StoreFinding| [finding.check.clone(), format!("{:?}", finding.result), finding.detail.clone()];
        let text = table(["CHECK", "RESULT", "DETAIL"], findings.iter().map(row).collect::<Vec<_>>());
        format.show(&json!({"cluster": snapshot.name, "instance": instance, "findings": findings}), text)?;
        let is_fit = findings.iter().all(|finding| finding.result != StoreResult::Failed);
        ensure!(is_fit, "the repository of {} is not fit for backups as it is.", snapshot.name);
        Ok(())
    }
}
