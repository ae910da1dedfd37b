//! Keeps postgres from writing more than its volume can hold, or its standbys can receive or replay.
//!
//! PostgreSQL makes no writer wait for a checkpoint, and only a commit waits for standbys. But a commit sleeps through
//! its `commit_delay` with the lock that writing WAL takes, so meanwhile others can fill no more than `wal_buffers`.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tokio_postgres::types::Type;

use crate::Layout;
use crate::config::Configuration;
use crate::disk::{Squeeze, Volumes};
use crate::postgres::{CHECKPOINT_DEADLINE, DEADLINE, names, sql};
use crate::state::status::{AgentStatus, StatusWatch};

const PERIOD: Duration = Duration::from_millis(100);
/// In bytes of WAL a second. What is slower is never slowed.
const FAST: f64 = 8e6;
/// With this much WAL between two of the agent's usual looks, it looks more often for `VIGIL`.
const BURST_BYTES: u64 = 4 << 20;
const VIGIL: Duration = Duration::from_secs(2);
/// As a share of `max_slot_wal_keep_size`.
const FAR_BEHIND: f64 = 0.25;
const HARDEST_BRAKE: f64 = 0.75;
/// As a multiple of `failover.maxReplay`.
const HOPELESS: f64 = 60.0;
/// The brake's session is kept for this long after its last use.
const RESPITE: Duration = Duration::from_secs(30);

/// Where WAL ends, and the share by which the last standby is behind. With no limit that is negative.
const PROGRESS: &str = "
    SELECT (pg_current_wal_insert_lsn() - '0/0')::float8,
           (SELECT max(pg_current_wal_lsn() - restart_lsn)::float8 FROM pg_get_replication_slots()
            WHERE active AND starts_with(slot_name, $1))
           / (SELECT nullif(setting::float8, 0) * 1048576 FROM pg_settings WHERE name = 'max_slot_wal_keep_size')";
const SLOW_COMMITS: &str = "SET commit_delay = 100000; SET commit_siblings = 0";
const COMMIT: &str = "BEGIN; SELECT pg_logical_emit_message(true, 'howdah', ''); COMMIT;";

/// Read-only is only a default for new transactions. A cancel would pass a commit that waits for standbys as a success.
const END_WRITERS: &str = r"
    SELECT pg_terminate_backend(pid) FROM pg_stat_get_activity(NULL)
    WHERE backend_type = 'client backend' AND backend_xid IS NOT NULL AND application_name <> 'howdah-agent'
      AND xact_start < clock_timestamp() - interval '200 ms' AND wait_event_type IS DISTINCT FROM 'Lock'
      AND query !~* '\m(truncate|drop)\M'";

/// On a primary a read writes WAL too, when it marks pages, and postgres stops if that finds no room.
const END_READERS: &str = "
    SELECT pg_terminate_backend(pid) FROM pg_stat_get_activity(NULL)
    WHERE backend_type IN ('client backend', 'autovacuum worker') AND backend_xid IS NULL AND state = 'active'
      AND application_name IS DISTINCT FROM 'howdah-agent' AND NOT pg_is_in_recovery()";

pub struct Restraint {
    pub layout: Arc<Layout>,
    pub shared_session: Arc<sql::SharedSession>,
    pub volumes: watch::Receiver<Volumes>,
    pub configuration: watch::Receiver<Configuration>,
}

pub async fn keep(restraint: Restraint, statuses: StatusWatch) -> Result<()> {
    let writers =
        interrupt(&restraint, |volumes| volumes.inroads, END_WRITERS, "ended transactions that went on writing");
    let readers = interrupt(&restraint, |volumes| volumes.emergencies, END_READERS, "ended sessions that were reading");
    let replay = spare_replay(&restraint, statuses.clone());
    tokio::try_join!(free_wal(&restraint), writers, readers, pace(&restraint, statuses), replay).map(drop)
}

/// For what share of the time writers are held, so that a failover would wait about `max_replay` for replay at most.
/// A standby that is very far behind is catching up or sick, and would only drag the primary down with it.
fn brake(backlog: Option<Duration>, max_replay: Duration) -> f64 {
    let behind = backlog.map_or(f64::INFINITY, |backlog| backlog.div_duration_f64(max_replay));
    if behind < HOPELESS { (behind - 0.25).clamp(0.0, HARDEST_BRAKE) } else { 0.0 }
}

async fn spare_replay(restraint: &Restraint, mut statuses: StatusWatch) -> Result<()> {
    let share = |agent: &Option<AgentStatus>| {
        let backlog = agent.as_ref().and_then(|agent| agent.replay_backlog);
        brake(backlog, restraint.configuration.borrow().latest.max_replay())
    };
    loop {
        statuses.wait_for(|agent| share(agent) > 0.0).await?;
        tracing::info!("slowing writers, so that the standbys' replay keeps up");
        let slow = async {
            let (client, mut held_at) = (timeout(DEADLINE, sql::connect(&restraint.layout)).await??, Instant::now());
            while held_at.elapsed() < RESPITE && flushed(&statuses.borrow()).is_some() {
                let held = PERIOD.mul_f64(share(&statuses.borrow()));
                if !held.is_zero() {
                    held_at = Instant::now();
                    let hold = format!("SET commit_delay = {}; SET commit_siblings = 0; {COMMIT}", held.as_micros());
                    timeout(DEADLINE, client.batch_execute(&hold)).await??;
                }
                sleep(PERIOD.saturating_sub(held)).await;
            }
            anyhow::Ok(())
        };
        if let Err(error) = slow.await {
            tracing::debug!("cannot slow the writers: {error:#}");
            sleep(VIGIL).await;
        }
    }
}

