//! What the source has, and which of its databases are taken.

use std::collections::BTreeSet;

use howdah_contract::provision::{CLOUDS_DATABASES, TEMPLATES};
use serde::Deserialize;

use crate::problem::BadSpec;

pub const MOST_ROLES: usize = 10_000;
const MOST_DATABASES: usize = 256;

pub const QUERY: &str = "
    SELECT json_build_object(
        'major', current_setting('server_version_num')::int / 10000,
        'shows_verifiers', has_table_privilege('pg_authid', 'SELECT'),
        'databases', (SELECT json_agg(json_build_object(
            'name', datname,
            'bytes', CASE WHEN has_database_privilege(oid, 'CONNECT') THEN pg_database_size(oid) ELSE 0 END
        ) ORDER BY datname) FROM pg_database WHERE datallowconn AND datconnlimit <> -2))";

#[derive(Deserialize)]
pub struct Inventory {
    major: u32,
    pub shows_verifiers: bool,
    databases: Vec<Database>,
}

#[derive(Deserialize)]
pub struct Database {
    pub name: String,
    pub bytes: u64,
}

impl Inventory {
    pub fn choose(self, named: &BTreeSet<String>, major: u32, roles: usize) -> Result<Vec<Database>, BadSpec> {
        let Self { major: theirs, mut databases, .. } = self;
        databases.retain(|Database { name, .. }| {
            let is_wanted =
                if named.is_empty() { !CLOUDS_DATABASES.contains(&name.as_str()) } else { named.contains(name) };
            is_wanted && !TEMPLATES.contains(&name.as_str())
        });
        let field = "spec.bootstrap.import";
        Err(BadSpec(if theirs > major {
            format!(
                "spec.image: the source has PostgreSQL {theirs}, and the image {major}. Use one of {theirs} or later"
            )
        } else if let Some(name) = named.iter().find(|name| databases.iter().all(|database| database.name != **name)) {
            format!("{field}.databases: the source has no database {name} that can be copied. Correct the name")
        } else if databases.len() > MOST_DATABASES {
            format!("{field}.databases: the source has more than {MOST_DATABASES}. List those to copy")
        } else if roles > MOST_ROLES {
            format!("{field}: the source has more than {MOST_ROLES} roles. Drop some")
        } else {
            return Ok(databases);
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_users_databases_are_taken_or_those_named() {
        let choose = |named: &[&str], major, roles| {
            let all =
                ["postgres", "rdsadmin", "shop", "template1"].map(|name| Database { name: name.into(), bytes: 0 });
            let inventory = Inventory { major: 16, shows_verifiers: true, databases: all.into() };
            match inventory.choose(&named.iter().map(ToString::to_string).collect(), major, roles) {
                Ok(chosen) => chosen.into_iter().map(|database| database.name).collect::<Vec<_>>().join(" "),
                Err(refusal) => refusal.0,
            }
        };
        assert_eq!([choose(&[], 16, 1), choose(&["shop"], 18, MOST_ROLES)], ["postgres shop", "shop"]);
        assert!(choose(&[], 15, 1).starts_with("spec.image: the source has PostgreSQL 16"));
        assert!(choose(&["Shop"], 16, 1).contains("no database Shop"));
        assert!(choose(&[], 16, MOST_ROLES + 1).contains("roles"));
    }
}
