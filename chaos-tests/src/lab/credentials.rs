//! The certificates and kubeconfigs of one lab.

use std::fs;
use std::path::Path;

use anyhow::Result;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, KeyUsagePurpose};
use serde_json::json;

use crate::topology::{API_SERVICE, Host};

/// Writes a new authority, the API server's and the administrator's certificates, and the key that signs tokens.
pub fn issue(state: &Path) -> Result<()> {
    let new_key = || KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256);
    let named = |name: &str, addresses: Vec<String>| -> Result<_> {
        let mut params = CertificateParams::new(addresses)?;
        params.distinguished_name.push(DnType::CommonName, name);
        Ok(params)
    };

    let mut authority = named("Howdah lab", Vec::new())?;
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let authority = CertifiedIssuer::self_signed(authority, new_key()?)?;
    fs::write(state.join("ca.crt"), authority.pem())?;

    let (host, service) = (Host::CONTROL_PLANE.address().to_string(), API_SERVICE.to_string());
    let server = named("api", vec!["127.0.0.1".into(), "kubernetes.default.svc".into(), host, service])?;
    let mut admin = named("admin", Vec::new())?;
    admin.distinguished_name.push(DnType::OrganizationName, "system:masters");
    for (name, params) in [("api", server), ("admin", admin)] {
        let key = new_key()?;
        fs::write(state.join(format!("{name}.crt")), params.signed_by(&key, &authority)?.pem())?;
        fs::write(state.join(format!("{name}.key")), key.serialize_pem())?;
    }

    let tokens = new_key()?;
    fs::write(state.join("tokens.key"), tokens.serialize_pem())?;
    Ok(fs::write(state.join("tokens.pub"), tokens.public_key_pem())?)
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
