//! Keeps WAL on this instance until the repository has it.
//!
//! Standbys do so too, so whichever is promoted can upload what the old primary did not.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use howdah_proto::Phase;
use howdah_quorum::Lsn;
use tokio::time::{sleep, timeout};
use tokio_postgres::Client;
use tokio_postgres::types::Type;

use super::Archiver;
use crate::postgres::{AFTERMATH, DEADLINE, sql};
use crate::state::status::AgentStatus;

const SLOT: &str = "howdah_archive";
/// A slot that has outrun `max_slot_wal_keep_size` is found, and replaced, within this time.
const PERIOD: Duration = Duration::from_secs(60);

pub fn answers(agent: &Option<AgentStatus>) -> bool {
    let phase = agent.as_ref().map(|agent| agent.status.phase());
    matches!(phase, Some(Phase::Serving | Phase::Blocked | Phase::Streaming | Phase::Detached))
}

pub async fn keep(archiver: &Archiver) -> Result<Infallible> {
    let (mut statuses, mut configuration) = (archiver.statuses.clone(), archiver.configuration.clone());
    let mut archived = archiver.handle.archived.subscribe();
    loop {
        statuses.wait_for(answers).await?;
        sleep(AFTERMATH).await;
        let wanted = configuration.borrow_and_update().latest.archive.is_some();
        let from = *archived.borrow_and_update();
        let settled = timeout(DEADLINE, settle(archiver, wanted, from)).await.map_err(Into::into).flatten();
        let settled = settled.unwrap_or_else(|error| {
            tracing::warn!("cannot look after the slot {SLOT}: {error:#}");
            false
        });
        tokio::select! {
            changed = configuration.changed() => changed?,
            changed = archived.changed() => changed?,
            stopped = async { statuses.wait_for(|agent| !answers(agent)).await.map(drop) } => stopped?,
            () = sleep(if settled { PERIOD } else { AFTERMATH * 4 }), if wanted || !settled => {}
        }
    }
}

/// Returns false if a standby has yet to replay as far as `from`.
async fn settle(archiver: &Archiver, wanted: bool, from: Option<Lsn>) -> Result<bool> {
    let client = sql::connect(&archiver.layout).await?;
    if !wanted {
        let drop = "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name = $1";
        client.query_typed(drop, &[(&SLOT, Type::TEXT)]).await?;
        return Ok(true);
    }
    let drop = "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots \
                WHERE slot_name = $1 AND wal_status = 'lost'";
    if !client.query_typed(drop, &[(&SLOT, Type::TEXT)]).await?.is_empty() {
        tracing::error!("WAL that was not archived has been removed, because it outgrew max_slot_wal_keep_size");
    }
    let create = "SELECT pg_create_physical_replication_slot($1, true) \
                  WHERE NOT EXISTS (SELECT FROM pg_replication_slots WHERE slot_name = $1)";
    client.query_typed(create, &[(&SLOT, Type::TEXT)]).await?;
    let Some(from) = from else { return Ok(true) };
    let advance = "
        SELECT (pg_replication_slot_advance(slot_name, reached)).end_lsn < $2::pg_lsn
        FROM pg_replication_slots,
             least($2::pg_lsn, CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() END) reached
        WHERE slot_name = $1 AND restart_lsn <= reached";
    let short = client.query_typed(advance, &[(&SLOT, Type::TEXT), (&from.to_string(), Type::TEXT)]).await?;
    Ok(!short.first().map(|row| row.try_get(0)).transpose()?.unwrap_or(false))
}

/// From where this instance is sure to keep WAL. A slot that is lost is replaced first.
pub async fn held_from(archiver: &Archiver) -> Result<Lsn> {
    let query = "SELECT restart_lsn::text FROM pg_replication_slots WHERE slot_name = $1 AND restart_lsn IS NOT NULL";
    let client = sql::connect(&archiver.layout).await?;
    // It fails if [`keep`] makes the slot at the same moment.
    let settled = settle(archiver, true, None).await;
    match client.query_typed(query, &[(&SLOT, Type::TEXT)]).await?.first() {
        Some(row) => Ok(row.try_get::<_, &str>(0)?.parse()?),
        None => {
            settled.context("cannot make the slot that keeps WAL. Check max_replication_slots")?;
            bail!("the slot that keeps WAL has just outgrown max_slot_wal_keep_size")
        }
    }
}

/// Up to where the slot does not keep the WAL from `archived` on. That is nowhere if all of it would be more than a
/// slot may keep. None until there is a slot.
pub async fn lacks_from(client: &Client, archived: Lsn) -> Result<Option<Lsn>> {
    let query = "
        SELECT (CASE WHEN most < 0 OR reached - $2::pg_lsn <= most THEN coalesce(restart_lsn, $2::pg_lsn)
                     ELSE $2::pg_lsn END)::text
        FROM pg_replication_slots,
             pg_size_bytes(current_setting('max_slot_wal_keep_size')) most,
             coalesce(CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_lsn() END) reached
        WHERE slot_name = $1";
    let rows = client.query_typed(query, &[(&SLOT, Type::TEXT), (&archived.to_string(), Type::TEXT)]).await?;
    rows.first().map(|row| Ok(row.try_get::<_, &str>(0)?.parse()?)).transpose()
}
