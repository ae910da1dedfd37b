//! Describes this incarnation to the repository, and reads back what can be restored.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result};
use howdah_archive::{Incarnation, Keep, Line, Lineage, Origin, Period, Progress, Repository, Summary, Tier, Timeline};
use howdah_contract::report::{self, Backups, Want, Window};
use howdah_contract::repository::ArchiveConfig;
use howdah_quorum::Record;
use jiff::Timestamp;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use super::{Archiver, tenancy, timeline};
use crate::{Layout, files};

/// Within this time the agent notices what someone has deleted from the repository.
const PERIOD: Duration = Duration::from_secs(3600);
const PAUSE: Duration = Duration::from_secs(60);

pub struct Refresh<'a> {
    archiver: &'a Archiver,
    repository: Repository,
    keep: Keep,
    incarnation: Incarnation,
    lineage: Lineage,
    /// The file of each timeline up to the primary's. That of a timeline outside the lineage is empty.
    histories: Vec<(Timeline, Vec<u8>)>,
}

impl<'a> Refresh<'a> {
    pub async fn prepare(
        archiver: &'a Archiver,
        config: &ArchiveConfig,
        record: &Record,
        repository: Repository,
    ) -> Result<Self> {
        let (layout, head) = (archiver.layout.clone(), timeline(record.timeline));
        let (origin, lineage, histories) = spawn_blocking(move || read_past(&layout, head)).await??;
        // Copied volumes hold the origin of their original.
        let origin = match &record.fork {
            Some(fork) => {
                let succeeds = fork.succeeds.as_ref().map(|id| id.0.parse()).transpose()?;
                Origin { presumed: succeeds.is_some(), succeeds, restored_from: None }
            }
            None => origin,
        };
        tenancy::admit(archiver, &repository, record, &origin).await?;
        repository.check().await?;
        let incarnation = Incarnation {
            id: record.archived_as().0.parse()?,
            cluster: config.cluster.clone(),
            system_id: record.system_id.as_ref().context("the record has no systemId")?.0.parse()?,
            major: archiver.configuration.borrow().good.clone()?.1.major,
            created: Timestamp::now(),
            origin,
        };
        let keep = crate::clients::repository::keep(config.keep.as_ref());
        let refresh = Self { archiver, repository, keep, incarnation, lineage, histories };
        refresh.describe().await.map(|()| refresh)
    }

    pub fn line(&self) -> Line {
        self.repository.line(&self.incarnation.id)
    }

    pub fn lineage(&self) -> Lineage {
        self.lineage.clone()
    }

    /// Goes from the newest history file back, and stops at one that an earlier primary stored.
    async fn describe(&self) -> Result<()> {
        let line = self.line();
        line.describe(self.incarnation.clone()).await?;
        let mut missing = Vec::new();
        for (timeline, history) in self.histories.iter().rev() {
            if !history.is_empty() && unless_damaged(line.get_history(*timeline).await)?.is_some() {
                break;
            }
            missing.push((*timeline, history));
        }
        for (timeline, history) in missing.into_iter().rev() {
            line.put_history(timeline, history).await?;
        }
        Ok(())
    }

    /// That of the newest timeline in the lineage that has any.
    pub async fn stored_progress(&self) -> Result<Option<Progress>> {
        let timelines: Vec<Timeline> = self.lineage.timelines().map(|(timeline, _)| timeline).collect();
        for timeline in timelines.into_iter().rev() {
            if let Some(progress) = unless_damaged(self.line().get_progress(timeline).await)? {
                return Ok(Some(progress));
            }
        }
        Ok(None)
    }

    /// Returns when archiving should start over, which reads the Secrets again. That stores a piece, so a failure
    /// that lasts is reported at once and returned only after a pause.
    pub async fn keep(&self) -> anyhow::Error {
        let Err(error) = self.repeat().await;
        let error = error.context("cannot read what the repository holds");
        if self.archiver.handle.note_refresh(Some(format!("{error:#}"))) {
            sleep(PAUSE).await;
        }
        error
    }

