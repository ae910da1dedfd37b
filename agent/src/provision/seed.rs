//! `initSQL`. A database notes each script that has run in a setting of its own, in that script's transaction.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use howdah_contract::provision::{Database, OWN_PREFIX, Seed};
use howdah_crds::names;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::databases::path;
use super::notes::Notes;
use super::psql::{self, Failure, Script};
use super::{Problems, Provisioner, Session, ident, literal};
use crate::config::usable;
use crate::local::Postgres;
use crate::postgres::conf::SCRIPT_GROUP;
use crate::postgres::{DEADLINE, datadir};
use crate::{Layout, files};

const SETTING: &str = "howdah.seeds";
/// Before the name of a script that has committed a part of itself, and has not reached its end.
const BEGUN: char = '?';
/// In the data directory, so that standbys have it too.
const FORGONE_FILE: &str = "howdah-seeds.json";
const FORMAT: u32 = 1;
/// A script may hold passwords, so none of it is logged. Its transaction lifts the ban on writing, and so a `ROLLBACK`
/// brings that back.
const SESSION: [(&str, &str); 15] = [
    ("default_transaction_read_only", "on"),
    ("lc_messages", "C"),
    ("idle_session_timeout", "0"),
    ("statement_timeout", "30min"),
    ("idle_in_transaction_session_timeout", "0"),
    ("client_min_messages", "error"),
    ("log_min_messages", "fatal"),
    ("log_statement", "none"),
    ("log_min_duration_statement", "-1"),
    ("log_min_duration_sample", "-1"),
    ("log_transaction_sample_rate", "0"),
    ("log_min_error_statement", "panic"),
    ("pg_stat_statements.track", "none"),
    ("pgaudit.log", "none"),
    ("role", "none"),
];

/// By database, the scripts that the spec had when the data was restored or cloned.
#[derive(Default, Serialize, Deserialize)]
struct Forgone {
    format: u32,
    seeds: BTreeMap<String, Vec<String>>,
    /// The OIDs of the databases that came with the data. One that is made later is empty, and needs its scripts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    databases: Option<BTreeSet<u32>>,
}

/// For a draft that has its data from elsewhere.
pub async fn forgo_all(postgres: &Postgres) -> Result<()> {
    let config = postgres.configuration.borrow().latest.clone();
    let of = |database: &Database| (database.name.clone(), database.seeds.iter().map(Seed::to_string).collect());
    let seeds = config.provision.databases.iter().map(of).collect();
    let write = move |layout: &Layout| {
        let draft = datadir::draft(layout);
        let folders = std::fs::read_dir(draft.join("base"))?.collect::<Result<Vec<_>, _>>()?;
        let oids = folders.iter().filter_map(|folder| folder.file_name().to_str()?.parse().ok());
        // More of a replica's come from its source.
        let databases = config.replica.is_none().then(|| oids.collect());
        files::replace(&draft.join(FORGONE_FILE), serde_json::to_vec(&Forgone { format: FORMAT, seeds, databases })?)
    };
    postgres.volume.with(write).await
}

async fn forgone(provisioner: &Provisioner, session: &Session, database: &str) -> Result<Vec<String>> {
    let Some(json) = provisioner.volume.with(|layout| files::read(&layout.data().join(FORGONE_FILE))).await? else {
        return Ok(Vec::new());
    };
    let mut forgone: Forgone = serde_json::from_slice(&json).with_context(|| format!("{FORGONE_FILE} is damaged"))?;
    ensure!(forgone.format <= FORMAT, "{FORGONE_FILE} needs a newer agent");
    let own = session.0.query_one("SELECT oid FROM pg_database WHERE datname = current_database()", &[]).await?;
    let oid: u32 = own.try_get(0)?;
    let came_along = forgone.databases.is_none_or(|databases| databases.contains(&oid));
    Ok(if came_along { forgone.seeds.remove(database).unwrap_or_default() } else { Default::default() })
}

/// In order, and none after one that fails.
pub(super) async fn keep(
    provisioner: &Provisioner,
    session: &Session,
    database: &Database,
    problems: &mut Problems,
) -> Result<()> {
    if database.seeds.is_empty() {
        return Ok(());
    }
    let (mut notes, stand_in) = (
        Notes::read(session, &database.name, SETTING).await?,
        StandIn::of(database, usable(&provisioner.configuration)?.1.major),
    );
    stand_in.dismiss(session).await?;
    for (index, seed) in database.seeds.iter().enumerate() {
        let (path, name) = (format!("{}.initSQL[{index}]", path(database)), seed.to_string());
        let (note, done) = (|name: &str| notes.statement(Some(name)), &notes.words);
        if done.contains(&name) {
            continue;
        } else if forgone(provisioner, session, &database.name).await?.contains(&name) {
            session.0.batch_execute(&note(&name)).await?;
        } else if done.contains(&format!("{BEGUN}{name}")) {
            problems.refuses(format!(
                "{path} failed after a COMMIT of its own, and does not run again. Finish it by hand and remove the \
                 entry, or give what is left under another key"
            ));
            return Ok(());
        } else {
            let Some(script) = fetch(provisioner, &path, seed, problems).await else { return Ok(()) };
            if provisioner.volumes.borrow().is_full() {
                problems.awaits(format!("{path} waits for room on the volume"));
                return Ok(());
            }
            stand_in.hire(session, [note(&format!("{BEGUN}{name}")), note(&name)]).await?;
            let failure = psql::run(provisioner, &stand_in.script(database, seed, &script)).await;
            stand_in.dismiss(session).await?;
            // Only the note shows that it has committed.
            if !Notes::read(session, &database.name, SETTING).await?.words.contains(&name) {
                match failure? {
                    Failure::NotBegun(why) => problems.awaits(format!("{path} cannot begin yet: {why}")),
                    Failure::InScript(why) => problems.refuses(format!("{path} fails {why}")),
                }
                return Ok(());
            }
            tracing::info!(entry = path, "ran a script");
        }
        notes.words.insert(name);
    }
    Ok(())
}

