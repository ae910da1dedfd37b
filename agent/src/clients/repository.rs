//! Opens the repository that a configuration names, with its Secrets as they are now.

use std::time::Duration;

use anyhow::{Context, Result};
use howdah_archive::{Access, Checksum, Keep, Location, Period, Repository};
use howdah_contract::repository::{self as config, RepositoryConfig};
use howdah_crds::backup_spec;
use tokio::time::timeout;

use crate::Layout;
use crate::control::{SecretData, SecretSource};
use crate::problem::BadSpec;

const DEADLINE: Duration = Duration::from_secs(5);

pub async fn open(config: &RepositoryConfig, layout: &Layout, secrets: &dyn SecretSource) -> Result<Repository> {
    Ok(Repository::open(access(config, layout, secrets).await?)?)
}

/// Fails with a [`BadSpec`] if a Secret does not exist, and with another error if the API does not say.
pub async fn access(config: &RepositoryConfig, layout: &Layout, secrets: &dyn SecretSource) -> Result<Access> {
    let (credentials, ca, keys) = tokio::try_join!(
        secret(secrets, "credentialsSecret", config.credentials_secret.as_deref()),
        secret(secrets, "caSecret", config.ca_secret.as_deref()),
        secret(secrets, "encryptionSecret", config.encryption_secret.as_deref()),
    )?;
    let location = match &config.location {
        config::Location::Url(url) => Location::Url(url.clone()),
        config::Location::VolumeClaim(claim) => Location::Folder(layout.claims.join(claim)),
    };
    Ok(Access {
        endpoint: config.endpoint.clone(),
        region: config.region.clone(),
        path_style: config.path_style,
        checksum: match config.checksum {
            backup_spec::Checksum::None => Checksum::None,
            backup_spec::Checksum::Sha256 => Checksum::Sha256,
            backup_spec::Checksum::Crc64Nvme => Checksum::Crc64Nvme,
        },
        kms_key: config.kms_key.clone(),
        credentials,
        ca: ca.map(|entries| entries.into_values().collect::<Vec<_>>().join(&b'\n')),
        keys,
        ..Access::at(location)
    })
}

pub fn keep(spec: Option<&backup_spec::Keep>) -> Keep {
    let Some(spec) = spec else { return Keep::default() };
    let counts = [
        (Period::Day, spec.daily),
        (Period::Week, spec.weekly),
        (Period::Month, spec.monthly),
        (Period::Year, spec.yearly),
    ];
    let periods = counts.into_iter().filter_map(|(period, count)| Some((period, count?.try_into().ok()?)));
    Keep { periods: periods.collect(), held: spec.held.iter().cloned().collect() }
}

async fn secret(secrets: &dyn SecretSource, field: &str, name: Option<&str>) -> Result<Option<SecretData>> {
    let Some(name) = name else { return Ok(None) };
    let read = timeout(DEADLINE, secrets.secret(name)).await.context("the Kubernetes API did not answer").flatten();
    let missing =
        || BadSpec(format!("the repository's {field}: there is no Secret {name}. Create it, or correct the name"));
    Ok(Some(read.with_context(|| format!("cannot read the Secret {name}"))?.ok_or_else(missing)?))
}
