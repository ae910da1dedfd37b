//! How a volume gets its data within one cluster: initdb, a clone, and a rewind.
//!
//! A copy takes as long as the database is large. TCP keepalives end one whose source has gone.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use howdah_contract::pod::{APP, PEER_ROLE};
use howdah_quorum::{StartAs, Upstream};
use tokio::time::timeout;

use crate::local::Postgres;
use crate::postgres::sql::REWIND_FUNCTIONS;
use crate::postgres::{DEADLINE, args, conf, datadir, names, samples, wal_volume};
use crate::problem::{self, BadSpec};
use crate::runner::client::Runner;
use crate::scram;
use crate::storage::volume::sync;

const INITDB_DEADLINE: Duration = Duration::from_secs(600);
/// No sync setting names it, so a copy in progress never counts towards a commit.
const COPIER: &str = "howdah-copy";

/// `run` is a folder for its input files. Nothing is synced.
pub async fn run_initdb(runner: &Runner, major: u32, run: &Path, data: &Path, choices: Vec<String>) -> Result<()> {
    let mut options = args!["-D", data.display(), "--username=postgres", "--auth-local=trust", "--auth-host=reject"];
    options.extend(args!["--no-sync", "--no-instructions"]);
    if major >= 16 {
        options.extend(args!["--set=huge_pages=off"]);
    } else {
        let shown = runner.run("initdb", args!["--show", "-D", data.display()], "").await?;
        options.extend(args!["-L", samples::prepare(run, &shown.stderr)?.display()]);
    }
    runner.check("initdb", [options, choices].concat(), "").await.map(drop)
}

impl Postgres {
    /// Makes the draft, which must not exist.
    pub async fn initdb(&self) -> Result<()> {
        timeout(INITDB_DEADLINE, self.make_empty()).await.context("initdb took too long")?
    }

    async fn make_empty(&self) -> Result<()> {
        let (config, version) = self.config()?;
        let draft = datadir::draft(&self.layout);
        let mut options = args!["--data-checksums", "--encoding=UTF8", "--locale=C.UTF-8"];
        options.extend(config.initdb.iter().cloned());
        run_initdb(&self.runner, version.major, &self.layout.run, &draft, options).await.map_err(|error| {
            let text = error.to_string();
            if ["locale", "encoding", "option", "ICU"].iter().any(|word| text.contains(word)) {
                anyhow!(BadSpec(format!("spec.postgres.initdb: {text}. Choose options that the image supports")))
            } else if text.contains("Killed") {
                anyhow!(BadSpec(
                    "spec.resources.limits.memory: initdb ran out of memory. Raise it, to 256Mi or more".to_owned()
                ))
            } else {
                error
            }
        })?;

        let mut script = format!("CREATE ROLE {PEER_ROLE} LOGIN REPLICATION\n");
        for function in REWIND_FUNCTIONS {
            script += &format!("GRANT EXECUTE ON FUNCTION pg_catalog.{function} TO {PEER_ROLE}\n");
        }
        // The provisioning sets it too, but only once clients are admitted.
        let passwords = timeout(DEADLINE, self.control.passwords()).await.map_err(Into::into).flatten();
        let verifier =
            passwords.context("cannot read the passwords")?.get(APP).map(|password| scram::verifier(password));
        let clause = verifier.map(|verifier| format!("PASSWORD '{verifier}'")).unwrap_or_default();
        script += &format!("CREATE ROLE {APP} LOGIN {clause}\nCREATE DATABASE {APP} OWNER {APP}\n");
        let mut options = args!["--single", "-D", draft.display(), "-F", "--huge_pages=off", "--exit_on_error=on"];
        options.extend(args!["--log_min_error_statement=panic", "postgres"]);
        self.runner.check("postgres", options, &script).await.map(drop)
    }

    /// The data that is here stays until the copy is whole or, with no room for both, until the primary has shown
    /// that every page of its own can be read.
    pub async fn clone_primary(&self, upstream: &Upstream) -> Result<()> {
        let volume_bytes = self.configuration.borrow().latest.volume_bytes;
        self.volume.with(datadir::discard_draft).await?;
        if self.volume.with(move |layout| datadir::has_room_for_both(layout, volume_bytes)).await? {
            match self.copy_primary(upstream).await {
                Err(error) if error.to_string().contains(problem::FULL) && self.layout.data().exists() => {}
                done => return done,
            }
        }
        // The runner keeps only the end of the output.
        self.base_backup(upstream, args!["-D", "-", "--format=tar", "--wal-method=none"]).await?;
        self.volume.with(datadir::discard_data).await?;
        self.copy_primary(upstream).await
    }

    async fn copy_primary(&self, upstream: &Upstream) -> Result<()> {
        let mut options = args!["-D", datadir::draft(&self.layout).display(), "--wal-method=stream", "--no-sync"];
        options.extend(args!["--slot", names::slot(upstream.standby.id)]);
        options.extend(wal_volume::new_folder(&self.layout).map(|folder| format!("--waldir={}", folder.display())));
        let copied = self.base_backup(upstream, options).await;
        self.volume.with(if copied.is_ok() { datadir::adopt_draft } else { datadir::discard_draft }).await.and(copied)
    }

    async fn base_backup(&self, upstream: &Upstream, mut options: Vec<String>) -> Result<()> {
        let source = conf::conninfo(&self.layout, &upstream.address, COPIER);
        options.extend(args!["--dbname", source, "--no-password", "--checkpoint=fast", "--no-manifest"]);
        self.runner.check("pg_basebackup", options, "").await.map(drop).map_err(|error| match error.to_string() {
            text if text.contains("checksum") => anyhow!(
                "the primary has a damaged page, and cannot be copied. Switch over to a standby that streams, or \
                 restore a backup. No data is erased here meanwhile. {text}"
            ),
            _ => error,
        })
    }

    pub async fn rewind_to(&self, upstream: &Upstream) -> Result<()> {
        self.rewind(conf::conninfo(&self.layout, &upstream.address, COPIER)).await
    }

    pub async fn rewind(&self, source: String) -> Result<()> {
        // After an unclean stop `pg_rewind` recovers in single-user mode, which a standby refuses.
        self.volume
            .with(|layout| datadir::tidy(layout).and_then(|()| datadir::set_role(layout, StartAs::Primary)))
            .await?;
        let options = args!["-D", self.layout.data().display(), "--source-server", source, "--no-sync"];
        self.runner.check("pg_rewind", options, "").await?;
        self.volume.with(sync).await
    }
}
