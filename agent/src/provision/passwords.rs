//! The roles' passwords, and their SCRAM verifiers.

use std::collections::BTreeMap;

use anyhow::Result;
use howdah_contract::provision::Provision;
use tokio::task::spawn_blocking;

use crate::{ControlPlane, SecretData, scram};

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
        if !self.verifiers.contains_key(key)
            && let Some(password) = self.by_key.get(key).cloned()
        {
            let choose = move || {
                stored.filter(|stored| scram::verifies(stored, &password)).unwrap_or_else(|| scram::verifier(&password))
            };
            self.verifiers.insert(key.to_owned(), spawn_blocking(choose).await?);
        }
        Ok(self.verifiers.get(key).map(String::as_str))
    }
}
