//! A run on the lab, where every fault can be caused.

use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use howdah_lab::api::{Kind, Object};
use howdah_lab::host::volumes::Mishap;
use howdah_lab::machine::Process;
use howdah_lab::process::Run;
use howdah_lab::progress::step;
use howdah_lab::topology::Host;
use howdah_lab::wait::until;
use rand::Rng;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::arena::Arena;
use super::fault::Fault;
use super::{Durability, Interrupts, Plan, by_api, storm};
use crate::cluster::{Cluster, PATIENCE_SECONDS, Record, pod_of};
use crate::diagnostics;
use crate::namespace::Namespace;

/// In milliseconds: from well below `failover.after` to above twice that, when a silent voter is removed.
const A_WHILE: Range<u64> = 1_000..8_000;

/// A healthy cluster with an instance on each node.
pub async fn create(namespace: &Namespace, durability: Durability) -> Result<Cluster> {
    let spec = json!({"storage": {"size": "1Gi"}, "durability": durability, "placement": {"nodes": "Required"}});
    let cluster = namespace.apply_cluster("shop", spec).await?;
    step("Create a cluster", cluster.wait_healthy()).await?;
    Ok(cluster)
}

/// Fails if there was any violation. A cluster that does not heal by itself is one.
pub async fn run(cluster: &Cluster, plan: &Plan, interrupts: &mut Interrupts) -> Result<()> {
    let subject = format!("{} cluster on the lab", cluster.resource().await?.text("/status/durability"));
    let file = format!("seed-{}", plan.seed);
    storm::run(&OnLab(cluster), &cluster.database("rw").await?, plan, &subject, &file, interrupts).await
}

pub(super) struct OnLab<'a>(pub &'a Cluster);

/// How long a fault lasts is part of the fault.
pub(super) async fn last(rng: &mut StdRng, millis: Range<u64>) {
    sleep(Duration::from_millis(rng.random_range(millis))).await;
}

