//! The certificate of `spec.tls.serverSecret`: whether it will do, and when pods get it.
//!
//! Standbys check their primary's certificate too. So it must lead up to a root, which they trust before it is shown.
//! That root may sign for anyone, so they check a name as well, whenever all that an instance may show has one in common.

use std::time::Duration;

use howdah_contract::pod::secret::{self, CA_CERT, NAME_PREFIX, SERVER_CERT, SERVER_KEY, USER_CA, USER_CERT, USER_KEY};
use howdah_crds::names;
use jiff::Timestamp;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, DnsName, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use x509_parser::certificate::X509Certificate;
use x509_parser::extensions::GeneralName;
use x509_parser::parse_x509_certificate;

use super::trust;
use crate::model::stored::SecretData;
use crate::model::view::View;
use crate::render::object::Object;

const STEP_ANNOTATION: &str = "howdah.dev/server-step-at";
/// For every kubelet to refresh its pods' files.
const PAUSE: Duration = Duration::from_secs(120);
const MOST_CERTIFICATES: usize = 8;
const END: &str = "-----END CERTIFICATE-----";

/// All in PEM, and empty for Howdah's own.
#[derive(Clone, Default, PartialEq)]
struct Chain {
    certificates: String,
    key: String,
    root: String,
    /// The host names that it is good for, the most telling first.
    names: Vec<String>,
}

pub enum Lack {
    /// It may come by itself.
    Awaited(String),
    Unusable(String),
}

pub struct Served {
    pub files: SecretData,
    pub lack: Option<Lack>,
    /// Nothing more changes before this.
    step_at: Option<Timestamp>,
}

impl Served {
    pub(super) fn stamp(&self, secret: Object) -> Object {
        secret.annotated(STEP_ANNOTATION, self.step_at.map(|at| format!("{at:.0}")))
    }
}

pub fn next(view: &View) -> Served {
    let now = view.snapshot.now;
    let stored = view.snapshot.secret(names::certificate_secret(view.name()));
    let file = |name| stored.get(name).cloned().unwrap_or_default();
    // An expired one would keep standbys out as well as clients.
    let kept = check(&file(USER_CERT), &file(USER_KEY), &file(USER_CA), now).unwrap_or_default();
    let (wanted, mut lack) = match view.settings.tls.server_secret.as_ref().map(|name| given(view, name)) {
        None => (Chain::default(), None),
        Some(Ok(chain)) => (chain, None),
        Some(Err(lack)) => (kept.clone(), Some(lack)),
    };
    let waiting = trust::annotation(view, STEP_ANNOTATION).and_then(|text| text.parse().ok());
    let waiting = waiting.filter(|at| (now..=now + PAUSE * 2).contains(at));
    let (stored_roots, later) = (file(USER_CA), Some(now + PAUSE));
    let trusted = without_name(&stored_roots).to_owned();
    let checked = secret::server_name(&stored_roots).map(str::to_owned).filter(|name| kept.names.contains(name));
    let name = checked.clone().filter(|name| wanted.names.contains(name));
    let (shown, trusted, step_at) = if view.instances.all().all(|instance| instance.pod.is_none()) {
        (wanted.clone(), wanted.root.clone(), None)
    } else if !trusted.contains(&wanted.root) {
        (kept, trusted + &wanted.root, later)
    } else if name != checked {
        (kept, trusted, later)
    } else if waiting.is_some() {
        (kept, trusted, waiting)
    } else if kept != wanted && (trusted != wanted.root || name.is_none()) {
        (wanted.clone(), trusted, later)
    } else {
        (wanted.clone(), wanted.root.clone(), None)
    };
    if let Some(at) = step_at
        && shown != wanted
    {
        lack = Some(Lack::Awaited(format!("The new certificate is shown from {at:.0}, when all instances trust it.")));
    }
    let name = name.or(if step_at.is_none() { shown.names.first().cloned() } else { None });
    let trusted = name.map(|name| format!("{NAME_PREFIX}{name}\n")).unwrap_or_default() + &trusted;
    let files = [(USER_CERT, shown.certificates), (USER_KEY, shown.key), (USER_CA, trusted)];
    Served { files: files.map(|(name, text)| (name.to_owned(), text)).into(), lack, step_at }
}

/// [`USER_CA`], without the line that has the name.
pub(super) fn without_name(roots: &str) -> &str {
    roots.strip_prefix(NAME_PREFIX).and_then(|rest| rest.split_once('\n')).map_or(roots, |(_, pem)| pem)
}

