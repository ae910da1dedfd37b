//! Copies another cluster while it runs.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use howdah_contract::pod::secret;
use howdah_contract::provision::Provision;
use howdah_contract::repository::CloneConfig;
use howdah_quorum::Address;
use tokio::time::{sleep, timeout};

use super::Site;
use super::progress::{Stage, percent};
use super::settings::Settings;
use crate::postgres::{DEADLINE, args, conf};
use crate::problem::BadSpec;
use crate::secrets::SERVER_ROOTS;
use crate::{Layout, SecretSource, files};

const FACTS_DEADLINE: Duration = Duration::from_secs(120);
const SOURCE_FACTS: &str = "
    SELECT host(inet_server_addr()), current_setting('server_version_num')::int / 10000,
           (SELECT coalesce(sum(pg_database_size(oid)), 0) FROM pg_database
            WHERE has_database_privilege(oid, 'CONNECT'))";

/// The source's peer certificates, which open all of its data, and so are kept no longer than the copy takes.
struct Pass(Layout);

impl Pass {
    async fn fetch(folder: PathBuf, name: &str, secrets: &dyn SecretSource) -> Result<Self> {
        let data = timeout(DEADLINE, secrets.secret(name)).await.map_err(Into::into).flatten();
        let data = data.with_context(|| format!("cannot read Secret {name}"))?;
        std::fs::create_dir(&folder)?;
        let pass = Self(Layout { run: folder, ..Layout::default() });
        let entry = |file| data.as_ref().and_then(|data| data.get(file));
        let roots = [secret::CA_CERT, secret::USER_CA].into_iter().filter_map(entry).flatten().copied();
        files::replace(&pass.0.private_copy(SERVER_ROOTS), roots.collect::<Vec<u8>>())?;
        for file in [secret::PEER_CERT, secret::PEER_KEY] {
            let Some(contents) = entry(file) else {
                bail!(BadSpec(format!(
                    "spec.bootstrap.clone.cluster: there is no Secret {name} that holds {file}. \
                     Name a PostgresCluster that runs in this namespace"
                )));
            };
            files::replace(&pass.0.private_copy(file), contents)?;
        }
        Ok(pass)
    }

    fn to(&self, host: &str) -> String {
        conf::conninfo(&self.0, &Address(host.to_owned()), "howdah-clone")
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        if let Err(error) = files::remove(&self.0.run) {
            tracing::warn!("{error:#}");
        }
    }
}

impl Site {
    /// Leaves a draft that has stopped cleanly as a primary.
    pub(super) async fn clone_cluster(
        &self,
        source: &CloneConfig,
        provision: &Provision,
        secrets: &dyn SecretSource,
    ) -> Result<()> {
        let pass = Pass::fetch(self.private_folder().join("source"), &source.certificate_secret, secrets).await?;
        let (host, bytes) = self.source_facts(&pass, &source.host).await?;
        let mut options = args!["-D", self.draft().display(), "--dbname", pass.to(&host), "--no-password"];
        options.extend(args!["--wal-method=stream", "--checkpoint=fast", "--no-manifest", "--no-sync"]);
        self.metered(bytes, self.runner.check("pg_basebackup", options, "")).await?;
        drop(pass);

        self.progress.reach(Stage::Replaying(0));
        self.disown_draft().await?;
        let server = self.recover(Settings::new(self.major, None), None).await?;
        server.detach(Some(provision)).await?;
        self.stop(server).await
    }

    /// Checks that there is room for a copy of so many bytes, and tells its progress by the room that is left.
    pub(super) async fn metered<T>(&self, bytes: u64, copy: impl Future<Output = Result<T>>) -> Result<T> {
        let free = self.check_room(bytes.saturating_add(super::WAL_BYTES)).await?;
        let measure = async {
            loop {
                let left = self.free_bytes().await?;
                self.progress.reach(Stage::Cloning(percent(free.saturating_sub(left), bytes)));
                sleep(Duration::from_secs(1)).await;
            }
        };
        tokio::select! {
            copied = copy => copied,
            failed = measure => failed,
        }
    }

    /// Picks one instance, since a Service may send a copy's two connections to different ones. Also gives its size.
    async fn source_facts(&self, pass: &Pass, service: &str) -> Result<(String, u64)> {
        let found =
            timeout(DEADLINE, tokio::net::lookup_host((service, 0))).await.ok().and_then(|found| found.ok()?.next());
        let service = &found
            .with_context(|| format!("cannot reach the cluster to clone: {service} has no address"))?
            .ip()
            .to_string();
        let options = args!["--dbname", pass.to(service), "--no-password", "-XAtF", " ", "-c", SOURCE_FACTS];
        let answer = timeout(FACTS_DEADLINE, self.runner.check("psql", options, "")).await;
        let answer = answer.map_err(Into::into).flatten().context("cannot reach the cluster to clone")?;
        let [address, major, bytes] = answer.split_whitespace().collect::<Vec<_>>()[..] else {
            bail!("the cluster to clone does not say what it is");
        };
        self.check_major("the cluster to clone", major.parse()?)?;
        // A service mesh's proxy connects to its pod's loopback address.
        let host = if address.parse::<IpAddr>()?.is_loopback() { service } else { address };
        Ok((host.to_owned(), bytes.parse()?))
    }
}
