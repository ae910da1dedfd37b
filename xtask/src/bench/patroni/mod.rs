//! Patroni, which the failover benchmark measures beside Howdah.

mod manifest;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use howdah_chaos::cluster::PATIENCE_SECONDS;
use howdah_chaos::namespace::Namespace;
use howdah_chaos::workload::{Database, Login};
use howdah_lab::api::{self, Kind, Object};
use howdah_lab::machine::{Cache, Process};
use howdah_lab::process::Run;
use howdah_lab::wait::until;
use k8s_openapi::api::core::v1::Endpoints;
use kube::ResourceExt;
use serde_json::Value;

use self::manifest::{CONFIG_FILE, CONTAINER, SCOPE_LABEL};
use super::subject::{Instance, Roles, Subject};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Timers {
    Default,
    /// Patroni raises any lower value to these.
    Fastest,
}

impl Timers {
    /// `ttl`, `loop_wait` and `retry_timeout`.
    fn seconds(self) -> (u64, u64, u64) {
        match self {
            Self::Default => (30, 10, 10),
            Self::Fastest => (20, 1, 3),
        }
    }

    fn cluster(self) -> &'static str {
        match self {
            Self::Default => "patroni-default",
            Self::Fastest => "patroni-fastest",
        }
    }
}

pub struct Patroni {
    namespace: Namespace,
    timers: Timers,
    login: Login,
    /// Patroni keeps its state in their annotations.
    endpoints: kube::Api<Endpoints>,
}

impl Patroni {
    pub async fn create(namespace: &Namespace, timers: Timers) -> Result<Self> {
        let (manifest, login) = manifest::render(&namespace.name, timers)?;
        namespace.apply(&manifest).await?;
        let endpoints = kube::Api::namespaced(api::client(&Cache::locate()?.kubeconfig()).await?, &namespace.name);
        let patroni = Self { namespace: namespace.clone(), timers, login, endpoints };
        let Login { user, password, database, .. } = &patroni.login;
        let sql = format!("CREATE ROLE {user} LOGIN PASSWORD '{password}'; CREATE DATABASE {database} OWNER {user};");
        patroni.psql(&patroni.whole().await?.primary.pod, &sql).await?;
        Ok(patroni)
    }

    fn exec(&self, pod: &str) -> Run {
        self.namespace.kubectl().args(["exec", "--stdin", pod, "--"])
    }

    async fn psql(&self, pod: &str, sql: &str) -> Result<String> {
        let psql = "psql --host /tmp --no-psqlrc --quiet --no-align --tuples-only --set ON_ERROR_STOP=1";
        self.exec(pod).words(psql).input(sql).output().await
    }

    async fn pid(&self, instance: &Instance, process: Process) -> Result<u32> {
        Ok(self.namespace.lab.find_process(&self.namespace.name, &instance.pod, CONTAINER, process).await?.1)
    }

    /// The leader and the standbys that it counts in its quorum, once there are two.
    async fn quorum(&self) -> Result<(String, Vec<String>)> {
        let sync = api::call(self.endpoints.get(&format!("{}-sync", self.name()))).await?;
        let state = |key: &str| sync.annotations().get(key).with_context(|| format!("the sync state has no {key}"));
        let standbys: Vec<_> = state("sync_standby")?.split(',').map(str::to_owned).collect();
        ensure!(standbys.len() == 2 && state("quorum")? == "1", "the sync state is {:?}", sync.annotations());
        Ok((state("leader")?.clone(), standbys))
    }
}

impl Subject for Patroni {
    fn namespace(&self) -> &Namespace {
        &self.namespace
    }

    fn name(&self) -> &str {
        self.timers.cluster()
    }

    fn selector(&self) -> String {
        format!("{SCOPE_LABEL}={}", self.name())
    }

    fn period(&self) -> Duration {
        let (_, loop_wait, _) = self.timers.seconds();
        Duration::from_secs(loop_wait)
    }

    async fn database(&self) -> Result<Database> {
        Ok(Database::new(&self.namespace.lab, self.login.clone()))
    }

    async fn whole(&self) -> Result<Roles> {
        until(&format!("every instance of {} to join", self.name()), PATIENCE_SECONDS, || async {
            let (leader, standbys) = self.quorum().await?;
            for standby in &standbys {
                let pod = self.namespace.api.get(Kind::POD, standby).await?;
                let status: Value = serde_json::from_str(pod.text("/metadata/annotations/status"))?;
                ensure!(status["replication_state"] == "streaming", "{standby} says {status}");
            }
            let roles = Roles::of_ready(&self.namespace, &leader, &standbys).await?;
            let query = "SELECT count(*) FROM pg_stat_replication WHERE state = 'streaming' AND sync_state = 'quorum'";
            ensure!(self.psql(&leader, query).await? == "2", "{leader} does not count both standbys");
            Ok(roles)
        })
        .await
    }

    async fn switch_over(&self, primary: &Instance, candidate: &Instance) -> Result<()> {
        let request = self.exec(&primary.pod).words(&format!("patronictl --config-file {CONFIG_FILE} switchover"));
        let said = request.args(["--force", "--leader", &primary.pod, "--candidate", &candidate.pod]).output().await?;
        ensure!(said.contains("Successfully switched over"), "patronictl said: {said}");
        Ok(())
    }

    /// Patroni detaches it, so its parent is the container's first process.
    async fn postmaster(&self, instance: &Instance) -> Result<u32> {
        let find = format!("pgrep --oldest --parent {} --exact postgres", self.pid(instance, Process::First).await?);
        Ok(self.namespace.lab.exec(instance.node, &find).output().await?.parse()?)
    }

    async fn processes(&self, instance: &Instance) -> Result<Vec<(&'static str, u32)>> {
        Ok(vec![("patroni", self.pid(instance, Process::Child).await?)])
    }
}
