//! Databases, their owners, and the group through which their readers read.

use std::collections::BTreeSet;

use anyhow::Result;
use howdah_contract::flaws::entry;
use howdah_contract::provision::{Database, MAX_NAME_BYTES, OWN_PREFIX, Provision};
use howdah_crds::names;

use super::{Problems, Session, ident, roles};

const STATE: &str = "
    SELECT (SELECT pg_get_userbyid(datdba)::text FROM pg_database WHERE datname = $1::text),
           (SELECT datallowconn AND datconnlimit <> -2 FROM pg_database WHERE datname = $1::text),
           EXISTS (SELECT FROM pg_roles WHERE rolname = $2::text)";
const READERS: &str = "
    SELECT pg_get_userbyid(member)::text, pg_get_userbyid(grantor)::text FROM pg_auth_members
    WHERE pg_get_userbyid(roleid) = $1::text";

pub fn path(database: &Database) -> String {
    entry("spec.databases", &database.name)
}

pub fn readers_group(database: &Database) -> String {
    let named = |name: &str| format!("{OWN_PREFIX}readers_{name}");
    Some(named(&database.name))
        .filter(|group| group.len() <= MAX_NAME_BYTES)
        .unwrap_or(named(&names::digest(&database.name)))
}

/// Returns those that exist, and take connections.
pub async fn keep<'a>(
    session: &Session,
    wanted: &'a Provision,
    major: u32,
    problems: &mut Problems,
) -> Result<Vec<&'a Database>> {
    let mut open = Vec::new();
    for database in &wanted.databases {
        let (path, group) = (path(database), readers_group(database));
        let row = session.0.query_one(STATE, &[&database.name, &group]).await?;
        let (owner, is_open, has_group): (_, Option<bool>, bool) = (row.try_get(0)?, row.try_get(1)?, row.try_get(2)?);
        let remedy = if database.absent {
            "Drop what holds it in SQL"
        } else {
            "Add its owner to spec.roles, or correct the entry"
        };
        if !session.run(&path, remedy, definition(database, owner, has_group), problems).await? || database.absent {
            continue;
        }
        if has_group || !database.readers.is_empty() {
            let (mut statements, mut missing): (Vec<String>, BTreeSet<String>) = (Vec::new(), database.readers.clone());
            for row in session.0.query(READERS, &[&group]).await? {
                let (member, grantor): (&str, &str) = (row.try_get(0)?, row.try_get(1)?);
                missing.remove(member);
                statements.extend(
                    (!database.readers.contains(member)).then(|| roles::revocation(&group, member, grantor, major)),
                );
            }
            statements.extend(missing.iter().map(|reader| format!("GRANT {} TO {}", ident(&group), ident(reader))));
            session.run(&format!("{path}.readers"), "Add that role to spec.roles", statements, problems).await?;
        }
        open.extend(is_open.unwrap_or(true).then_some(database));
    }
    Ok(open)
}

/// `owner` is None if there is no such database.
fn definition(database: &Database, owner: Option<&str>, has_group: bool) -> Vec<String> {
    let (name, wanted, group) = (ident(&database.name), ident(&database.owner), ident(&readers_group(database)));
    let statements = if database.absent {
        [owner.map(|_| format!("DROP DATABASE {name} WITH (FORCE)")), has_group.then(|| format!("DROP ROLE {group}"))]
    } else {
        let own = match owner {
            None => Some(format!("CREATE DATABASE {name} OWNER {wanted}")),
            Some(owner) => (database.is_listed && owner != database.owner)
                .then(|| format!("ALTER DATABASE {name} OWNER TO {wanted}")),
        };
        [own, (!has_group && !database.readers.is_empty()).then(|| format!("CREATE ROLE {group}"))]
    };
    statements.into_iter().flatten().collect()
}
