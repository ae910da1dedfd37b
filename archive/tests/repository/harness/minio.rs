//! One MinIO for all tests, on loopback, with a self-signed certificate that is marked as a CA's.

use std::fs;
use std::path::PathBuf;
use std::process::{Child, Command};

use howdah_archive::Access;
use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair};
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use super::server::{await_ready, free_ports, minded};
use super::weed::{KEY_ID, SECRET};
use super::{bucket, output, program};

const FOLDER: &str = "HOWDAH_TEST_MINIO_BIN";
pub const KMS_KEY: &str = "backups";
const OFFLINE: [(&str, &str); 4] =
    [("MINIO_UPDATE", "off"), ("MINIO_CALLHOME_ENABLE", "off"), ("MINIO_BROWSER", "off"), ("MC_UPDATE", "off")];

pub struct Minio {
    pub port: u16,
    folder: PathBuf,
    _minder: Child,
}

pub async fn minio() -> &'static Minio {
    static MINIO: OnceCell<Minio> = OnceCell::const_new();
    MINIO.get_or_init(Minio::start).await
}

/// A certificate for 127.0.0.1, and its key.
pub fn self_signed() -> (String, String) {
    let (mut subject, key) = (CertificateParams::new(["127.0.0.1".to_owned()]).unwrap(), KeyPair::generate().unwrap());
    subject.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    (subject.self_signed(&key).unwrap().pem(), key.serialize_pem())
}

impl Minio {
    async fn start() -> Self {
        let folder = tempfile::Builder::new().prefix("minio").tempdir().unwrap().keep();
        let ((certificate, key), port) = (self_signed(), free_ports(1)[0]);
        fs::create_dir(folder.join("tls")).unwrap();
        fs::write(folder.join("tls/public.crt"), certificate).unwrap();
        fs::write(folder.join("tls/private.key"), key).unwrap();
        let minder = minded(&folder, program(FOLDER, "minio"))
            .args(["server", "--certs-dir=tls", &format!("--address=127.0.0.1:{port}"), "data"])
            .envs(OFFLINE)
            // The last lets it use the root file system.
            .envs([("MINIO_ROOT_USER", KEY_ID), ("MINIO_ROOT_PASSWORD", SECRET), ("MINIO_CI_CD", "on")])
            .env("MINIO_KMS_SECRET_KEY", format!("{KMS_KEY}:{}=", "A".repeat(43)))
            .env("HOME", &folder)
            .spawn()
            .unwrap();
        let minio = Self { port, folder, _minder: minder };
        let answers = async || minio.command("admin policy list minio").output().unwrap().status.success();
        await_ready(&minio.folder, port, answers).await;
        minio
    }

    fn command(&self, words: &str) -> Command {
        let mut mc = program(FOLDER, "mc");
        mc.args(words.split(' ').map(|word| word.replace("%20", " ")))
            .current_dir(&self.folder)
            .envs(OFFLINE)
            .env("HOME", &self.folder);
        mc.env("MC_HOST_minio", format!("https://{KEY_ID}:{SECRET}@127.0.0.1:{}", self.port));
        mc.env("SSL_CERT_FILE", self.folder.join("tls/public.crt"));
        mc
    }

    /// Runs MinIO's client as the administrator. The server is `minio`, and `%20` a space within a word.
    pub fn mc(&self, words: &str) -> String {
        String::from_utf8(output(&mut self.command(words))).unwrap()
    }

    /// What `mc` says of every version and delete marker under the prefix.
    pub fn versions(&self, bucket: &str) -> Vec<Value> {
        let listing = self.mc(&format!("ls --json --recursive --versions minio/{bucket}/"));
        listing.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// The administrator's, under the prefix `a b`.
    pub fn access(&self, name: &str) -> Access {
        let access = bucket(&format!("s3://{name}/a b"), &format!("https://127.0.0.1:{}", self.port), KEY_ID, SECRET);
        Access { ca: Some(fs::read(self.folder.join("tls/public.crt")).unwrap()), ..access }
    }

    /// That of a new user, who may list only under the prefix, read and write there, and do these, but remove no version.
    pub fn user(&self, user: &str, name: &str, actions: &[&str]) -> Access {
        let (whole, objects) = (format!("arn:aws:s3:::{name}"), format!("arn:aws:s3:::{name}/a b/*"));
        let under_prefix = json!({"StringLike": {"s3:prefix": "a b/*"}});
        let actions = [&["s3:GetObject", "s3:PutObject"], actions].concat();
        let policy = json!({"Version": "2012-10-17", "Statement": [
            {"Effect": "Allow", "Action": ["s3:ListBucket"], "Resource": [whole], "Condition": under_prefix},
            {"Effect": "Allow", "Action": actions, "Resource": [whole, objects]},
            {"Effect": "Deny", "Action": ["s3:DeleteObjectVersion"], "Resource": [objects]},
        ]});
        fs::write(self.folder.join(user), policy.to_string()).unwrap();
        self.mc(&format!("admin policy create minio {user} {user}"));
        self.mc(&format!("admin user add minio {user} {SECRET}"));
        self.mc(&format!("admin policy attach minio {user} --user {user}"));
        Access { credentials: bucket("", "", user, SECRET).credentials, ..self.access(name) }
    }
}
