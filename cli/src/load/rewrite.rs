//! Turns a dump's script into one that fills drafts, piece by piece and with no I/O.

use anyhow::{Context, Result, bail, ensure};

use super::draft::{self, Draft, Mode};
use super::foreign::is_no_users_database;
use super::lexer::Piece;
use super::omissions::{self, Omissions};
use super::roles::{self, Fate, Roles};
use super::statement::Statement;
use super::survey::Survey;
use crate::sql::ident;

const MOST_DATABASES: usize = 256;
/// Howdah needs that database for itself, so what a dump has in it goes elsewhere.
const MAINTENANCE: &str = "postgres";
const MAINTENANCE_MOVED: &str = "old_postgres";
const TRANSACTIONS: &[&str] = &["BEGIN", "START TRANSACTION", "COMMIT", "END"];
const CONTENT: &[&str] = &["CREATE", "COPY", "INSERT", "UPDATE", "DELETE", "MERGE", "WITH", "DO", "CALL", "SELECT"];
/// psql's commands that change nothing in the database. Every other is refused, so none is left for `\restrict` to stop.
const IDLE_COMMANDS: &[&str] = &["restrict", "unrestrict", "encoding", "echo", "qecho", "timing", "pset", "x"];

#[derive(Clone)]
pub struct Options {
    pub mode: Mode,
    pub database: String,
    /// The user has named that database, and so it wins over the dump's name.
    pub is_chosen: bool,
    pub default_locale: bool,
    pub roles: roles::Ownership,
    pub omissions: omissions::Exclusions,
}

pub struct Rewriter {
    options: Options,
    survey: Survey,
    pub roles: Roles,
    pub omissions: Omissions,
    /// The first is for what comes before any `\connect`.
    pub drafts: Vec<Draft>,
    /// None in a database that is left out.
    current: Option<usize>,
    /// What the dump calls that one.
    skipped: String,
    keeps_rows: bool,
    /// `pg_dump` and `pg_dumpall` mark both ends of what they write.
    open_dumps: usize,
}

impl Rewriter {
    pub fn new(options: Options, survey: Survey) -> Self {
        Self {
            roles: Roles::new(survey.roles.clone(), options.roles),
            omissions: Omissions::new(options.omissions.clone(), &survey.extensions),
            drafts: vec![Draft::new(0, &options.database, None, &survey)],
            options,
            survey,
            current: Some(0),
            skipped: String::new(),
            keeps_rows: true,
            open_dumps: 0,
        }
    }

    pub fn is_adding(&self) -> bool {
        self.options.mode == Mode::Add
    }

    /// Where the script is to begin.
    pub fn database(&self) -> String {
        if self.is_adding() { self.options.database.clone() } else { self.drafts[0].working_name() }
    }

    /// Makes that database.
    pub fn preparation(&self) -> Option<String> {
        (!self.is_adding()).then(|| self.drafts[0].creation(&self.survey) + ";")
    }

    pub fn check_first(&self) -> Result<()> {
        self.drafts[0].check(&self.survey, self.options.mode)
    }

    pub fn extensions(&self) -> String {
        self.drafts[0].extensions(&self.survey)
    }

    /// On one line, like all that is added, so that an error's line is the file's.
    pub fn opening(&self) -> String {
        let begin = if self.is_adding() { "BEGIN;".to_owned() } else { self.extensions() };
        format!("{begin} {} ", draft::remember_owners(self.options.mode))
    }

    /// What is to be sent for a piece, after what [`Roles::needed`] then holds.
    pub fn rewrite(&mut self, piece: Piece) -> Result<Vec<u8>> {
        Ok(match piece {
            Piece::Rows(rows) => Some(rows).filter(|_| self.keeps_rows).unwrap_or_default(),
            Piece::Command(command) => self.obey(&command)?.into_bytes(),
            Piece::Comment(comment) => {
                self.read(&comment);
                Vec::new()
            }
            Piece::Statement(statement) => {
                let end: &[u8] = if statement.has_rows() { b";\n" } else { b";" };
                let text = match self.judge(&statement)? {
                    Fate::Kept => Some(statement.text),
                    Fate::Replaced(text) => Some(text),
                    Fate::Dropped => None,
                };
                self.keeps_rows = text.is_some();
                text.map_or_else(Vec::new, |text| [&text, end].concat())
            }
        })
    }

