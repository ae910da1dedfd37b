//! Roles: their attributes, parameters, memberships and passwords.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use howdah_contract::flaws::entry;
use howdah_contract::provision::{Attribute, Field, OWN_PREFIX, Provision, Rights, Role};
use tokio_postgres::error::SqlState;

use super::passwords::Passwords;
use super::{Problems, Session, ident, literal};

const LIST: &str = "spec.roles";
/// A role's setting, with the fields that its entry had at the last pass as JSON. One that is then taken out of the
/// entry goes back to its default, so that deleting `superuser: true` takes that away.
const DECLARED: &str = "howdah.declared";
/// PostgreSQL takes their values as lists of names, and stores each name quoted.
const LISTS: [&str; 4] = ["local_preload_libraries", "search_path", "session_preload_libraries", "temp_tablespaces"];

/// The flags are in the order of [`Attribute::ALL`].
const ROLES: &str = "
    SELECT rolname::text, ARRAY[rolcanlogin, rolsuper, rolcreatedb, rolcreaterole, rolreplication, rolbypassrls],
           rolconnlimit, rolpassword,
           coalesce((SELECT setconfig FROM pg_db_role_setting WHERE setrole = oid AND setdatabase = 0), '{}')
    FROM pg_authid WHERE rolname = ANY($1::text[])";
const MEMBERSHIPS: &str = "
    SELECT pg_get_userbyid(member)::text, pg_get_userbyid(roleid)::text, pg_get_userbyid(grantor)::text, admin_option,
           NOT to_jsonb(it) @> '{\"inherit_option\": false, \"set_option\": false}'
    FROM pg_auth_members it WHERE pg_get_userbyid(member) = ANY($1::text[])";

#[derive(Clone, Default)]
struct Found {
    rights: Rights,
    verifier: Option<String>,
    memberships: Vec<Membership>,
    declared: BTreeSet<Field>,
}

impl Found {
    /// Whether the field is to be as `rights` has it.
    fn follows(&self, rights: &Rights, field: Field) -> bool {
        !rights.unsaid.contains(&field) || self.declared.contains(&field)
    }
}

#[derive(Clone)]
struct Membership {
    group: String,
    grantor: String,
    /// A role that has created another gets that.
    is_admin: bool,
    /// From PostgreSQL 16 on, such a creator has none of the group's rights.
    gives_rights: bool,
}

async fn find(session: &Session, wanted: &Provision) -> Result<BTreeMap<String, Found>> {
    let (names, mut all) = (wanted.roles.iter().map(|role| &role.name).collect::<Vec<_>>(), BTreeMap::new());
    for row in session.0.query(ROLES, &[&names]).await? {
        let (held, settings): (Vec<bool>, Vec<&str>) = (row.try_get(1)?, row.try_get(4)?);
        let settings = settings.into_iter().filter_map(|setting| setting.split_once('='));
        let mut rights = Rights {
            attributes: Attribute::ALL.into_iter().zip(held).filter_map(|(it, held)| held.then_some(it)).collect(),
            connection_limit: row.try_get(2)?,
            parameters: settings.map(|(name, value)| (name.to_ascii_lowercase(), value.to_owned())).collect(),
            ..Rights::default()
        };
        let declared = rights.parameters.remove(DECLARED).and_then(|json| serde_json::from_str(&json).ok());
        let declared = declared.unwrap_or_default();
        all.insert(row.try_get(0)?, Found { rights, verifier: row.try_get(3)?, memberships: Vec::new(), declared });
    }
    for row in session.0.query(MEMBERSHIPS, &[&names]).await? {
        let membership = Membership {
            group: row.try_get(1)?,
            grantor: row.try_get(2)?,
            is_admin: row.try_get(3)?,
            gives_rights: row.try_get(4)?,
        };
        all.entry(row.try_get(0)?).and_modify(|found: &mut Found| found.memberships.push(membership));
    }
    Ok(all)
}

