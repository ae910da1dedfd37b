pub mod distance;
pub mod made_up;
pub mod minio;
pub mod mock;
pub mod moto;
mod server;
pub mod weed;

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use howdah_archive::{Access, Entries, Error, Location, Repository};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;

pub fn program(variable: &str, name: &str) -> Command {
    let folder = std::env::var_os(variable).unwrap_or_else(|| panic!("{variable} is not set. Use ./dev test"));
    Command::new(Path::new(&folder).join(name))
}

pub fn tool(name: &str) -> Command {
    program("HOWDAH_TEST_TOOLS_BIN", name)
}

pub fn output(command: &mut Command) -> Vec<u8> {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

pub fn entries<V: AsRef<[u8]>>(pairs: &[(&str, V)]) -> Option<Entries> {
    Some(pairs.iter().map(|(name, value)| (name.to_string(), value.as_ref().to_vec())).collect())
}

/// An identity file, comments and all.
pub fn new_key() -> Vec<u8> {
    output(&mut tool("age-keygen"))
}

/// Every bucket of these tests is on loopback, and has keys.
pub fn bucket(url: &str, endpoint: &str, id: &str, secret: &str) -> Access {
    Access {
        endpoint: Some(endpoint.to_owned()),
        credentials: entries(&[("AWS_ACCESS_KEY_ID", id), ("AWS_SECRET_ACCESS_KEY", secret)]),
        environment: BTreeMap::new(),
        ..Access::at(Location::Url(url.to_owned()))
    }
}

fn plain_client() -> reqwest::Client {
    #[allow(deprecated, reason = "it is the provider that the repository installs")]
    let _already_installed = rustls::crypto::ring::default_provider().install_default();
    reqwest::Client::builder().no_proxy().build().unwrap()
}

pub fn open(access: &Access) -> Repository {
    Repository::open(access.clone()).unwrap().with_patience(std::time::Duration::ZERO)
}

pub fn folder() -> (TempDir, Access) {
    let folder = TempDir::new().unwrap();
    let access = Access::at(Location::Folder(folder.path().to_owned()));
    (folder, access)
}

/// The files under `root`, by their paths from there.
pub fn files(root: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let (mut found, mut folders) = (BTreeMap::new(), vec![root.to_owned()]);
    while let Some(folder) = folders.pop() {
        for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
            if path.is_dir() {
                folders.push(path);
            } else {
                found.insert(path.strip_prefix(root).unwrap().to_owned(), fs::read(&path).unwrap());
            }
        }
    }
    found
}

#[track_caller]
pub fn fails<T: Debug>(outcome: Result<T, Error>, saying: &str) -> Error {
    let error = outcome.unwrap_err();
    assert!(error.to_string().contains(saying), "{saying:?} is not in: {error}");
    error
}

/// A private CA, and what it has issued to 127.0.0.1.
pub struct Certificates {
    pub ca: String,
    pub server: rcgen::Certificate,
    pub key: KeyPair,
}

pub fn certificates() -> Certificates {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, "Private CA");
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let server = CertificateParams::new(["127.0.0.1".to_owned()]).unwrap().signed_by(&key, &authority).unwrap();
    Certificates { ca: authority.pem(), server, key }
}
