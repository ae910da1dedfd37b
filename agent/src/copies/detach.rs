//! Switches off whatever in a copy would act as its source does, and remembers what that was.
//!
//! The catalogs are updated directly: that reaches databases which take no connections, calls no publisher, and fires
//! no event trigger. Each step can be repeated.

use anyhow::{Context, Result};
use howdah_contract::provision::{OWN_PREFIX, Provision};
use howdah_quorum::Incarnation;
use postgres_protocol::escape::escape_literal as literal;
use serde::{Deserialize, Serialize};
use tokio_postgres::Client;

use crate::Layout;
use crate::postgres::sql;

/// A setting of the database `postgres`, so that standbys and backups have it too.
const SETTING: &str = "howdah.detached";
const FORMAT: u32 = 1;
const MAINTENANCE: &str = "postgres";

/// A table in which an extension lists what its background workers do.
pub struct Scheduler {
    pub library: &'static str,
    pub table: &'static str,
    pub key: &'static str,
    /// A boolean column.
    pub switch: &'static str,
}

const SCHEDULERS: [Scheduler; 4] = [
    Scheduler { library: "pg_cron", table: "cron.job", key: "jobid", switch: "active" },
    Scheduler { library: "timescaledb", table: "_timescaledb_config.bgw_job", key: "id", switch: "scheduled" },
    Scheduler { library: "timescaledb", table: "_timescaledb_catalog.bgw_job", key: "id", switch: "scheduled" },
    Scheduler { library: "pglogical", table: "pglogical.subscription", key: "sub_id", switch: "sub_enabled" },
];

/// Anyone may call a table `cron.job`, and have it run code of theirs when the superuser updates it.
const IS_AN_EXTENSIONS: &str = "
    SELECT FROM pg_class JOIN pg_roles owner ON owner.oid = relowner
    WHERE pg_class.oid = to_regclass($1) AND relkind = 'r' AND rolsuper";

/// What has been switched off, and not been switched on again.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Detached {
    format: u32,
    pub subscriptions: Vec<Subscription>,
    pub jobs: Vec<Jobs>,
    /// The OIDs of the roles that have lost their login.
    pub roles: Vec<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Subscription {
    pub oid: u32,
    pub slot: String,
    pub was_enabled: bool,
    /// In a copy of volumes, the incarnation that they came from.
    pub from: Option<Incarnation>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Jobs {
    pub database: String,
    table: String,
    pub keys: Vec<i64>,
    from: Option<Incarnation>,
}

impl Jobs {
    pub fn scheduler(&self) -> Option<&'static Scheduler> {
        SCHEDULERS.iter().find(|scheduler| scheduler.table == self.table)
    }

    async fn switch(&self, layout: &Layout, is_on: bool) -> Result<()> {
        let Some(Scheduler { library, table, key, switch }) = self.scheduler() else { return Ok(()) };
        let Some(client) = enter(layout, &self.database).await? else { return Ok(()) };
        // The extension's trigger tells its worker of the change, and fails where the library is not loaded.
        let fire = "SELECT set_config('session_replication_role', 'origin', false)
                    WHERE strpos(current_setting('shared_preload_libraries'), $1) > 0";
        client.execute(fire, &[library]).await?;
        if client.query_opt(IS_AN_EXTENSIONS, &[table]).await?.is_some() {
            let update = format!("UPDATE {table} SET {switch} = $1 WHERE {key}::bigint = ANY($2)");
            client.execute(&update, &[&is_on, &self.keys]).await?;
        }
        Ok(())
    }
}

impl Scheduler {
    /// The keys of the rows that are on, or of those that are off.
    pub async fn keys(&self, client: &Client, are_on: bool) -> Result<Vec<i64>> {
        let Self { table, key, switch, .. } = self;
        if client.query_opt(IS_AN_EXTENSIONS, &[table]).await?.is_none() {
            return Ok(Vec::new());
        }
        let query = format!("SELECT ARRAY(SELECT {key}::bigint FROM {table} WHERE {switch} = $1 ORDER BY 1)");
        Ok(client.query_one(&query, &[&are_on]).await?.try_get(0)?)
    }
}

/// Its commits wait for the standbys, so that no failover undoes them.
async fn connect(layout: &Layout, database: &str) -> Result<Client, tokio_postgres::Error> {
    let session = [("session_replication_role", "replica"), ("synchronous_commit", "on"), ("lock_timeout", "10s")];
    sql::connect_with(layout, database, &session).await
}

/// None for a database that is gone or cannot be opened, and so runs no job.
pub async fn enter(layout: &Layout, database: &str) -> Result<Option<Client>> {
    match connect(layout, database).await {
        Err(error) if sql::lasting(&error).is_some() => Ok(None),
        connected => Ok(Some(connected?)),
    }
}

/// A session in the database `postgres`, and the note that it found there.
pub struct Ledger<'a> {
    pub layout: &'a Layout,
    pub client: Client,
    pub detached: Detached,
}

