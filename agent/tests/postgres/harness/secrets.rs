//! The files that the operator would mount.

use std::path::Path;

use howdah_contract::pod::{PEER_NAME, PEER_ROLE, POOLER_ROLE, secret};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair};
use tonic::transport::{Certificate, ClientTlsConfig, Identity};

pub const PASSWORD: &str = "it's a \\secret";

/// Writes a new CA's certificates into `dir`.
pub fn issue(dir: &Path) {
    std::fs::create_dir_all(dir).unwrap();
    let write = |name, contents: &str| std::fs::write(dir.join(name), contents).unwrap();
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let ca = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
    write(secret::CA_CERT, &ca.pem());
    let (server, client) = (ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth);
    for (cert, key, common_name, dns_name, usages) in [
        (secret::SERVER_CERT, secret::SERVER_KEY, "db-rw", "db-rw", vec![server.clone()]),
        (secret::POOLER_CERT, secret::POOLER_KEY, POOLER_ROLE, "pooler", vec![client.clone()]),
        (secret::PEER_CERT, secret::PEER_KEY, PEER_ROLE, PEER_NAME, vec![server, client]),
    ] {
        let mut params = CertificateParams::new([dns_name.to_owned()]).unwrap();
        params.distinguished_name.push(DnType::CommonName, common_name);
        params.extended_key_usages = usages;
        let pair = KeyPair::generate().unwrap();
        write(cert, &params.signed_by(&pair, &ca).unwrap().pem());
        write(key, &pair.serialize_pem());
    }
}

/// Trusts the CA in `trusted`, and shows no certificate.
pub fn anonymous(trusted: &Path) -> ClientTlsConfig {
    let ca = Certificate::from_pem(std::fs::read(trusted.join(secret::CA_CERT)).unwrap());
    ClientTlsConfig::new().ca_certificate(ca).domain_name(PEER_NAME)
}

pub fn identity(dir: &Path, cert: &str, key: &str) -> Identity {
    Identity::from_pem(std::fs::read(dir.join(cert)).unwrap(), std::fs::read(dir.join(key)).unwrap())
}
