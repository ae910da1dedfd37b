//! The Secrets: the password and the CA, which are kept with the volumes, and the two that are derived from them.

use std::collections::BTreeSet;

use howdah_crds::names;
use howdah_crds::pod::secret::{CA_CERT, PEER_CERT, PEER_KEY, SERVER_CERT, SERVER_KEY};
use howdah_crds::pod::{APP, POSTGRES_PORT};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::ByteString;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use rand::distr::{Alphanumeric, SampleString};
use serde_json::{Value, json};

use super::certificates::{Authority, DAY, Pair};
use super::{Object, fingerprint};
use crate::kind::Kind;
use crate::snapshot::{Instance, SecretData};
use crate::view::View;

/// The key of the role `app` in `NAME-passwords`.
pub const APP_PASSWORD: &str = APP;
const CA_KEY: &str = "ca.key";
const RENEW_ANNOTATION: &str = "howdah.dev/renew-at";
/// A digest of the certificates, which shows an edit.
const ISSUED_ANNOTATION: &str = "howdah.dev/issued";
/// A digest of the names that the server's certificate is to have.
const HOSTS_ANNOTATION: &str = "howdah.dev/hosts";
const RENEW_AFTER_DAYS: i32 = 90;
/// Ample for every kubelet to refresh its pods' files.
const OVERLAP: SignedDuration = SignedDuration::from_hours(1);

/// Each comes after those that it is derived from. Whatever exists and is sound is kept as it is.
pub fn all(view: &View) -> Result<[Object; 4], rcgen::Error> {
    let (cluster, name) = (view.snapshot, view.name());
    // `echo` ends a password with a newline that nobody meant.
    let usable = |text: String| {
        Some(text.trim_end_matches(['\r', '\n']).to_owned()).filter(|it| !it.is_empty() && !it.contains('\0'))
    };
    let password = (cluster.secret(names::password_secret(name)).remove(APP_PASSWORD).and_then(usable))
        .or_else(|| cluster.secret(names::app_secret(name)).remove("password").and_then(usable))
        .unwrap_or_else(|| Alphanumeric.sample_string(&mut rand::rng(), 32));
    let mut stored = cluster.secret(names::ca_secret(name));
    let stored = stored.remove(CA_CERT).zip(stored.remove(CA_KEY));
    let authority = match stored.and_then(|(certificate, key)| Authority::load(Pair { certificate, key })) {
        Some(authority) => authority,
        None => Authority::generate(name, cluster.now)?,
    };
    let hosts = hosts(view);
    let (leaves, renew_at) = leaves(view, &authority, &hosts)?;
    let app = app(view, &password, leaves.get(CA_CERT).cloned().unwrap_or_default());

    let key = |name: String| Kind::Secret.named(name);
    let ca = [(CA_CERT, authority.pair.certificate), (CA_KEY, authority.pair.key)];
    Ok([
        Object::kept(cluster, key(names::password_secret(name)), body([(APP_PASSWORD, password)])),
        Object::kept(cluster, key(names::ca_secret(name)), body(ca)),
        Object::owned(cluster, key(names::certificate_secret(name)), body(leaves.clone()))
            .annotated(ISSUED_ANNOTATION, fingerprint(json!(leaves)))
            .annotated(HOSTS_ANNOTATION, fingerprint(json!(hosts)))
            .annotated(RENEW_ANNOTATION, format!("{renew_at:.0}")),
        Object::owned(cluster, key(names::app_secret(name)), body(app)),
    ])
}

fn body<K: Into<String>>(data: impl IntoIterator<Item = (K, String)>) -> Value {
    let data: Value = data.into_iter().map(|(key, text)| (key, json!(ByteString(text.into_bytes())))).collect();
    json!({"data": data})
}

fn hosts(view: &View) -> Vec<String> {
    let (name, namespace) = (view.name(), &view.snapshot.namespace);
    let services = [names::read_write_service(name), names::read_only_service(name), names::read_service(name)];
    let pod = |instance: &Instance| format!("{}.{}", names::pod(&instance.name), names::pods_service(name));
    let pods: BTreeSet<String> = view.everyone().map(pod).collect();
    let mut hosts = Vec::new();
    for host in services.into_iter().chain(pods) {
        let longest = view.environment.service_host(&host, namespace);
        hosts.extend([format!("{host}.{namespace}"), format!("{host}.{namespace}.svc"), longest, host]);
    }
    hosts.dedup();
    hosts
}

