//! What the server has before a load.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use serde::Deserialize;

use super::control::Control;
use super::session::Pod;

/// Others count as in use.
const MOST_EXAMINED: usize = 256;

const SERVER: &str = "
    SELECT json_build_object(
        'jobs', current_setting('max_parallel_workers')::int,
        'roles', (SELECT json_agg(rolname) FROM pg_roles),
        'memberships', (SELECT coalesce(json_agg(ARRAY[pg_get_userbyid(roleid), pg_get_userbyid(member)]), '[]') FROM pg_auth_members),
        'extensions', (SELECT json_agg(name) FROM pg_available_extensions),
        'databases', (SELECT json_object_agg(datname, json_build_object(
            'owner', pg_get_userbyid(datdba),
            'is_open', datallowconn AND datconnlimit <> -2,
            'locale', format('ENCODING %L LC_COLLATE %L LC_CTYPE %L', pg_encoding_to_char(encoding), datcollate, datctype)
                || CASE it ->> 'datlocprovider'
                    WHEN 'c' THEN ' LOCALE_PROVIDER libc'
                    WHEN 'b' THEN format(' LOCALE_PROVIDER builtin BUILTIN_LOCALE %L', it ->> 'datlocale')
                    WHEN 'i' THEN format(' LOCALE_PROVIDER icu ICU_LOCALE %L', coalesce(it ->> 'datlocale', it ->> 'daticulocale'))
                    ELSE '' END,
            'tie', (SELECT 'the slot ' || slot_name FROM pg_replication_slots WHERE datoid = d.oid
                    UNION ALL SELECT 'the subscription ' || subname FROM pg_subscription WHERE subdbid = d.oid LIMIT 1)))
            FROM pg_database d, to_jsonb(d) it))::jsonb;";

const CONTENTS: &str = "
    SELECT jsonb_build_object(
        'example', (SELECT (pg_identify_object(class, id, 0)).type || ' ' || (pg_identify_object(class, id, 0)).identity FROM (
            SELECT tableoid, oid FROM pg_class WHERE relkind IN ('r', 'p', 'v', 'm', 'S', 'f', 'c') AND relpersistence <> 't'
            UNION ALL SELECT tableoid, oid FROM pg_proc
            UNION ALL SELECT tableoid, oid FROM pg_type WHERE typtype IN ('d', 'e', 'r')
            UNION ALL SELECT tableoid, oid FROM pg_namespace WHERE nspname !~ '^(pg_|public$)'
            UNION ALL SELECT tableoid, oid FROM pg_foreign_server
            UNION ALL SELECT 'pg_largeobject'::regclass, oid FROM pg_largeobject_metadata) it (class, id)
            WHERE (id >= 16384 OR class = 'pg_largeobject'::regclass)
              AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid) = (class, id) AND deptype IN ('e', 'i'))
            LIMIT 1),
        'extensions', (SELECT coalesce(json_agg(ARRAY[extname::text, extnamespace::regnamespace::text] ORDER BY oid), '[]') FROM pg_extension WHERE oid >= 16384));";

#[derive(Clone, Default, Deserialize)]
pub struct Catalog {
    pub jobs: usize,
    pub roles: BTreeSet<String>,
    /// Each a role, and a member of it.
    pub memberships: BTreeSet<(String, String)>,
    /// Those that the image has.
    pub extensions: BTreeSet<String>,
    pub databases: BTreeMap<String, Database>,
}

#[derive(Clone, Default, Deserialize)]
pub struct Database {
    pub owner: String,
    is_open: bool,
    /// As options of `CREATE DATABASE`.
    pub locale: String,
    /// What would not outlast it, though another of its name took its place.
    pub tie: Option<String>,
    /// None if it was not examined.
    pub contents: Option<Contents>,
}

#[derive(Clone, Default, Deserialize)]
pub struct Contents {
    /// Something in it that no extension has made.
    pub example: Option<String>,
    /// Each with its schema, which is quoted.
    pub extensions: Vec<(String, String)>,
}

impl Database {
    pub fn is_empty(&self) -> bool {
        self.contents.as_ref().is_some_and(|contents| contents.example.is_none())
    }
}

impl Catalog {
    /// Looks into the database `target`, and with `all` into the others too.
    pub async fn read(control: &mut Control, pod: &Pod, target: &str, all: bool) -> Result<Self> {
        let mut catalog: Self = serde_json::from_str(&control.run(SERVER).await?).context("cannot read the catalog")?;
        let is_wanted = |name: &str| name == target || all && !["postgres", "template1"].contains(&name);
        let mut wanted: Vec<_> =
            catalog.databases.iter_mut().filter(|(name, it)| it.is_open && is_wanted(name)).collect();
        wanted.sort_by_key(|(name, _)| *name != target);
        wanted.truncate(MOST_EXAMINED);
        let found = contents(pod, wanted.iter().map(|(name, _)| name.as_str())).await?;
        wanted.into_iter().zip(found).for_each(|((_, database), contents)| database.contents = Some(contents));
        Ok(catalog)
    }
}

pub async fn contents(pod: &Pod, databases: impl IntoIterator<Item = &str>) -> Result<Vec<Contents>> {
    let script = r#"sql=$(cat); for name; do PGDATABASE=$name $PSQL --command="$sql" || exit; done"#;
    let lines = pod.in_charge(script).args(databases).feed(CONTENTS).await?;
    lines.lines().map(|line| serde_json::from_str(line).context("cannot read the catalog")).collect()
}

/// Gives a draft what the empty database of its name has: grants, default privileges, publications, extensions and the rows
/// of theirs. What the dump has brought too gives an error, and stays.
pub async fn inherit(pod: &Pod, database: &str, draft: &str) -> Result<()> {
    let script = r#"sql=$(PGDATABASE=$1 pg_dump --no-subscriptions) &&
        printf '%s\n' "$sql" | PGDATABASE=$2 $PSQL --set=ON_ERROR_STOP=0 >/dev/null"#;
    pod.in_charge(script).args([database, draft]).output().await.map(drop)
}