impl<'a> Ledger<'a> {
    pub async fn open(layout: &'a Layout) -> Result<Self> {
        let client = connect(layout, MAINTENANCE).await?;
        let text: Option<String> =
            client.query_one("SELECT current_setting($1, true)", &[&SETTING]).await?.try_get(0)?;
        let detached = text.and_then(|text| serde_json::from_str::<Detached>(&text).ok()).unwrap_or_default();
        anyhow::ensure!(detached.format <= FORMAT, "the setting {SETTING} needs a newer release of Howdah");
        Ok(Self { layout, client, detached })
    }

    pub fn is_empty(&self) -> bool {
        self.detached.subscriptions.is_empty() && self.detached.jobs.is_empty() && self.detached.roles.is_empty()
    }

    pub async fn save(&self) -> Result<()> {
        let json = serde_json::to_string(&Detached { format: FORMAT, ..self.detached.clone() })?;
        let change =
            if self.is_empty() { format!("RESET {SETTING}") } else { format!("SET {SETTING} = {}", literal(&json)) };
        Ok(self.client.batch_execute(&format!("ALTER DATABASE {MAINTENANCE} {change}")).await?)
    }

    /// Disables the subscriptions and the scheduled jobs. A subscription with no slot can be dropped without dropping
    /// the source's slot on the publisher.
    pub async fn detach(&mut self, from: Option<&Incarnation>) -> Result<()> {
        let attached = "SELECT oid, subslotname::text, subenabled FROM pg_subscription WHERE subslotname IS NOT NULL";
        for row in self.client.query(attached, &[]).await? {
            let (oid, slot, was_enabled) = (row.try_get(0)?, row.try_get(1)?, row.try_get(2)?);
            self.detached.subscriptions.retain(|subscription| subscription.oid != oid);
            self.detached.subscriptions.push(Subscription { oid, slot, was_enabled, from: from.cloned() });
        }
        let known = self.detached.jobs.len();
        for database in sql::databases(self.layout).await? {
            let Some(client) = enter(self.layout, &database).await? else { continue };
            for scheduler in &SCHEDULERS {
                let (table, keys) = (scheduler.table.to_owned(), scheduler.keys(&client, true).await?);
                let jobs = Jobs { database: database.clone(), table, keys, from: from.cloned() };
                self.detached.jobs.extend((!jobs.keys.is_empty()).then_some(jobs));
            }
        }
        let running = self.detached.jobs.split_off(known);
        self.detached.jobs.retain(|jobs| !running.contains(jobs));
        self.detached.jobs.extend(running.clone());
        self.save().await?;
        let disable = "UPDATE pg_subscription SET subenabled = false, subslotname = NULL WHERE subslotname IS NOT NULL";
        self.client.batch_execute(disable).await?;
        for jobs in running {
            jobs.switch(self.layout, false)
                .await
                .with_context(|| format!("cannot pause the jobs in {}", jobs.table))?;
        }
        Ok(())
    }

    /// Undoes [`Self::detach`], for volumes whose original turns out to be gone.
    pub async fn reattach(&mut self, from: &Incarnation) -> Result<()> {
        let enable =
            "UPDATE pg_subscription SET subenabled = $2, subslotname = $3::text WHERE oid = $1 AND subslotname IS NULL";
        for it in self.detached.subscriptions.extract_if(.., |subscription| subscription.from.as_ref() == Some(from)) {
            self.client.execute(enable, &[&it.oid, &it.was_enabled, &it.slot]).await?;
        }
        for jobs in self.detached.jobs.extract_if(.., |jobs| jobs.from.as_ref() == Some(from)) {
            jobs.switch(self.layout, true).await?;
        }
        self.save().await
    }

    /// Leaves no password of the source's that works. A role that the spec lists gets its own once the cluster serves.
    /// The others keep theirs behind `NOLOGIN`, so that a person can let them in again.
    pub async fn lock_logins(&mut self, provision: &Provision) -> Result<()> {
        let listed: Vec<&str> = provision.roles.iter().map(|role| role.name.as_str()).chain(["postgres"]).collect();
        let forget = "UPDATE pg_authid SET rolpassword = NULL WHERE rolname = ANY($1::text[])";
        self.client.execute(forget, &[&listed]).await?;
        let lock = "UPDATE pg_authid SET rolcanlogin = false
                    WHERE rolcanlogin AND rolname <> ALL($1::text[]) AND NOT starts_with(rolname, $2) RETURNING oid";
        for row in self.client.query(lock, &[&listed, &OWN_PREFIX]).await? {
            self.detached.roles.push(row.try_get(0)?);
        }
        self.save().await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_form_is_fixed() {
        let stored = r#"{"format":1,"subscriptions":[{"oid":7,"slot":"feed","was_enabled":true,"from":"a1"}],"jobs":[{"database":"app","table":"cron.job","keys":[1],"from":null}],"roles":[9]}"#;
        assert_eq!(serde_json::to_string(&serde_json::from_str::<Detached>(stored).unwrap()).unwrap(), stored);
    }
}