/// The files that agents mount, and when to look at them again. The first CA in `ca.crt` signed the certificates.
///
/// Pods see new files at different times. So a new CA is first trusted, then used, and then the old one is dropped.
fn leaves(view: &View, authority: &Authority, hosts: &[String]) -> Result<(SecretData, Timestamp), rcgen::Error> {
    let (cluster, now) = (view.snapshot, view.snapshot.now);
    let name = names::certificate_secret(view.name());
    let annotation = |key: &str| cluster.own(&Kind::Secret.named(&name))?["metadata"]["annotations"][key].as_str();
    let mut files = cluster.secret(name.clone());
    files.retain(|file, _| [CA_CERT, SERVER_CERT, SERVER_KEY, PEER_CERT, PEER_KEY].contains(&file.as_str()));
    let intact = annotation(ISSUED_ANNOTATION) == Some(&fingerprint(json!(files)));
    let renamed = annotation(HOSTS_ANNOTATION) != Some(&fingerprint(json!(hosts)));
    let latest = now + DAY * RENEW_AFTER_DAYS;
    let due = annotation(RENEW_ANNOTATION).and_then(|text| text.parse::<Timestamp>().ok());
    let due = due.filter(|due| (now..=latest + DAY).contains(due));

    let ca = format!("{}\n", authority.pair.certificate.trim_end());
    let (trusted, renew_at) = match (files.get(CA_CERT).filter(|_| intact), due) {
        // While a new CA is not yet in use, new names wait for the certificate that it is about to sign.
        (Some(trusted), Some(due)) if renamed && trusted.starts_with(&ca) => (trusted.clone(), due),
        (Some(trusted), Some(due)) if trusted.contains(&ca) => return Ok((files, due)),
        (Some(trusted), Some(_)) => {
            files.insert(CA_CERT.to_owned(), format!("{trusted}{ca}"));
            return Ok((files, now + OVERLAP));
        }
        (Some(trusted), None) if !trusted.starts_with(&ca) => {
            (format!("{ca}{}", trusted.replace(&ca, "")), now + OVERLAP)
        }
        (Some(_) | None, _) => (ca, latest),
    };
    let server = authority.server(&names::read_write_service(view.name()), hosts.to_vec(), now)?;
    let peer = authority.peer(now)?;
    let files = [
        (CA_CERT, trusted),
        (SERVER_CERT, server.certificate),
        (SERVER_KEY, server.key),
        (PEER_CERT, peer.certificate),
        (PEER_KEY, peer.key),
    ];
    Ok((files.into_iter().map(|(file, text)| (file.to_owned(), text)).collect(), renew_at))
}

fn app(view: &View, password: &str, ca: String) -> [(&'static str, String); 15] {
    let host = names::read_write_service(view.name());
    let near = format!("{host}.{}", view.snapshot.namespace);
    let far = view.environment.service_host(&host, &view.snapshot.namespace);
    let encoded = utf8_percent_encode(password, NON_ALPHANUMERIC);
    let uri = |host: &str| format!("postgresql://{APP}:{encoded}@{host}:{POSTGRES_PORT}/{APP}");
    let jdbc = |host: &str| format!("jdbc:postgresql://{host}:{POSTGRES_PORT}/{APP}?password={encoded}&user={APP}");
    let escaped = password.replace('\\', "\\\\").replace(':', "\\:");
    [
        ("username", APP.to_owned()),
        ("user", APP.to_owned()),
        ("password", password.to_owned()),
        ("dbname", APP.to_owned()),
        ("database", APP.to_owned()),
        ("port", POSTGRES_PORT.to_string()),
        ("uri", uri(&near)),
        ("jdbc-uri", jdbc(&near)),
        ("fqdn-uri", uri(&far)),
        ("fqdn-jdbc-uri", jdbc(&far)),
        ("pgpass", format!("{host}:{POSTGRES_PORT}:{APP}:{APP}:{escaped}\n")),
        ("host", host),
        (CA_CERT, ca),
        ("type", "postgresql".to_owned()),
        ("provider", "howdah".to_owned()),
    ]
}
