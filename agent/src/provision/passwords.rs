//! The roles' passwords, and their SCRAM verifiers.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use anyhow::Result;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use howdah_crds::provision::Provision;
use postgres_protocol::password::scram_sha_256;
use ring::{digest, hmac, pbkdf2};
use tokio::task::spawn_blocking;

use crate::{ControlPlane, SecretData};

/// Any role can store a verifier for itself, and checking one takes as long as it says.
const MOST_ITERATIONS: u32 = 1 << 16;

/// It has no `Debug`, so that it cannot be logged.
#[derive(Default)]
pub struct Passwords {
    /// Of the Secret, as the configuration named it when it was read.
    version: Option<String>,
    by_key: SecretData,
    /// By key: a verifier that is known to be the password's.
    verifiers: BTreeMap<String, String>,
}

impl Passwords {
    pub async fn refresh(&mut self, control: &dyn ControlPlane, wanted: &Provision) -> Result<()> {
        if self.version.as_ref() != Some(&wanted.passwords_version) && wanted.logins().count() > 0 {
            let former = std::mem::replace(&mut self.by_key, control.passwords().await?);
            self.verifiers.retain(|key, _| self.by_key.get(key) == former.get(key));
            self.version = Some(wanted.passwords_version.clone());
        }
        Ok(())
    }

    /// PostgreSQL is never given the password itself. A stored verifier that is right stays, because PgBouncer logs
    /// in with keys that its clients have derived from that salt.
    pub async fn verifier(&mut self, key: &str, stored: Option<String>) -> Result<Option<&str>> {
        if let Some(password) = self.by_key.get(key).filter(|_| !self.verifiers.contains_key(key)).cloned() {
            let choose = move || {
                stored.filter(|it| verifies(it, &password) == Some(true)).unwrap_or_else(|| scram_sha_256(&password))
            };
            self.verifiers.insert(key.to_owned(), spawn_blocking(choose).await?);
        }
        Ok(self.verifiers.get(key).map(String::as_str))
    }
}

/// By RFC 5802. None for what is no verifier.
fn verifies(verifier: &str, password: &[u8]) -> Option<bool> {
    let (recipe, keys) = verifier.strip_prefix("SCRAM-SHA-256$")?.split_once('$')?;
    let (iterations, salt) = recipe.split_once(':')?;
    let iterations = iterations.parse::<NonZeroU32>().ok().filter(|count| count.get() <= MOST_ITERATIONS)?;
    let prepared = str::from_utf8(password).ok().and_then(|text| stringprep::saslprep(text).ok());
    let (password, mut salted) = (prepared.as_deref().map_or(password, str::as_bytes), [0; 32]);
    pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, iterations, &STANDARD.decode(salt).ok()?, password, &mut salted);
    let key = |name: &str| hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &salted), name.as_bytes());
    let stored = digest::digest(&digest::SHA256, key("Client Key").as_ref());
    Some(keys == format!("{}:{}", STANDARD.encode(stored), STANDARD.encode(key("Server Key"))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_verifier_fits_its_own_password_only() {
        for password in ["plain", "so\u{ad}ft", "\u{7}"].map(str::as_bytes) {
            let verifier = scram_sha_256(password);
            assert_eq!([password, b"other"].map(|it| verifies(&verifier, it)), [Some(true), Some(false)]);
            assert_eq!(verifies(&verifier.replace("$4096:", "$2000000000:"), password), None);
        }
        assert_eq!(verifies("md5abc", b""), None);
    }
}
