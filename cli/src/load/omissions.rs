//! Decides what of a dump is left out, since it would fail here or reach back to where it came from.

use std::collections::BTreeSet;

use anyhow::{Result, bail};

use super::foreign;
use super::statement::Statement;

/// This server has no use for them, or may not know them.
const POINTLESS: &[&str] = &[
    "SET transaction_timeout",
    "SET default_tablespace",
    "SET default_with_oids = false",
    "DROP DATABASE",
    "DROP ROLE",
    "DROP GROUP",
    "DROP SUBSCRIPTION",
    "DROP TABLESPACE",
    "UPDATE pg_catalog . pg_database",
    "UPDATE pg_database",
];
/// `pg_dump --clean` begins with these.
const CLEANING: &[&str] = &["DROP", "ALTER", "CREATE OR REPLACE VIEW", "SELECT pg_catalog . lo_unlink"];

#[derive(Clone, Default, clap::Args)]
pub struct Exclusions {
    /// Leave this extension out. It can be repeated
    #[arg(long, value_name = "NAME")]
    pub exclude_extension: Vec<String>,
    /// Leave this schema out, with all that is in it. It can be repeated
    #[arg(short = 'N', long, value_name = "NAME")]
    pub exclude_schema: Vec<String>,
}

#[derive(Default)]
pub struct Omissions {
    extensions: BTreeSet<String>,
    pub schemas: BTreeSet<String>,
    /// Each as its kind and its name.
    pub made: BTreeSet<(&'static str, String)>,
    chosen: Exclusions,
    has_dropped_public: bool,
    is_in_left_schema: bool,
    /// A dump has begun, and has yet to come to its first object.
    is_in_preface: bool,
}

impl Omissions {
    pub fn new(options: Exclusions, available: &BTreeSet<String>) -> Self {
        let absent = foreign::EXTENSIONS.iter().map(ToString::to_string).filter(|name| !available.contains(name));
        let schemas = foreign::SCHEMAS.iter().map(ToString::to_string).chain(options.exclude_schema.clone()).collect();
        let extensions = absent.chain(options.exclude_extension.clone()).collect();
        Self { extensions, schemas, chosen: options, ..Self::default() }
    }

    /// A schema is known by the comments of `pg_dump`, which a script may have lost.
    pub fn ensure_all_were_met(&self) -> Result<()> {
        for (kind, names) in [("SCHEMA", &self.chosen.exclude_schema), ("EXTENSION", &self.chosen.exclude_extension)] {
            if let Some(name) = names.iter().find(|name| !self.made.contains(&(kind, (*name).clone()))) {
                bail!("--exclude-{} {name} matches nothing that pg_dump has marked in it", kind.to_lowercase());
            }
        }
        Ok(())
    }

    /// It is one of those with which `pg_dump --clean` makes room.
    pub fn cleans(&self, statement: &Statement) -> bool {
        self.is_in_preface && statement.begins(CLEANING)
    }

    pub fn are_chosen(&self) -> bool {
        !self.chosen.exclude_schema.is_empty() || !self.chosen.exclude_extension.is_empty()
    }

    pub fn begin_dump(&mut self) {
        (self.is_in_preface, self.is_in_left_schema) = (true, false);
    }

    pub fn end_dump(&mut self) {
        (self.is_in_preface, self.is_in_left_schema) = (false, false);
    }

    /// `pg_dump` heads each object with `Name: N; Type: T; Schema: S; Owner: O`.
    pub fn read_heading(&mut self, comment: &str, is_in_postgres: bool) {
        let fields = || {
            let (name, rest) =
                comment.trim_start_matches("Data for ").strip_prefix("Name: ")?.rsplit_once("; Type: ")?;
            let (kind, rest) = rest.split_once("; Schema: ")?;
            Some((name, kind, rest.split_once("; Owner:")?.0))
        };
        let Some((name, kind, schema)) = fields() else { return };
        let schema = match name.strip_prefix("SCHEMA ") {
            Some(quoted) if schema == "-" => quoted.trim_matches('"'),
            _ if kind == "SCHEMA" => name,
            _ => schema,
        };
        self.is_in_preface = false;
        self.is_in_left_schema = is_in_postgres && schema == foreign::OWN_SCHEMA;
        if self.schemas.contains(schema) {
            self.is_in_left_schema = true;
            self.made.insert(("SCHEMA", schema.to_owned()));
        }
    }

    /// A draft begins empty, but for the schema `public`.
    pub fn omits(&mut self, statement: &Statement, is_draft: bool) -> bool {
        let is_public = |at: usize| statement.names(at).iter().any(|found| found == "public");
        self.is_in_preface &= !statement.has_at(0, "CREATE") || statement.begins(CLEANING);
        if let Some(left) = self.unwanted(statement) {
            self.made.insert(left);
            return true;
        }
        let is_omitted = self.is_in_left_schema && !statement.begins(&["SET", "RESET"])
            || statement.begins(POINTLESS)
            || statement.has_at(0, "DROP USER") && !statement.has_at(2, "MAPPING")
            || is_draft && self.cleans(statement)
            || !self.has_dropped_public && statement.after(&["CREATE SCHEMA"]).is_some_and(is_public)
            || self.made.iter().any(|(kind, name)| concerns(statement, kind, name));
        self.has_dropped_public |=
            !is_omitted && statement.after(&["DROP SCHEMA IF EXISTS", "DROP SCHEMA"]).is_some_and(is_public);
        is_omitted
    }

    fn unwanted(&self, statement: &Statement) -> Option<(&'static str, String)> {
        let kinds = ["SUBSCRIPTION", "TABLESPACE", "EXTENSION", "EVENT TRIGGER"];
        let kind = kinds.into_iter().find(|kind| statement.has_at(0, "CREATE") && statement.has_at(1, kind))?;
        let name = statement.name(statement.find("IF NOT EXISTS").or_else(|| statement.find(kind))?)?;
        let function = || statement.name(statement.find("EXECUTE")? + 1);
        let is_unwanted = match kind {
            "EXTENSION" => self.extensions.contains(&name),
            "EVENT TRIGGER" => function().is_some_and(|schema| self.schemas.contains(&schema)),
            _ => true,
        };
        is_unwanted.then_some((kind, name))
    }
}

/// It alters that object, or is a comment or a grant on it.
fn concerns(statement: &Statement, kind: &str, name: &str) -> bool {
    let altered = (statement.has_at(0, "ALTER") && statement.has_at(1, kind)).then(|| 1 + kind.split(' ').count());
    altered.or_else(|| statement.object(kind)).and_then(|at| statement.name(at)).is_some_and(|found| found == name)
}
