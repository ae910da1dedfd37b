//! The spec's `lc_messages`. Howdah reads why the server starts, stops or fails, so the server itself speaks English,
//! and the language is made the default of every session.

use anyhow::Result;
use howdah_contract::config::Tuning;

use super::{Problems, Session, literal};
use crate::postgres::conf::LANGUAGE;

/// It tells Howdah's setting from one that a user has made in SQL.
const NOTE: &str = "howdah.lc_messages";
const FOUND: &str = "
    SELECT (SELECT substr(setting, length(name) + 2) FROM pg_db_role_setting, unnest(setconfig) setting
            WHERE setrole = 0 AND setdatabase = 0 AND starts_with(setting, name || '='))
    FROM unnest($1::text[]) name";

pub fn wanted(tuning: &Tuning) -> Option<&String> {
    tuning.parameters.get(LANGUAGE)
}

pub(super) async fn keep(session: &Session, tuning: &Tuning, problems: &mut Problems) -> Result<()> {
    let names = [LANGUAGE, NOTE];
    let rows = session.0.query(FOUND, &[&&names[..]]).await?;
    let found = rows.iter().map(|row| row.try_get(0)).collect::<Result<Vec<Option<String>>, _>>()?;
    let change = match (wanted(tuning), &found[..]) {
        (Some(wanted), _) if found.iter().any(|value| value.as_ref() != Some(wanted)) => {
            names.map(|name| format!("ALTER ROLE ALL SET {name} = {};", literal(wanted)))
        }
        (None, [_, Some(_)]) => names.map(|name| format!("ALTER ROLE ALL RESET {name};")),
        _ => return Ok(()),
    };
    let path = format!("spec.postgres.parameters.{LANGUAGE}");
    session.run(&path, "Use a locale that the image has", vec![change.concat()], problems).await.map(drop)
}
