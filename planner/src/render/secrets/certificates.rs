//! A cluster's CA, and the certificates that it signs.

use howdah_contract::pod::{PEER_NAME, PEER_ROLE, POOLER_ROLE};
use jiff::{SignedDuration, Timestamp};
use rcgen::ExtendedKeyUsagePurpose::{self, ClientAuth, ServerAuth};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, Error, IsCa, Issuer, KeyPair, KeyUsagePurpose,
};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use x509_parser::parse_x509_certificate;

use crate::model::random::Random;

const DAY: SignedDuration = SignedDuration::from_hours(24);

/// A certificate and its key, in PEM.
pub struct Pair {
    pub certificate: String,
    pub key: String,
}

pub struct Authority {
    pub pair: Pair,
    pub expires: Timestamp,
    issuer: Issuer<'static, KeyPair>,
    random: &'static dyn Random,
}

impl Authority {
    pub fn generate(
        random: &'static dyn Random,
        cluster: &str,
        now: Timestamp,
        expires: Timestamp,
    ) -> Result<Self, Error> {
        // A CA and its replacement are trusted side by side, and verifiers look an issuer up by name.
        let mut params = params(&format!("Howdah {cluster} {:08x}", random.number() as u32), Vec::new(), now, expires)?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let key = random.key()?;
        let pair = Pair { certificate: params.self_signed(&key)?.pem(), key: key.serialize_pem() };
        Ok(Self { random, pair, expires, issuer: Issuer::new(params, key) })
    }

    /// None unless both parse, and the certificate is that key's.
    pub fn load(random: &'static dyn Random, pair: Pair) -> Option<Self> {
        let key = KeyPair::from_pem(&pair.key).ok()?;
        let der = CertificateDer::from_pem_slice(pair.certificate.as_bytes()).ok()?;
        der.windows(key.public_key_raw().len()).find(|bytes| *bytes == key.public_key_raw())?;
        let expires =
            Timestamp::from_second(parse_x509_certificate(&der).ok()?.1.validity().not_after.timestamp()).ok()?;
        Some(Self { random, issuer: Issuer::from_ca_cert_der(&der, key).ok()?, pair, expires })
    }

    pub fn server(&self, name: &str, hosts: Vec<String>, now: Timestamp, expires: Timestamp) -> Result<Pair, Error> {
        self.sign(params(name, hosts, now, expires)?, vec![ServerAuth])
    }

    pub fn peer(&self, now: Timestamp, expires: Timestamp) -> Result<Pair, Error> {
        self.sign(params(PEER_ROLE, vec![PEER_NAME.to_owned()], now, expires)?, vec![ServerAuth, ClientAuth])
    }

    /// Agents tell it from a peer's by the name that it lacks.
    pub fn pooler(&self, now: Timestamp, expires: Timestamp) -> Result<Pair, Error> {
        self.sign(params(POOLER_ROLE, Vec::new(), now, expires)?, vec![ClientAuth])
    }

    fn sign(&self, mut params: CertificateParams, uses: Vec<ExtendedKeyUsagePurpose>) -> Result<Pair, Error> {
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = uses;
        params.use_authority_key_identifier_extension = true;
        let key = self.random.key()?;
        Ok(Pair { certificate: params.signed_by(&key, &self.issuer)?.pem(), key: key.serialize_pem() })
    }
}

fn params(name: &str, hosts: Vec<String>, now: Timestamp, expires: Timestamp) -> Result<CertificateParams, Error> {
    let mut params = CertificateParams::new(hosts)?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    let date = |time: Timestamp| rcgen::date_time_ymd(1970, 1, 1) + time.as_duration().unsigned_abs();
    // A node whose clock is behind must accept it too.
    params.not_before = date(now - DAY);
    params.not_after = date(expires);
    Ok(params)
}
