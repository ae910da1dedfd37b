//! Has a standby copy a logical slot at once, and not only after its consumer has read on.
//!
//! PostgreSQL starts a copy at the standby's own catalog horizon, and keeps it only once the original has passed that.
//! The caution is needless, since the original has kept every catalog row that it needs. So the agent holds the
//! standby's horizon back at the original's, with a temporary physical slot, until the copy is made.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use howdah_quorum::{Address, ReplicationMode, Settings};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_postgres::Client;

use crate::Layout;
use crate::postgres::identify::{FullXid, Replication};
use crate::postgres::{AFTERMATH, DEADLINE, conf, probe, sql};
use crate::secrets::Secrets;

/// For how long a new slot has no copy. It is less than a primary that is told to stop goes on serving.
const PERIOD: Duration = Duration::from_millis(250);
const RETRY: Duration = Duration::from_secs(5);
const SLOT: &str = "howdah_horizon";

const UPSTREAM: &str = "SELECT current_setting($1) WHERE current_setting('sync_replication_slots', true) = 'on'";
/// With the horizon as a full transaction id, which has its epoch in the upper half.
const SLOTS: &str = "
    SELECT slot_name::text, temporary,
           next + ((catalog_xmin::text::bigint - next + 2147483648) & 4294967295) - 2147483648
    FROM pg_get_replication_slots(), CAST(pg_snapshot_xmax(pg_current_snapshot())::text AS bigint) next
    WHERE failover AND invalidation_reason IS NULL AND confirmed_flush_lsn IS NOT NULL AND catalog_xmin IS NOT NULL
       OR synced AND temporary AND catalog_xmin IS NOT NULL";
const RESTART_WORKER: &str =
    "SELECT pg_terminate_backend(pid, 1000) FROM pg_stat_get_activity(NULL) WHERE backend_type = 'slotsync worker'";

#[derive(Clone, Copy)]
struct Slot {
    /// Of a copy: it is of no use yet.
    is_temporary: bool,
    horizon: FullXid,
}

type Slots = BTreeMap<String, Slot>;

/// What it takes to get the copies that are missing.
#[derive(Debug, PartialEq)]
struct Need {
    horizon: FullXid,
    /// A copy was begun ahead of its original. It goes with the worker that made it.
    starts_over: bool,
    /// The worker, which naps for up to 30 s, has not seen a slot yet.
    wakes: bool,
}

fn need(originals: &Slots, copies: &Slots) -> Option<Need> {
    let pairs = originals.iter().map(|(name, original)| (original, copies.get(name)));
    let missing: Vec<_> = pairs.filter(|(_, copy)| copy.is_none_or(|copy| copy.is_temporary)).collect();
    Some(Need {
        horizon: missing.iter().map(|(original, _)| original.horizon).min()?,
        starts_over: missing.iter().any(|(original, copy)| copy.is_some_and(|copy| copy.horizon > original.horizon)),
        wakes: missing.iter().any(|(_, copy)| copy.is_none()),
    })
}

async fn slots(client: &Client) -> Result<Slots> {
    let slot = |row: &tokio_postgres::Row| {
        let horizon = FullXid(row.try_get::<_, i64>(2)?.try_into()?);
        Ok((row.try_get(0)?, Slot { is_temporary: row.try_get(1)?, horizon }))
    };
    client.query_typed(SLOTS, &[]).await?.iter().map(slot).collect()
}

/// For as long as the standby streams.
pub async fn keep(layout: &Layout, secrets: &watch::Receiver<Arc<Secrets>>) -> Infallible {
    sleep(AFTERMATH).await;
    loop {
        match follow(layout, secrets).await {
            Ok(()) => return std::future::pending().await,
            Err(error) => tracing::debug!("cannot hasten the copies of logical slots: {error:#}"),
        }
        sleep(RETRY).await;
    }
}

/// None unless this standby copies slots.
async fn upstream(layout: &Layout) -> Result<Option<Address>> {
    let row = sql::connect(layout).await?.query_opt(UPSTREAM, &[&conf::MARKER]).await?;
    let Some(row) = row else { return Ok(None) };
    match serde_json::from_str::<Settings>(row.try_get(0)?)?.replication_mode {
        ReplicationMode::Follow(upstream) => Ok(Some(upstream.address)),
        ReplicationMode::Disconnected | ReplicationMode::Lead { .. } | ReplicationMode::StandbyLeader(_) => Ok(None),
    }
}

async fn follow(layout: &Layout, secrets: &watch::Receiver<Arc<Secrets>>) -> Result<()> {
    let Some(address) = timeout(DEADLINE, upstream(layout)).await?? else { return Ok(()) };
    let secrets = secrets.borrow().clone();
    let primary = timeout(DEADLINE, probe::connect(&secrets, &address, "howdah-slots")).await??;
    // The slots that have a copy here. Only a new one needs a session on this side.
    let mut copied = Slots::new();
    loop {
        let originals = timeout(DEADLINE, slots(&primary.client)).await??;
        copied.retain(|name, _| originals.contains_key(name));
        if need(&originals, &copied).is_some() {
            copied = timeout(DEADLINE, copy(layout, &originals)).await.context("a slot has no copy yet")??;
        }
        sleep(PERIOD).await;
    }
}

/// Returns the copies, once each original has one.
async fn copy(layout: &Layout, originals: &Slots) -> Result<Slots> {
    let (client, mut holder, mut is_woken) = (sql::connect(layout).await?, None, false);
    loop {
        let copies = slots(&client).await?;
        let Some(need) = need(originals, &copies) else { return Ok(copies) };
        if holder.is_none() {
            holder = Some(Replication::connect(layout).await?.hold_catalog(SLOT, need.horizon).await?);
        }
        if need.starts_over {
            client.batch_execute(RESTART_WORKER).await?;
            is_woken = true;
        } else if need.wakes && !std::mem::replace(&mut is_woken, true) {
            client.batch_execute("SELECT pg_reload_conf()").await?;
        }
        sleep(PERIOD).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_horizon_is_that_of_the_oldest_slot_without_a_usable_copy() {
        let of = |slots: &[(&str, bool, u64)]| -> Slots {
            let slot =
                |&(name, is_temporary, xid): &(&str, _, _)| (name.into(), Slot { is_temporary, horizon: FullXid(xid) });
            slots.iter().map(slot).collect()
        };
        let originals = of(&[("a", false, 5), ("b", false, 7)]);
        for (copies, expected) in [
            (of(&[]), Some((5, false, true))),
            (of(&[("a", false, 4)]), Some((7, false, true))),
            (of(&[("a", false, 4), ("b", true, 8)]), Some((7, true, false))),
            (of(&[("a", true, 5), ("b", true, 7)]), Some((5, false, false))),
            (of(&[("a", false, 9), ("b", false, 7), ("gone", true, 1)]), None),
        ] {
            assert_eq!(need(&originals, &copies).map(|need| (need.horizon.0, need.starts_over, need.wakes)), expected);
        }
    }
}
