//! What the failover benchmark needs of a cluster, whoever manages it.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use howdah_chaos::namespace::Namespace;
use howdah_chaos::workload::Database;
use howdah_lab::api::{Kind, Object};
use howdah_lab::host::volumes::Mishap;
use howdah_lab::topology::Host;

/// An instance's pod, and where it runs.
#[derive(Clone, Debug)]
pub struct Instance {
    pub pod: String,
    pub node: Host,
}

#[derive(Clone, Debug)]
pub struct Roles {
    pub primary: Instance,
    pub standbys: Vec<Instance>,
}

/// A cluster with instances on every node.
pub trait Subject {
    fn namespace(&self) -> &Namespace;

    fn name(&self) -> &str;

    /// The label selector of its pods.
    fn selector(&self) -> String;

    /// Its longest periodic timer on the way to a failover. Faults are spread over this time.
    fn period(&self) -> Duration;

    /// The application's database, behind the Service that leads to the primary.
    async fn database(&self) -> Result<Database>;

    /// Waits until every instance streams and could win an election, and its pod is ready.
    async fn whole(&self) -> Result<Roles>;

    /// Asks for a switchover as a person would.
    async fn switch_over(&self, primary: &Instance, candidate: &Instance) -> Result<()>;

    async fn afflict(&self, _: &Instance, mishap: Mishap) -> Result<()> {
        bail!("{} is not measured with {mishap:?}", self.name())
    }

    /// The postmaster's process id on its node.
    async fn postmaster(&self, instance: &Instance) -> Result<u32>;

    /// The names and ids of the manager's own processes.
    async fn processes(&self, instance: &Instance) -> Result<Vec<(&'static str, u32)>>;
}

impl Roles {
    /// Fails unless all these pods are ready.
    pub async fn of_ready(namespace: &Namespace, primary: &str, standbys: &[String]) -> Result<Self> {
        let instance = async |name: &str| {
            let pod = namespace.api.get(Kind::POD, name).await?;
            ensure!(pod.is("Ready") && pod.text("/metadata/deletionTimestamp").is_empty(), "{name} is not ready");
            Ok(Instance { pod: name.to_owned(), node: pod.text("/spec/nodeName").parse()? })
        };
        let mut roles = Self { primary: instance(primary).await?, standbys: Vec::new() };
        for standby in standbys {
            roles.standbys.push(instance(standby).await?);
        }
        Ok(roles)
    }

    pub fn standby(&self) -> Result<&Instance> {
        self.standbys.first().context("there is no standby")
    }
}
