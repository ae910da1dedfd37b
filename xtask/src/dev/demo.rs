//! `./dev demo`.

use anyhow::{Context, Result, ensure};
use howdah_chaos::cluster::{Cluster, PATIENCE_SECONDS, Record, pod_of};
use howdah_chaos::diagnostics;
use howdah_chaos::namespace::{Namespace, minimal_manifest};
use howdah_chaos::workload::Style;
use howdah_lab::api::Object;
use howdah_lab::machine::Build;
use howdah_lab::progress::step;
use howdah_lab::wait::while_progressing;

pub async fn run() -> Result<()> {
    let lab = super::up_for_demo(Build::OnMachine).await?;
    Namespace::remove_all(&lab).await?;
    let namespace = Namespace::create(&lab, "demo").await?;
    println!("\nThe whole manifest:\n");
    minimal_manifest()?.lines().for_each(|line| println!("  {line}"));
    println!();
    let cluster = namespace.apply_minimal().await?;
    if let Err(error) = show_failover(&cluster).await {
        return Err(error).context(diagnostics::save(&namespace, "demo").await);
    }

    let (name, pod) = (&namespace.name, pod_of(cluster.record().await?.leader()?));
    println!(
        "The cluster is still running. To connect to it:

  eval \"$(./dev env)\"
  kubectl -n {name} exec -it {pod} -c postgres -- psql

An application in the cluster takes the key `uri` of the Secret {secret}. `./dev down` removes the lab.",
        secret = cluster.named("app"),
    );
    Ok(())
}

async fn show_failover(cluster: &Cluster) -> Result<()> {
    let lab = cluster.lab();
    step("Wait until the cluster takes writes", follow(cluster, "Ready")).await?;
    let record = step("Wait until its standbys stream", wait_healthy(cluster)).await?;
    show_instances(cluster).await?;

    let (old, database) = (record.leader()?, cluster.database("rw").await?);
    let node = cluster.node_of(old).await?;
    let writer =
        step(&format!("Start writing through {}", cluster.named("rw")), database.start_writing(Style::Reconnecting))
            .await?;
    step(&format!("Cut the power of {node}, where the primary {old} runs"), lab.power_off(&[node])).await?;
    let ledger = step("Wait until writes are acknowledged again", writer.stop()).await?;
    let lost = ledger.lost().await?.len();
    println!(
        "
  New primary                {}
  Outage                     {:.2} s
  Commits acknowledged       {}
  Acknowledged commits lost  {lost}
",
        cluster.record().await?.leader()?,
        ledger.history.outage().as_secs_f64(),
        ledger.history.acknowledged(),
    );
    ensure!(lost == 0, "acknowledged commits were lost");

    step(&format!("Power {node} on"), lab.power_on(&[node])).await?;
    step(&format!("Wait until {old} has rejoined as a standby"), wait_healthy(cluster)).await?;
    step("Check that every instance has the same rows", cluster.ensure_instances_agree(&ledger.query())).await?;
    show_instances(cluster).await
}

/// Waits for a condition for as long as the cluster has news, which on a slow machine may be long.
async fn follow(cluster: &Cluster, condition: &str) -> Result<()> {
    while_progressing(&format!("the cluster to be {condition}"), PATIENCE_SECONDS, || async {
        let resource = cluster.resource().await?;
        let message = resource.condition(condition).map_or("The operator has yet to report.", |it| it.text("/message"));
        let phases = resource
            .items("/status/instances")
            .iter()
            .map(|it| format!("{} is {}", it.text("/name"), it.text("/phase")));
        ensure!(resource.is(condition), "{message} ({})", phases.collect::<Vec<_>>().join(", "));
        Ok(())
    })
    .await
}

async fn wait_healthy(cluster: &Cluster) -> Result<Record> {
    follow(cluster, "Healthy").await?;
    cluster.wait_healthy().await
}

async fn show_instances(cluster: &Cluster) -> Result<()> {
    let record = cluster.record().await?;
    println!();
    let mut instances: Vec<_> = record.voters.iter().map(|voter| &voter.instance).collect();
    instances.sort();
    for instance in instances {
        let role = if instance == record.leader()? { "primary" } else { "standby" };
        println!("  {instance}  {role}  on {}", cluster.node_of(instance).await?);
    }
    println!();
    Ok(())
}
