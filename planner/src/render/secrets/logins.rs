//! The roles' passwords, and the Secrets that applications log in with.

use std::collections::BTreeMap;

use howdah_contract::pod::secret::CA_CERT;
use howdah_contract::pod::{APP, POSTGRES_PORT};
use howdah_contract::provision::{Login, Provision, Role};
use howdah_contract::uri::{self, Credentials};
use howdah_crds::names;
use howdah_crds::network_spec::Route;
use serde_json::json;

use super::data::secret_of;
use crate::model::kind::Kind;
use crate::model::naming::{fingerprint, passwords_key};
use crate::model::routing;
use crate::model::stored::{SecretData, Stored};
use crate::model::view::View;
use crate::render::object::Object;

pub const PASSWORD: &str = "password";
pub const MAX_PASSWORD_BYTES: usize = 1024;
/// The Services that a role's Secret has keys for, and the prefix of those.
const ROUTES: [(&str, Route); 3] = [("", Route::ReadWrite), ("ro-", Route::ReadOnly), ("pooler-", Route::Pooler)];
/// On `NAME-passwords`, as JSON: by key, the `passwordRevision` that the password was generated for.
const REVISIONS_ANNOTATION: &str = "howdah.dev/revisions";

/// What agents are told. It names the passwords that are stored, so that an agent never reads older ones.
pub fn provision(view: &View) -> Provision {
    let stored = view.snapshot.own(&passwords_key(view.name()));
    let version = stored.and_then(Stored::version).unwrap_or_default();
    let provision = Provision { passwords_version: version.to_owned(), ..view.settings.provision.clone() };
    Provision { revision: fingerprint(&provision), ..provision }
}

/// `echo` ends a password with a newline that nobody meant.
fn usable(text: String) -> Option<String> {
    let text = text.trim_end_matches(['\r', '\n']);
    ((1..=MAX_PASSWORD_BYTES).contains(&text.len()) && !text.contains('\0')).then(|| text.to_owned())
}

fn supplied(view: &View, login: &Login) -> Option<String> {
    usable(view.snapshot.anyones_secret(login.password_secret.as_ref()?).remove(PASSWORD)?)
}

/// The name of the Secret that is to hold the role's password, and does not yet.
pub fn awaited<'a>(view: &View, login: &'a Login) -> Option<&'a String> {
    if supplied(view, login).is_none() { login.password_secret.as_ref() } else { None }
}

/// Whether the spec names this Secret as the user's own.
pub fn is_supplied(view: &View, name: &str) -> bool {
    let passwords =
        view.settings.provision.roles.iter().filter_map(|role| role.login.as_ref()?.password_secret.as_ref());
    passwords.chain(&view.settings.tls.server_secret).any(|supplied| supplied == name)
}

pub struct Passwords {
    by_key: SecretData,
    revisions: BTreeMap<String, i64>,
}

impl Passwords {
    /// A role keeps its last password for as long as its `passwordSecret` is missing.
    pub fn of(view: &View) -> Self {
        let (snapshot, cluster) = (view.snapshot, view.name());
        let noted = snapshot.own(&passwords_key(view.name()));
        let noted = noted.and_then(|secret| secret.annotation(REVISIONS_ANNOTATION));
        let mut revisions: BTreeMap<String, i64> =
            noted.and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default();
        let (mut stored, mut by_key) = (snapshot.secret(names::password_secret(cluster)), SecretData::new());
        let generate = || snapshot.random.password();
        for (role, login) in view.settings.provision.logins() {
            let mut given = snapshot.secret(role.secret(cluster));
            let given = if given.get("username").is_none_or(|username| *username == role.name) {
                given.remove(PASSWORD)
            } else {
                None
            };
            let before = revisions.remove(&login.key).unwrap_or(0);
            // Taking the field out of the spec rotates nothing.
            let revision = if login.revision == 0 { before } else { login.revision };
            revisions.extend((revision != 0).then(|| (login.key.clone(), revision)));
            let kept = match stored.remove(&login.key).and_then(usable) {
                Some(stored) => (revision == before).then_some(stored),
                None => given.and_then(usable),
            };
            by_key.insert(login.key.clone(), supplied(view, login).or(kept).unwrap_or_else(generate));
        }
        Self { by_key, revisions }
    }