    fn read(&mut self, comment: &str) {
        match comment {
            "PostgreSQL database cluster dump" => self.open_dumps += 1,
            "PostgreSQL database dump" => {
                self.open_dumps += 1;
                self.omissions.begin_dump();
            }
            "PostgreSQL database dump complete" | "PostgreSQL database cluster dump complete" => {
                self.open_dumps = self.open_dumps.saturating_sub(1);
                self.omissions.end_dump();
            }
            _ => self.omissions.read_heading(comment, self.is_in_maintenance()),
        }
    }

    fn is_in_maintenance(&self) -> bool {
        self.current.is_some_and(|at| self.drafts[at].source.as_deref() == Some(MAINTENANCE))
    }

    fn obey(&mut self, command: &str) -> Result<String> {
        let (verb, rest) = command.split_once(char::is_whitespace).unwrap_or((command, ""));
        if IDLE_COMMANDS.contains(&verb) || verb == "set" && rest.starts_with("ON_ERROR_STOP") {
            return Ok(String::new());
        }
        ensure!(
            ["c", "connect"].contains(&verb),
            "pg_dump writes no \\{verb}. Run a script of your own with `kubectl howdah psql --file`"
        );
        let source = database_in(rest).context("\\connect names no database")?;
        let next = self.draft_of(&source);
        let leaving = if next.is_some() && next == self.current { String::new() } else { self.leave() };
        self.roles.reconnect();
        if is_no_users_database(&source) {
            (self.current, self.skipped) = (None, source);
            return Ok(leaving);
        }
        let (at, creation) = match next {
            Some(at) => (at, String::new()),
            None => self.add_draft(&source).map(|at| (at, self.drafts[at].creation(&self.survey) + ";"))?,
        };
        self.current = Some(at);
        Ok(format!("{leaving} {creation} \\connect {} \\\\", self.drafts[at].working_name()))
    }

    fn draft_of(&self, source: &str) -> Option<usize> {
        self.drafts.iter().position(|it| it.source.as_deref() == Some(source))
    }

    fn add_draft(&mut self, source: &str) -> Result<usize> {
        let Options { database, is_chosen, mode, .. } = &self.options;
        ensure!(!self.is_adding(), "--add is for a dump of one database's contents, and this one names {source}");
        ensure!(self.drafts.len() <= MOST_DATABASES, "it has more than {MOST_DATABASES} databases. Dump them in parts");
        let is_taken = self.drafts.iter().any(|it| it.is_wanted && it.name == *database);
        let name = match source {
            MAINTENANCE if is_taken || !is_chosen && self.drafts[0].check(&self.survey, *mode).is_err() => {
                MAINTENANCE_MOVED
            }
            MAINTENANCE => database,
            _ if *is_chosen => database,
            _ => source,
        };
        self.drafts.push(Draft::new(self.drafts.len(), name, Some(source), &self.survey));
        Ok(self.drafts.len() - 1)
    }

    pub fn want(&mut self, at: usize) -> Result<()> {
        let draft = &self.drafts[at];
        if !draft.is_wanted {
            ensure!(
                !self.drafts.iter().any(|it| it.is_wanted && it.name == draft.name),
                "it has several databases, and two would be called {}. Leave out --dbname, or dump them one by one",
                draft.name
            );
            draft.check(&self.survey, self.options.mode)?;
            self.drafts[at].is_wanted = true;
        }
        Ok(())
    }