impl Arena for OnLab<'_> {
    const AT_STANDBYS: f64 = 0.3;
    const MISFIRES: usize = 3;

    fn name(&self) -> &str {
        &self.0.name
    }

    fn namespace(&self) -> &str {
        &self.0.namespace.name
    }

    fn kubectl(&self) -> Run {
        self.0.namespace.kubectl()
    }

    async fn get(&self, kind: Kind, name: &str) -> Result<Value> {
        self.0.api().get(kind, name).await
    }

    /// Each fault undoes only what it did, since checking the whole lab takes seconds and both cores.
    async fn inflict(&self, fault: Fault, instance: &str, rng: &mut StdRng) -> Result<Option<String>> {
        let (cluster, lab, node) = (self.0, self.0.lab(), self.0.node_of(instance).await?);
        match fault {
            Fault::Switchover => return by_api::switch_over(self, rng).await,
            Fault::DeletePod => by_api::delete_pod(self, instance, PATIENCE_SECONDS).await?,
            Fault::EvictPod => by_api::evict_pod(self, instance, PATIENCE_SECONDS).await?,
            Fault::DeleteVolume => {
                cluster.api().delete(Kind::CLAIM, instance).await?;
                cluster.replace_pod(instance).await?;
            }
            Fault::Drain => {
                let drain = format!(
                    "drain {node} --pod-selector howdah.dev/instance={instance} --delete-emptydir-data --timeout 100s"
                );
                lab.kubectl().words(&drain).done().await?;
                last(rng, A_WHILE).await;
                lab.kubectl().words(&format!("uncordon {node}")).done().await?;
            }
            Fault::KillPostgres => self.kill(instance, "postgres", Process::Child).await?,
            Fault::KillAgent => self.kill(instance, "agent", Process::Child).await?,
            Fault::KillContainer => self.kill(instance, "postgres", Process::First).await?,
            Fault::FreezePostgres => {
                self.freeze_postgres(instance).await?;
                last(rng, A_WHILE).await;
                lab.thaw(node).await?;
            }
            Fault::FreezeNode => {
                lab.pause(node).await?;
                last(rng, A_WHILE).await;
                lab.thaw(node).await?;
            }
            Fault::PowerCut => self.power_cycle(node, rng, A_WHILE).await?,
            Fault::CutNode => {
                lab.cut(node).await?;
                last(rng, A_WHILE).await;
                lab.heal().await?;
            }
            Fault::CutFromPeers => {
                self.cut_from_peers(node).await?;
                last(rng, A_WHILE).await;
                lab.heal().await?;
            }
            Fault::Strand => {
                self.cut_from_peers(node).await?;
                last(rng, 500..1_500).await;
                lab.power_off(&[node]).await?;
                self.wait_for_other_primary(instance).await?;
                lab.power_on(&[node]).await?;
                lab.heal().await?;
            }
            Fault::CutOneWay => {
                let other = *node.others().collect::<Vec<_>>().choose(rng).context("there is no other host")?;
                let (from, to) = if rng.random() { (node, other) } else { (other, node) };
                lab.drop_packets(from, to).await?;
                last(rng, A_WHILE).await;
                lab.heal().await?;
                return Ok(Some(format!("from {from} to {to}")));
            }
            Fault::HangDisk | Fault::FillDisk => {
                // A primary gives up on a hung volume after 5 to 7 s, or after 20 s if no standby could do better.
                let (mishap, length) = if fault == Fault::HangDisk {
                    (Mishap::Hang, 3_000..30_000)
                } else {
                    (Mishap::Fill, 5_000..12_000)
                };
                lab.afflict(node, self.get(Kind::CLAIM, instance).await?.text("/spec/volumeName"), mishap).await?;
                last(rng, length).await;
                lab.thaw(node).await?;
            }
            Fault::StopApi => {
                lab.stop_api().await?;
                last(rng, A_WHILE).await;
                lab.start_api().await?;
                lab.settle().await?;
            }
            Fault::StopOperator => {
                lab.scale_operator(0).await?;
                self.kill(instance, "postgres", Process::Child).await?;
                last(rng, A_WHILE).await;
                lab.start_operator().await?;
            }
            Fault::Compound => self.compound(node, rng).await?,
            Fault::StrikeElection => return self.strike_election(node, rng).await.map(Some),
            Fault::StrikeRewind => return self.strike_rewind(instance, node, rng).await.map(Some),
        }
        Ok(None)
    }

    async fn end_faults(&self) -> Result<()> {
        let lab = self.0.lab();
        lab.start_api().await?;
        // `end_faults` would wait in vain for a node that is cordoned.
        lab.kubectl().arg("uncordon").args(Host::NODES.map(|node| node.to_string())).done().await?;
        lab.end_faults().await?;
        lab.start_operator().await
    }

    async fn wait_whole(&self) -> Result<Record> {
        self.0.wait_replicating().await
    }

    async fn save_diagnostics(&self) -> String {
        diagnostics::save(&self.0.namespace, "chaos").await
    }
}

