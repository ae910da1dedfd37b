//! What a standby leader would lose by going back to where its source forked from it.
//!
//! No history shows whether a fork is a failover, which discards only what was never acknowledged, or a restore or a
//! forced election. So every instance shows its cluster's *continuity*, a word that the last two change, and a standby
//! leader remembers that of its source.

use std::path::PathBuf;

use anyhow::Result;
use howdah_quorum::Position;
use tokio::time::timeout;

use super::divergence::Timelines;
use super::stream;
use crate::clients::remote::Remote;
use crate::local::Postgres;
use crate::postgres::{DEADLINE, args};
use crate::state::source::PARAMETER;
use crate::{Layout, files};

fn file(layout: &Layout) -> PathBuf {
    layout.volume.join("source-continuity")
}

/// The source's continuity, and the timelines that it belongs to. None from a server that shows none.
pub async fn continuity(postgres: &Postgres, remote: &Remote) -> Option<(String, Timelines)> {
    let show = async || remote.command(&postgres.runner, &format!("SHOW {PARAMETER}")).await.ok();
    let word = show().await.filter(|word| !word.trim().is_empty())?;
    let (_, timelines) = stream::identify(remote, &postgres.runner).await.ok()?;
    // Each question is a connection of its own.
    (show().await? == word).then_some((word, timelines))
}

pub async fn remember(postgres: &Postgres, word: String) -> Result<()> {
    postgres.volume.with(move |layout| files::replace(&file(layout), word)).await
}

/// Whether the source has kept every acknowledged commit since the standby leader last streamed from it.
pub async fn is_unbroken(postgres: &Postgres, remote: &Remote, theirs: &Timelines) -> Result<bool> {
    let Some(known) = postgres.volume.with(|layout| files::read(&file(layout))).await? else { return Ok(false) };
    let shown = continuity(postgres, remote).await;
    Ok(shown.is_some_and(|(word, timelines)| word.as_bytes() == known && timelines.history == theirs.history))
}

/// How many transactions committed or were prepared between two positions. None if the WAL cannot be read for that.
pub async fn commits(postgres: &Postgres, from: Position, to: Position) -> Option<u64> {
    if from.timeline != to.timeline {
        return None;
    }
    let mut options = args!["--path", postgres.layout.wal().display(), "--timeline", to.timeline];
    options.extend(args!["--start", from.lsn, "--end", to.lsn, "--rmgr=Transaction", "--stats=record"]);
    let table = timeout(DEADLINE * 4, postgres.runner.check("pg_waldump", options, "")).await.ok()?.ok()?;
    let kinds = ["Transaction/COMMIT", "Transaction/PREPARE"];
    let rows = table.lines().filter(|row| kinds.iter().any(|kind| row.starts_with(kind)));
    rows.map(|row| row.split_whitespace().nth(1)?.parse::<u64>().ok()).sum()
}

/// For the user who is asked to give them up. `last_commit` is a time.
pub fn in_words(from: Position, to: Position, commits: Option<u64>, last_commit: Option<&str>) -> String {
    let count = commits.map(|count| format!("{count} commit{} in ", if count == 1 { "" } else { "s" }));
    let last =
        if commits == Some(0) { None } else { last_commit.map(|time| format!(", with a last commit at {time}")) };
    let place = |at: Position| format!("{} on timeline {}", at.lsn, at.timeline);
    format!("{}the WAL from {} to {}{}", count.unwrap_or_default(), place(from), place(to), last.unwrap_or_default())
}
