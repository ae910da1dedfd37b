//! Streams `pg_basebackup` into the repository.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use howdah_archive::{BackupId, Draft, Line};
use howdah_quorum::Address;
use nix::fcntl::{FcntlArg, fcntl};
use tokio::io::{AsyncBufReadExt, AsyncRead, BufReader};
use tokio::process::Command;
use tokio::sync::watch;
use tokio::time::timeout;

use super::Job;
use crate::postgres::conf;
use crate::runner::client::last_lines;

/// It reports every second while data flows. Before that it waits for a checkpoint.
const SILENCE: Duration = Duration::from_secs(1800);
const PIPE_BYTES: i32 = 1 << 20;
const MOST_COMPLAINT_BYTES: usize = 16 << 10;

/// PostgreSQL's refusal, or the loss of its connection.
#[derive(Debug, thiserror::Error)]
#[error("pg_basebackup failed: {0}")]
pub struct Failed(String);

impl Failed {
    /// The server cannot tell what has changed since the earlier backup.
    pub fn needs_full(&self) -> bool {
        ["WAL summar", "manifest", "incremental"].iter().any(|sign| self.0.contains(sign))
    }
}

/// `since` is PostgreSQL's manifest of the backup that an incremental one builds on.
pub async fn take(
    job: &Job,
    source: &Address,
    since: Option<&Path>,
    (line, id): (&Line, &BackupId),
    percent: &watch::Sender<u8>,
) -> Result<Draft> {
    let mut command = Command::new(job.postgres_program("pg_basebackup")?);
    command.args(["--dbname", &conf::conninfo(&job.layout, source, "howdah-backup"), "--no-password"]);
    command.args(["--pgdata=-", "--format=tar", "--wal-method=none", "--checkpoint=fast", "--progress"]);
    command.args(since.map(|manifest| format!("--incremental={}", manifest.display())));
    command.env("LC_ALL", "C").stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    let mut child = command.spawn().context("cannot run pg_basebackup")?;
    let (stdout, stderr) = child.stdout.take().zip(child.stderr.take()).context("pg_basebackup has no pipes")?;
    let _slower_without = fcntl(&stdout, FcntlArg::F_SETPIPE_SZ(PIPE_BYTES));

    let store = async {
        match line.write_backup(id, stdout, |_| ()).await {
            // The program's own complaint says more.
            Err(error @ howdah_archive::Error::Incomplete(_)) => Ok(Err(error)),
            other => Ok(Ok(other?)),
        }
    };
    let (draft, complaints) = tokio::try_join!(store, listen(stderr, percent))?;
    if !timeout(SILENCE, child.wait()).await??.success() {
        bail!(Failed(last_lines(&complaints)));
    }
    Ok(draft?)
}

/// Passes progress on, and returns the rest of what the program said.
async fn listen(stderr: impl AsyncRead + Unpin, percent: &watch::Sender<u8>) -> Result<String> {
    let (mut lines, mut complaints) = (BufReader::new(stderr).split(b'\n'), String::new());
    while let Some(line) = timeout(SILENCE, lines.next_segment()).await.context("pg_basebackup has stalled")?? {
        let line = String::from_utf8_lossy(&line);
        if let Some(now) = progress(&line) {
            percent.send_replace(now);
        } else if !line.starts_with("waiting for checkpoint") && !line.contains("WAL archiving is not enabled") {
            tracing::warn!("{line}");
            if complaints.len() > MOST_COMPLAINT_BYTES {
                complaints.clear();
            }
            complaints.extend([&*line, "\n"]);
        }
    }
    Ok(complaints)
}

fn progress(line: &str) -> Option<u8> {
    line.split_once(" kB (")?.1.split_once("%)")?.0.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn progress_is_told_from_complaints() {
        assert_eq!(progress("  9120/31222 kB (29%), 0/1 tablespace"), Some(29));
        assert_eq!(progress("pg_basebackup: error: could not read COPY data"), None);
    }
}