impl OnLab<'_> {
    /// A pod's status names its containers a moment after they have started, so this may take a few tries.
    async fn kill(&self, instance: &str, container: &str, process: Process) -> Result<()> {
        until(&format!("a process to kill in {instance}"), 30, || self.0.kill(instance, container, process)).await
    }

    async fn freeze_postgres(&self, instance: &str) -> Result<()> {
        let pod = pod_of(instance);
        let freeze = || self.0.lab().freeze_postgres(self.namespace(), &pod);
        until(&format!("a postgres to freeze in {instance}"), 30, freeze).await
    }

    async fn power_cycle(&self, node: Host, rng: &mut StdRng, millis: Range<u64>) -> Result<()> {
        self.0.lab().power_off(&[node]).await?;
        last(rng, millis).await;
        self.0.lab().power_on(&[node]).await
    }

    async fn cut_from_peers(&self, node: Host) -> Result<()> {
        let links = Host::NODES.into_iter().filter(|peer| *peer != node).flat_map(|peer| [(node, peer), (peer, node)]);
        try_join_all(links.map(|(from, to)| self.0.lab().drop_packets(from, to))).await.map(drop)
    }

    async fn wait_for_other_primary(&self, instance: &str) -> Result<String> {
        until(&format!("a primary other than {instance}"), 60, || async {
            let record = self.record().await?;
            ensure!(record.leader()? != instance, "it still leads");
            Ok(record.leader()?.to_owned())
        })
        .await
    }

    async fn compound(&self, node: Host, rng: &mut StdRng) -> Result<()> {
        let voters = self.record().await?.voters;
        let strike_any = async |rng: &mut StdRng| {
            let container = if rng.random() { "postgres" } else { "agent" };
            if let Some(victim) = voters.choose(rng) {
                let _may_be_down_already = self.0.kill(&victim.instance, container, Process::Child).await;
            }
        };
        self.0.lab().cut(node).await?;
        last(rng, 2_000..3_500).await;
        strike_any(rng).await;
        last(rng, A_WHILE).await;
        self.0.lab().heal().await?;
        last(rng, 0..2_500).await;
        strike_any(rng).await;
        Ok(())
    }

    /// The election needs both standbys' positions, and a frozen one cannot give its own.
    async fn strike_election(&self, node: Host, rng: &mut StdRng) -> Result<String> {
        let (lab, before) = (self.0.lab(), self.record().await?);
        let standbys = before.standbys();
        let mut draw = || standbys.choose(rng).map(|standby| standby.instance.as_str()).context("there is no standby");
        let (frozen, victim) = (draw()?, draw()?);
        let frozen_node = self.0.node_of(frozen).await?;
        lab.cut(node).await?;
        self.freeze_postgres(frozen).await?;
        let opened = until("an election", 60, || async {
            let record = self.record().await?;
            ensure!(record.epoch > before.epoch, "the epoch is the same");
            Ok(record)
        })
        .await?;
        let blow = self.strike(victim, rng).await?;
        lab.thaw(frozen_node).await?;
        last(rng, 0..3_000).await;
        lab.heal().await?;
        Ok(format!(
            "{blow} {}",
            if opened.primary.is_none() { "during the election" } else { "just after the election" }
        ))
    }

    /// Clients still reach a primary that is cut from its peers, so it writes WAL that its successor lacks.
    async fn strike_rewind(&self, instance: &str, node: Host, rng: &mut StdRng) -> Result<String> {
        let lab = self.0.lab();
        self.cut_from_peers(node).await?;
        last(rng, 500..1_000).await;
        // With the API in reach, an Async primary would drop its standbys and go on.
        tokio::try_join!(lab.drop_packets(node, Host::CONTROL_PLANE), lab.drop_packets(Host::CONTROL_PLANE, node))?;
        let source = self.wait_for_other_primary(instance).await?;
        let (caught, ()) = tokio::try_join!(lab.catch_rewind(node), lab.heal())?;
        let rewind = caught.with_context(|| format!("no pg_rewind was seen on {instance}"))?;
        let blow = match rng.random_range(0..7) {
            0 => {
                lab.exec(node, &format!("kill -KILL {rewind}")).done().await?;
                "killed pg_rewind".to_owned()
            }
            1 => {
                self.kill(instance, "agent", Process::Child).await?;
                format!("killed the agent of {instance}")
            }
            2 | 3 => {
                self.power_cycle(node, rng, 0..2_000).await?;
                format!("powered off {instance}")
            }
            _ => format!("{}, the source,", self.strike(&source, rng).await?),
        };
        lab.thaw(node).await?;
        Ok(format!("{blow} while pg_rewind wrote"))
    }

    /// A brief second fault. Returns what it was.
    async fn strike(&self, instance: &str, rng: &mut StdRng) -> Result<String> {
        let (outcome, blow) = match rng.random_range(0..3) {
            0 => (self.kill(instance, "postgres", Process::Child).await, "killed postgres on"),
            1 => (self.kill(instance, "agent", Process::Child).await, "killed the agent of"),
            _ => (self.power_cycle(self.0.node_of(instance).await?, rng, 0..2_000).await, "powered off"),
        };
        outcome.map(|()| format!("{blow} {instance}"))
    }
}