    pub fn secret(&self, view: &View) -> Object {
        let mut secret = Object::kept(view.snapshot, passwords_key(view.name()), secret_of(self.by_key.clone()));
        // Pods that an earlier release made mount the key of `app`, and would get no renewed certificate without it.
        for role in view.settings.provision.roles.iter().filter(|role| role.absent && role.name != APP) {
            secret = secret.with_entry(&names::password_key(&role.name), ());
        }
        let revisions = Some(&self.revisions)
            .filter(|revisions| !revisions.is_empty())
            .map(|revisions| json!(revisions).to_string());
        secret.annotated(REVISIONS_ANNOTATION, revisions)
    }
}

/// One whose password has not come is not made, so that the pods which need it wait too.
pub fn secrets(view: &View, passwords: &Passwords, roots: &str) -> Vec<Object> {
    let secret = |(role, login): (&Role, &Login)| {
        let key = Kind::Secret.named(role.secret(view.name()));
        if is_supplied(view, &key.name) || awaited(view, login).is_some() && view.snapshot.own(&key).is_none() {
            return None;
        }
        let entries = entries(view, &role.name, &login.database, passwords.by_key.get(&login.key)?, roots);
        let is_stale = |key: &String| entries.iter().all(|(present, _)| present != key);
        let of_route = |(prefix, _)| service_keys().chain(external_keys()).map(move |key| format!("{prefix}{key}"));
        let stale: Vec<String> = ROUTES.into_iter().flat_map(of_route).filter(is_stale).collect();
        let secret = Object::owned(view.snapshot, key, secret_of(entries));
        Some(stale.iter().fold(secret, |secret, key| secret.with_entry(key, ())))
    };
    view.settings.provision.logins().filter_map(secret).collect()
}

/// For each Service, after its prefix.
fn service_keys() -> impl Iterator<Item = String> {
    ["host"].into_iter().chain(uri::KEYS).map(str::to_owned)
}

fn external_keys() -> impl Iterator<Item = String> {
    ["host", "port"].into_iter().chain(uri::EXTERNAL_KEYS).map(|key| format!("external-{key}"))
}

fn entries(view: &View, role: &str, database: &str, password: &str, roots: &str) -> Vec<(String, String)> {
    let (host, namespace) = (view.service(Route::ReadWrite), &view.snapshot.namespace);
    let far = view.environment.service_host(&host, namespace);
    let credentials = Credentials { role, password: Some(password), database };
    let uris = |host: &str| credentials.uris(host, POSTGRES_PORT);
    let [far_uri, far_jdbc, ..] = uris(&far);
    let line = [database, role, password].map(|text| text.replace('\\', "\\\\").replace(':', "\\:")).join(":");
    let common = [
        ("username", role.to_owned()),
        ("user", role.to_owned()),
        (PASSWORD, password.to_owned()),
        ("dbname", database.to_owned()),
        ("database", database.to_owned()),
        ("port", POSTGRES_PORT.to_string()),
        ("fqdn-uri", far_uri),
        ("fqdn-jdbc-uri", far_jdbc),
        ("pgpass", format!("{host}:{POSTGRES_PORT}:{line}\n")),
        (CA_CERT, roots.to_owned()),
        ("type", "postgresql".to_owned()),
        ("provider", "howdah".to_owned()),
    ];
    let mut entries = Vec::from(common.map(|(key, value)| (key.to_owned(), value)));
    for (prefix, route) in ROUTES {
        if route == Route::Pooler && view.settings.pooler.is_none() {
            continue;
        }
        if let Some((host, port)) = routing::external(view, route) {
            let values = [host.clone(), port.to_string()].into_iter().chain(credentials.external_uris(&host, port));
            entries.extend(external_keys().map(|key| format!("{prefix}{key}")).zip(values));
        }
        let near = format!("{}.{namespace}", view.service(route));
        let values = [view.service(route)].into_iter().chain(uris(&near));
        entries.extend(service_keys().map(|key| format!("{prefix}{key}")).zip(values));
    }
    entries
}
