//! The faults of a chaos run.

use std::fmt;
use std::time::Duration;

use anyhow::Result;
use clap::ValueEnum;
use futures::future::try_join_all;
use rand::Rng;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use tokio::time::sleep;

use crate::api::{Kind, Object};
use crate::cluster::{Cluster, pod_of};
use crate::host::volumes::Mishap;
use crate::lab::Process;
use crate::topology::Host;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Fault {
    KillPostgres,
    KillAgent,
    /// The whole PostgreSQL container
    KillContainer,
    FreezePostgres,
    FreezeNode,
    /// Each node is a zone, so this loses a zone too
    PowerCut,
    /// From the other nodes, the API and the clients
    CutNode,
    /// From the other nodes only
    CutFromPeers,
    /// Cut from the other nodes and then powered off, so that its last writes reach no standby
    Strand,
    CutOneWay,
    HangDisk,
    FillDisk,
    StopApi,
    /// The operator is stopped, and then postgres is killed
    StopOperator,
    DeletePod,
    DeleteVolume,
    Drain,
    /// A second fault during an election, and a third while the old primary rejoins
    Compound,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().as_ref().map_or("", |value| value.get_name()))
    }
}

/// How long a fault lasts is part of the fault.
async fn last(rng: &mut StdRng, millis: std::ops::Range<u64>) {
    sleep(Duration::from_millis(rng.random_range(millis))).await;
}

impl Fault {
    /// Causes the fault, lets it last, and ends it.
    pub async fn inflict(self, cluster: &Cluster, instance: &str, rng: &mut StdRng) -> Result<()> {
        let (lab, node) = (cluster.lab(), cluster.node_of(instance).await?);
        let peers: Vec<Host> = Host::NODES.into_iter().filter(|peer| *peer != node).collect();
        let volume = cluster.api().get(Kind::CLAIM, instance).await?.text("/spec/volumeName").to_owned();
        let kill_postgres = || cluster.kill(instance, "postgres", Process::Child);
        let links = peers.iter().flat_map(|peer| [(node, *peer), (*peer, node)]);
        let cut_from_peers = || try_join_all(links.map(|(from, to)| lab.drop_packets(from, to)));
        let a_while = 1_000..12_000;
        match self {
            Self::KillPostgres => kill_postgres().await?,
            Self::KillAgent => cluster.kill(instance, "agent", Process::Child).await?,
            Self::KillContainer => cluster.kill(instance, "postgres", Process::First).await?,
            Self::FreezePostgres => {
                let frozen = lab.freeze_postgres(&cluster.namespace.name, &pod_of(instance)).await?;
                last(rng, a_while).await;
                lab.thaw_postgres(frozen).await;
            }
            Self::FreezeNode => {
                lab.pause(node).await?;
                last(rng, a_while).await;
            }
            Self::PowerCut => {
                lab.power_off(&[node]).await?;
                last(rng, a_while).await;
            }
            Self::CutNode => {
                lab.cut(node).await?;
                last(rng, a_while).await;
            }
            Self::CutFromPeers => {
                cut_from_peers().await?;
                last(rng, a_while).await;
            }
            Self::Strand => {
                cut_from_peers().await?;
                last(rng, 500..1_500).await;
                lab.power_off(&[node]).await?;
                last(rng, 12_000..15_000).await;
            }
            Self::CutOneWay => {
                let other = *[peers[0], peers[1], Host::CONTROL_PLANE].choose(rng).unwrap_or(&peers[0]);
                let (from, to) = if rng.random() { (node, other) } else { (other, node) };
                lab.drop_packets(from, to).await?;
                last(rng, a_while).await;
            }
            Self::HangDisk => {
                lab.afflict(node, &volume, Mishap::Hang).await?;
                last(rng, 5_000..35_000).await;
            }
            Self::FillDisk => {
                lab.afflict(node, &volume, Mishap::Fill).await?;
                last(rng, 5_000..20_000).await;
            }
            Self::StopApi => {
                lab.stop_api().await?;
                last(rng, a_while).await;
            }
            Self::StopOperator => {
                lab.scale_operator(0).await?;
                let killed = kill_postgres().await;
                last(rng, a_while).await;
                killed.and(lab.scale_operator(1).await)?;
            }
            Self::DeletePod => cluster.replace_pod(instance).await?,
            Self::DeleteVolume => {
                cluster.api().delete(Kind::CLAIM, instance).await?;
                cluster.replace_pod(instance).await?;
            }
            Self::Drain => {
                let drain = format!(
                    "drain {node} --pod-selector howdah.dev/instance={instance} --delete-emptydir-data --timeout 100s"
                );
                let drained = lab.kubectl().words(&drain).done().await;
                last(rng, a_while).await;
                drained.and(lab.kubectl().words(&format!("uncordon {node}")).done().await)?;
            }
            Self::Compound => {
                let voters = cluster.record().await?.voters;
                let strike_another = async |rng: &mut StdRng| {
                    let victim = voters.choose(rng).map_or(instance, |voter| &voter.instance);
                    let container = if rng.random() { "postgres" } else { "agent" };
                    let _may_be_down_already = cluster.kill(victim, container, Process::Child).await;
                };
                lab.cut(node).await?;
                last(rng, 2_000..3_500).await;
                strike_another(rng).await;
                last(rng, a_while).await;
                lab.heal().await?;
                last(rng, 0..2_500).await;
                strike_another(rng).await;
            }
        }
        if matches!(self, Self::KillPostgres | Self::KillContainer | Self::DeletePod | Self::DeleteVolume) {
            // Checking the lab takes both cores, and would lengthen the failover that is being timed.
            last(rng, 4_000..5_000).await;
        }
        lab.end_faults().await
    }
}
