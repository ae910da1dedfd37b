//! Sets of words that a database keeps in settings of its own, so that they go wherever the data goes.

use std::collections::BTreeSet;

use anyhow::Result;

use super::{Session, ident, literal};

const READ: &str = "
    SELECT substr(setting, length($1) + 2) FROM pg_db_role_setting, unnest(setconfig) setting
    WHERE setrole = 0 AND setdatabase = (SELECT oid FROM pg_database WHERE datname = current_database())
      AND starts_with(setting, $1 || '=')";

pub struct Notes {
    assignment: String,
    pub words: BTreeSet<String>,
}

impl Notes {
    pub(super) async fn read(session: &Session, database: &str, setting: &str) -> Result<Self> {
        let row = session.0.query_opt(READ, &[&setting]).await?;
        let text: Option<&str> = row.as_ref().map(|row| row.try_get(0)).transpose()?;
        Ok(Self {
            assignment: format!("ALTER DATABASE {} SET {setting}", ident(database)),
            words: text.unwrap_or_default().split_whitespace().map(str::to_owned).collect(),
        })
    }

    /// The statement that stores the words, and `more`.
    pub fn statement(&self, more: Option<&str>) -> String {
        let all: Vec<&str> = self.words.iter().map(String::as_str).chain(more).collect();
        format!("{} = {}", self.assignment, literal(&all.join(" ")))
    }
}
