//! What is inside a database: extensions, its readers' privileges, publications and slots.

use std::collections::BTreeSet;

use anyhow::Result;
use howdah_contract::flaws::entry;
use howdah_contract::provision::{Database, Slot};
use howdah_crds::provision_spec::{Extension, Publication};

use super::databases::{path, readers_group};
use super::notes::Notes;
use super::{Problems, Provisioner, Session, ident, literal, seed, shield};
use crate::postgres::plugins;

const EXTENSION: &str = "
    SELECT extversion, (SELECT nspname::text FROM pg_namespace WHERE oid = extnamespace) FROM pg_extension
    WHERE extname = $1::text";

/// Default privileges cover what the owner makes at once. What others make is found here at the next pass.
const GRANTS: &str = "
    WITH reader AS (SELECT oid, rolname FROM pg_roles WHERE rolname = $1::text),
         base AS (SELECT oid, datname, datdba FROM pg_database WHERE datname = current_database()),
         schemas AS (SELECT oid, nspname FROM pg_namespace WHERE nspname !~ '^pg_' AND nspname <> 'information_schema')
    SELECT format('GRANT CONNECT ON DATABASE %I TO %I', datname, rolname) FROM reader, base
    WHERE NOT has_database_privilege(reader.oid, base.oid, 'CONNECT')
    UNION ALL
    SELECT format('ALTER DEFAULT PRIVILEGES FOR ROLE %s GRANT %s TO %I', datdba::regrole, words, rolname)
    FROM reader, base, (VALUES ('r', 'SELECT ON TABLES'), ('S', 'SELECT ON SEQUENCES'), ('n', 'USAGE ON SCHEMAS')) kinds (kind, words)
    WHERE NOT EXISTS (SELECT FROM pg_default_acl, aclexplode(defaclacl) WHERE defaclrole = datdba
                      AND defaclnamespace = 0 AND defaclobjtype::text = kind AND grantee = reader.oid)
    UNION ALL
    SELECT format('GRANT USAGE ON SCHEMA %I TO %I', nspname, rolname) FROM reader, schemas
    WHERE NOT has_schema_privilege(reader.oid, schemas.oid, 'USAGE')
    UNION ALL
    SELECT format('GRANT SELECT ON %s TO %I', class.oid::regclass, rolname)
    FROM reader, pg_class class JOIN schemas ON schemas.oid = relnamespace
    WHERE relkind IN ('r', 'p', 'v', 'm', 'f', 'S') AND NOT has_table_privilege(reader.oid, class.oid, 'SELECT')
      AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = (class.tableoid, class.oid, 'e'))";

const PUBLICATION: &str = "
    SELECT puballtables, ARRAY(SELECT prrelid::regclass::text FROM pg_publication_rel WHERE prpubid = it.oid)
    FROM pg_publication it WHERE pubname = $1::text";
const TABLES: &str = "
    SELECT name, to_regclass(CASE cardinality(parse_ident(name)) WHEN 1 THEN 'public.' ELSE '' END || name)::text
    FROM unnest($1::text[]) name";
/// The slots of the spec that have existed.
const SLOTS_SETTING: &str = "howdah.slots";
const SLOT: &str = "
    SELECT current_setting('wal_level') = 'logical', database = current_database(), plugin::text,
           coalesce(strpos(current_setting($2, true), $3) > 0, true)
    FROM (SELECT) one LEFT JOIN pg_replication_slots ON slot_name = $1::text";

pub async fn keep(provisioner: &Provisioner, database: &Database, major: u32, problems: &mut Problems) -> Result<()> {
    let Database { readers, extensions, seeds, publications, slots, .. } = database;
    if readers.len() + extensions.len() + seeds.len() + publications.len() + slots.len() == 0 {
        return Ok(());
    }
    let (session, path) = (Session::open(&provisioner.layout, &database.name).await?, path(database));
    let mut has_extensions = true;
    for extension in extensions {
        let row = session.0.query_opt(EXTENSION, &[&extension.name]).await?;
        let found = row.as_ref().map(|row| anyhow::Ok((row.try_get(0)?, row.try_get(1)?))).transpose()?;
        let remedy = if extension.absent {
            "Drop what depends on it first"
        } else {
            "Use an image that has it, move what is in its way, or correct the entry"
        };
        let path = entry(&format!("{path}.extensions"), &extension.name);
        has_extensions &= session.run(&path, remedy, of_extension(extension, found, &database.owner), problems).await?;
    }
    if has_extensions {
        seed::keep(provisioner, &session, database, problems).await?;
    }
    if !readers.is_empty() {
        for row in session.0.query(GRANTS, &[&readers_group(database)]).await? {
            // The table may be changing or going at this instant.
            if let Err(error) = session.0.batch_execute(row.try_get(0)?).await {
                let Some(refusal) = error.as_db_error() else { return Err(error.into()) };
                problems.awaits(format!("{path}.readers waits: {}", refusal.message()));
            }
        }
    }
    for publication in publications {
        publish(&session, &entry(&format!("{path}.publications"), &publication.name), publication, problems).await?;
    }
    let mut notes = Notes::read(&session, &database.name, SLOTS_SETTING).await?;
    for slot in slots {
        let (path, has_existed) = (entry(&format!("{path}.slots"), &slot.name), notes.words.contains(&slot.name));
        if keep_slot(&session, &path, slot, has_existed, major, problems).await? && has_existed == slot.absent {
            notes.words.retain(|name| *name != slot.name);
            notes.words.extend((!slot.absent).then(|| slot.name.clone()));
            session.0.batch_execute(&notes.statement(None)).await?;
        }
    }
    Ok(())
}

