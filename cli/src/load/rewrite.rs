//! Turns a dump's script into one that fills drafts, piece by piece and with no I/O.

use anyhow::{Context, Result, bail, ensure};

use super::catalog::{Catalog, Contents};
use super::draft::{self, Draft, Mode};
use super::foreign::is_no_users_database;
use super::lexer::Piece;
use super::omissions::{self, Omissions};
use super::roles::{self, Fate, Roles};
use super::statement::Statement;
use crate::sql::ident;

const MOST_DATABASES: usize = 256;
/// Howdah needs that database for itself, so what a dump has in it goes elsewhere.
const MAINTENANCE: &str = "postgres";
const MAINTENANCE_MOVED: &str = "old_postgres";
const TRANSACTIONS: &[&str] = &["BEGIN", "START TRANSACTION", "COMMIT", "END"];
const CONTENT: &[&str] = &["CREATE", "COPY", "INSERT"];
/// People's scripts often begin with these, before they create their database.
const PERHAPS_CONTENT: &[&str] = &["UPDATE", "DELETE", "MERGE", "WITH", "DO", "CALL", "SELECT", "IMPORT"];
/// psql's commands that change nothing in the database. Every other is refused, so none is left for `\restrict` to stop.
const IDLE_COMMANDS: &[&str] = &["restrict", "unrestrict", "encoding", "echo", "qecho", "timing", "pset", "x"];

#[derive(Clone)]
pub struct Options {
    pub mode: Mode,
    pub database: String,
    /// The user has named that database, and so it wins over the dump's name.
    pub is_chosen: bool,
    pub default_locale: bool,
    pub is_confirmed: bool,
    pub roles: roles::Ownership,
    pub omissions: omissions::Exclusions,
}