    fn judge(&mut self, statement: &Statement) -> Result<Fate> {
        if statement.tokens.is_empty() || self.omissions.omits(statement, !self.is_adding()) {
            return Ok(Fate::Dropped);
        } else if let Some(at) = database_named(statement) {
            return self.judge_database(statement, at);
        }
        let Some(current) = self.current else {
            self.omissions.made.extend(statement.has_at(0, "CREATE").then(|| ("DATABASE", self.skipped.clone())));
            return Ok(Fate::Dropped);
        };
        if let Some(fate) = self.roles.judge_global(statement) {
            return Ok(fate);
        } else if self.is_adding() && statement.begins(TRANSACTIONS) {
            return Ok(Fate::Dropped);
        }
        let ends_all =
            statement.begins(&["ROLLBACK", "ABORT", "PREPARE TRANSACTION"]) && statement.find("TO").is_none();
        ensure!(!(ends_all && self.is_adding()), "--add loads in one transaction, which this statement would end");
        // Services and Howdah install extensions there for themselves.
        let is_idle = statement.has_at(0, "SELECT pg_catalog . set_config")
            || statement.has_at(0, "CREATE EXTENSION") && self.is_in_maintenance();
        if statement.begins(CONTENT) && !is_idle || self.is_adding() {
            self.want(current)?;
        }
        Ok(self.roles.judge(statement, &mut self.drafts[current].tenancy))
    }

    fn judge_database(&mut self, statement: &Statement, at: usize) -> Result<Fate> {
        let source = statement.name(at).context("the statement names no database")?;
        if statement.has_at(0, "CREATE") {
            return self.create(statement, &source);
        }
        let is_howdahs =
            statement.find("SET").and_then(|at| statement.name(at)).is_some_and(|it| it.starts_with("howdah."));
        let Some(draft) = self.draft_of(&source).filter(|_| !is_howdahs) else { return Ok(Fate::Dropped) };
        ensure!(!statement.has_at(at + 1, "RENAME"), "a database cannot be renamed as it is loaded. Use --dbname");
        let draft = &mut self.drafts[draft];
        if let Some(owner) = statement.new_owner() {
            if self.options.roles.no_owner || self.roles.is_absent(&owner) {
                return Ok(Fate::Dropped);
            }
            (draft.tenancy.owner, draft.tenancy.is_named) = (owner, true);
        } else if statement.has_at(0, "ALTER ROLE") && statement.name(2).is_none_or(|role| self.roles.is_absent(&role))
            || self.roles.judge(statement, &mut draft.tenancy) == Fate::Dropped
        {
            return Ok(Fate::Dropped);
        }
        Ok(Fate::Replaced(statement.with(at..at + 1, &draft.working_name())))
    }

    fn create(&mut self, statement: &Statement, source: &str) -> Result<Fate> {
        if is_no_users_database(source) {
            return Ok(Fate::Dropped);
        }
        let at = self.add_draft(source)?;
        if source != MAINTENANCE {
            self.want(at)?;
        }
        let value = |option| statement.find(option).map(|at| at + usize::from(statement.has_at(at, "=")));
        let owner = value("OWNER").and_then(|at| statement.name(at));
        let draft = &mut self.drafts[at];
        if let Some(owner) = owner.filter(|role| !self.options.roles.no_owner && !self.roles.is_absent(role)) {
            (draft.tenancy.owner, draft.tenancy.is_named) = (owner, true);
        }
        let (name, owner) = (draft.working_name(), ident(&draft.tenancy.owner));
        let mut text = format!("CREATE DATABASE {name} OWNER {owner} TEMPLATE template0").into_bytes();
        let locale = [
            "ENCODING",
            "LOCALE_PROVIDER",
            "LOCALE",
            "LC_COLLATE",
            "LC_CTYPE",
            "ICU_LOCALE",
            "ICU_RULES",
            "BUILTIN_LOCALE",
        ];
        for option in locale.into_iter().filter(|_| !self.options.default_locale) {
            if let Some(token) = value(option).and_then(|at| statement.tokens.get(at)) {
                text.extend(format!(" {option} ").bytes().chain(statement.text[token.range.clone()].iter().copied()));
            }
        }
        Ok(Fate::Replaced(text))
    }

