//! What a source says of its WAL over a replication connection.

use std::fs::{self, File};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use howdah_archive::{Lineage, SEGMENT_BYTES, Segment, SegmentName, Timeline};
use howdah_quorum::{Position, SystemId};
use tokio::time::timeout;

use super::divergence::Timelines;
use crate::archiving::spool;
use crate::clients::remote::Remote;
use crate::local::Postgres;
use crate::postgres::args;
use crate::runner::client::Runner;
use crate::{Layout, files};

const TRIAL: Duration = Duration::from_secs(15);

pub async fn identify(remote: &Remote, runner: &Runner) -> Result<(SystemId, Timelines)> {
    let row = remote.command(runner, "IDENTIFY_SYSTEM").await?;
    let [system_id, timeline, end, ..] = row.split('|').collect::<Vec<_>>()[..] else {
        bail!("the source does not say what it is");
    };
    let (head, mut history) = (Timeline(timeline.parse()?), String::new());
    if head != Timeline::FIRST {
        let row = remote.command(runner, &format!("TIMELINE_HISTORY {}", head.0)).await?;
        history.push_str(row.split_once('|').context("the source gives no history")?.1);
    }
    Ok((system_id.into(), Timelines::of(&Lineage::parse(head, history.as_bytes())?, &history, end.parse()?)))
}

/// Whether the source says that it has removed the WAL at this position.
pub async fn has_removed(remote: &Remote, postgres: &Postgres, at: Position) -> Result<bool> {
    let segment = howdah_archive::Lsn(at.lsn.0).segment();
    // `pg_receivewal` goes on from the last segment that its folder has.
    let last = SegmentName { timeline: Timeline(at.timeline.0), segment: Segment(segment.0.saturating_sub(1)) };
    let prepare = move |layout: &Layout| {
        files::remove(&spool(layout))?;
        fs::create_dir(spool(layout))?;
        Ok(File::create(spool(layout).join(last.to_string()))?.set_len(SEGMENT_BYTES)?)
    };
    postgres.volume.with(prepare).await?;
    let mut options =
        args!["--directory", spool(&postgres.layout).display(), "--no-loop", "--no-password", "--no-sync"];
    options.push(format!("--endpos={}", segment.start()));
    let output = timeout(TRIAL, postgres.runner.run_with("pg_receivewal", options, "", &remote.environment(""))).await;
    postgres.volume.with(|layout| files::remove(&spool(layout))).await?;
    Ok(output.is_ok_and(|output| output.is_ok_and(|output| output.stderr.contains("has already been removed"))))
}
