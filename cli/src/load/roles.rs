//! Fits a dump's roles, owners and grants to the roles that the cluster has.

use std::collections::BTreeSet;

use super::foreign::is_administrator;
use super::statement::Statement;
use crate::sql::{ident, literal};

const DEFINITIONS: &[&str] = &["CREATE ROLE", "CREATE USER", "CREATE GROUP"];
const CHANGES: &[&str] = &["ALTER ROLE", "ALTER USER", "ALTER GROUP"];
const PRIVILEGES: &[&str] = &["GRANT", "REVOKE", "ALTER DEFAULT PRIVILEGES"];
const IMPERSONATIONS: &[&str] = &["SET SESSION AUTHORIZATION", "SET ROLE"];
/// Only a superuser can own these.
const SUPERUSERS_OWN: &[&str] = &["ALTER EVENT TRIGGER", "ALTER FOREIGN DATA WRAPPER"];
const READERS: &str = "howdah_readers_";
const KEYWORDS: &[&str] = &["public", "current_user", "current_role", "session_user", "default", "none"];

#[derive(Clone, Copy, Default, clap::Args)]
pub struct Ownership {
    /// Give everything to the database's owner
    #[arg(short = 'O', long)]
    pub no_owner: bool,
    /// Leave the grants out
    #[arg(short = 'x', long, alias = "no-privileges")]
    pub no_acl: bool,
}

/// What becomes of a statement.
#[derive(Debug, PartialEq, Eq)]
pub enum Fate {
    Kept,
    Dropped,
    Replaced(Vec<u8>),
}

/// Who is to work in one database.
#[derive(Clone, Default)]
pub struct Tenancy {
    pub owner: String,
    /// The dump knows that role, and so has given it all that it should have.
    pub is_named: bool,
    /// Those of [`Roles::invented`] that own something here.
    pub absent_owners: BTreeSet<String>,
    pub other_owners: BTreeSet<String>,
}

#[derive(Default)]
pub struct Roles {
    options: Ownership,
    known: BTreeSet<String>,
    /// All that the dump defines.
    listed: BTreeSet<String>,
    /// Made as the dump defines them.
    pub defined: BTreeSet<String>,
    /// Made with no login, since the dump only names them.
    pub invented: BTreeSet<String>,
    /// The dump defines them too, and they stay as they are.
    pub unchanged: BTreeSet<String>,
    pub with_md5: BTreeSet<String>,
    /// For the transaction that ends the load, since nothing else would undo them.
    pub deferred: Vec<String>,
    /// Statements that must come before the one that was last judged.
    pub needed: String,
    impersonation: Option<String>,
}

impl Statement {
    /// It is among what `pg_restore --no-owner --no-acl` leaves out.
    pub fn is_about_rights(&self) -> bool {
        self.begins(PRIVILEGES) || self.new_owner().is_some()
    }

    pub fn new_owner(&self) -> Option<String> {
        let last = self.tokens.len().checked_sub(1)?;
        let is_so = self.has_at(0, "ALTER") && self.has_at(last.saturating_sub(2), "OWNER TO");
        self.name(last).filter(|_| is_so && self.find("RENAME").is_none())
    }
}

impl Roles {
    pub fn new(known: BTreeSet<String>, options: Ownership) -> Self {
        Self { known, options, ..Self::default() }
    }

    /// A new session is the superuser's again.
    pub fn reconnect(&mut self) {
        self.impersonation = None;
    }

    pub fn is_absent(&self, role: &str) -> bool {
        is_administrator(role) || self.invented.contains(role) || !self.known.contains(role)
    }

    /// The server that was dumped had this role too, which had there all that it should.
    pub fn was_there(&self, role: &str) -> bool {
        !self.options.no_owner && self.listed.contains(role)
    }

    fn need(&mut self, role: &str, tenancy: &mut Tenancy) {
        tenancy.is_named |= role == tenancy.owner;
        if KEYWORDS.contains(&role) || !self.known.insert(role.to_owned()) {
            return;
        }
        self.invented.insert(role.to_owned());
        // A `DO` block may have made it.
        let create = format!("CREATE ROLE {} IN ROLE howdah_load", ident(role));
        let create = format!("DO {};", literal(&format!("BEGIN {create}; EXCEPTION WHEN duplicate_object THEN END")));
        self.needed += &match &self.impersonation {
            Some(again) => format!("RESET SESSION AUTHORIZATION; RESET ROLE; {create} {again};"),
            None => create,
        };
    }

    fn need_owner(&mut self, role: &str, tenancy: &mut Tenancy) {
        self.need(role, tenancy);
        let owners = if self.invented.contains(role) { &mut tenancy.absent_owners } else { &mut tenancy.other_owners };
        owners.extend((!KEYWORDS.contains(&role)).then(|| role.to_owned()));
    }