    /// The first refresh waits to be called for, since a backup is of no use before WAL is archived.
    async fn repeat(&self) -> Result<Infallible> {
        let handle = &self.archiver.handle;
        handle.refreshes.notified().await;
        loop {
            let summary = self.repository.window(&self.incarnation.id, &self.keep).await?;
            handle.note_refresh(None);
            handle.report(|status| status.backups = Some(backups(summary, status.backups.as_ref())));
            let _due = timeout(PERIOD, handle.refreshes.notified()).await;
            self.describe().await?;
        }
    }
}

/// The archiver writes such an object anew.
fn unless_damaged<T>(read: howdah_archive::Result<Option<T>>) -> Result<Option<T>> {
    match read {
        Err(howdah_archive::Error::Damaged { .. }) => Ok(None),
        read => Ok(read?),
    }
}

fn backups(summary: Summary, before: Option<&Backups>) -> Backups {
    let (newest_micros, count) =
        (summary.newest.map(Timestamp::as_microsecond), u32::try_from(summary.count).unwrap_or(u32::MAX));
    let unchanged = before.filter(|before| (before.newest_micros, before.count) == (newest_micros, count));
    Backups {
        holdings: Some(holdings(summary.holdings)),
        restorable_from_micros: summary.window.map(|window| window.from.as_microsecond()),
        want: summary.want.map(|want| Want { token: want.token, reason: want.reason }),
        severed: summary.severed.map(|window| Window {
            from_micros: window.from.as_microsecond(),
            until_micros: window.until.unwrap_or(window.from).as_microsecond(),
        }),
        newest_micros,
        count,
        stored_bytes: unchanged.map_or(summary.stored_bytes, |before| before.stored_bytes),
    }
}

fn holdings(found: howdah_archive::Holdings) -> report::Holdings {
    let earlier = found.earlier.into_iter().map(|(id, from, until)| report::EarlierWindow {
        incarnation: id.to_string(),
        from_micros: from.as_microsecond(),
        until_micros: until.as_microsecond(),
    });
    let backups = found.backups.into_iter().map(|(manifest, tiers)| report::StoredBackup {
        id: manifest.id.to_string(),
        name: manifest.name,
        incremental: manifest.parent.is_some(),
        finished_micros: manifest.finished.as_microsecond(),
        stored_bytes: manifest.stored_bytes,
        tiers: tiers.into_iter().map(|found| tier(found).into()).collect(),
    });
    report::Holdings { earlier: earlier.collect(), backups: backups.collect(), unmatched_holds: found.unmatched_holds }
}

fn tier(tier: Tier) -> report::Tier {
    match tier {
        Tier::Held => report::Tier::Held,
        Tier::FirstOf(Period::Year) => report::Tier::Yearly,
        Tier::FirstOf(Period::Month) => report::Tier::Monthly,
        Tier::FirstOf(Period::Week) => report::Tier::Weekly,
        Tier::FirstOf(Period::Day) => report::Tier::Daily,
    }
}

type Past = (Origin, Lineage, Vec<(Timeline, Vec<u8>)>);

fn read_past(layout: &Layout, head: Timeline) -> Result<Past> {
    let origin = files::read(&layout.data().join(Layout::ORIGIN_FILE))?.map(|json| serde_json::from_slice(&json));
    // Without its origin, an incarnation only leaves its forebears' backups alone.
    let origin =
        origin.and_then(|origin| origin.map_err(|error| tracing::warn!("ignoring a damaged origin: {error}")).ok());
    let read = |timeline: Timeline| files::read(&layout.wal().join(timeline.history_name()));
    let lineage = read_lineage(layout, head)?;
    // A restore that asks for the latest timeline stops looking at the first id that has no file.
    let mut histories = Vec::new();
    for timeline in (Timeline::FIRST.0 + 1..=head.0).map(Timeline) {
        let adopted = lineage.timelines().any(|(adopted, _)| adopted == timeline);
        histories.push((timeline, if adopted { read(timeline)?.unwrap_or_default() } else { vec![] }));
    }
    Ok((origin.unwrap_or_default(), lineage, histories))
}

pub fn read_lineage(layout: &Layout, head: Timeline) -> Result<Lineage> {
    Ok(match files::read(&layout.wal().join(head.history_name()))? {
        None if head == Timeline::FIRST => Lineage::root(head),
        history => Lineage::parse(head, &history.context("pg_wal lacks the timeline's history")?)?,
    })
}