/// The role that psql logs in as. The superuser would not do, since any trigger of the owner's could switch back to it.
/// Nor would the owner, who may have no login and cannot write the note.
struct StandIn {
    /// Also that of the schema of its functions.
    name: String,
    owner: String,
    database: String,
    has_transaction_timeout: bool,
}

impl StandIn {
    fn of(database: &Database, major: u32) -> Self {
        Self {
            name: format!("{OWN_PREFIX}script_{}", names::digest(&database.name)),
            owner: ident(&database.owner),
            database: ident(&database.name),
            has_transaction_timeout: major >= 17,
        }
    }

    fn script<'a>(&'a self, database: &'a Database, seed: &Seed, text: &'a str) -> Script<'a> {
        let Self { name, owner, .. } = self;
        let frame = [
            format!(
                "SET TRANSACTION READ WRITE; SET default_transaction_read_only = off; SELECT {name}.begun();
                 SET ROLE {owner}"
            ),
            format!("SET ROLE NONE; SELECT {name}.done()"),
        ];
        Script { text, is_secret: matches!(seed, Seed::Secret(_)), role: name, database: &database.name, frame }
    }

    async fn hire(&self, session: &Session, notes: [String; 2]) -> Result<()> {
        let Self { name, owner, database, .. } = self;
        let mut sql = format!(
            "CREATE ROLE {name} LOGIN IN ROLE {owner}; CREATE SCHEMA {name}; GRANT USAGE ON SCHEMA {name} TO {name};
             GRANT CONNECT ON DATABASE {database} TO {name};
             DROP ROLE IF EXISTS {SCRIPT_GROUP}; CREATE ROLE {SCRIPT_GROUP} ROLE {name};"
        );
        let session_parameters =
            SESSION.into_iter().chain(self.has_transaction_timeout.then_some(("transaction_timeout", "0")));
        sql.extend(
            session_parameters.map(|(parameter, value)| format!("ALTER ROLE {name} SET {parameter} = '{value}';")),
        );
        sql.extend(["begun", "done"].into_iter().zip(notes).map(|(function, note)| {
            let options = "RETURNS void LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp";
            format!("CREATE FUNCTION {name}.{function}() {options} AS {};", literal(&note))
        }));
        Ok(session.0.batch_execute(&sql).await?)
    }

    async fn dismiss(&self, session: &Session) -> Result<()> {
        let Self { name, owner, .. } = self;
        if session.0.query_opt("SELECT FROM pg_roles WHERE rolname = $1::text", &[name]).await?.is_some() {
            let sql = format!(
                "DROP SCHEMA IF EXISTS {name} CASCADE; REASSIGN OWNED BY {name} TO {owner}; DROP OWNED BY {name};
                 DROP ROLE IF EXISTS {name}, {SCRIPT_GROUP}"
            );
            session.0.batch_execute(&sql).await?;
        }
        Ok(())
    }
}

async fn fetch(provisioner: &Provisioner, path: &str, seed: &Seed, problems: &mut Problems) -> Option<String> {
    let (kind, source, read) = match seed {
        Seed::ConfigMap(source) => ("ConfigMap", source, provisioner.control.config_map(&source.name)),
        Seed::Secret(source) => ("Secret", source, provisioner.control.secret(&source.name)),
    };
    let data = timeout(DEADLINE, read).await.map_err(Into::into).flatten();
    match data.map(|data| data?.remove(&source.key).map(String::from_utf8)) {
        // psql would skip what follows a NUL, of which UTF-16 is full.
        Ok(Some(Ok(script))) if !script.contains('\0') => return Some(script),
        Ok(Some(_)) => problems.refuses(format!("{path} is not text in UTF-8. Save it as plain SQL in that encoding")),
        Ok(None) => problems.awaits(format!("{path} waits for a {kind} {} with the key {}", source.name, source.key)),
        Err(error) => problems.awaits(format!("{path} cannot be read yet: {error}")),
    }
    None
}
