//! A PostgreSQL that is not of this cluster, as a `connectionSecret` describes it.

mod uri;
mod verdict;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use self::uri::Options;
use crate::postgres::{DEADLINE, args, conf};
use crate::problem::BadSpec;
use crate::runner::client::Runner;
use crate::{SecretSource, files};

pub use self::verdict::{Silence, judge};

const SERVICE: &str = "remote";
const PASSWORD_FILE: &str = "pgpass";
/// The Secret's key for each of libpq's options that names a file.
const FILES: [(&str, &str); 3] = [("ca.crt", "sslrootcert"), ("tls.crt", "sslcert"), ("tls.key", "sslkey")];
const QUERY_DEADLINE: Duration = Duration::from_secs(120);

/// It has no `Debug`, so that it cannot be logged.
pub struct Remote {
    folder: PathBuf,
    service_file: String,
    /// All but the password and the database.
    options: BTreeMap<String, String>,
    password: String,
    /// The one that the URI names.
    database: String,
}

impl Remote {
    /// Writes the Secret's files into `folder`. `field` is where the spec names it.
    pub async fn open(folder: PathBuf, field: &str, name: &str, secrets: &dyn SecretSource) -> Result<Self> {
        let data = timeout(DEADLINE, secrets.secret(name)).await.map_err(Into::into).flatten();
        let data = data.with_context(|| format!("cannot read Secret {name}"))?.unwrap_or_default();
        let missing = || BadSpec(format!("{field}: there is no Secret {name} with the key uri. Create it"));
        let options = Options::of_uri(&String::from_utf8_lossy(data.get("uri").ok_or_else(missing)?));
        let mut options = options.map_err(|flaw| BadSpec(format!("{field}: the uri in {name} {flaw}")))?.0;
        let [password, database] = ["password", "dbname"].map(|name| options.remove(name).unwrap_or_default());
        std::fs::create_dir_all(&folder)?;
        let write = |name: &str, contents: &[u8]| {
            files::replace(&folder.join(name), contents).map(|()| folder.join(name).display().to_string())
        };
        for (key, option) in FILES {
            if let Some(contents) = data.get(key).filter(|contents| !contents.is_empty()) {
                options.insert(option.to_owned(), write(key, contents)?);
            }
        }
        if options.contains_key("sslrootcert") {
            options.entry("sslmode".to_owned()).or_insert_with(|| "verify-full".to_owned());
        }
        let entry = format!("*:*:*:*:{}\n", password.replace('\\', "\\\\").replace(':', "\\:"));
        options.insert("passfile".to_owned(), write(PASSWORD_FILE, entry.as_bytes())?);
        let lines: String = options.iter().map(|(name, value)| format!("{name}={value}\n")).collect();
        let service_file = write("service.conf", format!("[{SERVICE}]\n{lines}").as_bytes())?;
        Ok(Self { folder, service_file, options, password, database })
    }

    pub fn password(&self) -> &str {
        &self.password
    }

    /// With which PostgreSQL's programs connect to this database.
    pub fn environment<'a>(&'a self, database: &'a str) -> Vec<(&'a str, &'a str)> {
        vec![
            ("PGSERVICEFILE", self.service_file.as_str()),
            ("PGSERVICE", SERVICE),
            ("PGDATABASE", database),
            ("PGPASSWORD", self.password.as_str()),
        ]
    }

    /// It holds no password. A server that falls silent is given up within seconds, since it may have a successor.
    pub fn conninfo(&self) -> String {
        let own = [("dbname", self.database.clone()), ("tcp_user_timeout", "10000".to_owned())];
        conf::pairs(self.options.iter().map(|(name, value)| (name.as_str(), value.clone())).chain(own))
    }

    /// The query gives one value, in JSON.
    pub async fn ask<T: DeserializeOwned>(&self, runner: &Runner, query: &str) -> Result<T> {
        let answer =
            self.psql(runner, args!["-c", "SET search_path = pg_catalog; SET client_encoding = 'UTF8'", "-c", query]);
        // The parser's error may quote a verifier.
        serde_json::from_str(&answer.await?).ok().context("the source does not answer as PostgreSQL 10 or later does")
    }

    /// Of the replication protocol. Its one row comes with `|` between the columns.
    pub async fn command(&self, runner: &Runner, command: &str) -> Result<String> {
        self.psql(runner, args!["--dbname", "replication=true tcp_user_timeout=10000", "-c", command]).await
    }

    /// The answer goes by way of a file, since the runner keeps only the end of a long one.
    async fn psql(&self, runner: &Runner, more: Vec<String>) -> Result<String> {
        let file = self.folder.join(format!("answer-{:016x}", rand::random::<u64>()));
        let mut options = args!["--no-password", "-XAtq", "-v", "ON_ERROR_STOP=1", "--output", file.display()];
        options.extend(more);
        let output =
            timeout(QUERY_DEADLINE, runner.run_with("psql", options, "", &self.environment(&self.database))).await;
        let answer = files::read(&file)?.unwrap_or_default();
        files::remove(&file)?;
        judge("cannot ask the source", output.map_err(|_| Silence("the source does not answer".to_owned()))??)?;
        Ok(String::from_utf8_lossy(&answer).into_owned())
    }
}
