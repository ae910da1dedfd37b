//! The programs that a load runs beside the primary.

use std::time::Duration;

use crate::kubectl::Kubectl;
use crate::program::Program;
use crate::remote;

/// For what waits for a checkpoint or a standby, but never for the data.
pub const PATIENCE: Duration = Duration::from_mins(10);
/// Of the sessions that do the loading.
pub const APPLICATION: &str = "kubectl howdah load";
const PSQL: &str = "psql --no-psqlrc --no-password --quiet --no-align --tuples-only --set=ON_ERROR_STOP=1";

/// No setting of the cluster, a database or a role may hinder a load, and nothing of a dump is logged.
const OPTIONS: &str = "-c role=none -c default_transaction_read_only=off -c statement_timeout=0 -c lock_timeout=0 \
    -c idle_in_transaction_session_timeout=0 -c default_transaction_isolation=read\\ committed -c temp_file_limit=-1 \
    -c session_preload_libraries= -c lc_messages=C -c client_min_messages=error -c log_statement=none \
    -c log_min_duration_statement=-1 -c log_min_duration_sample=-1 -c log_transaction_sample_rate=0 \
    -c log_min_error_statement=panic -c pg_stat_statements.track=none -c pgaudit.log=none";

#[derive(Clone)]
pub struct Pod {
    exec: Program,
    options: String,
}

impl Pod {
    pub fn new(kubectl: &Kubectl, instance: &str, major: u32) -> Self {
        let timeout = if major >= 17 { "-c transaction_timeout=0" } else { "" };
        Self { exec: kubectl.exec(instance, &["--stdin"]).within(PATIENCE), options: format!("{OPTIONS} {timeout}") }
    }

    fn shell(&self, exec: Program, options: &str, variables: &[&str], script: &str) -> Program {
        let (options, psql) = (format!("PGOPTIONS={} {options}", self.options), format!("PSQL={PSQL}"));
        exec.args(["env", &options, &psql, "PGCLIENTENCODING=UTF8"]).args(variables).args(["sh", "-c", script, "sh"])
    }

    /// A shell script that works on the catalogs. `$PSQL` reaches the database `postgres`.
    pub fn in_charge(&self, script: &str) -> Program {
        // A session whose client has vanished gives up the lock.
        let options = "-c search_path=pg_catalog -c session_replication_role=replica -c synchronous_commit=on \
            -c idle_session_timeout=5min";
        self.shell(self.exec.clone(), options, &["PGDATABASE=postgres", "PGAPPNAME=kubectl-howdah"], script)
    }

    /// One that is given the dump, through [`remote::exchange`]. A draft's commits are waited for as it is put in place.
    pub fn at_work(&self, database: &str, is_draft: bool, script: &str) -> Program {
        let commit = if is_draft { "off" } else { "on" };
        let options = format!("-c idle_session_timeout=0 -c synchronous_commit={commit}");
        let (database, application) = (format!("PGDATABASE={database}"), format!("PGAPPNAME={APPLICATION}"));
        self.shell(remote::watched(self.exec.clone()), &options, &[&database, &application], script)
    }
}
