//! Reports users' logical replication slots, and drops those that a former primary has left over.

use std::fs;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use howdah_contract::report::{LogicalSlot, SlotState};
use howdah_proto::Phase;
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use super::horizon;
use crate::Layout;
use crate::postgres::slots::LEFT_OVER;
use crate::postgres::{DEADLINE, sql};
use crate::secrets::Secrets;
use crate::state::status::{AgentStatus, StatusWatch};

const PERIOD: Duration = Duration::from_secs(2);

/// A copy is temporary until a consumer could resume from it. The columns that came with 17 are read as JSON.
const SLOTS: &str = "
    SELECT slot_name::text, coalesce((fields ->> 'failover')::bool, false), coalesce((fields ->> 'synced')::bool, false),
           wal_status = 'lost' OR fields ->> 'invalidation_reason' IS NOT NULL,
           safe_wal_size < pg_size_bytes(current_setting('max_slot_wal_keep_size')) / 4
    FROM pg_replication_slots slot, to_jsonb(slot) fields
    WHERE slot_type = 'logical' AND NOT temporary ORDER BY 1";

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Leading,
    Streaming,
    Repairing,
    /// A standby's copies stay as they were, and an election needs to know of them.
    Between,
}

fn stage(agent: &Option<AgentStatus>) -> Stage {
    match agent.as_ref().map(|agent| agent.status.phase()) {
        Some(Phase::Serving | Phase::Blocked) => Stage::Leading,
        Some(Phase::Streaming) => Stage::Streaming,
        Some(Phase::Cloning | Phase::Rewinding) => Stage::Repairing,
        _ => Stage::Between,
    }
}

/// Publishes the slots while the server serves or streams.
pub async fn keep(
    layout: Arc<Layout>,
    secrets: watch::Receiver<Arc<Secrets>>,
    mut statuses: StatusWatch,
    publish: watch::Sender<Vec<LogicalSlot>>,
) -> Result<()> {
    loop {
        let now = stage(&statuses.borrow());
        tokio::select! {
            Err(error) = follow(&layout, now == Stage::Streaming, &publish), if matches!(now, Stage::Leading | Stage::Streaming) => {
                tracing::warn!("cannot look at the logical slots: {error:#}");
                continue;
            }
            never = horizon::keep(&layout, &secrets), if now == Stage::Streaming => match never {},
            changed = async { statuses.wait_for(|agent| stage(agent) != now).await.map(drop) } => changed?,
        }
        // A former primary's own slots are no copies, and a repair erases all.
        if matches!(now, Stage::Leading | Stage::Repairing) {
            publish.send_replace(vec![]);
        }
    }
}

async fn follow(layout: &Layout, standby: bool, publish: &watch::Sender<Vec<LogicalSlot>>) -> Result<()> {
    loop {
        // Coming first, this keeps a new session out of the way of a failover.
        sleep(PERIOD).await;
        let Some(slots) = timeout(DEADLINE, look(layout, standby)).await?? else {
            publish.send_replace(vec![]);
            return std::future::pending().await;
        };
        publish.send_replace(slots);
    }
}

/// None if this run of postgres can have no logical slot.
async fn look(layout: &Layout, standby: bool) -> Result<Option<Vec<LogicalSlot>>> {
    // A new connection each time wakes the postmaster, which otherwise takes a minute to restart the copying worker.
    let client = sql::connect(layout).await?;
    if client.query_typed("SELECT WHERE current_setting('wal_level') = 'logical'", &[]).await?.is_empty() {
        return Ok(None);
    }
    let mut slots = Vec::new();
    for row in client.query_typed(SLOTS, &[]).await? {
        let flag = |index| row.try_get::<_, Option<bool>>(index).map(Option::unwrap_or_default);
        let (name, is_copy): (String, bool) = (row.try_get(0)?, flag(2)?);
        let mark = layout.data().join("pg_replslot").join(&name).join(LEFT_OVER);
        if standby && !is_copy && spawn_blocking(move || fs::exists(mark)).await?? {
            // It would keep PostgreSQL from copying the new primary's slot of that name, and hold back its vacuum.
            tracing::info!(slot = name, "dropping a logical slot from this instance's time as the primary");
            let drop = "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots \
                        WHERE slot_name = $1 AND NOT active AND pg_is_in_recovery()";
            client.execute(drop, &[&name]).await?;
            continue;
        }
        let state = match (flag(3)?, flag(4)?) {
            (true, _) => SlotState::Lost,
            (false, true) => SlotState::Lagging,
            (false, false) => SlotState::Sound,
        };
        slots.push(LogicalSlot { name, failover: flag(1)? && (is_copy || !standby), state: state.into() });
    }
    Ok(Some(slots))
}