pub async fn keep(
    session: &Session,
    wanted: &Provision,
    passwords: &mut Passwords,
    major: u32,
    problems: &mut Problems,
) -> Result<()> {
    let (found, present) = (find(session, wanted).await?, || wanted.roles.iter().filter(|role| !role.absent));
    let mut defined = Vec::new();
    for role in present() {
        let verifier = match &role.login {
            Some(login) => {
                passwords.verifier(&login.key, found.get(&role.name).and_then(|role| role.verifier.clone())).await?
            }
            None => None,
        };
        let statements = definition(role, found.get(&role.name), verifier);
        if session.run(&entry(LIST, &role.name), "Correct the entry", statements, problems).await? {
            defined.extend(role.rights.as_ref().map(|rights| (role, rights)));
        }
    }
    // All groups exist by now.
    for (role, rights) in defined {
        let (path, found) = (entry(LIST, &role.name), found.get(&role.name).cloned().unwrap_or_default());
        let mut declared: BTreeSet<Field> = Field::all().filter(|field| !rights.unsaid.contains(field)).collect();
        if found.follows(rights, Field::MemberOf) {
            let statements = memberships(&role.name, &rights.member_of, &found.memberships, major);
            let remedy = "Add that role to spec.roles, or correct the list";
            let is_done = session.run(&format!("{path}.memberOf"), remedy, statements, problems).await?;
            declared.extend((!is_done).then_some(Field::MemberOf));
        }
        if found.follows(rights, Field::Parameters) {
            let statements = parameters(&role.name, &rights.parameters, &found.rights.parameters);
            let remedy = "Correct or remove the parameter";
            let is_done = session.run(&format!("{path}.parameters"), remedy, statements, problems).await?;
            declared.extend((!is_done).then_some(Field::Parameters));
        }
        if declared != found.declared {
            let json = literal(&serde_json::to_string(&declared)?);
            let note = format!("ALTER ROLE {} SET {DECLARED} = {json}", ident(&role.name));
            session.run(&path, "Correct the entry", vec![note], problems).await?;
        }
    }
    Ok(())
}

pub async fn drop_absent(session: &Session, wanted: &Provision, problems: &mut Problems) -> Result<()> {
    if !wanted.roles.iter().any(|role| role.absent) {
        return Ok(());
    }
    let found = find(session, wanted).await?;
    for (role, found) in
        wanted.roles.iter().filter(|role| role.absent).filter_map(|role| Some((role, found.get(&role.name)?)))
    {
        let (path, name) = (entry(LIST, &role.name), ident(&role.name));
        // It is locked out even if it cannot be dropped.
        let lock = found.rights.attributes.contains(&Attribute::Login).then(|| format!("ALTER ROLE {name} NOLOGIN"));
        session.run(&path, "", lock.into_iter().collect(), problems).await?;
        let dropped = session.0.batch_execute(&format!("DROP ROLE {name}")).await;
        let remedy = match dropped.as_ref().err().and_then(|error| error.code()) {
            Some(&SqlState::DEPENDENT_OBJECTS_STILL_EXIST) => format!(
                "It can no longer log in. In each database, run REASSIGN OWNED BY {name} TO a new owner, and then DROP OWNED BY {name}"
            ),
            _ => "Drop it in SQL".to_owned(),
        };
        problems.note(&path, &remedy, dropped)?;
    }
    Ok(())
}

