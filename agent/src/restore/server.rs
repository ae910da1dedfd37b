//! The private postgres that recovers the draft.
//!
//! The runner runs it as a program, so the failover protocol never sees it, and it is killed when the agent is.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use howdah_archive::Lsn;
use howdah_contract::provision::Provision;
use howdah_proto::RunResponse;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::Site;
use super::settings::Settings;
use super::wal::Supply;
use crate::copies::detach::Ledger;
use crate::postgres::{args, datadir, sql};
use crate::problem::{Lasting, is_lasting};
use crate::runner::fetch;
use crate::storage::marker;
use crate::{Layout, files};

const POLL: Duration = Duration::from_millis(10);
/// Its last checkpoint writes no more than its few buffers.
const STOP_DEADLINE: Duration = Duration::from_secs(600);

/// Dropping it kills the server.
pub struct Server {
    /// As the site's, but its `run` holds this server's socket.
    pub layout: Layout,
    process: JoinSet<Result<RunResponse, tonic::Status>>,
}

impl Site {
    /// In memory: what only a restore or a clone needs.
    pub(super) fn private_folder(&self) -> PathBuf {
        self.layout.run.join("restore")
    }

    pub(super) fn wal_socket(&self) -> PathBuf {
        self.private_folder().join("wal.sock")
    }

    /// Removes whatever in a copy would make a server act as its source did.
    pub(super) async fn disown_draft(&self) -> Result<()> {
        let disown = |layout: &Layout| {
            let draft = datadir::draft(layout);
            let names = ["standby.signal", "recovery.signal", "backup_manifest", Layout::ORIGIN_FILE, marker::FILE];
            names.into_iter().try_for_each(|name| files::remove(&draft.join(name)))?;
            files::remove(&draft.join("pg_replslot"))?;
            fs::create_dir(draft.join("pg_replslot"))?;
            // The kubelet's `fsGroup` makes new folders inherit more than postgres accepts.
            fs::set_permissions(&draft, std::os::unix::fs::PermissionsExt::from_mode(0o700))?;
            files::replace(&draft.join("postgresql.auto.conf"), "")
        };
        self.volume.with(disown).await
    }

    /// Returns once the draft is recovered and takes writes. A server that stops for want of something that can be
    /// given is started again with it, and carries on from its last restartpoint.
    pub(super) async fn recover(&self, mut settings: Settings, supply: Option<&Supply>) -> Result<Server> {
        settings.limits = settings.limits.raised_to(&self.controldata().await?);
        loop {
            let mut server = self.start(&settings).await?;
            let log = tokio::select! {
                log = server.exit() => log?.stderr,
                () = self.accepting() => return Ok(server),
            };
            tracing::warn!(log = complaints(&log), "the recovering postgres exited");
            let tried = settings.clone();
            settings.limits = settings.limits.raised_to(&self.controldata().await?);
            if log.contains("resource manager with ID") {
                settings.libraries.clone_from(&self.libraries);
            }
            let unserved = supply.and_then(Supply::take_failure);
            // The segment that is damaged may lie beyond the target.
            settings.reads_ahead &= !unserved.as_ref().is_some_and(is_lasting);
            if settings == tried {
                return Err(unserved.unwrap_or_else(|| failure(&log)));
            }
        }
    }

    async fn controldata(&self) -> Result<String> {
        self.runner.check("pg_controldata", args![self.draft().display()], "").await
    }

    async fn start(&self, settings: &Settings) -> Result<Server> {
        let (folder, draft) = (self.private_folder(), self.draft());
        let layout = Layout { run: folder.clone(), ..Layout::clone(&self.layout) };
        files::replace(&layout.postgresql_conf(), settings.render(&folder))?;
        files::replace(&layout.hba_conf(), "local all postgres trust\n")?;
        files::replace(&folder.join("pg_ident.conf"), "")?;
        files::remove(&layout.postgres_socket().with_added_extension("lock"))?;
        let lock = draft.join("postmaster.pid");
        self.volume.with(move |_| files::remove(&lock)).await?;

        let options = args!["-D", draft.display(), format!("--config-file={}", layout.postgresql_conf().display())];
        let (runner, socket) = (self.runner.clone(), self.wal_socket().display().to_string());
        let mut process = JoinSet::new();
        process
            .spawn(async move { runner.run_with("postgres", options, "", &[(fetch::SOCKET_VARIABLE, &socket)]).await });
        Ok(Server { layout, process })
    }

