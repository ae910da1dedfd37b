//! What `pg_upgrade` leaves for a person to do: updating the extensions, and gathering statistics.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result};
use howdah_contract::pod::PEER_ROLE;
use howdah_contract::provision::Provision;
use howdah_contract::report::UpgradeTaskStage::Finishing;
use howdah_quorum::Incarnation;
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::Upgrader;
use crate::Layout;
use crate::postgres::sql;
use crate::problem::BadSpec;
use crate::provision::shield;

const PAUSE: Duration = Duration::from_secs(30);
const DEADLINE: Duration = Duration::from_secs(24 * 3600);
/// From this version on, `pg_upgrade` carries over enough statistics to plan with.
const KEEPS_STATISTICS: u32 = 18;

const NOTE: &str = "SELECT coalesce(shobj_description(oid, 'pg_authid'), '') FROM pg_roles WHERE rolname = $1";
const UPDATES: &str = "
    SELECT format('ALTER EXTENSION %I UPDATE', name), name::text FROM pg_available_extensions JOIN pg_extension ON extname = name
    WHERE installed_version <> default_version AND name <> ALL($1::text[]) ORDER BY oid";
/// The statements that switch the user's event triggers off, and on again. Their functions expect another search path
/// than the agent's, and would run as the superuser. Those of an extension are part of it.
const EVENT_TRIGGERS: &str = "
    SELECT coalesce(string_agg(format('ALTER EVENT TRIGGER %I DISABLE;', evtname), ''), ''),
        coalesce(string_agg(format('ALTER EVENT TRIGGER %I ENABLE %s;', evtname,
            CASE evtenabled WHEN 'A' THEN 'ALWAYS' END), ''), '')
    FROM pg_event_trigger trigger WHERE evtenabled IN ('O', 'A') AND NOT EXISTS
        (SELECT FROM pg_depend WHERE (classid, objid, deptype) = (trigger.tableoid, trigger.oid, 'e'))";
/// A partition is analyzed with its parent.
const ANALYSES: &str = "
    SELECT format('ANALYZE %s', oid::regclass) FROM pg_class
    WHERE relkind IN ('r', 'm', 'p') AND relpersistence <> 't' AND NOT relispartition ORDER BY oid DESC";

/// Each is noted in the data once it is done, so that a later primary knows.
#[derive(Clone, Copy)]
enum Done {
    Statistics,
    All,
}

/// For as long as this instance is the primary.
pub async fn keep(upgrader: &Upgrader, incarnation: &Incarnation) -> Result<Infallible> {
    while let Err(error) = timeout(DEADLINE, finish(upgrader, incarnation)).await.map_err(Into::into).flatten() {
        upgrader.tell(Finishing, Some(&error));
        sleep(PAUSE).await;
    }
    upgrader.task.send_replace(None);
    std::future::pending().await
}

async fn finish(upgrader: &Upgrader, incarnation: &Incarnation) -> Result<()> {
    let layout = &upgrader.postgres.layout;
    let note = |done| match done {
        Done::Statistics => format!("{incarnation} has statistics"),
        Done::All => format!("{incarnation} is upgraded"),
    };
    let noted: String = sql::connect(layout).await?.query_one(NOTE, &[&PEER_ROLE]).await?.try_get(0)?;
    if noted == note(Done::All) {
        return Ok(());
    } else if noted != note(Done::Statistics) {
        upgrader.tell(Finishing, None);
    }
    let extensions = update_extensions(layout, &upgrader.postgres.config()?.0.provision).await;
    if noted != note(Done::Statistics) {
        // Rough statistics come quickly, and are far better than none.
        let rough =
            (upgrader.postgres.config()?.1.major < KEEPS_STATISTICS).then_some("SET default_statistics_target = 1;");
        for setting in rough.into_iter().chain([""]) {
            for database in sql::databases(layout).await? {
                analyze(layout, &database, setting).await?;
            }
        }
        write_note(layout, &note(Done::Statistics)).await?;
    }
    extensions?;
    write_note(layout, &note(Done::All)).await
}

/// A table that cannot be analyzed, as when the function of an index fails, holds up no other.
async fn analyze(layout: &Layout, database: &str, setting: &str) -> Result<()> {
    let client = sql::connect_with(layout, database, &[]).await?;
    client.batch_execute(setting).await?;
    for statement in sql::column(&client, ANALYSES).await? {
        if let Err(error) = client.batch_execute(&statement).await {
            let Some(refusal) = sql::lasting(&error) else { return Err(error.into()) };
            warn!(database, statement, code = refusal.code().code(), "a table gets no statistics");
        }
    }
    Ok(())
}

async fn write_note(layout: &Layout, note: &str) -> Result<()> {
    let client = sql::connect(layout).await?;
    let quote = "SELECT format('COMMENT ON ROLE %I IS %L', $1::text, $2::text)";
    Ok(client.batch_execute(client.query_one(quote, &[&PEER_ROLE, &note]).await?.try_get(0)?).await?)
}

/// One that fails holds up no other. One whose version the spec gives is left to that.
async fn update_extensions(layout: &Layout, provision: &Provision) -> Result<()> {
    let mut outcome = Ok(());
    for database in sql::databases(layout).await? {
        let client = sql::connect_with(layout, &database, &[]).await?;
        // Clients would queue behind a lock that it waits for.
        client.batch_execute("SET lock_timeout = '2s'").await?;
        let listed =
            provision.databases.iter().filter(|entry| entry.name == database).flat_map(|entry| &entry.extensions);
        let pinned: Vec<&String> =
            listed.filter(|extension| extension.version.is_some()).map(|extension| &extension.name).collect();
        for row in client.query(UPDATES, &[&pinned]).await? {
            let update: &str = row.try_get(0)?;
            let triggers = client.query_one(EVENT_TRIGGERS, &[]).await?;
            let (off, on): (&str, &str) = (triggers.try_get(0)?, triggers.try_get(1)?);
            // It is one transaction, so no other session finds them off.
            let shielded = shield::around(update, row.try_get(1)?, "pg_catalog");
            let Err(error) = client.batch_execute(&format!("{off}{shielded};{on}")).await else { continue };
            let what = format!("{update} fails in the database {database:?}");
            outcome = outcome.and(match sql::lasting(&error) {
                Some(refusal) => Err(BadSpec(format!(
                    "spec.postgres.version: the upgrade is done, but {what}: {}. Update or drop the extension",
                    refusal.message()
                ))
                .into()),
                None => Err(error).context(what),
            });
        }
    }
    outcome
}
