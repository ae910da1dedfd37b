//! `./dev demo`.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use howdah_chaos::cluster::{Cluster, PATIENCE_SECONDS, Record, pod_of};
use howdah_chaos::diagnostics;
use howdah_chaos::namespace::{Namespace, minimal_manifest};
use howdah_chaos::workload::Style;
use howdah_lab::api::Object;
use howdah_lab::machine::Build;
use howdah_lab::machine::images::Image;
use howdah_lab::moment::Moment;
use howdah_lab::progress::step;
use howdah_lab::wait::{stretched, while_progressing};

use crate::bench::drivers::applications::{self, Applications, DRIVERS};
use crate::bench::trial::longest_gap;

pub async fn run() -> Result<()> {
    let lab = super::up_for_demo(Build::OnMachine).await?;
    tokio::try_join!(Namespace::remove_all(&lab), lab.provide(Image::Drivers))?;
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
    let start = async {
        let beside = cluster.node_of(&record.standbys().first().context("there is no standby")?.instance).await?;
        tokio::try_join!(applications::install_sources(&cluster.namespace), database.query(applications::TABLE))?;
        Applications::start(&cluster.namespace, beside, &DRIVERS[..1], &[""]).await
    };
    let application = step("Start an application with psycopg's pool, and no timeouts", start).await?;
    step(&format!("Cut the power of {node}, where the primary {old} runs"), lab.power_off(&[node])).await?;
    let struck = Moment::now();
    let ledger = step("Wait until writes are acknowledged again", writer.stop()).await?;
    let back = application.logs_once_back(struck, struck.after(stretched(Duration::from_secs(60))));
    let log = step("Wait until the application is back", back).await?.pop().context("it has no log")?;
    let back = log.all_commit_after(struck).context("the application still waits for the lost primary")?;
    let stopped = longest_gap(&ledger.history, struck)?.start;
    let stored = database.query_patiently("SELECT key FROM orders").await?;
    let lost = ledger.lost().await?.len() + log.lost(&stored.lines().collect());
    application.stop().await?;
    println!(
        "
  New primary                {}
  Outage, a new connection   {:.2} s
  Outage, the application    {:.2} s
  Commits acknowledged       {}
  Acknowledged commits lost  {lost}
",
        cluster.record().await?.leader()?,
        ledger.history.outage().as_secs_f64(),
        back.since(stopped).as_secs_f64(),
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