    async fn accepting(&self) {
        let lock = self.draft().join("postmaster.pid");
        while !tokio::fs::read_to_string(&lock).await.is_ok_and(|lock| datadir::says_ready(&lock)) {
            sleep(POLL).await;
        }
    }

    pub(super) async fn stop(&self, mut server: Server) -> Result<()> {
        let stop = async {
            self.runner.check("pg_ctl", args!["stop", "-D", self.draft().display(), "--mode=fast", "-W"], "").await?;
            let output = server.exit().await?;
            let clean = output.success && datadir::clean_end(&self.controldata().await?).is_some();
            ensure!(clean, failure(&output.stderr));
            Ok(())
        };
        timeout(STOP_DEADLINE, stop).await.context("the recovered postgres does not stop")?
    }
}

impl Server {
    /// Where the last record that it replayed ends.
    pub(super) async fn replayed(&self) -> Result<Lsn> {
        let ask =
            async { sql::connect(&self.layout).await?.query_one("SELECT pg_last_wal_replay_lsn()::text", &[]).await };
        let row = timeout(STOP_DEADLINE, ask).await.context("the recovered postgres does not answer")??;
        Ok(row.try_get::<_, &str>(0)?.parse()?)
    }

    /// Keeps a copy from acting as its source. With `logins`, it also keeps the source's passwords from opening it.
    pub(super) async fn detach(&self, logins: Option<&Provision>) -> Result<()> {
        let detach = async {
            let mut ledger = Ledger::open(&self.layout).await?;
            ledger.detach(None).await?;
            if let Some(provision) = logins {
                ledger.lock_logins(provision).await?;
            }
            anyhow::Ok(())
        };
        timeout(STOP_DEADLINE, detach)
            .await
            .map_err(Into::into)
            .flatten()
            .context("cannot detach the copy from its source")
    }

    async fn exit(&mut self) -> Result<RunResponse> {
        let output = self.process.join_next().await.context("postgres has ended already")??;
        output.map_err(|status| anyhow!("cannot run postgres: {}", status.message()))
    }
}

/// Without the story of what went well, or the details, which may quote data.
fn complaints(log: &str) -> String {
    let signs = ["FATAL:", "PANIC:", "cannot fetch", "sh:", "LOG:  invalid", "LOG:  redo done"];
    log.lines().filter(|line| signs.iter().any(|sign| line.starts_with(sign))).take(8).collect::<Vec<_>>().join("; ")
}

/// A server that gives no reason was killed, which need not happen again.
fn failure(log: &str) -> anyhow::Error {
    let reason = log.lines().find_map(|line| line.strip_prefix("FATAL:  ").or_else(|| line.strip_prefix("PANIC:  ")));
    let Some(reason) = reason else {
        return anyhow!(
            "postgres was killed while it replayed WAL. If it ran out of memory, raise spec.resources.limits"
        );
    };
    if reason.starts_with("could not restore file") {
        return anyhow!("postgres could not get WAL from the agent: {}", complaints(log));
    }
    let remedy = if reason.contains("resource manager with ID") {
        "Name the extension that wrote it in shared_preload_libraries, in spec.postgres.parameters"
    } else if ["could not access file", "could not load library"].iter().any(|sign| reason.starts_with(sign)) {
        "Use an image that has all of shared_preload_libraries, in spec.postgres.parameters"
    } else {
        "Choose an earlier target or another backup"
    };
    let reason: String = reason.chars().take(400).collect();
    Lasting(format!("postgres cannot replay the WAL: {reason}. {remedy}")).into()
}
