//! The roles and databases that a cluster is to have, checked and with every default filled in.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use howdah_crds::names;
use howdah_crds::provision_spec::{self as spec, Extension, KeyRef, Publication};
use howdah_crds::text::{excerpt, given};
use serde::{Deserialize, Serialize};

use crate::flaws::{self, Flaws, entry};
use crate::pod::APP;

/// Of the roles and slots that Howdah makes for itself.
pub const OWN_PREFIX: &str = "howdah_";
/// PostgreSQL would cut a longer name in silence.
pub const MAX_NAME_BYTES: usize = 63;
/// Managed services keep these for themselves.
pub const CLOUDS_DATABASES: [&str; 5] = ["rdsadmin", "cloudsqladmin", "alloydbadmin", "azure_maintenance", "azure_sys"];
pub const TEMPLATES: [&str; 2] = ["template0", "template1"];
/// It is stored in a ConfigMap, and twice in the resource.
const MAX_JSON_BYTES: usize = 128 << 10;

/// What the primary's agent is told. It holds no password.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Provision {
    /// A digest of the rest, by which the agent says what it has carried out.
    pub revision: String,
    /// The `resourceVersion` of `NAME-passwords`.
    pub passwords_version: String,
    pub roles: Vec<Role>,
    pub databases: Vec<Database>,
    /// Whether PgBouncer is to be able to look up verifiers.
    pub pooler: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Role {
    pub name: String,
    pub absent: bool,
    /// None for `app` while the spec does not list it. All but its password is then left to SQL.
    pub rights: Option<Rights>,
    pub login: Option<Login>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Rights {
    pub attributes: BTreeSet<Attribute>,
    pub connection_limit: i32,
    pub member_of: BTreeSet<String>,
    pub parameters: BTreeMap<String, String>,
    /// What the entry does not give, and so leaves to SQL. Above, each has its default.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub unsaid: BTreeSet<Field>,
}

/// A field of a role's entry that can be left out. Roles note these names, so none may change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Field {
    ConnectionLimit,
    MemberOf,
    Parameters,
    #[serde(untagged)]
    Attribute(Attribute),
}