/// Those that libpq would match. Others may hold a wildcard too, or a short name such as `localhost`.
fn host_names(certificate: &X509Certificate) -> Vec<String> {
    let alternatives = certificate.subject_alternative_name().ok().flatten();
    let alternatives = alternatives.iter().flat_map(|extension| &extension.value.general_names);
    let mut names: Vec<&str> = alternatives
        .filter_map(|alternative| if let GeneralName::DNSName(name) = alternative { Some(*name) } else { None })
        .collect();
    if names.is_empty() {
        names.extend(certificate.subject().iter_common_name().next().and_then(|name| name.as_str().ok()));
    }
    names.sort_by_key(|name| (name.starts_with('*'), std::cmp::Reverse(name.len())));
    let host = |name: &str| name.strip_prefix("*.").map_or(name.to_owned(), |domain| format!("howdah.{domain}"));
    names.into_iter().map(host).filter(|name| DnsName::try_from(name.as_str()).is_ok()).collect()
}

fn given(view: &View, name: &str) -> Result<Chain, Lack> {
    let data = view.snapshot.anyones_secret(name);
    let Some((certificates, key)) = data.get(SERVER_CERT).filter(|pem| !pem.is_empty()).zip(data.get(SERVER_KEY))
    else {
        return Err(Lack::Awaited(format!(
            "spec.tls.serverSecret waits for a Secret {name} with {SERVER_CERT} and {SERVER_KEY}."
        )));
    };
    check(certificates, key, data.get(CA_CERT).map_or("", String::as_str), view.snapshot.now)
        .map_err(|why| Lack::Unusable(format!("spec.tls.serverSecret: the Secret {name} is not used, because {why}.")))
}

/// Each certificate's text, and what it decodes to.
fn split(pem: &str) -> Vec<(String, CertificateDer<'static>)> {
    let texts = pem.split_inclusive(END).filter_map(|text| Some(format!("{}\n", &text[text.rfind("-----BEGIN")?..])));
    texts.filter_map(|text| CertificateDer::from_pem_slice(text.as_bytes()).ok().map(|der| (text, der))).collect()
}

fn check(certificates: &str, key: &str, roots: &str, now: Timestamp) -> Result<Chain, String> {
    let decoded = [split(certificates), split(roots)].concat();
    let leaf = split(certificates).into_iter().next().ok_or(format!("{SERVER_CERT} has no certificate in PEM"))?.1;
    let pair = PrivateKeyDer::from_pem_slice(key.as_bytes()).ok().zip(CryptoProvider::get_default());
    pair.and_then(|(key, provider)| CertifiedKey::from_der(vec![leaf], key, provider).ok()).ok_or(format!(
        "{SERVER_KEY} is not the key of {SERVER_CERT}. It must be RSA of 2048 to 4096 bits, P-256, P-384 or Ed25519, \
         with no passphrase"
    ))?;
    let parsed = decoded.iter().map(|(text, der)| Some((text, parse_x509_certificate(der).ok()?.1)));
    let all: Vec<_> = parsed.collect::<Option<_>>().ok_or("a certificate in it is damaged")?;
    let is_current = |certificate: &X509Certificate| {
        (certificate.validity().not_before.timestamp()..certificate.validity().not_after.timestamp())
            .contains(&now.as_second())
    };
    let (mut link, mut chain) = (all.first().ok_or("it has no certificate")?, String::new());
    if link.1.extended_key_usage().is_ok_and(|uses| uses.is_some_and(|uses| !uses.value.server_auth)) {
        return Err("the certificate is not for servers. Give it the usage server auth".to_owned());
    } else if !is_current(&link.1) {
        return Err("the certificate has expired, or is not valid yet. Renew it".to_owned());
    }
    let names = host_names(&link.1);
    let signs = |issuer: &X509Certificate, it: &X509Certificate| {
        issuer.subject() == it.issuer() && it.verify_signature(Some(issuer.public_key())).is_ok()
    };
    for _ in 0..MOST_CERTIFICATES {
        if signs(&link.1, &link.1) {
            let certificates = if chain.is_empty() { link.0.clone() } else { chain };
            return Ok(Chain { certificates, key: key.to_owned(), root: link.0.clone(), names });
        }
        chain += link.0;
        // From the end, so that a root comes before a copy of it that another has signed.
        let issuer = all.iter().rev().find(|(_, it)| it.is_ca() && is_current(it) && signs(it, &link.1));
        let Some(issuer) = issuer else { break };
        link = issuer;
    }
    Err(format!("the certificate does not lead up to a root that is valid now. Put the self-signed root in {CA_CERT}"))
}