pub struct Rewriter {
    options: Options,
    pub catalog: Catalog,
    /// Those of the empty database that the dump has yet to install. A dump of some tables names none that they need.
    extensions: Vec<(String, String)>,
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
    pub fn new(options: Options, catalog: Catalog) -> Self {
        let first = Draft::new(0, &options.database, None, &catalog);
        let heritage = first.heritage(&catalog).filter(|_| options.mode != Mode::Add);
        Self {
            extensions: heritage.map(|found| found.extensions.clone()).unwrap_or_default(),
            roles: Roles::new(catalog.roles.clone(), options.roles),
            omissions: Omissions::new(options.omissions.clone(), &catalog.extensions),
            drafts: vec![first],
            options,
            catalog,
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
        (!self.is_adding()).then(|| self.drafts[0].creation(&self.catalog) + ";")
    }

    pub fn check_first(&self) -> Result<()> {
        self.drafts[0].check(&self.catalog, self.options.mode)
    }

    /// On one line, like all that is added, so that an error's line is the file's.
    pub fn opening(&self) -> String {
        let begin = if self.is_adding() { "BEGIN;" } else { "" };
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
        let Some(source) = database_in(rest).filter(|name| name != "-") else { return Ok(String::new()) };
        let next = self.draft_of(&source);
        let leaving = if next.is_some() && next == self.current { String::new() } else { self.leave() };
        self.roles.reconnect();
        if is_no_users_database(&source) {
            (self.current, self.skipped) = (None, source);
            return Ok(leaving);
        }
        let (at, creation) = match next {
            Some(at) => (at, String::new()),
            None => self.add_draft(&source).map(|at| (at, self.drafts[at].creation(&self.catalog) + ";"))?,
        };
        self.current = Some(at);
        Ok(format!("{leaving} {creation} \\connect {} \\\\", self.drafts[at].working_name()))
    }

    fn draft_of(&self, source: &str) -> Option<usize> {
        self.drafts.iter().position(|draft| draft.source.as_deref() == Some(source))
    }

    fn add_draft(&mut self, source: &str) -> Result<usize> {
        let Options { database, is_chosen, mode, .. } = &self.options;
        ensure!(!self.is_adding(), "--add is for a dump of one database's contents, and this one names {source}");
        ensure!(self.drafts.len() <= MOST_DATABASES, "it has more than {MOST_DATABASES} databases. Dump them in parts");
        let is_taken = self.drafts.iter().any(|draft| draft.is_wanted && draft.name == *database);
        let name = match source {
            MAINTENANCE if is_taken || !is_chosen && self.drafts[0].check(&self.catalog, *mode).is_err() => {
                MAINTENANCE_MOVED
            }
            MAINTENANCE => database,
            _ if *is_chosen => database,
            _ => source,
        };
        let mut draft = Draft::new(self.drafts.len(), name, Some(source), &self.catalog);
        if self.roles.was_there(&draft.tenancy.owner) {
            draft.tenancy.is_named = true;
            if !self.catalog.databases.contains_key(name) {
                "postgres".clone_into(&mut draft.tenancy.owner);
            }
        }
        self.drafts.push(draft);
        Ok(self.drafts.len() - 1)
    }

    pub fn want(&mut self, at: usize) -> Result<()> {
        let draft = &self.drafts[at];
        if !draft.is_wanted {
            ensure!(
                !self.drafts.iter().any(|other| other.is_wanted && other.name == draft.name),
                "it has several databases, and two would be called {}. Leave out --dbname, or dump them one by one",
                draft.name
            );
            let is_in_use = self.catalog.databases.get(&draft.name).is_some_and(|database| !database.is_empty());
            ensure!(
                !is_in_use || draft.is_created || draft.name == self.options.database,
                "it connects to {0}, which is not empty, and does not create it. To replace that, give --dbname {0} --replace",
                draft.name
            );
            draft.check(&self.catalog, self.options.mode)?;
            self.drafts[at].is_wanted = true;
        }
        Ok(())
    }

    fn judge(&mut self, statement: &Statement) -> Result<Fate> {
        if statement.tokens.is_empty() || self.omissions.omits(statement, !self.is_adding()) {
            return Ok(Fate::Dropped);
        } else if self.omissions.cleans(statement) {
            ensure!(!self.omissions.are_chosen(), "it would drop what you exclude. Dump it without --clean");
            ensure!(
                self.options.is_confirmed,
                "it drops what it is about to create, as --clean has it. To let it, add --yes"
            );
        }
        if let Some(at) = database_named(statement) {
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
        self.note_content(statement, current)?;
        let fate = self.roles.judge(statement, &mut self.drafts[current].tenancy);
        Ok(safer(statement, self.is_adding()).map_or(fate, Fate::Replaced))
    }

    fn note_content(&mut self, statement: &Statement, current: usize) -> Result<()> {
        if statement.has_at(0, "SELECT pg_catalog . set_config") {
            return Ok(());
        }
        let is_content = statement.begins(CONTENT);
        let may_be = is_content || statement.begins(PERHAPS_CONTENT);
        self.drafts[current].is_touched |= may_be || self.is_adding();
        if let Some(at) = statement.after(&["CREATE EXTENSION IF NOT EXISTS", "CREATE EXTENSION"]) {
            self.extensions.retain(|(name, _)| Some(name) != statement.name(at).as_ref());
            return Ok(());
        } else if may_be && current == 0 && !statement.has_at(0, "CREATE SCHEMA") {
            let install = |(name, schema): (String, String)| {
                format!("CREATE EXTENSION IF NOT EXISTS {} SCHEMA {schema} CASCADE;", ident(&name))
            };
            self.roles.needed.extend(self.extensions.drain(..).map(install));
        }
        if is_content { self.want(current) } else { Ok(()) }
    }

    fn judge_database(&mut self, statement: &Statement, at: usize) -> Result<Fate> {
        let source = statement.name(at).context("the statement names no database")?;
        if statement.has_at(0, "CREATE") {
            return self.create(statement, &source);
        }
        let is_howdahs = statement
            .find("SET")
            .and_then(|at| statement.name(at))
            .is_some_and(|setting| setting.starts_with("howdah."));
        let is_ours = is_howdahs || source == MAINTENANCE || is_no_users_database(&source);
        let first = (source == self.options.database).then_some(0);
        let Some(draft) = self.draft_of(&source).or(first).filter(|_| !is_howdahs) else {
            self.omissions.made.extend((!is_ours).then_some(("CHANGES TO THE DATABASE", source)));
            return Ok(Fate::Dropped);
        };
        let name = if self.is_adding() { ident(&source) } else { self.drafts[draft].working_name() };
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
        Ok(Fate::Replaced(statement.with(at..at + 1, &name)))
    }

    fn create(&mut self, statement: &Statement, source: &str) -> Result<Fate> {
        if is_no_users_database(source) {
            return Ok(Fate::Dropped);
        }
        let at = self.add_draft(source)?;
        if source != MAINTENANCE {
            self.drafts[at].is_created = true;
            self.want(at)?;
        }
        let value = |option| statement.find(option).map(|at| at + usize::from(statement.has_at(at, "=")));
        let template = value("TEMPLATE").and_then(|at| statement.name(at));
        ensure!(
            template.is_none_or(|template| template == "default" || is_no_users_database(&template)),
            "a template of your own cannot be copied here"
        );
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
        let Some(draft) = self.current.map(|at| &self.drafts[at]).filter(|draft| draft.is_touched) else {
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
        self.drafts.iter().filter(|draft| draft.is_wanted)
    }

    pub fn adopting(&self) -> impl Iterator<Item = &Draft> {
        self.wanted().filter(|draft| draft.adopts(self.options.roles.no_owner))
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
        self.omissions.ensure_all_were_met()?;
        if self.is_adding() {
            self.drafts[0].is_wanted = self.drafts[0].is_touched;
            self.ensure_something()?;
        }
        let commit = if self.is_adding() { self.last_words() + "COMMIT;" } else { String::new() };
        Ok(format!("\n{} {commit}\n", self.leave()))
    }

    /// Decides on the drafts by what they have come to hold. No database is displaced by nothing.
    pub fn settle(&mut self, contents: &[Contents]) -> Result<()> {
        for (at, found) in contents.iter().enumerate() {
            let Draft { name, is_created, .. } = &self.drafts[at];
            if found.example.is_some() {
                self.want(at)?;
            } else if *is_created {
                let is_free = self.catalog.databases.get(name).is_none_or(|database| database.is_empty());
                ensure!(
                    is_free,
                    "it has nothing in the database {name}, which has data here. If that is to go, drop it first"
                );
            } else {
                self.drafts[at].is_wanted = false;
            }
        }
        self.ensure_something()
    }

    fn ensure_something(&self) -> Result<()> {
        if self.wanted().next().is_none() && self.roles.defined.is_empty() && self.roles.unchanged.is_empty() {
            bail!("it holds nothing to load: no table, no other object and no role");
        }
        Ok(())
    }
}

/// In place of the two statements of a dump that would do lasting harm.
fn safer(statement: &Statement, is_adding: bool) -> Option<Vec<u8>> {
    // That would store any bytes unchecked, and no dump of the database would load again.
    if statement.has_at(0, "SET client_encoding = 'SQL_ASCII'") {
        return Some(
            b"SELECT pg_catalog.set_config('client_encoding', pg_catalog.getdatabaseencoding(), false)".to_vec(),
        );
    }
    // No rollback undoes it, and the table may have later rows. So a sequence only goes forward.
    let at = statement.after(&["SELECT pg_catalog . setval (", "SELECT setval ("]).filter(|_| is_adding)?;
    let end = (at + 3..=at + 4).find(|end| statement.has_at(*end, ",") || statement.has_at(*end, ")"))?;
    let step = b" - pg_catalog.pg_sequence_last_value(seqrelid)) * sign(seqincrement) > 0 IS NOT FALSE";
    let (sequence, value) = (statement.part(at..at + 1), statement.part(at + 2..end));
    let is_whole = statement.has_at(at + 1, ",")
        && statement.has_at(statement.tokens.len() - 1, ")")
        && statement.find("FROM").is_none();
    let from = b" FROM pg_catalog.pg_sequence WHERE seqrelid = ";
    is_whole.then(|| [&statement.text[..], from, sequence, b"::regclass AND (", value, b"::numeric", step].concat())
}

/// Where a statement names the database that it is about.
fn database_named(statement: &Statement) -> Option<usize> {
    (statement.after(&["CREATE DATABASE", "ALTER DATABASE"]))
        .or_else(|| statement.object("DATABASE"))
        .or_else(|| statement.after(&["ALTER ROLE", "ALTER USER"]).and_then(|_| statement.find("IN DATABASE")))
}

/// From the arguments of `\connect`: a name, or for an odd one `-reuse-previous=on "dbname='NAME'"`.
fn database_in(arguments: &str) -> Option<String> {
    let arguments = arguments.trim().trim_start_matches("-reuse-previous=on").trim().trim_end_matches(';');
    if let Some(quoted) = arguments.strip_prefix('\'') {
        return Some(quoted.split_once('\'')?.0.to_owned());
    }
    let Some(quoted) = arguments.strip_prefix('"') else {
        return arguments.split_whitespace().next().map(str::to_owned);
    };
    let name = quoted.rsplit_once('"')?.0.replace("\"\"", "\"");
    let Some(value) = name.strip_prefix("dbname='").and_then(|rest| rest.strip_suffix('\'')) else { return Some(name) };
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
            ("'my shop'", "my shop"),
            ("shop ann", "shop"),
            ("\"My \"\"Shop\"", "My \"Shop"),
            (r#"-reuse-previous=on "dbname='it\'s \\ ""ours""'""#, "it's \\ \"ours\""),
        ] {
            assert_eq!(database_in(arguments).as_deref(), Some(name));
        }
    }
}
