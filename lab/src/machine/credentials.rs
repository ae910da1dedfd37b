//! The certificates and kubeconfigs of one lab.

use std::fs;
use std::path::Path;

use anyhow::Result;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, KeyUsagePurpose};
use serde_json::json;

use crate::bucket::S3Keys;
use crate::topology::{Host, Site, s3};

/// Writes the certificates of the API server and the administrator, and the key that signs tokens.
pub fn issue(state: &Path, site: Site) -> Result<()> {
    let host = site.control_plane().address().to_string();
    let server =
        named("api", ["127.0.0.1", "kubernetes.default.svc", &host, site.api_service()].map(String::from).into())?;
    let mut admin = named("admin", Vec::new())?;
    admin.distinguished_name.push(DnType::OrganizationName, "system:masters");
    sign(state, "ca", [("api", server), ("admin", admin)])?;

    let tokens = new_key()?;
    fs::write(state.join("tokens.key"), tokens.serialize_pem())?;
    Ok(fs::write(state.join("tokens.pub"), tokens.public_key_pem())?)
}

/// Writes the S3 server's keys and certificate. That has a CA of its own, which no pod knows unless it is told.
pub fn issue_for_bucket(state: &Path) -> Result<()> {
    sign(state, "s3-ca", [("s3", named("s3", vec![s3::NAME.into(), Host::CONTROL_PLANE.address().to_string()])?)])?;
    S3Keys::issue(state)
}

fn new_key() -> Result<KeyPair> {
    Ok(KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?)
}

fn named(name: &str, addresses: Vec<String>) -> Result<CertificateParams> {
    let mut params = CertificateParams::new(addresses)?;
    params.distinguished_name.push(DnType::CommonName, name);
    Ok(params)
}

/// Writes a new authority's certificate, and a key and a certificate for each leaf, in files of their names.
fn sign<const N: usize>(state: &Path, authority: &str, leaves: [(&str, CertificateParams); N]) -> Result<()> {
    let mut params = named(&format!("Howdah lab {authority}"), Vec::new())?;
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let issuer = CertifiedIssuer::self_signed(params, new_key()?)?;
    fs::write(state.join(format!("{authority}.crt")), issuer.pem())?;
    for (name, params) in leaves {
        let key = new_key()?;
        fs::write(state.join(format!("{name}.crt")), params.signed_by(&key, &issuer)?.pem())?;
        fs::write(state.join(format!("{name}.key")), key.serialize_pem())?;
    }
    Ok(())
}

/// Writes the administrator's kubeconfig, which must lie beside the certificates.
pub fn write_kubeconfig(path: &Path, server: &str) -> Result<()> {
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "lab", "cluster": {"server": format!("https://{server}"), "certificate-authority": "ca.crt"}}],
        "users": [{"name": "admin", "user": {"client-certificate": "admin.crt", "client-key": "admin.key"}}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "admin"}}],
        "current-context": "lab",
    });
    fs::write(path, serde_yaml_ng::to_string(&config)?)?;
    // helm warns about a kubeconfig that others can read.
    Ok(fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(0o600))?)
}
