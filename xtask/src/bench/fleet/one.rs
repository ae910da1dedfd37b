//! The operator and the agents of one real cluster, at rest.

use std::time::Duration;

use anyhow::{Result, ensure};
use howdah_chaos::namespace::Namespace;
use howdah_lab::machine::audit::OPERATOR_ACCOUNT;
use howdah_lab::machine::{Lab, OPERATOR_NAMESPACE, Process};
use howdah_lab::process::Run;
use howdah_lab::progress::step;
use serde_json::Value;
use tokio::time::sleep;

use super::count;
use crate::bench::howdah::Howdah;
use crate::bench::subject::Subject;
use crate::bench::verdict::{Findings, Target, Unit};
use crate::bench::{footprint, in_namespace};

/// The last pod's role label, and the events, follow `Healthy` by a moment.
const CALM: Duration = Duration::from_secs(5);

pub async fn measure(lab: &Lab, window: Duration, findings: &mut Findings) -> Result<()> {
    let namespace = Namespace::create(lab, "bench").await?;
    in_namespace(&namespace, at_rest(&namespace, window, findings)).await?;
    let saving = Run::new("bash").args(["-c", r#"set -o pipefail; docker save "$0" | gzip | wc --bytes"#]);
    let bytes: f64 = saving.arg(lab.installed_image().await?).output().await?.parse()?;
    findings.add("The image, compressed", Unit::Megabytes, vec![bytes / 1e6], Some(Target::Always(40.0)));
    Ok(())
}

async fn at_rest(namespace: &Namespace, window: Duration, findings: &mut Findings) -> Result<()> {
    let (lab, agents) = (&namespace.lab, format!("{}:shop", namespace.name));
    // Its memory should tell of no earlier work.
    lab.restart_operator().await?;
    let start = lab.audit_mark().await?;
    step("Create a cluster", async { Howdah::create(namespace, "shop", Value::Null).await?.whole().await }).await?;
    let creation = lab.writes_since(start).await?;
    for account in [OPERATOR_ACCOUNT, &agents] {
        ensure!(creation.iter().any(|it| it.account == account), "the audit log misses the writes of {account}");
    }
    let pod = lab.wait_for_leader().await?;
    let clusters = lab.leaders_metrics().await?.get("clusters");
    ensure!(clusters == Some(1.0), "the lab has other clusters than the benchmark's: delete them");
    let (node, pid) = lab.find_process(OPERATOR_NAMESPACE, &pod, "operator", Process::First).await?;
    sleep(CALM).await;

    let rest = lab.audit_mark().await?;
    let cost = step("Watch it at rest", footprint::watch(|line| lab.exec(node, line), "operator", pid, window)).await?;
    let (writes, restart) = (lab.writes_since(rest).await?, lab.audit_mark().await?);
    step("Restart the operator, and watch on", async {
        lab.restart_operator().await?;
        tokio::join!(lab.wait_for_leader(), sleep(window / 2)).0
    })
    .await?;
    let later_writes = lab.writes_since(restart).await?;

    findings.add("One real cluster: memory", Unit::Mebibytes, vec![cost.mebibytes], Some(Target::Always(20.0)));
    findings.add("One real cluster: CPU", Unit::Millicores, vec![cost.millicores], Some(Target::Always(1.0)));
    for (when, writes) in [("at rest", writes), ("after a restart", later_writes)] {
        for (who, account) in [("operator's", OPERATOR_ACCOUNT), ("agents'", &agents)] {
            count(findings, format!("One real cluster: {who} writes {when}"), &writes, |it| it.account == account);
        }
    }
    Ok(())
}
