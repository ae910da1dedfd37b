//! A replica that is promoted while its source still takes writes is a copy beside that source.

use anyhow::{Context, Result};
use howdah_archive::Repository;

use super::marker::Marker;
use super::{has_work, held_file};
use crate::postgres::Postgres;
use crate::remote::Remote;

/// Who can say whether the source still takes writes.
pub enum Witness<'a> {
    Server(&'a Remote),
    /// With the source's name in it.
    Repository(&'a Repository, &'a str),
    /// Those of the subscriptions, which are asked after the promotion.
    Publishers,
}

/// On a relay that is to be promoted. Returns false while postgres restarts with its workers held. From the promotion
/// on, the marker is dealt with as that of copied volumes is.
pub async fn prepare(postgres: &Postgres, witness: Witness<'_>) -> Result<bool> {
    if postgres.copies.is_marked() && held_file(&postgres.layout).exists() {
        return Ok(true);
    }
    let pid = postgres.runner.postgres_pid();
    // Even one that is disabled would drop the source's slot with itself.
    if !has_work(postgres, "subslotname IS NOT NULL", "pg_cron|pglogical|timescaledb").await? {
        return Ok(true);
    }
    let own = postgres.configuration.borrow().latest.identity.clone();
    let has_stopped = match (&witness, &own) {
        (Witness::Server(source), _) => source.ask(&postgres.runner, "SELECT to_json(pg_is_in_recovery())").await?,
        (Witness::Repository(repository, name), Some(own)) => {
            postgres.copies.lookout.is_gone(repository, name, own).await?
        }
        (Witness::Repository(..) | Witness::Publishers, _) => false,
    };
    if has_stopped {
        return Ok(true);
    }
    let record = postgres.source.record.borrow().clone().context("there is no record")?;
    let name = own.filter(|_| matches!(witness, Witness::Publishers)).map(|own| own.name);
    postgres.volume.with(move |layout| Marker::beside_source(&record, name).save(layout)).await?;
    tracing::info!("restarting postgres with its workers held, since the source may still take writes");
    postgres.restarting.send_replace(pid);
    Ok(false)
}

/// On a relay that is not to be promoted after all. The source may be gone by the next time.
pub async fn call_off(postgres: &Postgres) -> Result<()> {
    if postgres.copies.marker.borrow().as_ref().is_some_and(|marker| marker.is_beside_source) {
        postgres.volume.with(Marker::remove).await?;
        postgres.copies.note_marker(None);
    }
    Ok(())
}
