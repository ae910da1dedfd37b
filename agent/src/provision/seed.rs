//! `initSQL`. A database notes each script that has run in a setting of its own, in that script's transaction.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use howdah_crds::provision::{Database, Seed};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::databases::path;
use super::{Problems, Session, ident, literal};
use crate::files;
use crate::postgres::{DEADLINE, Postgres, args, datadir};

const SETTING: &str = "howdah.seeds";
/// Before the name of a script that has committed a part of itself, and has not reached its end.
const BEGUN: char = '?';
/// In the data directory, so that standbys have it too.
const FORGONE_FILE: &str = "howdah-seeds.json";
const FORMAT: u32 = 1;
const NOTED: &str = "
    SELECT substr(setting, length($1) + 2) FROM pg_db_role_setting, unnest(setconfig) setting
    WHERE setrole = 0 AND setdatabase = (SELECT oid FROM pg_database WHERE datname = current_database())
      AND starts_with(setting, $1 || '=')";
/// A script may hold passwords, so none of it is logged.
const OPTIONS: &str = "-c statement_timeout=30min -c idle_in_transaction_session_timeout=0 -c log_min_messages=fatal \
    -c log_statement=none -c log_min_duration_statement=-1 -c log_min_duration_sample=-1 -c log_transaction_sample_rate=0 \
    -c log_min_error_statement=panic -c pg_stat_statements.track=none -c pgaudit.log=none -c client_min_messages=error";

/// By database, the scripts that the spec had when the data was restored or cloned.
#[derive(Default, Serialize, Deserialize)]
struct Forgone {
    format: u32,
    seeds: BTreeMap<String, Vec<String>>,
}

/// For a draft that has its data from elsewhere.
pub async fn forgo_all(postgres: &Postgres) -> Result<()> {
    let config = postgres.configuration.borrow().latest.clone();
    let of = |it: &Database| (it.name.clone(), it.seeds.iter().map(Seed::to_string).collect());
    let json =
        serde_json::to_vec(&Forgone { format: FORMAT, seeds: config.provision.databases.iter().map(of).collect() })?;
    postgres.volume.with(|layout| files::replace(&datadir::draft(layout).join(FORGONE_FILE), json)).await
}

async fn forgone(postgres: &Postgres, database: &str) -> Result<Vec<String>> {
    let Some(json) = postgres.volume.with(|layout| files::read(&layout.data().join(FORGONE_FILE))).await? else {
        return Ok(Vec::new());
    };
    let mut forgone: Forgone = serde_json::from_slice(&json).with_context(|| format!("{FORGONE_FILE} is damaged"))?;
    ensure!(forgone.format <= FORMAT, "{FORGONE_FILE} needs a newer agent");
    Ok(forgone.seeds.remove(database).unwrap_or_default())
}

/// In order, and none after one that fails.
pub(super) async fn keep(
    postgres: &Postgres,
    session: &Session,
    database: &Database,
    problems: &mut Problems,
) -> Result<()> {
    if database.seeds.is_empty() {
        return Ok(());
    }
    let row = session.0.query_opt(NOTED, &[&SETTING]).await?;
    let noted: Option<&str> = row.as_ref().map(|row| row.try_get(0)).transpose()?;
    let mut done: BTreeSet<String> = noted.unwrap_or_default().split_whitespace().map(str::to_owned).collect();
    for (index, seed) in database.seeds.iter().enumerate() {
        let (path, name) = (format!("{}.initSQL[{index}]", path(database)), seed.to_string());
        let note = |name: &str| {
            let all: Vec<&str> = done.iter().map(String::as_str).chain([name]).collect();
            format!("ALTER DATABASE {} SET {SETTING} = {}", ident(&database.name), literal(&all.join(" ")))
        };
        if done.contains(&name) {
            continue;
        } else if forgone(postgres, &database.name).await?.contains(&name) {
            session.0.batch_execute(&note(&name)).await?;
        } else if done.contains(&format!("{BEGUN}{name}")) {
            problems.refuses(format!(
                "{path} failed after a COMMIT of its own, and does not run again. Finish it by hand and remove the \
                 entry, or give what is left under another key"
            ));
            return Ok(());
        } else {
            let notes = [note(&format!("{BEGUN}{name}")), note(&name)];
            let Some(script) = fetch(postgres, &path, seed, problems).await else { return Ok(()) };
            if let Some(error) = run(postgres, database, seed, &script, notes).await? {
                problems.refuses(format!("{path} fails {error}. Correct the script, which is then tried again"));
                return Ok(());
            }
            tracing::info!(entry = path, "ran a script");
        }
        done.insert(name);
    }
    Ok(())
}

async fn fetch(postgres: &Postgres, path: &str, seed: &Seed, problems: &mut Problems) -> Option<String> {
    let (kind, source, read) = match seed {
        Seed::ConfigMap(source) => ("ConfigMap", source, postgres.control.config_map(&source.name)),
        Seed::Secret(source) => ("Secret", source, postgres.control.secret(&source.name)),
    };
    let data = timeout(DEADLINE, read).await.map_err(Into::into).flatten();
    match data.map(|data| data?.remove(&source.key).map(String::from_utf8)) {
        Ok(Some(Ok(script))) => return Some(script),
        Ok(Some(Err(_))) => problems.refuses(format!("{path} is not text in UTF-8. Give it plain SQL")),
        Ok(None) => problems.awaits(format!("{path} waits for a {kind} {} with the key {}", source.name, source.key)),
        Err(error) => problems.awaits(format!("{path} cannot be read yet: {error}")),
    }
    None
}

/// Returns where and why it failed, if it did.
async fn run(
    postgres: &Postgres,
    database: &Database,
    seed: &Seed,
    script: &str,
    [begun, done]: [String; 2],
) -> Result<Option<String>> {
    // PostgreSQL's messages quote the script.
    let verbosity = if matches!(seed, Seed::Secret(_)) { "VERBOSITY=sqlstate" } else { "VERBOSITY=terse" };
    let mut options =
        args!["--no-psqlrc", "--quiet", "--single-transaction", "--output=/dev/null", "-v", "ON_ERROR_STOP=1"];
    options.extend(args![
        "-v",
        verbosity,
        "-c",
        begun,
        "-c",
        format!("SET SESSION AUTHORIZATION {}", ident(&database.owner))
    ]);
    options.extend(args!["-f", "-", "-c", "RESET SESSION AUTHORIZATION", "-c", done]);
    let host = postgres.layout.run.display().to_string();
    let env = [
        ("PGHOST", &*host),
        ("PGUSER", "postgres"),
        ("PGDATABASE", &database.name),
        ("PGOPTIONS", OPTIONS),
        ("PGCLIENTENCODING", "UTF8"),
    ];
    let output = postgres.runner.run_with("psql", options, script, &env).await?;
    let last =
        output.stderr.lines().rfind(|line| line.starts_with("psql:<stdin>:")).and_then(|it| it.splitn(3, ':').nth(2));
    Ok((!output.success).then(|| match last.and_then(|it| it.split_once(": ")) {
        Some((line, error)) if error.starts_with("ERROR:") || matches!(seed, Seed::ConfigMap(_)) => {
            format!("at line {line} with {:.300}", error.replace(":  ", ": "))
        }
        Some((line, _)) => format!("at line {line}"),
        None => "as it begins or ends".to_owned(),
    }))
}
