//! A clone or a rewind leaves an instance without the WAL from before. What the repository lacks of that is copied
//! from the other instances, so that each could archive all of it.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::fs;
use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use howdah_archive::{Segment, SegmentName};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use super::{Archiver, hold, refresh, segment, timeline};
use crate::postgres::{DEADLINE, sql};
use crate::{Layout, files};

/// Where archiving works, it has passed a new standby's first segment by then.
const PAUSE: Duration = Duration::from_secs(3);
const PERIOD: Duration = Duration::from_secs(300);
const INCOMING: &str = "incoming";

/// PostgreSQL would remove them from `pg_wal` itself, since no slot can go back to keep them.
pub fn folder(layout: &Layout) -> PathBuf {
    layout.wal().join("unarchived")
}

pub async fn keep(archiver: &Archiver) -> Result<Infallible> {
    let (mut statuses, mut complaint) = (archiver.statuses.clone(), String::new());
    loop {
        statuses.wait_for(hold::answers).await?;
        sleep(PAUSE).await;
        match tend(archiver).await {
            Ok(true) => {
                let _due = timeout(PERIOD, statuses.wait_for(|agent| !hold::answers(agent))).await.map(drop);
            }
            Err(error) if complaint != format!("{error:#}") => {
                complaint = format!("{error:#}");
                tracing::warn!("cannot keep a copy of WAL that is not archived: {complaint}");
            }
            Ok(false) | Err(_) => {}
        }
    }
}

/// Returns true if no copies are needed.
async fn tend(archiver: &Archiver) -> Result<bool> {
    let record = archiver.statuses.borrow().as_ref().and_then(|agent| agent.report.record.clone());
    let archived = *archiver.handle.archived.borrow();
    let needed = match (archiver.config(), archived) {
        (None, _) => Segment(0)..Segment(0),
        (Some(_), None) => return Ok(false),
        (Some(_), Some(archived)) => {
            let ask = async { hold::lacks_from(&sql::connect(&archiver.layout).await?, archived).await };
            let Some(until) = timeout(DEADLINE, ask).await?? else { return Ok(false) };
            segment(archived)..segment(until)
        }
    };
    let (layout, range) = (archiver.layout.clone(), needed.clone());
    let copied = spawn_blocking(move || remove_all_but(&layout, &range)).await??;
    let has_all = copied.len() as u64 == needed.end.0.saturating_sub(needed.start.0);
    let (Some(record), false) = (record, has_all) else {
        return Ok(needed.is_empty());
    };
    let head = timeline(record.timeline);
    let lineage = archiver.volume.with(move |layout| refresh::read_lineage(layout, head)).await?;
    let offers = archiver.offers(record.archived_as(), &lineage).await;
    let names: Vec<_> =
        offers.names().filter(|name| needed.contains(&name.segment) && !copied.contains(name)).collect();
    for name in names.iter().copied() {
        offers.fetch(name, &folder(&archiver.layout).join(INCOMING)).await?;
        let keep = move |layout: &Layout| {
            files::rename(&folder(layout).join(INCOMING), &folder(layout).join(name.to_string()))
        };
        archiver.volume.with(keep).await?;
    }
    if !names.is_empty() {
        tracing::info!(segments = names.len(), "copied WAL that is not archived from another instance");
    }
    Ok(false)
}

/// Returns the copies that remain.
fn remove_all_but(layout: &Layout, needed: &Range<Segment>) -> Result<BTreeSet<SegmentName>> {
    let mut kept = BTreeSet::new();
    for entry in fs::read_dir(folder(layout)).into_iter().flatten() {
        let entry = entry?;
        match entry.file_name().to_string_lossy().parse::<SegmentName>() {
            Ok(name) if needed.contains(&name.segment) => drop(kept.insert(name)),
            _ => files::remove(&entry.path())?,
        }
    }
    Ok(kept)
}
