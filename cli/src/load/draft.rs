//! A database that is loaded under a name of Howdah's, and gets its own once all has succeeded.

use anyhow::{Result, bail};
use howdah_contract::pod::APP;

use super::catalog::{Catalog, Contents};
use super::roles::Tenancy;
use crate::sql::{ident, literal};

/// What the superuser owns in a database and another role could: no part of an extension, and no function in C.
const SUPERUSERS: &str = include_str!("adopt.sql");

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Into databases that are new or empty.
    Fill,
    Replace,
    /// Into the database itself, in one transaction.
    Add,
}

#[derive(Clone)]
pub struct Draft {
    pub name: String,
    pub number: usize,
    /// What the dump calls it.
    pub source: Option<String>,
    pub tenancy: Tenancy,
    /// The dump creates it, and does not only connect to it.
    pub is_created: bool,
    /// A statement has run in it that may have made something.
    pub is_touched: bool,
    /// It is to take its name.
    pub is_wanted: bool,
}

impl Draft {
    pub fn new(number: usize, name: &str, source: Option<&str>, catalog: &Catalog) -> Self {
        let namesake = catalog.roles.get(name).filter(|database| *database != "postgres");
        let owner =
            catalog.databases.get(name).map(|database| &database.owner).or(namesake).map_or(APP, String::as_str);
        let tenancy = Tenancy { owner: owner.to_owned(), ..Tenancy::default() };
        Self {
            name: name.to_owned(),
            number,
            source: source.map(str::to_owned),
            tenancy,
            is_created: false,
            is_touched: false,
            is_wanted: false,
        }
    }

    pub fn working_name(&self) -> String {
        format!("howdah_load_{}", self.number)
    }

    /// With the encoding and locale of the database whose place it will take.
    pub fn creation(&self, catalog: &Catalog) -> String {
        let (name, owner) = (self.working_name(), ident(&self.tenancy.owner));
        let locale = catalog.databases.get(&self.name).map_or("", |database| &database.locale);
        format!("CREATE DATABASE {name} OWNER {owner} TEMPLATE template0 {locale}")
    }

    /// What the database of its name holds, if that is empty.
    pub fn heritage<'a>(&self, catalog: &'a Catalog) -> Option<&'a Contents> {
        catalog.databases.get(&self.name).filter(|contents| contents.is_empty())?.contents.as_ref()
    }

    pub fn check(&self, catalog: &Catalog, mode: Mode) -> Result<()> {
        let (name, Some(there)) = (&self.name, catalog.databases.get(&self.name)) else { return Ok(()) };
        match (mode, &there.tie, there.contents.as_ref().map(|example| &example.example)) {
            (Mode::Add, ..) | (Mode::Replace, None, _) | (Mode::Fill, None, Some(None)) => Ok(()),
            (_, Some(tie), _) => {
                bail!("the database {name} has {tie}, which a new one would lack. Load into it with --add")
            }
            (Mode::Fill, None, example) => bail!(
                "the database {name} {}. Give --replace to drop what it holds, --add to load beside that, or another name in --dbname",
                example
                    .cloned()
                    .flatten()
                    .map_or("exists".to_owned(), |draft| format!("is not empty: it has the {draft}"))
            ),
        }
    }

    /// Whether its owner gets what belongs to the superuser, and the rights of the owners that had to be made up.
    pub fn adopts(&self, no_owner: bool) -> bool {
        no_owner || !self.tenancy.is_named
    }

    /// Commands for psql, on one line. What `remember_owners` has seen is left alone.
    pub fn adoption(&self) -> String {
        let kind = "CASE type WHEN 'statistics object' THEN 'statistics' ELSE type END";
        let statement =
            format!("format('ALTER %s %s OWNER TO %I', {kind}, identity, {})", literal(&self.tenancy.owner));
        let is_new = "id NOT IN (SELECT unnest(:'howdah_owned'::oid[]))";
        format!("SELECT {statement} FROM ({}) it WHERE {is_new} \\gexec \\\\", SUPERUSERS.replace('\n', " "))
    }

    pub fn memberships(&self) -> impl Iterator<Item = String> {
        self.tenancy.absent_owners.iter().map(|role| format!("GRANT {} TO {}", ident(role), ident(&self.tenancy.owner)))
    }
}

pub fn remember_owners(mode: Mode) -> String {
    let owned = format!("SELECT id FROM ({}) it WHERE {}", SUPERUSERS.replace('\n', " "), mode == Mode::Add);
    format!("SELECT ARRAY({owned}) AS howdah_owned \\gset \\\\")
}

/// One transaction. `aside` names the database that each draft displaces.
pub fn swap(drafts: &[Draft], aside: impl Fn(&Draft) -> String, last_words: &str) -> String {
    let call = |metadata: &Draft| {
        format!(
            "CALL pg_temp.swap({}, {}, {});",
            literal(&metadata.working_name()),
            literal(&metadata.name),
            literal(&aside(metadata))
        )
    };
    format!("BEGIN; {} {last_words} {} COMMIT;", include_str!("swap.sql"), drafts.iter().map(call).collect::<String>())
}