/// `found` is its version and its schema.
fn of_extension(wanted: &Extension, found: Option<(&str, &str)>, owner: &str) -> Vec<String> {
    let name = ident(&wanted.name);
    let version =
        wanted.version.as_deref().filter(|version| found.is_none_or(|found| found.0 != *version)).map(literal);
    let schema = wanted.schema.as_deref().filter(|schema| found.is_none_or(|found| found.1 != *schema));
    let room = schema
        .filter(|schema| !schema.starts_with("pg_"))
        .map(|schema| format!("CREATE SCHEMA IF NOT EXISTS {} AUTHORIZATION {};", ident(schema), ident(owner)));
    // The first schema of the path is where it goes by default.
    let shielded = |statement: String| {
        let statements = format!("SET LOCAL search_path = public; {statement}");
        let target = wanted.schema.as_deref().or(found.map(|found| found.1)).unwrap_or("public");
        room.clone().unwrap_or_default() + &shield::around(&statements, &wanted.name, target)
    };
    let clause = |word: &str, value: Option<String>| value.map(|value| format!(" {word} {value}"));
    let statements = match found {
        None if wanted.absent => [None, None],
        Some(_) if wanted.absent => [Some(format!("DROP EXTENSION {name}")), None],
        None => {
            let options: String =
                [clause("SCHEMA", schema.map(ident)), clause("VERSION", version)].into_iter().flatten().collect();
            [Some(shielded(format!("CREATE EXTENSION {name}{options} CASCADE"))), None]
        }
        Some(_) => [clause("SET SCHEMA", schema.map(ident)), clause("UPDATE TO", version)]
            .map(|change| Some(shielded(format!("ALTER EXTENSION {name}{}", change?)))),
    };
    statements.into_iter().flatten().collect()
}

async fn publish(session: &Session, path: &str, wanted: &Publication, problems: &mut Problems) -> Result<()> {
    let (name, row) = (ident(&wanted.name), session.0.query_opt(PUBLICATION, &[&wanted.name]).await?);
    let found: Option<(bool, Vec<String>)> =
        row.map(|row| anyhow::Ok((row.try_get(0)?, row.try_get(1)?))).transpose()?;
    let mut statements = Vec::new();
    match &found {
        _ if wanted.absent => statements.extend(found.as_ref().map(|_| format!("DROP PUBLICATION {name}"))),
        None => statements
            .push(format!("CREATE PUBLICATION {name}{}", if wanted.all_tables { " FOR ALL TABLES" } else { "" })),
        Some((all_tables, _)) if *all_tables != wanted.all_tables => {
            problems
                .refuses(format!("{path}.allTables cannot change. Revert it, or give the publication another name"));
            return Ok(());
        }
        Some(_) => {}
    }
    if !wanted.absent && !wanted.all_tables {
        let looked = session.0.query(TABLES, &[&wanted.tables]).await;
        let Some(rows) = problems.note(path, "Write the name as in SQL", looked)? else { return Ok(()) };
        let (mut tables, published) = (BTreeSet::new(), BTreeSet::from_iter(found.unwrap_or_default().1));
        for row in rows {
            match row.try_get::<_, Option<String>>(1)? {
                Some(table) => _ = tables.insert(table),
                None => problems.awaits(format!("{path} waits for a table {}", row.try_get::<_, &str>(0)?)),
            }
        }
        statements.extend(
            tables.difference(&published).map(|table| format!("ALTER PUBLICATION {name} ADD TABLE ONLY {table}")),
        );
        statements.extend(
            published.difference(&tables).map(|table| format!("ALTER PUBLICATION {name} DROP TABLE ONLY {table}")),
        );
    }
    session.run(path, "Correct the entry", statements, problems).await.map(drop)
}

/// Returns whether it is as the spec says.
async fn keep_slot(
    session: &Session,
    path: &str,
    wanted: &Slot,
    has_existed: bool,
    major: u32,
    problems: &mut Problems,
) -> Result<bool> {
    let row = session.0.query_one(SLOT, &[&wanted.name, &plugins::PARAMETER, &wanted.plugin]).await?;
    let (name, is_allowed): (_, bool) = (literal(&wanted.name), row.try_get(3)?);
    let (is_logical, is_here, plugin): (bool, Option<bool>, Option<&str>) =
        (row.try_get(0)?, row.try_get(1)?, row.try_get(2)?);
    let statement = match is_here {
        Some(true) if wanted.absent => format!("SELECT pg_drop_replication_slot({name})"),
        _ if wanted.absent => return Ok(true),
        Some(true) if plugin == Some(&wanted.plugin) => return Ok(true),
        Some(_) => {
            problems.refuses(format!("{path} exists with another plugin or database. Give it another name"));
            return Ok(false);
        }
        // In a new one, its consumer would go on past the gap in silence.
        None if has_existed => {
            problems.refuses(format!(
                "{path} is lost, and with it the changes that its consumer had not read. For a new one, set absent: true \
                 and then take that out again, and have the consumer start afresh"
            ));
            return Ok(false);
        }
        None if !is_logical => {
            problems.awaits(format!("{path} waits for the restart that makes wal_level logical"));
            return Ok(false);
        }
        // The agent adds it, unless the spec has a list of its own.
        None if !is_allowed => {
            let list = plugins::PARAMETER;
            problems
                .awaits(format!("{path} waits for {list} to list its plugin: add it if the spec sets that parameter"));
            return Ok(false);
        }
        None => {
            let failover = if major >= 17 { ", failover => true" } else { "" };
            format!("SELECT pg_create_logical_replication_slot({name}, {}{failover})", literal(&wanted.plugin))
        }
    };
    session.run(path, "Use an image that has the plugin, or correct the entry", vec![statement], problems).await
}