/// A standby that has no room to receive more would not come to its next restartpoint by itself.
async fn free_wal(restraint: &Restraint) -> Result<()> {
    loop {
        rise(restraint, |volumes| volumes.inroads).await?;
        let _tried_again_at_the_next = timeout(CHECKPOINT_DEADLINE, sql::checkpoint(&restraint.layout)).await;
    }
}

async fn rise(restraint: &Restraint, count: fn(&Volumes) -> u64) -> Result<()> {
    let mut volumes = restraint.volumes.clone();
    let seen = count(&volumes.borrow());
    volumes.wait_for(|volumes| count(volumes) != seen).await?;
    Ok(())
}

/// What is left of the reserve is for reads, and the last of it for the cure.
async fn interrupt(restraint: &Restraint, count: fn(&Volumes) -> u64, query: &str, done: &str) -> Result<()> {
    loop {
        rise(restraint, count).await?;
        let signal = async {
            let client = restraint.shared_session.or_connect(&restraint.layout).await?;
            anyhow::Ok(client.query_typed(query, &[]).await?.len())
        };
        match timeout(DEADLINE, signal).await.map_err(Into::into).flatten() {
            Ok(0) => {}
            Ok(sessions) => tracing::warn!(sessions, "{done}, since the volume is full"),
            Err(error) => tracing::debug!("cannot interrupt the sessions that fill the volume: {error:#}"),
        }
    }
}

/// Where the WAL of a primary ends.
fn flushed(agent: &Option<AgentStatus>) -> Option<u64> {
    let report = &agent.as_ref()?.report;
    report.record.as_ref().filter(|record| record.replica.is_none())?;
    Some(report.source.as_ref()?.flushed.0)
}

fn is_short(restraint: &Restraint) -> bool {
    restraint.volumes.borrow().squeeze >= Squeeze::Short
}

async fn pace(restraint: &Restraint, mut statuses: StatusWatch) -> Result<()> {
    loop {
        let before = flushed(&statuses.borrow_and_update());
        statuses.changed().await?;
        let written = flushed(&statuses.borrow()).map(|now| now.saturating_sub(before.unwrap_or(now)));
        if written.is_some_and(|bytes| bytes >= BURST_BYTES || is_short(restraint))
            && let Err(error) = slow_bursts(restraint).await
        {
            tracing::debug!("cannot keep the pace of WAL: {error:#}");
        }
    }
}

/// Returns once WAL has been calm for a while, and the volume has room.
async fn slow_bursts(restraint: &Restraint) -> Result<()> {
    let (mut last, mut fast_at, mut slow) = (None::<(f64, Instant)>, Instant::now(), None);
    while fast_at.elapsed() < VIGIL || is_short(restraint) {
        let (end, lag) = timeout(DEADLINE, progress(restraint)).await??;
        let is_fast = last.is_some_and(|(before, at)| end - before > FAST * at.elapsed().as_secs_f64());
        last = Some((end, Instant::now()));
        if is_fast {
            fast_at = Instant::now();
        } else if fast_at.elapsed() >= VIGIL {
            slow = None;
        }
        if !is_fast || lag < FAR_BEHIND && !is_short(restraint) {
            sleep(PERIOD).await;
            continue;
        }
        let client = match slow.take() {
            Some(client) => client,
            None => {
                tracing::info!(lag, "slowing WAL, for want of room or for a standby's sake");
                let client = timeout(DEADLINE, sql::connect(&restraint.layout)).await??;
                timeout(DEADLINE, client.batch_execute(SLOW_COMMITS)).await??;
                client
            }
        };
        timeout(DEADLINE, client.batch_execute(&COMMIT.repeat(5))).await??;
        slow = Some(client);
    }
    Ok(())
}

async fn progress(restraint: &Restraint) -> Result<(f64, f64)> {
    let client = restraint.shared_session.or_connect(&restraint.layout).await?;
    let rows = client.query_typed(PROGRESS, &[(&names::SLOT_PREFIX, Type::TEXT)]).await?;
    let row = rows.first().context("there is no row")?;
    Ok((row.try_get(0)?, row.try_get::<_, Option<f64>>(1)?.unwrap_or(0.0)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_brake_grows_with_the_backlog_unless_it_would_not_help() {
        let backlogs = [Some(0), Some(250), Some(750), Some(5000), Some(60_000), None];
        let shares = backlogs.map(|millis| brake(millis.map(Duration::from_millis), Duration::from_secs(1)));
        assert_eq!(shares, [0.0, 0.0, 0.5, 0.75, 0.0, 0.0]);
    }
}