impl Field {
    pub fn all() -> impl Iterator<Item = Self> {
        let attributes =
            Attribute::ALL.into_iter().filter(|attribute| *attribute != Attribute::Login).map(Self::Attribute);
        attributes.chain([Self::ConnectionLimit, Self::MemberOf, Self::Parameters])
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Attribute {
    Login,
    Superuser,
    Createdb,
    Createrole,
    Replication,
    Bypassrls,
}

impl Attribute {
    pub const ALL: [Self; 6] =
        [Self::Login, Self::Superuser, Self::Createdb, Self::Createrole, Self::Replication, Self::Bypassrls];
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Login {
    /// The key of its password in `NAME-passwords`.
    pub key: String,
    pub password_secret: Option<String>,
    pub revision: i64,
    secret_name: Option<String>,
    pub database: String,
}

impl Role {
    /// The Secret for applications.
    pub fn secret(&self, cluster: &str) -> String {
        let chosen = self.login.as_ref().and_then(|login| login.secret_name.clone());
        chosen.unwrap_or_else(|| names::role_secret(cluster, &self.name))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Database {
    pub name: String,
    pub absent: bool,
    pub owner: String,
    /// False for `app` while the spec does not list it. Its owner is then left to SQL.
    pub is_listed: bool,
    pub readers: BTreeSet<String>,
    pub extensions: Vec<Extension>,
    pub seeds: Vec<Seed>,
    pub publications: Vec<Publication>,
    pub slots: Vec<Slot>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Seed {
    ConfigMap(KeyRef),
    Secret(KeyRef),
}

/// This text is also how a database remembers that the seed has run.
impl fmt::Display for Seed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ConfigMap(KeyRef { name, key }) => write!(f, "configmap/{name}/{key}"),
            Self::Secret(KeyRef { name, key }) => write!(f, "secret/{name}/{key}"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slot {
    pub name: String,
    pub absent: bool,
    pub plugin: String,
}

impl Provision {
    pub fn check(roles: &[spec::Role], databases: &[spec::Database], flaws: &mut Flaws) -> Self {
        let mut checked = Self::default();
        checked.databases.extend(databases.iter().map(|entry| database(entry, roles, flaws)));
        if databases.iter().all(|entry| entry.name != APP) {
            checked.databases.push(Database { name: APP.to_owned(), owner: APP.to_owned(), ..Database::default() });
        }
        checked.roles.extend(roles.iter().map(|entry| role(entry, &checked.databases, flaws)));
        if roles.iter().all(|entry| entry.name != APP) {
            let implied = spec::Role { name: APP.to_owned(), ..spec::Role::default() };
            checked.roles.push(Role { rights: None, ..role(&implied, &checked.databases, flaws) });
        }
        checked.check_references(flaws);
        if serde_json::json!(checked).to_string().len() > MAX_JSON_BYTES {
            flaws.add("spec.roles and spec.databases", "take more than 128 KiB together: manage some of them in SQL");
        }
        checked
    }

    pub fn logins(&self) -> impl Iterator<Item = (&Role, &Login)> {
        self.roles.iter().filter(|role| !role.absent).filter_map(|role| Some((role, role.login.as_ref()?)))
    }

    pub fn present_databases(&self) -> impl Iterator<Item = &Database> {
        self.databases.iter().filter(|database| !database.absent)
    }

    pub fn needs_logical_wal(&self) -> bool {
        self.present_databases().any(|database| {
            database.slots.iter().any(|slot| !slot.absent)
                || database.publications.iter().any(|publication| !publication.absent)
        })
    }

    fn check_references(&self, flaws: &mut Flaws) {
        let is_absent = |name: &String| self.roles.iter().any(|role| role.absent && role.name == *name);
        let mut refuse_absent = |field: String, mut names: Vec<&String>| {
            names.retain(|name| is_absent(name));
            if let Some(name) = names.first() {
                flaws.add(field, format!("is the role {}, which is marked absent: name another", excerpt(name)));
            }
        };
        for database in self.present_databases() {
            let path = entry("spec.databases", &database.name);
            refuse_absent(format!("{path}.owner"), vec![&database.owner]);
            refuse_absent(format!("One of {path}.readers"), database.readers.iter().collect());
        }
        for role in self.roles.iter().filter(|role| !role.absent) {
            let groups = role.rights.iter().flat_map(|rights| &rights.member_of);
            refuse_absent(format!("One of {}.memberOf", entry("spec.roles", &role.name)), groups.collect());
        }
        once_each("spec.roles", self.roles.iter().map(|role| &role.name), flaws);
        once_each("spec.databases", self.databases.iter().map(|database| &database.name), flaws);
        let slots = self.present_databases().flat_map(|database| &database.slots).filter(|slot| !slot.absent);
        once_each("spec.databases[].slots", slots.map(|slot| &slot.name), flaws);
    }

    /// What can be checked only with the cluster's name.
    pub fn check_secrets(&self, cluster: &str, flaws: &mut Flaws) {
        let mut taken: BTreeSet<String> = names::own_secrets(cluster).into();
        for (role, login) in self.logins() {
            let (path, secret) = (entry("spec.roles", &role.name), role.secret(cluster));
            if login.password_secret.as_ref().is_some_and(|name| names::own_secrets(cluster).contains(name)) {
                flaws.add(format!("{path}.passwordSecret"), "names one of Howdah's own Secrets: name one of yours");
            }
            if !taken.insert(secret.clone()) {
                flaws.add(&path, format!("would get the Secret {secret}, whose name is taken: set its secretName"));
            }
        }
    }
}

fn once_each<'a>(list: &str, names: impl Iterator<Item = &'a String>, flaws: &mut Flaws) {
    let mut seen = BTreeSet::new();
    names.filter(|name| !seen.insert(*name)).for_each(|name| flaws.add(entry(list, name), "is given twice: keep one"));
}

/// `pg_dump` and `pg_upgrade` refuse a line break in a name.
fn check_name(field: impl fmt::Display, name: &str, flaws: &mut Flaws) {
    if name.is_empty() || name.len() > MAX_NAME_BYTES || name.contains(char::is_control) {
        flaws.add(field, format!("must be a name of 1 to {MAX_NAME_BYTES} bytes, on one line"));
    }
}

/// For a role that is named and not defined. `public` would mean everyone.
fn check_role_name(field: impl fmt::Display, name: &str, flaws: &mut Flaws) {
    check_name(&field, name, flaws);
    if name.starts_with(OWN_PREFIX) || ["public", "none"].contains(&name) {
        flaws.add(field, format!("cannot be {}, which PostgreSQL or Howdah reserves: use another", excerpt(name)));
    }
}

fn filled(name: &Option<String>) -> Option<String> {
    name.clone().filter(|name| !name.is_empty())
}

fn role(role: &spec::Role, databases: &[Database], flaws: &mut Flaws) -> Role {
    let (name, path) = (&role.name, entry("spec.roles", &role.name));
    check_role_name(format!("{path}.name"), name, flaws);
    if name == "postgres" || name.starts_with("pg_") {
        flaws.add(format!("{path}.name"), "is reserved: use another, with superuser or memberOf for its rights");
    }
    // A replica's role may join that of the peers, so as to rewind.
    let groups = role.member_of.iter().flatten().filter(|group| *group != crate::pod::PEER_ROLE);
    groups.for_each(|group| check_role_name(format!("{path}.memberOf"), group, flaws));
    let logs_in = role.login.unwrap_or(true);
    let held = [Some(logs_in), role.superuser, role.createdb, role.createrole, role.replication, role.bypass_rls];
    let attributes = || Attribute::ALL.into_iter().zip(held);
    let lacking = attributes().map(|(it, held)| (Field::Attribute(it), held.is_none())).chain([
        (Field::ConnectionLimit, role.connection_limit.is_none()),
        (Field::MemberOf, role.member_of.is_none()),
        (Field::Parameters, role.parameters.is_none()),
    ]);
    let parameters = role.parameters.clone().unwrap_or_default();
    let rights = Rights {
        attributes: attributes().filter_map(|(it, held)| held?.then_some(it)).collect(),
        connection_limit: role.connection_limit.unwrap_or(-1),
        member_of: role.member_of.iter().flatten().cloned().collect(),
        parameters: crate::postgres::session_parameters(&format!("{path}.parameters"), &parameters, flaws),
        unsaid: lacking.filter_map(|(field, lacks)| lacks.then_some(field)).collect(),
    };
    let nearness = |candidate: &&Database| {
        let owns = candidate.owner == *name || name == APP && candidate.name == APP;
        let ties = [owns, rights.member_of.contains(&candidate.owner), candidate.readers.contains(name)];
        (ties.iter().position(|has| *has).unwrap_or(ties.len()), candidate.name != *name, candidate.name != APP)
    };
    let usual = databases.iter().filter(|database| !database.absent).min_by_key(nearness);
    let login = Login {
        key: names::password_key(name),
        password_secret: flaws::name(&role.password_secret, &format!("{path}.passwordSecret"), "Secret", flaws),
        revision: role.password_revision.unwrap_or(0),
        secret_name: flaws::name(&role.secret_name, &format!("{path}.secretName"), "Secret", flaws),
        database: filled(&role.database).unwrap_or(usual.map_or("postgres", |database| &database.name).to_owned()),
    };
    check_name(format!("{path}.database"), &login.database, flaws);
    if !logs_in && (login.password_secret.is_some() || login.secret_name.is_some()) {
        flaws.add(&path, "has login: false, and so no password and no Secret: remove passwordSecret and secretName");
    } else if login.password_secret.is_some() && role.password_revision.is_some() {
        flaws.add(format!("{path}.passwordRevision"), "has no effect with passwordSecret: change that Secret instead");
    }
    Role { name: name.clone(), absent: role.absent, rights: Some(rights), login: logs_in.then_some(login) }
}

fn database(database: &spec::Database, roles: &[spec::Role], flaws: &mut Flaws) -> Database {
    let (name, path) = (&database.name, entry("spec.databases", &database.name));
    check_name(format!("{path}.name"), name, flaws);
    if ["postgres", "template0", "template1"].contains(&name.as_str()) {
        flaws.add(format!("{path}.name"), "is one of PostgreSQL's own databases: use another");
    }
    let namesake = roles.iter().find(|role| role.name == *name && !role.absent).map(|role| role.name.clone());
    let owner = filled(&database.owner).or(namesake).unwrap_or(APP.to_owned());
    check_role_name(format!("{path}.owner"), &owner, flaws);
    database.readers.iter().for_each(|reader| check_role_name(format!("{path}.readers"), reader, flaws));
    let (extensions, publications) = (format!("{path}.extensions"), format!("{path}.publications"));
    once_each(&extensions, database.extensions.iter().map(|extension| &extension.name), flaws);
    once_each(&publications, database.publications.iter().map(|publication| &publication.name), flaws);
    database.publications.iter().for_each(|publication| check_publication(&publications, publication, flaws));
    let seeds = database.init_sql.iter().enumerate();
    Database {
        name: name.clone(),
        absent: database.absent,
        owner,
        is_listed: true,
        readers: database.readers.iter().cloned().collect(),
        extensions: database.extensions.iter().map(|entry| extension(&extensions, entry, flaws)).collect(),
        seeds: seeds.filter_map(|(index, it)| flaws.take(format!("{path}.initSQL[{index}]"), seed(it))).collect(),
        publications: database.publications.clone(),
        slots: database.slots.iter().map(|entry| slot(&format!("{path}.slots"), entry, flaws)).collect(),
    }
}

fn extension(list: &str, given: &Extension, flaws: &mut Flaws) -> Extension {
    let checked = Extension { schema: filled(&given.schema), version: filled(&given.version), ..given.clone() };
    for (field, name) in
        [("name", Some(&given.name)), ("schema", checked.schema.as_ref()), ("version", checked.version.as_ref())]
    {
        name.inspect(|name| check_name(format!("{}.{field}", entry(list, &given.name)), name, flaws));
    }
    checked
}

fn check_publication(list: &str, publication: &Publication, flaws: &mut Flaws) {
    let path = entry(list, &publication.name);
    check_name(format!("{path}.name"), &publication.name, flaws);
    if !publication.absent && publication.all_tables != publication.tables.is_empty() {
        flaws.add(&path, "needs either allTables: true or a list of tables");
    }
    if publication.tables.iter().any(|table| table.trim().is_empty() || table.contains(char::is_control)) {
        flaws.add(format!("{path}.tables"), "must be names as in SQL, such as orders or sales.orders");
    }
}

fn seed(script: &spec::Script) -> Result<Seed, &'static str> {
    let (seed, KeyRef { name, key }) = match (&script.config_map_key_ref, &script.secret_key_ref) {
        (Some(reference), None) => (Seed::ConfigMap(reference.clone()), reference),
        (None, Some(reference)) => (Seed::Secret(reference.clone()), reference),
        _ => return Err("needs either configMapKeyRef or secretKeyRef"),
    };
    let is_valid = names::is_object_name(name) && names::is_key(key);
    is_valid.then_some(seed).ok_or("must have the name of a ConfigMap or Secret, and one of its keys")
}

fn slot(list: &str, slot: &spec::Slot, flaws: &mut Flaws) -> Slot {
    let (name, path) = (&slot.name, entry(list, &slot.name));
    check_name(format!("{path}.name"), name, flaws);
    if name.starts_with(OWN_PREFIX) || !name.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '_')) {
        let advice =
            format!("must have only lower-case letters, digits and underscores, and not start with {OWN_PREFIX}");
        flaws.add(format!("{path}.name"), advice);
    }
    let plugin = given(&slot.plugin).unwrap_or("pgoutput").to_owned();
    check_name(format!("{path}.plugin"), &plugin, flaws);
    Slot { name: name.clone(), absent: slot.absent, plugin }
}