fn definition(role: &Role, found: Option<&Found>, verifier: Option<&str>) -> Vec<String> {
    let mut options = Vec::new();
    match (&role.rights, found) {
        (Some(rights), _) => {
            let fresh = Found { rights: Rights { connection_limit: -1, ..Rights::default() }, ..Found::default() };
            let found = found.unwrap_or(&fresh);
            let differs = |attribute: &Attribute| {
                rights.attributes.contains(attribute) != found.rights.attributes.contains(attribute)
            };
            let changed = Attribute::ALL
                .into_iter()
                .filter(|attribute| differs(attribute) && found.follows(rights, Field::Attribute(*attribute)));
            let word = |attribute| {
                format!("{}{attribute:?}", if rights.attributes.contains(&attribute) { "" } else { "NO" })
                    .to_uppercase()
            };
            options.extend(changed.map(word));
            if rights.connection_limit != found.rights.connection_limit && found.follows(rights, Field::ConnectionLimit)
            {
                options.push(format!("CONNECTION LIMIT {}", rights.connection_limit));
            }
        }
        (None, None) => options.push("LOGIN".to_owned()),
        _ => {}
    }
    let is_new = |verifier: &&str| found.is_none_or(|found| found.verifier.as_deref() != Some(verifier));
    options.extend(verifier.filter(is_new).map(|verifier| format!("PASSWORD {}", literal(verifier))));
    let verb = if found.is_some() { "ALTER" } else { "CREATE" };
    (!options.is_empty() || found.is_none())
        .then(|| format!("{verb} ROLE {} {}", ident(&role.name), options.join(" ")))
        .into_iter()
        .collect()
}

/// From PostgreSQL 16 on, each grantor's grant is one of its own.
pub fn revocation(group: &str, member: &str, grantor: &str, major: u32) -> String {
    let by = if major >= 16 { format!(" GRANTED BY {}", ident(grantor)) } else { String::new() };
    format!("REVOKE {} FROM {}{by} CASCADE", ident(group), ident(member))
}

fn memberships(role: &str, wanted: &BTreeSet<String>, found: &[Membership], major: u32) -> Vec<String> {
    let extra = found
        .iter()
        .filter(|held| !wanted.contains(&held.group) && !held.is_admin && !held.group.starts_with(OWN_PREFIX));
    let missing = wanted.iter().filter(|group| found.iter().all(|held| held.group != **group || !held.gives_rights));
    let options = if major >= 16 { " WITH INHERIT TRUE, SET TRUE" } else { "" };
    let grants = missing.map(|group| format!("GRANT {} TO {}{options}", ident(group), ident(role)));
    extra.map(|held| revocation(&held.group, role, &held.grantor, major)).chain(grants).collect()
}

fn parameters(role: &str, wanted: &BTreeMap<String, String>, found: &BTreeMap<String, String>) -> Vec<String> {
    let role = ident(role);
    let extra = found.keys().filter(|name| !wanted.contains_key(*name));
    let mut statements: Vec<String> = extra.map(|name| format!("ALTER ROLE {role} RESET {}", ident(name))).collect();
    for (name, value) in wanted {
        let parts = |text: &String| if LISTS.contains(&name.as_str()) { split(text) } else { vec![text.clone()] };
        if found.get(name).map(parts) != Some(parts(value)) {
            let values: Vec<String> = parts(value).iter().map(|part| literal(part)).collect();
            statements.push(format!("ALTER ROLE {role} SET {} = {}", ident(name), values.join(", ")));
        }
    }
    statements
}

/// The names in a list such as `"$user", public`.
fn split(list: &str) -> Vec<String> {
    let mut quoted = false;
    let is_separator = |c| {
        quoted ^= c == '"';
        c == ',' && !quoted
    };
    let unquote = |name: &str| match name.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
        Some(inner) => inner.replace("\"\"", "\""),
        None => name.to_ascii_lowercase(),
    };
    list.split(is_separator).map(str::trim).map(unquote).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_form_of_the_declared_fields_is_fixed() {
        let stored = r#"["Superuser","Createdb","Createrole","Replication","Bypassrls","ConnectionLimit","MemberOf","Parameters"]"#;
        assert_eq!(serde_json::from_str::<Vec<Field>>(stored).unwrap(), Field::all().collect::<Vec<_>>());
    }

    #[test]
    fn a_list_equals_the_form_in_which_it_is_stored() {
        let one = |value: &str| BTreeMap::from([("search_path".to_owned(), value.to_owned())]);
        assert_eq!(parameters("r", &one(r#"$user,Public,"a,""B""#), &one(r#""$user", public, "a,""B""#)), [""; 0]);
        assert_eq!(parameters("r", &one("a, it's"), &one("a")), [r#"ALTER ROLE "r" SET "search_path" = 'a', 'it''s'"#]);
    }
}
