//! Copies the roles and databases of any PostgreSQL into a draft that initdb has made.

mod inventory;
mod roles;

use std::path::Path;

use anyhow::{Result, anyhow};
use howdah_contract::pod::APP;
use howdah_contract::repository::ImportConfig;

use self::inventory::Inventory;
use super::progress::{Stage, percent};
use super::settings::Settings;
use super::{Server, Site};
use crate::clients::remote::{Remote, judge};
use crate::postgres::{args, sql};
use crate::problem::Lasting;
use crate::{SecretSource, files};

/// It exists in every cluster, and so is filled and not created.
const MAINTENANCE: &str = "postgres";
/// The others are created from a session here. It is in SQL_ASCII, since any other encoding would convert their names
/// from the dump's, and a shared catalog's bytes are in no one encoding.
const PORCH: &str = "howdah_import";

/// A server that has answered, and what is to be taken from it.
pub(super) struct Origin {
    remote: Remote,
    databases: Vec<inventory::Database>,
    roles: Vec<roles::Role>,
}

impl Site {
    pub(super) async fn examine(&self, import: &ImportConfig, secrets: &dyn SecretSource) -> Result<Origin> {
        let (folder, field) = (self.private_folder().join("source"), "spec.bootstrap.import.connectionSecret");
        let remote = Remote::open(folder, field, &import.connection_secret, secrets).await?;
        let inventory: Inventory = remote.ask(&self.runner, inventory::QUERY).await?;
        let roles: Vec<_> = remote.ask(&self.runner, &roles::query(inventory.shows_verifiers)).await?;
        let databases = inventory.choose(&import.databases, self.major, roles.len())?;
        self.check_room(bytes(&databases).saturating_add(super::WAL_BYTES)).await?;
        Ok(Origin { remote, databases, roles })
    }

    /// Leaves a draft that has stopped cleanly. `jobs` is how many tables are copied at once.
    pub(super) async fn import(&self, Origin { remote, databases, roles }: Origin, jobs: u64) -> Result<()> {
        let settings = Settings { libraries: self.libraries.clone(), loads: true, ..Settings::new(self.major, None) };
        let server = self.recover(settings, None).await?;
        let client = sql::connect_with(&server.layout, MAINTENANCE, &[]).await?;
        if databases.iter().any(|database| database.name == APP) {
            client.batch_execute(&format!("DROP DATABASE {APP}")).await?;
        }
        let made = client.batch_execute(&roles::script(&roles, remote.password())).await;
        made.map_err(|error| match error.as_db_error() {
            Some(refusal) => {
                Lasting(format!("cannot copy the roles: {}. Fix that on the source", refusal.message())).into()
            }
            None => anyhow!(error),
        })?;
        for role in roles.iter().filter(|role| role.loses_its_login()) {
            tracing::warn!(role = role.name, "has no SCRAM password that can be copied: list it in spec.roles");
        }
        let provider = if self.major >= 15 { "LOCALE_PROVIDER libc" } else { "" };
        let create = format!("CREATE DATABASE {PORCH} TEMPLATE template0 ENCODING SQL_ASCII LOCALE 'C' {provider}");
        client.batch_execute(&create).await?;
        for (index, database) in databases.iter().enumerate() {
            self.progress.reach(Stage::Importing(percent(bytes(&databases[..index]), bytes(&databases))));
            let dump = self.new_scratch().await?;
            self.carry(&remote, &database.name, &dump, &server, jobs).await?;
            self.volume.with(move |_| files::remove(&dump)).await?;
            tracing::info!(database = database.name, "imported");
        }
        client.batch_execute(&format!("DROP DATABASE {PORCH}")).await?;
        drop(client);
        self.progress.reach(Stage::Finishing);
        // An import is how applications move in, so their logins stay.
        server.detach(None).await?;
        self.stop(server).await
    }

    /// It takes as long as the data is large. A source that falls silent fails its keepalives.
    async fn carry(&self, remote: &Remote, database: &str, dump: &Path, server: &Server, jobs: u64) -> Result<()> {
        let shared = args![format!("--jobs={jobs}"), "--format=directory", "--no-password", "--no-subscriptions"];
        let mut options = args!["--create", "--compress=1", "--no-sync", "--lock-wait-timeout=300000"];
        options.extend(args!["--file", dump.display()].into_iter().chain(shared.clone()));
        let output = self.runner.run_with("pg_dump", options, "", &remote.environment(database)).await?;
        judge(&format!("cannot dump the database {database}"), output)?;

        let mut options = args!["--exit-on-error", "--no-tablespaces", "--dbname"];
        options.extend(if database == MAINTENANCE { args![MAINTENANCE] } else { args![PORCH, "--create"] });
        options.extend(shared.into_iter().chain(args![dump.display()]));
        let host = server.layout.run.display().to_string();
        let mut here = vec![("PGHOST", &*host), ("PGUSER", "postgres"), ("PGOPTIONS", WRITABLE)];
        judge(
            &format!("cannot load the database {database}"),
            self.runner.run_with("pg_restore", options, "", &here).await?,
        )?;
        here.push(("PGDATABASE", database));
        let analysis = self.runner.run_with("psql", args!["-Xqc", "ANALYZE"], "", &here).await?;
        judge(&format!("cannot analyze the database {database}"), analysis)
    }
}

/// The database's own settings come with it, and must not hinder its loading.
const WRITABLE: &str = "-c default_transaction_read_only=off -c statement_timeout=0 -c role=none";

fn bytes(databases: &[inventory::Database]) -> u64 {
    databases.iter().fold(0, |sum, database| sum.saturating_add(database.bytes))
}
