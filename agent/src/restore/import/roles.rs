//! Roles, their memberships and their settings.
//!
//! `pg_dumpall` would do only between like servers: it names grantors that have no right to grant here, and would alter
//! Howdah's own roles.

use howdah_contract::pod::{APP, PEER_ROLE, POOLER_ROLE};
use postgres_protocol::escape::{escape_identifier as ident, escape_literal as literal};
use serde::Deserialize;

use super::inventory::MOST_ROLES;

pub fn query(shows_verifiers: bool) -> String {
    let (table, verifier) = if shows_verifiers { ("pg_authid", "rolpassword") } else { ("pg_roles", "NULL") };
    format!(
        "SELECT coalesce(json_agg(roles), '[]') FROM (
            SELECT rolname AS name, {verifier} AS verifier, rolname = current_user AS asks, rolcanlogin AS login,
                   ARRAY[rolsuper, rolinherit, rolcreaterole, rolcreatedb, rolreplication, rolbypassrls] AS attributes,
                   rolconnlimit AS connections, rolvaliduntil AS until, shobj_description(r.oid, 'pg_authid') AS comment,
                   (SELECT setconfig::text FROM pg_db_role_setting WHERE setrole = r.oid AND setdatabase = 0) AS settings,
                   (SELECT coalesce(json_agg(memberships), '[]') FROM (
                        SELECT pg_get_userbyid(roleid) AS name, bool_or(admin_option) AS admin,
                               bool_or((to_jsonb(m) ->> 'inherit_option')::bool) AS inherit,
                               bool_or((to_jsonb(m) ->> 'set_option')::bool) AS can_set
                        FROM pg_auth_members m WHERE member = r.oid GROUP BY roleid) memberships) AS member_of
            FROM {table} r WHERE rolname !~ '^pg_' AND rolname NOT IN ('postgres', '{PEER_ROLE}', '{POOLER_ROLE}')
            LIMIT {MOST_ROLES} + 1) roles"
    )
}

const ATTRIBUTES: [&str; 6] = ["SUPERUSER", "INHERIT", "CREATEROLE", "CREATEDB", "REPLICATION", "BYPASSRLS"];

/// It has no `Debug`, so that it cannot be logged.
#[derive(Deserialize)]
pub struct Role {
    pub name: String,
    verifier: Option<String>,
    /// It is the one that the import logs in as.
    asks: bool,
    login: bool,
    attributes: [bool; ATTRIBUTES.len()],
    connections: i32,
    until: Option<String>,
    comment: Option<String>,
    settings: Option<String>,
    member_of: Vec<Membership>,
}

#[derive(Deserialize)]
struct Membership {
    name: String,
    admin: bool,
    /// These two came with PostgreSQL 16.
    inherit: Option<bool>,
    can_set: Option<bool>,
}

impl Role {
    fn scram(&self) -> Option<&str> {
        self.verifier.as_deref().filter(|verifier| verifier.starts_with("SCRAM-SHA-256$"))
    }

    pub fn loses_its_login(&self) -> bool {
        self.login && !self.asks && self.scram().is_none()
    }

    fn definition(&self, password: &str) -> String {
        let name = ident(&self.name);
        let switch = |(word, is_on): (&str, bool)| format!(" {}{word}", if is_on { "" } else { "NO" });
        let mut sql = format!("{} ROLE {name}", if self.name == APP { "ALTER" } else { "CREATE" });
        sql.extend(ATTRIBUTES.into_iter().zip(self.attributes).chain([("LOGIN", self.login)]).map(switch));
        let own = (self.asks && !password.is_empty()).then(|| crate::scram::verifier(password.as_bytes()));
        let verifier = self.scram().or(own.as_deref()).or(self.verifier.as_deref());
        sql.extend(verifier.map(|verifier| format!(" PASSWORD {}", literal(verifier))));
        sql.extend(self.until.as_ref().map(|until| format!(" VALID UNTIL {}", literal(until))));
        sql += &format!(" CONNECTION LIMIT {};", self.connections);
        sql.extend(self.comment.as_ref().map(|comment| format!("COMMENT ON ROLE {name} IS {};", literal(comment))));
        // `ALTER ROLE` would quote lists anew, and refuse what only the source's libraries define.
        sql.extend(self.settings.as_ref().map(|settings| {
            format!("INSERT INTO pg_db_role_setting VALUES (0, {}::regrole, {});", literal(&name), literal(settings))
        }));
        sql
    }

    fn grant(&self, Membership { name, admin, inherit, can_set }: &Membership) -> String {
        let options = match inherit.zip(*can_set) {
            Some((inherit, can_set)) => format!("WITH ADMIN {admin}, INHERIT {inherit}, SET {can_set}"),
            None => if *admin { "WITH ADMIN OPTION" } else { "" }.to_owned(),
        };
        format!("GRANT {} TO {} {options};", ident(name), ident(&self.name))
    }
}

/// `password` is that of the role that asks, whose verifier may be hidden.
pub fn script(roles: &[Role], password: &str) -> String {
    // Another cluster of Howdah's has granted to its pooler.
    let pooler = format!("CREATE ROLE {POOLER_ROLE};");
    let grants = roles.iter().flat_map(|role| role.member_of.iter().map(|membership| role.grant(membership)));
    [pooler].into_iter().chain(roles.iter().map(|role| role.definition(password))).chain(grants).collect()
}
