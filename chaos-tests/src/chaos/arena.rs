//! What a run needs of the place where its cluster is.

use anyhow::{Context, Result};
use howdah_lab::api::{Kind, Object};
use howdah_lab::process::Run;
use rand::rngs::StdRng;
use serde_json::Value;

use super::fault::Fault;
use crate::cluster::{Record, pod_of};

pub(super) trait Arena {
    /// The share of faults that are aimed at a standby.
    const AT_STANDBYS: f64;
    /// The run goes on after this many faults that could not be carried out, if the cluster heals.
    const MISFIRES: usize;

    fn name(&self) -> &str;
    fn namespace(&self) -> &str;
    /// For the cluster's namespace.
    fn kubectl(&self) -> Run;
    async fn get(&self, kind: Kind, name: &str) -> Result<Value>;

    /// Causes a fault, lets it last, and ends it. Returns what it chose or saw on the way, if anything.
    async fn inflict(&self, fault: Fault, instance: &str, rng: &mut StdRng) -> Result<Option<String>>;
    /// Ends whatever an unfinished `inflict` may have left in force.
    async fn end_faults(&self) -> Result<()>;
    /// Waits until every instance votes, and every standby streams.
    async fn wait_whole(&self) -> Result<Record>;
    /// Returns a line that says where they are.
    async fn save_diagnostics(&self) -> String;

    async fn record(&self) -> Result<Record> {
        let map = self.get(Kind::CONFIG_MAP, &format!("{}-leadership", self.name())).await?;
        serde_json::from_str(map.text("/data/record")).context("cannot read the record")
    }

    /// Runs a program in an instance's PostgreSQL container.
    fn exec(&self, instance: &str) -> Run {
        self.kubectl().args(["exec", "--stdin", &pod_of(instance), "--container", "postgres", "--"])
    }

    /// Runs SQL as the superuser. Columns come back separated by `|`.
    async fn psql(&self, instance: &str, database: &str, sql: &str) -> Result<String> {
        let psql = "psql --no-psqlrc --quiet --no-align --tuples-only --set ON_ERROR_STOP=1 --dbname";
        self.exec(instance).words(psql).arg(database).input(format!("SET statement_timeout = 0;\n{sql}")).output().await
    }

    async fn psql_on_primary(&self, database: &str, sql: &str) -> Result<String> {
        self.psql(self.record().await?.leader()?, database, sql).await
    }
}