    /// What is left to do in the current database.
    fn leave(&mut self) -> String {
        let Some(draft) = self.current.map(|at| &self.drafts[at]).filter(|it| it.is_wanted) else {
            return String::new();
        };
        // The first fails in a transaction that the script has left open. No event trigger of the dump's is to fire.
        let reset = if self.is_adding() { "RESET SESSION AUTHORIZATION; RESET ALL;" } else { "DISCARD ALL;" };
        let mut sql = format!("{reset} SET search_path = pg_catalog; SET session_replication_role = replica;");
        if draft.adopts(self.options.roles.no_owner) {
            sql += &draft.adoption();
        }
        sql + if self.is_adding() { "" } else { " ANALYZE;" }
    }

    pub fn wanted(&self) -> impl Iterator<Item = &Draft> {
        self.drafts.iter().filter(|it| it.is_wanted)
    }

    pub fn adopting(&self) -> impl Iterator<Item = &Draft> {
        self.wanted().filter(|it| it.adopts(self.options.roles.no_owner))
    }

    /// For the transaction that makes the load count.
    pub fn last_words(&self) -> String {
        let all = self.roles.deferred.iter().cloned().chain(self.adopting().flat_map(Draft::memberships));
        all.chain(["DROP ROLE howdah_load".to_owned()]).map(|statement| statement + ";").collect()
    }

    pub fn closing(&mut self) -> Result<String> {
        ensure!(
            self.open_dumps == 0,
            "it is cut short: it lacks the last lines that pg_dump writes. Copy or dump it again"
        );
        if self.wanted().next().is_none() && self.roles.defined.is_empty() && self.roles.unchanged.is_empty() {
            bail!("it holds nothing to load: no table, no other object and no role");
        }
        let commit = if self.is_adding() { self.last_words() + "COMMIT;" } else { String::new() };
        Ok(format!("\n{} {commit}\n", self.leave()))
    }
}

/// Where a statement names the database that it is about.
fn database_named(statement: &Statement) -> Option<usize> {
    let within = |beginnings: &[&str], words| statement.after(beginnings).and_then(|_| statement.find(words));
    (statement.after(&["CREATE DATABASE", "ALTER DATABASE"]))
        .or_else(|| within(&["GRANT", "REVOKE", "COMMENT", "SECURITY LABEL"], "ON DATABASE"))
        .or_else(|| within(&["ALTER ROLE"], "IN DATABASE"))
}

/// From the arguments of `\connect`: a name, or for an odd one `-reuse-previous=on "dbname='NAME'"`.
fn database_in(arguments: &str) -> Option<String> {
    let arguments = arguments.trim().trim_start_matches("-reuse-previous=on").trim().trim_end_matches(';');
    let Some(quoted) = arguments.strip_prefix('"') else {
        return arguments.split_whitespace().next().map(str::to_owned);
    };
    let name = quoted.rsplit_once('"')?.0.replace("\"\"", "\"");
    let Some(value) = name.strip_prefix("dbname='").and_then(|it| it.strip_suffix('\'')) else { return Some(name) };
    Some(value.split("\\\\").map(|part| part.replace("\\'", "'")).collect::<Vec<_>>().join("\\"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn connect_is_read_as_each_version_writes_it() {
        for (arguments, name) in [
            ("shop", "shop"),
            ("shop;", "shop"),
            ("shop ann", "shop"),
            ("\"My \"\"Shop\"", "My \"Shop"),
            (r#"-reuse-previous=on "dbname='it\'s \\ ""ours""'""#, "it's \\ \"ours\""),
        ] {
            assert_eq!(database_in(arguments).as_deref(), Some(name));
        }
    }
}