    /// For a statement about a role itself, which belongs to no database.
    pub fn judge_global(&mut self, statement: &Statement) -> Option<Fate> {
        if statement.has_at(1, "USER MAPPING") {
            return None;
        } else if let Some(at) = statement.after(DEFINITIONS) {
            return Some(self.define(statement, statement.name(at)?));
        } else if let Some(at) = statement.after(CHANGES).or_else(|| statement.object("ROLE")) {
            let role = statement.name(at)?;
            if self.defined.contains(&role) {
                self.with_md5.extend(has_md5(statement).then_some(role));
                return Some(Fate::Kept);
            }
            self.unchanged.extend(Some(role).filter(|role| !is_administrator(role)));
            return Some(Fate::Dropped);
        } else if !statement.begins(&["GRANT", "REVOKE"]) {
            return None;
        }
        let is_membership = statement.find("ON").is_none();
        if !is_membership && statement.object("PARAMETER").is_none() {
            return None;
        }
        let granted = if is_membership && statement.has_at(0, "GRANT") { statement.names(1) } else { Vec::new() };
        let roles = [grantees(statement), granted].concat();
        if !roles.iter().any(|role| is_administrator(role)) {
            roles.iter().for_each(|role| self.need(role, &mut Tenancy::default()));
            // The grantor may have no right to grant here.
            let grantor = statement.find("GRANTED BY").map(|at| at - 2..statement.tokens.len());
            let text = grantor.map_or_else(|| statement.text.clone(), |tokens| statement.with(tokens, ""));
            self.deferred.push(String::from_utf8_lossy(&text).into_owned());
        }
        Some(Fate::Dropped)
    }

    fn define(&mut self, statement: &Statement, role: String) -> Fate {
        self.listed.insert(role.clone());
        if is_administrator(&role) || role.starts_with("pg_") {
            return Fate::Dropped;
        } else if !self.known.insert(role.clone()) {
            self.unchanged.insert(role);
            return Fate::Dropped;
        }
        self.with_md5.extend(has_md5(statement).then(|| role.clone()));
        // psql sends both as one query, and so in one transaction.
        let marked = format!("\\; GRANT howdah_load TO {}", ident(&role));
        self.defined.insert(role);
        Fate::Replaced([&statement.text, marked.as_bytes()].concat())
    }

    pub fn judge(&mut self, statement: &Statement, tenancy: &mut Tenancy) -> Fate {
        let last = statement.tokens.len().saturating_sub(1);
        if let Some(owner) = statement.new_owner() {
            if self.options.no_owner || is_administrator(&owner) || statement.begins(SUPERUSERS_OWN) {
                return Fate::Replaced(statement.with(last..last + 1, "postgres"));
            }
            self.need_owner(&owner, tenancy);
        } else if statement.begins(PRIVILEGES) {
            return self.judge_grant(statement, tenancy);
        } else if let Some(role) = statement.after(IMPERSONATIONS).and(statement.name(last)) {
            self.impersonation = None;
            if self.options.no_owner || is_administrator(&role) {
                return Fate::Replaced(b"RESET SESSION AUTHORIZATION; RESET ROLE".to_vec());
            }
            self.need_owner(&role, tenancy);
            self.impersonation = Some(String::from_utf8_lossy(&statement.text).into_owned());
        } else if statement.begins(&["RESET SESSION AUTHORIZATION", "RESET ROLE"]) {
            self.impersonation = None;
        } else if let Some(at) = statement.after(&["CREATE POLICY"]).and_then(|_| statement.find("TO")) {
            statement.names(at).iter().for_each(|role| self.need(role, tenancy));
        } else if let Some(role) = statement.after(&["CREATE USER MAPPING FOR"]).and_then(|at| statement.name(at)) {
            self.need(&role, tenancy);
        } else if let Some(at) = statement.after(&["CREATE SCHEMA"]).and_then(|_| statement.find("AUTHORIZATION")) {
            statement.name(at).inspect(|role| self.need_owner(role, tenancy));
        }
        Fate::Kept
    }

    fn judge_grant(&mut self, statement: &Statement, tenancy: &mut Tenancy) -> Fate {
        let grantees = grantees(statement);
        let creator =
            statement.after(&["ALTER DEFAULT PRIVILEGES FOR ROLE"]).and_then(|at| Some((at, statement.name(at)?)));
        let is_services = creator.as_ref().is_some_and(|(_, role)| role != "postgres" && is_administrator(role));
        // Readers that the spec lists would otherwise wait for the agent to grant it again.
        let is_wanted =
            |role: &String| !is_administrator(role) || role.starts_with(READERS) && self.known.contains(role);
        if self.options.no_acl || is_services || !grantees.iter().any(is_wanted) {
            return Fate::Dropped;
        }
        grantees.iter().for_each(|role| self.need(role, tenancy));
        match creator {
            // The tables to come will be the owner's.
            Some((at, role)) if self.options.no_owner || role == "postgres" && !tenancy.is_named => {
                return Fate::Replaced(statement.with(at..at + 1, &ident(&tenancy.owner)));
            }
            Some((_, role)) => self.need(&role, tenancy),
            None => {}
        }
        Fate::Kept
    }
}

fn grantees(statement: &Statement) -> Vec<String> {
    let at = statement.find("TO").or_else(|| statement.find("FROM"));
    at.map_or_else(Vec::new, |at| statement.names(at + usize::from(statement.has_at(at, "GROUP"))))
}

fn has_md5(statement: &Statement) -> bool {
    let password = statement.find("PASSWORD").and_then(|at| statement.name(at));
    password.is_some_and(|password| password.len() == 35 && password.starts_with("md5"))
}
