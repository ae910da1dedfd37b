//! When the CA and the certificates under it are renewed.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use howdah_contract::pod::secret::{CA_CERT, PEER_CERT, PEER_KEY, POOLER_CERT, POOLER_KEY, SERVER_CERT, SERVER_KEY};
use howdah_crds::names;
use howdah_crds::network_spec::Route;
use jiff::Timestamp;

use super::certificates::{Authority, Pair};
use super::data::secret_of;
use crate::model::instance::Instance;
use crate::model::kind::Kind;
use crate::model::naming::fingerprint;
use crate::model::routing;
use crate::model::stored::SecretData;
use crate::model::view::View;
use crate::render::object::Object;

const CA_KEY: &str = "ca.key";
const FILES: [&str; 7] = [CA_CERT, SERVER_CERT, SERVER_KEY, PEER_CERT, PEER_KEY, POOLER_CERT, POOLER_KEY];
const RENEW_ANNOTATION: &str = "howdah.dev/renew-at";
/// A digest of the certificates, which shows an edit.
const ISSUED_ANNOTATION: &str = "howdah.dev/issued";
/// A digest of the names that the server's certificate is to have.
const HOSTS_ANNOTATION: &str = "howdah.dev/hosts";
/// Ample for every kubelet to refresh its pods' files.
const OVERLAP: Duration = Duration::from_secs(3600);
/// Two operators' clocks may differ.
const SKEW: Duration = Duration::from_secs(60);

/// A new one once the stored one is half way through its life, or outlasts what the spec now allows.
pub fn authority(view: &View) -> Result<Authority, rcgen::Error> {
    let (now, lifetime) = (view.snapshot.now, view.settings.tls.ca_lifetime);
    let mut stored = view.snapshot.secret(names::ca_secret(view.name()));
    let stored = stored.remove(CA_CERT).zip(stored.remove(CA_KEY));
    let stored = stored.and_then(|(certificate, key)| Authority::load(view.snapshot.random, Pair { certificate, key }));
    let fits = |authority: &Authority| (now + lifetime / 2..=now + lifetime + SKEW).contains(&authority.expires);
    stored.filter(fits).map_or_else(|| Authority::generate(view.snapshot.random, view.name(), now, now + lifetime), Ok)
}

pub fn secret(view: &View, Authority { pair, .. }: Authority) -> Object {
    let key = Kind::Secret.named(names::ca_secret(view.name()));
    Object::kept(view.snapshot, key, secret_of([(CA_CERT, pair.certificate), (CA_KEY, pair.key)]))
}

pub struct Leaves {
    /// The first CA in `ca.crt` signed the certificates.
    pub files: SecretData,
    hosts: String,
    /// When to look at them again.
    due: Timestamp,
}

impl Leaves {
    pub fn stamp(&self, secret: Object) -> Object {
        secret
            .annotated(ISSUED_ANNOTATION, fingerprint(&self.files))
            .annotated(HOSTS_ANNOTATION, self.hosts.as_str())
            .annotated(RENEW_ANNOTATION, format!("{:.0}", self.due))
    }
}

fn hosts(view: &View) -> Vec<String> {
    let (name, namespace) = (view.name(), &view.snapshot.namespace);
    let pod = |instance: &Instance| format!("{}.{}", names::pod(&instance.name), names::pods_service(name));
    let pods: BTreeSet<String> = view.instances.all().map(pod).collect();
    let mut hosts = Vec::new();
    for host in Route::ALL.map(|route| view.service(route)).into_iter().chain(pods) {
        let longest = view.environment.service_host(&host, namespace);
        hosts.extend([format!("{host}.{namespace}"), format!("{host}.{namespace}.svc"), longest, host]);
    }
    hosts.extend(view.settings.tls.extra_hosts.iter().cloned());
    for (host, _) in Route::ALL.into_iter().filter_map(|route| routing::external(view, route)) {
        // Given an address, node-postgres checks this name instead. The CA signs for no other cluster.
        hosts.extend(host.parse::<IpAddr>().is_ok().then(|| "localhost".to_owned()).into_iter().chain([host]));
    }
    hosts.dedup();
    hosts
}

pub(super) fn annotation<'a>(view: &View<'a>, name: &str) -> Option<&'a str> {
    let key = Kind::Secret.named(names::certificate_secret(view.name()));
    view.snapshot.own(&key)?.annotation(name)
}

/// Pods see new files at different times. So a new CA is first trusted, then used, and then the old one is dropped.
pub fn leaves(view: &View, authority: &Authority) -> Result<Leaves, rcgen::Error> {
    let (now, lifetime, names) = (view.snapshot.now, view.settings.tls.lifetime, hosts(view));
    let (latest, next_step) = (now + lifetime / 4, now + OVERLAP.min(lifetime / 4));
    let mut files = view.snapshot.secret(names::certificate_secret(view.name()));
    files.retain(|file, _| FILES.contains(&file.as_str()));
    let intact = files.len() == FILES.len() && annotation(view, ISSUED_ANNOTATION) == Some(&fingerprint(&files));
    let hosts = fingerprint((&names, lifetime));
    let renamed = annotation(view, HOSTS_ANNOTATION) != Some(&hosts);
    let due = annotation(view, RENEW_ANNOTATION).and_then(|text| text.parse::<Timestamp>().ok());
    let is_ahead = |due: &Timestamp| (now..=latest + SKEW).contains(due);
    // What nobody has renewed in time may have expired, and then nothing is left to keep working.
    let is_stale = due.is_none_or(|due| due < now - lifetime / 2);

    let ca = format!("{}\n", authority.pair.certificate.trim_end());
    let (trusted, due) = match (if intact { files.get(CA_CERT) } else { None }, due.filter(is_ahead)) {
        (Some(trusted), _) if !trusted.contains(&ca) && !is_stale => {
            files.insert(CA_CERT.to_owned(), format!("{trusted}{ca}"));
            return Ok(Leaves { files, hosts, due: next_step });
        }
        // While a new CA is not yet in use, new names wait for the certificate that it is about to sign.
        (Some(trusted), Some(due)) if renamed && trusted.starts_with(&ca) => (trusted.clone(), due),
        (Some(_), Some(due)) => return Ok(Leaves { files, hosts, due }),
        (Some(trusted), None) if !trusted.starts_with(&ca) => (format!("{ca}{}", trusted.replace(&ca, "")), next_step),
        (Some(_) | None, _) => (ca, latest),
    };
    let mut files = SecretData::from([(CA_CERT.to_owned(), trusted)]);
    let expires = now + lifetime;
    for (certificate, key, pair) in [
        (SERVER_CERT, SERVER_KEY, authority.server(&view.service(Route::ReadWrite), names, now, expires)?),
        (PEER_CERT, PEER_KEY, authority.peer(now, expires)?),
        (POOLER_CERT, POOLER_KEY, authority.pooler(now, expires)?),
    ] {
        files.extend([(certificate.to_owned(), pair.certificate), (key.to_owned(), pair.key)]);
    }
    Ok(Leaves { files, hosts, due })
}
