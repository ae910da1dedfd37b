//! Read-only queries, through the `psql` beside a PostgreSQL.

use anyhow::{Context, Result};
use howdah_contract::provision::MAX_NAME_BYTES;
use serde::de::DeserializeOwned;

use crate::kubectl::Kubectl;
use crate::program::Program;

/// These override a database's own settings. Its owner could otherwise have the superuser call a function of theirs.
const OPTIONS: &str = "-c search_path=pg_catalog -c role=none -c default_transaction_read_only=on \
    -c statement_timeout=20s -c lock_timeout=2s -c jit=off -c session_replication_role=replica \
    -c session_preload_libraries= -c default_transaction_isolation=read\\\\ committed";

pub fn ident(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

pub fn literal(text: &str) -> String {
    format!("E'{}'", text.replace('\\', "\\\\").replace('\'', "''"))
}

pub fn database_name(text: &str) -> Result<String, String> {
    let fits = (1..=MAX_NAME_BYTES).contains(&text.len());
    fits.then(|| text.to_owned()).ok_or_else(|| format!("must be a name of 1 to {MAX_NAME_BYTES} bytes"))
}

#[derive(Clone)]
pub struct Server {
    pub instance: String,
    pub psql: Program,
}

impl Server {
    pub fn in_pod(kubectl: &Kubectl, instance: &str) -> Self {
        Self { instance: instance.to_owned(), psql: kubectl.exec(instance, &["--stdin"]).args(["psql"]) }
    }

    pub fn briefly_in_pod(kubectl: &Kubectl, instance: &str) -> Self {
        let server = Self::in_pod(kubectl, instance);
        Self { psql: server.psql.within(kubectl.brief_deadline()), ..server }
    }

    /// `sql` must give one value of JSON.
    pub async fn ask<T: DeserializeOwned>(&self, database: &str, sql: &str) -> Result<T> {
        self.ask_with(OPTIONS, database, sql).await
    }

    /// The same in the database `postgres`, which no application owns, and with no setting overridden.
    pub async fn ask_plainly<T: DeserializeOwned>(&self, sql: &str) -> Result<T> {
        self.ask_with("", "postgres", sql).await
    }

    async fn ask_with<T: DeserializeOwned>(&self, options: &str, database: &str, sql: &str) -> Result<T> {
        let database = database.replace('\\', "\\\\").replace('\'', "\\'");
        let target = format!(
            "--dbname=dbname='{database}' application_name=kubectl-howdah client_encoding=UTF8 connect_timeout=5 \
             options='{options}'"
        );
        let flags = ["--no-psqlrc", "--no-password", "--quiet", "--no-align", "--tuples-only", "--set=ON_ERROR_STOP=1"];
        let answer = self.psql.clone().args(flags).args([target]).feed(sql).await?;
        serde_json::from_str(&answer).context("cannot read PostgreSQL's answer")
    }
}

pub const LONGEST_QUERY: usize = 200;

/// Up to the first string literal, which may be a password or someone's data.
pub fn excerpt(query: &str) -> String {
    let query = query.split_whitespace().collect::<Vec<_>>().join(" ");
    let is_parameter = |at: usize| query[at + 1..].starts_with(|c: char| c.is_ascii_digit());
    let ends = |(count, (at, c)): &(usize, (usize, char))| {
        *count == LONGEST_QUERY || *c == '\'' || *c == '$' && !is_parameter(*at)
    };
    query.char_indices().enumerate().find(ends).map_or(query.clone(), |(_, (at, _))| format!("{}...", &query[..at]))
}
